"""The decoder of CoMPASS's binary records.

A record has its board and channel (2 bytes each), its time (8 bytes), and then its other columns.
Records carry no marks, so damage shows only as implausible values.
"""

from typing import Any

import numpy as np

from daqmill.data.kernel import I64, U8, Out, kernel
from daqmill.formats.compass.hits import (
    COLUMNS,
    FAULT_FLAGS,
    FAULT_REASON,
    MARK_FLAG,
    RESET_FLAG,
    hit_type,
    waveforms,
)
from daqmill.formats.scanning import BROKEN, INCOMPLETE
from daqmill.rows import MAX_FRAGMENT_BYTES, Rows
from daqmill.sources.decoder import Decoded, Flaw, Window, copy_bytes, joined, runs, word_at

FIXED_COLUMNS = ("board", "channel", "timetag", "flags")
# A file of CoMPASS 2 begins with this 16-bit word. Its low 4 bits announce the optional columns.
_HEADER_MAGIC, _HEADER_MAGIC_MASK = 0xCAE0, 0xFFF0
_OPTIONAL_BITS = {"energy": 1, "calib_energy": 2, "energyshort": 4, "probe_code": 8, "samples": 8}
# A sound record has a board and a channel below 256, and a time below 2**60 ps, which is 13 days.
_HIGH_BYTES_OF_ADDRESS, _UPPER_TIME_BITS = 0xFF00FF00, 28
# CoMPASS defines no flag above these bits.
_FLAG_BITS = 22
# After damage, this many records in a row must be sound, of one size, and near each other in time.
_CONFIRMING_RECORDS = 4
# Near means within 140 s, here in the unit of the upper word of a time.
_NEAR_UPPER_TIME = 2**47 >> 32
# The stored state names `sync_lost` by this key, which killed runs of every release resume from.
_SYNC_LOST_KEY = "astray"
# These are the marks on bytes that are set aside.
_DAMAGED, _FAULTY = 1, 2


def header_columns(data: U8) -> list[str] | None:
    """The columns that the header of version 2 lists, if `data` starts with one."""
    word = int.from_bytes(data[:2].tobytes(), "little")
    if word & _HEADER_MAGIC_MASK != _HEADER_MAGIC:
        return None
    return [name for name in COLUMNS if name not in _OPTIONAL_BITS or word & _OPTIONAL_BITS[name]]


@kernel
def _upper_time(data: U8, at: int) -> int:
    return word_at(data, at + 8, False)


@kernel
def _record_bytes(data: U8, at: int, fixed_bytes: int, has_samples: bool) -> int:
    """The size of the record at `at`, or BROKEN or INCOMPLETE."""
    if at + fixed_bytes > len(data):
        return INCOMPLETE
    size = (
        fixed_bytes + 2 * word_at(data, at + fixed_bytes - 4, False) if has_samples else fixed_bytes
    )
    address, low, high = (
        word_at(data, at, False),
        word_at(data, at + 4, False),
        _upper_time(data, at),
    )
    implausible = address & _HIGH_BYTES_OF_ADDRESS or high >> _UPPER_TIME_BITS
    if implausible or not (address | low | high) or size > MAX_FRAGMENT_BYTES:
        return BROKEN
    return size if at + size <= len(data) else INCOMPLETE


@kernel
def _confirmed_record_bytes(
    data: U8, at: int, fixed_bytes: int, flags_at: int, has_samples: bool, final: bool
) -> int:
    """Like `_record_bytes`, but the records that follow must also be sound and alike."""
    size = _record_bytes(data, at, fixed_bytes, has_samples)
    for other in range(at, at + _CONFIRMING_RECORDS * size, size):
        if final and other == len(data):
            break
        found = _record_bytes(data, other, fixed_bytes, has_samples)
        if found != size:
            return min(found, BROKEN)
        far = abs(_upper_time(data, other) - _upper_time(data, at)) > _NEAR_UPPER_TIME
        if far or word_at(data, other + flags_at, False) >> _FLAG_BITS:
            return BROKEN
    return size


@kernel
def _read_records(
    data: U8,
    fixed_bytes: int,
    flags_at: int,
    has_samples: bool,
    final: bool,
    sync_lost: bool,
    key: Out[I64],
    fields: Out[U8],
    starts: Out[I64],
    stops: Out[I64],
    bad: Out[U8],
) -> tuple[int, int, bool, bool]:
    """Fill in the hits and where their samples lie, and mark in `bad` what is to be set aside.

    Returns the bytes used, the number of hits, whether the search for a sound record is still going
    on (`sync_lost`), and whether anything was marked.
    """
    at = count = 0
    marked, width = False, fixed_bytes - 8 - 4 * has_samples
    while at < len(data):
        size = _record_bytes(data, at, fixed_bytes, has_samples)
        if sync_lost and size > 0:
            size = _confirmed_record_bytes(data, at, fixed_bytes, flags_at, has_samples, final)
        if size == INCOMPLETE and not final:
            break
        sync_lost = size < 0
        if sync_lost:
            bad[at], marked, size = _DAMAGED, True, 1
        elif word_at(data, at + flags_at, False) & FAULT_FLAGS:
            bad[at : at + size], marked = _FAULTY, True
        elif word_at(data, at + flags_at, False) & (MARK_FLAG | RESET_FLAG) != MARK_FLAG:
            key[count] = _upper_time(data, at) << 32 | word_at(data, at + 4, False)
            copy_bytes(data, at, at + 4, fields, count * width)
            copy_bytes(data, at + 12, at + 8 + width, fields, count * width + 4)
            if has_samples:
                starts[count], stops[count] = at + fixed_bytes, at + size
            count += 1
        at += size
    return at, count, sync_lost, marked


def decode(window: Window, state: Any) -> Decoded:
    """The hits in a window of records that have the columns in `state`."""
    data, names = window.data, state["columns"]
    record = np.dtype([(name, kind) for name, kind in COLUMNS.items() if name in names])
    has_samples = "samples" in names
    flags_at = record.itemsize - 4 - ("probe_code" in names) - 4 * has_samples
    most = len(data) // record.itemsize
    key, fields = np.empty(most, np.int64), np.empty(most, hit_type(names))
    starts, stops = np.empty((2, most * has_samples), np.int64)
    bad = np.zeros(len(data), np.uint8)
    layout = (
        record.itemsize,
        flags_at,
        has_samples,
        window.final,
        state.get(_SYNC_LOST_KEY, False),
    )
    used, count, sync_lost, marked = _read_records(
        data, *layout, key, fields.view("u1"), starts, stops, bad
    )
    rows = Rows(key[:count], fields[:count])
    if has_samples:
        starts, stops = starts[:count], stops[:count]
        nested = waveforms((stops - starts) // 2, joined(data, starts, stops).view(np.uint16))
        rows = Rows(rows.key.copy(), rows.data.copy(), nested=nested)
    reasons = {_DAMAGED: "not a whole CoMPASS record", _FAULTY: FAULT_REASON} if marked else {}
    flaws = tuple(Flaw(a, b, why) for mark, why in reasons.items() for a, b in runs(bad == mark))
    return Decoded(rows, used, state | {_SYNC_LOST_KEY: sync_lost}, flaws)


def fits(head: Window, columns: list[str]) -> bool:
    """Whether the start of a file that has no header is sound records with these columns."""
    if header_columns(head.data):
        return False
    decoded = decode(head, {"columns": columns})
    flags = decoded.rows.data["flags"]
    damaged = any(flaw.reason != FAULT_REASON for flaw in decoded.flaws)
    return bool(len(flags)) and not damaged and not (flags >> _FLAG_BITS).any()
