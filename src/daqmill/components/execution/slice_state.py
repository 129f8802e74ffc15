"""A slice while a stage works on it. Events leave it only through here, so its counts balance."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import awkward as ak
import numpy as np

from daqmill.components.model.graph import TIMESLICE, Graph, Node
from daqmill.data.arrays import Layout, records
from daqmill.data.batch import Aside, Batch, Collection, Flag, Table
from daqmill.data.counts import increase
from daqmill.data.fragments import Fragments
from daqmill.data.kernel import I64, Bool
from daqmill.errors import RunError
from daqmill.outputs.selection import selected


def layout_of(collection: Collection) -> Layout:
    return (collection.to_awkward() if isinstance(collection, Fragments) else collection).layout


class SliceState:
    def __init__(self, graph: Graph, batch: Batch) -> None:
        self.graph, self.batch = graph, batch
        self.tables = dict(batch.tables)
        self.counts, self.sums, self.asides = batch.counts.copy(), dict(batch.sums), [*batch.asides]
        self.gathered: dict[Any, Any] = {}  # inputs, for as long as no event leaves or is rejected

    def own(self, level: str) -> slice:
        """The rows that are no neighbours."""
        built = self.counts.built(level)
        return slice(*np.searchsorted(self.tables[level].entry, [0, built]).tolist())

    def selected(self, level: str, select: Any) -> Bool:
        return selected(self.tables[level], select, list(self.graph.config.triggers))

    def below(self, level: str) -> list[str]:
        return [name for name in self.tables if level in self.graph.levels[name].ancestors]

    def put(self, level: str, table: Table) -> None:
        self.tables[level] = table
        self.gathered.clear()

    def add(self, level: str, collections: Mapping[str, Layout]) -> None:
        table = self.tables[level]
        made = {name: ak.Array(layout) for name, layout in collections.items()}
        self.tables[level] = replace(table, collections={**table.collections, **made})

    def count_flags(self, level: str) -> None:
        flags = self.tables[level].flags[self.own(level)]
        for flag in Flag if flags.any() else ():
            if found := np.count_nonzero(flags & flag.value):
                increase(self.counts.level(level).flags, str(flag.name).lower(), int(found))

    def drop_neighbours(self) -> None:
        for name, table in self.tables.items():
            own = self.own(name)
            if own != slice(0, len(table)) and not self.graph.levels[name].intervals:
                self.put(name, table[own])

    def drop_rejected(self, level: str) -> None:
        table = self.tables[level]
        if not table.accepted.all():
            rejected = np.count_nonzero(~table.accepted[self.own(level)])
            self.counts.level(level).rejected += int(rejected)
            self._thin(level, table.accepted)

    def _thin(self, level: str, keep: Bool) -> None:
        self.put(level, self.tables[level].where(keep))

    def fail(self, node: Node, failures: Mapping[int, str]) -> None:
        """Set aside some rows of the node's level, each with its traceback, and their children."""
        level, own = node.level, self.own(node.level)
        if not self.graph.levels[level].counted:
            raise RunError(f"{node.where} failed:\n{next(iter(failures.values()))}")
        alike = defaultdict(list)
        for row, trace in failures.items():
            if own.start <= row < own.stop:  # a neighbour is reported by its own slice
                alike[trace].append(row)
        table = self.tables[level]
        for trace, rows in alike.items():
            self.counts.component(node.name).failed += len(rows)
            self._set_aside(node, level, np.array(rows), trace)
            # A child of a timeslice may hold hits of the next one, which are saved nowhere else.
            for name in self.below(level) if level == TIMESLICE else ():
                mine = np.flatnonzero(np.isin(self.tables[name].parents[level], table.entry[rows]))
                if len(mine) and self.graph.levels[name].ancestors == (level,):
                    self._set_aside(node, name, mine, f"Its {level} failed:\n{trace}")
        entries = table.entry[list(failures)]
        for name in (*self.below(level), level):
            rows_of = self.tables[name]
            failed = np.isin(rows_of.parents.get(level, rows_of.entry), entries)
            self.counts.level(name).failed += int(np.count_nonzero(failed[self.own(name)]))
            self.put(name, rows_of.where(~failed))

    def _set_aside(self, node: Node, level: str, rows: I64, detail: str) -> None:
        table = self.tables[level]
        raw = {
            name: layout_of(table.collections[name][rows]).to_packed()
            for name in self.graph.levels[level].raw
            if name in table.collections
        }
        data = ak.Array(records(key=table.key[rows], **raw))
        self.asides.append(Aside("failed", node.name, detail, data))

    def close(self) -> None:
        """Count the events that are left, and keep those that some sink selects."""
        config = self.graph.config
        sinks: list[Any] = [*config.outputs.values(), *config.processors.values()]
        for name, table in list(self.tables.items()):
            own = self.own(name)
            if self.graph.levels[name].counted:
                accepted = np.count_nonzero(table.accepted[own])
                self.counts.level(name).accepted += int(accepted)
                self.counts.level(name).rejected += int(own.stop - own.start - accepted)
            selects = [sink.select for sink in sinks if sink.level == name]
            if not selects:
                del self.tables[name]
                continue
            if own != slice(0, len(table)):
                self.put(name, table[own])
            self._thin(name, np.logical_or.reduce([self.selected(name, s) for s in selects]))

    def keep(self, keeps: set[tuple[str, str]], last: bool) -> None:
        """Drop all other collections, but for those in internal use."""
        for level, table in self.tables.items():
            collections = {
                name: collection
                for name, collection in table.collections.items()
                if (level, name) in keeps
                or name.startswith("processors/")
                or ("/" in name and not last)
            }
            self.tables[level] = replace(table, collections=collections)

    def done(self) -> Batch:
        asides = tuple(self.asides)
        return replace(
            self.batch, tables=self.tables, counts=self.counts, sums=self.sums, asides=asides
        )
