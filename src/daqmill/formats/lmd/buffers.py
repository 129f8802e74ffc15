"""The layout of MBS buffers of a fixed size, and the kernel that takes the events out of them."""

from daqmill.data.kernel import U8, Out, kernel
from daqmill.formats.lmd.events import (
    CLASSIC_FILE_HEADER,
    DAMAGE_MARK,
    HEADER_BYTES,
    ORDER_MARK_AT,
    STICKY,
    STICKY_MARK,
    TYPE_10_1,
    VARIABLE_BUFFER,
    copy_sound_events,
    count_subevents,
    element_bytes,
    is_header,
    sticky_event_bytes,
)
from daqmill.rows import MAX_FRAGMENT_BYTES
from daqmill.sources.decoder import copy_bytes, word_at

# Buffers of a larger capacity keep their used length in a 32-bit field.
SMALL_BUFFER_LENGTH = 16360
# These stand in place of the number of the previous classic buffer.
NO_BUFFER, _AFTER_DAMAGE, _AFTER_DISMISSAL = -1, -2, -3

# These are byte offsets in the header of a buffer.
_FLAGS_AT, _NUMBER_AT, _ELEMENTS_AT, _LARGE_USED_AT = 8, 12, 16, 40
# These flags say that a classic buffer begins, or ends, with a piece of a spanning event.
_BEGINS_WITH_PIECE, _ENDS_WITH_PIECE, _UNUSED_FLAGS = 0x10000, 0x1000000, 0xFEFE0000
# The size of a classic buffer is a multiple of this.
_BUFFER_STEP_BYTES = 64
# A classic file header with all 30 lines of comment has this size.
_FULL_FILE_HEADER_BYTES = 2764


@kernel
def is_file_header_with_events(data: U8, big: bool) -> bool:
    """Whether `data` starts with a file header whose buffer the oldest ucesb filled with events."""
    return (
        is_header(data, 0, len(data), big, CLASSIC_FILE_HEADER)
        and word_at(data, _ELEMENTS_AT, big) != 0
        and len(data) >= _FULL_FILE_HEADER_BYTES + 8
        and element_bytes(data, 0, big) >= _FULL_FILE_HEADER_BYTES
        and word_at(data, _FULL_FILE_HEADER_BYTES + 4, big) == TYPE_10_1
    )


@kernel
def classic_used_bytes(data: U8, at: int, big: bool, sync_lost: bool, sent_bytes: int) -> int:
    """The used bytes after the header of the classic buffer at `at`, or -1 if none is there.

    `sent_bytes` is the size at which a server sends each buffer, or 0 for a file. DABC's legacy
    server pads variable buffers to that size.
    """
    if at + HEADER_BYTES > len(data):
        return -1
    kind = word_at(data, at + 4, big)
    padded = kind == VARIABLE_BUFFER and sent_bytes > 0
    if not (
        kind in (TYPE_10_1, STICKY) or padded or (at == 0 and is_file_header_with_events(data, big))
    ):
        return -1
    length, word = word_at(data, at, big), word_at(data, at + _FLAGS_AT, big)
    large = padded or length > SMALL_BUFFER_LENGTH
    used = 2 * (word_at(data, at + _LARGE_USED_AT, big) if large else word & 0xFFFF)
    size, order = sent_bytes or HEADER_BYTES + 2 * length, word_at(data, at + ORDER_MARK_AT, big)
    if (
        (size % _BUFFER_STEP_BYTES and not sent_bytes)
        or not HEADER_BYTES + used <= size <= MAX_FRAGMENT_BYTES
        or word & _UNUSED_FLAGS
    ):
        return -1
    return used if order == 1 or (order == 0 and not sync_lost) else -1


@kernel
def read_classic_buffers(
    data: U8,
    big: bool,
    final: bool,
    sent_bytes: int,
    tail: int,
    number: int,
    out: Out[U8],
    bad: Out[U8],
) -> tuple[int, int, int, int, int]:
    """Like `copy_sound_events`, but for classic buffers. It joins the pieces of spanning events.

    If `tail` is above 0, `data` starts with the first piece of an event, and the next buffer
    follows after `tail` bytes. `number` is the number of the previous buffer, or what stands in its
    place. Returns the bytes used, the bytes filled, the next `tail` and `number`, and how many
    buffers were lost.
    """
    if number == _AFTER_DISMISSAL:  # ucesb fills up its last stream, while the client leaves.
        return len(data), 0, 0, number, 0
    if tail + HEADER_BYTES > len(data) and not final:
        return 0, 0, tail, number, 0
    at, filled, lost = min(tail, len(data)), 0, 0
    # The event that is being joined began at `first`, and has `held` bytes at `out[filled:]`.
    first, first_tail, first_number = 0, tail, number
    held = min(element_bytes(data, 0, big), at) if at >= 8 else 0
    copy_bytes(data, 0, held, out, 0)
    while at + HEADER_BYTES <= len(data) or (final and at < len(data)):
        used = classic_used_bytes(data, at, big, number == _AFTER_DAMAGE, sent_bytes)
        if used < 0:
            if is_header(data, at, len(data), big, CLASSIC_FILE_HEADER):
                final = True
                break
            bad[first if held else at : at + 1] = DAMAGE_MARK
            at, held, number = at + 1, 0, _AFTER_DAMAGE
            continue
        end = at + (sent_bytes or HEADER_BYTES + 2 * word_at(data, at, big))
        if end > len(data) and not final:
            break
        flags, this = word_at(data, at + _FLAGS_AT, big), word_at(data, at + _NUMBER_AT, big)
        continues, unfinished = flags & _BEGINS_WITH_PIECE != 0, flags & _ENDS_WITH_PIECE != 0
        is_file_header = word_at(data, at + 4, big) == CLASSIC_FILE_HEADER
        start = at + (_FULL_FILE_HEADER_BYTES if is_file_header else HEADER_BYTES)
        stop = min(start + used, end, len(data))
        piece = element_bytes(data, start, big) if continues and start + 8 <= stop else 0
        piece = piece if start + piece <= stop else 0
        skipped = (this - number - 1) & 0xFFFFFFFF if number >= 0 else 0
        if held and used and (skipped or not piece or held + piece > MAX_FRAGMENT_BYTES):
            bad[first:at] = DAMAGE_MARK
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
                if count_subevents(out, filled, filled + held, big) >= 0:
                    filled += held
                elif sticky_event_bytes(out, filled, filled + held, big) >= 0:
                    bad[first] = STICKY_MARK
                else:
                    bad[first : start + piece] = DAMAGE_MARK
                held = 0
        else:
            bad[start : start + piece] = DAMAGE_MARK
        rest, filled, _ = copy_sound_events(
            data, start + piece, stop, big, True, False, unfinished, out, filled, bad
        )
        if rest < stop and unfinished and rest + element_bytes(data, rest, big) == stop:
            first, first_tail, first_number, held = rest, end - rest, number, stop - rest
            copy_bytes(data, rest, stop, out, filled)
        else:
            bad[rest:stop] = DAMAGE_MARK
        if end > len(data):
            bad[min(stop, len(data) - 1) :] = DAMAGE_MARK
        dismissed = sent_bytes and word_at(data, at + _ELEMENTS_AT, big) >= 2**31
        at = min(end, len(data))
        if dismissed:
            number, final = _AFTER_DISMISSAL, True
            break
    if held and not final:
        return first, filled, first_tail, first_number, lost
    if held:
        bad[first:at] = DAMAGE_MARK
    return at, filled, 0, number, lost
