"""The output `lmd`, which writes built events as the MBS events that DABC reads and writes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from daqmill.data.batch import Table
from daqmill.data.fragments import Fragments, copy_row, offsets_of
from daqmill.data.kernel import I64, U32, Bool, Out, kernel
from daqmill.formats.lmd.events import (
    EVENT_HEADER_WORDS,
    SUBEVENT_HEADER_WORDS,
    TYPE_10_1,
)
from daqmill.formats.lmd.file_header import COMMON_EVENT_BYTES, COMMON_HEADER, DABC_HEADER
from daqmill.formats.lmd.source import KINDS, LmdSource
from daqmill.outputs.parts import Encoder, LazyBuffers, Part
from daqmill.outputs.raw import RawFileOutput
from daqmill.outputs.sink import RunInfo
from daqmill.rows import FragmentRows


@kernel
def _event_sizes(offsets: I64, rows: FragmentRows, is_lmd: Bool) -> I64:
    sizes = np.empty(len(offsets) - 1, np.int64)
    for event in range(len(sizes)):
        size = np.int64(EVENT_HEADER_WORDS)
        for i in range(np.uint64(offsets[event]), np.uint64(offsets[event + 1])):
            row = rows[i]
            size += np.int64(row["size"])
            if not is_lmd[row["source"]]:
                size += SUBEVENT_HEADER_WORDS - np.int64(row["head"]) - np.int64(row["tail"])
        sizes[event] = size
    return sizes


@kernel
def _encode(
    key: I64,
    trigger: U32,
    sizes: I64,
    offsets: I64,
    rows: FragmentRows,
    is_lmd: Bool,
    addresses: I64,
    lengths: I64,
    out: Out[U32],
) -> None:
    """Write each event's header and then its fragments. Those of other formats get a subevent
    header."""
    at, base, last = 0, int(np.int64(out.ctypes.data)), np.uint64(len(lengths) - 1)
    for event in range(len(key)):
        out[at], out[at + 1] = 2 * sizes[event] - 4, TYPE_10_1
        out[at + 2], out[at + 3] = trigger[event] << 16, key[event] & 0xFFFFFFFF
        at += EVENT_HEADER_WORDS
        for i in range(np.uint64(offsets[event]), np.uint64(offsets[event + 1])):
            row, start = rows[i], at
            own, block = is_lmd[row["source"]], min(row["block"], last)
            at += 0 if own else SUBEVENT_HEADER_WORDS
            size = copy_row(
                row, own, addresses[block], lengths[block], base + 4 * at, len(out) - at
            )
            if size < 0:
                raise IndexError("a fragment lies outside its buffer")
            at += size
            if not own:
                out[start], out[start + 1] = 2 * (at - start) - 4, TYPE_10_1
                out[start + 2] = row["id"]


def _fragments(table: Table) -> Fragments:
    found = [each for each in table.collections.values() if isinstance(each, Fragments)]
    return Fragments.joined(found, len(table))


@dataclass(frozen=True)
class _EncodedEvents:
    """The buffers that hold some events, with the size of the largest event."""

    buffers: LazyBuffers
    largest_bytes: int

    def __iter__(self) -> Iterator[Any]:
        return iter(self.buffers)


class LmdEncoder(Encoder):
    """The encoder of built events as MBS events, with a subevent for each fragment."""

    suffix = "lmd"
    parallel = True

    def __init__(self, run: RunInfo, dabc_header: bool = False) -> None:
        self._dabc_header = dabc_header
        self._is_lmd = np.array([s.format == "lmd" for s in run.sources.values()])

    def header(self, part: Part) -> bytes:
        return DABC_HEADER if self._dabc_header or part.header_rank else COMMON_HEADER

    def header_rank(self, encoded: _EncodedEvents) -> int:
        return int(encoded.largest_bytes > COMMON_EVENT_BYTES and not self._dabc_header)

    def content_bytes(self, encoded: _EncodedEvents) -> int:
        return encoded.buffers.nbytes

    def place(self, encoded: Any, offset: int) -> Iterable[Any]:
        return encoded.buffers if isinstance(encoded, _EncodedEvents) else encoded

    def sizes(self, table: Table) -> I64:
        """The number of words in each event."""
        fragments = _fragments(table)
        return _event_sizes(fragments.offsets, fragments.rows, self._is_lmd)

    def encode(self, table: Table) -> _EncodedEvents:
        fragments = _fragments(table)
        rows, offsets = fragments.rows, fragments.offsets
        sizes = _event_sizes(offsets, rows, self._is_lmd)
        key, triggers = np.ascontiguousarray(table.key), self._triggers(table)
        starts, memory = offsets_of(sizes), fragments.memory()
        nbytes, largest_bytes = 4 * int(starts[-1]), 4 * int(sizes.max(initial=0))

        # Even large fragments are copied, since `xxhash` holds the GIL for pieces of up to 64 kB.
        def buffers(size: int) -> Iterator[U32]:
            firsts = starts.searchsorted(np.arange(0, starts[-1], size // 4)).tolist()
            for first, stop in pairwise([*firsts, len(table)]):
                out = np.empty(starts[stop] - starts[first], np.uint32)
                events = key[first:stop], triggers[first:stop], sizes[first:stop]
                # `fragments` keeps the blocks alive, to which `memory` only points.
                _encode(*events, offsets[first:], fragments.rows, self._is_lmd, *memory, out)
                yield out

        return _EncodedEvents(LazyBuffers(nbytes, buffers), largest_bytes)

    def _triggers(self, table: Table) -> U32:
        """The MBS trigger type of each event. For other formats, it follows from the event's
        kind."""
        triggers: U32 = table.tag & np.uint32(0xFFFF)
        if not self._is_lmd.all():
            triggers[(triggers == 0) | (triggers >= min(KINDS))] = 1
            for trigger, kind in KINDS.items():
                triggers[table.kind == kind] = trigger
        return triggers


class LmdOutput(RawFileOutput):
    """This output writes raw fragments to LMD files, which DABC and Go4 read."""

    read_by = LmdSource

    dabc_header: bool = False
    """Whether every file gets DABC's own header of 48 bytes, for programs that take no other."""

    def encoder(self, collections: list[str], run: RunInfo) -> Encoder:
        return LmdEncoder(run, self.dabc_header)
