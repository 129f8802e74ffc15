"""The options with which run control starts one run: its settings, and the sources left out.

They come over the network, so they may never name code or a path, or change the wiring.
"""

import copy
import inspect
import re
from typing import Any

from daqmill.components.model.code import find, signature_of
from daqmill.components.model.path_types import takes_paths_or_code
from daqmill.components.plan import Plan, compile_plan
from daqmill.components.planning.needs import needed_by
from daqmill.config.load import validate
from daqmill.config.schema import Config
from daqmill.config.settings import Setting
from daqmill.errors import ConfigError, suggest
from daqmill.modules import transport
from daqmill.modules.placement import place_modules
from daqmill.section import find_key, fold_case, value_of
from daqmill.wire.messages_pb2 import Terms

# The options travel with the messages that start a run, and are kept in the ledger, so they must
# stay small. A character takes up to 4 bytes.
MAX_TEXT_CHARACTERS = 2000
# These tables have a `use`, and their other keys are parameters of that code.
_WITH_CODE = "factories|triggers|unfolders|folders|processors|resources|modules|sources"
_MAY_BE_PARAMETER = re.compile(rf"({_WITH_CODE})\.[\w-]+\.\w+")
# These are the keys that can be set, besides the parameters of code.
_OWN_KEY = re.compile(
    r"(factories|triggers|unfolders|folders|processors|resources)\.[\w-]+\."
    r"(?!(use|inputs|outputs|level|parent|child|pool)$)\w+"
    r"|(modules|sources)\.[\w-]+\.call_timeout"
    r"|sources\.[\w-]+\.(offset|disorder|timeout|role|events|rate|seed)"
    r"|histograms\.[\w-]+\.(bins|range|select)"
    r"|outputs\.[\w-]+\.(select|max_size|max_time)"
    r"|build\.(timeslice|slice_size)|run_number"
)
# This matches numbers, quantities and words, alone or in lists. None can name a directory.
_PLAIN_VALUE = re.compile(r"""([\w\s,+"'\[\]-]|(?<=\d)[./](?=\d))*""")
# Code may use a text parameter as a file's name. Such text must not lead out of its directory.
_LEADS_ELSEWHERE = re.compile(r"^\s*[/~]|(^|/)\.\.(/|$)|://")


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
    keys = [_apply(text, config, tables) for text in terms.settings]
    if terms.without:
        _leave_out(set(terms.without), config, tables)
    try:
        return _resolved(tables, keys, config, started)
    except ConfigError:
        if terms.without and (needs := needed_by(compile_plan(config).graph, terms.without)):
            raise ConfigError(f"{', '.join(terms.without)} cannot be left out: {needs}") from None
        raise


def is_own_key(key: str) -> bool:
    """Whether run control may set this key, which is one of daqmill's and not a parameter."""
    return bool(_OWN_KEY.fullmatch(fold_case(key)))


def settable_parameters(target: Any, key: str) -> list[inspect.Parameter]:
    """The arguments of the code of the table `key`, without those that take paths or code."""
    declared = [] if target is transport.read else signature_of(target, key)
    return [each for each in declared if not takes_paths_or_code(each)]


def _resolved(
    tables: dict[str, Any], keys: list[str], given: Config, started: float | None
) -> tuple[Config, Plan]:
    config = validate(tables, given.directory, started)
    changed = {tuple(fold_case(key).split(".")[:2]) for key in keys}
    for module in place_modules(config).values() if changed else ():
        is_changed = tuple(fold_case(module.key).split(".")) in changed
        if is_changed and _code(module.table.use, config, module.key) is not None:
            module.load(config.directory)
    return config, compile_plan(config)


