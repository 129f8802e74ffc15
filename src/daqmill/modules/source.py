"""The format `module`: rows that a module makes itself, as NumPy records or dicts of arrays."""

import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

import awkward as ak
import numpy as np
from numpy.typing import NDArray
from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    model_validator,
)

from daqmill.config.modules import CALL_TIMEOUT_PICOSECONDS
from daqmill.data import arrays
from daqmill.data.number_lists import lists_from
from daqmill.modules.buffers import pieces
from daqmill.rows import Rows
from daqmill.section import Listed, Name, absolute
from daqmill.sources.address import module_of
from daqmill.sources.source import Reader, Source
from daqmill.units import Duration

_TYPE = re.compile(r"([ui][1248]|f[48])(\[([1-9][0-9]{0,7})?\])?")


def _field_type(given: Any) -> str:
    text = "".join(str(given).lower().split()).lstrip("<>")
    if not _TYPE.fullmatch(text):
        raise ValueError(
            f"{given!r} is not a type; write u1, u2, u4, u8, i1, i2, i4, i8, f4 or f8, with "
            '"u2[64]" for an array, and "u2[]" for one of varying length'
        )
    return text


def _table_or_parameter(given: Any, info: ValidationInfo) -> Any:
    is_table = isinstance(given, str | Path) and re.search(r"(?i)\.(csv|tsv|txt)$", str(given))
    return absolute(given, (info.context or {})["directory"]) if is_table else given


_FieldType = Annotated[str, BeforeValidator(_field_type)]
_FieldName = Annotated[Name, BeforeValidator(str.lower)]


