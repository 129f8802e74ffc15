"""The hits of CoMPASS, whether they were stored as text or binary."""

import re
from collections.abc import Container, Mapping, Sequence
from typing import Any

import awkward as ak
import numpy as np
from numpy.typing import NDArray

from daqmill.data.fragments import offsets_of
from daqmill.data.kernel import I64, U16
from daqmill.rows import Rows

# In the order of a binary record. `samples` stands for a count, and then that many u16.
COLUMNS = {
    "board": "<u2",
    "channel": "<u2",
    "timetag": "<u8",
    "energy": "<u2",
    "calib_energy": "<f8",
    "energyshort": "<u2",
    "flags": "<u4",
    "probe_code": "<u1",
    "samples": "<u4",
}
_BY_LETTERS = {name.replace("_", ""): name for name in COLUMNS}

# Flags of records that are no hits: the board's own marks, and its reports of faults.
MARK = 0x8
RESET = 0x4  # an external signal has reset the time
LOSSES = 0x10 | 0x20 | 0x40  # before this hit, the memory was full or triggers were lost
FAULTS = 0x80000 | 0x100000 | 0x200000
FAULT = "the board reports a lost clock lock, overheating or an ADC shutdown"


def column_name(text: str) -> str:
    """The column that a heading stands for, or "" if there is none."""
    return _BY_LETTERS.get(re.sub(r"[\W_]", "", text.lower()), "")


def hit_type(names: Container[str]) -> np.dtype[np.void]:
    """A binary record without its time and its waveform."""
    plain = (name for name in COLUMNS if name in names and name not in ("timetag", "samples"))
    return np.dtype([(name, COLUMNS[name]) for name in plain])


def waveforms(counts: I64, samples: U16) -> ak.Array:
    offsets = ak.index.Index64(offsets_of(counts))
    lists = ak.contents.ListOffsetArray(offsets, ak.contents.NumpyArray(samples))
    return ak.Array(ak.contents.RecordArray([lists], ["samples"]))


def hits(columns: Mapping[str, NDArray[Any]], samples: U16) -> Rows:
    """`columns["samples"]`, if there is one, says how many of `samples` each hit has.

    Of the board's marks, only those of a reset are kept, for `without_resets`.
    """
    key: I64 = columns["timetag"].astype(np.int64)
    data = np.empty(len(key), hit_type(columns))
    for name in data.dtype.names or ():
        data[name] = columns[name]
    nested = waveforms(columns["samples"], samples) if "samples" in columns else None
    rows = Rows(key, data, nested=nested)
    if "flags" in columns and (columns["flags"] & (MARK | FAULTS)).any():
        flags = columns["flags"]
        return rows[np.flatnonzero((flags & FAULTS == 0) & (flags & (MARK | RESET) != MARK))]
    return rows


def without_resets(rows: Rows, heard: list[int]) -> tuple[Rows, tuple[int, ...], list[int]]:
    """The hits, those of them that follow a reset, and the channels heard since the last one.

    Every channel marks the same reset, and the start of a run. So a mark counts only if its channel
    has had a hit since the last that did. A reset that no hit follows yet is heard as channel -1.
    """
    if not len(rows) or "flags" not in (names := rows.data.dtype.names or ()):
        return rows, (), heard
    flags, channel = rows.data["flags"], np.zeros(len(rows), np.uint16)
    for name in (name for name in ("board", "channel") if name in names):
        channel = channel << 8 | rows.data[name] & 0xFF
    marked = np.flatnonzero(flags & RESET).tolist()
    resets, known, start = [0] * (-1 in heard), set(heard) - {-1}, 0
    for at in [*marked, len(rows)]:
        start += start < at and bool(flags[start] & MARK)
        known |= set(np.flatnonzero(np.bincount(channel[start:at])).tolist())
        if at < len(rows) and channel[at] in known:
            resets, known = [*resets, at], set()
        start = at
    if marked:
        kept = np.flatnonzero(flags & MARK == 0)
        rows, resets = rows[kept], sorted(set(kept.searchsorted(resets).tolist()))
    pending = [-1] * (len(rows) in resets)
    return rows, tuple(at for at in resets if at < len(rows)), [*pending, *sorted(known)]


def no_hits(names: Sequence[str]) -> Rows:
    return hits({name: np.empty(0, np.int64) for name in names}, np.empty(0, np.uint16))
