"""Links, by which the items of one collection refer to those of another in the same event.

A link is a record of an `index` within the event and a `collectionID`, as in podio. It says
nothing about other events, so it stays right when those are rejected, reordered or written.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import awkward as ak
import mmh3
import numpy as np

from daqmill.data import arrays
from daqmill.data.arrays import Layout
from daqmill.data.kernel import I64
from daqmill.errors import RunError, suggest

LINK_FIELDS = ["index", "collectionID"]
UNSET_INDEX = -2  # This is podio's index for a link that refers to nothing.


def collection_id(name: str) -> int:
    """Return the `collectionID` of a name, which is the hash that podio uses."""
    return mmh3.hash(name, signed=False)


@dataclass(frozen=True)
class Target:
    """The collection that some links are to refer to, for a batch of events."""

    id: int
    items: Layout  # the lists whose indices a component gives
    # If those hold only some of the collection's items, these lists say where each one is in it.
    places: Layout | None = None


def _with_innermost(layout: Layout, events: I64, change: Callable[[Layout, I64], Layout]) -> Layout:
    """Replace what lies within all lists. `events` has the event of each row, as `change` gets."""
    layout = arrays.without_index(layout)
    if layout.is_option and (layout.purelist_depth > 1 or layout.fields):
        present = layout.mask_as_bool(True)
        inner = _with_innermost(layout.project(), events[present], change)
        return arrays.optional(np.where(present, np.cumsum(present) - 1, -1), inner)
    if layout.purelist_depth == 1:
        return change(layout, events)
    offsets, items = arrays.flat(layout)
    inner = _with_innermost(items, np.repeat(events, np.diff(offsets)), change)
    return arrays.listed(offsets, inner)


def _positions(lists: Layout, events: I64, index: I64) -> tuple[I64, Layout]:
    """Return the items of `lists`, and where each index leads among them; -1 if it is negative."""
    if lists.is_unknown:
        lists = arrays.listed(np.zeros(1, np.int64), lists)
    starts, stops, items = arrays.spans(lists)
    positions = starts[events] + index
    if (outside := positions >= stops[events]).any():
        raise IndexError(f"a link has the index {index[outside][0]}, which its event does not have")
    return np.where(index < 0, -1, positions), items


def _indices_to_links(indices: Layout, events: I64, target: Target) -> Layout:
    def convert(numbers: Layout, events: I64) -> Layout:
        index: Any = np.empty(0, np.int64)
        if numbers.length:
            index = np.ma.asarray(ak.to_numpy(numbers))
            if index.dtype.kind not in "iu" and index.count():
                raise RunError(f"its links must be given as integers, not as {numbers.form.type}")
            index = index.astype(np.int64).filled(-1)
        lists = target.items if target.places is None else target.places
        (positions, places), is_set = _positions(lists, events, index), index >= 0
        links = np.full(len(index), UNSET_INDEX, np.int32)
        links[is_set] = index[is_set] if target.places is None else places.data[positions[is_set]]
        return arrays.records(index=links, collectionID=is_set * np.uint32(target.id))

    return _with_innermost(indices, events, convert)


def with_links(collection: Layout, field: str | None, target: Target) -> Layout:
    """Turn the indices in one field, or the collection's own items for None, into links."""

    def convert(records: Layout, events: I64) -> Layout:
        if records.is_unknown:
            return records
        if field not in records.fields:
            fix = suggest(field or "", records.fields)
            raise RunError(f"its result has no field {field!r} to hold links; {fix}")
        fields = {name: records[name] for name in records.fields}
        fields[field] = _indices_to_links(fields[field], events, target)
        return arrays.records(**fields)

    events = np.arange(collection.length)
    if field is None:
        return _indices_to_links(collection, events, target)
    return _with_innermost(collection, events, convert)


def linked(items: ak.Array, links: ak.Array, *, into: str | int | None = None) -> ak.Array:
    """Return the `items` that `links` refer to, in the shape of `links`.

    Both have a row for each event. A link that is not set gives None. Where the links of an event
    lead into several collections, `into` must give the name or the `collectionID` of `items`, and
    the links into the others give None.
    """
    if len(items) != len(links):
        raise ValueError("the items and the links must each have a row for the same events")

    def follow(records: Layout, events: I64) -> Layout:
        index, ids = np.empty((2, 0), np.int64)
        if not records.is_unknown:
            index, ids = (arrays.column(records, name).astype(np.int64) for name in LINK_FIELDS)
        if into is not None:
            index[ids != (collection_id(into) if isinstance(into, str) else into)] = -1
        elif ((np.diff(ids[index >= 0]) != 0) & (np.diff(events[index >= 0]) == 0)).any():
            raise ValueError('the links lead into several collections; name one with into="..."')
        positions, found = _positions(items.layout, events, index)
        return arrays.without_option(arrays.optional(positions, found))

    return ak.Array(_with_innermost(links.layout, np.arange(len(links)), follow))
