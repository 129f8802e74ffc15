"""The source `lmd`, which reads MBS events that lie back to back or in buffers."""

import re
from datetime import UTC, datetime
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import awkward as ak
import numpy as np
from pydantic import Field, model_validator

from daqmill.data.fragments import offsets_of
from daqmill.data.kernel import I64, U8
from daqmill.formats.kinds import Label, kinds_by_type
from daqmill.formats.lmd import buffers
from daqmill.formats.lmd import events as mbs
from daqmill.formats.lmd.mbs_client import (
    GREETING_BYTES,
    STREAM_PORT,
    TRANSPORT_PORT,
    Greeting,
    MbsClient,
    is_stream_server,
)
from daqmill.formats.scanning import MIN_FILLED_SHARE
from daqmill.rows import EMPTY, FOLLOWS, MAX_FRAGMENT_BYTES, PHYSICS, Kind, Rows
from daqmill.sources import files
from daqmill.sources.address import Address
from daqmill.sources.connections import Connection
from daqmill.sources.decoder import Decoded, Flaw, Window, flaws_of, joined
from daqmill.sources.encoded import EncodedSource
from daqmill.sources.holder import Session

# MBS reserves these trigger types.
KINDS = {12: Kind.SPILL_ON, 13: Kind.SPILL_OFF, 14: Kind.BEGIN_OF_RUN, 15: Kind.END_OF_RUN}
WHITE_RABBIT_HIT = np.dtype(
    [("id", "u4"), ("number", "u4"), ("trigger", "u2"), ("stamp_error", "u1")]
)

# A classic file header has these bytes for its run, after the tape label, the file name, the user
# and the time.
_RUN_TEXT = slice(226, 292)
_RUN_NUMBER = re.compile(rb"(?:run)?[ _#-]*([0-9]{1,9})", re.IGNORECASE)
# A White Rabbit stamp is an id word and four words that each have 16 bits of the time below one of
# these marks.
_STAMP_MARKS = (0x03E1, 0x04E1, 0x05E1, 0x06E1)
# White Rabbit counts TAI from 1970, which has been 37 s ahead of UTC since 2017.
_WHITE_RABBIT_EPOCH = datetime(1969, 12, 31, 23, 59, 23, tzinfo=UTC)
_WHITE_RABBIT_TICK_PICOSECONDS = Fraction(1000)
_NO_STAMP = "an event has no White Rabbit time stamp"
_STICKY_EVENTS = (
    "it has sticky events, in which ucesb repeats settings; they were passed over, and are in no "
    "output"
)


class _DecoderState(NamedTuple):
    """What the decoder carries from one window to the next. It is stored as a list."""

    buffered: bool = False  # whether the events lie in classic buffers
    big: bool = False  # whether the data are big-endian
    sync_lost: bool = False  # whether the next event must be searched for, after damage
    skip: int = 0  # the bytes of a file's index that are still to come
    tail: int = 0  # see `read_classic_buffers`
    number: int = buffers.NO_BUFFER  # the number of the previous classic buffer
    sent_bytes: int = 0  # the size at which a server sends each buffer; 0 if that is not fixed


def _read_layout(data: U8, sent_bytes: int = 0) -> tuple[_DecoderState, int] | None:
    """The layout of the data that start here, and the length of their file header. None if not
    LMD."""
    for big in (False, True) if len(data) >= mbs.HEADER_BYTES else ():
        words = data[: mbs.HEADER_BYTES].view(">u4" if big else "<u4").tolist()
        length, kind, marked = words[0], words[1], words[8] == 1
        if kind == mbs.FILE_HEADER and marked:
            return _DecoderState(False, big), mbs.HEADER_BYTES + 2 * words[10]
        if kind == mbs.CLASSIC_FILE_HEADER and marked:
            # Before large buffers the header is cut to its used length. Older ucesb states none,
            # and writes a whole buffer.
            if length > buffers.SMALL_BUFFER_LENGTH and (used := words[2] & 0xFFFF):
                return _DecoderState(True, big), mbs.HEADER_BYTES + 2 * used
            # GSI's own writer counts the header in the length; MBS does not.
            return _DecoderState(True, big), 2 * length + (mbs.HEADER_BYTES if length % 256 else 0)
        if buffers.classic_used_bytes(data, 0, big, False, sent_bytes) >= 0:
            return _DecoderState(True, big, sent_bytes=sent_bytes), 0
        if kind in (mbs.VARIABLE_BUFFER, mbs.STICKY_VARIABLE_BUFFER) and marked:
            return _DecoderState(False, big), 0
    return None


