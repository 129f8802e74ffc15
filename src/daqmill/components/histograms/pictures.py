"""A histogram with few enough bins for the monitor's page to draw it."""

from math import ceil
from typing import Any

import numpy as np

from daqmill.config.components import Histogram
from daqmill.data.kernel import I64

# An axis is drawn with at most this many bins, by the number of axes. More would not be visible.
_MOST_BINS = {1: 512, 2: 64}


def picture(section: Histogram, counts: I64) -> dict[str, Any]:
    """Merge neighbouring bins until a page can draw them. `counts` includes the flow bins."""
    inner, axes = counts[(slice(1, -1),) * counts.ndim], []
    for axis, (label, bins, low, high) in enumerate(section.axes):
        least = ceil(bins / _MOST_BINS[counts.ndim])
        merged = next((n for n in range(least, 2 * least) if bins % n == 0), least)
        inner = np.add.reduceat(inner, np.arange(0, bins, merged), axis)
        axes.append([label, low, low + (high - low) * merged * inner.shape[axis] / bins])
    entries = int(counts.sum())
    return {"axes": axes, "shape": list(inner.shape), "counts": inner.ravel(), "entries": entries}
