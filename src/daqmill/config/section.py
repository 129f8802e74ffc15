"""What all tables of the configuration share."""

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
    """

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        known: dict[str, Any] = {}
        for key, value in table.items():
            name = key.lower() if key.lower() in cls.model_fields else key
            if name in known:
                raise ValueError(f"{name!r} is given twice")
            if name not in cls.model_fields and cls.model_config["extra"] == "forbid":
                raise ValueError(f"unknown key {key!r}; {suggest(key, cls.model_fields)}")
            known[name] = value
        return known


def _name(name: str) -> str:
    if not (name.isascii() and name.replace("-", "_").isidentifier() and len(name) <= 48):
        raise ValueError(
            f"{name!r} is no valid name; use up to 48 letters, digits, _ and -, a letter first"
        )
    return name


def _absolute(path: Path, info: ValidationInfo) -> Path:
    return Path((info.context or {}).get("folder", ""), path.expanduser()).absolute()


# Names go into file names, queue names and labels, so they are kept plain.
Name: TypeAlias = Annotated[str, AfterValidator(_name)]
ConfigPath: TypeAlias = Annotated[Path, AfterValidator(_absolute)]
# For a choice among words: `Annotated[Literal["time", "number"], AnyCase]`.
AnyCase = BeforeValidator(lambda word: word.lower() if isinstance(word, str) else word)
