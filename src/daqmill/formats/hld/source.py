"""HADES list-mode data: events in files, and the transport units that TRB3 boards send by UDP.

Sizes count bytes, and leave out the padding to a multiple of 8. Each header has its own byte order.
A fragment keeps its header as it was read, and has its payload in native order. In a file, the
first fragment of an event also holds the event's header.
"""

from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from daqmill.data.kernel import I64, U8, U32, Out, inline, kernel
from daqmill.formats.kinds import Label, kinds_by_type
from daqmill.rows import (
    EMPTY,
    FOLLOWS,
    FRAGMENT,
    MAX_FRAGMENT_BYTES,
    FragmentRows,
    Kind,
    Rows,
)
from daqmill.sources.decoder import (
    Datagrams,
    Decoded,
    Flaw,
    Window,
    distinct,
    flaws_of,
    joined,
    word_at,
)
from daqmill.sources.encoded import EncodedSource
from daqmill.sources.sequence import check_sequence

EVENT_HEADER_WORDS = 8
SUBEVENT_HEADER_WORDS = 4
EVENT_DECODING = 0x00030001
STATUS_TRIGGER = 14
# Bits of a fragment's `status`.
BROKEN_SUBEVENT, EVENT_ERROR = 1, 2

_EVENT_BYTES, _SUBEVENT_BYTES, _UNIT_BYTES, _TRAILER_BYTES = 32, 16, 8, 32
_RUN_NUMBER_WORD = 6  # of an event's header
_BROKEN, _SHORT = -1, -2
_OTHER_NUMBER = 1 << 24  # in a tag: the subevent has another trigger number than its event


@inline
def _swapped(word: Any) -> Any:
    return (word & 0xFF) << 24 | (word & 0xFF00) << 8 | word >> 8 & 0xFF00 | word >> 24


@kernel
def header_word(words: U32, at: int, index: int) -> int:
    """A word of the event or subevent header at `at`, in native order."""
    word = np.int64(words[np.uint64(at + index)])
    return int(_swapped(word) if words[np.uint64(at + 1)] > 0xFFFFFF else word)


@kernel
def swap_payload(words: Out[U32], at: int, stop: int) -> None:
    """Turn the payload of the subevent at `at` from its header's byte order to ours, or back."""
    if words[at + 1] > 0xFFFFFF:
        log_size = header_word(words, at, 1) >> 16
        payload = words[at + SUBEVENT_HEADER_WORDS : stop]
        if log_size == 1:
            for i in range(len(payload)):
                payload[i] = (payload[i] & 0xFF00FF) << 8 | payload[i] >> 8 & 0xFF00FF
        elif log_size:
            for i in range(len(payload)):
                payload[i] = _swapped(payload[i])


@kernel
def _padded_size(data: U8, at: int, least: int) -> int:
    """Of whatever has its header at `at`; 0 if it is not between `least` bytes and the limit."""
    big = data[np.uint64(at + 7)] != 0
    size, decoding = word_at(data, at, big), word_at(data, at + 4, big)
    sound = least <= size <= MAX_FRAGMENT_BYTES and decoding <= 0xFFFFFF and decoding & 0xFF
    return (size + 7) & -8 if sound else 0


@kernel
def _subevents(data: U8, at: int, end: int) -> int:
    """How many fill `data[at:end]`; or _BROKEN; or _SHORT, if they are sound until data ends."""
    count = 0
    while at < end:
        if at + 8 > len(data):
            return _SHORT
        size = _padded_size(data, at, _SUBEVENT_BYTES)
        if not size or at + size > end:
            return _BROKEN
        at, count = at + size, count + 1
    return count if end <= len(data) else _SHORT


@kernel
def _event(data: U8, at: int) -> tuple[int, int]:
    """The padded size of the event at `at`, and what `_subevents` says of it."""
    if at + _EVENT_BYTES > len(data):
        return 0, _SHORT
    size = _padded_size(data, at, _EVENT_BYTES)
    if not size or word_at(data, at + 4, data[at + 7] != 0) != EVENT_DECODING:
        return 0, _BROKEN
    return size, _subevents(data, at + _EVENT_BYTES, at + size)


@kernel
def _find_events(
    data: U8, final: bool, starts: Out[I64], stops: Out[I64], bad: Out[U8]
) -> tuple[int, int, int]:
    """Returns the bytes used, and the numbers of events and subevents.

    Bare headers, such as those that open and close a file, have neither trigger number nor data.
    """
    at = events = subevents = 0
    while at < len(data):
        size, count = _event(data, at)
        if count > 0 and at + size < len(data):
            # An event that lost its end reaches into the next one, and no header follows it.
            following, state = _event(data, at + size)
            if state == _SHORT and not (following or final):
                break
            for inner in range(at + _EVENT_BYTES, 0 if following else at + size):
                count = _BROKEN if _event(data, inner)[0] else count
        if count == _SHORT and not final:
            break
        if count < 0:
            bad[at], size = 1, 1
        elif count:
            starts[events], stops[events] = at, at + size
            events, subevents = events + 1, subevents + count
        at += size
    return at, events, subevents


@kernel
def _check_units(data: U8, bounds: I64, counts: Out[I64]) -> None:
    """The subevents in each datagram, or _BROKEN."""
    for i in range(len(counts)):
        at, end = bounds[i], bounds[i + 1] - _TRAILER_BYTES
        sound = end - at >= _UNIT_BYTES and at + _padded_size(data, at, _UNIT_BYTES) == end
        for byte in range(_TRAILER_BYTES if sound else 0):
            # The trailer of a unit of under 32 bytes would be a copy of itself.
            sound &= data[at + byte] == data[end + byte] or at + byte >= end
        counts[i] = _subevents(data, at + _UNIT_BYTES, end) if sound else _BROKEN


