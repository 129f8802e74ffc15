"""A radix sort of the items of each event, for the kernels of `sort` and `clusters`.

Small events are sorted together, as one block: first by their keys, and then by their event. So no
loop runs over the items of one event, and none branches on an item. The processor could predict
neither, and its wrong guesses would cost more than the work.

A key is an unsigned 64-bit number. Its lowest bits hold the item's place in its block, and the bits
above hold the value to sort by. Items with the same value keep their order.
"""

from typing import Any, NamedTuple

import numpy as np

from daqmill.data.kernel import I64, U32, U64, inline

# The arrays of a block with this many items fit in the processor's fastest cache.
_BLOCK_ITEMS = 1024
# An event with this many items ends its block. Sorting it alone saves the pass by event.
_LARGE_EVENT_ITEMS = 128
# Each pass sorts by this many bits. With more, clearing the table of digits would cost too much.
_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS
_DIGIT_MASK = np.uint64(_DIGITS - 1)
_ONE, _TWO, _THREE, _FOUR = map(np.uint64, range(1, 5))


class Workspace(NamedTuple):
    """The arrays that one block after another is sorted in."""

    keys: U64  # The caller fills in the key of each item of the block.
    spare: U64
    event_of: U32  # for each place in the block, its event, counted from the block's first
    cursors: U32  # for each event of the block, where its next item goes
    places: U64  # for each digit, where its next item goes


@inline
def bit_length(number: Any) -> int:
    bits = 0
    while number >> bits:
        bits += 1
    return bits


@inline
def block_capacity(offsets: I64) -> int:
    """The most items in one block, for the events that `offsets` bound."""
    capacity = _BLOCK_ITEMS
    for event in range(len(offsets) - 1):
        capacity = max(capacity, offsets[event + 1] - offsets[event])
    return capacity


@inline
def workspace(capacity: int) -> Workspace:
    return Workspace(
        np.empty(capacity, np.uint64),
        np.empty(capacity, np.uint64),
        np.empty(capacity + 1, np.uint32),
        np.empty(_BLOCK_ITEMS, np.uint32),
        np.empty(_DIGITS, np.uint64),
    )


@inline
def next_block(space: Workspace, offsets: I64, first: int) -> int:
    """Begin a block with the event `first`. Returns the event before which it ends."""
    event_of, cursors, capacity = space.event_of, space.cursors, len(space.keys)
    stop, limit = first, min(len(offsets) - 1, first + _BLOCK_ITEMS)
    while stop < limit and offsets[stop + 1] - offsets[first] <= capacity:
        cursors[stop - first] = offsets[stop] - offsets[first]
        stop += 1
        if offsets[stop] - offsets[stop - 1] >= _LARGE_EVENT_ITEMS:
            break
    count = np.uint64(offsets[stop] - offsets[first])
    for at in range(count + _ONE):
        event_of[at] = 0
    if stop - first > 1:
        for event in range(stop - first):
            event_of[cursors[event]] = event
        latest = np.uint32(0)
        for at in range(count):
            event_of[at] = latest = max(latest, event_of[at])
    return stop


@inline
def sort_block(space: Workspace, events: int, count: Any, place_bits: Any, value_bits: int) -> U64:
    """Sort the first `count` keys by event and value. Returns the array that then holds them."""
    keys, spare, event_of, cursors, places = space
    for shift in range(np.int64(place_bits), np.int64(place_bits) + value_bits, _DIGIT_BITS):
        _sort_by_digit(keys, spare, count, np.uint64(shift), places)
        keys, spare = spare, keys
    if events > 1:
        place_mask = (_ONE << place_bits) - _ONE
        for at in range(count):
            event = event_of[keys[at] & place_mask]
            spare[cursors[event]] = keys[at]
            cursors[event] += np.uint32(1)
        keys = spare
    return keys


@inline
def _sort_by_digit(keys: U64, out: U64, count: Any, shift: Any, places: U64) -> None:
    for digit in range(_DIGITS):
        places[digit] = 0
    for at in range(count):
        places[keys[at] >> shift & _DIGIT_MASK] += _ONE
    total = np.uint64(0)
    for digit in range(_DIGITS):
        total, places[digit] = total + places[digit], total
    # Keys of one cluster share digits, and the processor then stalls unless it learns of several
    # places before it stores to the first.
    in_fours = count - count % _FOUR
    for at in range(np.uint64(0), in_fours, _FOUR):
        a, b, c, d = keys[at], keys[at + _ONE], keys[at + _TWO], keys[at + _THREE]
        for_a, for_b = _take_place(places, a, shift), _take_place(places, b, shift)
        for_c, for_d = _take_place(places, c, shift), _take_place(places, d, shift)
        out[for_a], out[for_b], out[for_c], out[for_d] = a, b, c, d
    for at in range(in_fours, count):
        out[_take_place(places, keys[at], shift)] = keys[at]


@inline
def _take_place(places: U64, key: Any, shift: Any) -> Any:
    digit = key >> shift & _DIGIT_MASK
    place = places[digit]
    places[digit] = place + _ONE
    return place
