"""Adds up the histograms in the tap, and stores them with each commit.

In the log, the bins of all histograms are numbered through, with their flow bins.
"""

from collections.abc import Mapping
from itertools import accumulate
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from daqmill.components.histograms.bins import as_pairs, shape
from daqmill.config.components import Histogram
from daqmill.data.batch import Batch
from daqmill.data.kernel import I64
from daqmill.disk.durable import GrowingFile, lost_file_error, rename
from daqmill.errors import RunError
from daqmill.outputs.closed import check_closed, note_closed
from daqmill.runs.reading import HISTOGRAMS, read_histograms

if TYPE_CHECKING:
    import hist

# The version of the log's format, which is part of its name.
_VERSION = 1
# A shorter log is not worth starting again: it is read back in about a millisecond.
_LEAST_LOG_BYTES = 1 << 20


def _log_path(directory: Path, generation: int) -> Path:
    return directory / f".histograms-v{_VERSION}-{generation}"


def _first_bins(sections: Mapping[str, Histogram]) -> list[int]:
    """The number of each histogram's first bin, and then the number of all bins."""
    return [0, *accumulate(prod(shape(section)) for section in sections.values())]


def _read_log(sections: Mapping[str, Histogram], directory: Path, state: Any) -> I64:
    counts = np.zeros(_first_bins(sections)[-1], np.int64)
    if state and state["bytes"]:
        pairs = np.fromfile(_log_path(directory, state["generation"]), "<i8", state["bytes"] // 8)
        if pairs.nbytes != state["bytes"]:
            raise RunError(
                f"{_log_path(directory, state['generation'])} is shorter than what was committed"
            )
        np.add.at(counts, pairs[::2], pairs[1::2])
    return counts


def _by_name(sections: Mapping[str, Histogram], counts: I64) -> dict[str, I64]:
    parts = zip(sections.items(), np.split(counts, _first_bins(sections)[1:]), strict=False)
    return {name: part.reshape(shape(section)) for (name, section), part in parts}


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
    return _histograms(sections, _read_log(sections, directory, state))


class HistogramSink:
    """The sink of all histograms.

    It appends each commit's counts to a log. A long log is replaced by one that has the totals.
    """

    def __init__(self, sections: Mapping[str, Histogram], directory: Path, state: Any) -> None:
        self._sections, self._directory = sections, directory
        self._state = dict(state or {"generation": 0, "bytes": 0, "saved": False})
        self._first_bins = dict(zip(sections, _first_bins(sections), strict=False))
        self._totals = _read_log(sections, directory, self._state)
        self._pending: list[I64] = []
        self._limit_bytes = _LEAST_LOG_BYTES
        self._has_old_logs = True
        self._file: GrowingFile | None = None

    @property
    def counts(self) -> dict[str, I64]:
        """The counts of each histogram, with flow bins. `write` adds to these very arrays."""
        return _by_name(self._sections, self._totals)

    def prepare(self, batch: Batch) -> list[I64]:
        entries = batch.histogram_entries.items()
        return [pairs + np.array([self._first_bins[name], 0]) for name, pairs in entries]

    def write(self, prepared: list[I64]) -> None:
        if self._state["saved"]:  # The run was stopped, and now goes on.
            saved = committed(self._sections, self._directory, self._state)
            self._state["saved"] = False
            for name, counts in self.counts.items():
                counts[...] = saved[name].values(flow=True)
            self._pending.append(as_pairs(self._totals))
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
            self._pending, self._has_old_logs = [], True
            self.close()

    def sync(self) -> Any:
        if any(map(len, self._pending)):
            pairs, state = np.concatenate(self._pending), dict(self._state)
            if state["bytes"] + pairs.nbytes > self._limit_bytes:
                pairs = as_pairs(self._totals)
                state |= {"generation": state["generation"] + 1, "bytes": 0}
                self._limit_bytes = max(
                    _LEAST_LOG_BYTES, 4 * pairs.nbytes, self._totals.nbytes // 4
                )
                self._has_old_logs = True
                self.close()
            path = _log_path(self._directory, state["generation"])
            self._file = self._file or GrowingFile(path, state["bytes"])
            self._file.append(pairs.astype("<i8", copy=False))
            self._state, self._pending = state | {"bytes": self._file.size}, []
        if self._file:
            self._file.sync()
        elif self._state["saved"] and not check_closed(self._directory / HISTOGRAMS):
            raise lost_file_error(self._directory / HISTOGRAMS)
        return dict(self._state)

    def settle(self) -> None:
        if self._has_old_logs:
            for log in self._directory.glob(".histograms-v*"):
                if (
                    log != _log_path(self._directory, self._state["generation"])
                    or self._state["saved"]
                ):
                    log.unlink()
            self._has_old_logs = False

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None
