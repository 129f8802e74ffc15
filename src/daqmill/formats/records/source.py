"""Fixed-size binary records, whose fields the configuration lists."""

import re
from difflib import get_close_matches
from functools import cached_property
from typing import Any, ClassVar, Self

import awkward as ak
import numpy as np
from pydantic import model_validator

from daqmill.data import arrays
from daqmill.data.kernel import I64, U8
from daqmill.errors import RunError
from daqmill.formats.records.layout import Fields, Layout
from daqmill.rows import Rows
from daqmill.sources.decoder import Datagrams, Decoded, Flaw, Window, joined
from daqmill.sources.encoded import EncodedSource
from daqmill.sources.sequence import check_sequence, checksums
from daqmill.units import Size

_SEQUENCE = "sequence"
_LIKE_SEQUENCE = re.compile(r"(.*[_-]|n|pkt|packet|frame)?(seq|sqn)")
# A name that is this similar to `sequence` differs from it by a letter or two.
_TYPO_LIKENESS = 0.75
_NO_SEQUENCE_NOTE = (
    "its datagrams have no `sequence` in their `header`, so losses on the way to this host cannot "
    "be seen"
)
_DUPLICATE_REASON = "a datagram came twice"
# The byte order is wrong if most steps between the swapped sequence numbers are 1. Fewer steps than
# this could be chance, and more numbers than this would add nothing.
_MIN_COMPARED_STEPS, _COMPARED_NUMBERS = 4, 64


