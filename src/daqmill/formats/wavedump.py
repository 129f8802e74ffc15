"""The source `wavedump`, which reads the binary files of CAEN's WaveDump that have headers.

A record is one waveform of one channel. Its header has six little-endian 32-bit words: the record's
size in bytes, the board, the pattern, the channel, the event counter and the trigger time tag.
"""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import awkward as ak
import numpy as np
from pydantic import model_validator

from daqmill.data import arrays
from daqmill.data.fragments import offsets_of
from daqmill.data.kernel import I64, U8, Out, kernel
from daqmill.formats.scanning import BROKEN, INCOMPLETE
from daqmill.rows import MAX_FRAGMENT_BYTES, Rows
from daqmill.section import AnyCase
from daqmill.sources.decoder import Decoded, Window, flaws_of, joined, word_at
from daqmill.sources.encoded import EncodedSource
from daqmill.sources.source import LikelyKeys

_HEADER_BYTES = 24
# For an x742, newer versions add the DC offset and the first cell of the DRS4 chip.
_LONG_HEADER_BYTES = 32
# No ADC that WaveDump reads has more than 14 bits, so a larger sample is of another type.
_MAX_SAMPLE = 2**14 - 1
# The corrections of an x742 can take its 12-bit samples a little out of range, but never this far.
_MAX_CORRECTED_SAMPLE = 2**16


# The files do not state the type of their samples. Those of the other families have 16 bits.
_SAMPLE_TYPES = {"x721": "u1", "x731": "u1", "x742": "<f4"}
# These ticks and widths are from CAEN's manuals. For other families, the user gives the tick.
_TICK_PICOSECONDS = {"x724": 10_000, "x725": 8000, "x730": 8000}
_NUMBER_BITS = 24
_TIME_BITS = 31  # The bit above these only says that the time tag has wrapped.
_Digitizer = Literal["x720", "x721", "x724", "x725", "x730", "x731", "x740", "x742", "x751", "x761"]


@kernel
def _stated_bytes(data: U8, at: int) -> int:
    """The size that the header at `at` states, or BROKEN if there is no plausible header."""
    size, board = word_at(data, at, False), word_at(data, at + 4, False)
    pattern, channel = word_at(data, at + 8, False), word_at(data, at + 12, False)
    too_wide = board >> 8 | pattern >> 16 | channel >> 8 | word_at(data, at + 16, False) >> 24
    return BROKEN if too_wide or size <= _HEADER_BYTES else size


@kernel
def _record_bytes(data: U8, at: int, sample_bytes: int, final: bool) -> int:
    """The size of the record at `at`, or BROKEN or INCOMPLETE.

    A record has no end mark, so it counts only if another header or the end of the file follows.
    """
    if at + _HEADER_BYTES > len(data):
        return INCOMPLETE
    size = _stated_bytes(data, at)
    if size == BROKEN or size > MAX_FRAGMENT_BYTES or size & sample_bytes - 1:
        return BROKEN
    if at + size + _HEADER_BYTES > len(data):
        return size if final and at + size <= len(data) else INCOMPLETE
    return BROKEN if _stated_bytes(data, at + size) == BROKEN else size


@kernel
def _find_records(
    data: U8, sample_bytes: int, final: bool, starts: Out[I64], stops: Out[I64], bad: Out[U8]
) -> tuple[int, int]:
    """Fill in where the records lie, and mark other bytes. Returns the bytes used and the count."""
    at = count = 0
    while at < len(data):
        size = _record_bytes(data, at, sample_bytes, final)
        if size == INCOMPLETE and not final:
            break
        if size < 0:
            bad[at], size = 1, 1
        else:
            starts[count], stops[count] = at, at + size
            count += 1
        at += size
    return at, count