class LmdSource(EncodedSource):
    """This source reads GSI's list-mode data from files or from MBS servers."""

    kinds: dict[Annotated[int, Field(ge=0, lt=2**16)], Label] = {}
    """The kind of event that each trigger type stands for, such as `{ 3 = "scaler" }`. When
    building by number, it must be the same for all LMD sources."""
    sampled: bool = False
    """Set this to accept an MBS stream server, although it sends only some of the events."""

    agreed: ClassVar[tuple[str, ...]] = ("kinds",)
    keys_stand_alone: ClassVar[bool] = True
    counted: ClassVar[tuple[Kind, ...]] = (Kind.PHYSICS, Kind.SCALER, Kind.SLOW_CONTROL, Kind.OTHER)

    def set_defaults(self) -> None:
        if self.triggered:
            self.default(bits=32)
        else:
            self.default(tick=_WHITE_RABBIT_TICK_PICOSECONDS, epoch=_WHITE_RABBIT_EPOCH)

    @model_validator(mode="after")
    def _refuse_sampling_unless_accepted(self) -> Self:
        if self.address and is_stream_server(self.address) and not self.sampled:
            raise ValueError(
                f"{self.address} is an MBS stream server, which leaves events out; use the "
                f"transport server (port {TRANSPORT_PORT}), or accept that with sampled = true"
            )
        return self

    def schemes(self) -> dict[str, int | None]:
        return {"tcp": None, "mbs": TRANSPORT_PORT, "mbst": TRANSPORT_PORT, "mbss": STREAM_PORT}

    def connection_to(self, address: Address, session: Session) -> Connection:
        if self._greeting_bytes:
            return MbsClient(address, session)
        return super().connection_to(address, session)

    @cached_property
    def _greeting_bytes(self) -> int:
        """How many bytes at the start of a connection are an MBS server's greeting."""
        return GREETING_BYTES if self.address and self.address.scheme != "tcp" else 0

    @property
    def triggered(self) -> bool:
        return self._by == "number"

    def stated_bytes(self, data: U8) -> int:
        for order in "<>" if len(data) >= 8 else ():
            if data[:8].view(f"{order}u4")[1] == mbs.TYPE_10_1:
                return mbs.element_bytes(data, 0, order == ">")
        return 0

    def recognise(self, head: Window, state: Any) -> Any:
        if _read_layout(head.data) is None:
            raise ValueError("not an LMD file: it starts with no file header and no buffer")
        return state

    def run_numbers_of(self, path: Path) -> list[int]:
        """The header of a classic file has a text for its run, which is often left empty."""
        head = files.head(path, _RUN_TEXT.stop).data
        layout = _read_layout(head)
        classic = layout and layout[0].buffered and layout[1] >= _RUN_TEXT.stop
        text = head[_RUN_TEXT].tobytes().partition(b"\0")[0] if classic else b""
        return [int(match[1])] if (match := _RUN_NUMBER.fullmatch(text.strip())) else []

    def empty(self, state: Any) -> Rows:
        return self._events(np.empty(0, np.uint8))[0]

    def decode(self, window: Window, state: Any) -> Decoded:
        data, first = window.data, window.offset == self._greeting_bytes
        if window.offset < self._greeting_bytes:
            if len(data) < GREETING_BYTES:
                return Decoded(self.empty(state), 0)
            sent_bytes = Greeting.parse(data[:GREETING_BYTES].tobytes()).buffer_bytes
            state = list(_DecoderState(buffered=sent_bytes > 0, sent_bytes=sent_bytes))
            return Decoded(self.empty(state), GREETING_BYTES, state)
        if first and len(data) < mbs.HEADER_BYTES and not window.final:
            return Decoded(self.empty(state), 0)
        current = _DecoderState(*state) if window.offset and state else _DecoderState()
        if current.skip:
            used = min(current.skip, len(data))
            return Decoded(
                self.empty(state), used, list(current._replace(skip=current.skip - used))
            )
        layout = None if current.tail else _read_layout(data, current.sent_bytes)
        if layout and layout[1]:
            return self._file_header(window, *layout)
        if layout and first:
            current = layout[0]
        if current.buffered:
            return self._decode_by_copying(window, current)
        if len(data) >= 8 and not current.sync_lost:
            length, kind = data[:8].view(">u4" if current.big else "<u4").tolist()
            if kind == mbs.FILE_INDEX:
                return Decoded(self.empty(state), 8, list(current._replace(skip=2 * length)))
        if not (current.big or current.sync_lost or data.ctypes.data % 4):
            rows, used, flaws = self._events(data)
            if used:
                return Decoded(rows, used, list(current), flaws)
        return self._decode_by_copying(window, current)

    def _file_header(self, window: Window, state: _DecoderState, size: int) -> Decoded:
        if not mbs.HEADER_BYTES <= size <= MAX_FRAGMENT_BYTES:
            flaw = Flaw(0, mbs.HEADER_BYTES, f"the file header claims a length of {size} bytes")
            return Decoded(self.empty(None), flaw.stop, list(state), (flaw,))
        if size > len(window.data):
            return Decoded(self.empty(None), 0)
        if buffers.is_file_header_with_events(window.data[:size], state.big):
            return self._decode_by_copying(window, state)
        return Decoded(self.empty(None), size, list(state))

    def _decode_by_copying(self, window: Window, current: _DecoderState) -> Decoded:
        """Decode events that cannot be used in place: in buffers, byte-swapped, or beside
        damage."""
        data, lost = window.data, 0
        out, bad = np.empty(len(data), np.uint8), np.zeros(len(data), np.uint8)
        if current.buffered:
            used, filled, tail, number, lost = buffers.read_classic_buffers(
                data,
                current.big,
                window.final,
                current.sent_bytes,
                current.tail,
                current.number,
                out,
                bad,
            )
            current = current._replace(tail=tail, number=number)
        else:
            used, filled, sync_lost = mbs.copy_sound_events(
                data, 0, len(data), current.big, window.final, current.sync_lost, False, out, 0, bad
            )
            current = current._replace(sync_lost=sync_lost)
        events = out[:filled].copy() if filled < len(out) * MIN_FILLED_SHARE else out[:filled]
        if current.big:
            events.view(np.uint32).byteswap(inplace=True)
        rows, _, unstamped = self._events(events)
        marks = bad[: used if bad[:used].view(np.bool_).any() else 0]
        flaws = flaws_of(marks & np.uint8(mbs.DAMAGE_MARK), "not a whole MBS event")
        flaws += tuple(Flaw(0, used, _NO_STAMP, events[a:b].tobytes()) for a, b, *_ in unstamped)
        notes = (_STICKY_EVENTS,) * (mbs.STICKY_MARK in marks)
        return Decoded(rows, used, list(current), flaws, lost, notes)

    def _events(self, data: U8) -> tuple[Rows, int, tuple[Flaw, ...]]:
        """The rows of the sound little-endian events that `data` starts with, and their bytes."""
        kinds = kinds_by_type(2**16, KINDS, self.kinds)
        rows = mbs.fragments(data[: len(data) & -4].view(np.uint32), kinds)
        used = rows.words.nbytes
        if self.triggered:
            return rows, used, ()
        hits, flaws = _white_rabbit_hits(rows)
        return hits, used, flaws


