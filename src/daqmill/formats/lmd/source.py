"""GSI's list-mode data: MBS events, back to back or in buffers, from files and servers."""

import re
from datetime import UTC, datetime
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import awkward as ak
import numpy as np
from pydantic import Field, model_validator

from daqmill.data.fragments import offsets_of
from daqmill.data.kernel import I64, U8
from daqmill.formats.kinds import Label, kinds_by_type
from daqmill.formats.lmd import events as mbs
from daqmill.formats.lmd.mbs_client import STREAM_PORT, TRANSPORT_PORT, MbsClient, is_stream_server
from daqmill.rows import EMPTY, FOLLOWS, PHYSICS, Kind, Rows
from daqmill.sources import files
from daqmill.sources.address import Address
from daqmill.sources.connections import Connection
from daqmill.sources.decoder import Decoded, Flaw, Window, flaws_of, joined
from daqmill.sources.encoded import EncodedSource
from daqmill.sources.holder import Session

KINDS = {12: Kind.SPILL_ON, 13: Kind.SPILL_OFF, 14: Kind.BEGIN_OF_RUN, 15: Kind.END_OF_RUN}
STAMPED = np.dtype([("id", "u4"), ("number", "u4"), ("trigger", "u2"), ("stamp_error", "u1")])

_MAX_FILE_HEADER_BYTES = 1 << 20
# In a classic file header, after the tape label, the file name, the user and the time.
_RUN_TEXT = slice(226, 292)
_RUN_NUMBER = re.compile(rb"(?:run)?[ _#-]*([0-9]{1,9})", re.IGNORECASE)
_STAMP_MARKS = (0x03E1, 0x04E1, 0x05E1, 0x06E1)
# White Rabbit counts TAI from 1970, which has been 37 s ahead of UTC since 2017.
_WHITE_RABBIT_EPOCH = datetime(1969, 12, 31, 23, 59, 23, tzinfo=UTC)
_NO_STAMP = "an event has no White Rabbit time stamp"


class _State(NamedTuple):
    buffered: bool = False
    big: bool = False
    astray: bool = False  # looking for the next event after damage
    skip: int = 0  # what is left of a file's index
    tail: int = 0  # see `unbuffer`
    number: int = -1


def _opening(data: U8) -> tuple[_State, int] | None:
    """How what starts here is laid out, and the length of its file header. None if it is no LMD."""
    for big in (False, True) if len(data) >= mbs.HEADER_BYTES else ():
        words = data[: mbs.HEADER_BYTES].view(">u4" if big else "<u4").tolist()
        length, kind, marked = words[0], words[1], words[8] == 1
        if kind == mbs.FILE_HEADER and marked:
            return _State(False, big), mbs.HEADER_BYTES + 2 * words[10]
        if kind == mbs.CLASSIC_FILE_HEADER and marked:
            if length > mbs.SMALL_BUFFER_LENGTH:
                return _State(True, big), mbs.HEADER_BYTES + 2 * (words[2] & 0xFFFF)
            # GSI's own writer counts the header in the length; MBS does not.
            return _State(True, big), 2 * length + (mbs.HEADER_BYTES if length % 256 else 0)
        if kind == mbs.VARIABLE_BUFFER and marked:
            return _State(False, big), 0
        if mbs.used_bytes(data, 0, big, False) >= 0:
            return _State(True, big), 0
    return None


