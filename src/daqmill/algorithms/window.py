"""The unfolder `window`, whose events are the hits around each hit of a seed source."""

from typing import Annotated, Any

import awkward as ak
import numpy as np

from daqmill.algorithms.gap import Length
from daqmill.algorithms.timing import TimedHits
from daqmill.components.model.declare import unfolder
from daqmill.data import arrays
from daqmill.data.fragments import offsets_of
from daqmill.data.kernel import I64
from daqmill.rows import TRIGGER_KEY


@unfolder(native=True, reach=lambda before, after: max(before, after) + 1)
def window(
    keys: ak.Array,
    seed: ak.Array,
    *,
    before: Annotated[Length, "How long before its seed an event begins."],
    after: Annotated[Length, "How long after its seed it ends."],
    **collections: ak.Array,
) -> dict[str, Any]:
    """An event is the hits around one hit of the input `seed`.

    Windows include both ends. They may overlap, and then share hits. If the seed is a trigger,
    the event holds only that trigger's own items of the leader and its followers.
    """
    start, end = arrays.column(keys.layout, "start"), arrays.column(keys.layout, "end")
    seeds, rows = TimedHits.of(seed), np.arange(len(start))
    first = seeds.find(rows, start)
    counts = seeds.find(rows, end) - first
    offsets = offsets_of(counts)
    picked = np.arange(offsets[-1]) + np.repeat(first - offsets[:-1], counts)
    key = seeds.time[picked]
    result = {"key": ak.Array(arrays.listed(offsets, key))}
    for name, collection in collections.items():
        hits = TimedHits.of(collection)
        if not _in_order(hits.time, hits.find(rows, start), hits.find(rows, end)):
            raise ValueError("the hits are not in time order")
        if TRIGGER_KEY in seeds.items.fields and TRIGGER_KEY in hits.items.fields:
            wanted, numbers = (arrays.column(each.items, TRIGGER_KEY) for each in (seeds, hits))
            firsts, stops = _of_triggers(
                hits.time, numbers, hits.find(rows, start), hits.stops, offsets, key, wanted[picked]
            )
            result[name] = ak.Array(
                arrays.listed(offsets, arrays.spanned(firsts, stops, hits.items))
            )
        else:
            result[name] = hits.between(counts, key - before, key + after)
    return result


@arrays.for_any_type
def _of_triggers(
    time: I64, numbers: I64, starts: I64, stops: I64, offsets: I64, key: I64, wanted: I64
) -> tuple[I64, I64]:
    """For each child, the range of the items that have its time and its trigger number."""
    firsts, ends = np.empty(len(key), np.int64), np.empty(len(key), np.int64)
    for row in range(len(starts)):
        at, stop = starts[row], stops[row]
        for child in range(offsets[row], offsets[row + 1]):
            while at < stop and time[at] < key[child]:
                at += 1
            first = at
            while first < stop and time[first] == key[child] and numbers[first] != wanted[child]:
                first += 1
            end = first
            while end < stop and time[end] == key[child] and numbers[end] == wanted[child]:
                end += 1
            firsts[child], ends[child] = first, end
            at = end if end > first and wanted[child] >= 0 else at
    return firsts, ends


@arrays.for_any_type
def _in_order(time: I64, starts: I64, stops: I64) -> bool:
    disorder = False
    for row in range(len(starts)):
        for at in range(np.uint64(starts[row] + 1), np.uint64(stops[row])):
            disorder |= time[at] < time[at - np.uint64(1)]
    return not disorder