class ModuleSource(Source):
    """Rows that your own code makes. Keys that are not named here are its parameters."""

    model_config = ConfigDict(extra="allow")

    use: str | None = None
    """The source's one module: "file.py:name", "package.module:name" or an installed name."""
    url: str | None = None
    """Instead of `use`: "module://name", which names the last of several in `[modules.*]`."""
    fields: Annotated[dict[_FieldName, _FieldType], Field(max_length=1024)]
    """The fields of a row. The key is `time`, or `number` when building by number. A type such
    as `"u2[64]"` is an array, and `"u2[]"` is one of varying length."""
    channels: Annotated[Any, AfterValidator(_table_or_parameter)] = None
    """A channel table, if this is the name of a `.csv`, `.tsv` or `.txt` file. Any other value is
    a parameter of the module."""
    starts_after: Annotated[tuple[str, ...], Listed] = ()
    """With `use`: the modules or sources that start before this one. It stops before they do."""
    call_timeout: Duration = CALL_TIMEOUT_PICOSECONDS
    """With `use`: how long a transition or a command of the module may take."""

    @model_validator(mode="after")
    def _keys_fit_together(self) -> Self:
        if (self.use is None) == (self.url is None) or module_of(self.url or "module://") is None:
            raise ValueError('give either use = "file.py:name" or url = "module://name"')
        if self.url and self.parameters:
            raise ValueError(f"unknown key {min(self.parameters)!r}; parameters go in [modules]")
        if self.url and (keys := self.model_fields_set & {"starts_after", "call_timeout"}):
            raise ValueError(f"{min(keys)!r} belongs in the module's table in [modules]")
        if self.fields.get(self._by, "f8").startswith("f") or self._by in self._arrays:
            raise ValueError(f"fields: building by {self._by} needs an integer called {self._by!r}")
        if "source" in self.fields:
            raise ValueError("fields: 'source' is the name of daqmill's own field; choose another")
        return self

    def set_defaults(self) -> None:
        key_type = np.dtype(self.fields.get(self._by, "f8")[:2])
        if key_type.kind == "u":
            self.default(bits=8 * key_type.itemsize)

    @property
    def parameters(self) -> dict[str, Any]:
        """The keys that are for the module."""
        is_parameter = self.channels is not None and self.channel_table is None
        return (self.model_extra or {}) | ({"channels": self.channels} if is_parameter else {})

    @property
    def live(self) -> bool:
        return True

    @property
    def counts_from(self) -> None:
        return None

    def template(self) -> Rows:
        return self._rows({name: np.empty(0, np.uint8) for name in self.fields})

    @property
    def blank_position(self) -> Any:
        return {"first": None}

    def open(self, position: Any = None) -> Reader:
        raise TypeError("this source needs its modules; use modules.readers.open_source")

    @cached_property
    def _dtype(self) -> np.dtype[np.void]:
        fields = [each for each in self.fields.items() if each[0] not in (self._by, *self._arrays)]
        return np.dtype(fields, align=True)

    @cached_property
    def _arrays(self) -> dict[str, int | None]:
        """The fields that are arrays, each with its length unless that varies."""
        lengths = {name: text[3:-1] for name, text in self.fields.items() if "[" in text}
        return {name: int(length) if length else None for name, length in lengths.items()}

    def rows_from(self, item: Any) -> list[Rows]:
        """A checked copy of each piece of an item, so that the module may refill its arrays."""
        return [self._rows(piece) for piece in pieces(item)]

    def _rows(self, item: Any) -> Rows:
        names = item if isinstance(item, Mapping) else getattr(item, "dtype", np.dtype(int)).names
        if names is None:
            raise TypeError(
                f"rows are NumPy records or a dict of arrays, not {type(item).__name__}"
            )
        columns = {name.lower(): item[name] for name in names}
        if columns.keys() != self.fields.keys():
            raise ValueError(
                f"it sent {list(columns)}, but the source's fields are {list(self.fields)}"
            )
        given_key = self._typed(self._by, np.asarray(columns[self._by]))
        key = np.atleast_1d(given_key).astype(np.int64)
        data = np.empty(len(key), self._dtype)
        for name in self._dtype.names or ():
            column = np.asarray(columns[name])
            if column.shape not in ((), key.shape):
                raise ValueError(f"{name} has shape {column.shape}, but {self._by} {key.shape}")
            data[name] = self._typed(name, column)
        # With a single number as its key, an item is one row.
        lists = {
            name: self._lists(name, columns[name] if given_key.ndim else [columns[name]], len(key))
            for name in self._arrays
        }
        return Rows(key, data, nested=ak.Array(arrays.records(**lists)) if lists else None)

    def _lists(self, name: str, column: Any, rows: int) -> arrays.Layout:
        """A checked copy of an array field. Raises ValueError."""
        try:
            offsets, numbers = arrays.lists(lists_from(column))
        except ValueError as error:
            raise ValueError(f"{name} {error}") from None
        if len(offsets) - 1 != rows:
            raise ValueError(f"{name} has {len(offsets) - 1} rows, but {self._by} has {rows}")
        length, counts = self._arrays[name], np.diff(offsets)
        if length and (wrong := counts[counts != length]).size:
            raise ValueError(
                f'{name} has {wrong[0]} numbers in a row, but its type is "{self.fields[name]}"; '
                f'for a varying length, write "{self.fields[name][:2]}[]"'
            )
        typed = self._typed(name, numbers.data)
        return arrays.listed(offsets, typed.copy() if typed is numbers.data else typed)

    def _typed(self, name: str, column: NDArray[Any]) -> NDArray[Any]:
        """`column` in the type of its field. Raises ValueError if an integer would change."""
        dtype = np.dtype(self.fields[name][:2])
        if column.ndim > 1:
            raise ValueError(f'{name} must have one number for each row, or a type like "u2[64]"')
        with np.errstate(invalid="ignore"):
            typed = column.astype(dtype, copy=False)
        exact = dtype.kind == "f" or np.can_cast(column.dtype, dtype)
        if not exact and (wrong := typed != column).any():
            raise ValueError(f'{name} = {column[wrong][0]} does not fit in "{self.fields[name]}"')
        return typed
