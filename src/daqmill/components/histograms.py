"""Histograms: workers count each slice into bins, and the tap adds the counts up.

Counts travel and are stored as (bin, count) pairs, so their cost follows the entries, not the bins.
The bins of all histograms, with their flow bins, are numbered through.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from math import ceil, prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

import awkward as ak
import numpy as np

from daqmill.components.execution import inputs
from daqmill.components.execution.slice_state import SliceState
from daqmill.components.model.graph import Graph, Input, Node
from daqmill.config.components import Histogram
from daqmill.data import arrays
from daqmill.data.batch import Batch
from daqmill.data.counts import increase
from daqmill.data.kernel import I64
from daqmill.disk.durable import GrowingFile, lost_file_error, rename
from daqmill.errors import RunError, suggest
from daqmill.outputs.closed import check_closed, note_closed
from daqmill.rows import PHYSICS
from daqmill.runs.reading import HISTOGRAMS, read_histograms

if TYPE_CHECKING:
    import hist

_VERSION = 1
_LEAST_LOG_BYTES = 1 << 20
# Pairs grow as the square of the hits. This many take about 100 MB while they are counted.
_PAIRS_AT_ONCE = 1 << 21

UNPAIRED = (
    "x and y do not pair up; take fields of one collection, or of two sources, "
    "or for one of them a number an event"
)
_NO_NUMBERS = "its values are not real numbers"


def _shape(section: Histogram) -> tuple[int, ...]:
    return tuple(bins + 2 for _, bins, _, _ in section.axes)


def _pairs(counts: I64) -> I64:
    bins = np.flatnonzero(counts)
    return np.stack([bins, counts[bins]], axis=1)


def fill(node: Node, work: SliceState) -> None:
    """A plot must not end a run, so events that cannot be counted are skipped, with the reason."""
    section, table, own = node.section, work.tables[node.level], work.own(node.level)
    chosen = np.zeros(len(table), np.bool_)
    physics = work.graph.levels[node.level].intervals | (table.kind == PHYSICS)
    chosen[own] = (work.selected(node.level, section.select) & physics)[own]
    if not chosen.any():
        return
    try:
        pairs, skipped = _count(node, work, inputs.picked(chosen))
        work.sums[f"histograms/{node.name}"], reason = pairs, UNPAIRED
    except Exception as error:  # the values are user code's, and may be of any type
        skipped = int(np.count_nonzero(chosen))
        reason = str(error) if isinstance(error, RunError) else _NO_NUMBERS
    _skip(work, node.name, reason, skipped)


def skip_failed(node: Node, work: SliceState, trace: str, events: int) -> None:
    """A component that only histograms need has failed on some events, which stay in the run."""
    # Messages may differ from event to event, and the summary must not grow with them.
    line = re.findall(r'([^/"]+)", (line \d+)', trace)[:1]
    error = re.findall(r"^([\w.]+)(?::|$)", trace, re.MULTILINE)[-1:]
    cause = ", ".join([*error, *line[0]]) if line else re.sub(r"\d+", "N", trace.splitlines()[0])
    work.counts.component(node.name).failed += int(events)
    for name in node.serves_plots:
        _skip(work, name, f"{node.name} failed ({cause})", events)


def _skip(work: SliceState, name: str, reason: str, events: int) -> None:
    if events:
        increase(work.counts.histogram(name).skipped, reason, int(events))


def _count(node: Node, work: SliceState, rows: inputs.Picked) -> tuple[I64, int]:
    """The (bin, count) pairs, and the number of events in which x and y do not pair up."""
    quantities = []
    for wanted, (quantity, *_) in zip(node.inputs.values(), node.section.axes, strict=True):
        values = ak.Array(inputs.gather(work, node, wanted, rows))
        if not values.fields and str(values.type).endswith("unknown"):
            return _pairs(np.empty(0, np.int64)), 0  # Python code that gave only empty lists
        quantities.append(_numbers(values, quantity, work.graph.split(quantity)[1]))
    if of_two_sources(work.graph, node):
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


def of_two_sources(graph: Graph, node: Node) -> bool:
    """Whether x and y are of one source each, and not of the same."""
    sources = [sources_in(graph, wanted) for wanted in node.inputs.values()]
    return [*map(len, sources)] == [1, 1] and sources[0] != sources[1]


def sources_in(graph: Graph, wanted: Input) -> set[int]:
    """The sources whose items an input has; none if it is not known to have any."""
    if wanted.source is not None:
        return {wanted.source}
    made = (maker := graph.maker(wanted)) and maker.kind != "unfolder"
    collections = [source.collection_name for source in graph.config.sources.values()]
    return {at for at, name in enumerate(collections) if name == wanted.name and not made}


def _all_pairs(x: ak.Array, y: ak.Array) -> Iterator[list[ak.Array]]:
    """Each item of x with each of y, a few of y at a time."""
    while (some := ak.to_numpy(ak.fill_none(ak.num(y), 0)) > 0).any():
        x, y = x[some], y[some]
        step = max(_PAIRS_AT_ONCE // max(int(ak.sum(ak.num(x))), 1), 1)
        yield _paired(*ak.unzip(ak.cartesian([x, y[:, :step]], axis=1)))
        y = y[:, step:]


def _paired(x: ak.Array, y: ak.Array) -> list[ak.Array]:
    """With the same shape, and without the events in which their lists differ in length."""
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
    if prod(_shape(section)) > 16 * np.size(bins):
        return np.stack(np.unique(bins, return_counts=True), axis=1)
    return _pairs(np.bincount(bins))


def _summed(counts: Iterable[I64]) -> I64:
    total = _pairs(np.empty(0, np.int64))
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
        flat = [ak.to_numpy(arrays.direct(layout)) for layout in layouts]
    return [values.astype(np.float64, casting="same_kind", copy=False) for values in flat]


def _log(directory: Path, generation: int) -> Path:
    return directory / f".histograms-v{_VERSION}-{generation}"


def _firsts(sections: Mapping[str, Histogram]) -> list[int]:
    return [0, *accumulate(prod(_shape(section)) for section in sections.values())]


def _counts(sections: Mapping[str, Histogram], directory: Path, state: Any) -> I64:
    counts = np.zeros(_firsts(sections)[-1], np.int64)
    if state and state["bytes"]:
        pairs = np.fromfile(_log(directory, state["generation"]), "<i8", state["bytes"] // 8)
        if pairs.nbytes != state["bytes"]:
            raise RunError(
                f"{_log(directory, state['generation'])} is shorter than what was committed"
            )
        np.add.at(counts, pairs[::2], pairs[1::2])
    return counts


def _by_name(sections: Mapping[str, Histogram], counts: I64) -> dict[str, I64]:
    parts = zip(sections.items(), np.split(counts, _firsts(sections)[1:]), strict=False)
    return {name: part.reshape(_shape(section)) for (name, section), part in parts}


def _histograms(sections: Mapping[str, Histogram], counts: I64) -> dict[str, "hist.Hist[Any]"]:
    import hist

    found: dict[str, Any] = {}
    for name, values in _by_name(sections, counts).items():
        section = sections[name]
        axes = [
            hist.axis.Regular(bins, low, high, name=axis, label=quantity)
            for axis, (quantity, bins, low, high) in zip("xy", section.axes, strict=False)
        ]
        found[name] = hist.Hist(*axes, name=name, label=name)
        found[name].view(flow=True)[...] = values
    return found


def committed(
    sections: Mapping[str, Histogram], directory: Path, state: Any
) -> dict[str, "hist.Hist[Any]"]:
    """The histograms as of a journalled state of the sink "histograms".

    During a run, FileNotFoundError means that the journal has a newer state.
    """
    if state and state["saved"]:
        return read_histograms(directory)
    return _histograms(sections, _counts(sections, directory, state))


class HistogramSink:
    """Appends each commit's counts to a log, which starts again from the totals when it is long."""

    def __init__(self, sections: Mapping[str, Histogram], directory: Path, state: Any) -> None:
        self._sections, self._directory = sections, directory
        self._state = dict(state or {"generation": 0, "bytes": 0, "saved": False})
        self._firsts = {
            f"histograms/{n}": at for n, at in zip(sections, _firsts(sections), strict=False)
        }
        self._totals = _counts(sections, directory, self._state)
        self._pending: list[I64] = []
        self._limit = _LEAST_LOG_BYTES
        self._stale = True
        self._file: GrowingFile | None = None

    @property
    def counts(self) -> dict[str, I64]:
        """With flow bins. These are the arrays that `write` adds to."""
        return _by_name(self._sections, self._totals)

    def prepare(self, batch: Batch) -> list[I64]:
        sums = batch.sums
        return [sums[name] + np.array([at, 0]) for name, at in self._firsts.items() if name in sums]

    def write(self, prepared: list[I64]) -> None:
        if self._state["saved"]:  # the run was stopped, and goes on
            saved = committed(self._sections, self._directory, self._state)
            self._state["saved"] = False
            for name, counts in self.counts.items():
                counts[...] = saved[name].values(flow=True)
            self._pending.append(_pairs(self._totals))
        for pairs in prepared:
            self._totals[pairs[:, 0]] += pairs[:, 1]
        self._pending += prepared

    def finish(self) -> None:
        import uproot

        if not self._state["saved"]:
            unfinished = self._directory / f".{HISTOGRAMS}"
            with uproot.recreate(unfinished.open("w+b")) as file:
                file.update(_histograms(self._sections, self._totals))
            note_closed(self._directory / HISTOGRAMS, unfinished)
            rename(unfinished, self._directory / HISTOGRAMS)
            self._state |= {"saved": True, "bytes": 0, "generation": self._state["generation"] + 1}
            self._pending, self._stale = [], True
            self.close()

    def sync(self) -> Any:
        if any(map(len, self._pending)):
            pairs, state = np.concatenate(self._pending), dict(self._state)
            if state["bytes"] + pairs.nbytes > self._limit:
                pairs = _pairs(self._totals)
                state |= {"generation": state["generation"] + 1, "bytes": 0}
                self._limit = max(_LEAST_LOG_BYTES, 4 * pairs.nbytes, self._totals.nbytes // 4)
                self._stale = True
                self.close()
            path = _log(self._directory, state["generation"])
            self._file = self._file or GrowingFile(path, state["bytes"])
            self._file.append(pairs.astype("<i8", copy=False))
            self._state, self._pending = state | {"bytes": self._file.size}, []
        if self._file:
            self._file.sync()
        elif self._state["saved"] and not check_closed(self._directory / HISTOGRAMS):
            raise lost_file_error(self._directory / HISTOGRAMS)
        return dict(self._state)

    def settle(self) -> None:
        if self._stale:
            for log in self._directory.glob(".histograms-v*"):
                if log != _log(self._directory, self._state["generation"]) or self._state["saved"]:
                    log.unlink()
            self._stale = False

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None


# The bins that an axis is drawn with at most, by the number of axes.
_MOST_BINS = {1: 512, 2: 64}


def picture(section: Histogram, counts: I64) -> dict[str, Any]:
    """`counts`, which has flow bins, with neighbouring bins merged until a page can draw them."""
    inner, axes = counts[(slice(1, -1),) * counts.ndim], []
    for axis, (label, bins, low, high) in enumerate(section.axes):
        least = ceil(bins / _MOST_BINS[counts.ndim])
        merged = next((n for n in range(least, 2 * least) if bins % n == 0), least)
        inner = np.add.reduceat(inner, np.arange(0, bins, merged), axis)
        axes.append([label, low, low + (high - low) * merged * inner.shape[axis] / bins])
    entries = int(counts.sum())
    return {"axes": axes, "shape": list(inner.shape), "counts": inner.ravel(), "entries": entries}