@kernel
def _fill(
    words: Out[U32],
    sizes: I64,
    head: int,
    mask: int,
    kinds: U8,
    key: Out[I64],
    rows: Out[FragmentRows],
) -> None:
    """Rows for events with a header of `head` words, or for units without theirs."""
    at, count, kind = 0, 0, kinds[0]
    for size in sizes:
        start, end, event_id = at, at + size // 4, header_word(words, at, 2) if head else 0
        number = previous = -1
        at += head
        while at < end:
            length, identity = header_word(words, at, 0), header_word(words, at, 2)
            trigger, stop = header_word(words, at, 3), at + (length + 7) // 8 * 2
            same = (number ^ trigger >> 8) & mask == 0
            follows = number >= 0 and (head > 0 or (same and identity != previous))
            number, previous = number if follows else trigger >> 8, identity
            type = header_word(words, at, 1) >> 4 & 15 or event_id & 15 or 1
            kind = kind if follows else kinds[np.uint64(type)]
            key[count], row = number, rows[count]
            row["start"], row["size"], row["id"] = start, stop - start, identity & 0x7FFFFFFF
            row["status"] = BROKEN_SUBEVENT * (identity >> 31) | EVENT_ERROR * (event_id >> 31)
            row["tag"] = type | (trigger & 0xFF) << 16 | _OTHER_NUMBER * (follows and not same)
            row["head"] = at - start + SUBEVENT_HEADER_WORDS
            row["tail"] = stop - at - (length + 3) // 4
            row["block"], row["source"], row["kind"] = 0, 0, kind
            row["mark"] = FOLLOWS if follows else 0
            if not (follows or identity) and length == _SUBEVENT_BYTES and stop == end:
                row["mark"] = EMPTY
            swap_payload(words, at, stop)
            start, at, count = stop, stop, count + 1


class HldSource(EncodedSource):
    """HADES list-mode data, from files or from TRB3 boards by UDP."""

    kinds: dict[Annotated[int, Field(ge=1, lt=16)], Label] = {}
    """The kind of event that a trigger type stands for, such as `{ 13 = "other" }`. The same for
    all HLD sources."""

    only_by: ClassVar[str] = "number"
    agreed: ClassVar[tuple[str, ...]] = ("kinds",)
    counted: ClassVar[tuple[Kind, ...]] = tuple(Kind)
    takes_datagrams: ClassVar[bool] = True
    keys_stand_alone: ClassVar[bool] = True

    def set_defaults(self) -> None:
        self.default(bits=24)

    @property
    def triggered(self) -> bool:
        return True

    @property
    def numbers_events_by_run(self) -> bool:
        """Boards send subevents, which have no run number."""
        return not (self.address and self.address.scheme == "udp")

    def run_numbers_in(self, rows: Rows) -> list[int]:
        headers = rows.data["start"][rows.data["head"] > SUBEVENT_HEADER_WORDS]
        numbers = rows.words[headers + _RUN_NUMBER_WORD]
        return distinct(np.where(rows.words[headers + 1] > 0xFFFFFF, numbers.byteswap(), numbers))

    def recognise(self, head: Window, state: Any) -> Any:
        orders: Any = ("little", "big")
        start = head.data.tobytes()
        marked = start[4:8] in [EVENT_DECODING.to_bytes(4, order) for order in orders]
        if not (marked or len(self.decode(head, None).rows)):
            raise ValueError("not an HLD file: it starts with no event")
        return state

    def empty(self, state: Any) -> Rows:
        return Rows(np.empty(0, np.int64), np.empty(0, FRAGMENT))

    def decode(self, window: Window, state: Any) -> Decoded:
        data = window.data
        starts, stops = np.empty((2, len(data) // _EVENT_BYTES), np.int64)
        bad = np.zeros(len(data), np.uint8)
        used, events, count = _find_events(data, window.final, starts, stops, bad)
        rows = self._rows(data, starts[:events], stops[:events], EVENT_HEADER_WORDS, count)
        return Decoded(rows, used, None, flaws_of(bad[:used], "not a whole HLD event"))

    def decode_datagrams(self, datagrams: Datagrams, state: Any) -> Decoded:
        data, bounds = datagrams.data, datagrams.bounds
        counts = np.empty(len(bounds) - 1, np.int64)
        _check_units(data, bounds, counts)
        starts, stops = bounds[:-1][counts > 0], bounds[1:][counts > 0]
        total = counts[counts > 0].sum()
        rows = self._rows(data, starts + _UNIT_BYTES, stops - _TRAILER_BYTES, 0, total)
        flaws = tuple(
            Flaw(int(bounds[i]), int(bounds[i + 1]), "not a TRB3 transport unit")
            for i in np.flatnonzero(counts < 0)
        )
        lost, state = self._skipped(rows.key, state)
        return Decoded(rows, len(data), state, flaws, lost)

    def _rows(self, data: U8, starts: I64, stops: I64, head: int, count: int) -> Rows:
        key, rows = np.empty(count, np.int64), np.empty(count, FRAGMENT)
        words = joined(data, starts, stops).view(np.uint32)
        kinds = kinds_by_type(16, {STATUS_TRIGGER: Kind.OTHER}, self.kinds)
        _fill(words, stops - starts, head, 2 ** min(self.bits, 24) - 1, kinds, key, rows)
        return Rows(key, rows, words)

    def _skipped(self, numbers: I64, state: Any) -> tuple[int, Any]:
        """How many triggers never came."""
        if self.role == "optional" or not len(numbers):
            return 0, state
        lost, _, state = check_sequence(numbers, np.zeros_like(numbers), min(self.bits, 24), state)
        return lost, state
