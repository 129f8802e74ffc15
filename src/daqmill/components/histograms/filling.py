"""Counts the events of a slice into the bins of a histogram."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import awkward as ak
import numpy as np

from daqmill.components.execution import inputs
from daqmill.components.execution.guard import Guard
from daqmill.components.execution.slice_state import SliceState
from daqmill.components.histograms.wired import WiredHistogram
from daqmill.components.model.graph import Graph
from daqmill.components.model.nodes import HistogramNode
from daqmill.components.quantities import (
    EVENT,
    UNPAIRED,
    Columns,
    across_sources,
    all_pairs,
    side_by_side,
    taken,
)
from daqmill.config.components import Histogram
from daqmill.data.kernel import F64, I64, Bool
from daqmill.errors import RunError
from daqmill.rows import PHYSICS
from daqmill.runs.histograms import cells_of_member

# These are reasons for which events are left out of a histogram, besides UNPAIRED.
_NO_NUMBERS = "its values are not real numbers"
UNLISTED = "they have a value of `each` that `values` does not list"
BAD_WEIGHT = "they have a weight that is not a finite number"


class HistogramStep:
    """Counts a slice into the histograms of one table.

    A plot must not end a run, so events that cannot be counted are skipped, with the reason.
    """

    def __init__(self, node: HistogramNode, graph: Graph) -> None:
        self._node, self._wired = node, WiredHistogram.of(graph, node)

    def __call__(self, state: SliceState, guard: Guard) -> None:
        node = self._node
        table, own = state.tables[node.level], state.own_rows(node.level)
        chosen = np.zeros(len(table), np.bool_)
        physics = state.graph.levels[node.level].is_condition | (table.kind == PHYSICS)
        chosen[own] = (state.selected(node.level, node.select) & physics)[own]
        if not chosen.any():
            return
        try:
            filling = _Filling(self._wired, self._values(state, inputs.picked(chosen)))
            state.histogram_entries[node.name] = filling.pairs()
            skipped = filling.skipped
        except Exception as error:  # The values come from user code, and may be of any type.
            skipped = {str(error) if isinstance(error, RunError) else _NO_NUMBERS: chosen}
        for reason, events in skipped.items():
            state.count_skipped(node.name, reason, int(np.count_nonzero(events)))

    def _values(self, state: SliceState, rows: inputs.Picked) -> dict[str, ak.Array]:
        gathered = {
            wanted: ak.Array(inputs.gather(state, self._node, wanted, rows))
            for wanted in set(self._node.inputs.values())
        }
        words = {"each": self._node.section.words}
        return {
            key: quantity.numbers(gathered[self._node.inputs[key]], words.get(key, ()))
            for key, quantity in self._wired.quantities.items()
        }


class _Filling:
    """The way from the values of one slice's events to the bins that they fall into."""

    def __init__(self, wired: WiredHistogram, values: Mapping[str, ak.Array]) -> None:
        self._wired, self._section, self._values = wired, wired.section, values
        events = len(values["x"])
        # By the reason, the events that could not be counted, or not all of whose entries could.
        self.skipped = {why: np.zeros(events, np.bool_) for why in (UNPAIRED, UNLISTED, BAD_WEIGHT)}
        self._counts_inside: dict[int, I64] = {}
        for gate in filter(None, (*wired.gates, wired.coincident)):
            if gate is wired.coincident or not wired.chooses_entries(gate):
                self._counts_inside[id(gate)], unpaired = gate.count(values)
                self.skipped[UNPAIRED] |= unpaired

    def pairs(self) -> I64:
        """A (cell, count) pair for each filled bin, or a (cell, weight) pair for each entry.

        Weights are not added here, because a sum of floats depends on where slices are cut. They
        travel as the bits of a float64, and the tap adds them in the order of the events.
        """
        pieces = (self._cells(self._gated(sides)) for sides in self._entries())
        if self._section.weight:
            weighted = [np.stack([cells, w.view(np.int64)], axis=1) for cells, w in pieces]
            return np.concatenate([np.empty((0, 2), np.int64), *weighted])
        size = cells_of_member(self._section) * self._section.member_count
        return _summed(_counted(cells, size) for cells, _ in pieces)

    def _entries(self) -> Iterator[list[Columns]]:
        """Tables of entries. An entry of a matrix of x against x has a table for each item."""
        wired, section = self._wired, self._section
        values = {key: self._values[key] for key in wired.of_entries}
        entries: Iterable[list[Columns]]
        if wired.is_across_sources:
            of_y = [key for key in values if wired.quantities[key].has_items_of(wired.axes[1])]
            second = {key: values.pop(key) for key in of_y}
            tables, unpaired = across_sources(values, second)
            entries = ([columns] for columns in tables)
        else:
            is_plain = wired.quantities.keys() <= {"x", "y"} and not section.pairs_items
            items, unpaired = side_by_side(values, with_event=not is_plain)
            entries = [[items]]
            if section.pairs_items:
                entries = (
                    [taken(items, i[i != j]), taken(items, j[i != j])]
                    for i, j in all_pairs(items[EVENT], items[EVENT], len(unpaired))
                )
        self.skipped[UNPAIRED] |= unpaired
        yield from entries

    def _gated(self, sides: list[Columns]) -> Columns:
        """The entries that pass all gates, as one table."""
        wired, columns = self._wired, dict(sides[0])
        if len(sides) == 2:
            columns["y"] = sides[1]["x"]
            if "weight" in columns and self._values["weight"].ndim > 1:
                columns["weight"] = columns["weight"] * sides[1]["weight"]
        passed: list[Bool] = []
        for gate in wired.gates:
            if wired.chooses_entries(gate):
                passed += map(gate.holds, sides)
            else:
                passed.append(self._counts_inside[id(gate)][columns[EVENT]] > 0)
        if wired.coincident:
            own = sum(wired.coincident.holds(side).astype(np.int64) for side in sides)
            passed.append(self._counts_inside[id(wired.coincident)][columns[EVENT]] > own)
        return taken(columns, np.logical_and.reduce(passed)) if passed else columns

    def _cells(self, columns: Columns) -> tuple[I64, F64]:
        """The cell of each entry, counted from the table's first, and its weight if it has one."""
        section = self._section
        first: Any = 0
        if section.weight:
            columns = self._only(columns, np.isfinite(columns["weight"]), BAD_WEIGHT)
        if section.each:
            listed = np.array(range(len(section.words)) or section.listed_values)
            columns = self._only(columns, np.isin(columns["each"], listed), UNLISTED)
            first = np.searchsorted(listed, columns["each"]) * cells_of_member(section)
        axes = [columns[key] for key in "xy" if key in columns]
        cells, weights = first + _bins(section, axes), columns.get("weight", np.empty(0))
        if section.symmetric and not section.pairs_items:
            mirrored = first + _bins(section, axes[::-1])
            return np.stack([cells, mirrored], axis=1).ravel(), np.repeat(weights, 2)
        return cells, weights

    def _only(self, columns: Columns, good: Bool, reason: str) -> Columns:
        if good.all():
            return columns
        self.skipped[reason][columns[EVENT][~good]] = True
        return taken(columns, good)


def _bins(section: Histogram, axes: list[F64]) -> Any:
    """The place of each entry among the bins of one histogram, with its flow bins."""
    bins: Any = 0
    for (_, size, low, high), values in zip(section.axes, axes, strict=True):
        # Multiplying first is exact for integers on a bin's edge, which `hist` can put below it.
        place = np.floor((values - low) * size / (high - low))
        bins = bins * (size + 2) + np.fmin(np.maximum(place, -1), size).astype(np.int64) + 1
    return bins


def _counted(cells: I64, size: int) -> I64:
    # With few entries for the bins, sorting the entries is quicker than a table of all bins.
    if size > 16 * len(cells):
        return np.stack(np.unique(cells, return_counts=True), axis=1)
    counts = np.bincount(cells)
    filled = np.flatnonzero(counts)
    return np.stack([filled, counts[filled]], axis=1)


def _summed(pieces: Iterable[I64]) -> I64:
    total = np.empty((0, 2), np.int64)
    for pairs in pieces:
        if len(total):
            both = np.concatenate([total, pairs])
            cells, places = np.unique(both[:, 0], return_inverse=True)
            pairs = np.stack([cells, np.bincount(places, both[:, 1]).astype(np.int64)], axis=1)
        total = pairs
    return total
