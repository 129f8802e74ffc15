"""Counts the events of a slice into the bins of a histogram."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

import awkward as ak
import numpy as np

from daqmill.components.execution import inputs
from daqmill.components.execution.guard import Guard
from daqmill.components.execution.slice_state import SliceState
from daqmill.components.histograms.bins import as_pairs
from daqmill.components.model.graph import Graph
from daqmill.components.model.nodes import (
    HistogramNode,
    Input,
    UnfolderNode,
)
from daqmill.config.components import Histogram
from daqmill.data import arrays
from daqmill.data.kernel import I64
from daqmill.errors import RunError, suggest
from daqmill.rows import PHYSICS
from daqmill.runs.histograms import shape

# Pairs grow as the square of the hits. This many take about 100 MB while they are counted.
_PAIRS_AT_ONCE = 1 << 21

# These are reasons for which events are left out of a histogram.
UNPAIRED = (
    "x and y do not pair up; take fields of one collection, or of two sources, "
    "or for one of them a number an event"
)
_NO_NUMBERS = "its values are not real numbers"


@dataclass(frozen=True)
class HistogramStep:
    """Counts a slice into one histogram.

    A plot must not end a run, so events that cannot be counted are skipped, with the reason.
    """

    node: HistogramNode

    def __call__(self, state: SliceState, guard: Guard) -> None:
        node = self.node
        table, own = state.tables[node.level], state.own_rows(node.level)
        chosen = np.zeros(len(table), np.bool_)
        physics = state.graph.levels[node.level].is_condition | (table.kind == PHYSICS)
        chosen[own] = (state.selected(node.level, node.select) & physics)[own]
        if not chosen.any():
            return
        try:
            pairs, skipped = _count(node, state, inputs.picked(chosen))
            state.histogram_entries[node.name], reason = pairs, UNPAIRED
        except Exception as error:  # The values come from user code, and may be of any type.
            skipped = int(np.count_nonzero(chosen))
            reason = str(error) if isinstance(error, RunError) else _NO_NUMBERS
        state.count_skipped(node.name, reason, skipped)


def _count(node: HistogramNode, state: SliceState, rows: inputs.Picked) -> tuple[I64, int]:
    """The (bin, count) pairs, and the number of events in which x and y do not pair up."""
    quantities = []
    for wanted, (quantity, *_) in zip(node.inputs.values(), node.section.axes, strict=True):
        values = ak.Array(inputs.gather(state, node, wanted, rows))
        if not values.fields and str(values.type).endswith("unknown"):
            return as_pairs(np.empty(0, np.int64)), 0  # Python code gave only empty lists.
        quantities.append(_numbers(values, quantity, state.graph.split_quantity(quantity)[1]))
    if of_two_sources(state.graph, node):
        return _summed(_binned(node.section, some) for some in _all_pairs(*quantities)), 0
    events = len(quantities[0])
    if len(quantities) == 2:
        quantities = _paired(*quantities)
    return _binned(node.section, quantities), events - len(quantities[0])


def _numbers(values: ak.Array, quantity: str, path: list[str]) -> ak.Array:
    for field in path:
        if field not in values.fields:
            raise RunError(f"{quantity!r}: no field {field!r}; {suggest(field, values.fields)}")
        values = values[field]
    if values.fields:
        raise RunError(f"{quantity!r} has several fields; name one of {', '.join(values.fields)}")
    if str(values.type).rstrip("]").endswith("string"):
        raise RunError(f"{quantity!r} is text, and a histogram needs numbers")
    return values


def of_two_sources(graph: Graph, node: HistogramNode) -> bool:
    """Whether x and y are of one source each, and not of the same."""
    sources = [sources_in(graph, wanted) for wanted in node.inputs.values()]
    return [*map(len, sources)] == [1, 1] and sources[0] != sources[1]


def sources_in(graph: Graph, wanted: Input) -> set[int]:
    """The sources whose items an input has; none if it is not known to have any."""
    if wanted.source is not None:
        return {wanted.source}
    made = (maker := graph.maker(wanted)) and not isinstance(maker, UnfolderNode)
    collections = [source.collection_name for source in graph.config.sources.values()]
    return {at for at, name in enumerate(collections) if name == wanted.name and not made}


def _all_pairs(x: ak.Array, y: ak.Array) -> Iterator[list[ak.Array]]:
    """Pair each item of x with each item of y, taking a few items of y at a time."""
    while (some := ak.to_numpy(ak.fill_none(ak.num(y), 0)) > 0).any():
        x, y = x[some], y[some]
        step = max(_PAIRS_AT_ONCE // max(int(ak.sum(ak.num(x))), 1), 1)
        yield _paired(*ak.unzip(ak.cartesian([x, y[:, :step]], axis=1)))
        y = y[:, step:]


def _paired(x: ak.Array, y: ak.Array) -> list[ak.Array]:
    """Give x and y the same shape, and drop the events in which their lists differ in length."""
    x, y = (ak.from_regular(values, axis=None) for values in (x, y))
    for axis in range(1, min(x.ndim, y.ndim)):
        same = ak.num(x, axis) == ak.num(y, axis)
        while same.ndim > 1:
            same = ak.all(same, axis=-1)
        if not ak.all(same := ak.fill_none(same, True)):
            x, y = x[same], y[same]
    return list(ak.broadcast_arrays(x, y))


def _binned(section: Histogram, quantities: list[ak.Array]) -> I64:
    bins = 0
    for (_, size, low, high), values in zip(section.axes, _entries(quantities), strict=True):
        # Multiplying first is exact for integers on a bin's edge, which `hist` can put below it.
        place = np.floor((values - low) * size / (high - low))
        bins = bins * (size + 2) + np.fmin(np.maximum(place, -1), size).astype(np.int64) + 1
    # With few entries for the bins, sorting the entries is quicker than a table of all bins.
    if prod(shape(section)) > 16 * np.size(bins):
        return np.stack(np.unique(bins, return_counts=True), axis=1)
    return as_pairs(np.bincount(bins))


def _summed(counts: Iterable[I64]) -> I64:
    total = as_pairs(np.empty(0, np.int64))
    for pairs in counts:
        if len(total):
            both = np.concatenate([total, pairs])
            bins, places = np.unique(both[:, 0], return_inverse=True)
            pairs = np.stack([bins, np.bincount(places, both[:, 1]).astype(np.int64)], axis=1)
        total = pairs
    return total


def _entries(quantities: list[ak.Array]) -> list[Any]:
    """Flat numbers, without the entries that hold None."""
    if all(values.layout.is_numpy for values in quantities):
        flat = [values.layout.data.ravel() for values in quantities]
    else:
        layouts = (ak.flatten(values, axis=None, highlevel=False) for values in quantities)
        flat = [ak.to_numpy(arrays.without_index(layout)) for layout in layouts]
    return [values.astype(np.float64, casting="same_kind", copy=False) for values in flat]
