"""Counts the hits that an unfolder leaves out of all its children, by source."""

from collections.abc import Iterable

import numpy as np

from daqmill.components.execution.slice_state import SliceState, layout_of
from daqmill.components.model.graph import Graph
from daqmill.components.model.nodes import (
    BUILT_IN_INPUTS,
    Input,
    Relation,
    UnfolderNode,
)
from daqmill.data import arrays
from daqmill.data.arrays import Layout
from daqmill.data.kernel import F64, I64, Bool, Out, kernel

# Stepping over this many hits costs about as much as one binary search.
_NEAR_HITS = 32


def count(state: SliceState, node: UnfolderNode) -> None:
    """Add an unfolder's unclaimed hits to the counts.

    Its children must be in their table, with those of neighbours that can hold the slice's hits.
    """
    names = list(state.graph.config.sources)
    left_out = np.zeros(len(names), np.int64)
    if not node.code.declared.exhaustive:
        for (name, outputs), sources in _where_to_count(state.graph, node).items():
            left_out[sources] += _left_out(state, node, name, outputs)[sources]
    if node.builds_events and not state.graph.config.gives_whole_events:
        given = set().union(*(_sources_of(state.graph, wanted) for wanted in node.inputs.values()))
        for source, name in enumerate(names):
            if source not in given:
                left_out[source] = state.counts.source(name).built
            if left_out[source]:
                state.counts.source(name).built -= int(left_out[source])
                state.counts.source(name).unclaimed += int(left_out[source])
    state.counts.level(node.child).unclaimed = int(left_out.sum())


def _sources_of(graph: Graph, wanted: Input) -> set[int]:
    """The indices of the sources whose rows can have gone into an input."""
    if wanted.relation is Relation.RESOURCE or wanted.name in BUILT_IN_INPUTS:
        return set()
    maker = graph.maker(wanted)
    if maker is None:
        collections = [source.collection_name for source in graph.config.sources.values()]
        found = {at for at, name in enumerate(collections) if name == wanted.name}
        found = found or set(range(len(collections)))  # A replay does not say which.
    else:
        passed_on = isinstance(maker, UnfolderNode) and wanted.name in maker.inputs
        origins = [maker.inputs[wanted.name]] if passed_on else maker.inputs.values()
        found = set().union(*(_sources_of(graph, origin) for origin in origins))
    return found if wanted.source is None else found & {wanted.source}


def _where_to_count(
    graph: Graph, node: UnfolderNode
) -> dict[tuple[str, tuple[str, ...]], list[int]]:
    """Say where to look for the hits of each source.

    A key of the result is a collection of the parents, with the outputs that can hold its hits.
    Its value lists the sources that are counted there.

    A source may be in several inputs, and must count once. It counts in an input that children get
    under the same name, or else in another; and in its own collection before one made from it.
    """
    ranks: dict[int, dict[tuple[str, tuple[str, ...]], tuple[bool, bool]]] = {}
    for argument, wanted in node.inputs.items():
        for source in _sources_of(graph, wanted) if wanted.level == node.level else ():
            split = argument in node.outputs
            which = wanted.name, (argument,) if split else tuple(node.outputs)
            raw = wanted.name in graph.levels[node.level].raw
            ranks.setdefault(source, {})[which] = not split, not raw
    places: dict[tuple[str, tuple[str, ...]], list[int]] = {}
    for source, candidates in ranks.items():
        best = min(candidates.values())
        for which in {w[0]: w for w, rank in candidates.items() if rank == best}.values():
            places.setdefault(which, []).append(source)
    return places


def _left_out(state: SliceState, node: UnfolderNode, name: str, outputs: Iterable[str]) -> I64:
    """By source, the slice's own hits of one collection that are in none of `outputs`."""
    sources = len(state.graph.config.sources)
    counts = np.zeros(sources, np.int64)
    collection = layout_of(state.tables[node.level].collections[name])
    children = state.tables[node.child]
    made = [layout_of(children.collections[output]) for output in outputs if len(children)]
    held = [layout for layout in made if {"time", "source"} <= set(layout.fields)]
    if not (arrays.is_timed(collection) and "source" in collection.fields) or (made and not held):
        return counts  # Nothing tells one hit from another.
    starts, stops, hits = arrays.spans(collection)
    own, left = state.own_rows(node.level), np.zeros(hits.length, np.bool_)
    _mark_ranges(left, np.ascontiguousarray(starts[own]), np.ascontiguousarray(stops[own]), True)
    for layout in held:
        if not _claim_by_place(left, hits, layout):
            offsets, items = _items(layout)
            unknown = _claim_by_value(left, hits, items)
            # An item whose time was changed stands for some hit of its source.
            mine = (
                offsets[state.own_rows(node.child).start],
                offsets[state.own_rows(node.child).stop],
            )
            unknown = unknown[slice(*np.searchsorted(unknown, mine))]
            counts -= _by_source(arrays.column(items, "source")[unknown], sources)
    counts += _by_source(arrays.column(hits, "source")[left], sources)
    return np.maximum(counts, 0)


