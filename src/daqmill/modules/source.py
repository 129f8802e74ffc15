"""The format `module`: rows that a module makes itself, as NumPy records or dicts of arrays."""

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from daqmill.config.modules import CALL_TIMEOUT_PICOSECONDS
from daqmill.modules.buffers import pieces
from daqmill.rows import Rows
from daqmill.section import Listed, Name
from daqmill.sources.address import module_of
from daqmill.sources.source import Reader, Source
from daqmill.units import Duration

_FieldType = Annotated[
    Literal["u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f4", "f8"],
    BeforeValidator(lambda text: str(text).strip().lower().lstrip("<>")),
]
_FieldName = Annotated[Name, BeforeValidator(str.lower)]


class ModuleSource(Source):
    """Rows that your own code makes. Keys that are not named here are its parameters."""

    model_config = ConfigDict(extra="allow")

    use: str | None = None
    """The source's one module: "file.py:name", "package.module:name" or an installed name."""
    url: str | None = None
    """Instead of `use`: "module://name", which names the last of several in `[modules.*]`."""
    fields: Annotated[dict[_FieldName, _FieldType], Field(max_length=1024)]
    """The fields of a row. The key is `time`, or `number` when building by number."""
    starts_after: Annotated[tuple[str, ...], Listed] = ()
    """With `use`: the modules or sources that start before this one. It stops before they do."""
    call_timeout: Duration = CALL_TIMEOUT_PICOSECONDS
    """With `use`: how long a transition or a command of the module may take."""

    @model_validator(mode="after")
    def _keys_fit_together(self) -> Self:
        if (self.use is None) == (self.url is None) or module_of(self.url or "module://") is None:
            raise ValueError('give either use = "file.py:name" or url = "module://name"')
        if self.url and self.model_extra:
            raise ValueError(f"unknown key {min(self.model_extra)!r}; parameters go in [modules]")
        if self.url and (keys := self.model_fields_set & {"starts_after", "call_timeout"}):
            raise ValueError(f"{min(keys)!r} belongs in the module's table in [modules]")
        kind, _ = self.fields.get(self._by, "f8")
        if kind == "f":
            raise ValueError(f"fields: building by {self._by} needs an integer called {self._by!r}")
        if "source" in self.fields:
            raise ValueError("fields: 'source' is the name of daqmill's own field; choose another")
        return self

    def set_defaults(self) -> None:
        kind, size = self.fields.get(self._by, "f8")
        if kind == "u":
            self.default(bits=8 * int(size))

    @property
    def live(self) -> bool:
        return True

    @property
    def counts_from(self) -> None:
        return None

    def template(self) -> Rows:
        return Rows(np.empty(0, np.int64), np.empty(0, self._dtype))

    @property
    def blank_position(self) -> Any:
        return {"first": None}

    def open(self, position: Any = None) -> Reader:
        raise TypeError("this source needs its modules; use modules.readers.open_source")

    @cached_property
    def _dtype(self) -> np.dtype[np.void]:
        fields = [field for field in self.fields.items() if field[0] != self._by]
        return np.dtype(fields, align=True)

    def rows_from(self, item: Any) -> list[Rows]:
        """A checked copy of each piece of an item, so that the module may refill its arrays."""
        return [self._rows(piece) for piece in pieces(item)]

    def _rows(self, item: Any) -> Rows:
        names = item if isinstance(item, Mapping) else getattr(item, "dtype", np.dtype(int)).names
        if names is None:
            raise TypeError(
                f"rows are NumPy records or a dict of arrays, not {type(item).__name__}"
            )
        columns = {name.lower(): np.asarray(item[name]) for name in names}
        if columns.keys() != self.fields.keys():
            raise ValueError(
                f"it sent {list(columns)}, but the source's fields are {list(self.fields)}"
            )
        key = np.atleast_1d(self._typed(self._by, columns.pop(self._by))).astype(np.int64)
        data = np.empty(len(key), self._dtype)
        for name, column in columns.items():
            if column.shape not in ((), key.shape):
                raise ValueError(f"{name} has shape {column.shape}, but {self._by} {key.shape}")
            data[name] = self._typed(name, column)
        return Rows(key, data)

    def _typed(self, name: str, column: NDArray[Any]) -> NDArray[Any]:
        """`column` in the type of its field. Raises ValueError if an integer would change."""
        dtype = np.dtype(self.fields[name])
        if column.ndim > 1:
            raise ValueError(f"{name} must have one number for each row")
        with np.errstate(invalid="ignore"):
            typed = column.astype(dtype, copy=False)
        exact = dtype.kind == "f" or np.can_cast(column.dtype, dtype)
        if not exact and (wrong := typed != column).any():
            raise ValueError(f'{name} = {column[wrong][0]} does not fit in "{self.fields[name]}"')
        return typed
