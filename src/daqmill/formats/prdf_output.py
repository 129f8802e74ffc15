"""Built events in PRDF files: the frames of all sources merged into one, with its history."""

import time
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import model_validator

from daqmill.batch import Table
from daqmill.components.schedule import schedule
from daqmill.components.wiring import wire
from daqmill.config.section import AnyCase
from daqmill.errors import RunError
from daqmill.formats import prdf_buffers as buffers
from daqmill.formats.framing import Framed, copy_words, framed
from daqmill.formats.prdf_events import (
    EVENT_HEADER_WORDS,
    FRAME_HEADER_WORDS,
    FRAME_MARK,
    PACKET_HEADER_WORDS,
    SUBEVENT_HEADER_WORDS,
    TYPES,
)
from daqmill.kernel import I64, U8, U32, Bool, Out, inline, kernel
from daqmill.outputs.parts import Encoder, FileOutput, Part
from daqmill.outputs.raw import RawOutput
from daqmill.outputs.sink import RunInfo
from daqmill.rows import FOLLOWS, FragmentRows, Kind

# A history entry's stage. Those below 6 are PHENIX's frame types.
STAGES = {"seb": 3, "atp": 4, "unfolder": 6, "mapper": 7, "folder": 8, "tap": 9}
_SEB, _ATP = STAGES["seb"], STAGES["atp"]

_BUFFER_WORDS = 1 << 18  # a buffer ends with the first event that reaches this size
_MAX_BLOCK_WORDS = 0xFFFC  # what a frame's history or error block holds, in whole entries
_NORMAL_DATA, _LITTLE_ENDIAN = 1, 1
_PHENIX_FORMATS, _WORDS_OF_32_BITS = 30000, 6
_UNIX_TIME, _UNIX_ZERO_TICKS = 0xFFFFFFFF, 35067168000000000
_TYPES = np.array([TYPES[kind] for kind in sorted(TYPES)], np.uint32)


@inline
def _is_phenix(words: U32, at: int) -> bool:
    """A header alone shows its variant by its time, which ONCS has in the second word only."""
    if words[at] > EVENT_HEADER_WORDS:
        return bool(words[at + EVENT_HEADER_WORDS + 1] == FRAME_MARK)
    return bool(words[at + 4] != 0 or words[at + 5] == _UNIX_TIME)


@kernel
def _survey(
    offsets: I64,
    rows: FragmentRows,
    starts: I64,
    words: U32,
    own: Bool,
    spans: Out[I64],
    stamps: Out[I64],
    phenix: Out[Bool],
) -> None:
    """Find the PRDF events that the fragments came in; `spans` has how many rows each one has.

    Each built event gets the place of its first as its stamp, and is `phenix` unless all are ONCS.
    """
    for event in range(len(stamps)):
        i = offsets[event]
        while i < offsets[event + 1]:
            start, stop, size = starts[i], i + 1, np.int64(rows[i]["size"])
            while stop < offsets[event + 1] and rows[stop]["mark"] & FOLLOWS:
                stop, size = stop + 1, size + rows[stop]["size"]
            opens = own[rows[i]["source"]] and not rows[i]["mark"] & FOLLOWS
            headed = rows[i]["head"] + rows[i]["tail"] >= EVENT_HEADER_WORDS
            if opens and headed and words[start] == size:
                spans[i] = stop - i
                stamps[event] = start if stamps[event] < 0 else stamps[event]
            phenix[event] |= not spans[i] or _is_phenix(words, start)
            i = stop


@inline
def _word(words: U32, at: int) -> int:
    return int(np.int64(words[np.uint64(at)]))


@kernel
def _packet(
    words: U32,
    start: int,
    stop: int,
    identity: int,
    status: int,
    origin: int,
    oncs: bool,
    out: Out[U32],
    at: int,
) -> int:
    """Frame a payload anew. `origin` is the length of its PRDF header, or 0 if it has none."""
    item, format, padding = 4, _WORDS_OF_32_BITS, 0
    if origin == SUBEVENT_HEADER_WORDS:
        item, format = _word(words, start - 3) >> 16, _word(words, start - 2) & 0xFFFF
        padding = _word(words, start - 2) >> 16
    elif origin:
        item, format = _word(words, start - 1) >> 16 & 0xFF, _word(words, start - 1) & 0xFFFF
        padding = _word(words, start - 2) & 0xFF
    item = item if item == 1 or item == 2 else 4
    padding %= 4 // item  # whole words of padding are gone already
    if oncs:
        end = copy_words(words, start, stop, out, at + SUBEVENT_HEADER_WORDS)
        format -= _PHENIX_FORMATS * (format >= _PHENIX_FORMATS)
        out[at + 1], out[at + 2], out[at + 3] = item << 16 | identity, padding << 16 | format, 0
    else:
        end = copy_words(words, start, stop, out, at + PACKET_HEADER_WORDS)
        if (end - at) & 1:
            out[end], end, padding = 0, end + 1, padding + 4 // item
        out[at + 1] = 1 << 24 | PACKET_HEADER_WORDS << 16 | status & 0xFFFF
        out[at + 2], out[at + 3] = identity, 0
        out[at + 4] = 1 << 16 | _LITTLE_ENDIAN << 8 | padding
        out[at + 5] = item << 16 | format + _PHENIX_FORMATS * (format < _PHENIX_FORMATS)
    out[at] = end - at
    return end