class LmdSource(EncodedSource):
    """GSI's list-mode data, from files or MBS servers."""

    kinds: dict[Annotated[int, Field(ge=0, lt=2**16)], Label] = {}
    """The kind of event that a trigger type stands for, such as `{ 3 = "scaler" }`. The same for
    all LMD sources, when building by number."""
    sampled: bool = False
    """Accept an MBS stream server, although it sends only some of the events."""

    agreed: ClassVar[tuple[str, ...]] = ("kinds",)
    keys_stand_alone: ClassVar[bool] = True
    counted: ClassVar[tuple[Kind, ...]] = (Kind.PHYSICS, Kind.SCALER, Kind.SLOW_CONTROL, Kind.OTHER)

    def set_defaults(self) -> None:
        if self.triggered:
            self.default(bits=32)
        else:
            self.default(tick=Fraction(1000), epoch=_WHITE_RABBIT_EPOCH)

    @model_validator(mode="after")
    def _gets_all_events(self) -> Self:
        if self.address and is_stream_server(self.address) and not self.sampled:
            raise ValueError(
                f"{self.address} is an MBS stream server, which leaves events out; use the "
                f"transport server (port {TRANSPORT_PORT}), or accept that with sampled = true"
            )
        return self

    def schemes(self) -> dict[str, int | None]:
        return {"tcp": None, "mbs": TRANSPORT_PORT, "mbst": TRANSPORT_PORT, "mbss": STREAM_PORT}

    def connection_to(self, address: Address, session: Session) -> Connection:
        if address.scheme == "tcp":
            return super().connection_to(address, session)
        return MbsClient(address, session)

    @property
    def triggered(self) -> bool:
        return self._by == "number"

    def recognise(self, head: Window, state: Any) -> Any:
        if _opening(head.data) is None:
            raise ValueError("not an LMD file: it starts with no file header and no buffer")
        return state

    def run_numbers_of(self, path: Path) -> list[int]:
        """The header of a classic file has a text for its run, which is often left empty."""
        head = files.head(path, _RUN_TEXT.stop).data
        opening = _opening(head)
        classic = opening and opening[0].buffered and opening[1] >= _RUN_TEXT.stop
        text = head[_RUN_TEXT].tobytes().partition(b"\0")[0] if classic else b""
        return [int(match[1])] if (match := _RUN_NUMBER.fullmatch(text.strip())) else []

    def empty(self, state: Any) -> Rows:
        return self._events(np.empty(0, np.uint8))[0]

    def decode(self, window: Window, state: Any) -> Decoded:
        data = window.data
        if window.offset == 0 and len(data) < mbs.HEADER_BYTES and not window.final:
            return Decoded(self.empty(state), 0)
        now = _State(*state) if window.offset and state else _State()
        if now.skip:
            used = min(now.skip, len(data))
            return Decoded(self.empty(state), used, list(now._replace(skip=now.skip - used)))
        opening = None if now.tail else _opening(data)
        if opening and opening[1]:
            return self._file_header(window, *opening)
        if opening and window.offset == 0:
            now = opening[0]
        if now.buffered:
            return self._copied(window, now)
        if len(data) >= 8 and not now.astray:
            length, kind = data[:8].view(">u4" if now.big else "<u4").tolist()
            if kind == mbs.FILE_INDEX:
                return Decoded(self.empty(state), 8, list(now._replace(skip=2 * length)))
        if not (now.big or now.astray or data.ctypes.data % 4):
            rows, used, flaws = self._events(data)
            if used:
                return Decoded(rows, used, list(now), flaws)
        return self._copied(window, now)

    def _file_header(self, window: Window, state: _State, size: int) -> Decoded:
        if not mbs.HEADER_BYTES <= size <= _MAX_FILE_HEADER_BYTES:
            flaw = Flaw(0, mbs.HEADER_BYTES, f"the file header claims a length of {size} bytes")
            return Decoded(self.empty(None), flaw.stop, list(state), (flaw,))
        return Decoded(self.empty(None), size if size <= len(window.data) else 0, list(state))

    def _copied(self, window: Window, now: _State) -> Decoded:
        """Events that cannot be used where they lie: in buffers, swapped, or beside damage."""
        data, lost = window.data, 0
        out, bad = np.empty(len(data), np.uint8), np.zeros(len(data), np.uint8)
        if now.buffered:
            used, filled, tail, number, lost = mbs.unbuffer(
                data, now.big, window.final, now.tail, now.number, out, bad
            )
            now = now._replace(tail=tail, number=number)
        else:
            used, filled, astray = mbs.salvage(
                data, 0, len(data), now.big, window.final, now.astray, False, out, 0, bad
            )
            now = now._replace(astray=astray)
        events = out[:filled].copy() if filled < len(out) * 0.9 else out[:filled]
        if now.big:
            events.view(np.uint32).byteswap(inplace=True)
        rows, _, unstamped = self._events(events)
        flaws = flaws_of(bad[:used], "not a whole MBS event")
        flaws += tuple(Flaw(0, used, _NO_STAMP, events[a:b].tobytes()) for a, b, *_ in unstamped)
        return Decoded(rows, used, list(now), flaws, lost)

    def _events(self, data: U8) -> tuple[Rows, int, tuple[Flaw, ...]]:
        """The rows of the sound little-endian events that `data` starts with, and their bytes."""
        kinds = kinds_by_type(2**16, KINDS, self.kinds)
        rows = mbs.fragments(data[: len(data) & -4].view(np.uint32), kinds)
        used = rows.words.nbytes
        if self.triggered:
            return rows, used, ()
        hits, flaws = _stamped(rows)
        return hits, used, flaws


def _stamped(rows: Rows) -> tuple[Rows, tuple[Flaw, ...]]:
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

    hits = np.empty(len(kept), STAMPED)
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
