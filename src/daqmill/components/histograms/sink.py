"""Adds up the histograms in the tap, and stores them with each commit."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from daqmill.components.histograms.bins import as_pairs
from daqmill.config.components import Histogram
from daqmill.data.batch import Batch
from daqmill.data.kernel import I64
from daqmill.disk.durable import GrowingFile, lost_file_error, rename
from daqmill.outputs.closed import check_closed, note_closed
from daqmill.runs.histograms import (
    HISTOGRAMS,
    as_histograms,
    by_name,
    committed_histograms,
    first_bins,
    log_path,
    read_log,
)

# A shorter log is not worth starting again: it is read back in about a millisecond.
_LEAST_LOG_BYTES = 1 << 20


class HistogramSink:
    """The sink of all histograms.

    It appends each commit's counts to a log. A long log is replaced by one that has the totals.
    """

    def __init__(self, sections: Mapping[str, Histogram], directory: Path, state: Any) -> None:
        self._sections, self._directory = sections, directory
        self._state = dict(state or {"generation": 0, "bytes": 0, "saved": False})
        self._first_bins = dict(zip(sections, first_bins(sections), strict=False))
        self._totals = read_log(sections, directory, self._state)
        self._pending: list[I64] = []
        self._limit_bytes = _LEAST_LOG_BYTES
        self._has_old_logs = True
        self._file: GrowingFile | None = None

    @property
    def counts(self) -> dict[str, I64]:
        """The counts of each histogram, with flow bins. `write` adds to these very arrays."""
        return by_name(self._sections, self._totals)

    def prepare(self, batch: Batch) -> list[I64]:
        entries = batch.histogram_entries.items()
        return [pairs + np.array([self._first_bins[name], 0]) for name, pairs in entries]

    def write(self, prepared: list[I64]) -> None:
        if self._state["saved"]:  # The run was stopped, and now goes on.
            saved = committed_histograms(self._sections, self._directory, self._state)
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
                file.update(as_histograms(self._sections, self._totals))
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
            path = log_path(self._directory, state["generation"])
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
                    log != log_path(self._directory, self._state["generation"])
                    or self._state["saved"]
                ):
                    log.unlink()
            self._has_old_logs = False

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None
