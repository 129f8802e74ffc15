"""CoMPASS binary records. They carry no marks, so damage is found by implausible values."""

from typing import Any

import numpy as np

from daqmill.formats.compass_hits import COLUMNS, FAULT, FAULTS, hits
from daqmill.kernel import I64, U8, Out, kernel
from daqmill.rows import MAX_FRAGMENT_BYTES
from daqmill.sources.decoder import Decoded, Flaw, Window, flaws_of, joined, word_at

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
def _record_bytes(data: U8, at: int, fixed: int, waveforms: bool) -> int:
    if at + fixed > len(data):
        return _SHORT
    size = fixed + 2 * word_at(data, at + fixed - 4, False) if waveforms else fixed
    place, low, high = word_at(data, at, False), word_at(data, at + 4, False), _upper(data, at)
    if place & 0xFF00FF00 or high >> 28 or not (place | low | high) or size > MAX_FRAGMENT_BYTES:
        return _BROKEN
    return size if at + size <= len(data) else _SHORT


@kernel
def _confirmed(data: U8, at: int, fixed: int, flags_at: int, waveforms: bool, final: bool) -> int:
    """Like `_record_bytes`, but the records that follow must bear it out."""
    size = _record_bytes(data, at, fixed, waveforms)
    for other in range(at, at + _CONFIRMING * size, size):
        if final and other == len(data):
            break
        found = _record_bytes(data, other, fixed, waveforms)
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
    waveforms: bool,
    final: bool,
    astray: bool,
    starts: Out[I64],
    bad: Out[U8],
) -> tuple[int, int, bool]:
    """Find where records start. Returns the bytes used, the records found, and `astray`."""
    at = count = 0
    while at < len(data):
        size = _record_bytes(data, at, fixed, waveforms)
        if astray and size > 0:
            size = _confirmed(data, at, fixed, flags_at, waveforms, final)
        if size == _SHORT and not final:
            break
        astray = size < 0
        if astray:
            bad[at] = 1
        else:
            starts[count] = at
            count += 1
        at += max(size, 1)
    return at, count, astray


def decode(window: Window, state: Any) -> Decoded:
    # Every record has these four, whatever else is listed.
    always = ("board", "channel", "timetag", "flags")
    stored = [name for name in COLUMNS if name in state["columns"] or name in always]
    record = np.dtype([(name, COLUMNS[name]) for name in stored])
    data, fixed, waveforms = window.data, record.itemsize, "samples" in stored
    flags_at = sum(record[name].itemsize for name in stored[: stored.index("flags")])
    starts, bad = np.empty(len(data) // fixed, np.int64), np.zeros(len(data), np.uint8)
    used, count, astray = _walk(
        data, fixed, flags_at, waveforms, window.final, state.get("astray", False), starts, bad
    )
    starts = starts[:count]
    packed = data[:used] if used == count * fixed else joined(data, starts, starts + fixed)
    records = packed.view(record)
    stops, samples = starts + fixed, np.empty(0, np.uint16)
    if waveforms:
        stops += 2 * records["samples"]
        samples = joined(data, starts + fixed, stops).view(np.uint16)
    flaws = flaws_of(bad[:used], "not a whole CoMPASS record")
    for i in np.flatnonzero(records["flags"] & FAULTS):
        flaws += (Flaw(int(starts[i]), int(stops[i]), FAULT),)
    rows = hits({name: records[name] for name in state["columns"] if name}, samples)
    return Decoded(rows, used, state | {"astray": astray}, flaws)
