"""Gathers what a node asks for, with one row for each event that it is called on."""

from typing import Any

import numpy as np

from daqmill.components.execution.slice_state import SliceState, layout_of
from daqmill.components.model.graph import IDENTITY, RUN, TIMESLICE, UNTIL, Input, Node, link
from daqmill.components.model.randomness import mixed
from daqmill.data import arrays
from daqmill.data.arrays import Layout
from daqmill.data.batch import Batch, Table
from daqmill.data.fragments import Fragments, offsets_of
from daqmill.data.kernel import I64, U64, Bool
from daqmill.errors import RunError
from daqmill.rows import END, PHYSICS, START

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


def internal(table: Table, name: str) -> Any:
    return np.asarray(layout_of(table.collections[name]).data)


def identity(table: Table) -> U64:
    """A hash that tells each event from all others of its level, however the run is cut up."""
    if IDENTITY in table.collections:
        return np.asarray(internal(table, IDENTITY))
    return mixed(table.key.astype(np.uint64))


def bounds(work: SliceState, level: str, rows: Picked) -> tuple[I64, I64]:
    """The keys that each timeslice or interval covers. Other events have no bounds."""
    table = work.tables[level]
    key = table.key[rows]
    if level == TIMESLICE:
        return key, shifted(key, work.graph.config.build.timeslice)
    if UNTIL in table.collections:
        return key, internal(table, UNTIL)[rows]
    return np.broadcast_to(START, len(key)), np.broadcast_to(END, len(key))


def gather(work: SliceState, node: Node, wanted: Input, rows: Picked) -> Layout:
    if wanted.relation == "own":
        return values(work, node, wanted, rows)
    gatherers = {
        "parent": _parent,
        "parents": _parents,
        "children": _children,
        "siblings": _siblings,
    }
    return gatherers[wanted.relation](work, node, wanted, rows)


def values(work: SliceState, node: Node, wanted: Input, rows: Picked) -> Layout:
    """Of some rows of the input's own level."""
    table, sources = work.tables[wanted.level], work.graph.config.sources
    if wanted.name == "keys":
        return _keys(work, wanted.level, rows)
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
        layout = arrays.certain(arrays.take(collection.layout, rows))
        if wanted.source is not None and not layout.is_unknown:
            offsets, items = arrays.lists(layout)
            mine = arrays.column(items, "source") == wanted.source
            items = arrays.take(items, np.flatnonzero(mine))
            layout = arrays.listed(offsets_of(mine)[offsets], items)
    return arrays.for_users(layout, widen=bool(node.code and not node.code.declared.native))


def run_field(batch: Batch, rows: int) -> dict[str, I64]:
    """`keys` lacks it where the run number is unclear, so that only code that reads it fails."""
    return {} if batch.run is None else {"run": np.broadcast_to(batch.run, rows)}


def _keys(work: SliceState, level: str, rows: Picked) -> Layout:
    table = work.tables[level]
    key = table.key[rows]
    start, end = bounds(work, level, rows)
    fields = {**run_field(work.batch, len(key)), "key": key}
    if table.parents:  # at the top it would count from the start of the slice
        fields["index"] = table.index[rows]
    return arrays.for_users(arrays.records(**fields, start=start, end=end), widen=False)


def _parent(work: SliceState, node: Node, wanted: Input, rows: Picked) -> Layout:
    table, parents = work.tables[node.level], work.tables[wanted.level]
    everything = values(work, node, wanted, slice(0, len(parents)))
    if wanted.level in table.parents:
        at = np.searchsorted(parents.entry, table.parents[wanted.level][rows])
        return arrays.take(everything, at)
    key = table.key[rows]
    if wanted.level == RUN:
        return arrays.take(everything, np.zeros(len(key), np.int64))
    joined = link(wanted.level) in table.collections
    if joined:
        key = internal(table, link(wanted.level))[rows]
    at = np.searchsorted(parents.key, key, "right") - 1
    # The last item serves for "no interval", which is -1.
    until = parents.key + 1 if joined else internal(parents, UNTIL)
    return arrays.optional(np.where(key < np.append(until, START)[at], at, -1), everything)


def _parents(work: SliceState, node: Node, wanted: Input, rows: Picked) -> Layout:
    """The hits within reach of each event; of other lists, the items of whole timeslices."""
    parents, key = work.tables[TIMESLICE], work.tables[node.level].key[rows]
    everything = values(work, node, wanted, slice(0, len(parents)))
    if everything.purelist_depth == 1:
        return _parent(work, node, wanted, rows)  # one value, which is that of the own timeslice
    offsets, items = arrays.flat(everything)
    low, high = shifted(key, -node.reach), shifted(key, node.reach)
    start, end = bounds(work, TIMESLICE, slice(None))
    if not arrays.is_timed(everything):
        first, stop = np.searchsorted(end, low, "right"), np.searchsorted(start, high, "right")
        return arrays.spanned(offsets[first], offsets[stop], items)
    time = arrays.column(items, "time")
    if work.graph.maker(wanted):
        _check_inside(wanted.name, time, offsets, start, end)
    if (time[1:] < time[:-1]).any():
        order = np.argsort(time, kind="stable")
        time, items = time[order], arrays.take(items, order)
    return arrays.spanned(np.searchsorted(time, low), np.searchsorted(time, high, "right"), items)


def _children(work: SliceState, node: Node, wanted: Input, rows: Picked) -> Layout:
    entry = work.tables[node.level].entry
    chosen = picked(work.selected(wanted.level, node.section.select))
    parents = work.tables[wanted.level].parents[node.level][chosen]
    first, last = _near(work, node, rows)
    items = values(work, node, wanted, chosen)
    starts = np.searchsorted(parents, entry[first])
    stops = np.searchsorted(parents, entry[last - 1], "right")
    if len(starts) and np.array_equal(starts[1:], stops[:-1]):
        return arrays.listed(np.append(starts, stops[-1]), items)
    return arrays.spanned(starts, stops, items)


def _near(work: SliceState, node: Node, rows: Picked, key: I64 | None = None) -> tuple[I64, I64]:
    """For each of `rows`, the range of rows (or of `key`) that lie within the node's reach."""
    table = work.tables[node.level]
    if not node.reach:
        at = np.arange(len(table))[rows]
        return at, at + 1
    reach = node.reach + (work.graph.config.build.timeslice - 1 if node.level == TIMESLICE else 0)
    key, mine = table.key if key is None else key, table.key[rows]
    first = np.searchsorted(key, shifted(mine, -reach))
    return first, np.searchsorted(key, shifted(mine, reach), "right")


def _siblings(work: SliceState, node: Node, wanted: Input, rows: Picked) -> Layout:
    table = work.tables[node.level]
    physics = picked(table.kind == PHYSICS)
    everything = values(work, node, wanted, physics)
    first, last = _near(work, node, rows, table.key[physics])
    if everything.purelist_depth == 1:
        return arrays.spanned(first, last, everything)
    offsets, items = arrays.lists(everything)
    starts, stops = offsets[first], offsets[last]
    derived = work.graph.maker(wanted) is not None
    if node.level == TIMESLICE and "time" in items.fields and (node.child or not derived):
        time = arrays.column(items, "time")
        if derived:
            _check_order(wanted.name, time, offsets, *bounds(work, node.level, physics))
        start, end = bounds(work, node.level, rows)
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
