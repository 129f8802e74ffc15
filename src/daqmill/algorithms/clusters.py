"""The factory `clusters`, which groups the hits on adjacent channels."""

from typing import Annotated, Any

import awkward as ak
import numpy as np

from daqmill.algorithms import event_sort
from daqmill.algorithms.members import WithLinks, declared_links, members
from daqmill.components.model.declare import factory
from daqmill.data import arrays
from daqmill.data.kernel import I64, inline
from daqmill.errors import RunError

_ONE = np.uint64(1)


@factory(native=True, fields=("channel", "energy"), links=declared_links)
def clusters(
    hits: ak.Array,
    *,
    channel: Annotated[str, "The field of integers that must be adjacent."] = "channel",
    energy: Annotated[str, "The field to sum and to weight by."] = "energy",
    links: WithLinks = False,
) -> ak.Array:
    """The `source`, `energy`, `centroid` and `size` of each group of hits on adjacent channels."""
    offsets, items = arrays.flat(hits.layout)
    channels, energies = arrays.column(items, channel), arrays.column(items, energy)
    if channels.dtype.kind not in "iu":
        raise RunError(f"the field {channel!r} must hold integers")
    sources = np.broadcast_to(np.uint16(0), len(channels))
    if "source" in items.fields:
        sources = arrays.column(items, "source")
    if energies.dtype == np.uint64:
        energies = energies.view(np.int64)
    zero = 0.0 if energies.dtype.kind == "f" else 0
    # Hits are sorted by their position on a line that has the channels of one source after those
    # of another, with a gap between them.
    lowest, distance = event_sort.extent(channels)
    width, capacity = distance + 2, event_sort.block_capacity(offsets)
    length = (int(sources.max(initial=0)) + 1) * width
    if length << capacity.bit_length() >= 2**62:
        raise ValueError("the channel numbers lie too far apart")
    bounds, order, *columns = _clusters(
        offsets,
        sources,
        channels,
        energies,
        zero,
        links,
        np.uint64(lowest),
        np.uint64(width),
        capacity,
        *event_sort.key_layout(capacity, (length - 2).bit_length()),
    )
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
def _clusters(
    offsets: I64,
    source: Any,
    channel: Any,
    energy: Any,
    zero: Any,
    links: bool,
    lowest: Any,
    width: Any,
    capacity: int,
    zero_key: Any,
    place_bits: Any,
) -> Any:
    """Sort the hits of one block of events after another, and sum the clusters of each.

    Returns the offsets of the events' clusters, with `links` the order of the hits, and a column
    for each field. The summing has no loop over one event and no branch on a hit.
    """
    events, room, made = len(offsets) - 1, offsets[-1], np.uint64(0)
    sources, sizes = np.empty(room, np.uint16), np.empty(room, np.int32)
    energies, centroids = np.empty(room, type(zero)), np.empty(room, np.float64)
    bounds, order = np.zeros(events + 1, np.int64), np.empty(room if links else 0, np.int64)
    keys, place_mask = event_sort.room_for_keys(capacity, zero_key), (_ONE << place_bits) - _ONE
    sorted_keys, stop = np.empty_like(keys), 0
    begins_event, made_before = np.zeros(capacity + 1, np.bool_), np.empty(capacity + 1, np.int64)
    while stop < events:
        row, stop = stop, event_sort.block_end(offsets, stop, keys)
        first = np.uint64(offsets[row])
        count = np.uint64(offsets[stop]) - first
        for i in range(count):
            position = np.uint64(source[first + i]) * width + np.uint64(channel[first + i]) - lowest
            keys[i], begins_event[i] = position << place_bits | i, False
        event_sort.sort_block(offsets, row, stop, keys, sorted_keys)
        for event in range(row, stop):
            begins_event[np.uint64(offsets[event]) - first] = True
        for i in range(count if links else np.uint64(0)):
            order[first + i] = first + (sorted_keys[i] & place_mask)
        # Each hit overwrites its cluster, so the last one leaves it whole.
        before, total, moment, size = np.uint64(0), zero, zero, 0
        for i in range(count):
            at, position = first + (sorted_keys[i] & place_mask), sorted_keys[i] >> place_bits
            same, before = int((position - before <= _ONE) & ~begins_event[i]), position
            here = np.int64(channel[at])
            total = _carried(total, same) + energy[at]
            moment = _carried(moment, same) + energy[at] * here
            size, last = size * same + 1, made - np.uint64(same)
            made_before[i], made = made, last + _ONE
            sources[last], energies[last], sizes[last] = source[at], total, size
            centroids[last] = moment / total if total != 0 else here - (size - 1) / 2
        made_before[count] = made
        for event in range(row + 1, stop + 1):
            bounds[event] = made_before[np.uint64(offsets[event]) - first]
    return bounds, order, sources[:made], energies[:made], centroids[:made], sizes[:made]
