"""The factory `sum_by`, which adds up the hits of each group, as add-back does."""

from typing import Annotated, Any

import awkward as ak
import numpy as np
from pydantic import Field

from daqmill.components.model.declare import factory
from daqmill.data import arrays
from daqmill.data.arrays import Layout
from daqmill.data.kernel import F64, I64
from daqmill.section import Listed

Fields = Annotated[tuple[str, ...], Listed, Field(min_length=1)]
# Integers that span less than this number their groups directly. A table of them is quick to clear.
_DIRECT_VALUES = 1 << 16


@factory(native=True, fields=("by", "field"), item_fields=lambda fields, **_: [*fields, "size"])
def sum_by(
    hits: ak.Array,
    *,
    by: Annotated[Fields, "The field or fields that the hits of a group agree in."],
    field: Annotated[Fields, "The field or fields to add up. The first ranks the hits."] = (
        "energy",
    ),
) -> ak.Array:
    """The largest hit of each group in an event, with the sum over that group, as for add-back."""
    offsets, items = arrays.flat(hits.layout)
    columns = {name: arrays.column(items, name) for name in field}
    ranks = columns[field[0]].astype(np.float64)
    group_offsets, groups, largest = _groups(offsets, *group_numbers(items, by), ranks)
    leaders = arrays.take(items, largest)
    fields = {name: leaders[name] for name in leaders.fields}
    for name, values in columns.items():
        kind = np.float64 if values.dtype.kind == "f" else np.int64
        fields[name] = np.zeros(len(largest), kind)
        np.add.at(fields[name], groups, values.astype(kind, copy=False))
    fields["size"] = np.bincount(groups, minlength=len(largest))
    return ak.Array(arrays.listed(group_offsets, arrays.records(**fields)))


def group_numbers(items: Layout, by: tuple[str, ...]) -> tuple[I64, int]:
    """A small number from 0 for each item, which those that agree in `by` share, and its limit."""
    numbers = _numbered(arrays.column(items, by[0]))
    for name in by[1:]:
        more = _numbered(arrays.column(items, name))
        numbers = _numbered(numbers * (more.max(initial=0) + 1) + more)
    return numbers, int(numbers.max(initial=0)) + 1


def _numbered(values: Any) -> I64:
    if len(values) and values.dtype.kind in "iu":
        lowest = values.min()
        if int(values.max()) - int(lowest) < _DIRECT_VALUES:
            direct: I64 = values.astype(np.int64) - lowest.astype(np.int64)
            return direct
    return np.unique(values, return_inverse=True)[1]


@arrays.for_any_type
def _groups(offsets: I64, numbers: I64, limit: int, ranks: F64) -> tuple[I64, I64, I64]:
    """The offsets of each event's groups, the group of each item, and each group's largest item."""
    group_offsets = np.zeros(len(offsets), np.int64)
    groups, largest = np.empty(len(numbers), np.int64), np.empty(len(numbers), np.int64)
    latest = np.zeros(limit, np.int64)  # by number, its latest group, counted from 1
    count = 0
    for row in range(len(offsets) - 1):
        for at in range(offsets[row], offsets[row + 1]):
            group = latest[numbers[at]] - 1
            if group < group_offsets[row]:
                group, largest[count] = count, at
                count += 1
                latest[numbers[at]] = count
            elif ranks[at] > ranks[largest[group]]:
                largest[group] = at
            groups[at] = group
        group_offsets[row + 1] = count
    return group_offsets, groups, largest[:count]
