"""Clusters of hits on adjacent channels."""

from typing import Annotated, Any

import awkward as ak
import numpy as np

from daqmill.components.model.declare import factory
from daqmill.data import arrays
from daqmill.data.kernel import I64, U64, inline
from daqmill.errors import RunError

_BLOCK = 1024  # hits that are sorted together
_MANY = 128  # hits of an event that is quicker to sort alone
_ONE, _BYTE = np.uint64(1), np.uint64(255)
_LAST = 2**63 - 1


@factory(native=True, fields=("channel", "energy"))
def clusters(
    hits: ak.Array,
    *,
    channel: Annotated[str, "The field of integers that must be adjacent."] = "channel",
    energy: Annotated[str, "The field to sum and to weight by."] = "energy",
) -> ak.Array:
    """`source`, `energy`, `centroid` and `size` of each run of channels, by source and channel."""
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
    offsets, *columns = _clusters(offsets, sources, channels, energies, zero)
    fields = dict(zip(("source", "energy", "centroid", "size"), columns, strict=True))
    return ak.Array(arrays.listed(offsets, arrays.records(**fields)))


@inline
def _radix_pass(keys: U64, out: U64, count: Any, shift: Any, places: U64) -> None:
    for digit in range(256):
        places[digit] = 0
    for i in range(count):
        places[keys[i] >> shift & _BYTE] += _ONE
    total = np.uint64(0)
    for digit in range(256):
        total, places[digit] = total + places[digit], total
    for i in range(count):
        key = keys[i]
        place = places[key >> shift & _BYTE]
        places[key >> shift & _BYTE], out[place] = place + _ONE, key


@inline
def _bits(number: Any) -> int:
    bits = 0
    while number >> bits:
        bits += 1
    return bits


@inline
def _kept(value: Any, same: int) -> Any:
    """`value` or 0. A product needs no branch, but would hand a NaN on to the next cluster."""
    return value * same if value - value == 0 or same else type(value)(0)


@arrays.for_any_type
def _clusters(offsets: I64, source: Any, channel: Any, energy: Any, zero: Any) -> Any:
    """Sorts the hits of many events at once, by channel and then by event.

    No loop runs over the hits of one event, and none branches on a hit: the processor could
    predict neither, and that would cost more than the work.
    """
    events, longest = len(offsets) - 1, _BLOCK
    for row in range(events):
        longest = max(longest, offsets[row + 1] - offsets[row])
    low, high, most = np.int64(_LAST), np.int64(-_LAST), np.int64(0)
    for at in range(np.uint64(offsets[0]), np.uint64(offsets[-1])):
        low, high = min(low, np.int64(channel[at])), max(high, np.int64(channel[at]))
        most = max(most, np.int64(source[at]))
    # A key is the hit's place on a line of all sources' channels, above its place in the block.
    width, shift = high - low + 2, np.uint64(_bits(longest))
    if (float(high) - float(low) + 2) * (most + 1) * 2.0**shift >= 2.0**62:
        raise ValueError("the channel numbers lie too far apart")
    mask, length = (_ONE << shift) - _ONE, (most + 1) * width
    top = np.int64(shift) + _bits(length - 2 if length > 2 else 0)
    room, made = offsets[-1] - offsets[0], np.uint64(0)
    bounds, places = np.zeros(events + 1, np.int64), np.empty(256, np.uint64)
    sources, sizes = np.empty(room, np.uint16), np.empty(room, np.int32)
    energies, centroids = np.empty(room, type(zero)), np.empty(room, np.float64)
    keys, spare = np.empty(longest, np.uint64), np.empty(longest, np.uint64)
    event_of, cursors = np.zeros(longest + 1, np.uint32), np.empty(_BLOCK, np.uint32)
    stop = 0
    while stop < events:
        row, first = stop, np.uint64(offsets[stop])
        while stop < min(events, row + _BLOCK) and offsets[stop + 1] - offsets[row] <= longest:
            cursors[stop - row] = offsets[stop] - offsets[row]
            event_of[cursors[stop - row]] = stop - row
            stop += 1
            if offsets[stop] - offsets[stop - 1] >= _MANY:
                break
        count, event = np.uint64(offsets[stop]) - first, np.uint32(0)
        for i in range(count):
            event_of[i] = event = max(event, event_of[i])
            line = np.int64(source[first + i]) * width + np.int64(channel[first + i]) - low
            keys[i] = np.uint64(line) << shift | i
        for bit in range(np.int64(shift), top, 8):
            _radix_pass(keys, spare, count, np.uint64(bit), places)
            keys, spare = spare, keys
        if stop - row > 1:
            for i in range(count):
                event = event_of[keys[i] & mask]
                spare[cursors[event]] = keys[i]
                cursors[event] += np.uint32(1)
            keys, spare = spare, keys
        # Each hit overwrites its cluster, so the last one leaves it whole.
        before, total, moment, size = -2, zero, zero, 0
        for i in range(count):
            at, event = first + (keys[i] & mask), event_of[i]
            line, here = np.int64(keys[i] >> shift) + event * length, np.int64(channel[at])
            same, before = int(line - before <= 1), line
            total = _kept(total, same) + energy[at]
            moment = _kept(moment, same) + energy[at] * here
            size, last = size * same + 1, made - np.uint64(same)
            bounds[np.uint64(row + 1) + event] = made = last + _ONE
            sources[last], energies[last], sizes[last] = source[at], total, size
            centroids[last] = moment / total if total != 0 else here - (size - 1) / 2
        for i in range(count + _ONE):
            event_of[i] = 0
    for row in range(events):
        bounds[row + 1] = max(bounds[row + 1], bounds[row])
    return bounds, sources[:made], energies[:made], centroids[:made], sizes[:made]
