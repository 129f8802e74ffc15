"""The layout of MIDAS events and banks, and the kernels that turn them into fragments.

An event's header has its id and its trigger mask (16 bits each), and then its serial number, its
Unix time and the size of its data (32 bits each). The data begin with the size of all banks and
with flags. Each bank has a name of four letters, a type and a size, and is padded to 8 bytes.
"""

import numpy as np

from daqmill.data.kernel import I64, U8, U32, Out, inline, kernel
from daqmill.formats.scanning import BROKEN, INCOMPLETE
from daqmill.rows import FOLLOWS, MAX_FRAGMENT_BYTES, FragmentRows
from daqmill.sources.decoder import copy_bytes, word_at

HEADER_BYTES = 16
_BANKS_AT = HEADER_BYTES + 8
# These events hold text and no banks. The first two have the letters "MI" as their mask.
BEGIN_OF_RUN, END_OF_RUN, MESSAGE = 0x8000, 0x8001, 0x8002
_MAGIC_MASK = 0x494D
# MIDAS cuts a message short at about a thousand characters.
_MAX_MESSAGE_BYTES = 4096
# The flags say whether a bank's type and size have 16 bits or 32, or 32 with a spare word after.
_BANKS_16, _BANKS_32, _BANKS_32_ALIGNED = 0x01, 0x11, 0x31

# These are the ids of the two fragments that are not banks. No bank has such a name.
HEADER_ID, TEXT_ID = 0, 1
# A fragment's `status` has the bank's type, and the number of unused bytes in its last word. The
# lowest bits stay clear, because raw outputs take them for marks of errors.
TYPE_SHIFT, SPARE_SHIFT = 8, 16
_TYPE_CHARACTERS, _TYPE_UINT32 = 3, 6


@inline
def _bank_header_bytes(flags: int) -> int:
    return 8 if flags == _BANKS_16 else 12 if flags == _BANKS_32 else 16


@inline
def _bank_bytes(data: U8, at: int, flags: int) -> int:
    if flags == _BANKS_16:
        return word_at(data, at + 4, False) >> 16
    return word_at(data, at + 8, False)


@kernel
def stated_bytes(data: U8, at: int) -> int:
    """The size that the event at `at` states, or BROKEN or INCOMPLETE."""
    if at + HEADER_BYTES > len(data):
        return INCOMPLETE
    first, size = word_at(data, at, False), word_at(data, at + 12, False)
    event_id = first & 0xFFFF
    if event_id in (BEGIN_OF_RUN, END_OF_RUN):
        sound = first >> 16 == _MAGIC_MASK
    elif event_id == MESSAGE:
        sound = 0 < size <= _MAX_MESSAGE_BYTES
    elif at + _BANKS_AT > len(data):
        return INCOMPLETE
    else:
        flags = word_at(data, at + HEADER_BYTES + 4, False)
        sound = word_at(data, at + HEADER_BYTES, False) + 8 == size
        sound &= flags in (_BANKS_16, _BANKS_32, _BANKS_32_ALIGNED)
    return HEADER_BYTES + size if sound else BROKEN


@inline
def _count_banks(data: U8, at: int, end: int) -> int:
    """The number of banks that fill the event at `at`, or BROKEN. A text counts as one."""
    if BEGIN_OF_RUN <= word_at(data, at, False) & 0xFFFF <= MESSAGE:
        return 1
    flags, count = word_at(data, at + HEADER_BYTES + 4, False), 0
    at, head = at + _BANKS_AT, _bank_header_bytes(flags)
    while at + head <= end:
        at, count = at + head + (_bank_bytes(data, at, flags) + 7 & -8), count + 1
    return count if at == end else BROKEN


@kernel
def find_events(data: U8, final: bool, starts: Out[I64], bad: Out[U8]) -> tuple[int, int, int]:
    """Fill in where the sound events begin, and mark the other bytes in `bad`.

    Returns the bytes used, and the numbers of events and of fragments.
    """
    at = events = fragments = 0
    while at < len(data):
        size = stated_bytes(data, at)
        size = BROKEN if size > MAX_FRAGMENT_BYTES else size
        size = INCOMPLETE if at + size > len(data) else size
        if size == INCOMPLETE and not final:
            break
        banks = _count_banks(data, at, at + size) if size > 0 else BROKEN
        if banks == BROKEN:
            bad[at], size = 1, 1
        else:
            starts[events] = at
            events, fragments = events + 1, fragments + 1 + banks
        at += size
    return at, events, fragments


@kernel
def fill_rows(
    data: U8,
    starts: I64,
    kinds: U8,
    numbered_by: int,
    number: int,
    words: Out[U32],
    key: Out[I64],
    rows: Out[FragmentRows],
) -> tuple[int, int]:
    """Fill in a fragment for each header and each bank. Returns the words used and the last key.

    The data are copied, because a text of any length leaves the events after it unaligned.
    `number` is the key of the event before. If `numbered_by` is negative, the keys count up.
    """
    target, used, count = words.view(np.uint8), 0, 0
    for at in starts:
        first, serial = word_at(data, at, False), word_at(data, at + 4, False)
        event_id, end = first & 0xFFFF, at + HEADER_BYTES + word_at(data, at + 12, False)
        number = number + 1 if numbered_by < 0 else serial if event_id == numbered_by else number
        # Events of several ids may share a key unless each has its own, and must then agree.
        kind, tag = kinds[np.uint64(event_id)], first if numbered_by in (-1, event_id) else 0
        words[np.uint64(used)], words[np.uint64(used + 1)] = event_id, first >> 16
        words[np.uint64(used + 2)] = serial
        words[np.uint64(used + 3)] = word_at(data, at + 8, False)
        name, bank_type, size, mark = HEADER_ID, _TYPE_UINT32, HEADER_BYTES, 0
        is_text = BEGIN_OF_RUN <= event_id <= MESSAGE
        flags = 0 if is_text else word_at(data, at + HEADER_BYTES + 4, False)
        at += HEADER_BYTES if is_text else _BANKS_AT
        while True:
            key[np.uint64(count)], row, length = number, rows[np.uint64(count)], (size + 3) >> 2
            row["start"], row["size"], row["id"], row["tag"] = used, length, name, tag
            row["status"] = (bank_type & 0xFF) << TYPE_SHIFT | (-size & 3) << SPARE_SHIFT
            row["head"], row["tail"], row["block"], row["source"] = 0, 0, 0, 0
            row["kind"], row["mark"] = kind, mark
            used, count, mark = used + length, count + 1, FOLLOWS
            if is_text:
                name, bank_type, size, is_text = TEXT_ID, _TYPE_CHARACTERS, end - at, False
            elif at < end:
                name, bank_type = word_at(data, at, False), word_at(data, at + 4, False)
                size, at = _bank_bytes(data, at, flags), at + _bank_header_bytes(flags)
            else:
                break
            words[np.uint64(used + (size >> 2))] = 0
            copy_bytes(data, at, at + size, target, 4 * used)
            at += size + 7 & -8
    return used, number
