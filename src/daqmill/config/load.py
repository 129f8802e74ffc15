"""From a TOML file, or a dict, to a validated configuration."""

import copy
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from daqmill.config.schema import Config
from daqmill.errors import ConfigError, suggest

MAX_CONFIG_BYTES = 4 << 20
MAX_INCLUDES = 100
# Of "/TABLE/KEY=VALUE": the output directory, data files, and files of code.
_PATHS = re.compile(
    r"/output=|/(sources|modules|conditions)/[^/]+/url=(?!.*://)|/\w+/[^/]+/use=.*\.py:", re.I
)
# How pydantic names, within the path to a fault, the key of a dict or the member of a union.
_NO_KEY = re.compile(r"int|str|float|bool|.*\[.*\]")


def load(config: str | PathLike[str] | Mapping[str, Any], settings: Iterable[str] = ()) -> Config:
    """Read and validate. Each of `settings` is `KEY=VALUE`, with a dotted key."""
    if isinstance(config, Mapping):
        tables, directory = copy.deepcopy(dict(config)), Path.cwd()
    else:
        tables, directory = _read(Path(config)), Path(config).absolute().parent
    tables = _with_includes(tables, directory, directory, [])
    for setting in settings:
        apply_setting(setting, tables)
    return validate(tables, directory)


def validate(tables: dict[str, Any], directory: Path) -> Config:
    by = str(_get(_get(tables, "build"), "by")).lower()
    try:
        return Config.model_validate(
            tables, context={"directory": directory, "by": by, "given": tables}
        )
    except ValidationError as error:
        raise ConfigError(describe(error)) from None


def describe(error: ValidationError, prefix: str = "") -> str:
    """The first fault, in one line that starts with its key. A `prefix` marks a parameter."""
    faults = [(_path(fault["loc"]), fault) for fault in error.errors()]
    # Each member of a union reports a fault: the one that got furthest is the likeliest meant.
    rivals = [(path, fault) for path, fault in faults if path[: len(faults[0][0])] == faults[0][0]]
    path, fault = max(rivals, key=lambda rival: (len(rival[0]), rival[1]["type"] == "value_error"))
    if fault["type"] == "value_error":
        message = str(fault["ctx"]["error"])
    elif fault["type"] == "missing":
        message = "is missing"
    else:
        rule = fault["msg"].replace("valid tuple", "list").replace("valid dictionary", "table")
        if not prefix and [rival["loc"][-1:] for _, rival in rivals] == [("int",), ("str",)]:
            rule = 'must be a time such as "100 ns", or an integer when building by number'
        if fault["loc"][-1:] == ("[key]",) and fault["type"] == "int_parsing":
            rule = "its keys must be numbers, such as those of channels"
        message = f"{rule[0].lower()}{rule[1:]}, not {fault['input']!r:.60}"
    key = ".".join(filter(None, [prefix, *path]))
    return f"{key}: {message}" if key else message


def _path(location: tuple[int | str, ...]) -> list[str]:
    return [part for part in map(str, location) if not _NO_KEY.fullmatch(part)]


def _spelling(table: dict[str, Any], key: str) -> str:
    """How `table` spells `key`. Among the parameters of code, as among names, case matters."""
    if key in table or "use" in table:
        return key
    return next((other for other in table if other.lower() == key.lower()), key)


def _get(table: Any, key: str) -> Any:
    return table.get(_spelling(table, key)) if isinstance(table, dict) else None


def _read(path: Path) -> dict[str, Any]:
    is_toml = path.suffix.lower() == ".toml"
    try:
        if path.stat().st_size <= MAX_CONFIG_BYTES:
            return tomllib.loads(path.read_text(encoding="utf-8-sig"))
        problem = "over 4 MiB, so it is no configuration"
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        problem = "not UTF-8 text; save it as UTF-8" if is_toml else "not text"
    except tomllib.TOMLDecodeError as error:
        problem = f"not valid TOML: {error}"
    except RecursionError:
        problem = "nested too deeply"
    if not is_toml:
        problem += "; for data files, run `daqmill init FILE...` first"
    raise ConfigError(f"{path}: {problem}")


def _with_includes(
    tables: dict[str, Any], home: Path, directory: Path, seen: list[Path]
) -> dict[str, Any]:
    """`tables`, from a file in `home`, laid over those of the files that it includes."""
    names = _get(tables, "include") or []
    names = [names] if isinstance(names, str) else names
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ConfigError("include: must be a file name, or a list of them")
    merged: dict[str, Any] = {}
    for name in names:
        path = Path(os.path.normpath(home / Path(name).expanduser()))
        seen.append(path)
        if len(seen) > MAX_INCLUDES:
            raise ConfigError(f"include: {path} includes itself, or over {MAX_INCLUDES} files do")
        included = _rebased(_read(path), Path(os.path.relpath(path.parent, directory)))
        merged = _merged(merged, _with_includes(included, path.parent, directory, seen))
    return _merged(merged, {key: v for key, v in tables.items() if key.lower() != "include"})


def _merged(under: dict[str, Any], over: dict[str, Any], top: bool = True) -> dict[str, Any]:
    merged = dict(under)
    for key, value in over.items():
        if top or not isinstance(value, dict):
            key = key if _spelling(under, key) in over else _spelling(under, key)
        both = isinstance(value, dict) and isinstance(under.get(key), dict)
        merged[key] = _merged(under[key], value, top=False) if both else value
    return merged


def _rebased(value: Any, base: Path, key: str = "") -> Any:
    """With the paths that `_PATHS` names starting from `base`."""
    if isinstance(value, dict):
        return {name: _rebased(inner, base, f"{key}/{name}") for name, inner in value.items()}
    if isinstance(value, list):
        return [_rebased(inner, base, key) for inner in value]
    is_path = isinstance(value, str) and _PATHS.match(f"{key}={value}")
    return str(base / value) if is_path and not value.startswith("~") else value


def apply_setting(setting: str, tables: dict[str, Any]) -> None:
    key, equals, text = setting.partition("=")
    if not equals:
        raise ConfigError(f"--set {setting}: write KEY=VALUE, such as build.timeslice=1ms")
    *parents, last = key.strip().split(".")
    table = tables
    for depth, part in enumerate(parents):
        name = part if depth else _spelling(table, part)
        if depth == 1 and name not in table:
            adding = f"to add it, set {parents[0]}.{name} to a whole table"
            raise ConfigError(
                f"--set {key}: {name!r} is unknown; {suggest(name, table)} ({adding})"
            )
        table = table.setdefault(name, {})
        if not isinstance(table, dict):
            raise ConfigError(f"--set {key}: {name!r} is not a table")
    last = _spelling(table, last)
    try:
        table[last] = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        table[last] = text.strip()
