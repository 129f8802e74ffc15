"""Where the fields of a binary record lie, from the types that a configuration gives them."""

import re
from typing import Annotated, Any, NamedTuple

import awkward as ak
import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, Field

from daqmill.data import arrays
from daqmill.data.kernel import U8
from daqmill.rows import MAX_FRAGMENT_BYTES
from daqmill.section import Name, fold_case
from daqmill.units import size_text

_NUMBER = re.compile(r"([<>]?)([ui][1-8]|f[48])")
_ARRAY = re.compile(r"([<>]?)([ui][1248]|f[48]) *\[ *([1-9][0-9]{0,7}) *\]")
_PADDING = re.compile(r"pad ?([1-9][0-9]{0,4})")
_BITS = re.compile(r"(signed +)?([\w-]+) *\[ *([0-9]{1,2}) *: *([0-9]{1,2}) *\]")
_NUMPY_SIZES = (1, 2, 4, 8)


class StoredField(NamedTuple):
    """A number, or an array of numbers, that takes whole bytes of a record."""

    offset: int
    order: str  # "<", ">", or "" if the user gave none
    kind: str  # NumPy's letter: u, i or f
    size: int  # of one number
    length: int = 0  # of an array

    @property
    def dtype(self) -> str:
        return f"{self.order or '<'}{self.kind}{self.size}"


class _BitField(NamedTuple):
    """A number that is cut from some bits of the stored field `word`."""

    word: str
    low: int
    width: int
    signed: bool


class Layout:
    """The fields of a record. Stored fields lie end to end, and bit fields are cut from them."""

    def __init__(self, fields: dict[str, str]) -> None:
        self.stored: dict[str, StoredField] = {}
        self._bits: dict[str, _BitField] = {}
        self.size = 0
        for name, text in fields.items():
            if match := _NUMBER.fullmatch(text):
                self.stored[name] = StoredField(self.size, match[1], match[2][0], int(match[2][1]))
                self.size += self.stored[name].size
            elif match := _ARRAY.fullmatch(text):
                size, length = int(match[2][1]), int(match[3])
                self.stored[name] = StoredField(self.size, match[1], match[2][0], size, length)
                self.size += size * length
            elif match := _PADDING.fullmatch(text):
                self.size += int(match[1])
            elif match := _BITS.fullmatch(text):
                low, stop = int(match[3]), int(match[4])
                self._bits[name] = _BitField(match[2], low, stop - low, bool(match[1]))
            else:
                raise ValueError(
                    f'{name} = "{text}" is not a type; write it like "<u4" (4 bytes, '
                    'little-endian), ">i2" (big-endian), "<f8", "pad 2", "word[0:12]" or '
                    '"<u2[64]" (an array of one length, whose numbers have 1, 2, 4 or 8 bytes)'
                )
        if self.size > MAX_FRAGMENT_BYTES:
            raise ValueError(f"a record is over the limit of {size_text(MAX_FRAGMENT_BYTES)}")
        self.arrays = [name for name, field in self.stored.items() if field.length]
        words = {bits.word for bits in self._bits.values()}
        for name, (word, low, width, _) in self._bits.items():
            if word not in self.stored or self.stored[word].kind == "f" or word in self.arrays:
                raise ValueError(
                    f"{name} is cut from {word!r}, which is not a stored integer field"
                )
            if width < 1 or low + width > self.width(word):
                raise ValueError(
                    f"{name} must be [lowest bit:past the highest] within {word}, which is "
                    f'"{word}[0:{self.width(word)}]"'
                )
        numbers = self._bits.keys() | (self.stored.keys() - words - set(self.arrays))
        self.names = [name for name in fields if name in numbers]  # those that are not arrays

    def width(self, name: str) -> int:
        """The number of bits in a field."""
        return self._bits[name].width if name in self._bits else 8 * self.stored[name].size

    def kind(self, name: str) -> str:
        """NumPy's letter for the type of a field."""
        return self.column(np.empty(0, np.uint8), name).dtype.kind

    def in_place(self, data: U8, names: list[str]) -> NDArray[np.void] | None:
        """These fields of the records in `data`, if NumPy can use them as they lie."""
        if self.arrays:  # Their bytes would be sent and stored twice.
            return None
        fields = [self.stored.get(name) for name in names]
        usable = [f for f in fields if f and f.size in _NUMPY_SIZES and np.dtype(f.dtype).isnative]
        return self._view(data, names) if names and len(usable) == len(names) else None

    def column(self, data: U8, name: str) -> NDArray[Any]:
        """One field of the records in `data`."""
        if name in self._bits:
            word, low, width, signed = self._bits[name]
            return _extract_bits(self.column(data, word), low, width, signed)
        offset, order, kind, size, _ = self.stored[name]
        if size in _NUMPY_SIZES:
            return self._view(data, [name])[name]
        wide = np.zeros((len(data) // self.size, 8), np.uint8)
        lowest_first = wide[:, size - 1 :: -1] if order == ">" else wide[:, :size]
        lowest_first[:] = data.reshape(-1, self.size)[:, offset : offset + size]
        return _extract_bits(wide.view("<u8")[:, 0], 0, 8 * size, kind == "i")

    def lists(self, data: U8, name: str) -> arrays.Layout:
        """An array field of the records in `data`. It is copied only to be aligned or swapped."""
        field, count = self.stored[name], len(data) // self.size
        dtype, rest = np.dtype(field.dtype), data[field.offset :]
        numbers, step = rest[: len(rest) - len(rest) % field.size].view(dtype), self.size
        if self.size % field.size or not (numbers.flags.aligned and dtype.isnative):
            step = field.size * field.length
            own = data.reshape(count, self.size)[:, field.offset : field.offset + step].view(dtype)
            numbers = own.astype(dtype.newbyteorder("="), order="C").reshape(-1)
        starts = np.arange(count) * (step // field.size)
        return arrays.spanned(starts, starts + field.length, ak.contents.NumpyArray(numbers))

    def _view(self, data: U8, names: list[str]) -> NDArray[np.void]:
        fields = [self.stored[name] for name in names]
        formats, offsets = [f.dtype for f in fields], [f.offset for f in fields]
        spec: Any = {"names": names, "formats": formats, "offsets": offsets, "itemsize": self.size}
        dtype: np.dtype[np.void] = np.dtype(spec)
        return data.view(dtype)


def _extract_bits(words: NDArray[Any], low: int, width: int, signed: bool) -> NDArray[Any]:
    """The `width` bits from bit `low` of each word, in the smallest type that holds them."""
    top = words.astype(np.uint64) << np.uint64(64 - low - width)
    values = (top.view(np.int64) if signed else top) >> (64 - width)
    size = next(size for size in _NUMPY_SIZES if 8 * size >= width)
    return values.astype(f"{'i' if signed else 'u'}{size}")


def _checked(fields: dict[str, str]) -> dict[str, str]:
    lowered = {fold_case(name): fold_case(text.strip()) for name, text in fields.items()}
    if len(lowered) < len(fields):
        raise ValueError("two fields differ only in letter case")
    Layout(lowered)
    return lowered


Fields = Annotated[dict[Name, str], Field(max_length=1024), AfterValidator(_checked)]
