"""Kernels that check PRDF events, of frames or of ONCS subevents, and find their packets.

Lengths count 32-bit words. An event's rows tile it: all that lies between payloads, from the
event's header to the history and error blocks of its frames, is the framing of some row.
"""

import numpy as np

from daqmill.data.kernel import I64, U8, U32, Out, inline, kernel
from daqmill.rows import (
    EMPTY,
    FOLLOWS,
    FRAGMENT,
    MAX_FRAGMENT_BYTES,
    PHYSICS,
    FragmentRows,
    Kind,
    Rows,
)
from daqmill.sources.decoder import word_at

EVENT_HEADER_WORDS = 8
FRAME_HEADER_WORDS = 8
PACKET_HEADER_WORDS = 6
SUBEVENT_HEADER_WORDS = 4
FRAME_MARK = 0xFFFFFF00

TYPES = {
    Kind.PHYSICS: 1,
    Kind.SPILL_ON: 8,
    Kind.BEGIN_OF_RUN: 9,
    Kind.SLOW_CONTROL: 11,
    Kind.END_OF_RUN: 12,
    Kind.OTHER: 13,
    Kind.SCALER: 14,
    Kind.SPILL_OFF: 16,
}
# Types from 256 on are refused, and with them the events that their writer marked as corrupt.
_KINDS = np.full(256, Kind.OTHER, np.uint8)
_KINDS[1:8] = PHYSICS
_KINDS[list(TYPES.values())] = list(TYPES)

_MAX_FRAMING_WORDS = 0xFFFF
_MAX_PACKET_WORDS = MAX_FRAGMENT_BYTES // 4
# An event this little behind the one before it is taken for old memory in a buffer's padding.
_STALE = 1 << 20
_NO_ROWS = np.empty(0, FRAGMENT)


@inline
def _halves(word: int, big: bool) -> tuple[int, int]:
    """Two 16-bit fields, in memory order."""
    return (word >> 16, word & 0xFFFF) if big else (word & 0xFFFF, word >> 16)


@kernel
def _event(data: U8, at: int, stop: int, big: bool, rows: Out[FragmentRows], count: int) -> int:
    """Check the event at byte `at`, and return `count` plus its rows, or -1.

    Unless `rows` is empty, the rows are written from `rows[count]` on.
    """
    if at + 4 * EVENT_HEADER_WORDS > stop:
        return -1
    end, kind = at + 4 * word_at(data, at, big), word_at(data, at + 4, big)
    first, start, at = count, at, at + 4 * EVENT_HEADER_WORDS
    if not (at <= end <= stop and 0 < kind < len(_KINDS)):
        return -1
    framed = at + 8 <= end and word_at(data, at + 4, big) == FRAME_MARK
    packets_end = frame_end = at if framed else end
    errors, payload_end = 0, start
    while at < end:
        if at == packets_end:
            at = frame_end
            if at == end:
                break
            if at + 4 * FRAME_HEADER_WORDS > end or word_at(data, at + 4, big) != FRAME_MARK:
                return -1
            about, blocks = word_at(data, at + 8, big), word_at(data, at + 20, big)
            error, head = word_at(data, at + 16, big) & 0xFFFF, about >> 16 & 0xFF
            frame_end = at + 4 * word_at(data, at, big)
            packets_end = frame_end - 4 * (error + (blocks >> 16) + (blocks & 0xFF))
            at, errors = at + 4 * head, errors + error
            if about >> 24 != 1 or head < 6 or not at <= packets_end <= frame_end <= end:
                return -1
            continue
        if at + 4 * (PACKET_HEADER_WORDS if framed else SUBEVENT_HEADER_WORDS) > packets_end:
            return -1
        length, about = word_at(data, at, big), word_at(data, at + 4, big)
        if framed:
            blocks, layout = word_at(data, at + 12, big), word_at(data, at + 16, big)
            identity, status, head = word_at(data, at + 8, big), about & 0xFFFF, about >> 16 & 0xFF
            words, padding = length - head - (blocks >> 16) - (blocks & 0xFFFF), layout & 0xFF
            item = 4 if layout >> 24 else word_at(data, at + 20, big) >> 16 & 0xFF
            sound = about >> 24 == 1 and head >= PACKET_HEADER_WORDS
        else:
            (identity, item), status, head = _halves(about, big), 0, SUBEVENT_HEADER_WORDS
            words, padding = length - head, _halves(word_at(data, at + 8, big), big)[1]
            sound = 1 <= item <= 8
        if not sound or words < 0 or length > _MAX_PACKET_WORDS or at + 4 * length > packets_end:
            return -1
        padding = padding * min(item, 4) // 4  # it counts items
        payload, words = at + 4 * head, words - padding if padding <= words else words
        if payload - payload_end > 4 * _MAX_FRAMING_WORDS:
            return -1
        at, payload_end = at + 4 * length, payload + 4 * words
        if len(rows):
            row = rows[np.uint64(count)]
            row["start"], row["size"] = start >> 2, (at - start) >> 2
            row["head"], row["tail"] = (payload - start) >> 2, (at - payload_end) >> 2
            row["id"], row["status"], row["mark"] = identity, status, FOLLOWS * (count > first)
        start, count = at, count + 1
    if end - payload_end > 4 * _MAX_FRAMING_WORDS:
        return -1
    if len(rows):
        if count == first:
            row = rows[count]
            row["start"], row["size"], row["head"], row["tail"] = start >> 2, 0, 0, 0
            # An error block needs a fragment to travel with.
            row["id"], row["status"], row["mark"] = 0, 0, 0 if errors else EMPTY
        row = rows[np.uint64(max(count - 1, first))]
        row["size"] += (end - start) >> 2
        row["tail"] += (end - start) >> 2
    return max(count, first + 1)


