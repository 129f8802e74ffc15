"""The numbering of a histogram's bins, and counts as (bin, count) pairs."""

import numpy as np

from daqmill.config.components import Histogram
from daqmill.data.kernel import I64


def shape(section: Histogram) -> tuple[int, ...]:
    """The number of bins on each axis, with one for underflow and one for overflow."""
    return tuple(bins + 2 for _, bins, _, _ in section.axes)


def as_pairs(counts: I64) -> I64:
    """A (bin, count) pair for each bin that is not empty."""
    bins = np.flatnonzero(counts)
    return np.stack([bins, counts[bins]], axis=1)
