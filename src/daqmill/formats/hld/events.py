"""The layout of HLD events and TRB3 transport units, and the kernels that find them in bytes.

Sizes count bytes, and leave out the padding to a multiple of 8. Each header has its own byte order.
A fragment keeps its header as it was read, and has its payload in native order. In a file, the
first fragment of an event also holds the event's header.
"""

from typing import Any

import numpy as np

from daqmill.data.kernel import I64, U8, U32, Out, inline, kernel
from daqmill.formats.hld.carries import is_same_trigger
from daqmill.formats.scanning import BROKEN, INCOMPLETE
from daqmill.rows import (
    EMPTY,
    FOLLOWS,
    MAX_FRAGMENT_BYTES,
    FragmentRows,
)
from daqmill.sources.decoder import (
    word_at,
)

# The format fixes the sizes of its headers.
EVENT_HEADER_WORDS = 8
SUBEVENT_HEADER_WORDS = 4
EVENT_BYTES, SUBEVENT_BYTES = 4 * EVENT_HEADER_WORDS, 4 * SUBEVENT_HEADER_WORDS
# A transport unit has a header, then subevents, and then a trailer that repeats its first bytes.
UNIT_BYTES, TRAILER_BYTES = 8, 32

# These are the places of words in a header. Events and subevents begin alike.
SIZE_WORD, DECODING_WORD, ID_WORD = 0, 1, 2
TRIGGER_WORD = 3  # A subevent has its trigger number above its 8-bit trigger tag.
SEQUENCE_WORD, DATE_WORD, TIME_WORD, RUN_NUMBER_WORD = 3, 4, 5, 6  # These are an event's.

# The decoding word of an event whose subevents are aligned to 8 bytes.
EVENT_DECODING = 0x00030001
# The top byte of a decoding word is zero, so a larger value shows the other byte order.
MAX_DECODING = 0xFFFFFF
# The top bit of an id marks broken data, or an event with an error.
ID_MASK = 0x7FFFFFFF
NUMBER_BITS = 24
# A trigger type has 4 bits. The status trigger is the one type that is not physics by default.
TRIGGER_TYPES, TYPE_MASK, STATUS_TRIGGER = 16, 15, 14

# These are the bits of a fragment's `status`.
BROKEN_SUBEVENT, EVENT_ERROR, ERROR_WORD = 1, 2, 4
# A TRB subevent ends with this header and a status word, which is 0 or 1 unless there was an error.
_STATUS_HEADER = 0x00015555
# This bit of a fragment's `tag` says that the subevent has another trigger number than its event.
_OTHER_NUMBER = 1 << 24


@inline
def _swapped(word: Any) -> Any:
    return (word & 0xFF) << 24 | (word & 0xFF00) << 8 | word >> 8 & 0xFF00 | word >> 24


@kernel
def header_word(words: U32, at: int, index: int) -> int:
    """A word of the event or subevent header at `at`, in native order."""
    word = np.int64(words[np.uint64(at + index)])
    return int(_swapped(word) if words[np.uint64(at + DECODING_WORD)] > MAX_DECODING else word)


@kernel
def swap_payload(words: Out[U32], at: int, stop: int) -> None:
    """Convert the payload of the subevent at `at` from its header's byte order to ours, or back."""
    if words[at + DECODING_WORD] > MAX_DECODING:
        log_size = header_word(words, at, DECODING_WORD) >> 16
        payload = words[at + SUBEVENT_HEADER_WORDS : stop]
        if log_size == 1:
            for i in range(len(payload)):
                payload[i] = (payload[i] & 0xFF00FF) << 8 | payload[i] >> 8 & 0xFF00FF
        elif log_size:
            for i in range(len(payload)):
                payload[i] = _swapped(payload[i])


@kernel
def _padded_size(data: U8, at: int, least: int) -> int:
    """The padded size of what has its header at `at`, or 0 if the header is implausible."""
    big = data[np.uint64(at + 7)] != 0
    size, decoding = word_at(data, at, big), word_at(data, at + 4, big)
    sound = least <= size <= MAX_FRAGMENT_BYTES and decoding <= MAX_DECODING and decoding & 0xFF
    return (size + 7) & -8 if sound else 0


@kernel
def _count_subevents(data: U8, at: int, end: int) -> int:
    """The number of subevents that fill `data[at:end]`, or BROKEN or INCOMPLETE."""
    count = 0
    while at < end:
        if at + 8 > len(data):
            return INCOMPLETE
        size = _padded_size(data, at, SUBEVENT_BYTES)
        if not size or at + size > end:
            return BROKEN
        at, count = at + size, count + 1
    return count if end <= len(data) else INCOMPLETE


