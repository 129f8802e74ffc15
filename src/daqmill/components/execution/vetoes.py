"""Finds the intervals of the vetoes in a slice, counts their dead time, and runs them.

The ATP finds the intervals before any component runs, and they travel with the slice. An interval
may be of any length, because the source's SEB sends its last earlier row with each slice.
"""

from bisect import bisect_left
from typing import Any

import numpy as np

from daqmill.components.execution import inputs
from daqmill.components.execution.slice_state import SliceState, layout_of
from daqmill.components.execution.triggers import TriggerStep
from daqmill.components.model.nodes import TIMESLICE, ComponentNode, Node
from daqmill.components.veto import Veto, joined
from daqmill.data import arrays
from daqmill.data.arrays import Layout
from daqmill.data.counts import ALL_VETOES, VetoCounts
from daqmill.data.kernel import I64


def veto_of(node: Node) -> Veto | None:
    """The veto that a node is, if it is one."""
    if isinstance(node, ComponentNode) and node.code.target is Veto:
        return Veto(**node.code.values)
    return None


class VetoStep(TriggerStep):
    """Sets the bit of a veto in the events that it lets pass."""

    def resources(self, state: SliceState) -> dict[str, Any]:
        return {"intervals": state.veto_intervals.pop(self.node.name)}


def find_intervals(state: SliceState, reach: int) -> None:
    """Find the intervals of all vetoes in a slice that has just been built, and the dead time."""
    graph = state.graph
    vetoes = {node.name: veto for node in graph.nodes if (veto := veto_of(node))}
    if not vetoes:
        return
    table, own = state.tables[TIMESLICE], (state.batch.start, state.batch.end)
    for name, veto in vetoes.items():
        counts, rows = state.counts.veto(name), _rows_of(state, veto.source)
        found = np.empty(0, np.int64)
        if rows is not None:
            found = veto.intervals(rows)
            veto.count_faults(rows, own, counts)
        state.veto_intervals[name] = found
        _count_dead_time(counts, found, own)
    if len(vetoes) > 1:
        every = np.concatenate([*state.veto_intervals.values()]).reshape(-1, 2)
        every = every[np.argsort(every[:, 0], kind="stable")]
        _count_dead_time(state.counts.veto(ALL_VETOES), joined(*every.T), own)
    if times := _first_and_last_hits(state, own):
        for counts in state.counts.vetoes.values():
            counts.first_hit, counts.last_hit = min(times), max(times)
    # An earlier row has served its purpose, and no component must see it without its neighbours.
    ends = inputs.shifted(table.key, graph.config.build.timeslice)
    if first := int(np.searchsorted(inputs.shifted(ends, reach), own[0], "right")):
        state.set_table(TIMESLICE, table[first:])


def _first_and_last_hits(state: SliceState, own: tuple[int, int]) -> list[int]:
    """The times of the slice's first and last own hit in each collection of the sources."""
    collections, times = state.tables[TIMESLICE].collections, list[int]()
    names = {source.collection_name for source in state.graph.config.sources.values()}
    for name in names & collections.keys():
        if arrays.is_timed(layout := layout_of(collections[name])):
            time = arrays.column(arrays.flat(layout)[1], "time")
            first, stop = bisect_left(time, own[0]), bisect_left(time, own[1])
            times += [int(time[first]), int(time[stop - 1])] if first < stop else []
    return times


def _rows_of(state: SliceState, source: str) -> Layout | None:
    sources = state.graph.config.sources
    collection = layout_of(state.tables[TIMESLICE].collections[sources[source].collection_name])
    if not collection.length:
        return None
    items = arrays.flat(collection)[1]
    mine = arrays.column(items, "source") == list(sources).index(source)
    return items if mine.all() else arrays.take(items, np.flatnonzero(mine))


def _count_dead_time(counts: VetoCounts, intervals: I64, own: tuple[int, int]) -> None:
    starts, stops = intervals.clip(*own).reshape(-1, 2).T
    if (some := stops > starts).any():
        counts.dead_picoseconds = int((stops - starts).sum())
        counts.dead_since, counts.dead_until = int(starts[some][0]), int(stops[some][-1])