class WaveDumpSource(EncodedSource):
    """This source reads the waveforms that CAEN's WaveDump writes as binary files with headers."""

    digitizer: Annotated[_Digitizer, AnyCase] | None = None
    """The family of the digitizer, which sets the type of the samples; the default is 16 bits. For
    an x724, x725 or x730 it also sets `tick`, which building by time needs."""

    keys_stand_alone: ClassVar[bool] = True

    @classmethod
    def likely_keys(cls, path: Path) -> Iterator[LikelyKeys]:
        yield LikelyKeys(by="number")
        yield LikelyKeys({"digitizer": "x742"}, "number")

    @property
    def _sample_type(self) -> np.dtype[Any]:
        return np.dtype(_SAMPLE_TYPES.get(self.digitizer or "", "<u2"))

    def set_defaults(self) -> None:
        if self.by_time:
            self.default(bits=_TIME_BITS, number_bits=_NUMBER_BITS)
            if self.digitizer in _TICK_PICOSECONDS:
                self.default(tick=Fraction(_TICK_PICOSECONDS[self.digitizer]))
        else:
            self.default(bits=_NUMBER_BITS)

    @model_validator(mode="after")
    def _tick_is_known(self) -> Self:
        if self.by_time and "tick" not in self.model_fields_set:
            raise ValueError(
                "tick: is missing, and the files do not state it; give the unit of the trigger "
                f"time tag, or name the `digitizer` if it is one of {', '.join(_TICK_PICOSECONDS)}"
            )
        return self

    def stated_bytes(self, data: U8) -> int:
        return _stated_bytes(data, 0) if len(data) >= _HEADER_BYTES else 0

    def recognise(self, head: Window, state: Any) -> Any:
        if (
            _record_bytes(head.data, 0, 1, head.final) == BROKEN
            or self.stated_bytes(head.data) <= 0
        ):
            raise ValueError(
                "not a binary WaveDump file with headers; WaveDump writes those with "
                "OUTPUT_FILE_FORMAT BINARY and OUTPUT_FILE_HEADER YES"
            )
        kind = self._sample_type
        data = head.data[_LONG_HEADER_BYTES : self.stated_bytes(head.data)]
        samples = data[: len(data) - len(data) % kind.itemsize].view(kind)
        most = _MAX_CORRECTED_SAMPLE if kind.kind == "f" else _MAX_SAMPLE
        if self.stated_bytes(head.data) % kind.itemsize or not (abs(samples) <= most).all():
            raise ValueError(
                f"its samples are not of the type {kind.name}; name the `digitizer`, such as "
                '"x742" for floating-point samples or "x731" for 8-bit samples'
            )
        return state

    def empty(self, state: Any) -> Rows:
        return self._rows(np.empty(0, np.uint8), *np.empty((2, 0), np.int64))

    def decode(self, window: Window, state: Any) -> Decoded:
        data, sample_bytes = window.data, self._sample_type.itemsize
        starts, stops = np.empty((2, len(data) // _HEADER_BYTES), np.int64)
        bad = np.zeros(len(data), np.uint8)
        used, count = _find_records(data, sample_bytes, window.final, starts, stops, bad)
        rows = self._rows(data, starts[:count], stops[:count])
        return Decoded(rows, used, None, flaws_of(bad[:used], "not a whole WaveDump record"))

    def _rows(self, data: U8, starts: I64, stops: I64) -> Rows:
        firsts = starts + _HEADER_BYTES
        header = joined(data, starts, firsts).view("<u4").reshape(-1, _HEADER_BYTES // 4)
        columns = {
            "board": header[:, 1].astype(np.uint16),
            "channel": header[:, 3].astype(np.uint16),
            "pattern": header[:, 2].astype(np.uint16),
            "number": header[:, 4],
            "time_tag": header[:, 5] & 2**_TIME_BITS - 1,
        }
        if self.digitizer == "x742":
            # It records a multiple of 8 samples, so the size tells the two headers apart.
            is_long = (stops - starts) % _LONG_HEADER_BYTES == 0
            firsts = np.where(is_long, starts + _LONG_HEADER_BYTES, firsts)
            cells = joined(data, firsts - 4, firsts).view("<u4").astype(np.int16)
            columns["start_cell"] = np.where(is_long, cells, np.int16(-1))
        key = columns["time_tag"] if self.by_time else columns.pop("number")
        samples = joined(data, firsts, stops).view(self._sample_type)
        offsets = offsets_of((stops - firsts) // samples.itemsize)
        waveforms = arrays.listed(offsets, ak.contents.NumpyArray(samples))
        nested = ak.Array(arrays.records(samples=waveforms))
        return Rows(key.astype(np.int64), arrays.structured(columns, len(key)), nested=nested)
