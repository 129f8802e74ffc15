"""The search for a peak in the time differences between two sets of hits."""

from typing import NamedTuple

import numpy as np

from daqmill.data.kernel import I64

# A peak needs this logarithm of its likelihood ratio, which chance does not reach in so many pairs.
_MIN_LOG_LIKELIHOOD = 25


class PeakSearch(NamedTuple):
    """How a peak is searched for."""

    # The times go in steps of so many picoseconds, so chance differences pile up at those steps.
    step: int = 0
    # Each hit is compared with so many of the other hits before and after it. The next number is
    # tried if no peak is found.
    neighbours: tuple[int, ...] = (50, 1000, 20_000)
    # This keeps a search to a fraction of a second.
    most_pairs: int = 4_000_000


class Peak(NamedTuple):
    """An excess of time differences, in picoseconds."""

    median: int
    half_width: int
    pairs: int


def peak(first: I64, second: I64, search: PeakSearch) -> Peak | None:
    """The strongest excess in `second - first`. Both are sorted, and neither is empty."""
    found = (peak_within(first, second, neighbours, search) for neighbours in search.neighbours)
    return next(filter(None, found), None)


def peak_within(first: I64, second: I64, neighbours: int, search: PeakSearch) -> Peak | None:
    """The strongest excess within one of the search's numbers of neighbours."""
    found, nearest = _strongest(first, second, neighbours, search), search.neighbours[0]
    if found is None or neighbours == nearest:
        return found
    # A wide search has seen few pairs, so it only says where to look.
    closer = _strongest(first + found.median, second, nearest, search)
    return closer and closer._replace(median=found.median + closer.median)


def _strongest(first: I64, second: I64, neighbours: int, search: PeakSearch) -> Peak | None:
    first, most = (
        first[(first >= second[0]) & (first <= second[-1])],
        max(search.most_pairs // (2 * neighbours), 1),
    )
    first = first[max(len(first) - most, 0) // 2 :][:most]
    near = second.searchsorted(first)[:, None] + np.arange(-neighbours, neighbours)
    apart = np.sort(
        (second.take(near, mode="clip") - first[:, None])[(near >= 0) & (near < len(second))]
    )
    if len(apart) < 2:
        return None
    # Chance alone gives so many differences for each picosecond.
    density = len(first) * len(second) / max(int(second[-1] - second[0]), 1)
    best, found, width = float(_MIN_LOG_LIKELIHOOD), None, max(search.step, 1000)
    while density * width < len(first) / 4:
        counts = apart.searchsorted(apart + width, "right") - np.arange(len(apart))
        count, chance = int(counts.max()), density * (width + search.step)
        score = count * np.log(count / chance) - (count - chance) if count > max(chance, 5) else 0
        if score > best:
            # A pulser gives equal peaks, a period apart: take the nearest.
            starts = np.flatnonzero(counts >= 0.9 * count)
            start = apart[starts[np.abs(apart[starts]).argmin()]]
            best, found = (
                score,
                apart[(apart >= start - width // 2) & (apart <= start + 3 * width // 2)],
            )
        width *= 2
    if found is None:
        return None
    low, middle, high = np.percentile(found, [16, 50, 84])
    return Peak(round(middle), round((high - low) / 2), len(found))