@kernel
def _count(data: U8, at: int, stop: int, none: Out[FragmentRows]) -> int:
    count = 0
    while at < stop and count >= 0:
        count = _event(data, at, stop, False, none, count)
        at += 4 * word_at(data, at, False) if count >= 0 else 0
    return count


def count_rows(data: U8, start: int, stop: int) -> int:
    """How many rows `data[start:stop]` has, if it is all sound little-endian events; else -1."""
    return _count(data, start, stop, _NO_ROWS)


@kernel
def _fill(data: U8, starts: I64, stops: I64, key: Out[I64], rows: Out[FragmentRows]) -> None:
    count = 0
    for piece in range(len(starts)):
        at = starts[piece]
        while at < stops[piece]:
            first, count = count, _event(data, at, stops[piece], False, rows, count)
            kind, number = word_at(data, at + 4, False), word_at(data, at + 8, False)
            for i in range(first, count):
                key[np.uint64(i)], row = number, rows[np.uint64(i)]
                row["tag"], row["kind"], row["block"], row["source"] = kind, _KINDS[kind], 0, 0
            at += 4 * word_at(data, at, False)


def fragments(data: U8, starts: list[int], stops: list[int], count: int) -> Rows:
    """The `count` rows in pieces of `data` that `count_rows` has passed, and that are aligned."""
    key, rows = np.empty(count, np.int64), np.empty(count, FRAGMENT)
    _fill(data, np.array(starts, np.int64), np.array(stops, np.int64), key, rows)
    return Rows(key, rows, data[: max(stops, default=0)].view(np.uint32))


@kernel
def _mend_subevents(words: Out[U32], at: int, end: int) -> None:
    """ONCS swaps each field by its width, so fields below 32 bits are now in reverse order."""
    while at < end:
        stop, item = at + words[at], words[at + 1] & 0xFFFF
        for i in range(at + 1, stop if item < 4 else at + SUBEVENT_HEADER_WORDS):
            word = (words[i] & 0xFFFF) << 16 | words[i] >> 16
            if item == 1 and i >= at + SUBEVENT_HEADER_WORDS:
                word = (word & 0xFF00FF) << 8 | word >> 8 & 0xFF00FF
            words[i] = word
        at = stop


@kernel
def _overlaps(data: U8, at: int, end: int, big: bool) -> bool:
    """Whether the next event of the run begins inside this one, which has then lost its end."""
    number, run = word_at(data, at + 8, big), word_at(data, at + 12, big)
    if end == len(data) or (end + 16 <= len(data) and word_at(data, end + 12, big) == run):
        return False
    for inner in range(at + 4 * EVENT_HEADER_WORDS, min(end, len(data) - 15)):
        follows = word_at(data, inner + 8, big) == number + 1
        if follows and word_at(data, inner + 12, big) == run:
            return True
    return False


@kernel
def _salvage(
    data: U8, big: bool, either: bool, out: Out[U32], bad: Out[U8], none: Out[FragmentRows]
) -> tuple[int, int]:
    at = filled = count = 0
    astray, number, run = either, -1, -1
    while at < len(data):
        more = _event(data, at, len(data), big, none, count)
        if more < 0 and either and number < 0:
            big = not big
            more = _event(data, at, len(data), big, none, count)
        length = word_at(data, at, big) if more >= 0 else 0
        if length and astray:
            # Payloads and headers can pass for an event, above all for a bare one.
            this, other = word_at(data, at + 8, big), word_at(data, at + 12, big) != run
            framed = length > EVENT_HEADER_WORDS and word_at(data, at + 36, big) == FRAME_MARK
            stamped = word_at(data, at + 20, big) and not word_at(data, at + 16, big)
            stamped = stamped or word_at(data, at + 20, big) == 0xFFFFFFFF
            plain = not (word_at(data, at + 24, big) or word_at(data, at + 28, big))
            if 0 < number - this < _STALE or (other and not (framed or (stamped and plain))):
                length = 0
        if not length or _overlaps(data, at, at + 4 * length, big):
            bad[at] = 1
            at, astray = at + 1, True
            continue
        for i in range(length):
            out[np.uint64(filled + i)] = word_at(data, at + 4 * i, big)
        if big and length > EVENT_HEADER_WORDS and out[filled + 9] != FRAME_MARK:
            _mend_subevents(out, filled + EVENT_HEADER_WORDS, filled + length)
        number, run = word_at(data, at + 8, big), word_at(data, at + 12, big)
        at, filled, count, astray = at + 4 * length, filled + length, more, False
    return filled, count


def salvage(data: U8, big: bool | None) -> tuple[U8, int, U8]:
    """The sound events in `data`, made little-endian; how many rows they have; and the bad bytes.

    `big` is None where there is no buffer header to tell the byte order.
    """
    out, bad = np.empty(len(data) // 4, np.uint32), np.zeros(len(data), np.uint8)
    filled, count = _salvage(data, bool(big), big is None, out, bad, _NO_ROWS)
    return out[:filled].view(np.uint8), count, bad
