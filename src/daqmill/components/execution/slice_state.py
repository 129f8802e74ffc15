"""A slice while a stage works on it. Events leave it only through here, so its counts balance."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import awkward as ak
import numpy as np

from daqmill.components.execution.guard import ComponentError, Failure
from daqmill.components.model.graph import Graph
from daqmill.components.model.nodes import (
    TIMESLICE,
    Node,
)
from daqmill.data.arrays import Layout, records
from daqmill.data.batch import Aside, Batch, Collection, Flag, Table
from daqmill.data.counts import increase
from daqmill.data.fragments import Fragments
from daqmill.data.kernel import I64, Bool
from daqmill.outputs.selection import selected


def layout_of(collection: Collection) -> Layout:
    return (collection.to_awkward() if isinstance(collection, Fragments) else collection).layout


class SliceState:
    """The tables and counts of one slice, which the steps of a stage change.

    A table holds the slice's own events, and around them the neighbours: events of the adjacent
    slices that a component with a reach needs to see. Only own events are counted.
    """

    def __init__(self, graph: Graph, batch: Batch) -> None:
        self.graph, self.batch = graph, batch
        self.tables = dict(batch.tables)
        self.counts, self.asides = batch.counts.copy(), [*batch.asides]
        self.histogram_entries = dict(batch.histogram_entries)
        self.veto_intervals = dict(batch.veto_intervals)
        # Components share their inputs for as long as no event leaves or is rejected.
        self.gathered_inputs: dict[Any, Layout] = {}

    def own_rows(self, level: str) -> slice:
        """The rows of the slice's own events."""
        built = self.counts.built(level)
        return slice(*np.searchsorted(self.tables[level].entry, [0, built]).tolist())

    def selected(self, level: str, select: Any) -> Bool:
        return selected(self.tables[level], select, list(self.graph.config.triggers))

    def levels_below(self, level: str) -> list[str]:
        return [name for name in self.tables if level in self.graph.levels[name].ancestors]

    def set_table(self, level: str, table: Table) -> None:
        self.tables[level] = table
        self.gathered_inputs.clear()

    def add_collections(self, level: str, collections: Mapping[str, Layout]) -> None:
        table = self.tables[level]
        made = {name: ak.Array(layout) for name, layout in collections.items()}
        self.tables[level] = replace(table, collections={**table.collections, **made})

    def count_flags(self, level: str) -> None:
        flags = self.tables[level].flags[self.own_rows(level)]
        for flag in Flag if flags.any() else ():
            if found := np.count_nonzero(flags & flag.value):
                increase(self.counts.level(level).flags, str(flag.name).lower(), int(found))

    def count_skipped(self, histogram: str, reason: str, events: int) -> None:
        if events:
            increase(self.counts.histogram(histogram).skipped, reason, int(events))

    def drop_neighbours(self) -> None:
        for name, table in self.tables.items():
            own = self.own_rows(name)
            if own != slice(0, len(table)) and not self.graph.levels[name].is_condition:
                self.set_table(name, table[own])

    def drop_rejected(self, level: str) -> None:
        table = self.tables[level]
        if not table.accepted.all():
            rejected = np.count_nonzero(~table.accepted[self.own_rows(level)])
            self.counts.level(level).rejected += int(rejected)
            self._keep_rows(level, table.accepted)

    def _keep_rows(self, level: str, keep: Bool) -> None:
        self.set_table(level, self.tables[level].where(keep))

    def fail(self, node: Node, failures: Mapping[int, Failure]) -> None:
        """Set aside some rows of the node's level, each with its traceback, and their children."""
        level, own = node.level, self.own_rows(node.level)
        if not self.graph.levels[level].is_counted:
            raise ComponentError(f"{node.where} failed:\n{next(iter(failures.values())).detail}")
        rows_by_failure = defaultdict(list)
        for row, failure in failures.items():
            if own.start <= row < own.stop:  # A neighbour is reported by its own slice.
                rows_by_failure[failure].append(row)
        table = self.tables[level]
        for failure, rows in rows_by_failure.items():
            self.counts.component(node.name).failed += len(rows)
            self._set_aside(node, level, np.array(rows), failure)
            # A child of a timeslice may hold hits of the next one, which are saved nowhere else.
            for name in self.levels_below(level) if level == TIMESLICE else ():
                mine = np.flatnonzero(np.isin(self.tables[name].parents[level], table.entry[rows]))
                if len(mine) and self.graph.levels[name].ancestors == (level,):
                    detail = f"Its {level} failed:\n{failure.detail}"
                    self._set_aside(node, name, mine, replace(failure, detail=detail))
        entries = table.entry[list(failures)]
        for name in (*self.levels_below(level), level):
            rows_of = self.tables[name]
            failed = np.isin(rows_of.parents.get(level, rows_of.entry), entries)
            self.counts.level(name).failed += int(np.count_nonzero(failed[self.own_rows(name)]))
            self.set_table(name, rows_of.where(~failed))

    def _set_aside(self, node: Node, level: str, rows: I64, failure: Failure) -> None:
        table = self.tables[level]
        raw = {
            name: layout_of(table.collections[name][rows]).to_packed()
            for name in self.graph.levels[level].raw
            if name in table.collections
        }
        data = ak.Array(records(key=table.key[rows], **raw))
        self.asides.append(Aside("failed", node.name, failure.detail, data, failure.error))

    def finish(self) -> None:
        """After the last stage, count the events, and keep those that a sink selects."""
        config = self.graph.config
        sinks: list[Any] = [*config.outputs.values(), *config.processors.values()]
        for name, table in list(self.tables.items()):
            own = self.own_rows(name)
            if self.graph.levels[name].is_counted:
                accepted = np.count_nonzero(table.accepted[own])
                self.counts.level(name).accepted += int(accepted)
                self.counts.level(name).rejected += int(own.stop - own.start - accepted)
            selects = [sink.select for sink in sinks if sink.level == name]
            if not selects:
                del self.tables[name]
                continue
            if own != slice(0, len(table)):
                self.set_table(name, table[own])
            self._keep_rows(name, np.logical_or.reduce([self.selected(name, s) for s in selects]))

    def drop_other_collections(self, kept: set[tuple[str, str]], is_last: bool) -> None:
        """Drop the collections that are neither `kept` nor still in internal use."""
        for level, table in self.tables.items():
            collections = {
                name: collection
                for name, collection in table.collections.items()
                if (level, name) in kept
                or name.startswith("processors/")
                or ("/" in name and not is_last)
            }
            self.tables[level] = replace(table, collections=collections)

    def to_batch(self) -> Batch:
        asides = tuple(self.asides)
        return replace(
            self.batch,
            tables=self.tables,
            counts=self.counts,
            histogram_entries=self.histogram_entries,
            veto_intervals=self.veto_intervals,
            asides=asides,
        )
