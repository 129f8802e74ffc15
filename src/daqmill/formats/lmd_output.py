"""Built events as MBS events, in the kind of LMD file that DABC reads and writes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from daqmill.batch import Table
from daqmill.formats.lmd import KINDS
from daqmill.formats.lmd_events import (
    EVENT_HEADER_WORDS,
    FILE_HEADER,
    SUBEVENT_HEADER_WORDS,
    TYPE_10_1,
)
from daqmill.fragments import Fragments, offsets_of
from daqmill.kernel import I64, U32, Bool, Out, inline, kernel
from daqmill.outputs.parts import Encoder, Part
from daqmill.outputs.raw import RawFiles
from daqmill.outputs.sink import RunInfo
from daqmill.rows import FragmentRows

if TYPE_CHECKING:
    from daqmill.config.schema import Config

# DABC insists on these values: no largest size, no index and no count.
_HEADER = np.array([0x7FFFFFF4, FILE_HEADER, 0, 0, 0xFFFFFFFF, 8, 0, 0, 1, 0, 0, 0], np.uint32)


@inline
def _subevent_words(row: Any, framed: bool) -> int:
    size = np.int64(row["size"])
    if not framed:
        size += SUBEVENT_HEADER_WORDS - np.int64(row["head"]) - np.int64(row["tail"])
    return int(size)


@kernel
def _add_sizes(offsets: I64, rows: FragmentRows, framed: Bool, sizes: Out[I64]) -> None:
    for event in range(len(sizes)):
        for i in range(offsets[event], offsets[event + 1]):
            sizes[event] += _subevent_words(rows[i], framed[rows[i]["source"]])


@kernel
def _event_headers(starts: I64, key: I64, trigger: U32, out: Out[U32]) -> None:
    for event in range(len(key)):
        at = starts[event]
        out[at], out[at + 1] = 2 * (starts[event + 1] - at) - 4, TYPE_10_1
        out[at + 2], out[at + 3] = trigger[event] << 16, key[event] & 0xFFFFFFFF


@kernel
def _place(
    offsets: I64, rows: FragmentRows, framed: Bool, ends: Out[I64], at: Out[I64], out: Out[U32]
) -> None:
    """Find where each row goes, from `ends` on, and write the headers of those that have none."""
    for event in range(len(ends)):
        end = ends[event]
        for i in range(offsets[event], offsets[event + 1]):
            row = rows[i]
            size = _subevent_words(row, framed[row["source"]])
            at[i] = end
            if not framed[row["source"]]:
                out[end], out[end + 1], out[end + 2] = 2 * size - 4, TYPE_10_1, row["id"]
                at[i] += SUBEVENT_HEADER_WORDS
            end += size
        ends[event] = end


def _fragments(table: Table) -> list[Fragments]:
    return [found for found in table.collections.values() if isinstance(found, Fragments)]


class LmdEncoder(Encoder):
    suffix = "lmd"

    def __init__(self, config: "Config") -> None:
        self._framed = np.array([s.format == "lmd" for s in config.sources.values()])

    def header(self, part: Part) -> bytes:
        return _HEADER.tobytes()

    def sizes(self, table: Table) -> I64:
        """The words in each event."""
        sizes = np.full(len(table), EVENT_HEADER_WORDS)
        for fragments in _fragments(table):
            _add_sizes(fragments.offsets, fragments.rows, self._framed, sizes)
        return sizes

    def encode(self, table: Table) -> Sequence[U32]:
        starts = offsets_of(self.sizes(table))
        out = np.empty(starts[-1], np.uint32)
        _event_headers(starts, np.ascontiguousarray(table.key), self._triggers(table), out)
        ends = starts[:-1] + EVENT_HEADER_WORDS
        for fragments in _fragments(table):
            at = np.full(len(fragments.rows), -1)
            _place(fragments.offsets, fragments.rows, self._framed, ends, at, out)
            if self._framed.all() or not self._framed.any():
                fragments.gather(out, at, framed=bool(self._framed[0]))
            else:
                framed = self._framed[fragments.rows["source"]]
                fragments.gather(out, np.where(framed, at, -1), framed=True)
                fragments.gather(out, np.where(framed, -1, at), framed=False)
        return [out]

    def _triggers(self, table: Table) -> U32:
        """Other formats number their trigger types otherwise; the kind of event is kept."""
        triggers: U32 = table.tag & np.uint32(0xFFFF)
        if not self._framed.all():
            triggers[(triggers == 0) | (triggers >= min(KINDS))] = 1
            for trigger, kind in KINDS.items():
                triggers[table.kind == kind] = trigger
        return triggers


class LmdOutput(RawFiles):
    def encoder(self, collections: list[str], run: RunInfo) -> Encoder:
        return LmdEncoder(run.config)
