"""Fixed-size binary records, whose fields the configuration lists."""

import re
from functools import cached_property
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, Field, model_validator

from daqmill.config.section import Name
from daqmill.config.units import Size
from daqmill.kernel import U8
from daqmill.rows import Rows
from daqmill.sources.decoder import Datagrams, Decoded, Flaw, Window, count_lost, joined
from daqmill.sources.encoded import EncodedSource

_NUMBER = re.compile(r"[<>]?(?:[ui][1248]|f[48])")
_PADDING = re.compile(r"pad ?([1-9][0-9]{0,4})")
_BITS = re.compile(r"(signed +)?([\w-]+) *\[ *([0-9]{1,2}) *: *([0-9]{1,2}) *\]")


class _Bits(NamedTuple):
    word: str
    low: int
    width: int
    signed: bool


class _Layout:
    """Stored fields lie end to end. Bit fields take no room: they are cut from a stored one."""

    def __init__(self, fields: dict[str, str]) -> None:
        stored: dict[str, tuple[str, int]] = {}
        self.bits: dict[str, _Bits] = {}
        size = 0
        for name, text in fields.items():
            if _NUMBER.fullmatch(text):
                stored[name] = (text if text[0] in "<>" else f"<{text}", size)
                size += int(text[-1])
            elif match := _PADDING.fullmatch(text):
                size += int(match[1])
            elif match := _BITS.fullmatch(text):
                low, stop = int(match[3]), int(match[4])
                self.bits[name] = _Bits(match[2], low, stop - low, bool(match[1]))
            else:
                raise ValueError(
                    f'{name} = "{text}" is no type; write it like "<u4", ">i2", "<f8", "pad 2" '
                    'or "word[0:12]"'
                )
        formats, offsets = ([field[i] for field in stored.values()] for i in range(2))
        spec: Any = {"names": list(stored), "formats": formats, "offsets": offsets}
        self.dtype: np.dtype[np.void] = np.dtype(spec | {"itemsize": size})
        for name, (word, low, width, _) in self.bits.items():
            if word not in stored or self.dtype[word].kind == "f":
                raise ValueError(f"{name} is cut from {word!r}, which is no stored integer field")
            if width < 1 or low + width > 8 * self.dtype[word].itemsize:
                raise ValueError(f"{name} must be bits [first:past the last] within {word}")
        words = {bits.word for bits in self.bits.values()}
        self.names = [n for n in fields if n in self.bits or (n in stored and n not in words)]

    def width(self, name: str) -> int:
        return self.bits[name].width if name in self.bits else 8 * self.dtype[name].itemsize

    def kind(self, name: str) -> str:
        """NumPy's letter: u, i or f."""
        return self.column(np.empty(0, self.dtype), name).dtype.kind

    def column(self, records: NDArray[np.void], name: str) -> NDArray[Any]:
        if name not in self.bits:
            return records[name]
        word, low, width, signed = self.bits[name]
        top = records[word].astype(np.uint64) << np.uint64(64 - low - width)
        values = (top.view(np.int64) if signed else top) >> (64 - width)
        size = next(size for size in (1, 2, 4, 8) if 8 * size >= width)
        return values.astype(f"{'i' if signed else 'u'}{size}")


def _checked(fields: dict[str, str]) -> dict[str, str]:
    lowered = {name.lower(): text.strip().lower() for name, text in fields.items()}
    if len(lowered) < len(fields):
        raise ValueError("two fields differ only in letter case")
    _Layout(lowered)
    return lowered


_Fields = Annotated[dict[Name, str], Field(max_length=1024), AfterValidator(_checked)]


class RecordsSource(EncodedSource):
    fields: _Fields
    """The fields of a record, in order. The key is `time`, or `number` when building by number."""
    skip: Size | None = None
    """The length of a header at the start of each file or connection."""
    header: _Fields = {}
    """The fields at the start of each datagram. One called `sequence` counts datagrams."""

    marked: ClassVar[bool] = False
    takes_datagrams: ClassVar[bool] = True

    @model_validator(mode="after")
    def _has_key(self) -> Self:
        key, layout = self._by, self._layout
        if key not in layout.names:
            raise ValueError(f"fields: building by {key} needs a field called {key!r}")
        if layout.kind(key) == "f":
            raise ValueError(f"fields: {key!r} must be an integer")
        if "source" in layout.names:
            raise ValueError("fields: 'source' is the name of daqmill's own field; choose another")
        if "sequence" in self._header.names and self._header.kind("sequence") == "f":
            raise ValueError("header: 'sequence' must be an integer")
        if self.header and not self.url.lower().startswith("udp://"):
            raise ValueError("header is for udp:// only; for the header of a file, use skip")
        if layout.kind(key) == "u" and not self.epoch:
            self.default(bits=max(layout.width(key), 2))
        return self

    @property
    def counts_from(self) -> None:
        return None

    @cached_property
    def _layout(self) -> _Layout:
        return _Layout(self.fields)

    @cached_property
    def _header(self) -> _Layout:
        return _Layout(self.header)

    def empty(self, state: Any) -> Rows:
        return self._rows(np.empty(0, np.uint8))

    def decode(self, window: Window, state: Any) -> Decoded:
        size = len(window.data)
        if window.offset < (self.skip or 0):
            return Decoded(self.empty(state), min((self.skip or 0) - window.offset, size))
        used = size - size % self._layout.dtype.itemsize
        return Decoded(self._rows(window.data[:used]), used)

    def decode_datagrams(self, datagrams: Datagrams, state: Any) -> Decoded:
        data, starts, stops = datagrams.data, datagrams.bounds[:-1], datagrams.bounds[1:]
        head, size = self._header.dtype.itemsize, self._layout.dtype.itemsize
        headed = stops - starts >= head
        good = headed & ((stops - starts - head) % size == 0)
        reason = f"a datagram is not {head} bytes of header and then records of {size}"
        flaws = tuple(
            Flaw(start, stop, reason)
            for start, stop in zip(starts[~good].tolist(), stops[~good].tolist(), strict=True)
        )
        lost = 0
        if "sequence" in self._header.names and headed.any():
            headers = joined(data, starts[headed], starts[headed] + head).view(self._header.dtype)
            numbers = self._header.column(headers, "sequence").astype(np.int64)
            lost, state = count_lost(numbers, self._header.width("sequence"), state)
        rows = self._rows(joined(data, starts[good] + head, stops[good]))
        return Decoded(rows, len(data), state, flaws, lost)

    def _rows(self, data: U8) -> Rows:
        layout = self._layout
        records = data.view(layout.dtype)
        key = layout.column(records, self._by).astype(np.int64)
        names = [name for name in layout.names if name != self._by]
        if names and all(n not in layout.bits and layout.dtype[n].isnative for n in names):
            return Rows(key, records[names])
        columns = {name: layout.column(records, name) for name in names}
        fields = np.empty(len(key), [(n, c.dtype.newbyteorder("=")) for n, c in columns.items()])
        for name, column in columns.items():
            fields[name] = column
        return Rows(key, fields)
