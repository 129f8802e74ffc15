"""Runs an unfolder on a slice, and turns its arrays of parents x children into a table."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import awkward as ak
import numpy as np

from daqmill.building.followers import with_faults
from daqmill.components.execution import calls, inputs, stepwise, unclaimed
from daqmill.components.execution.changes import event_keys
from daqmill.components.execution.component import ComponentStep, Results, Unpack
from daqmill.components.execution.guard import Guard
from daqmill.components.execution.inputs import identity, shifted
from daqmill.components.execution.slice_state import SliceState, layout_of
from daqmill.components.model.graph import EVENT_KEY, IDENTITY, Graph, of_type
from daqmill.components.model.nodes import (
    TIMESLICE,
    TriggerNode,
    UnfolderNode,
)
from daqmill.components.model.randomness import mix_bits
from daqmill.data import arrays
from daqmill.data.arrays import Layout
from daqmill.data.batch import Table
from daqmill.data.fragments import offsets_of
from daqmill.data.kernel import I64, Bool
from daqmill.errors import RunError


class UnfolderStep(ComponentStep[UnfolderNode]):
    """Adds the table of an unfolder's children, and counts the hits that are in none of them."""

    def gather(self, state: SliceState, rows: inputs.Picked, own_only: bool) -> dict[str, Any]:
        gathered = super().gather(state, rows, own_only)
        if self.node.code.is_stepwise:
            key, end = self._bounds(state, rows)
            gathered[stepwise.PARENT_KEYS] = arrays.records(key=key, end=end)
        return gathered

    def unpacker(self, state: SliceState, rows: inputs.Picked) -> Unpack:
        (key, end), parents = self._bounds(state, rows), state.tables[self.node.level]

        def unpack(result: Any, part: slice) -> Results:
            made = children(result, list(self.node.outputs), part.stop - part.start)
            return _with_keys(self.node, made, key[part], end[part], parents)

        return unpack

    def _bounds(self, state: SliceState, rows: inputs.Picked) -> tuple[I64, I64]:
        level = self.node.level
        return state.tables[level].key[rows], inputs.bounds(state, level, rows)[1]

    def __call__(self, state: SliceState, guard: Guard) -> None:
        _add_children(state, self.node, *self.run(state, guard))
        unclaimed.count(state, self.node)


def _needs_identities(graph: Graph) -> bool:
    """Whether a prescale or random numbers need a hash of each event."""
    prescaled = any(node.section.prescale > 1 for node in of_type(TriggerNode, graph.nodes))
    inputs = (each for node in graph.nodes for each in node.inputs.values())
    return prescaled or any(each.name == "random" for each in inputs)


def children(result: Any, names: Sequence[str], count: int) -> dict[str, Layout]:
    """The unfolder's outputs, and its `key` and `flags` if it gives them."""
    extras = [n for n in ("key", "flags") if isinstance(result, Mapping) and n in result]
    made = calls.collections(result, [*names, *extras], count)
    sizes = [_sizes(layout) for layout in made.values()]
    if not sizes or not all(np.array_equal(sizes[0], other) for other in sizes):
        raise RunError("its outputs must agree on the number of children of each parent")
    return made


def _sizes(layout: Layout) -> I64:
    starts, stops, _ = arrays.spans(layout)
    return stops - starts


def _numbers(items: Layout, dtype: Any) -> Any:
    return (items.data if items.is_numpy else ak.to_numpy(items)).astype(dtype, copy=False)


