"""A histogram's counts as (bin, count) pairs."""

import numpy as np

from daqmill.data.kernel import I64


def as_pairs(counts: I64) -> I64:
    """A (bin, count) pair for each bin that is not empty."""
    bins = np.flatnonzero(counts)
    return np.stack([bins, counts[bins]], axis=1)
