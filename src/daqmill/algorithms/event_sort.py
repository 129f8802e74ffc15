"""Sorts the items of each event, for the kernels of `sort` and `clusters`.

The events are taken in blocks that fit in the processor's fastest cache. A kernel makes the keys of
a whole block in one loop, and reads the sorted keys in another. A loop over the items of one event
would cost more, because the processor cannot guess where it ends.

A key's lowest bits hold the item's place in its block, and the bits above hold the value to sort
by. So items with the same value keep their order.
"""

from typing import Any

import numpy as np

from daqmill.data import arrays
from daqmill.data.kernel import I64, inline
from daqmill.data.sorting_network import LANES, sort_range

_BLOCK_ITEMS = 1024


@arrays.for_any_type
def block_capacity(offsets: I64) -> int:
    """The most items in one block, for the events that `offsets` bound."""
    capacity = _BLOCK_ITEMS
    for event in range(len(offsets) - 1):
        capacity = max(capacity, offsets[event + 1] - offsets[event])
    return capacity


def key_layout(capacity: int, value_bits: int) -> tuple[Any, np.uint64]:
    """A zero of the keys' type, and the number of bits that hold a place.

    Keys have 32 bits if that is enough, since a vector holds twice as many of those.
    """
    place_bits = capacity.bit_length()
    return np.uint32(0) if place_bits + value_bits <= 32 else np.uint64(0), np.uint64(place_bits)


@arrays.for_any_type
def extent(values: Any) -> tuple[Any, Any]:
    """The lowest of some integers, modulo 2**64, and the distance from it to the highest."""
    if not len(values):
        return np.uint64(0), np.uint64(0)
    low = high = values[0]
    for at in range(np.uint64(len(values))):
        low, high = min(low, values[at]), max(high, values[at])
    return np.uint64(low), np.uint64(high) - np.uint64(low)


@inline
def room_for_keys(capacity: int, zero_key: Any) -> Any:
    return np.full(capacity + LANES, zero_key)


@inline
def block_end(offsets: I64, first: int, keys: Any) -> int:
    """The event before which the block ends that begins with the event `first`."""
    stop, last = first + 1, offsets[first] + len(keys) - LANES
    while stop < len(offsets) - 1 and offsets[stop + 1] <= last:
        stop += 1
    return stop


@inline
def sort_block(offsets: I64, first: int, stop: int, keys: Any, sorted_keys: Any) -> None:
    for event in range(first, stop):
        start = offsets[event]
        sort_range(keys, sorted_keys, start - offsets[first], offsets[event + 1] - start)
