"""The way from a TOML file or a dict to a validated configuration, or to a one-line error."""

import copy
import re
import time
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from daqmill.config.files import read_toml, with_includes
from daqmill.config.histogram_values import add_values, lacking_values
from daqmill.config.schema import Config
from daqmill.config.settings import Settings, read_settings
from daqmill.errors import ConfigError
from daqmill.section import find_key

# In the location of a fault, pydantic also names the member of a union, or writes "[key]" for the
# key of a dict. The user wrote neither.
_NOT_A_KEY = re.compile(r"int|str|float|bool|.*\[.*\]")
# These rules are said in TOML's words instead of Python's. The keys are pydantic's error types.
_RULES = {"tuple_type": "input should be a list", "dict_type": "input should be a table"}


def load(config: str | PathLike[str] | Mapping[str, Any], settings: Settings = ()) -> Config:
    """Read a configuration, apply `settings` to it, and validate it. Raises ConfigError."""
    if isinstance(config, Mapping):
        tables, directory = copy.deepcopy(dict(config)), Path.cwd()
    else:
        tables, directory = read_toml(Path(config)), Path(config).absolute().parent
    tables = with_includes(tables, directory)
    for setting in read_settings(settings):
        setting.apply_to(tables)
    if histograms := lacking_values(tables):
        sources = validate(tables | {find_key(tables, "histograms"): {}}, directory).sources
        for name, histogram in histograms.items():
            add_values(name, histogram, sources)
    return validate(tables, directory)


def validate(tables: dict[str, Any], directory: Path, started: float | None = None) -> Config:
    """Resolve `tables` into plain values. Relative paths start from `directory`.

    `started` is the Unix time of the run's start. Before there is a run, the present stands in.
    """
    context = {"directory": directory, "given": tables, "started": started or time.time()}
    try:
        return Config.model_validate(tables, context=context)
    except ValidationError as error:
        raise ConfigError(describe(error)) from None


def describe(error: ValidationError, prefix: str = "") -> str:
    """The first fault, in one line that starts with its key.

    For the parameters of user code, `prefix` is the key of their table.
    """
    faults = [(_keys_of(fault["loc"]), fault) for fault in error.errors()]
    first = faults[0][0]
    # Each member of a union reports a fault. The user most likely meant the one that got furthest.
    candidates = [(path, fault) for path, fault in faults if path[: len(first)] == first]
    path, fault = max(candidates, key=lambda each: (len(each[0]), each[1]["type"] == "value_error"))
    if fault["type"] == "value_error":
        message = str(fault["ctx"]["error"])
    elif fault["type"] == "missing":
        message = "is missing"
    else:
        rule = _RULES.get(fault["type"], fault["msg"])
        if not prefix and [each["loc"][-1:] for _, each in candidates] == [("int",), ("str",)]:
            rule = 'must be a time such as "100 ns", or an integer when building by number'
        if fault["loc"][-1:] == ("[key]",) and fault["type"] == "int_parsing":
            rule = "its keys must be numbers, such as those of channels"
        message = f"{rule[0].lower()}{rule[1:]}, not {fault['input']!r:.60}"
    key = ".".join(filter(None, [prefix, *path]))
    return f"{key}: {message}" if key else message


def _keys_of(location: tuple[int | str, ...]) -> list[str]:
    return [part for part in map(str, location) if not _NOT_A_KEY.fullmatch(part)]