def _with_keys(
    node: UnfolderNode, made: dict[str, Layout], key: I64, end: I64, parents: Table
) -> dict[str, Layout]:
    """Give the children keys. A timeslice keeps the children whose keys lie in it, in order.

    `key` and `end` bound the parents of `made`; `parents` also holds their neighbours.
    """
    if "key" not in made:
        offsets, items = arrays.flat(next(iter(made.values())))
        keys = np.repeat(key, np.diff(offsets))
        if node.level == TIMESLICE and "time" in items.fields and items.length:
            time = ak.Array(items)["time"]
            first = ak.to_numpy(time if time.ndim == 1 else ak.min(time, axis=1))
            keys = np.where(np.ma.getmaskarray(first), keys, np.ma.getdata(first))
        made = made | {"key": arrays.listed(offsets, keys)}
    if node.level != TIMESLICE:
        return made
    offsets, items = arrays.flat(made["key"])
    if items.length and not (items.is_numpy and items.dtype.kind in "iu"):
        raise RunError(f"keys must be integers, in picoseconds, not {items.form.type}")
    keys, sizes = _numbers(items, np.int64), np.diff(offsets)
    some = sizes > 0
    first, last = keys[offsets[:-1][some]], keys[offsets[1:][some] - 1]
    if (keys[1:] >= keys[:-1]).all() and (first >= key[some]).all() and (last < end[some]).all():
        return made
    start, stop = np.repeat(key, sizes), np.repeat(end, sizes)
    if ((keys < shifted(start, -node.reach)) | (keys >= shifted(stop, node.reach))).any():
        raise ValueError("a child's key must be a time within its timeslice, or within reach of it")
    inside = (keys >= start) & (keys < stop)
    if node.code.is_user_code and not _hit_times(keys[~inside], parents).all():
        raise RunError(
            "with `reach`, a child's key must be the time of a hit, since any other time may lie "
            "in a timeslice without hits, which does not exist; keep finer times in a collection"
        )
    order = np.flatnonzero(inside)
    order = order[np.argsort(keys[order], kind="stable")]
    offsets = offsets_of(inside)[offsets]
    return made | {
        name: arrays.listed(offsets, arrays.take(arrays.flat(layout)[1], order))
        for name, layout in made.items()
    }


def _hit_times(times: I64, timeslices: Table) -> Bool:
    """Which of `times` are those of hits."""
    found = np.zeros(len(times), np.bool_)
    for collection in timeslices.collections.values() if len(times) else ():
        layout = layout_of(collection)
        if "time" in layout.fields and layout.purelist_depth == 2:
            hits = arrays.column(arrays.flat(layout)[1], "time")
            found |= np.searchsorted(hits, times) < np.searchsorted(hits, times, "right")
    return found


def _add_children(
    state: SliceState, node: UnfolderNode, made: Mapping[str, Layout], called: Bool
) -> None:
    """Add the table of the children. `made` has a row for each parent that was `called`."""
    parents, own = state.tables[node.level], state.own_rows(node.level)
    sizes = np.zeros(len(parents), np.int64)
    flat = dict.fromkeys(["key", *node.outputs], ak.contents.EmptyArray())
    for name, layout in made.items():
        if not layout.is_unknown:
            offsets, flat[name] = arrays.flat(layout)
            sizes[called] = np.diff(offsets)
    offsets = offsets_of(sizes)
    key, place = _numbers(flat["key"], np.int64), np.arange(offsets[-1])
    lineage = {node.level: parents.entry, **parents.parents}
    table = Table.of(
        np.ascontiguousarray(key),
        len(state.graph.config.sources),
        entry=place - offsets[own.start] if offsets[own.start] else place,
        index=place - np.repeat(offsets[:-1], sizes),
        parents={name: np.repeat(entry, sizes) for name, entry in lineage.items()},
        collections={name: ak.Array(flat[name]) for name in node.outputs},
    )
    if "flags" in flat:
        table = replace(table, flags=_numbers(flat["flags"], np.uint8))
    if not parents.accepted.all():
        table = replace(table, accepted=np.repeat(parents.accepted, sizes))
    if node.level == TIMESLICE and (state.batch.absent or state.batch.trigger_faults):
        missing = state.batch.missing_at(table.key, table.key + 1, len(state.graph.config.sources))
        table = replace(table, missing=missing)
        if state.batch.trigger_faults:
            table = with_faults(table, state.batch.trigger_faults, state.graph.config)
    elif parents.missing.any():
        table = replace(table, missing=np.repeat(parents.missing, sizes, axis=0))
    state.set_table(node.child, table)
    if state.batch.changes and node.level != TIMESLICE:
        state.add_collections(node.child, {EVENT_KEY: np.repeat(event_keys(parents), sizes)})
    if _needs_identities(state.graph) or state.batch.changes:  # A change may set a prescale.
        if node.level == TIMESLICE:  # An event's index would depend on the length of timeslices.
            family, rank = mix_bits(key.astype(np.uint64)), place - np.searchsorted(key, key)
        else:
            family, rank = mix_bits(np.repeat(identity(parents), sizes)), table.index
        state.add_collections(node.child, {IDENTITY: family + rank.astype(np.uint64)})
    state.counts.level(node.child).built += int(sizes[own].sum())
    missing = table.missing[offsets[own.start] : offsets[own.stop]]
    state.counts.level(node.child).incomplete = int(missing.any() and missing.any(axis=1).sum())
    state.count_flags(node.child)
