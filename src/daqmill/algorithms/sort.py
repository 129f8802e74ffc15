"""The factory `sort`, which puts the items of each event in order of some of their fields."""

from collections.abc import Iterator
from typing import Annotated, Any

import awkward as ak
import numpy as np
from pydantic import Field

from daqmill.algorithms import radix
from daqmill.components.model.declare import factory, same_fields
from daqmill.data import arrays
from daqmill.data.arrays import Layout
from daqmill.data.kernel import I64, U64
from daqmill.errors import RunError
from daqmill.section import Listed

_ONE = np.uint64(1)


@factory(native=True, fields=("by",), item_fields=same_fields)
def sort(
    hits: ak.Array,
    *,
    by: Annotated[
        tuple[str, ...],
        Field(min_length=1),
        Listed,
        "A field, or several: the first decides first.",
    ],
) -> ak.Array:
    """The items of each event, in rising order of one or more fields.

    Items that agree in these fields keep their order, and NaN comes last.
    """
    offsets, items = arrays.flat(hits.layout)
    capacity, order = _block_capacity(offsets), None
    columns = [_as_integers(items, field) for field in by]
    for values, bits in _packed(columns, 64 - capacity.bit_length()):
        step = _sorted_order(offsets, values if order is None else values[order], bits, capacity)
        order = step if order is None else order[step]
    return ak.Array(arrays.listed(offsets, items if order is None else _taken(items, order)))


def _as_integers(items: Layout, field: str) -> Any:
    """Integers that are in the same order as the values of a field."""
    is_list = field in items.fields and items[field].purelist_depth > 1
    if is_list or (values := arrays.column(items, field)).dtype.kind not in "biuf":
        raise RunError(f"it cannot sort by {field!r}, because that is not one number for each item")
    if values.dtype.kind != "f":
        return values.view(np.uint8) if values.dtype.kind == "b" else values
    # Adding 0 turns -0.0 into 0.0. The bits of negative floats are in the reverse order.
    bits = np.where(np.isnan(values), np.nan, values.astype(np.float64) + 0.0).view(np.int64)
    return np.where(bits < 0, bits ^ np.iinfo(np.int64).max, bits)


def _packed(columns: list[Any], most_bits: int) -> Iterator[tuple[U64, int]]:
    """Pack the bits in which the items differ into as few arrays as possible, most often one.

    Each array comes with its number of bits. Sorting by one after the other sorts by all columns.
    """
    packed, used = np.empty(0, np.uint64), 0
    for values in reversed(columns):
        lowest, distance = _extent(values)
        bits, done = distance.bit_length(), 0
        while done < bits:
            count = min(bits - done, most_bits - used)
            part = _bit_field(values, np.uint64(lowest), done, count)
            packed = packed | part << np.uint64(used) if used else part
            done, used = done + count, used + count
            if used == most_bits:
                yield packed, used
                used = 0
    if used:
        yield packed, used


def _taken(items: Layout, order: I64) -> Layout:
    """The items in this order. For plain numbers, a kernel is quicker than Awkward."""
    if items.is_record:
        fields = [_taken(items.content(name), order) for name in items.fields]
        return items.copy(contents=fields, length=len(order))
    if items.is_numpy and items.data.ndim == 1 and items.dtype.char in "?bBhHiIlLqQfd":
        return items.copy(data=_gathered(items.data, order))
    return arrays.take(items, order)


@arrays.for_any_type
def _gathered(values: Any, order: I64) -> Any:
    gathered = np.empty(len(order), values.dtype)
    for at in range(np.uint64(len(order))):
        gathered[at] = values[np.uint64(order[at])]
    return gathered


@arrays.for_any_type
def _extent(values: Any) -> tuple[Any, Any]:
    """The lowest of some integers, modulo 2**64, and the distance from it to the highest."""
    if not len(values):
        return np.uint64(0), np.uint64(0)
    low = high = values[0]
    for at in range(np.uint64(len(values))):
        low, high = min(low, values[at]), max(high, values[at])
    return np.uint64(low), np.uint64(high) - np.uint64(low)


@arrays.for_any_type
def _bit_field(values: Any, lowest: Any, first_bit: int, bits: int) -> U64:
    """Some of the bits of each value's distance from the lowest."""
    shift, mask = np.uint64(first_bit), (_ONE << np.uint64(bits)) - _ONE
    field = np.empty(len(values), np.uint64)
    for at in range(np.uint64(len(values))):
        field[at] = (np.uint64(values[at]) - lowest) >> shift & mask
    return field


@arrays.for_any_type
def _block_capacity(offsets: I64) -> int:
    return radix.block_capacity(offsets)


@arrays.for_any_type
def _sorted_order(offsets: I64, values: U64, bits: int, capacity: int) -> I64:
    """The indices that put the `values` of each event in order. `offsets` begin with 0."""
    order, space = np.empty(len(values), np.int64), radix.workspace(capacity)
    place_bits = np.uint64(radix.bit_length(capacity))
    place_mask, stop = (_ONE << place_bits) - _ONE, 0
    while stop < len(offsets) - 1:
        event, stop = stop, radix.next_block(space, offsets, stop)
        first = np.uint64(offsets[event])
        count, keys = np.uint64(offsets[stop]) - first, space.keys
        for at in range(count):
            keys[at] = values[first + at] << place_bits | at
        keys = radix.sort_block(space, stop - event, count, place_bits, bits)
        for at in range(count):
            order[first + at] = first + (keys[at] & place_mask)
    return order
