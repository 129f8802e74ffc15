"""The layout of MBS events, and the kernels that find them in bytes.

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
# ucesb gives these types to its sticky events, and to the buffers that hold one.
STICKY, STICKY_VARIABLE_BUFFER = 0x53544B59, 0x53544BB3
# A sticky subevent with this length has no payload. It withdraws an earlier one.
_REVOKED = 0xFFFFFFFF

# These are the marks that a kernel puts on each byte of damage, and on a sticky event's start.
DAMAGE_MARK, STICKY_MARK = 1, 2

HEADER_BYTES = 48  # Files and buffers have headers of the same size.
EVENT_HEADER_WORDS = 4
SUBEVENT_HEADER_WORDS = 3
# At this byte, the header of a file or buffer has a 1 in the writer's byte order.
ORDER_MARK_AT = 32

_MAX_WORDS = MAX_FRAGMENT_BYTES // 4
_EVENT_HEADER_BYTES, _SUBEVENT_HEADER_BYTES = 4 * EVENT_HEADER_WORDS, 4 * SUBEVENT_HEADER_WORDS
# MBS numbers its triggers from 1 to this.
_MAX_TRIGGER = 15
# The rows start small. They grow to 3% above the estimate, so that they seldom grow twice.
_FIRST_ROWS, _ESTIMATE_MARGIN = 256, 1.03


@kernel
def element_bytes(data: U8, at: int, big: bool) -> int:
    return 8 + 2 * word_at(data, at, big)


@kernel
def count_subevents(data: U8, at: int, stop: int, big: bool) -> int:
    """The number of subevents in the event at `at`, or BROKEN or INCOMPLETE."""
    if at + _EVENT_HEADER_BYTES > stop:
        return INCOMPLETE
    size = element_bytes(data, at, big)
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
        size = element_bytes(data, at, big)
        if size < _SUBEVENT_HEADER_BYTES or size & 3 or at + size > end:
            return BROKEN
        at += size
        count += 1
    return count if end <= stop else INCOMPLETE


@kernel
def sticky_event_bytes(data: U8, at: int, stop: int, big: bool) -> int:
    """The size of the sticky event whose first 8 bytes are at `at`, or BROKEN or INCOMPLETE."""
    size = element_bytes(data, at, big)
    if word_at(data, at + 4, big) != STICKY or size > MAX_FRAGMENT_BYTES:
        return BROKEN
    if at + size > stop:
        return INCOMPLETE
    at, end = at + _EVENT_HEADER_BYTES, at + size
    while at + _SUBEVENT_HEADER_BYTES <= end:
        revoked = word_at(data, at, big) == _REVOKED
        at += _SUBEVENT_HEADER_BYTES if revoked else element_bytes(data, at, big)
    return size if at == end else BROKEN


@kernel
def is_header(data: U8, at: int, stop: int, big: bool, kind: int) -> bool:
    return (
        at + HEADER_BYTES <= stop
        and word_at(data, at + 4, big) == kind
        and word_at(data, at + ORDER_MARK_AT, big) == 1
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
        count = count_subevents(data, at, stop, big)
        kind = word_at(data, at + 4, big) if at + 8 <= stop else 0
        if unfinished and kind == TYPE_10_1 and at + element_bytes(data, at, big) == stop:
            break
        if count >= 0 and sync_lost:
            # A subevent of one word looks like an empty event, but for its id.
            word = word_at(data, at + 8, big)
            if not 1 <= word >> 16 <= _MAX_TRIGGER or (count == 0 and word & 0xFFFF):
                count = BROKEN
        if count >= 0:
            size = element_bytes(data, at, big)
            copy_bytes(data, at, at + size, out, filled)
            at, filled, sync_lost = at + size, filled + size, False
            continue
        if kind == STICKY:
            if unfinished and at + element_bytes(data, at, big) == stop:
                break
            count = sticky_event_bytes(data, at, stop, big)
            if count >= 0:
                bad[at] = STICKY_MARK
                at, sync_lost = at + count, False
                continue
        header = kind in (FILE_HEADER, CLASSIC_FILE_HEADER, VARIABLE_BUFFER, STICKY_VARIABLE_BUFFER)
        if not final and (count == INCOMPLETE or (header and at + HEADER_BYTES > stop)):
            break
        if header and is_header(data, at, stop, big, kind):
            if kind in (FILE_HEADER, CLASSIC_FILE_HEADER):
                break
            at, sync_lost = at + HEADER_BYTES, False
        elif kind == FILE_INDEX and not sync_lost:
            break
        else:
            bad[at] = DAMAGE_MARK
            at, sync_lost = at + 1, True
    return at, filled, sync_lost