@kernel
def _event_header(words: U32, stamp: int, oncs: bool, out: Out[U32], at: int) -> None:
    """The run number and time of the event at `stamp`, as the variant written has them."""
    copy_words(words, stamp, stamp + EVENT_HEADER_WORDS, out, at)
    low, high = _word(words, stamp + 4), _word(words, stamp + 5)
    if not _is_phenix(words, stamp):
        if not oncs:
            out[at + 4], out[at + 5] = high, _UNIX_TIME
    elif oncs:
        seconds = ((high << 32 | low) - _UNIX_ZERO_TICKS) // 10**7
        out[at + 4], out[at + 5] = 0, low if high == _UNIX_TIME else seconds & 0xFFFFFFFF


@kernel
def _close_frame(
    history: U32, errors: U32, status: int, number: int, out: Out[U32], at: int, end: int
) -> int:
    """Finish the frame at `at`, whose packets stop at `end`. Overlong blocks go on in others."""
    while True:
        entries, wrong = min(len(history), _MAX_BLOCK_WORDS), min(len(errors), _MAX_BLOCK_WORDS)
        end = copy_words(errors, 0, wrong, out, copy_words(history, 0, entries, out, end))
        padding, out[end] = (end - at) & 1, 0
        end += padding
        out[at], out[at + 1] = end - at, FRAME_MARK
        out[at + 2], out[at + 3] = 1 << 24 | FRAME_HEADER_WORDS << 16 | status, 0
        out[at + 4] = _NORMAL_DATA << 24 | _ATP << 16 | wrong
        out[at + 5], out[at + 6], out[at + 7] = entries << 16 | 2 << 8 | padding, number, 1
        if entries == len(history) and wrong == len(errors):
            return end
        history, errors = history[entries:], errors[wrong:]
        at, end = end, end + FRAME_HEADER_WORDS


