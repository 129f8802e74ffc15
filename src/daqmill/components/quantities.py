"""Quantities, such as `hits.energy`, and how those of one histogram or gate are paired up."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import awkward as ak
import numpy as np

from daqmill.data import arrays
from daqmill.data.fragments import offsets_of
from daqmill.data.kernel import F64, I64, Bool
from daqmill.errors import RunError, suggest

# Pairs grow as the square of the hits. This many take about 100 MB while they are counted.
_PAIRS_AT_ONCE = 1 << 20

UNPAIRED = (
    "its quantities do not pair up; take fields of one collection, or for x and y of two sources, "
    "or quantities that have one number an event"
)
# This column holds the row of each entry's event.
EVENT = "event"
# A table of entries, as a flat array for each quantity.
Columns: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Quantity:
    """An input, and the fields within it that lead to numbers."""

    text: str  # as the configuration spells it
    path: tuple[str, ...]
    level: str
    collection: str
    sources: frozenset[int]  # those whose items the input has, as far as that is known

    def numbers(self, values: ak.Array, words: Sequence[str] = ()) -> ak.Array:
        """The quantity's values, given those of its input. Raises RunError.

        With `words` the values must be text, and each gives its place among those, or else -1.
        """
        if not values.fields and str(values.type).endswith("unknown"):
            # Python code gave only empty lists, or only None.
            return ak.Array(arrays.optional(np.full(len(values), -1), ak.to_layout(np.empty(0))))
        for field in self.path:
            if field not in values.fields:
                fix = suggest(field, values.fields)
                raise RunError(f"{self.text!r}: no field {field!r}; {fix}")
            values = values[field]
        if values.fields:
            fields = ", ".join(values.fields)
            raise RunError(f"{self.text!r} has several fields; name one of {fields}")
        if (is_text := str(values.type).rstrip("]").endswith("string")) != bool(words):
            found, needed = ("text", "numbers") if is_text else ("not text", "words")
            raise RunError(f"{self.text!r} is {found}, and {needed} are needed")
        if words:
            places = ak.str.index_in(values, words)
            return ak.fill_none(places, -1, axis=places.ndim - 1)
        return values

    def has_items_of(self, other: "Quantity") -> bool:
        """Whether both are fields of the same items."""
        mine = self.level, self.collection, self.sources
        return mine == (other.level, other.collection, other.sources)


def of_two_sources(x: Quantity, y: Quantity | None) -> bool:
    """Whether x and y are of one source each, and not of the same."""
    return y is not None and len(x.sources) == len(y.sources) == 1 and x.sources != y.sources


def side_by_side(values: Mapping[str, ak.Array], with_event: bool) -> tuple[Columns, Bool]:
    """Pair the quantities item by item. One that has one number an event goes with each item.

    Returns the entries that hold no None, and a mask of the events whose lists differ in length.
    Those events have no entries.
    """
    events = len(next(iter(values.values())))
    unpaired, quantities = np.zeros(events, np.bool_), list(values.values())
    if with_event:
        quantities.append(ak.Array(np.arange(events)))
    if len(quantities) > 1:
        quantities = [ak.from_regular(each, axis=None) for each in quantities]
        for axis in range(1, max(each.ndim for each in quantities)):
            same = _same_lengths([each for each in quantities if each.ndim > axis], axis)
            if not same.all():
                unpaired[np.flatnonzero(~unpaired)[~same]] = True
                quantities = [each[same] for each in quantities]
        quantities = ak.broadcast_arrays(*quantities)
    columns: Columns = {
        name: _as_floats(_flat(each)) for name, each in zip(values, quantities, strict=False)
    }
    if with_event:
        columns[EVENT] = _flat(quantities[-1])
    return columns, unpaired


def _same_lengths(quantities: list[ak.Array], axis: int) -> Bool:
    """For each event, whether all lists at one depth are as long in each quantity."""
    found = np.ones(len(quantities[0]), np.bool_)
    for other in quantities[1:]:
        same = ak.num(quantities[0], axis) == ak.num(other, axis)
        while same.ndim > 1:
            same = ak.all(same, axis=-1)
        found &= ak.to_numpy(ak.fill_none(same, True))
    return found


def _flat(values: ak.Array) -> Any:
    if values.layout.is_numpy:
        return values.layout.data.ravel()
    return ak.to_numpy(arrays.without_index(ak.flatten(values, axis=None, highlevel=False)))


def _as_floats(values: Any) -> F64:
    found: F64 = values.astype(np.float64, casting="same_kind", copy=False)
    return found


def all_pairs(first: I64, second: I64, events: int) -> Iterator[tuple[I64, I64]]:
    """The places of all pairs of one event, given the event of each item of two tables.

    They come in the order of the events, and a limited number at a time.
    """
    offsets = offsets_of(np.bincount(second, minlength=events))
    partners = np.diff(offsets)[first]
    before, start = offsets_of(partners), 0
    while start < len(first):
        fitting = int(np.searchsorted(before, before[start] + _PAIRS_AT_ONCE, "right")) - 1
        stop = max(fitting, start + 1)
        counts = partners[start:stop]
        shifts = np.repeat(offsets[first[start:stop]] - before[start:stop], counts)
        yield (
            np.repeat(np.arange(start, stop), counts),
            np.arange(before[start], before[stop]) + shifts,
        )
        start = stop


def taken(columns: Columns, rows: I64 | Bool) -> Columns:
    return {name: values[rows] for name, values in columns.items()}


def across_sources(
    first: Mapping[str, ak.Array], second: Mapping[str, ak.Array]
) -> tuple[Iterator[Columns], Bool]:
    """The same as `side_by_side`, but each item of `first` goes with each item of `second`."""
    (a, unpaired_a), (b, unpaired_b) = side_by_side(first, True), side_by_side(second, True)
    pairs = all_pairs(a[EVENT], b[EVENT], len(unpaired_a))
    return (taken(a, i) | taken(b, j) for i, j in pairs), unpaired_a | unpaired_b
