"""The options with which run control starts one run: its settings, and the sources left out.

They come over the network, so they may never name code or a path, or change the wiring.
"""

import copy
import re
from pathlib import Path
from typing import Any

from daqmill.components.plan import Plan, compile_plan
from daqmill.config.load import validate
from daqmill.config.schema import Config
from daqmill.config.settings import Setting
from daqmill.errors import ConfigError, suggest
from daqmill.section import fold_case, value_of
from daqmill.wire.messages_pb2 import Terms

# The options travel with the messages that start a run, and are kept in the ledger, so they must
# stay small. A character takes up to 4 bytes.
MAX_TEXT_CHARACTERS = 2000
_COMPONENTS = "factories|triggers|unfolders|folders|processors|resources"
_WIRING = "use|inputs|outputs|level|parent|child|pool"
_SETTABLE_KEY = re.compile(
    rf"({_COMPONENTS})\.[\w-]+\.(?!({_WIRING})$)\w+"
    r"|sources\.[\w-]+\.(offset|disorder|timeout|role|events|rate|seed)"
    r"|histograms\.[\w-]+\.(bins|range|select)"
    r"|outputs\.[\w-]+\.(select|max_size|max_time)"
    r"|build\.(timeslice|slice_size)|run_number"
)
# This matches numbers, quantities and words, alone or in lists. None can name a directory.
_PLAIN_VALUE = re.compile(r"""([\w\s,+"'\[\]-]|(?<=\d)[./](?=\d))*""")


def apply_run_options(
    config: Config, terms: Terms, started: float | None = None
) -> tuple[Config, Plan]:
    """The configuration and the plan of a run with these options and this Unix time of its start.

    Raises ConfigError.
    """
    if (
        len(terms.SerializeToString()) > 4 * MAX_TEXT_CHARACTERS
        or len(terms.comment) > MAX_TEXT_CHARACTERS
    ):
        raise ConfigError(
            f"the comment and settings of a run are limited to {MAX_TEXT_CHARACTERS} characters"
        )
    tables: dict[str, Any] = copy.deepcopy(config.given)
    keys = [setting.partition("=")[0].strip() for setting in terms.settings]
    for key, setting in zip(keys, terms.settings, strict=True):
        if not _SETTABLE_KEY.fullmatch(fold_case(key)) or not _PLAIN_VALUE.fullmatch(
            setting.partition("=")[2]
        ):
            raise ConfigError(_not_settable(key))
        Setting.parse(setting).apply_to(tables)
    sources = value_of(tables, "sources")
    for name in set(terms.without):
        if name not in config.sources:
            raise ConfigError(f"there is no source {name!r}; {suggest(name, config.sources)}")
        del sources[name]
    if not sources:
        raise ConfigError("--without: a run needs at least one source")
    config = validate(tables, config.directory, started)
    plan = compile_plan(config)
    for key in keys:
        if _is_path(key, plan):
            raise ConfigError(_not_settable(key))
    return config, plan


def _is_path(key: str, plan: Plan) -> bool:
    """Whether `key` names a parameter that the user's code declares as a path."""
    *_, name, parameter = key.split(".")
    codes = [node.code for node in plan.graph.components if node.name == name]
    codes += [code for resource, code in plan.graph.resources.items() if resource == name]
    values = (
        p.value
        for c in codes
        for n, p in c.parameters.items()
        if fold_case(n) == fold_case(parameter)
    )
    return any(isinstance(value, Path) for value in values)


def _not_settable(key: str) -> str:
    return (
        f"{key}: run control sets parameters to numbers, quantities and words, never code, paths "
        "or wiring; change the configuration file and restart the services"
    )
