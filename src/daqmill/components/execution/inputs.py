"""Gathers the inputs of a node, each with one row for each event that the node is called on."""

from typing import Any

import numpy as np

from daqmill.components.execution.per_event import item_blocks
from daqmill.components.execution.slice_state import SliceState, layout_of
from daqmill.components.model.graph import IDENTITY, UNTIL, join_column
from daqmill.components.model.nodes import (
    RUN,
    TIMESLICE,
    ComponentNode,
    FolderNode,
    Input,
    Node,
    Relation,
    UnfolderNode,
)
from daqmill.components.model.randomness import mix_bits
from daqmill.data import arrays
from daqmill.data.arrays import Layout
from daqmill.data.batch import Batch, Table
from daqmill.data.fragments import Fragments, offsets_of
from daqmill.data.kernel import I64, U64, Bool
from daqmill.errors import RunError
from daqmill.rows import END, PHYSICS, START

# Some rows of a table, as a range or by their indices.
Picked = slice | I64


def picked(mask: Bool) -> Picked:
    """The rows that `mask` marks: as a slice if they lie together, which copies nothing."""
    count = int(np.count_nonzero(mask))
    first = int(mask.argmax()) if count else 0
    together = mask[first : first + count].all()
    return slice(first, first + count) if together else np.flatnonzero(mask)


def shifted(keys: I64, by: int) -> I64:
    """`keys + by`, but never beyond START or END."""
    moved: I64 = np.minimum(keys, END - by) if by > 0 else np.maximum(keys, START - by)
    return moved + by


def _internal_column(table: Table, name: str) -> Any:
    """A collection of numbers for internal use, as a NumPy array."""
    return np.asarray(layout_of(table.collections[name]).data)


def identity(table: Table) -> U64:
    """A hash that tells each event from all others of its level, however the run is cut up."""
    if IDENTITY in table.collections:
        return np.asarray(_internal_column(table, IDENTITY))
    return mix_bits(table.key.astype(np.uint64))


def bounds(state: SliceState, level: str, rows: Picked) -> tuple[I64, I64]:
    """The keys that each timeslice or interval covers. Other events have no bounds."""
    table = state.tables[level]
    key = table.key[rows]
    if level == TIMESLICE:
        return key, shifted(key, state.graph.config.build.timeslice)
    if UNTIL in table.collections:
        return key, _internal_column(table, UNTIL)[rows]
    return np.broadcast_to(START, len(key)), np.broadcast_to(END, len(key))


def gather(state: SliceState, node: Node, wanted: Input, rows: Picked) -> Layout:
    """One input, for some rows of the node's level."""
    gatherers = {
        Relation.OWN: values,
        Relation.PARENT: _parent,
        Relation.TIMESLICES_IN_REACH: _timeslices_in_reach,
        Relation.CHILDREN: _children,
        Relation.SIBLINGS: _siblings,
    }
    return gatherers[wanted.relation](state, node, wanted, rows)


def values(state: SliceState, node: Node, wanted: Input, rows: Picked) -> Layout:
    """An input, for some rows of the level that holds it."""
    table, sources = state.tables[wanted.level], state.graph.config.sources
    if wanted.name == "keys":
        return _keys(state, wanted.level, rows)
    if wanted.name == "missing":
        bits = np.unpackbits(table.missing[rows], axis=1, bitorder="little").view(np.bool_)
        return arrays.records(**{name: bits[:, at].copy() for at, name in enumerate(sources)})
    collection = table.collections[wanted.name]
    if isinstance(collection, Fragments):
        if not isinstance(rows, slice) or rows != slice(0, len(table)):
            collection = collection[rows]
        if wanted.source is not None:
            collection = collection.where(collection.rows["source"] == wanted.source)
        layout = layout_of(collection)
    else:
        layout = arrays.without_option(arrays.take(collection.layout, rows))
        if wanted.source is not None and not layout.is_unknown:
            offsets, items = arrays.lists(layout)
            mine = arrays.column(items, "source") == wanted.source
            items = arrays.take(items, np.flatnonzero(mine))
            layout = arrays.listed(offsets_of(mine)[offsets], items)
    if takes_blocks(node) and wanted.relation is Relation.OWN and item_blocks.fits(layout):
        return layout
    widen = isinstance(node, ComponentNode) and not node.code.declared.native
    return arrays.for_users(layout, widen=widen)


def takes_blocks(node: Node) -> bool:
    """Whether its loop widens lists itself. An unfolder's lists also become its children's."""
    is_compiled = isinstance(node, ComponentNode) and node.code.declared.compiled
    return is_compiled and not isinstance(node, UnfolderNode)


def run_field(batch: Batch, rows: int) -> dict[str, I64]:
    """The field `run` of `keys`. If the number is unclear, only code that reads it must fail."""
    return {} if batch.run is None else {"run": np.broadcast_to(batch.run, rows)}


def _keys(state: SliceState, level: str, rows: Picked) -> Layout:
    table = state.tables[level]
    key = table.key[rows]
    start, end = bounds(state, level, rows)
    fields = {**run_field(state.batch, len(key)), "key": key}
    if table.parents:  # At the top level it would count from the start of the slice.
        fields["index"] = table.index[rows]
    return arrays.for_users(arrays.records(**fields, start=start, end=end), widen=False)