def _white_rabbit_hits(rows: Rows) -> tuple[Rows, tuple[Flaw, ...]]:
    """A hit for each subevent, at its own White Rabbit stamp or else at its event's first."""
    data, words = rows.data, rows.words
    starts = data["start"].astype(np.int64) + data["head"]
    stops = data["start"].astype(np.int64) + data["size"]
    own = np.flatnonzero(stops - starts > len(_STAMP_MARKS))
    time = np.zeros(len(own), np.int64)
    marked = np.ones(len(own), np.bool_)
    for i, mark in enumerate(_STAMP_MARKS):
        word = words[starts[own] + 1 + i]
        marked &= word >> 16 == mark
        time |= (word & 0xFFFF).astype(np.int64) << 16 * i
    own, time = own[marked], time[marked]

    opens = data["mark"] & FOLLOWS == 0
    event = np.cumsum(opens) - 1
    first = np.full(len(rows), len(own))
    np.minimum.at(first, event[own], np.arange(len(own)))
    stamp = first[event]
    stamp[own] = np.arange(len(own))
    kept = np.flatnonzero(stamp < len(own))

    hits = np.empty(len(kept), WHITE_RABBIT_HIT)
    hits["id"], hits["trigger"] = data["id"][kept], data["tag"][kept]
    hits["number"] = rows.key[kept]
    hits["stamp_error"] = words[starts[own[stamp[kept]]]] >> 16 & 1
    payload = joined(words.view(np.uint8), 4 * starts[kept], 4 * stops[kept]).view(np.uint32)
    offsets = ak.index.Index64(offsets_of((stops - starts)[kept]))
    lists = ak.contents.ListOffsetArray(offsets, ak.contents.NumpyArray(payload))
    nested = ak.Array(ak.contents.RecordArray([lists], ["words"]))

    # A bare start, stop or spill mark holds nothing that could be lost.
    bare = (data["mark"] & EMPTY != 0) & (data["kind"] != PHYSICS)
    heads: I64 = data["start"][opens & ~bare & (stamp == len(own))].astype(np.int64)
    heads -= mbs.EVENT_HEADER_WORDS
    flaws = tuple(Flaw(4 * at, 4 * at + 8 + 2 * int(words[at]), _NO_STAMP) for at in heads.tolist())
    return Rows(time[stamp[kept]], hits, nested=nested), flaws
