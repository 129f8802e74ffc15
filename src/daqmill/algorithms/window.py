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

    Windows include both ends. They may overlap, and then share hits.
    """
    start, end = arrays.column(keys.layout, "start"), arrays.column(keys.layout, "end")
    seeds, rows = TimedHits.of(seed), np.arange(len(start))
    first = seeds.find(rows, start)
    counts = seeds.find(rows, end) - first
    offsets = offsets_of(counts)
    key = seeds.time[np.arange(offsets[-1]) + np.repeat(first - offsets[:-1], counts)]
    result = {"key": ak.Array(arrays.listed(offsets, key))}
    for name, collection in collections.items():
        hits = TimedHits.of(collection)
        if not _in_order(hits.time, hits.find(rows, start), hits.find(rows, end)):
            raise ValueError("the hits are not in time order")
        result[name] = hits.between(counts, key - before, key + after)
    return result


@arrays.for_any_type
def _in_order(time: I64, starts: I64, stops: I64) -> bool:
    disorder = False
    for row in range(len(starts)):
        for at in range(np.uint64(starts[row] + 1), np.uint64(stops[row])):
            disorder |= time[at] < time[at - np.uint64(1)]
    return not disorder
