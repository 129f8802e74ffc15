"""What the page's form offers for a run: the parameters that can be set, and what to leave out."""

import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from daqmill.components.model.changes import PRESCALE
from daqmill.components.model.code import Code
from daqmill.components.model.nodes import ComponentNode
from daqmill.components.plan import Plan, compile_plan
from daqmill.components.planning.changes import why_fixed
from daqmill.components.planning.needs import needed_by
from daqmill.config.schema import Config
from daqmill.config.settings import as_text
from daqmill.errors import ConfigError
from daqmill.modules.placement import modules_without_ports, place_modules
from daqmill.runs.formatting import ACTIVE_STATES
from daqmill.section import Section, fold_case, meanings
from daqmill.services.run_options import is_own_key, settable_parameters
from daqmill.units import picoseconds, size_in_bytes

# What a value of each type is called, and the same for the types that these functions read.
_KINDS = {int: "a whole number", float: "a number", str: "text"}
_KINDS_BY_READER = {picoseconds: "a time, with its unit", size_in_bytes: "a size, with its unit"}
_MARKDOWN_LINK = re.compile(r"\[([^]]*)\]\([^)]*\)")
_meanings = cache(meanings)


class RunForm:
    """The form of one controller. Users' code may be edited between runs, but never within one."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._form: dict[str, Any] | None = None

    def describe(self, status: Mapping[str, Any]) -> dict[str, Any]:
        """The form as JSON. During a run, it has the values that hold now. Raises ConfigError."""
        if not status["busy"]:
            self._plan, self._form = compile_plan(self._plan.given), None
        form = self._form = self._form or _form(self._plan)
        is_active = status["state"] in ACTIVE_STATES
        terms, changes = (status["terms"], status["changes"]) if is_active else ({}, [])
        settings = [*terms.get("settings", ()), *(s for each in changes for s in each["settings"])]
        pairs = (setting.partition("=") for setting in settings)
        values = {fold_case(key.strip()): value.strip().strip('"') for key, _, value in pairs}
        parameters = [
            each | {"value": values.get(fold_case(each["key"]), each["value"])}
            for each in form["parameters"]
        ]
        return form | {"parameters": parameters}


def _form(plan: Plan) -> dict[str, Any]:
    """The parameters of the code come first, since people set those most often."""
    config, graph = plan.given, plan.graph
    nodes = {node.where: node for node in graph.components}
    code = {where: node.code for where, node in nodes.items()}
    code |= {f"resources.{name}": each for name, each in graph.resources.items()}
    for module in place_modules(config).values():
        # A module's libraries may be only on the host that runs it.
        with suppress(ConfigError):
            code[module.key] = module.load(config.directory).code

    def can_change(where: str, name: str) -> bool:
        node: ComponentNode | None = nodes.get(where)
        return node is not None and not why_fixed(graph, node, name)

    of_code: list[dict[str, Any]] = []
    others: list[dict[str, Any]] = []
    for where, section in _tables(config):
        for name, about in _keys(where, section, code.get(where)).items():
            field = _field(f"{where}.{name}".lstrip("."), *about)
            is_of_code = name not in type(section).model_fields or name == PRESCALE
            field["can_change"] = can_change(where, name)
            (of_code if is_of_code else others).append(field)
    only_one = "a run needs a source" if len(config.sources) == 1 else ""
    sources = {name: only_one or needed_by(graph, [name]) for name in config.sources}
    sources |= dict.fromkeys(modules_without_ports(config), "")
    return {"parameters": [*of_code, *others], "sources": sources}


def _tables(config: Config) -> Iterator[tuple[str, Section]]:
    """Each table of the configuration that bears on a run, with its key."""
    for group, value in config:
        if isinstance(value, Section):
            yield group, value
        elif isinstance(value, dict) and group != "hooks":  # Those belong to no run.
            tables = ((name, each) for name, each in value.items() if isinstance(each, Section))
            yield from ((f"{group}.{name}", each) for name, each in tables)
    yield "", config


def _keys(where: str, section: Section, code: Code | None) -> dict[str, tuple[Any, Any, str]]:
    """By name, the value, the annotation and the meaning of each key that run control can set."""
    fields = type(section).model_fields
    found: dict[str, tuple[Any, Any, str]] = {}
    if code is None:
        found |= {name: (value, Any, "") for name, value in (section.model_extra or {}).items()}
    for each in settable_parameters(code.target, where) if code else ():
        if code and each.name in code.parameters:
            hint = each.annotation
            hint = type(each.default) if hint is inspect.Parameter.empty else hint
            notes = get_args(hint)[1:] if get_origin(hint) is Annotated else ()
            meaning = " ".join(note for note in notes if isinstance(note, str))
            found[each.name] = code.parameters[each.name].shown, hint, meaning
    own = [name for name in fields if is_own_key(f"{where}.{name}".lstrip("."))]
    values = section.model_dump(mode="json", include={*own})
    for name in own:
        meaning = _MARKDOWN_LINK.sub(r"\1", _meanings(type(section)).get(name, ""))
        found.setdefault(name, (values[name], fields[name].rebuild_annotation(), meaning))
    return found


def _field(key: str, value: Any, hint: Any, meaning: str) -> dict[str, Any]:
    kind, choices = _kind(hint)
    about = {"kind": kind, "choices": [*map(_text, choices)], "meaning": meaning.replace("`", "")}
    return {"key": key, "value": _text(value)} | about


def _text(value: Any) -> str:
    """A value as it is typed after KEY=."""
    value = value.value if isinstance(value, Enum) else value
    if value is None or isinstance(value, str):
        return value or ""
    return as_text({"a.key": value})[0].partition("=")[2]


def _kind(hint: Any) -> tuple[str, list[Any]]:
    """What values of this annotation are called, and all of them if there are only a few."""
    origin, parts = get_origin(hint), get_args(hint)
    if origin is Annotated:
        readers = [getattr(part, "func", None) for part in parts[1:]]
        kinds = [kind for reader, kind in _KINDS_BY_READER.items() if reader in readers]
        return (kinds[0], []) if kinds else _kind(parts[0])
    if origin in (Union, UnionType):
        first, *others = (part for part in parts if part is not NoneType)
        return ("", []) if others else _kind(first)
    if origin is Literal or hint is bool:
        return "", [*parts] or [True, False]
    if inspect.isclass(hint) and issubclass(hint, Enum):
        return "", [*hint]
    return next((kind for type_, kind in _KINDS.items() if hint is type_), ""), []
