"""The layout of MBS events and buffers, and the kernels that find them in bytes.

Lengths in MBS headers count 16-bit words, and leave out the first 8 bytes of their element.
"""

import numpy as np

from daqmill.data.kernel import I64, U8, U32, Out, kernel
from daqmill.formats.scanning import BROKEN, INCOMPLETE, MIN_FILLED_SHARE
from daqmill.rows import EMPTY, FOLLOWS, FRAGMENT, MAX_FRAGMENT_BYTES, FragmentRows, Rows
from daqmill.sources.decoder import copy_bytes, word_at

# The second word of every element has its subtype above its type.
TYPE_10_1 = 0x0001000A  # This is the type of events, most subevents, and classic buffers.
VARIABLE_BUFFER = 0x00010064
FILE_HEADER = 0x00010065
FILE_INDEX = 0x00020065
CLASSIC_FILE_HEADER = 0x000107D0

HEADER_BYTES = 48  # Files and buffers have headers of the same size.
EVENT_HEADER_WORDS = 4
SUBEVENT_HEADER_WORDS = 3
# Buffers of a larger capacity keep their used length in a 32-bit field.
SMALL_BUFFER_LENGTH = 16360

# These stand in place of the number of the previous classic buffer.
NO_BUFFER, _AFTER_DAMAGE = -1, -2

_MAX_WORDS = MAX_FRAGMENT_BYTES // 4
_EVENT_HEADER_BYTES, _SUBEVENT_HEADER_BYTES = 4 * EVENT_HEADER_WORDS, 4 * SUBEVENT_HEADER_WORDS
# These are byte offsets in the header of a buffer. The mark is 1 in the writer's byte order.
_FLAGS_AT, _NUMBER_AT, _ORDER_MARK_AT, _LARGE_USED_AT = 8, 12, 32, 40
# These flags say that a classic buffer begins, or ends, with a piece of a spanning event.
_BEGINS_WITH_PIECE, _ENDS_WITH_PIECE, _UNUSED_FLAGS = 0x10000, 0x1000000, 0xFEFE0000
# The size of a classic buffer is a multiple of this.
_BUFFER_STEP_BYTES = 64
# MBS numbers its triggers from 1 to this.
_MAX_TRIGGER = 15
# The rows start small. They grow to 3% above the estimate, so that they seldom grow twice.
_FIRST_ROWS, _ESTIMATE_MARGIN = 256, 1.03


@kernel
def _element_bytes(data: U8, at: int, big: bool) -> int:
    return 8 + 2 * word_at(data, at, big)


@kernel
def _count_subevents(data: U8, at: int, stop: int, big: bool) -> int:
    """The number of subevents in the event at `at`, or BROKEN or INCOMPLETE."""
    if at + _EVENT_HEADER_BYTES > stop:
        return INCOMPLETE
    size = _element_bytes(data, at, big)
    if (
        word_at(data, at + 4, big) != TYPE_10_1
        or size < _EVENT_HEADER_BYTES
        or size > MAX_FRAGMENT_BYTES
    ):
        return BROKEN
    end, count = at + size, 0
    at += _EVENT_HEADER_BYTES
    while at < end:
        if at + 4 > stop:
            return INCOMPLETE
        size = _element_bytes(data, at, big)
        if size < _SUBEVENT_HEADER_BYTES or size & 3 or at + size > end:
            return BROKEN
        at += size
        count += 1
    return count if end <= stop else INCOMPLETE


@kernel
def _is_header(data: U8, at: int, stop: int, big: bool, kind: int) -> bool:
    return (
        at + HEADER_BYTES <= stop
        and word_at(data, at + 4, big) == kind
        and word_at(data, at + _ORDER_MARK_AT, big) == 1
    )