@kernel
def _write(
    offsets: I64,
    rows: FragmentRows,
    starts: I64,
    words: U32,
    spans: I64,
    stamps: I64,
    oncs: Bool,
    key: I64,
    types: U32,
    flags: U8,
    missing: U8,
    sources: int,
    stages: U32,
    ends: Out[I64],
    out: Out[U32],
) -> None:
    history = np.empty(len(words) + sources + len(stages), np.uint32)
    errors, end = np.empty(len(words), np.uint32), 0
    for event in range(len(key)):
        at, number, i = end, key[event] & 0xFFFFFFFF, offsets[event]
        end += EVENT_HEADER_WORDS + (0 if oncs[event] else FRAME_HEADER_WORDS)
        entries = wrong = status = 0
        for source in range(sources):
            while i < offsets[event + 1] and rows[i]["source"] == source:
                span, start = spans[i], starts[i] + EVENT_HEADER_WORDS
                stop = starts[i] + _word(words, starts[i]) if span else start
                has_frames = span > 0 and _is_phenix(words, starts[i])
                if not span or has_frames == oncs[event]:
                    origin = PACKET_HEADER_WORDS if has_frames else SUBEVENT_HEADER_WORDS
                    for j in range(i, i + max(span, 1)):
                        row = rows[j]
                        start, stop = starts[j] + row["head"], starts[j] + row["size"] - row["tail"]
                        if row["head"] or not span:
                            end = _packet(
                                words,
                                start,
                                stop,
                                row["id"],
                                row["status"],
                                origin if span else 0,
                                oncs[event],
                                out,
                                end,
                            )
                elif oncs[event]:
                    end = copy_words(words, start, stop, out, end)
                else:
                    while start < stop:
                        about, kind, blocks = (
                            _word(words, start + 2),
                            _word(words, start + 4),
                            _word(words, start + 5),
                        )
                        after = start + _word(words, start) - (blocks & 0xFF)
                        error = after - (kind & 0xFFFF)
                        past = error - (blocks >> 16)
                        end = copy_words(words, start + (about >> 16 & 0xFF), past, out, end)
                        entries = copy_words(words, past, error, history, entries)
                        wrong = copy_words(words, error, after, errors, wrong)
                        if past == error:  # an entry is all that is left of the frame's header
                            entry = (kind >> 16 & 15) << 28 | (
                                _word(words, start + 3) & 0xFFF
                            ) << 16
                            history[entries], entries = entry | about & 0xFFFF, entries + 1
                        status, start = status | about & 0xFFFF, start + _word(words, start)
                i += max(span, 1)
            absent = missing[event * ((sources + 7) // 8) + (source >> 3)] >> (source & 7) & 1
            history[entries], entries = _SEB << 28 | (source & 0xFFF) << 16 | absent, entries + 1
        if not oncs[event]:
            last = copy_words(stages, 0, len(stages), history, entries)
            history[entries] |= flags[event]
            frame = at + EVENT_HEADER_WORDS
            end = _close_frame(history[:last], errors[:wrong], status, number, out, frame, end)
        _event_header(words, stamps[event], oncs[event], out, at)
        out[at], out[at + 1], out[at + 2], ends[event] = end - at, types[event], number, end


class PrdfEncoder(Encoder):
    suffix = "prdf"

    def __init__(self, output: "PrdfOutput", run: RunInfo) -> None:
        self._output = output
        self._own = np.array([source.format == "prdf" for source in run.config.sources.values()])
        self._stages = np.array([STAGES[role] << 28 for role in _roles(run)], np.uint32)
        # For events in which no PRDF source has a part.
        self._header = [EVENT_HEADER_WORDS, 0, 0, run.number, int(run.started), _UNIX_TIME, 0, 0]
        # PRDF and MBS front ends send begin and end events of their own.
        formats = {source.format for source in run.config.sources.values()}
        self.marks_run = run.controlled and not formats & {"prdf", "lmd"}

    def header(self, part: Part) -> bytes:
        if not self.marks_run or part.number:
            return b""
        return self._mark(Kind.BEGIN_OF_RUN, max(part.first_key - 1, 0), self._header[4])

    def trailer(self, part: Part) -> bytes:
        if not self.marks_run or not part.last:
            return b""
        return self._mark(Kind.END_OF_RUN, part.last_key + 1, int(time.time()))

    def _mark(self, kind: Kind, number: int, unix: int) -> bytes:
        """A buffer with one event, which is only a header."""
        event, oncs = np.array(self._header, np.uint32), self._output.variant == "oncs"
        event[1:3] = TYPES[kind], number & 0xFFFFFFFF
        event[4:6] = (0, unix) if oncs else (unix, _UNIX_TIME)
        return b"".join(self._buffers(event, np.array([len(event)]), np.array([oncs])))

    def encode(self, table: Table) -> Sequence[Any]:
        if not len(table):
            return []
        found = framed(table, EVENT_HEADER_WORDS, bare=self._own)
        spans, stamps = np.zeros(len(found.rows), np.int64), np.full(len(table), -1)
        phenix = np.zeros(len(table), np.bool_)
        gathered = (found.offsets, found.rows, found.at, found.words)
        _survey(*gathered, self._own, spans, stamps, phenix)
        oncs = self._variants(found, ~phenix & (stamps >= 0))
        found.words[-EVENT_HEADER_WORDS:] = self._header
        stamps[stamps < 0] = len(found.words) - EVENT_HEADER_WORDS
        added = EVENT_HEADER_WORDS + FRAME_HEADER_WORDS + len(self._own) + len(self._stages) + 1
        added = added * len(table) + (PACKET_HEADER_WORDS + 1) * len(found.rows)
        out = np.empty((len(found.words) + added) * 1001 // 1000, np.uint32)
        ends = np.empty(len(table), np.int64)
        _write(
            *gathered,
            spans,
            stamps,
            oncs,
            np.ascontiguousarray(table.key),
            table.tag & np.uint32(0xFFFF) if self._own.all() else _TYPES[table.kind],
            np.ascontiguousarray(table.flags),
            table.missing.ravel(),
            len(self._own),
            self._stages,
            ends,
            out,
        )
        return self._buffers(out, ends, oncs)

    def _variants(self, found: Framed, as_read: Bool) -> Bool:
        """Which events are written as ONCS."""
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


def _roles(run: RunInfo) -> list[str]:
    """The services that every event passes after its SEBs."""
    legs, _ = schedule(wire(run.config))
    return [*(leg.pool if leg.pool in STAGES else "mapper" for leg in legs), "tap"]


class PrdfOutput(RawOutput, FileOutput):
    variant: Annotated[Literal["phenix", "oncs"], AnyCase] | None = None
    """By default, events of ONCS subevents alone stay ONCS, and all others get a PHENIX frame."""
    compression: Annotated[Literal["zlib", "lzo", "bzip2"], AnyCase] | None = None
    """How each buffer is compressed; by default it is not."""

    @model_validator(mode="after")
    def _is_readable(self) -> Self:
        if (self.variant, self.compression) == ("oncs", "zlib"):
            raise ValueError('sPHENIX\'s tools cannot read ONCS in zlib; set compression = "lzo"')
        return self

    def encoder(self, collections: list[str], run: RunInfo) -> Encoder:
        return PrdfEncoder(self, run)
