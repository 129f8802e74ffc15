"""The factory `sort`, which puts the items of each event in order of some of their fields."""

from typing import Annotated, Any

import awkward as ak
import numpy as np
from pydantic import Field

from daqmill.algorithms import event_sort
from daqmill.components.model.declare import factory, same_fields
from daqmill.data import arrays
from daqmill.data.arrays import Layout
from daqmill.data.kernel import I64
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
    capacity, order = event_sort.block_capacity(offsets), None
    most_bits = 64 - capacity.bit_length()
    # Each pass keeps the order of items that agree, so the least significant bits go first.
    for values in [_as_integers(items, field) for field in reversed(by)]:
        lowest, distance = event_sort.extent(values)
        for first_bit in range(0, distance.bit_length(), most_bits):
            bits = min(distance.bit_length() - first_bit, most_bits)
            step = _sorted_order(
                offsets,
                values if order is None else values.take(order),
                np.uint64(lowest),
                np.uint64(first_bit),
                np.uint64(2**bits - 1),
                capacity,
                *event_sort.key_layout(capacity, bits),
            )
            order = step if order is None else order.take(step)
    return ak.Array(
        arrays.listed(offsets, items if order is None else arrays.indexed(order, items))
    )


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


@arrays.for_any_type
def _sorted_order(
    offsets: I64,
    values: Any,
    lowest: Any,
    first_bit: Any,
    mask: Any,
    capacity: int,
    zero_key: Any,
    place_bits: Any,
) -> I64:
    """The indices that order each event by some bits of its values' distance from the lowest."""
    order, place_mask = np.empty(len(values), np.int64), (_ONE << place_bits) - _ONE
    keys = event_sort.room_for_keys(capacity, zero_key)
    sorted_keys, stop = np.empty_like(keys), 0
    while stop < len(offsets) - 1:
        event, stop = stop, event_sort.block_end(offsets, stop, keys)
        first = np.uint64(offsets[event])
        count = np.uint64(offsets[stop]) - first
        for at in range(count):
            value = (np.uint64(values[first + at]) - lowest) >> first_bit & mask
            keys[at] = value << place_bits | at
        event_sort.sort_block(offsets, event, stop, keys, sorted_keys)
        for at in range(count):
            order[first + at] = first + (sorted_keys[at] & place_mask)
    return order
