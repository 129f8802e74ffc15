"""The hits of CoMPASS, whether they were stored as text or binary."""

import re
from collections.abc import Container, Mapping, Sequence
from typing import Any

import awkward as ak
import numpy as np
from numpy.typing import NDArray

from daqmill.fragments import offsets_of
from daqmill.kernel import I64, U16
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
    """`columns["samples"]`, if there is one, says how many of `samples` each hit has."""
    key: I64 = columns["timetag"].astype(np.int64)
    data = np.empty(len(key), hit_type(columns))
    for name in data.dtype.names or ():
        data[name] = columns[name]
    nested = waveforms(columns["samples"], samples) if "samples" in columns else None
    rows = Rows(key, data, nested=nested)
    if "flags" in columns and (fake := columns["flags"] & (MARK | FAULTS)).any():
        return rows[np.flatnonzero(fake == 0)]
    return rows


def no_hits(names: Sequence[str]) -> Rows:
    return hits({name: np.empty(0, np.int64) for name in names}, np.empty(0, np.uint16))
