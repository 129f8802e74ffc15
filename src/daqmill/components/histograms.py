"""Histograms: workers count each slice into bins, and the tap adds the counts up.

Counts travel and are stored as (bin, count) pairs, so their cost follows the entries, not the bins.
The bins of all histograms, with their flow bins, are numbered through.
"""

from collections.abc import Mapping
from itertools import accumulate
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

import awkward as ak
import numpy as np

from daqmill import arrays
from daqmill.batch import Batch
from daqmill.components import inputs
from daqmill.components.graph import Node
from daqmill.components.work import Work
from daqmill.config.components import Histogram
from daqmill.errors import RunError, suggest
from daqmill.kernel import I64
from daqmill.outputs.closed import check_closed, note_closed
from daqmill.outputs.durable import GrowingFile, gone, rename
from daqmill.outputs.reading import HISTOGRAMS, read_histograms
from daqmill.rows import PHYSICS

if TYPE_CHECKING:
    import hist

_VERSION = 1
_LEAST_LOG_BYTES = 1 << 20


def _shape(section: Histogram) -> tuple[int, ...]:
    return tuple(bins + 2 for _, bins, _, _ in section.axes)


def _pairs(counts: I64) -> I64:
    bins = np.flatnonzero(counts)
    return np.stack([bins, counts[bins]], axis=1)


def fill(node: Node, work: Work) -> None:
    section, table, own = node.section, work.tables[node.level], work.own(node.level)
    chosen = np.zeros(len(table), np.bool_)
    physics = work.graph.levels[node.level].intervals | (table.kind == PHYSICS)
    chosen[own] = (work.selected(node.level, section.select) & physics)[own]
    if not chosen.any():
        return
    quantities = []
    for wanted, (quantity, *_) in zip(node.inputs.values(), section.axes, strict=True):
        values = ak.Array(inputs.gather(work, node, wanted, inputs.picked(chosen)))
        if not values.fields and str(values.type).endswith("unknown"):
            return  # Python code that gave only empty lists
        for field in work.graph.split(quantity)[1]:
            if field not in values.fields:
                raise RunError(f"{quantity!r}: no field {field!r}; {suggest(field, values.fields)}")
            values = values[field]
        if values.fields:
            raise RunError(
                f"{quantity!r} has several fields; name one of {', '.join(values.fields)}"
            )
        if str(values.type).rstrip("]").endswith("string"):
            raise RunError(f"{quantity!r} is text, and a histogram needs numbers")
        quantities.append(values)
    if len({wanted.source for wanted in node.inputs.values()} - {None}) == 2:
        quantities = ak.unzip(ak.cartesian(quantities, axis=1))  # two sources' hits, in all pairs
    bins = 0
    for (_, size, low, high), values in zip(section.axes, _entries(quantities), strict=True):
        # Multiplying first is exact for integers on a bin's edge, which `hist` can put below it.
        place = np.floor((values - low) * size / (high - low))
        bins = bins * (size + 2) + np.fmin(np.maximum(place, -1), size).astype(np.int64) + 1
    if prod(_shape(section)) > 16 * np.size(bins):
        pairs = np.stack(np.unique(bins, return_counts=True), axis=1)
    else:
        pairs = _pairs(np.bincount(bins))
    work.sums[f"histograms/{node.name}"] = pairs


def _entries(quantities: list[ak.Array]) -> list[Any]:
    """Flat numbers, paired up if there are two axes, and without the entries that hold None."""
    if len(quantities) == 2:
        try:
            quantities = ak.broadcast_arrays(*quantities)
        except ValueError:
            raise RunError(
                "x and y must pair up: fields of one collection, or of two sources, "
                "or one of them a number an event"
            ) from None
    if all(values.layout.is_numpy for values in quantities):
        return [np.asarray(values.layout.data, np.float64).ravel() for values in quantities]
    flat = [arrays.direct(ak.flatten(values, axis=None, highlevel=False)) for values in quantities]
    return [ak.to_numpy(values).astype(np.float64, copy=False) for values in flat]


def _log(folder: Path, generation: int) -> Path:
    return folder / f".histograms-v{_VERSION}-{generation}"


def _firsts(sections: Mapping[str, Histogram]) -> list[int]:
    return [0, *accumulate(prod(_shape(section)) for section in sections.values())]


def _counts(sections: Mapping[str, Histogram], folder: Path, state: Any) -> I64:
    counts = np.zeros(_firsts(sections)[-1], np.int64)
    if state and state["bytes"]:
        pairs = np.fromfile(_log(folder, state["generation"]), "<i8", state["bytes"] // 8)
        if pairs.nbytes != state["bytes"]:
            raise RunError(
                f"{_log(folder, state['generation'])} is shorter than what was committed"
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
    sections: Mapping[str, Histogram], folder: Path, state: Any
) -> dict[str, "hist.Hist[Any]"]:
    """The histograms as of a journalled state of the sink "histograms".

    During a run, FileNotFoundError means that the journal has a newer state.
    """
    if state and state["saved"]:
        return read_histograms(folder)
    return _histograms(sections, _counts(sections, folder, state))


class HistogramSink:
    """Appends each commit's counts to a log, which starts again from the totals when it is long."""

    def __init__(self, sections: Mapping[str, Histogram], folder: Path, state: Any) -> None:
        self._sections, self._folder = sections, folder
        self._state = dict(state or {"generation": 0, "bytes": 0, "saved": False})
        self._firsts = {
            f"histograms/{n}": at for n, at in zip(sections, _firsts(sections), strict=False)
        }
        self._totals = _counts(sections, folder, self._state)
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
        for pairs in prepared:
            self._totals[pairs[:, 0]] += pairs[:, 1]
        self._pending += prepared

    def finish(self) -> None:
        import uproot

        if not self._state["saved"]:
            unfinished = self._folder / f".{HISTOGRAMS}"
            with uproot.recreate(unfinished.open("w+b")) as file:
                file.update(_histograms(self._sections, self._totals))
            note_closed(self._folder / HISTOGRAMS, unfinished)
            rename(unfinished, self._folder / HISTOGRAMS)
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
            path = _log(self._folder, state["generation"])
            self._file = self._file or GrowingFile(path, state["bytes"])
            self._file.append(pairs.astype("<i8", copy=False))
            self._state, self._pending = state | {"bytes": self._file.size}, []
        if self._file:
            self._file.sync()
        elif self._state["saved"] and not check_closed(self._folder / HISTOGRAMS):
            raise gone(self._folder / HISTOGRAMS)
        return dict(self._state)

    def settle(self) -> None:
        if self._stale:
            for log in self._folder.glob(".histograms-v*"):
                if log != _log(self._folder, self._state["generation"]) or self._state["saved"]:
                    log.unlink()
            self._stale = False

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None
