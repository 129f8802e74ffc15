"""The base class of the configuration's tables, and the one rule for letter case in them."""

import ast
import inspect
import re
import textwrap
from collections.abc import Generator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, TypeAlias

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationInfo,
    model_validator,
)

from daqmill.errors import suggest


def fold_case(word: Any) -> Any:
    """A key or a keyword in the lower case that the code uses. Other values are unchanged."""
    return word.lower() if isinstance(word, str) else word


def find_key(table: Mapping[str, Any], key: str) -> str:
    """How `table` spells `key`, or `key` itself if the table has it in no letter case."""
    if key in table:
        return key
    return next((other for other in table if fold_case(other) == fold_case(key)), key)


def value_of(table: Mapping[str, Any], key: str) -> Any:
    """The value of `key` in a table that has not been validated yet, or None."""
    return table.get(find_key(table, key))


class Section(BaseModel):
    """A table of the configuration. Its keys may be in any letter case; unknown ones are refused.

    Validators find `directory`, that of the configuration file, in their context. Those of a source
    or an output also find `by`, the build mode. Validators never touch data files, because only a
    source's own SEB may be able to see them. The string after a field describes it in the manual.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        known: dict[str, Any] = {}
        for key, value in table.items():
            name = fold_case(key) if fold_case(key) in cls.model_fields else key
            if name in known:
                raise ValueError(f"{name!r} is given twice, in different letter cases")
            if name not in cls.model_fields and cls.model_config["extra"] == "forbid":
                raise ValueError(f"unknown key {key!r}; {suggest(key, cls.model_fields)}")
            known[name] = value
        return known

    def __iter__(self) -> Generator[tuple[str, Any], None, None]:
        """The keys and values. Pydantic's own loop fails if another thread caches a property."""
        yield from ((key, getattr(self, key)) for key in type(self).model_fields)
        yield from (self.model_extra or {}).items()


def meanings(section: type[Section]) -> dict[str, str]:
    """The description of each key, which is the string after its field.

    Pydantic could collect these, but it would then parse the source whenever daqmill starts.
    """
    found = {}
    for base in reversed(section.__mro__[: section.__mro__.index(Section)]):
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0]
        for pair in pairwise(definition.body):
            match pair:
                case ast.AnnAssign(target=ast.Name(key)), ast.Expr(ast.Constant(str(text))):
                    found[key] = " ".join(text.split())
    return {key: found[key] for key in section.model_fields if key in found}


def _name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z][\w-]{0,47}", name, re.ASCII):
        raise ValueError(
            f"{name!r} is not a valid name; start with a letter, "
            "and use up to 48 letters, digits, _ and -"
        )
    return name


def absolute(path: str | Path, directory: Path) -> Path:
    """The absolute form of a path that is written in a configuration in `directory`."""
    return (directory / Path(path).expanduser()).absolute()


def _absolute(path: Path, info: ValidationInfo) -> Path:
    return absolute(path, (info.context or {}).get("directory", Path()))


# Names go into file names, queue names and labels, so they are kept plain.
Name: TypeAlias = Annotated[str, AfterValidator(_name)]
ConfigPath: TypeAlias = Annotated[Path, AfterValidator(_absolute)]
# This lets a choice among words be in any case: `Annotated[Literal["time", "number"], AnyCase]`.
AnyCase = BeforeValidator(fold_case)
# This lets a single item stand for a list of one: `Annotated[tuple[str, ...], Listed]`.
Listed = BeforeValidator(lambda given: given if isinstance(given, list | tuple | dict) else [given])
