"""The columns of a Timepix3 chip whose hits are a whole clock period late or early."""

import numpy as np
from numpy.typing import NDArray

from daqmill.data.kernel import F64, I64

COLUMNS = 256
CLOCK_PICOSECONDS = 25_000
# Neighbouring pixels of one cluster are hit within this time, even with time walk.
_CLUSTER_PICOSECONDS = 200_000
# Pixels whose charges differ by less than this share have about the same time walk.
_TOT_SHARE = 0.25
# In a row of pixels, a hit's neighbour is among the next few hits.
_PARTNERS = 4
# With fewer pairs, the step between two columns is uncertain by several nanoseconds.
_FEWEST_PAIRS = 10
# A column is compared with so many on either side. Most of those are in time, and the errors of
# the steps between them add up to only a few nanoseconds.
_COMPARED_COLUMNS = 64
# On some chips the clock's phase rises from column to column, by up to half a period either way.
# A column is off by a period only if it is further off than this share of one.
_LEAST_PERIODS = 0.75


def column_shifts(time: I64, hits: NDArray[np.void]) -> F64:
    """For each column of one chip, the picoseconds to add, or NaN if too few clusters show that.

    `time` is sorted. The shifts are whole clock periods, since smaller ones would be chance.
    """
    steps, shifts = _steps(time, hits), np.full(COLUMNS, np.nan)
    for columns in np.split(np.arange(COLUMNS), np.flatnonzero(np.isnan(steps)) + 1):
        if len(columns) < _COMPARED_COLUMNS:
            continue
        late = np.append(0, np.cumsum(steps[columns[:-1]]))
        for at, column in enumerate(columns):
            usual = np.median(late[max(at - _COMPARED_COLUMNS, 0) : at + _COMPARED_COLUMNS + 1])
            periods = (late[at] - usual) / CLOCK_PICOSECONDS
            shifts[column] = -CLOCK_PICOSECONDS * round(periods) * (abs(periods) > _LEAST_PERIODS)
    return shifts


def _steps(time: I64, hits: NDArray[np.void]) -> F64:
    """How much later each column is than the one before it, going by neighbours in a row."""
    by_row = np.argsort(hits["y"], kind="stable")
    time = time[by_row]
    x, y, tot = (hits[name][by_row].astype(np.int64) for name in ("x", "y", "tot"))
    lefts, delays = [], []
    for distance in range(1, _PARTNERS + 1):
        a, b = slice(None, -distance), slice(distance, None)
        apart, across = time[b] - time[a], x[b] - x[a]
        paired = (y[a] == y[b]) & (np.abs(across) == 1) & (apart <= _CLUSTER_PICOSECONDS)
        paired &= np.abs(tot[a] - tot[b]) <= _TOT_SHARE * np.maximum(tot[a], tot[b])
        lefts.append(np.minimum(x[a], x[b])[paired])
        delays.append((apart * across)[paired])
    left, delay = np.concatenate(lefts), np.concatenate(delays)
    order = np.lexsort((delay, left))
    by_column = np.split(delay[order], left[order].searchsorted(np.arange(1, COLUMNS - 1)))
    # The mean of the middle half is as robust as the median, and finer than a step of the clock.
    middles = (each[len(each) // 4 : len(each) - len(each) // 4] for each in by_column)
    return np.array([each.mean() if 2 * len(each) >= _FEWEST_PAIRS else np.nan for each in middles])
