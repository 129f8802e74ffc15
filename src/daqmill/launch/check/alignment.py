"""The shifts that bring the coincident hits of many channels to the same time.

Not every channel need coincide with every other. A group grows from one channel, by each channel
that has a peak against all that are in the group. A fit to all pairs then refines the shifts.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from daqmill.data.kernel import F64, I64
from daqmill.launch.check.peaks import Peak, PeakSearch, peak_within

# The fit has a matrix with a row and a column for each channel, which takes 34 MB at this size.
MAX_CHANNELS = 2048
# A channel's hit is compared with so many hits of the group, in a first, second and third search.
NEIGHBOURS = (8, 200, 5000)
# The searches for all channels together take this many pairs, and so a few seconds. Each search
# takes at least enough for a strong peak, and at most what shows a weak one.
_ALL_PAIRS, _FEWEST_PAIRS, _MOST_PAIRS = 20_000_000, 50_000, 600_000
# The busiest channel may be noise, so groups are grown from up to this many channels.
_SEEDS = 4
# The hits of one particle lie within this time. A peak search must count them as one, or a single
# chance coincidence would look like a peak. At a high rate, a tenth of the mean step is taken.
_BURST_PICOSECONDS, _BURST_SHARE = 10**6, 0.1
# Merging hits into the group is slow, so it waits until they are this share of the group's hits.
_MERGED_SHARE = 1 / 64
# The fit takes the pairs within this many half widths of their peak, which leaves out almost none.
_FIT_HALF_WIDTHS = 4
# Each fit centres the pairs better for the next. After this many, the shifts hardly move.
_FITS = 3
# Each hit is paired with at most this many later ones, which bounds the time for large events.
_MAX_PARTNERS = 64


class Shift(NamedTuple):
    """What to add to a channel's times, in picoseconds, and how many pairs of hits show that."""

    picoseconds: int
    pairs: int


def align(times: Sequence[I64], step: int) -> dict[int, Shift]:
    """The shifts of the largest group of channels that coincide. Its first channel is not shifted.

    `times` has the sorted times of each channel, which go in steps of `step` picoseconds.
    """
    waiting = sorted(
        (at for at, own in enumerate(times) if len(own)), key=lambda at: -len(times[at])
    )
    pairs = min(max(_ALL_PAIRS // max(len(waiting), 1), _FEWEST_PAIRS), _MOST_PAIRS)
    search, largest = PeakSearch(step, NEIGHBOURS, pairs), dict[int, Peak]()
    for _ in range(_SEEDS):
        if len(waiting) > max(len(largest), 1):
            group = _grow_group(times, waiting, search)
            largest = max(largest, group, key=len)
            waiting = [at for at in waiting if at not in group]
    if len(largest) < 2:
        return {}
    channels = sorted(largest)
    shifts, counts = _fit([times[at] for at in channels], [largest[at] for at in channels], step)
    found = zip(np.rint(shifts - shifts[0]).astype(int).tolist(), counts.tolist(), strict=True)
    return dict(zip(channels, map(Shift._make, found), strict=True))


def _grow_group(times: Sequence[I64], channels: list[int], search: PeakSearch) -> dict[int, Peak]:
    """The channels that coincide with the first of `channels`, directly or through others."""
    group, merged, width = {channels[0]: Peak(0, 0, 0)}, times[channels[0]], 0
    bursts, added = _first_of_bursts(merged), list[I64]()
    while width < len(search.neighbours) and len(group) < len(channels):
        waiting, size = [at for at in channels if at not in group], len(group)
        for at in waiting:
            own = _first_of_bursts(times[at])
            if found := peak_within(own, bursts, search.neighbours[width], search):
                group[at] = found
                added.append(times[at] + found.median)
            if added and (at == waiting[-1] or sum(map(len, added)) > _MERGED_SHARE * len(merged)):
                merged, added = np.sort(np.concatenate([merged, *added]), kind="stable"), []
                bursts = _first_of_bursts(merged)
        width = 0 if len(group) > size else width + 1
    return group


def _first_of_bursts(time: I64) -> I64:
    gap = min(_BURST_PICOSECONDS, _BURST_SHARE * int(time[-1] - time[0]) / len(time))
    firsts: I64 = time[np.append(True, np.diff(time) > gap)]
    return firsts


def _fit(times: Sequence[I64], peaks: Sequence[Peak], step: int) -> tuple[F64, I64]:
    """The shifts with the least squared time differences, and each channel's number of pairs."""
    count, shifts = len(times), np.array([each.median for each in peaks], np.float64)
    windows = np.array([_FIT_HALF_WIDTHS * each.half_width + 2 * step for each in peaks])
    raw, channel = np.concatenate(times), np.repeat(np.arange(count), list(map(len, times)))
    for _ in range(_FITS):
        shifts = np.rint(shifts)
        time = raw + shifts.astype(np.int64)[channel]
        order = np.argsort(time, kind="stable")
        pairs, pull = _sum_pairs(time[order], channel[order], windows)
        # Only differences between shifts are known. The small term picks one of the solutions.
        shifts += np.linalg.solve(np.diag(pairs.sum(axis=1) + 1e-6) - pairs, pull)
    return shifts, pairs.sum(axis=1)


def _sum_pairs(time: I64, channel: I64, windows: I64) -> tuple[I64, F64]:
    """The coincident pairs of each two channels, and how far each channel's partners follow it."""
    count, first = len(windows), np.arange(len(time))
    pairs, pull = np.zeros((count, count), np.int64), np.zeros(count)
    for distance in range(1, _MAX_PARTNERS + 1):
        first = first[first + distance < len(time)]
        first = first[time[first + distance] - time[first] <= windows.max()]
        early, late, apart = (
            channel[first],
            channel[first + distance],
            time[first + distance] - time[first],
        )
        paired = (early != late) & (apart <= np.maximum(windows[early], windows[late]))
        early, late, apart = early[paired], late[paired], apart[paired]
        np.add.at(pairs, (early, late), 1)
        pull += np.bincount(early, apart, count) - np.bincount(late, apart, count)
    return pairs + pairs.T, pull
