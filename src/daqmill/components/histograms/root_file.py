"""Writes histograms to a ROOT file from their filled bins, without touching the empty ones."""

import struct
from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from daqmill.config.components import Histogram
from daqmill.data.kernel import I64
from daqmill.runs.histograms import blocks, placed, shape

# A ROOT object begins with the number of the bytes that follow, and its array of contents begins
# with the number of its items. Both are 32-bit integers.
_COUNT = struct.Struct(">I")


def write_histograms(
    path: Path, sections: Mapping[str, Histogram], cells: I64, filled: Mapping[str, I64]
) -> None:
    """`filled` has the flat indices of each histogram's bins that are not empty."""
    import uproot

    with uproot.recreate(path.open("w+b"), compression=uproot.ZSTD(1)) as file:
        file.update(
            (name, _as_root(name, section, blocks(section, cells, first), filled[name]))
            for name, section, first in placed(sections)
        )


def _as_root(name: str, section: Histogram, own: Any, filled: I64) -> Any:
    """A TH1D or TH2D. Its contents are added only when uproot asks for its bytes."""
    from uproot.writing import identify

    places = np.unravel_index(filled, shape(section))
    contents, squares = own[0][places].astype(np.float64), own[-1][places].astype(np.float64)
    axes = {
        f"f{axis.upper()}axis": identify.to_TAxis(f"{axis}axis", quantity, bins, low, high)
        for axis, (quantity, bins, low, high) in zip("xy", section.axes, strict=False)
    }
    histogram = (identify.to_TH1x if len(axes) == 1 else identify.to_TH2x)(
        fName=None,
        fTitle=name,
        data=np.empty(0),
        fNcells=prod(shape(section)),
        fEntries=contents.sum(),
        fSumw2=own[1].T.ravel() if section.weight else None,
        **_moments(section, places, contents, squares),
        **axes,
    )
    without_contents = histogram.serialize
    # In ROOT's order of the bins, x runs fastest.
    order = np.ravel_multi_index(places, shape(section), order="F")
    histogram.serialize = lambda name: _with_contents(
        without_contents(name), prod(shape(section)), order, contents
    )
    return histogram


def _moments(section: Histogram, places: Any, contents: Any, squares: Any) -> dict[str, float]:
    """The sums from which ROOT takes the mean and the width. They leave out the flow bins."""
    axes = list(zip(places, section.axes, strict=True))
    inner = np.logical_and.reduce([(at >= 1) & (at <= bins) for at, (_, bins, _, _) in axes])
    weights = contents[inner]
    sums = {"fTsumw": weights.sum(), "fTsumw2": squares[inner].sum()}
    with np.errstate(over="ignore", invalid="ignore"):  # The range may be as wide as a float.
        centres = [
            low + (at[inner] - 0.5) * ((high - low) / bins) for at, (_, bins, low, high) in axes
        ]
        for axis, values in zip("xy", centres, strict=False):
            sums[f"fTsumw{axis}"] = (weights * values).sum()
            sums[f"fTsumw{axis}2"] = (weights * values**2).sum()
        if len(centres) == 2:
            sums["fTsumwxy"] = (weights * centres[0] * centres[1]).sum()
    return sums


def _with_contents(empty: bytes, bins: int, order: I64, contents: Any) -> memoryview:
    """Put the contents into the bytes of a histogram that ends with an empty array of them.

    Given the whole array, uproot would copy it four times, and what is left of it again for each
    16 MB that it compresses. For a matrix of 8192 x 8192 bins those are 10 GB.
    """
    whole = np.zeros(len(empty) + 8 * bins, np.uint8)
    whole[: len(empty)] = np.frombuffer(empty, np.uint8)
    whole[len(empty) :].view(">f8")[order] = contents
    _COUNT.pack_into(whole.data, 0, _COUNT.unpack_from(empty)[0] + 8 * bins)
    _COUNT.pack_into(whole.data, len(empty) - _COUNT.size, bins)
    return whole.data
