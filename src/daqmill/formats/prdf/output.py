"""The output `prdf`, which writes built events to PRDF files."""

import time
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import model_validator

from daqmill.data.batch import Batch, Table
from daqmill.data.kernel import I64, U32, Bool
from daqmill.errors import RunError
from daqmill.formats.framing import Framed, framed
from daqmill.formats.prdf import buffers
from daqmill.formats.prdf.events import (
    EVENT_HEADER_WORDS,
    FRAME_HEADER_WORDS,
    PACKET_HEADER_WORDS,
    TYPE_WORD,
    TYPES,
    UNIX_TIME,
)
from daqmill.formats.prdf.frames import STAGES, find_source_events, write_events
from daqmill.formats.prdf.source import PrdfSource
from daqmill.outputs.parts import Encoder, FileOutput, Part
from daqmill.outputs.raw import RawOutput
from daqmill.outputs.sink import RunInfo
from daqmill.rows import END, START, Kind
from daqmill.section import AnyCase

# A buffer ends with the first event that reaches this size, 1 MiB, which compresses well and is
# little to lose to damage.
_BUFFER_WORDS = 1 << 18
_TYPES = np.array([TYPES[kind] for kind in sorted(TYPES)], np.uint32)


class PrdfEncoder(Encoder):
    """The encoder of built events as buffers of PHENIX or ONCS events."""

    suffix = "prdf"
    parallel = True

    def __init__(self, output: "PrdfOutput", run: RunInfo) -> None:
        self._output = output
        self._is_prdf = np.array([source.format == "prdf" for source in run.sources.values()])
        self._stages = np.array([STAGES[role] << 28 for role in (*run.roles, "tap")], np.uint32)
        # An event in which no PRDF source has a part gets this header.
        number = run.data_runs[0] if len(run.data_runs) == 1 else run.number
        self._header = [EVENT_HEADER_WORDS, 0, 0, number, int(run.started), UNIX_TIME, 0, 0]
        # PRDF and MBS front ends send begin and end events of their own.
        formats = {source.format for source in run.sources.values()}
        adds_marks = run.controlled and not formats & {"prdf", "lmd"}
        # One of several taps cannot tell from its files where the run begins and ends.
        self.marks_run = adds_marks and run.taps == 1
        self._marks_slices = adds_marks and run.taps > 1

    def header(self, part: Part) -> bytes:
        if not self.marks_run or part.number:
            return b""
        return self._run_marker(Kind.BEGIN_OF_RUN, max(part.first_key - 1, 0), self._header[4])

    def trailer(self, part: Part) -> bytes:
        if not self.marks_run or not part.last:
            return b""
        return self._run_marker(Kind.END_OF_RUN, part.last_key + 1, int(time.time()))

    def slice_marks(self, batch: Batch) -> tuple[bytes, bytes]:
        """The run's one begin event lies before its first slice, and its end after the last."""
        keys, begin, end = batch.tables[self._output.level].key, b"", b""
        # An empty slice has only its edges, and those of the whole range of keys are no numbers.
        edges = [edge for edge in (batch.start, batch.end) if START < edge < END] or [1]
        if self._marks_slices and batch.start == START:
            first = int(keys[0]) if len(keys) else edges[-1]
            begin = self._run_marker(Kind.BEGIN_OF_RUN, max(first - 1, 0), self._header[4])
        if self._marks_slices and batch.last:
            after = int(keys[-1]) + 1 if len(keys) else edges[0]
            end = self._run_marker(Kind.END_OF_RUN, after, int(time.time()))
        return begin, end

    def _run_marker(self, kind: Kind, number: int, unix: int) -> bytes:
        """A buffer with one begin-run or end-run event, which is only a header."""
        event, oncs = np.array(self._header, np.uint32), self._output.variant == "oncs"
        event[1:3] = TYPES[kind], number & 0xFFFFFFFF
        event[4:6] = (0, unix) if oncs else (unix, UNIX_TIME)
        return b"".join(self._buffers(event, np.array([len(event)]), np.array([oncs])))

    def encode(self, table: Table) -> Sequence[Any]:
        if not len(table):
            return []
        found = framed(table, EVENT_HEADER_WORDS, bare=self._is_prdf)
        spans, header_places = np.zeros(len(found.rows), np.int64), np.full(len(table), -1)
        phenix = np.zeros(len(table), np.bool_)
        gathered = (found.offsets, found.rows, found.at, found.words)
        find_source_events(*gathered, self._is_prdf, spans, header_places, phenix)
        oncs = self._variants(found, ~phenix & (header_places >= 0))
        found.words[-EVENT_HEADER_WORDS:] = self._header
        header_places[header_places < 0] = len(found.words) - EVENT_HEADER_WORDS
        added = EVENT_HEADER_WORDS + FRAME_HEADER_WORDS + len(self._is_prdf) + len(self._stages) + 1
        added = added * len(table) + (PACKET_HEADER_WORDS + 1) * len(found.rows)
        # The extra thousandth is for the further frames that overlong blocks go on in.
        out = np.empty((len(found.words) + added) * 1001 // 1000, np.uint32)
        ends = np.empty(len(table), np.int64)
        write_events(
            *gathered,
            spans,
            header_places,
            oncs,
            np.ascontiguousarray(table.key),
            self._types(table, found.words[header_places + TYPE_WORD]),
            np.ascontiguousarray(table.flags),
            table.missing.ravel(),
            len(self._is_prdf),
            self._stages,
            ends,
            out,
        )
        return self._buffers(out, ends, oncs)

    def _types(self, table: Table, as_read: U32) -> U32:
        """The type of each event. `as_read` is that of its first PRDF source, or else 0."""
        if self._is_prdf.all():
            return table.tag & np.uint32(0xFFFF)
        return np.where(as_read > 0, as_read, _TYPES[table.kind])

    def _variants(self, found: Framed, as_read: Bool) -> Bool:
        """For each event, whether it is written as ONCS."""
        variant = self._output.variant
        if variant is None and self._output.compression != "zlib":
            return as_read
        if variant == "oncs" and (widest := found.rows["id"].max(initial=0)) > 0xFFFF:
            raise RunError(f'id {widest} does not fit in an ONCS subevent; set variant = "phenix"')
        return np.full(len(as_read), variant == "oncs")

    def _buffers(self, out: U32, ends: I64, oncs: Bool) -> list[Any]:
        changes = (oncs[:-1] != oncs[1:]) | (np.diff(ends // _BUFFER_WORDS, prepend=0)[:-1] > 0)
        pieces, first, start = list[Any](), 0, 0
        for last in [*np.flatnonzero(changes).tolist(), len(ends) - 1]:
            marker = buffers.ONCS if oncs[last] else buffers.PHENIX
            events = out[start : ends[last]]
            pieces += buffers.pack(events, last + 1 - first, marker, self._output.compression)
            first, start = last + 1, ends[last]
        return pieces


class PrdfOutput(RawOutput, FileOutput):
    """This output writes raw fragments to PRDF files, which sPHENIX's tools read."""

    read_by = PrdfSource

    variant: Annotated[Literal["phenix", "oncs"], AnyCase] | None = None
    """The variant to write. By default, an event that has only ONCS subevents stays ONCS, and every
    other event gets a PHENIX frame."""
    compression: Annotated[Literal["zlib", "lzo", "bzip2"], AnyCase] | None = None
    """How each buffer is compressed. By default, buffers are not compressed."""

    @model_validator(mode="after")
    def _is_readable_by_sphenix(self) -> Self:
        if (self.variant, self.compression) == ("oncs", "zlib"):
            raise ValueError('sPHENIX\'s tools cannot read ONCS in zlib; set compression = "lzo"')
        return self

    def encoder(self, collections: list[str], run: RunInfo) -> Encoder:
        return PrdfEncoder(self, run)