def _by_source(source: I64, sources: int) -> I64:
    known = source[(source >= 0) & (source < sources)]
    return np.bincount(known.astype(np.int64), minlength=sources)


def _items(children: Layout) -> tuple[I64, Layout]:
    """The records of all children, however deep they lie, and where those of each child begin."""
    offsets, items = np.arange(children.length + 1), arrays.without_index(children)
    while items.purelist_depth > 1:
        inner, items = arrays.flat(items)
        offsets = inner[offsets]
    if items.is_option:
        offsets = np.append(0, np.cumsum(items.mask_as_bool(True)))[offsets]
        items = arrays.without_index(items.project())
    return offsets, items


@kernel
def _mark_ranges(marks: Out[Bool], starts: I64, stops: I64, value: bool) -> None:
    for i in range(len(starts)):
        marks[starts[i] : stops[i]] = value


def _claim_by_place(left: Bool, hits: Layout, children: Layout) -> bool:
    """Claim hits quickly if the children share their parents' memory. Returns whether they do."""
    if children.purelist_depth != 2:
        return False
    starts, stops, items = arrays.spans(children)
    if not (items.is_record and items.content("time").is_numpy):
        return False
    theirs, ours = arrays.column(items, "time"), arrays.column(hits, "time")
    if (theirs.ctypes.data, theirs.strides) != (ours.ctypes.data, ours.strides):
        return False
    _mark_ranges(left, np.ascontiguousarray(starts), np.ascontiguousarray(stops), False)
    return True


def _claim_by_value(left: Bool, hits: Layout, items: Layout) -> I64:
    """Claim the hits that `items` are copies of. Returns the items that are copies of none.

    Of the hits with an item's time and source, it claims those that agree in all other fields too;
    or all of them if none does, since the unfolder has then changed a field.
    """
    ours, theirs = (_numeric(records) for records in (hits, items))
    if not {"time", "source"} <= theirs.keys():
        return np.arange(items.length)
    time = ours["time"]
    order = np.argsort(time, kind="stable") if (time[1:] < time[:-1]).any() else slice(None)
    others = sorted((ours.keys() & theirs.keys()) - {"time", "source"})
    sorted_left, found = left[order], np.zeros(items.length, np.bool_)
    _match(
        *_signatures(ours, others, order),
        *_signatures(theirs, others, slice(None)),
        sorted_left,
        found,
    )
    left[order] = sorted_left
    return np.flatnonzero(~found)


def _numeric(records: Layout) -> dict[str, I64]:
    fields = {
        name: arrays.without_option(arrays.without_index(records[name])) for name in records.fields
    }
    return {
        name: field.data
        for name, field in fields.items()
        if field.is_numpy and field.data.ndim == 1 and field.dtype.kind in "biuf"
    }


def _signatures(
    fields: dict[str, I64], others: list[str], rows: slice | I64
) -> tuple[I64, I64, F64]:
    """The time, the source, and a digest of the `others` that does not depend on their types."""
    digest = np.zeros(len(fields["time"]))
    for name in others:
        digest *= np.pi  # It is irrational, so no two small integers cancel.
        digest += fields[name]
    time, source = (np.ascontiguousarray(fields[n][rows], np.int64) for n in ("time", "source"))
    return time, source, digest[rows]


@kernel
def _match(
    time: I64,
    source: I64,
    digest: F64,
    item_time: I64,
    item_source: I64,
    item_digest: F64,
    left: Out[Bool],
    found: Out[Bool],
) -> None:
    """Find each item among the hits, clear `left` of those hits, and set `found` of the item.

    `time` is in order. Items mostly are too, so each search begins after the last match.
    """
    at = 0
    for item in range(len(item_time)):
        wanted, limit = item_time[item], min(at + _NEAR_HITS, len(time))
        while at < limit and time[at] < wanted:
            at += 1
        if at == len(time) or time[at] != wanted:
            at = np.searchsorted(time, wanted)
        elif source[at] == item_source[item] and digest[at] == item_digest[item]:
            left[at], found[item] = False, True
            at += 1
            continue
        first = stop = at
        while first and time[first - 1] == wanted:
            first -= 1
        while stop < len(time) and time[stop] == wanted:
            stop += 1
        for exact in (True, False):
            for hit in range(first, first if found[item] else stop):
                alike = digest[hit] == item_digest[item] or not exact
                if alike and source[hit] == item_source[item]:
                    left[hit], found[item] = False, True
                    at = hit + 1
