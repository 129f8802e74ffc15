"""The kernels that write PRDF events, in which the frames of all sources are merged into one."""

import numpy as np

from daqmill.data.kernel import I64, U8, U32, Bool, Out, inline, kernel
from daqmill.formats.framing import copy_words
from daqmill.formats.prdf.events import (
    EVENT_HEADER_WORDS,
    FRAME_HEADER_WORDS,
    FRAME_MARK,
    HEADER_VERSION,
    PACKET_HEADER_WORDS,
    SUBEVENT_HEADER_WORDS,
    UNIX_TIME,
)
from daqmill.rows import FOLLOWS, FragmentRows

# Each entry of a frame's history has one of these stages. Those below 6 are PHENIX's frame types.
STAGES = {"seb": 3, "atp": 4, "unfolder": 6, "mapper": 7, "folder": 8, "tap": 9}

_SEB, _ATP = STAGES["seb"], STAGES["atp"]
# A frame's history or error block has a 16-bit length, and must hold whole entries.
_MAX_BLOCK_WORDS = 0xFFFC
# These are PHENIX's codes for a frame's data type and for a packet's byte order.
_NORMAL_DATA, _LITTLE_ENDIAN = 1, 1
# PHENIX adds 30,000 to the hit formats of ONCS, in which 6 stands for plain 32-bit words.
_FIRST_PHENIX_FORMAT, _WORDS_OF_32_BITS = 30000, 6
# PHENIX's own time counts steps of 100 ns from 17 November 1858, as VMS does.
_UNIX_ZERO_TICKS, _TICKS_PER_SECOND = 35067168000000000, 10**7


@inline
def _is_phenix(words: U32, at: int) -> bool:
    """Whether the event at `at` is of the PHENIX variant, and not ONCS.

    A bare header shows its variant by its time, which ONCS has in the second word only.
    """
    if words[at] > EVENT_HEADER_WORDS:
        return bool(words[at + EVENT_HEADER_WORDS + 1] == FRAME_MARK)
    return bool(words[at + 4] != 0 or words[at + 5] == UNIX_TIME)


@kernel
def find_source_events(
    offsets: I64,
    rows: FragmentRows,
    starts: I64,
    words: U32,
    is_prdf: Bool,
    spans: Out[I64],
    header_places: Out[I64],
    phenix: Out[Bool],
) -> None:
    """Find the PRDF events that the fragments came in.

    `spans` gets the number of rows of each such event, at its first row. For each built event,
    `header_places` gets the place of its first PRDF header, and `phenix` is set unless all its
    fragments came in ONCS events.
    """
    for event in range(len(header_places)):
        i = offsets[event]
        while i < offsets[event + 1]:
            start, stop, size = starts[i], i + 1, np.int64(rows[i]["size"])
            while stop < offsets[event + 1] and rows[stop]["mark"] & FOLLOWS:
                stop, size = stop + 1, size + rows[stop]["size"]
            opens = is_prdf[rows[i]["source"]] and not rows[i]["mark"] & FOLLOWS
            headed = rows[i]["head"] + rows[i]["tail"] >= EVENT_HEADER_WORDS
            if opens and headed and words[start] == size:
                spans[i] = stop - i
                header_places[event] = start if header_places[event] < 0 else header_places[event]
            phenix[event] |= not spans[i] or _is_phenix(words, start)
            i = stop


@inline
def _word(words: U32, at: int) -> int:
    return int(np.int64(words[np.uint64(at)]))


@kernel
def _write_packet(
    words: U32,
    rows: FragmentRows,
    i: int,
    start: int,
    old_head: int,
    oncs: bool,
    out: Out[U32],
    at: int,
) -> int:
    """Give the payload of row `i` a new header. `old_head` is the length of its old one, or 0."""
    row = rows[i]
    identity, status = np.int64(row["id"]), np.int64(row["status"])
    start, stop = start + row["head"], start + row["size"] - row["tail"]
    item, format, padding = 4, _WORDS_OF_32_BITS, 0
    if old_head == SUBEVENT_HEADER_WORDS:
        item, format = _word(words, start - 3) >> 16, _word(words, start - 2) & 0xFFFF
        padding = _word(words, start - 2) >> 16
    elif old_head:
        item, format = _word(words, start - 1) >> 16 & 0xFF, _word(words, start - 1) & 0xFFFF
        padding = _word(words, start - 2) & 0xFF
    item = item if item == 1 or item == 2 else 4
    padding %= 4 // item  # Whole words of padding were removed when it was read.
    if oncs:
        end = copy_words(words, start, stop, out, at + SUBEVENT_HEADER_WORDS)
        format -= _FIRST_PHENIX_FORMAT * (format >= _FIRST_PHENIX_FORMAT)
        out[at + 1], out[at + 2], out[at + 3] = item << 16 | identity, padding << 16 | format, 0
    else:
        end = copy_words(words, start, stop, out, at + PACKET_HEADER_WORDS)
        if (end - at) & 1:
            out[end], end, padding = 0, end + 1, padding + 4 // item
        out[at + 1] = HEADER_VERSION << 24 | PACKET_HEADER_WORDS << 16 | status & 0xFFFF
        out[at + 2], out[at + 3] = identity, 0
        out[at + 4] = 1 << 16 | _LITTLE_ENDIAN << 8 | padding
        out[at + 5] = item << 16 | format + _FIRST_PHENIX_FORMAT * (format < _FIRST_PHENIX_FORMAT)
    out[at] = end - at
    return end


