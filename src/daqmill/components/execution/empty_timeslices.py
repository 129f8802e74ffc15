"""Timeslices without a hit of any source, which come to exist when a factory moves one there."""

from collections.abc import Mapping
from dataclasses import replace

import awkward as ak
import numpy as np

from daqmill.components.execution import inputs, joins
from daqmill.components.execution.slice_state import SliceState, layout_of
from daqmill.components.model.graph import join_column
from daqmill.components.model.nodes import (
    TIMESLICE,
    Node,
    Relation,
)
from daqmill.data import arrays
from daqmill.data.arrays import Layout
from daqmill.data.batch import Table
from daqmill.data.fragments import offsets_of
from daqmill.data.kernel import I64, Bool
from daqmill.rows import Kind


def may_hold_hits(layout: Layout) -> bool:
    """Whether a collection holds hits, or has no type yet because all its lists are empty."""
    return layout.is_unknown or (
        layout.purelist_depth == 2
        and (arrays.is_timed(layout) or arrays.spans(layout)[2].is_unknown)
    )


def add_stand_ins(state: SliceState, node: Node) -> I64:
    """Add the empty timeslices that may get a hit. Returns the rows of those that see any item."""
    keys = _within_reach(state, node)
    if not len(keys):
        return keys
    stand_in = insert(state, node, keys, {})
    table = state.tables[TIMESLICE]
    # Only physics events are siblings, and these must not be each other's.
    state.set_table(
        TIMESLICE, replace(table, kind=np.where(stand_in, np.uint8(Kind.OTHER), table.kind))
    )
    rows, sees = np.flatnonzero(stand_in), np.zeros(len(keys), np.bool_)
    for wanted in node.inputs.values():
        if wanted.relation is Relation.SIBLINGS:
            starts, stops, _ = arrays.spans(inputs.gather(state, node, wanted, rows))
            sees |= stops > starts
    return rows[sees]


def _within_reach(state: SliceState, node: Node) -> I64:
    """The keys of the empty timeslices within the node's reach of a timeslice that exists."""
    grid, batch = state.graph.config.build.grid, state.batch
    cells, steps = state.tables[TIMESLICE].key // grid, -(-node.reach // grid)
    if not len(cells):
        return cells
    # Each gap between timeslices is entered from both sides, and no cell is taken twice.
    after_stops = np.minimum(cells + 1 + steps, np.append(cells[1:], cells[-1] + 1 + steps))
    before_starts = np.maximum(cells - steps, np.append(cells[0] - steps, after_stops[:-1]))
    ranges = np.stack([before_starts, cells, cells + 1, after_stops], axis=1).reshape(-1, 2)
    needed = inputs.shifted(np.array([batch.start]), -node.margin)[0] // grid
    until = inputs.shifted(np.array([batch.end]), node.margin)[0] // grid
    starts, stops = ranges.clip(needed, until).T
    offsets = offsets_of(stops - starts)
    keys: I64 = (np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], stops - starts)) * grid
    return keys


def holding_hits(made: Mapping[str, Layout], keys: I64, length: int) -> Bool:
    """Which of the timeslices at `keys` were given an item whose time lies within them."""
    holding = np.zeros(len(keys), np.bool_)
    for layout in filter(arrays.is_timed, made.values()):
        offsets, items = arrays.flat(layout)
        rows = np.repeat(np.arange(len(keys)), np.diff(offsets))
        since = arrays.column(items, "time") - keys[rows]
        holding[rows[(since >= 0) & (since < length)]] = True
    return holding


def insert(state: SliceState, node: Node, keys: I64, made: Mapping[str, Layout]) -> Bool:
    """Add timeslices that have only the collections `made`, and say which rows they became."""
    old, built = state.tables[TIMESLICE], state.counts.built(TIMESLICE)
    places = np.searchsorted(old.key, keys)
    order = np.insert(np.arange(len(old)), places, len(old) + np.arange(len(keys)))
    new = order >= len(old)
    before, through = np.searchsorted(keys, [state.batch.start, state.batch.end]).tolist()

    # Timeslices that have left the table keep their numbers, so entries are moved, not counted.
    following = np.append(old.entry, max(built, old.entry.max(initial=0) + 1))[places]
    following[:before] = following[:before].clip(max=0)
    following[before:through] = following[before:through].clip(0, built)
    following[through:] = following[through:].clip(min=built)
    entry = np.concatenate([old.entry, following])[order] + offsets_of(new)[:-1] - before

    collections = {}
    for name, collection in old.collections.items():
        layout = layout_of(collection)
        if name in made:
            layout = arrays.take(arrays.joined([layout, made[name]]), order)
        elif name in map(join_column, state.graph.levels):
            layout = joins.parent_keys(layout, ~new)
        else:
            layout = arrays.padded(layout, ~new)
        collections[name] = ak.Array(layout)
    table = Table.of(
        np.insert(old.key, places, keys),
        len(state.graph.config.sources),
        entry=entry,
        collections=collections,
    )
    for column in "kind", "flags", "missing", "fired", "accepted":
        getattr(table, column)[~new] = getattr(old, column)
    if len(old):  # Their hits come from the nearest timeslice, so they lack the same sources.
        earlier, later = np.maximum(places - 1, 0), np.minimum(places, len(old) - 1)
        nearest = np.where(keys - old.key[earlier] <= old.key[later] - keys, earlier, later)
        table.missing[new] = old.missing[nearest]
    table.accepted[new] = not node.after_decision  # No trigger has fired on them.
    state.set_table(TIMESLICE, table)
    for name in state.levels_below(TIMESLICE):
        below = state.tables[name]
        parents = entry[~new][np.searchsorted(old.entry, below.parents[TIMESLICE])]
        state.set_table(name, replace(below, parents={**below.parents, TIMESLICE: parents}))
    counts = state.counts.level(TIMESLICE)
    counts.built += through - before
    incomplete = table.missing[new][before:through].any(axis=1)
    counts.incomplete = (counts.incomplete or 0) + int(np.count_nonzero(incomplete))
    return new
