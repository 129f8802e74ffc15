"""A picture is a range of a histogram, with neighbouring bins merged until a screen can show it."""

from math import ceil, floor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daqmill.config.components import Histogram
from daqmill.errors import ConfigError
from daqmill.runs.plots.packing import packed
from daqmill.runs.plots.queries import HistogramQuery, Range

# A range that ends this near a bin's edge, in bins, ends on it. That absorbs errors of rounding.
_EDGE_TOLERANCE_BINS = 1e-6


def described_axes(section: Histogram) -> list[dict[str, Any]]:
    return [dict(zip(("label", "bins", "low", "high"), axis, strict=True)) for axis in section.axes]


def picture(
    section: Histogram, counts: NDArray[Any], query: HistogramQuery, less: NDArray[Any] | None
) -> dict[str, Any]:
    """The counts that `query` asks for, without those in `less`. Both arrays have flow bins.

    Each axis says which of its bins are there (`first` to `stop`), and how many are `merged`.
    """
    axes = described_axes(section)
    if len(axes) != len(query.axes):
        raise ConfigError(f"the histogram {query.name!r} has {len(axes)} axes in this run")
    for axis, (wanted, most) in zip(axes, query.axes, strict=True):
        axis |= _chosen_bins(axis, wanted, most, query.exact)
    shown, outside = _merged(counts, axes), _outside(counts)
    if less is not None:
        shown, outside = shown - _merged(less, axes), outside - _outside(less)
    return {"axes": axes, "counts": packed(shown), "outside": outside}


def _chosen_bins(
    axis: dict[str, Any], wanted: Range | None, most: int, exact: bool
) -> dict[str, int]:
    bins, low, high = axis["bins"], axis["low"], axis["high"]
    ends = [(min(max(at, low), high) - low) / (high - low) * bins for at in wanted or (low, high)]
    first = min(floor(min(ends) + _EDGE_TOLERANCE_BINS), bins - 1)
    stop = max(ceil(max(ends) - _EDGE_TOLERANCE_BINS), first + 1)
    merged = ceil((stop - first) / most)
    if not exact and most > 1:
        # A last bin that is narrower than the others would look like a dip.
        sizes = np.arange(merged, 2 * merged)
        merged = int(sizes[np.argmax(bins % sizes == 0)])
        first, stop = first - first % merged, min(stop + -stop % merged, bins)
    return {"first": first, "stop": stop, "merged": merged}


def _merged(counts: NDArray[Any], axes: list[dict[str, Any]]) -> NDArray[Any]:
    counts = counts[tuple(slice(axis["first"] + 1, axis["stop"] + 1) for axis in axes)]
    total = np.float64 if counts.dtype.kind == "f" else np.int64
    # Each turn adds up whole rows, which is quick, and then brings the other axis to the front.
    for axis in axes:
        size = axis["merged"]
        whole = len(counts) - len(counts) % size
        groups = [counts[:whole].reshape(-1, size, *counts.shape[1:]).sum(axis=1, dtype=total)]
        if whole < len(counts):
            groups.append(counts[whole:].sum(axis=0, dtype=total, keepdims=True))
        counts = np.concatenate(groups).T
    return counts


def _outside(counts: NDArray[Any]) -> float:
    """The sum of the flow bins."""
    rims = [counts[[0, -1]]] + ([counts[1:-1, [0, -1]]] if counts.ndim == 2 else [])
    return float(sum(rim.sum(dtype=np.float64) for rim in rims))