@kernel
def _fill_rows(
    words: U32, at: int, kinds: U8, key: Out[I64], rows: Out[FragmentRows], count: int
) -> tuple[int, int, bool]:
    """Fill in a row for each subevent, going on from word `at` and row `count`.

    Returns the new `at` and `count`, and whether it stopped because `rows` is full.
    """
    while at + EVENT_HEADER_WORDS <= len(words):
        length, kind = words[np.uint64(at)], words[np.uint64(at + 1)]
        if kind == VARIABLE_BUFFER and at + HEADER_BYTES // 4 <= len(words) and words[at + 8] == 1:
            at += HEADER_BYTES // 4
            continue
        start, end = at + EVENT_HEADER_WORDS, at + 2 + (length >> 1)
        if kind != TYPE_10_1 or length & 1 or not start <= end <= min(len(words), at + _MAX_WORDS):
            break
        trigger, number = words[np.uint64(at + 2)] >> 16, words[np.uint64(at + 3)]
        i, mark = count, 0 if start < end else EMPTY
        while start < end or i == count:
            if i == len(rows):
                return at, count, True
            size = identity = head = 0
            if start < end:
                length = words[np.uint64(start)]
                size, head = 2 + (length >> 1), SUBEVENT_HEADER_WORDS
                if length & 1 or size < head or start + size > end:
                    return at, count, False
                identity = words[np.uint64(start + 2)]
            key[np.uint64(i)] = number
            row = rows[np.uint64(i)]
            row["start"], row["size"], row["id"], row["status"] = start, size, identity, 0
            row["tag"], row["head"], row["tail"], row["block"] = trigger, head, 0, 0
            row["source"], row["kind"], row["mark"] = 0, kinds[np.uint64(trigger)], mark
            i, start, mark = i + 1, start + size, FOLLOWS
        at, count = end, i
    return at, count, False


