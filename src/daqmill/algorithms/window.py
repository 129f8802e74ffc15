"""Events as the hits around each hit of a seed source."""

from typing import Annotated, Any

import awkward as ak
import numpy as np

from daqmill import arrays
from daqmill.algorithms.gap import Length
from daqmill.algorithms.timing import Timed
from daqmill.components.declare import unfolder
from daqmill.fragments import offsets_of
from daqmill.kernel import I64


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
    seeds, rows = Timed.of(seed), np.arange(len(start))
    first = seeds.find(rows, start)
    counts = seeds.find(rows, end) - first
    offsets = offsets_of(counts)
    key = seeds.time[np.arange(offsets[-1]) + np.repeat(first - offsets[:-1], counts)]
    result = {"key": ak.Array(arrays.listed(offsets, key)), "unclaimed": np.zeros_like(counts)}
    for name, collection in collections.items():
        hits = Timed.of(collection)
        result[name] = hits.between(counts, key - before, key + after)
        own = hits.find(rows, start), hits.find(rows, end)
        result["unclaimed"] += _unclaimed(
            hits.time, *own, seeds.time, seeds.starts, seeds.stops, before, after
        )
    return result


@arrays.for_any_type
def _unclaimed(
    time: I64,
    starts: I64,
    stops: I64,
    seeds: I64,
    seed_starts: I64,
    seed_stops: I64,
    before: int,
    after: int,
) -> I64:
    counts = np.zeros(len(starts), np.int64)
    for row in range(len(starts)):
        seed = seed_starts[row]
        for at in range(starts[row], stops[row]):
            if at > starts[row] and time[at] < time[at - 1]:
                raise ValueError("the hits are not in time order")
            while seed < seed_stops[row] and seeds[seed] + after < time[at]:
                seed += 1
            counts[row] += seed == seed_stops[row] or seeds[seed] - before > time[at]
    return counts