@kernel
def _check_event(data: U8, at: int) -> tuple[int, int]:
    """The padded size of the event at `at`, and what `_count_subevents` says of it."""
    if at + EVENT_BYTES > len(data):
        return 0, INCOMPLETE
    size = _padded_size(data, at, EVENT_BYTES)
    if not size or word_at(data, at + 4, data[at + 7] != 0) != EVENT_DECODING:
        return 0, BROKEN
    return size, _count_subevents(data, at + EVENT_BYTES, at + size)


@kernel
def find_events(
    data: U8, final: bool, starts: Out[I64], stops: Out[I64], bad: Out[U8]
) -> tuple[int, int, int]:
    """Fill in where the sound events lie, and mark the other bytes in `bad`.

    Returns the bytes used, and the numbers of events and subevents. Bare headers, such as those
    that open and close a file, are skipped, because they have neither a trigger number nor data.
    """
    at = events = subevents = 0
    while at < len(data):
        size, count = _check_event(data, at)
        if count > 0 and at + size < len(data):
            # An event that lost its end reaches into the next one, and no header follows it.
            following, state = _check_event(data, at + size)
            if state == INCOMPLETE and not (following or final):
                break
            for inner in range(at + EVENT_BYTES, 0 if following else at + size):
                count = BROKEN if _check_event(data, inner)[0] else count
        if count == INCOMPLETE and not final:
            break
        if count < 0:
            bad[at], size = 1, 1
        elif count:
            starts[events], stops[events] = at, at + size
            events, subevents = events + 1, subevents + count
        at += size
    return at, events, subevents


@kernel
def check_units(data: U8, bounds: I64, counts: Out[I64]) -> None:
    """Fill `counts` with the number of subevents in each datagram, or with BROKEN."""
    for i in range(len(counts)):
        at, end = bounds[i], bounds[i + 1] - TRAILER_BYTES
        sound = end - at >= UNIT_BYTES and at + _padded_size(data, at, UNIT_BYTES) == end
        for byte in range(TRAILER_BYTES if sound else 0):
            # The trailer of a unit of under 32 bytes would be a copy of itself.
            sound &= data[at + byte] == data[end + byte] or at + byte >= end
        counts[i] = _count_subevents(data, at + UNIT_BYTES, end) if sound else BROKEN


@kernel
def fill_rows(
    words: Out[U32],
    sizes: I64,
    head: int,
    mask: int,
    kinds: U8,
    key: Out[I64],
    rows: Out[FragmentRows],
) -> None:
    """Fill in a row for each subevent, and convert its payload to native order.

    `words` holds events whose headers have `head` words, or else the contents of transport units,
    for which `head` is 0. `mask` has the bits of the trigger number that the board counts.
    """
    at, count, kind = 0, 0, kinds[0]
    for size in sizes:
        start, end, event_id = at, at + size // 4, header_word(words, at, ID_WORD) if head else 0
        number = previous = -1
        at += head
        while at < end:
            length, identity = header_word(words, at, SIZE_WORD), header_word(words, at, ID_WORD)
            trigger, stop = header_word(words, at, TRIGGER_WORD), at + (length + 7) // 8 * 2
            same = is_same_trigger(number & mask, trigger >> 8 & mask)
            follows = number >= 0 and (head > 0 or (same and identity != previous))
            number, previous = number if follows else trigger >> 8, identity
            trigger_type = (
                header_word(words, at, DECODING_WORD) >> 4 & TYPE_MASK or event_id & TYPE_MASK or 1
            )
            kind = kind if follows else kinds[np.uint64(trigger_type)]
            key[count], row = number, rows[count]
            row["start"], row["size"], row["id"] = start, stop - start, identity & ID_MASK
            row["status"] = BROKEN_SUBEVENT * (identity >> 31) | EVENT_ERROR * (event_id >> 31)
            row["tag"] = (
                trigger_type | (trigger & 0xFF) << 16 | _OTHER_NUMBER * (follows and not same)
            )
            row["head"] = at - start + SUBEVENT_HEADER_WORDS
            row["tail"] = stop - at - (length + 3) // 4
            row["block"], row["source"], row["kind"] = 0, 0, kind
            row["mark"] = FOLLOWS if follows else 0
            if not (follows or identity) and length == SUBEVENT_BYTES and stop == end:
                row["mark"] = EMPTY
            swap_payload(words, at, stop)
            last = np.uint64(at + length // 4 - 1)
            if length >= SUBEVENT_BYTES + 8 and words[last - np.uint64(1)] == _STATUS_HEADER:
                row["status"] |= ERROR_WORD * (words[last] > 1)
            start, at, count = stop, stop, count + 1