def fragments(words: U32, kinds: U8) -> Rows:
    """The sound events that `words` starts with. `kinds` has the kind of each trigger type."""
    key, rows = np.empty(_FIRST_ROWS, np.int64), np.empty(_FIRST_ROWS, FRAGMENT)
    at, count, full = _fill_rows(words, 0, kinds, key, rows, 0)
    while full:
        # Counting first would take a second pass through memory, so the rest is estimated.
        room = max(len(rows) * 5 // 4, int(count * len(words) / max(at, 1) * _ESTIMATE_MARGIN))
        before = key[:count], rows[:count]
        key, rows = np.empty(room, np.int64), np.empty(room, FRAGMENT)
        key[:count], rows[:count] = before
        at, count, full = _fill_rows(words, at, kinds, key, rows, count)
    if count < MIN_FILLED_SHARE * len(rows):
        return Rows(key[:count].copy(), rows[:count].copy(), words[:at])
    return Rows(key[:count], rows[:count], words[:at])


@kernel
def copy_sound_events(
    data: U8,
    at: int,
    stop: int,
    big: bool,
    final: bool,
    sync_lost: bool,
    unfinished: bool,
    out: Out[U8],
    filled: int,
    bad: Out[U8],
) -> tuple[int, int, bool]:
    """Copy the sound events of `data[at:stop]` to `out[filled:]`, and mark the rest in `bad`.

    It stops at a file's header or index, and at an event that more bytes may complete. If the
    buffer is `unfinished`, it also stops at an element that ends at `stop`. Returns the new `at`
    and `filled`, and `sync_lost`, which says that the last byte was bad.
    """
    while at < stop:
        count = _count_subevents(data, at, stop, big)
        kind = word_at(data, at + 4, big) if at + 8 <= stop else 0
        if unfinished and kind == TYPE_10_1 and at + _element_bytes(data, at, big) == stop:
            break
        if count >= 0 and sync_lost:
            # A subevent of one word looks like an empty event, but for its id.
            word = word_at(data, at + 8, big)
            if not 1 <= word >> 16 <= _MAX_TRIGGER or (count == 0 and word & 0xFFFF):
                count = BROKEN
        if count >= 0:
            size = _element_bytes(data, at, big)
            copy_bytes(data, at, at + size, out, filled)
            at, filled, sync_lost = at + size, filled + size, False
            continue
        header = kind in (FILE_HEADER, CLASSIC_FILE_HEADER, VARIABLE_BUFFER)
        if not final and (count == INCOMPLETE or (header and at + HEADER_BYTES > stop)):
            break
        if header and _is_header(data, at, stop, big, kind):
            if kind != VARIABLE_BUFFER:
                break
            at, sync_lost = at + HEADER_BYTES, False
        elif kind == FILE_INDEX and not sync_lost:
            break
        else:
            bad[at] = 1
            at, sync_lost = at + 1, True
    return at, filled, sync_lost


@kernel
def classic_used_bytes(data: U8, at: int, big: bool, sync_lost: bool) -> int:
    """The used bytes after the header of the classic buffer at `at`, or -1 if none is there."""
    if at + HEADER_BYTES > len(data) or word_at(data, at + 4, big) != TYPE_10_1:
        return -1
    length, word = word_at(data, at, big), word_at(data, at + _FLAGS_AT, big)
    used = (
        word_at(data, at + _LARGE_USED_AT, big) if length > SMALL_BUFFER_LENGTH else word & 0xFFFF
    )
    size, order = HEADER_BYTES + 2 * length, word_at(data, at + _ORDER_MARK_AT, big)
    if (
        size % _BUFFER_STEP_BYTES
        or size > MAX_FRAGMENT_BYTES
        or used > length
        or word & _UNUSED_FLAGS
    ):
        return -1
    return 2 * used if order == 1 or (order == 0 and not sync_lost) else -1


@kernel
def read_classic_buffers(
    data: U8, big: bool, final: bool, tail: int, number: int, out: Out[U8], bad: Out[U8]
) -> tuple[int, int, int, int, int]:
    """Like `copy_sound_events`, but for classic buffers. It joins the pieces of spanning events.

    If `tail` is above 0, `data` starts with the first piece of an event, and the next buffer
    follows after `tail` bytes. `number` is the number of the previous buffer, or NO_BUFFER or
    _AFTER_DAMAGE. Returns the bytes used, the bytes filled, the next `tail` and `number`, and how
    many buffers were lost.
    """
    if tail + HEADER_BYTES > len(data) and not final:
        return 0, 0, tail, number, 0
    at, filled, lost = min(tail, len(data)), 0, 0
    # The event that is being joined began at `first`, and has `held` bytes at `out[filled:]`.
    first, first_tail, first_number = 0, tail, number
    held = min(_element_bytes(data, 0, big), at) if at >= 8 else 0
    copy_bytes(data, 0, held, out, 0)
    while at + HEADER_BYTES <= len(data) or (final and at < len(data)):
        used = classic_used_bytes(data, at, big, number == _AFTER_DAMAGE)
        if used < 0:
            if _is_header(data, at, len(data), big, CLASSIC_FILE_HEADER):
                final = True
                break
            bad[first if held else at : at + 1] = 1
            at, held, number = at + 1, 0, _AFTER_DAMAGE
            continue
        end = at + HEADER_BYTES + 2 * word_at(data, at, big)
        if end > len(data) and not final:
            break
        flags, this = word_at(data, at + _FLAGS_AT, big), word_at(data, at + _NUMBER_AT, big)
        continues, unfinished = flags & _BEGINS_WITH_PIECE != 0, flags & _ENDS_WITH_PIECE != 0
        start = at + HEADER_BYTES
        stop = min(start + used, len(data))
        piece = _element_bytes(data, start, big) if continues and start + 8 <= stop else 0
        piece = piece if start + piece <= stop else 0
        skipped = (this - number - 1) & 0xFFFFFFFF if number >= 0 else 0
        if held and used and (skipped or not piece or held + piece > MAX_FRAGMENT_BYTES):
            bad[first:at] = 1
            held = 0
        if used and skipped < 2**31:
            lost += skipped
        if used or not skipped:
            number = this
        if piece and held:
            copy_bytes(data, start + 8, start + piece, out, filled + held)
            held += piece - 8
            if not (unfinished and start + piece == stop):
                for i in range(4):
                    out[filled + (3 - i if big else i)] = (held - 8) // 2 >> 8 * i & 0xFF
                if _count_subevents(out, filled, filled + held, big) >= 0:
                    filled += held
                else:
                    bad[first : start + piece] = 1
                held = 0
        else:
            bad[start : start + piece] = 1
        rest, filled, _ = copy_sound_events(
            data, start + piece, stop, big, True, False, unfinished, out, filled, bad
        )
        if rest < stop and unfinished and rest + _element_bytes(data, rest, big) == stop:
            first, first_tail, first_number, held = rest, end - rest, number, stop - rest
            copy_bytes(data, rest, stop, out, filled)
        else:
            bad[rest:stop] = 1
        if end > len(data):
            bad[min(stop, len(data) - 1) :] = 1
        at = min(end, len(data))
    if held and not final:
        return first, filled, first_tail, first_number, lost
    if held:
        bad[first:at] = 1
    return at, filled, 0, number, lost
