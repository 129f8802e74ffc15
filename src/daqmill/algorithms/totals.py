"""The folder `sum`, which adds up the children of each parent."""

from typing import Any

import awkward as ak
import numpy as np

from daqmill.components.model.declare import folder
from daqmill.data import arrays
from daqmill.data.arrays import Layout
from daqmill.data.kernel import I64


@folder(native=True, fallible=False)
def totals(keys: ak.Array, **collections: ak.Array) -> ak.Array:
    """Counts `events` and the items of each collection, and sums their fields."""
    starts, stops, _ = arrays.spans(keys.layout)
    fields = {"events": stops - starts}
    for name, collection in collections.items():
        starts, stops, items = arrays.spans(collection.layout)
        if items.purelist_depth > 1:
            offsets, items = arrays.lists(items)
            starts, stops = offsets[starts], offsets[stops]
            fields[name] = stops - starts
            name = name if items.fields else f"{name}_sum"
        parts = {f"{name}_{f}": items[f] for f in items.fields if f not in ("time", "source")}
        for label, values in parts.items() if items.fields else [(name, items)]:
            if (numbers := _numbers(values)) is not None:
                zero = 0.0 if numbers.dtype.kind == "f" else 0
                fields[label] = _sums(numbers, starts, stops, zero)
    return ak.Array(arrays.records(**fields))


def _numbers(values: Layout) -> Any:
    if values.is_option:
        values = ak.fill_none(values, False, axis=0, highlevel=False)
    values = arrays.without_index(values)
    if not values.is_numpy or values.data.ndim > 1:
        return None
    return values.data.view(np.int64) if values.dtype == np.uint64 else values.data


@arrays.for_any_type
def _sums(values: Any, starts: I64, stops: I64, zero: Any) -> Any:
    """Add the items in order, so that a sum of floats is the same wherever they lie in memory."""
    sums = np.full(len(starts), zero)
    for row in range(len(starts)):
        total = zero
        for at in range(np.uint64(starts[row]), np.uint64(stops[row])):
            total += values[at]
        sums[row] = total
    return sums
