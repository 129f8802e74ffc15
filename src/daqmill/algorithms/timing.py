"""Searching and merging hits by their time, for the unfolders `gap`, `coincidence` and `window`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import awkward as ak
import numpy as np

from daqmill.data import arrays
from daqmill.data.arrays import Layout
from daqmill.data.fragments import offsets_of
from daqmill.data.kernel import I64


@dataclass(frozen=True)
class TimedHits:
    """The hits that each parent sees: `time[starts[i]:stops[i]]`, in order."""

    starts: I64
    stops: I64
    time: I64
    items: Layout = None

    @classmethod
    def of(cls, hits: ak.Array) -> "TimedHits":
        starts, stops, items = arrays.spans(hits.layout)
        return cls(starts, stops, arrays.column(items, "time"), items)

    def find(self, parents: I64, times: I64) -> I64:
        """Among the hits of each of `parents`, the first at its time or later."""
        found: I64 = arrays.search(self.time, self.starts[parents], self.stops[parents], times)
        return found

    def between(self, counts: I64, first: I64, last: I64) -> ak.Array:
        """An array of parents x children x hits, from the times `first` to `last` inclusive."""
        parents = np.repeat(np.arange(len(counts)), counts)
        hits = arrays.spanned(self.find(parents, first), self.find(parents, last + 1), self.items)
        return ak.Array(arrays.listed(offsets_of(counts), hits))


def merged(collections: Mapping[str, TimedHits]) -> TimedHits:
    """Merge the times of several collections, for each parent."""
    first, *others = collections.values()
    for other in others:
        offsets, time = _merge(
            first.starts, first.stops, first.time, other.starts, other.stops, other.time
        )
        first = TimedHits(offsets[:-1], offsets[1:], time)
    return first


def consecutive_events(
    keys: ak.Array, collections: Mapping[str, ak.Array], find: Callable[..., Any], *settings: int
) -> dict[str, Any]:
    """The result of an unfolder that cuts the merged hits into events, one after the other.

    `find` gets the times, the range of them that each parent sees and the range that it owns, the
    bounds of each parent, and `settings`. It returns the offsets of the parents' children, the
    first hit of each child with room for one more, the hit at which each parent's last child stops,
    and the key and flags of each child.
    """
    timed = {name: TimedHits.of(hits) for name, hits in collections.items()}
    hits = merged(timed)
    start, end = arrays.column(keys.layout, "start"), arrays.column(keys.layout, "end")
    rows = np.arange(len(start))
    own = hits.find(rows, start), hits.find(rows, end)
    offsets, firsts, stops, key, flags = find(
        hits.time, hits.starts, hits.stops, *own, start, end, *settings
    )
    result = {"key": arrays.listed(offsets, key), "flags": arrays.listed(offsets, flags)}
    counts = np.diff(offsets)
    lasts, stops = offsets[1:][counts > 0], stops[counts > 0]
    if len(timed) == 1 and len(key) and np.array_equal(stops[:-1], firsts[lasts[:-1]]):
        firsts[-1] = stops[-1]
        result[next(iter(timed))] = arrays.listed(offsets, arrays.listed(firsts, hits.items))
    else:
        ends = firsts[1:].copy()
        ends[lasts - 1] = stops
        for name, collection in timed.items():
            result[name] = collection.between(counts, key, hits.time[ends - 1]).layout
    return {name: ak.Array(layout) for name, layout in result.items()}


@arrays.for_any_type
def _merge(starts: I64, stops: I64, a: I64, b_starts: I64, b_stops: I64, b: I64) -> tuple[I64, I64]:
    offsets = np.zeros(len(starts) + 1, np.int64)
    for row in range(len(starts)):
        offsets[row + 1] = offsets[row] + stops[row] - starts[row] + b_stops[row] - b_starts[row]
    time = np.empty(offsets[-1], np.int64)
    for row in range(len(starts)):
        i, j = starts[row], b_starts[row]
        for at in range(offsets[row], offsets[row + 1]):
            if j == b_stops[row] or (i < stops[row] and a[i] <= b[j]):
                time[at] = a[i]
                i += 1
            else:
                time[at] = b[j]
                j += 1
    return offsets, time
