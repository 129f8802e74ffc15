"""The layout of PRDF events, and the kernels that check them and find their packets.

An event holds PHENIX frames of packets, or ONCS subevents. Lengths count 32-bit words. The rows of
an event cover all of it: everything between the payloads, from the event's header to the history
and error blocks of its frames, is the framing of some row.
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

# The format fixes the sizes of its headers.
EVENT_HEADER_WORDS = 8
FRAME_HEADER_WORDS = 8
PACKET_HEADER_WORDS = 6
SUBEVENT_HEADER_WORDS = 4
FRAME_MARK = 0xFFFFFF00  # This is the second word of every PHENIX frame.
# Frames and packets have this version in the top byte of the word that gives their header's length.
HEADER_VERSION = 1
# An event's header has its length, its type, its number and its run's number, and then its time.
TYPE_WORD, RUN_NUMBER_WORD = 1, 3
# In the second word of a PHENIX event's time, this says that the first word holds Unix time.
UNIX_TIME = 0xFFFFFFFF

# These are byte offsets in the header of an event.
_TYPE_AT, _NUMBER_AT, _RUN_AT, _TIME_AT = 4, 8, 4 * RUN_NUMBER_WORD, 16
_FRAME_MARK_AT = 4 * (EVENT_HEADER_WORDS + 1)
# A frame's header without its alignment block has this many words.
_MIN_FRAME_HEADER_WORDS = 6

# This is the event type that PRDF has for each kind of event.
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
_KINDS[1:7] = PHYSICS  # Type 7 is an event that a trigger has rejected.
_KINDS[list(TYPES.values())] = list(TYPES)

# A row counts the framing before and after its payload in 16 bits.
_MAX_FRAMING_WORDS = 0xFFFF
_MAX_PACKET_WORDS = MAX_FRAGMENT_BYTES // 4
# An event this little behind the one before it is taken for old memory in a buffer's padding.
_MAX_STALE_NUMBERS = 1 << 20
_NO_ROWS = np.empty(0, FRAGMENT)


@inline
def _halves(word: int, big: bool) -> tuple[int, int]:
    """The two 16-bit fields of a word, in the order that they have in memory."""
    return (word >> 16, word & 0xFFFF) if big else (word & 0xFFFF, word >> 16)


@kernel
def _scan_event(
    data: U8, at: int, stop: int, big: bool, rows: Out[FragmentRows], count: int
) -> int:
    """Check the event at byte `at`, and return `count` plus its rows, or -1.

    Unless `rows` is empty, the rows are written from `rows[count]` on.
    """
    if at + 4 * EVENT_HEADER_WORDS > stop:
        return -1
    end, kind = at + 4 * word_at(data, at, big), word_at(data, at + _TYPE_AT, big)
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
            description, blocks = word_at(data, at + 8, big), word_at(data, at + 20, big)
            error, head = word_at(data, at + 16, big) & 0xFFFF, description >> 16 & 0xFF
            frame_end = at + 4 * word_at(data, at, big)
            packets_end = frame_end - 4 * (error + (blocks >> 16) + (blocks & 0xFF))
            at, errors = at + 4 * head, errors + error
            if description >> 24 != HEADER_VERSION or head < _MIN_FRAME_HEADER_WORDS:
                return -1
            if not at <= packets_end <= frame_end <= end:
                return -1
            continue
        if at + 4 * (PACKET_HEADER_WORDS if framed else SUBEVENT_HEADER_WORDS) > packets_end:
            return -1
        length, description = word_at(data, at, big), word_at(data, at + 4, big)
        if framed:
            blocks, layout = word_at(data, at + 12, big), word_at(data, at + 16, big)
            identity, status, head = (
                word_at(data, at + 8, big),
                description & 0xFFFF,
                description >> 16 & 0xFF,
            )
            words, padding = length - head - (blocks >> 16) - (blocks & 0xFFFF), layout & 0xFF
            item = 4 if layout >> 24 else word_at(data, at + 20, big) >> 16 & 0xFF
            sound = description >> 24 == HEADER_VERSION and head >= PACKET_HEADER_WORDS
        else:
            (identity, item), status, head = _halves(description, big), 0, SUBEVENT_HEADER_WORDS
            words, padding = length - head, _halves(word_at(data, at + 8, big), big)[1]
            sound = 1 <= item <= 8
        if not sound or words < 0 or length > _MAX_PACKET_WORDS or at + 4 * length > packets_end:
            return -1
        padding = padding * min(item, 4) // 4  # The header counts the padding in items.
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
def _count_rows(data: U8, at: int, stop: int, no_rows: Out[FragmentRows]) -> int:
    count = 0
    while at < stop and count >= 0:
        count = _scan_event(data, at, stop, False, no_rows, count)
        at += 4 * word_at(data, at, False) if count >= 0 else 0
    return count


def count_rows(data: U8, start: int, stop: int) -> int:
    """The number of rows in `data[start:stop]`, or -1 unless it is all sound little-endian
    events."""
    return _count_rows(data, start, stop, _NO_ROWS)


@kernel
def _fill_rows(data: U8, starts: I64, stops: I64, key: Out[I64], rows: Out[FragmentRows]) -> None:
    count = 0
    for piece in range(len(starts)):
        at = starts[piece]
        while at < stops[piece]:
            first, count = count, _scan_event(data, at, stops[piece], False, rows, count)
            kind, number = (
                word_at(data, at + _TYPE_AT, False),
                word_at(data, at + _NUMBER_AT, False),
            )
            for i in range(first, count):
                key[np.uint64(i)], row = number, rows[np.uint64(i)]
                row["tag"], row["kind"], row["block"], row["source"] = kind, _KINDS[kind], 0, 0
            at += 4 * word_at(data, at, False)


def fragments(data: U8, starts: list[int], stops: list[int], count: int) -> Rows:
    """The `count` rows in pieces of `data` that `count_rows` has passed, and that are aligned."""
    key, rows = np.empty(count, np.int64), np.empty(count, FRAGMENT)
    _fill_rows(data, np.array(starts, np.int64), np.array(stops, np.int64), key, rows)
    return Rows(key, rows, data[: max(stops, default=0)].view(np.uint32))


@kernel
def _reorder_narrow_fields(words: Out[U32], at: int, end: int) -> None:
    """Finish the conversion of big-endian ONCS subevents.

    ONCS swaps each field by its own width, so swapping whole words has left narrower fields in
    reverse order.
    """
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
    number, run = word_at(data, at + _NUMBER_AT, big), word_at(data, at + _RUN_AT, big)
    if end == len(data) or (end + 16 <= len(data) and word_at(data, end + _RUN_AT, big) == run):
        return False
    for inner in range(at + 4 * EVENT_HEADER_WORDS, min(end, len(data) - 15)):
        follows = word_at(data, inner + _NUMBER_AT, big) == number + 1
        if follows and word_at(data, inner + _RUN_AT, big) == run:
            return True
    return False


@kernel
def _salvage(
    data: U8,
    big: bool,
    order_unknown: bool,
    out: Out[U32],
    bad: Out[U8],
    no_rows: Out[FragmentRows],
) -> tuple[int, int]:
    at = filled = count = 0
    sync_lost, number, run = order_unknown, -1, -1
    while at < len(data):
        more = _scan_event(data, at, len(data), big, no_rows, count)
        if more < 0 and order_unknown and number < 0:
            big = not big
            more = _scan_event(data, at, len(data), big, no_rows, count)
        length = word_at(data, at, big) if more >= 0 else 0
        if length and sync_lost:
            # Payloads and headers can pass for an event, above all for a bare one.
            this, other = (
                word_at(data, at + _NUMBER_AT, big),
                word_at(data, at + _RUN_AT, big) != run,
            )
            framed = (
                length > EVENT_HEADER_WORDS
                and word_at(data, at + _FRAME_MARK_AT, big) == FRAME_MARK
            )
            low, high = word_at(data, at + _TIME_AT, big), word_at(data, at + _TIME_AT + 4, big)
            stamped = (high != 0 and low == 0) or high == UNIX_TIME
            plain = not (word_at(data, at + 24, big) or word_at(data, at + 28, big))
            if 0 < number - this < _MAX_STALE_NUMBERS or (
                other and not (framed or (stamped and plain))
            ):
                length = 0
        if not length or _overlaps(data, at, at + 4 * length, big):
            bad[at] = 1
            at, sync_lost = at + 1, True
            continue
        for i in range(length):
            out[np.uint64(filled + i)] = word_at(data, at + 4 * i, big)
        if big and length > EVENT_HEADER_WORDS and out[filled + _FRAME_MARK_AT // 4] != FRAME_MARK:
            _reorder_narrow_fields(out, filled + EVENT_HEADER_WORDS, filled + length)
        number, run = word_at(data, at + _NUMBER_AT, big), word_at(data, at + _RUN_AT, big)
        at, filled, count, sync_lost = at + 4 * length, filled + length, more, False
    return filled, count


def salvage(data: U8, big: bool | None) -> tuple[U8, int, U8]:
    """The sound events in `data` made little-endian, the number of their rows, and the bad bytes.

    `big` is None where there is no buffer header to tell the byte order.
    """
    out, bad = np.empty(len(data) // 4, np.uint32), np.zeros(len(data), np.uint8)
    filled, count = _salvage(data, bool(big), big is None, out, bad, _NO_ROWS)
    return out[:filled].view(np.uint8), count, bad
