"""The factory `pixel_clusters`, which groups pixels that touch."""

from typing import Annotated, Any

import awkward as ak
import numpy as np

from daqmill.algorithms.gap import Length
from daqmill.algorithms.members import WithLinks, declared_links, members
from daqmill.components.model.declare import factory
from daqmill.data import arrays
from daqmill.data.kernel import I64, inline

# The kernel has a table with four bytes for each pixel, and this keeps it within 1 GiB.
_MAX_PIXELS = 1 << 28


@factory(native=True, fields=("weight",), spans="window", links=declared_links)
def pixel_clusters(
    hits: ak.Array,
    *,
    window: Annotated[Length, "How long after its first hit a cluster may grow; at most the gap."],
    weight: Annotated[str, "The field to sum and weight by."] = "tot",
    links: WithLinks = False,
) -> ak.Array:
    """Clusters of pixels that touch, and are close in time.

    A hit joins, and merges, the clusters that it touches if they began within `window`.
    """
    offsets, items = arrays.lists(hits.layout)
    used = slice(offsets[0], offsets[-1])
    time, x, y, weights = (arrays.column(items, f)[used] for f in ("time", "x", "y", weight))
    source, chip = (
        arrays.column(items, f)[used] if f in items.fields else np.zeros(len(x), np.uint8)
        for f in ("source", "chip")
    )
    place = [values.astype(np.int64) for values in (source, chip, x, y)]
    shape = [int(values.max(initial=0)) + 1 for values in place]
    # A border of one pixel spares the kernel all tests for the edge.
    shape[2:] = shape[2] + 2, shape[3] + 2
    if np.prod(shape, dtype=float) > _MAX_PIXELS or any((values < 0).any() for values in place):
        raise ValueError("chip, x and y must count pixels from 0, up to 268 million in all")
    pixel = np.ravel_multi_index((place[0], place[1], place[2] + 1, place[3] + 1), shape)
    roots = _roots(offsets - offsets[0], time, pixel, int(np.prod(shape)), shape[3], window)
    opens = roots == np.arange(len(roots))
    counted = np.concatenate([[0], np.cumsum(opens)])
    cluster = counted[roots]
    size, total = np.bincount(cluster), np.bincount(cluster, weights)
    shares = np.where(total[cluster] != 0, weights, 1).astype(np.float64)
    fields = {"time": time[opens], "source": source[opens], "chip": chip[opens]}
    for name, values in (("x", x), ("y", y)):
        fields[name] = np.bincount(cluster, shares * values) / np.bincount(cluster, shares)
    fields[weight] = total.astype(np.float64 if weights.dtype.kind == "f" else np.int64)
    fields["size"] = size
    if links:
        fields["hits"] = members(offsets - offsets[0], np.argsort(cluster, kind="stable"), size)
    return ak.Array(arrays.listed(counted[offsets - offsets[0]], arrays.records(**fields)))


@inline
def _root(roots: I64, hit: int) -> int:
    while roots[hit] != hit:
        roots[hit] = roots[roots[hit]]
        hit = roots[hit]
    return hit


@arrays.for_any_type
def _roots(offsets: I64, time: I64, pixel: Any, pixels: int, height: int, window: int) -> I64:
    """For each hit, the first hit of its cluster."""
    roots = np.empty(len(time), np.int64)
    latest = np.zeros(pixels, np.int32)  # for each pixel, 1 + the last hit on it
    for row in range(len(offsets) - 1):
        for hit in range(offsets[row], offsets[row + 1]):
            if hit > offsets[row] and time[hit] < time[hit - 1]:
                raise ValueError("the hits are not in time order")
            roots[hit] = mine = hit
            for near in range(9):
                other = latest[pixel[hit] + (near // 3 - 1) * height + near % 3 - 1] - 1
                if other >= offsets[row]:
                    root = _root(roots, other)
                    if time[hit] - time[root] <= window:
                        roots[max(root, mine)] = min(root, mine)
                        mine = min(root, mine)
            latest[pixel[hit]] = hit + 1
    for hit in range(len(roots)):
        roots[hit] = roots[roots[hit]]
    return roots
