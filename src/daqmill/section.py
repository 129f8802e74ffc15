"""What all tables of the configuration share."""

import ast
import inspect
import re
import textwrap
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


class Section(BaseModel):
    """A table of the configuration. Its keys may be in any letter case; unknown ones are refused.

    Validators find `folder` (that of the configuration file) and `by` (the build mode) in their
    context. They do not touch data files, which only a source's own SEB may be able to see.
    The string after a field tells users what it means.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        known: dict[str, Any] = {}
        for key, value in table.items():
            name = key.lower() if key.lower() in cls.model_fields else key
            if name in known:
                raise ValueError(f"{name!r} is given twice, in different letter cases")
            if name not in cls.model_fields and cls.model_config["extra"] == "forbid":
                raise ValueError(f"unknown key {key!r}; {suggest(key, cls.model_fields)}")
            known[name] = value
        return known


def meanings(section: type[Section]) -> dict[str, str]:
    """What each key means. Pydantic could keep this, but would parse the source at every start."""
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
            f"{name!r} is no valid name; use up to 48 letters, digits, _ and -, a letter first"
        )
    return name


def absolute(path: str | Path, directory: Path) -> Path:
    """A path as a configuration in `folder` spells it."""
    return (directory / Path(path).expanduser()).absolute()


def _absolute(path: Path, info: ValidationInfo) -> Path:
    return absolute(path, (info.context or {}).get("directory", Path()))


# Names go into file names, queue names and labels, so they are kept plain.
Name: TypeAlias = Annotated[str, AfterValidator(_name)]
ConfigPath: TypeAlias = Annotated[Path, AfterValidator(_absolute)]
# For a choice among words: `Annotated[Literal["time", "number"], AnyCase]`.
AnyCase = BeforeValidator(lambda word: word.lower() if isinstance(word, str) else word)
# For a list whose only item may stand alone: `Annotated[tuple[str, ...], Listed]`.
Listed = BeforeValidator(lambda given: given if isinstance(given, list | tuple | dict) else [given])
