"""Data models, which define types of collection as podio's YAML files do."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from daqmill.errors import ConfigError, first_line, suggest
from daqmill.formats.podio.types import OBJECT_ID, CollectionType, link_collection
from daqmill.formats.root.classes import Class, Member, Type, number_type

_SECTIONS = ("components", "datatypes", "interfaces", "links")
# A member has a type, a name, and perhaps a default value, a unit and a comment.
_DECLARATION = re.compile(
    r"\s*(?:std::array<(?P<item>.+?),\s*(?P<length>\d+)\s*>|(?P<type>.+?\s))\s*(?P<name>\w+)"
    r"\s*(?:\{(?P<default>.*?)\})?\s*(?:\[.*?\])?\s*(?://.*)?",
    re.DOTALL,
)


def read_model(path: Path) -> tuple[str, str]:
    """Return the name of the data model in a YAML file, and its definition as JSON."""
    try:
        import yaml
    except ImportError:
        raise ConfigError("a `model` needs `pip install 'daqmill[podio]'`") from None
    try:
        model = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise ConfigError(f"model: {path}: cannot be read: {first_line(error)}") from None
    if not (isinstance(model, dict) and model.get("datatypes") and "schema_version" in model):
        raise ConfigError(f"model: {path}: a data model has `schema_version` and `datatypes`")
    return next(iter(model["datatypes"])).partition("::")[0], json.dumps(model, default=str)


class DataModel:
    """The types of some data models. Of two that have one name, the earlier counts."""

    def __init__(self, models: Iterable[dict[str, Any]]) -> None:
        self._defined: dict[str, dict[str, tuple[Any, int]]] = {name: {} for name in _SECTIONS}
        for model in models:
            version = int(model.get("schema_version", 1))
            for section, defined in self._defined.items():
                for name, definition in (model.get(section) or {}).items():
                    defined.setdefault(name, (definition, version))

    def __contains__(self, name: str) -> bool:
        return name in self._defined["datatypes"] or name in self._defined["links"]

    def collection_type(self, name: str) -> CollectionType:
        """Return the collection of a type such as "edm4hep::Cluster". Raises ConfigError."""
        if name not in self:
            fix = suggest(name, [*self._defined["datatypes"], *self._defined["links"]])
            raise ConfigError(f"there is no type {name!r}; {fix}, or name its file in `model`")
        if name in self._defined["links"]:
            ends = self._defined["links"][name][0]
            targets = {end.lower(): self._collections_of(ends[end]) for end in ("From", "To")}
            return replace(link_collection(ends["From"], ends["To"]), targets=targets)
        definition, version = self._defined["datatypes"][name]
        vectors, many, single = (
            [_parse(text) for text in definition.get(part) or ()]
            for part in ("VectorMembers", "OneToManyRelations", "OneToOneRelations")
        )
        ranges = [f"{each['name']}_{edge}" for each in vectors + many for edge in ("begin", "end")]
        members = *self._members(definition), *(Member(each, "unsigned int") for each in ranges)
        targets = {
            each["name"]: self._collections_of(each["type"].strip()) for each in many + single
        }
        lists: dict[str, Type] = dict.fromkeys(targets, OBJECT_ID)
        lists |= {each["name"]: self._type(each["type"] or each[0]) for each in vectors}
        data = Class(f"{name}Data", version, members)
        return CollectionType(f"{name}Collection", version, data, lists, targets)

    def _collections_of(self, name: str) -> list[str]:
        """Return the types of the collections whose objects a relation to `name` can hold."""
        interface, _ = self._defined["interfaces"].get(name, ({"Types": [name]}, 0))
        return [f"{each}Collection" for each in interface["Types"]]

    def _members(self, definition: Any) -> list[Member]:
        members = []
        for each in map(_parse, definition.get("Members") or ()):
            kind, default = self._type(each["item"] or each["type"]), 0.0
            if each["length"] and isinstance(kind, Class):
                raise ConfigError(f"daqmill cannot write {each['name']!r}, an array of components")
            with suppress(ValueError):  # Other defaults are C++ that only a compiler can work out.
                default = float((each["default"] or "0").replace("true", "1").removesuffix("f"))
            members.append(Member(each["name"], kind, int(each["length"] or 0), default))
        return members

    def _type(self, name: str) -> Type:
        name = name.strip()
        if number := number_type(name):
            return number
        if name not in self._defined["components"]:
            raise ConfigError(f"there is no component {name!r}; name its file in `model`")
        definition, version = self._defined["components"][name]
        return Class(name, version, tuple(self._members(definition)))


def _parse(text: Any) -> re.Match[str]:
    if not (match := _DECLARATION.fullmatch(str(text))):
        raise ConfigError(f"model: {text!r} is not a type followed by a name")
    return match