class RecordsSource(EncodedSource):
    """This source reads binary rows of one size, whose fields you list. When building by time,
    `tick` is required."""

    fields: Fields
    """The fields of a record, in order. The key is the field `time`, or `number` when building by
    number. A type such as `"<u2[64]"` is an array."""
    skip: Size | None = None
    """The size of a header to pass over at the start of each file or connection."""
    header: Fields = {}
    """The fields at the start of each datagram. A field called `sequence` counts the datagrams, and
    the others are added to each row."""
    trailer: Size | None = None
    """How many bytes to pass over at the end of each datagram."""

    marked: ClassVar[bool] = False
    takes_datagrams: ClassVar[bool] = True
    keys_stand_alone: ClassVar[bool] = True

    def set_defaults(self) -> None:
        key = self._by
        layout = self._header if key in self._header.names else self._record
        if key in layout.names and layout.kind(key) == "u" and not self.epoch:
            self.default(bits=max(layout.width(key), 2))

    @model_validator(mode="after")
    def _has_key(self) -> Self:
        key, record, header = self._by, self._record, self._header
        layout = header if key in header.names else record
        if key in record.arrays:
            raise ValueError(f"fields: {key!r} must be one integer, not an array")
        if key not in layout.names:
            numbered = "number" in (*record.names, *header.names)
            hint = "; with only trigger numbers, set `follows` to the trigger unit" * numbered
            raise ValueError(f"fields: building by {key} needs a field called {key!r}{hint}")
        if layout.kind(key) == "f":
            raise ValueError(f"fields: {key!r} must be an integer")
        if not record.size:
            raise ValueError("fields: a record needs at least one")
        if "source" in (*record.names, *record.arrays, *header.names):
            raise ValueError("fields: 'source' is the name of daqmill's own field; choose another")
        return self

    @model_validator(mode="after")
    def _has_tick(self) -> Self:
        if self._by == "time" and "tick" not in self.model_fields_set:
            raise ValueError('tick: is missing; give the unit of `time`, like "8 ns" or "125 MHz"')
        return self

    @model_validator(mode="after")
    def _suits_datagrams(self) -> Self:
        if (self.header or self.trailer) and not self.url.lower().startswith("udp://"):
            raise ValueError(
                'header and trailer need a url like "udp://host:5000"; for a file, use skip'
            )
        if self.skip and self.url.lower().startswith("udp://"):
            raise ValueError('skip is not for datagrams; write header = { unused = "pad 8" }')
        if _SEQUENCE in self._header.names and self._header.kind(_SEQUENCE) == "f":
            raise ValueError(f"header: {_SEQUENCE!r} must be an integer")
        for name in self._header.names if _SEQUENCE not in self._header.names else ():
            if _LIKE_SEQUENCE.match(name) or get_close_matches(
                name, [_SEQUENCE], cutoff=_TYPO_LIKENESS
            ):
                raise ValueError(
                    f"header: did you mean {_SEQUENCE!r} for {name!r}? Only a field of that name "
                    "shows lost datagrams; if this one does not count datagrams, rename it"
                )
        for name in self._header.arrays:
            raise ValueError(f'header: {name!r} is an array; pass over it with "pad"')
        for name in set(self._header_fields) & {*self._record.names, *self._record.arrays}:
            raise ValueError(f"header: {name!r} is in `fields` too; rename one of them")
        return self

    @model_validator(mode="after")
    def _has_plain_byte_order(self) -> Self:
        stored = [*self._header.stored.items(), *self._record.stored.items()]
        if any(field.order == ">" for _, field in stored):
            for name, (_, order, kind, size, length) in stored:
                if size > 1 and not order:
                    text = f"{kind}{size}" + f"[{length}]" * bool(length)
                    raise ValueError(
                        f"{name} has no byte order, while other fields are big-endian; "
                        f'write ">{text}" or "<{text}"'
                    )
        return self

    @property
    def counts_from(self) -> None:
        return None

    @cached_property
    def _record(self) -> Layout:
        return Layout(self.fields)

    @cached_property
    def _header(self) -> Layout:
        return Layout(self.header)

    @property
    def _header_fields(self) -> list[str]:
        """The fields that each row gets from the header of its datagram."""
        return [name for name in self._header.names if name != _SEQUENCE]

    def field_bits(self, name: str) -> int | None:
        layout = self._header if name in self._header.names else self._record
        bits = super().field_bits(name)
        return bits and max(min(bits, layout.width(name)), 2)

    def empty(self, state: Any) -> Rows:
        return self._rows(np.empty(0, np.uint8), np.empty(0, np.uint8), np.empty(0, np.int64))

    def decode(self, window: Window, state: Any) -> Decoded:
        size = len(window.data)
        if window.offset < (self.skip or 0):
            return Decoded(self.empty(state), min((self.skip or 0) - window.offset, size))
        used = size - size % self._record.size
        return Decoded(self._rows(window.data[:used], window.data[:0], np.empty(0, np.int64)), used)

    def decode_datagrams(self, datagrams: Datagrams, state: Any) -> Decoded:
        data, starts, stops = datagrams.data, datagrams.bounds[:-1], datagrams.bounds[1:]
        firsts, ends = starts + self._header.size, stops - (self.trailer or 0)
        counts, spare = np.divmod(ends - firsts, self._record.size)
        headed, good = firsts <= stops, (counts >= 0) & (spare == 0)
        flaws = tuple(
            Flaw(start, stop, self._wrong_size_reason(stop - start))
            for start, stop in zip(starts[~good].tolist(), stops[~good].tolist(), strict=True)
        )
        lost = 0
        if _SEQUENCE in self._header.names and headed.any():
            numbers = self._header.column(joined(data, starts[headed], firsts[headed]), _SEQUENCE)
            sums, bits = (
                checksums(data, starts[headed], stops[headed]),
                self._header.width(_SEQUENCE),
            )
            lost, copies, state = check_sequence(numbers.astype(np.int64), sums, bits, state)
            self._check_byte_order(numbers[:_COMPARED_NUMBERS])
            twice = np.flatnonzero(headed)[copies & good[headed]]
            flaws += tuple(Flaw(int(starts[at]), int(stops[at]), _DUPLICATE_REASON) for at in twice)
            good[twice] = False
        headers = joined(data, starts[good], firsts[good]) if self._header_fields else data[:0]
        rows = self._rows(joined(data, firsts[good], ends[good]), headers, counts[good])
        notes = () if _SEQUENCE in self._header.names else (_NO_SEQUENCE_NOTE,)
        return Decoded(rows, len(data), state, flaws, lost, notes)

    def _wrong_size_reason(self, size: int) -> str:
        return (
            f"a datagram of {size} bytes is not a `header` of {self._header.size}, records of "
            f"{self._record.size} and a `trailer` of {self.trailer or 0}"
        )

    def _check_byte_order(self, numbers: Any) -> None:
        steps = np.diff(numbers.byteswap())
        if len(steps) >= _MIN_COMPARED_STEPS and np.mean(steps == 1) > 0.5 and numbers.itemsize > 1:
            raise RunError(
                f"{self.url}: `{_SEQUENCE}` counts in the other byte order; write types like "
                '">u2" for big-endian, and "<u2" for little-endian'
            )

    def _rows(self, records: U8, headers: U8, counts: I64) -> Rows:
        """The rows of whole `records`. `counts` says how many of them each of the `headers` has."""
        record, header = self._record, self._header
        columns = {
            name: np.repeat(header.column(headers, name), counts) for name in self._header_fields
        }
        own = [name for name in record.names if name != self._by]
        key = columns.pop(self._by) if self._by in columns else record.column(records, self._by)
        fields = None if columns else record.in_place(records, own)
        if fields is None:
            columns |= {name: record.column(records, name) for name in own}
            fields = np.empty(
                len(key), [(n, c.dtype.newbyteorder("=")) for n, c in columns.items()]
            )
            for name, column in columns.items():
                fields[name] = column
        lists = {name: record.lists(records, name) for name in record.arrays}
        nested = ak.Array(arrays.records(**lists)) if lists else None
        return Rows(key.astype(np.int64), fields, nested=nested)