def _parent(state: SliceState, node: Node, wanted: Input, rows: Picked) -> Layout:
    table, parents = state.tables[node.level], state.tables[wanted.level]
    everything = values(state, node, wanted, slice(0, len(parents)))
    if wanted.level in table.parents:
        at = np.searchsorted(parents.entry, table.parents[wanted.level][rows])
        return arrays.take(everything, at)
    key = table.key[rows]
    if wanted.level == RUN:
        return arrays.take(everything, np.zeros(len(key), np.int64))
    joined = join_column(wanted.level) in table.collections
    if joined:
        key = _internal_column(table, join_column(wanted.level))[rows]
    at = np.searchsorted(parents.key, key, "right") - 1
    # The last item serves for "no interval", which is -1.
    until = parents.key + 1 if joined else _internal_column(parents, UNTIL)
    return arrays.optional(np.where(key < np.append(until, START)[at], at, -1), everything)


def _timeslices_in_reach(state: SliceState, node: Node, wanted: Input, rows: Picked) -> Layout:
    """For each event, the hits within reach. Items without a time come by whole timeslices."""
    parents, key = state.tables[TIMESLICE], state.tables[node.level].key[rows]
    everything = values(state, node, wanted, slice(0, len(parents)))
    if everything.purelist_depth == 1:
        return _parent(state, node, wanted, rows)  # It is the one value of the own timeslice.
    offsets, items = arrays.flat(everything)
    low, high = shifted(key, -node.reach), shifted(key, node.reach)
    start, end = bounds(state, TIMESLICE, slice(None))
    if not arrays.is_timed(everything):
        first, stop = np.searchsorted(end, low, "right"), np.searchsorted(start, high, "right")
        return arrays.spanned(offsets[first], offsets[stop], items)
    time = arrays.column(items, "time")
    if state.graph.maker(wanted):
        _check_inside(wanted.name, time, offsets, start, end)
    if (time[1:] < time[:-1]).any():
        order = np.argsort(time, kind="stable")
        time, items = time[order], arrays.take(items, order)
    return arrays.spanned(np.searchsorted(time, low), np.searchsorted(time, high, "right"), items)


def _children(state: SliceState, node: Node, wanted: Input, rows: Picked) -> Layout:
    entry = state.tables[node.level].entry
    chosen = picked(state.selected(wanted.level, node.select))
    parents = state.tables[wanted.level].parents[node.level][chosen]
    first, last = _rows_in_reach(state, node, rows)
    items = values(state, node, wanted, chosen)
    starts = np.searchsorted(parents, entry[first])
    stops = np.searchsorted(parents, entry[last - 1], "right")
    if len(starts) and np.array_equal(starts[1:], stops[:-1]):
        return arrays.listed(np.append(starts, stops[-1]), items)
    return arrays.spanned(starts, stops, items)


def _rows_in_reach(
    state: SliceState, node: Node, rows: Picked, key: I64 | None = None
) -> tuple[I64, I64]:
    """For each of `rows`, the range of rows (or of `key`) that lie within the node's reach."""
    table = state.tables[node.level]
    if not node.reach:
        at = np.arange(len(table))[rows]
        return at, at + 1
    reach = node.reach + (state.graph.config.build.timeslice - 1 if node.level == TIMESLICE else 0)
    key, mine = table.key if key is None else key, table.key[rows]
    first = np.searchsorted(key, shifted(mine, -reach))
    return first, np.searchsorted(key, shifted(mine, reach), "right")


def _siblings(state: SliceState, node: Node, wanted: Input, rows: Picked) -> Layout:
    table = state.tables[node.level]
    physics = picked(table.kind == PHYSICS)
    everything = values(state, node, wanted, physics)
    first, last = _rows_in_reach(state, node, rows, table.key[physics])
    if everything.purelist_depth == 1:
        return arrays.spanned(first, last, everything)
    offsets, items = arrays.lists(everything)
    starts, stops = offsets[first], offsets[last]
    changes_level = isinstance(node, UnfolderNode | FolderNode)
    derived = state.graph.maker(wanted) is not None
    if node.level == TIMESLICE and "time" in items.fields and (changes_level or not derived):
        time = arrays.column(items, "time")
        if derived:
            _check_order(wanted.name, time, offsets, *bounds(state, node.level, physics))
        start, end = bounds(state, node.level, rows)
        starts = arrays.search(time, starts, stops, shifted(start, -node.reach))
        stops = arrays.search(time, starts, stops, shifted(end, node.reach))
    return arrays.spanned(starts, stops, items)


def _check_order(name: str, time: I64, offsets: I64, start: I64, end: I64) -> None:
    _check_inside(name, time, offsets, start, end)
    time = time[offsets[0] : offsets[-1]]
    if (time[1:] < time[:-1]).any():
        raise RunError(f"the times of {name!r} must be in order; sort them after changing them")


def _check_inside(name: str, time: I64, offsets: I64, start: I64, end: I64) -> None:
    time, counts = time[offsets[0] : offsets[-1]], np.diff(offsets)
    if not ((time >= np.repeat(start, counts)) & (time < np.repeat(end, counts))).all():
        raise RunError(
            f"the times of {name!r} must be within their timeslice; shift a source with its "
            "`offset`, or give the factory a `reach` as long as its largest shift, and return the "
            "hits from `keys.start` up to `keys.end`"
        )