def _apply(text: str, config: Config, tables: dict[str, Any]) -> str:
    """Put a setting into `tables` if run control may make it, and return its key."""
    key, equals, written = (part.strip() for part in text.partition("="))
    if not equals:
        raise ConfigError(f"{text}: write a setting as KEY=VALUE, such as build.timeslice=1ms")
    setting, is_plain = Setting.parse(text), True
    if (table := _table_of_parameter(key, config)) is None:
        allowed, is_plain = is_own_key(key), bool(_PLAIN_VALUE.fullmatch(written))
    elif (target := _code(table.use, config, key)) is None:
        allowed = True
    else:
        name = fold_case(key.rpartition(".")[2])
        declared = [each for each in signature_of(target, key) if fold_case(each.name) == name]
        if any(each.annotation is str for each in declared) and not isinstance(setting.value, str):
            setting = Setting(key, written)  # Text stays text, even if it looks like a list.
        allowed = target is not transport.read and not any(map(takes_paths_or_code, declared))
    if not allowed:
        raise ConfigError(
            f"{key}: run control cannot set this, because it takes no code, paths or wiring; "
            "change the configuration file, and restart the services"
        )
    if _leads_elsewhere(setting.value):
        raise ConfigError(f"{key}: run control takes no paths, and {written!r} looks like one")
    if not is_plain:
        raise ConfigError(f"{key}: {written!r} is not a number, a quantity or a name")
    setting.apply_to(tables)
    return key


def _table_of_parameter(key: str, config: Config) -> Any:
    """The table whose code has the parameter `key`, or None if that is not a parameter's key."""
    if not _MAY_BE_PARAMETER.fullmatch(fold_case(key)):
        return None
    group, name, parameter = key.split(".")
    tables = getattr(config, fold_case(group))
    if name not in tables:
        raise ConfigError(f"{key}: {name!r} is unknown; {suggest(name, tables)}")
    is_field = fold_case(parameter) in type(tables[name]).model_fields
    if is_field or getattr(tables[name], "use", None):
        return None if is_field else tables[name]
    # A front end often has both a source and a module, and the module has its parameters.
    hint = suggest(parameter, type(tables[name]).model_fields)
    if name in config.modules:
        hint = f"to set a parameter of the module of that name, write modules.{name}.{parameter}"
    raise ConfigError(f"{key}: source {name} has no key {parameter!r}; {hint}")


def _code(use: str, config: Config, key: str) -> Any:
    """What `use` names, or None if it cannot be imported here.

    A module's libraries may be only on the host that runs it, which then makes the checks.
    """
    try:
        return find(use, config.directory, key)
    except ConfigError:
        return None


def _leads_elsewhere(value: Any) -> bool:
    if isinstance(value, dict):
        return _leads_elsewhere([*value, *value.values()])
    if isinstance(value, list):
        return any(map(_leads_elsewhere, value))
    return isinstance(value, str) and bool(_LEADS_ELSEWHERE.search(value))


def _leave_out(names: set[str], config: Config, tables: dict[str, Any]) -> None:
    """Remove these sources with their modules, and these modules without ports."""
    placed, sources = place_modules(config), value_of(tables, "sources")
    known = {*config.sources, *(name for name, each in placed.items() if each.source is None)}
    for name in sorted(names - known):
        raise ConfigError(f"there is no source {name!r}; {suggest(name, known)}")
    for name in names & config.sources.keys():
        del sources[name]
    if not sources:
        raise ConfigError("a run needs at least one source")
    gone = {name for name, each in placed.items() if (each.source or name) in names}

    def still_there(name: str) -> list[str]:
        """A module that is left out passes its place in the order on to those before it."""
        if name not in (gone if name in config.modules else names):
            return [name]
        left_out = (
            [name] if name in config.modules else [m for m in gone if placed[m].source == name]
        )
        return [
            n for m in left_out for each in placed[m].table.starts_after for n in still_there(each)
        ]

    for name, module in placed.items():
        group, _, own_name = module.key.partition(".")
        if name in gone:
            value_of(tables, group).pop(own_name, None)
        elif module.table.starts_after:
            table = value_of(tables, group)[own_name]
            earlier = [n for each in module.table.starts_after for n in still_there(each)]
            table[find_key(table, "starts_after")] = earlier
