"""The factory `suppress`, which drops the hits of each detector whose own shield has fired."""

from typing import Annotated

import awkward as ak
import numpy as np

from daqmill.algorithms.groups import Fields, group_numbers
from daqmill.components.model.declare import factory, same_fields
from daqmill.data import arrays
from daqmill.data.fragments import offsets_of
from daqmill.data.kernel import I64, Bool


@factory(native=True, fields=("by", "shield"), item_fields=same_fields)
def suppress(
    hits: ak.Array,
    *,
    by: Annotated[Fields, "The field or fields that a detector and its shield agree in."],
    shield: Annotated[str, "The field that is not 0 for the hits of shields."] = "shield",
) -> ak.Array:
    """The hits of an event, without those of shields and of the detectors inside those shields."""
    offsets, items = arrays.flat(hits.layout)
    kept = _unshielded(offsets, *group_numbers(items, by), arrays.column(items, shield) != 0)
    remaining = arrays.take(items, np.flatnonzero(kept))
    return ak.Array(arrays.listed(offsets_of(kept)[offsets], remaining))


@arrays.for_any_type
def _unshielded(offsets: I64, numbers: I64, limit: int, is_shield: Bool) -> Bool:
    kept = np.empty(len(numbers), np.bool_)
    fired = np.zeros(limit, np.int64)  # by number, its latest event, counted from 1
    for row in range(len(offsets) - 1):
        for at in range(offsets[row], offsets[row + 1]):
            if is_shield[at]:
                fired[numbers[at]] = row + 1
        for at in range(offsets[row], offsets[row + 1]):
            kept[at] = fired[numbers[at]] != row + 1
    return kept
