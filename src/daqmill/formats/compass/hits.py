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

# The columns are in the order of a binary record. There, `samples` is a count, which is followed by
# that many 16-bit samples.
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
_COLUMN_BY_LETTERS = {name.replace("_", ""): name for name in COLUMNS}

# These are bits of a record's flags.
MARK_FLAG = 0x8  # The board made this record itself, so it is not a hit.
RESET_FLAG = 0x4  # An external signal has reset the time.
LOSS_FLAGS = 0x10 | 0x20 | 0x40  # The memory was full or triggers were lost before this hit.
FAULT_FLAGS = 0x80000 | 0x100000 | 0x200000
FAULT_REASON = "the board reports a lost clock lock, overheating or an ADC shutdown"
# Among the active channels, this stands for a reset that no hit has followed yet.
_PENDING_RESET = -1


def column_name(text: str) -> str:
    """The column that a heading stands for, or "" if there is none."""
    return _COLUMN_BY_LETTERS.get(re.sub(r"[\W_]", "", text.lower()), "")


def hit_type(names: Container[str]) -> np.dtype[np.void]:
    """The fields of a hit, which are those of a binary record without its time and its waveform."""
    plain = (name for name in COLUMNS if name in names and name not in ("timetag", "samples"))
    return np.dtype([(name, COLUMNS[name]) for name in plain])


def waveforms(counts: I64, samples: U16) -> ak.Array:
    offsets = ak.index.Index64(offsets_of(counts))
    lists = ak.contents.ListOffsetArray(offsets, ak.contents.NumpyArray(samples))
    return ak.Array(ak.contents.RecordArray([lists], ["samples"]))


def hits(columns: Mapping[str, NDArray[Any]], samples: U16) -> Rows:
    """The rows for these columns. `columns["samples"]` says how many of `samples` each hit has.

    Reports of faults and the board's marks are left out, but marks of a reset stay for
    `without_resets`.
    """
    key: I64 = columns["timetag"].astype(np.int64)
    data = np.empty(len(key), hit_type(columns))
    for name in data.dtype.names or ():
        data[name] = columns[name]
    nested = waveforms(columns["samples"], samples) if "samples" in columns else None
    rows = Rows(key, data, nested=nested)
    if "flags" in columns and (columns["flags"] & (MARK_FLAG | FAULT_FLAGS)).any():
        flags = columns["flags"]
        return rows[
            np.flatnonzero(
                (flags & FAULT_FLAGS == 0) & (flags & (MARK_FLAG | RESET_FLAG) != MARK_FLAG)
            )
        ]
    return rows


def without_resets(rows: Rows, active: list[int]) -> tuple[Rows, tuple[int, ...], list[int]]:
    """Take the marks of resets out of `rows`.

    Returns the hits, the places of those that follow a reset, and the `active` channels, which have
    had a hit since the last reset. Every channel marks the same reset, and also the start of a run,
    so a mark counts only if its channel is active.
    """
    if not len(rows) or "flags" not in (names := rows.data.dtype.names or ()):
        return rows, (), active
    flags, channel = rows.data["flags"], np.zeros(len(rows), np.uint16)
    for name in (name for name in ("board", "channel") if name in names):
        channel = channel << 8 | rows.data[name] & 0xFF
    marked = np.flatnonzero(flags & RESET_FLAG).tolist()
    resets, known, start = [0] * (_PENDING_RESET in active), set(active) - {_PENDING_RESET}, 0
    for at in [*marked, len(rows)]:
        start += start < at and bool(flags[start] & MARK_FLAG)
        known |= set(np.flatnonzero(np.bincount(channel[start:at])).tolist())
        if at < len(rows) and channel[at] in known:
            resets, known = [*resets, at], set()
        start = at
    if marked:
        kept = np.flatnonzero(flags & MARK_FLAG == 0)
        rows, resets = rows[kept], sorted(set(kept.searchsorted(resets).tolist()))
    pending = [_PENDING_RESET] * (len(rows) in resets)
    return rows, tuple(at for at in resets if at < len(rows)), [*pending, *sorted(known)]


def empty_hits(names: Sequence[str]) -> Rows:
    return hits({name: np.empty(0, np.int64) for name in names}, np.empty(0, np.uint16))
