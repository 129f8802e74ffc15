"""The factory `clusters`, which groups the hits on adjacent channels."""

from typing import Annotated, Any

import awkward as ak
import numpy as np

from daqmill.algorithms import radix
from daqmill.algorithms.members import WithLinks, declared_links, members
from daqmill.components.model.declare import factory
from daqmill.data import arrays
from daqmill.data.kernel import I64, inline
from daqmill.errors import RunError

_ONE = np.uint64(1)
_INT64_MAX = 2**63 - 1


@factory(native=True, fields=("channel", "energy"), links=declared_links)
def clusters(
    hits: ak.Array,
    *,
    channel: Annotated[str, "The field of integers that must be adjacent."] = "channel",
    energy: Annotated[str, "The field to sum and to weight by."] = "energy",
    links: WithLinks = False,
) -> ak.Array:
    """The `source`, `energy`, `centroid` and `size` of each group of hits on adjacent channels."""
    offsets, items = arrays.lists(hits.layout)
    channels, energies = arrays.column(items, channel), arrays.column(items, energy)
    if channels.dtype.kind not in "iu":
        raise RunError(f"the field {channel!r} must hold integers")
    sources = np.broadcast_to(np.uint16(0), len(channels))
    if "source" in items.fields:
        sources = arrays.column(items, "source")
    if energies.dtype == np.uint64:
        energies = energies.view(np.int64)
    zero = 0.0 if energies.dtype.kind == "f" else 0
    bounds, order, *columns = _clusters(offsets, sources, channels, energies, zero, links)
    fields = dict(zip(("source", "energy", "centroid", "size"), columns, strict=True))
    if links:
        fields["hits"] = members(offsets, order, fields["size"])
    return ak.Array(arrays.listed(bounds, arrays.records(**fields)))


@inline
def _carried(value: Any, same: int) -> Any:
    """`value` if the cluster goes on, or else 0.

    A product needs no branch, but by itself it would hand a NaN on to the next cluster.
    """
    return value * same if value - value == 0 or same else type(value)(0)


@arrays.for_any_type
def _clusters(offsets: I64, source: Any, channel: Any, energy: Any, zero: Any, links: bool) -> Any:
    """Sort the hits of one block of events after another, and sum the clusters of each.

    Returns the offsets of the events' clusters, with `links` the order of the hits, and a column
    for each field. Like the sort, the summing has no loop over one event and no branch on a hit.
    """
    events, capacity = len(offsets) - 1, radix.block_capacity(offsets)
    low, high, last_source = np.int64(_INT64_MAX), np.int64(-_INT64_MAX), np.int64(0)
    for at in range(np.uint64(offsets[0]), np.uint64(offsets[-1])):
        low, high = min(low, np.int64(channel[at])), max(high, np.int64(channel[at]))
        last_source = max(last_source, np.int64(source[at]))
    # Hits are sorted by their position on a line that has the channels of one source after those
    # of another, with a gap between them.
    width, place_bits = high - low + 2, np.uint64(radix.bit_length(capacity))
    if (float(high) - float(low) + 2) * (last_source + 1) * 2.0**place_bits >= 2.0**62:
        raise ValueError("the channel numbers lie too far apart")
    place_mask, length = (_ONE << place_bits) - _ONE, (last_source + 1) * width
    position_bits = radix.bit_length(length - 2 if length > 2 else 0)
    room, made = offsets[-1] - offsets[0], np.uint64(0)
    bounds, space = np.zeros(events + 1, np.int64), radix.workspace(capacity)
    sources, sizes = np.empty(room, np.uint16), np.empty(room, np.int32)
    energies, centroids = np.empty(room, type(zero)), np.empty(room, np.float64)
    stop, event_of, order = 0, space.event_of, np.empty(room if links else 0, np.int64)
    while stop < events:
        row, stop = stop, radix.next_block(space, offsets, stop)
        first = np.uint64(offsets[row])
        count, keys = np.uint64(offsets[stop]) - first, space.keys
        for i in range(count):
            position = np.int64(source[first + i]) * width + np.int64(channel[first + i]) - low
            keys[i] = np.uint64(position) << place_bits | i
        keys = radix.sort_block(space, stop - row, count, place_bits, position_bits)
        for place in range(np.int64(count) if links else 0):
            order[offsets[row] - offsets[0] + place] = first + (keys[place] & place_mask)
        # Each hit overwrites its cluster, so the last one leaves it whole.
        before, total, moment, size = -2, zero, zero, 0
        for i in range(count):
            at, event = first + (keys[i] & place_mask), event_of[i]
            position, here = np.int64(keys[i] >> place_bits) + event * length, np.int64(channel[at])
            same, before = int(position - before <= 1), position
            total = _carried(total, same) + energy[at]
            moment = _carried(moment, same) + energy[at] * here
            size, last = size * same + 1, made - np.uint64(same)
            bounds[np.uint64(row + 1) + event] = made = last + _ONE
            sources[last], energies[last], sizes[last] = source[at], total, size
            centroids[last] = moment / total if total != 0 else here - (size - 1) / 2
    for row in range(events):
        bounds[row + 1] = max(bounds[row + 1], bounds[row])
    return bounds, order, sources[:made], energies[:made], centroids[:made], sizes[:made]