@kernel
def _write_event_header(words: U32, place: int, oncs: bool, out: Out[U32], at: int) -> None:
    """Copy the event header at `place`, and convert its time to the variant that is written."""
    copy_words(words, place, place + EVENT_HEADER_WORDS, out, at)
    low, high = _word(words, place + 4), _word(words, place + 5)
    if not _is_phenix(words, place):
        if not oncs:
            out[at + 4], out[at + 5] = high, UNIX_TIME
    elif oncs:
        seconds = ((high << 32 | low) - _UNIX_ZERO_TICKS) // _TICKS_PER_SECOND
        out[at + 4], out[at + 5] = 0, low if high == UNIX_TIME else seconds & 0xFFFFFFFF


@kernel
def _append_frame(
    words: U32,
    start: int,
    out: Out[U32],
    end: int,
    history: Out[U32],
    entries: int,
    errors: Out[U32],
    error_words: int,
) -> tuple[int, int, int]:
    """Append the packets, history and errors of the frame at `start`. Returns their new ends."""
    description, kind, blocks = (
        _word(words, start + 2),
        _word(words, start + 4),
        _word(words, start + 5),
    )
    errors_end = start + _word(words, start) - (blocks & 0xFF)
    history_end = errors_end - (kind & 0xFFFF)
    packets_end = history_end - (blocks >> 16)
    end = copy_words(words, start + (description >> 16 & 0xFF), packets_end, out, end)
    entries = copy_words(words, packets_end, history_end, history, entries)
    if packets_end == history_end:  # Without a history, the frame's header becomes one entry.
        stage, source = kind >> 16 & 15, _word(words, start + 3) & 0xFFF
        history[entries], entries = stage << 28 | source << 16 | description & 0xFFFF, entries + 1
    return end, entries, copy_words(words, history_end, errors_end, errors, error_words)


@kernel
def _close_frame(
    history: U32, errors: U32, status: int, number: int, out: Out[U32], at: int, end: int
) -> int:
    """Finish the frame at `at`, whose packets stop at `end`. Overlong blocks go on in others."""
    while True:
        entries, error_words = (
            min(len(history), _MAX_BLOCK_WORDS),
            min(len(errors), _MAX_BLOCK_WORDS),
        )
        end = copy_words(errors, 0, error_words, out, copy_words(history, 0, entries, out, end))
        padding, out[end] = (end - at) & 1, 0
        end += padding
        out[at], out[at + 1] = end - at, FRAME_MARK
        out[at + 2], out[at + 3] = HEADER_VERSION << 24 | FRAME_HEADER_WORDS << 16 | status, 0
        out[at + 4] = _NORMAL_DATA << 24 | _ATP << 16 | error_words
        out[at + 5], out[at + 6], out[at + 7] = entries << 16 | 2 << 8 | padding, number, 1
        if entries == len(history) and error_words == len(errors):
            return end
        history, errors = history[entries:], errors[error_words:]
        at, end = end, end + FRAME_HEADER_WORDS


@kernel
def write_events(
    offsets: I64,
    rows: FragmentRows,
    starts: I64,
    words: U32,
    spans: I64,
    header_places: I64,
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
    """Write the events end to end, and fill in their `ends`. Every history ends with `stages`."""
    history = np.empty(len(words) + sources + len(stages), np.uint32)
    errors, end = np.empty(len(words), np.uint32), 0
    for event in range(len(key)):
        at, number, i = end, key[event] & 0xFFFFFFFF, offsets[event]
        end += EVENT_HEADER_WORDS + (0 if oncs[event] else FRAME_HEADER_WORDS)
        entries = error_words = status = 0
        for source in range(sources):
            while i < offsets[event + 1] and rows[i]["source"] == source:
                span, start = spans[i], starts[i] + EVENT_HEADER_WORDS
                stop = starts[i] + _word(words, starts[i]) if span else start
                has_frames = span > 0 and _is_phenix(words, starts[i])
                if not span or has_frames == oncs[event]:
                    old_head = PACKET_HEADER_WORDS if has_frames else SUBEVENT_HEADER_WORDS
                    old_head = old_head if span else 0
                    for j in range(i, i + max(span, 1)):
                        if rows[j]["head"] or not span:
                            end = _write_packet(
                                words, rows, j, starts[j], old_head, oncs[event], out, end
                            )
                elif oncs[event]:
                    end = copy_words(words, start, stop, out, end)
                else:
                    while start < stop:
                        end, entries, error_words = _append_frame(
                            words, start, out, end, history, entries, errors, error_words
                        )
                        status |= _word(words, start + 2) & 0xFFFF
                        start += _word(words, start)
                i += max(span, 1)
            absent = missing[event * ((sources + 7) // 8) + (source >> 3)] >> (source & 7) & 1
            history[entries], entries = _SEB << 28 | (source & 0xFFF) << 16 | absent, entries + 1
        if not oncs[event]:
            last = copy_words(stages, 0, len(stages), history, entries)
            history[entries] |= flags[event]
            frame = at + EVENT_HEADER_WORDS
            end = _close_frame(
                history[:last], errors[:error_words], status, number, out, frame, end
            )
        _write_event_header(words, header_places[event], oncs[event], out, at)
        out[at], out[at + 1], out[at + 2], ends[event] = end - at, types[event], number, end
