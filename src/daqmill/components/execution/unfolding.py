"""From what an unfolder returns, parents x children x ..., to the table of the children."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import awkward as ak
import numpy as np

from daqmill.components.execution import calls
from daqmill.components.execution.inputs import identity, shifted
from daqmill.components.execution.slice_state import SliceState, layout_of
from daqmill.components.model.graph import IDENTITY, TIMESLICE, Node
from daqmill.components.model.randomness import mixed
from daqmill.data import arrays
from daqmill.data.arrays import Layout
from daqmill.data.batch import Table
from daqmill.data.fragments import offsets_of
from daqmill.data.kernel import I64, Bool
from daqmill.errors import RunError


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


def placed(
    node: Node, made: dict[str, Layout], key: I64, end: I64, parents: Table
) -> dict[str, Layout]:
    """Children with keys. Those of a timeslice are in order, and have their keys within it.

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
    if node.code and node.code.foreign and not _hit_times(keys[~inside], parents).all():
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


def adopt(
    work: SliceState, node: Node, made: Mapping[str, Layout], called: Bool, identify: bool
) -> None:
    """Add the table of the children. `made` has a row for each parent that was `called`."""
    parents, own = work.tables[node.level], work.own(node.level)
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
        len(work.graph.config.sources),
        entry=place - offsets[own.start] if offsets[own.start] else place,
        index=place - np.repeat(offsets[:-1], sizes),
        parents={name: np.repeat(entry, sizes) for name, entry in lineage.items()},
        collections={name: ak.Array(flat[name]) for name in node.outputs},
    )
    if "flags" in flat:
        table = replace(table, flags=_numbers(flat["flags"], np.uint8))
    if not parents.accepted.all():
        table = replace(table, accepted=np.repeat(parents.accepted, sizes))
    if node.level == TIMESLICE and work.batch.absent:
        missing = work.batch.missing_at(table.key, table.key + 1, len(work.graph.config.sources))
        table = replace(table, missing=missing)
    elif parents.missing.any():
        table = replace(table, missing=np.repeat(parents.missing, sizes, axis=0))
    work.put(node.child, table)
    if identify:
        if node.level == TIMESLICE:  # an event's index depends on the length of timeslices
            family, rank = mixed(key.astype(np.uint64)), place - np.searchsorted(key, key)
        else:
            family, rank = mixed(np.repeat(identity(parents), sizes)), table.index
        work.add(node.child, {IDENTITY: family + rank.astype(np.uint64)})
    work.counts.level(node.child).built += int(sizes[own].sum())
    missing = table.missing[offsets[own.start] : offsets[own.stop]]
    work.counts.level(node.child).incomplete = int(missing.any() and missing.any(axis=1).sum())
    work.count_flags(node.child)
