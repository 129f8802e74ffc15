"""CoMPASS binary records. They carry no marks, so damage is found by implausible values."""

from typing import Any

import numpy as np

from daqmill.data.kernel import I64, U8, Out, kernel
from daqmill.formats.compass.hits import COLUMNS, FAULT, FAULTS, MARK, RESET, hit_type, waveforms
from daqmill.rows import MAX_FRAGMENT_BYTES, Rows
from daqmill.sources.decoder import Decoded, Flaw, Window, copy_bytes, joined, runs, word_at

ALWAYS = ("board", "channel", "timetag", "flags")
_MAGIC = 0xCAE0
_OPTIONAL = {"energy": 1, "calib_energy": 2, "energyshort": 4, "probe_code": 8, "samples": 8}
_BROKEN, _SHORT = -1, -2
# After damage, this many records in a row must be sound, alike, and near each other in time.
_CONFIRMING = 4
_NEAR = 2**47 >> 32  # 140 s, in the upper word of a time


def announced(data: U8) -> list[str] | None:
    """The columns that the header of version 2 lists, if `data` starts with one."""
    word = int.from_bytes(data[:2].tobytes(), "little")
    if word & 0xFFF0 != _MAGIC:
        return None
    return [name for name in COLUMNS if name not in _OPTIONAL or word & _OPTIONAL[name]]


@kernel
def _upper(data: U8, at: int) -> int:
    return word_at(data, at + 8, False)


@kernel
def _record_bytes(data: U8, at: int, fixed: int, sampled: bool) -> int:
    if at + fixed > len(data):
        return _SHORT
    size = fixed + 2 * word_at(data, at + fixed - 4, False) if sampled else fixed
    place, low, high = word_at(data, at, False), word_at(data, at + 4, False), _upper(data, at)
    if place & 0xFF00FF00 or high >> 28 or not (place | low | high) or size > MAX_FRAGMENT_BYTES:
        return _BROKEN
    return size if at + size <= len(data) else _SHORT


@kernel
def _confirmed(data: U8, at: int, fixed: int, flags_at: int, sampled: bool, final: bool) -> int:
    """Like `_record_bytes`, but the records that follow must bear it out."""
    size = _record_bytes(data, at, fixed, sampled)
    for other in range(at, at + _CONFIRMING * size, size):
        if final and other == len(data):
            break
        found = _record_bytes(data, other, fixed, sampled)
        if found != size:
            return min(found, _BROKEN)
        far = abs(_upper(data, other) - _upper(data, at)) > _NEAR
        if far or word_at(data, other + flags_at, False) >> 22:
            return _BROKEN
    return size


@kernel
def _walk(
    data: U8,
    fixed: int,
    flags_at: int,
    sampled: bool,
    final: bool,
    astray: bool,
    key: Out[I64],
    fields: Out[U8],
    starts: Out[I64],
    stops: Out[I64],
    bad: Out[U8],
) -> tuple[int, int, bool, bool]:
    """Fill in the hits, and where their samples lie. Damage is marked 1 in `bad`, and faults 2.

    Returns the bytes used, the hits found, `astray`, and whether anything was marked.
    """
    at = count = 0
    marked, width = False, fixed - 8 - 4 * sampled
    while at < len(data):
        size = _record_bytes(data, at, fixed, sampled)
        if astray and size > 0:
            size = _confirmed(data, at, fixed, flags_at, sampled, final)
        if size == _SHORT and not final:
            break
        astray = size < 0
        if astray:
            bad[at], marked, size = 1, True, 1
        elif word_at(data, at + flags_at, False) & FAULTS:
            bad[at : at + size], marked = 2, True
        elif word_at(data, at + flags_at, False) & (MARK | RESET) != MARK:
            key[count] = _upper(data, at) << 32 | word_at(data, at + 4, False)
            copy_bytes(data, at, at + 4, fields, count * width)
            copy_bytes(data, at + 12, at + 8 + width, fields, count * width + 4)
            if sampled:
                starts[count], stops[count] = at + fixed, at + size
            count += 1
        at += size
    return at, count, astray, marked


def decode(window: Window, state: Any) -> Decoded:
    data, names = window.data, state["columns"]
    record = np.dtype([(name, kind) for name, kind in COLUMNS.items() if name in names])
    sampled = "samples" in names
    flags_at = record.itemsize - 4 - ("probe_code" in names) - 4 * sampled
    most = len(data) // record.itemsize
    key, fields = np.empty(most, np.int64), np.empty(most, hit_type(names))
    starts, stops = np.empty((2, most * sampled), np.int64)
    bad = np.zeros(len(data), np.uint8)
    layout = (record.itemsize, flags_at, sampled, window.final, state.get("astray", False))
    used, count, astray, marked = _walk(data, *layout, key, fields.view("u1"), starts, stops, bad)
    rows = Rows(key[:count], fields[:count])
    if sampled:
        starts, stops = starts[:count], stops[:count]
        nested = waveforms((stops - starts) // 2, joined(data, starts, stops).view(np.uint16))
        rows = Rows(rows.key.copy(), rows.data.copy(), nested=nested)
    reasons = {1: "not a whole CoMPASS record", 2: FAULT} if marked else {}
    flaws = tuple(Flaw(a, b, why) for mark, why in reasons.items() for a, b in runs(bad == mark))
    return Decoded(rows, used, state | {"astray": astray}, flaws)
