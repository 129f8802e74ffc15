"""Adds up the histograms in the tap, and stores them with each commit."""

from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from daqmill.components.histograms.root_file import write_histograms
from daqmill.config.components import Histogram
from daqmill.data.batch import Batch
from daqmill.data.kernel import F64, I64
from daqmill.disk.durable import GrowingFile, lost_file_error, rename
from daqmill.outputs.closed import check_closed, note_closed
from daqmill.runs.histograms import (
    HISTOGRAMS,
    by_name,
    cells_of_member,
    first_cells,
    log_path,
    logged_pairs,
    placed,
    read_saved,
    shape,
)

# A shorter log is not worth starting again: it is read back in about a millisecond.
_LEAST_LOG_BYTES = 1 << 20
# A log is started again when it has this many pairs for each filled cell. That then adds at most
# a third to the bytes that are written.
_PAIRS_PER_CELL = 4
_PAIR_BYTES = 16


class HistogramSink:
    """The sink of all histograms.

    It appends each commit's counts to a log. A long log is replaced by one that has the totals. It
    knows which cells are filled, so no commit has a cost that grows with the number of bins.
    """

    def __init__(self, sections: Mapping[str, Histogram], directory: Path, state: Any) -> None:
        self._sections, self._directory = sections, directory
        self._state = dict(state or {"generation": 0, "bytes": 0, "saved": False})
        *firsts, cells = first_cells(sections)
        self._first_cells = dict(zip(sections, firsts, strict=True))
        self._totals = np.zeros(cells, np.int64)
        self._counts = by_name(sections, self._totals)
        pairs = logged_pairs(directory, self._state)
        np.add.at(self._totals, pairs[:, 0], pairs[:, 1])
        # These are the cells that have ever been filled. They are sorted only when needed.
        self._filled = [_distinct(pairs[:, 0])]
        self._filled_count = len(self._filled[0])
        self._pending: list[I64] = []
        self._has_old_logs = True
        self._file: GrowingFile | None = None

    @property
    def counts(self) -> dict[str, Any]:
        """The contents of each histogram, with flow bins. `write` adds to these very arrays."""
        return self._counts

    def filled(self) -> dict[str, tuple[I64, Any]]:
        """For each histogram, the sorted flat indices of its filled bins, and their contents."""
        cells, found = _distinct(np.concatenate(self._filled[:])), {}
        for name, section, first in placed(self._sections):
            start, stop = np.searchsorted(cells, [first, first + prod(shape(section))])
            bins = cells[start:stop] - first
            found[name] = bins, self._counts[name].ravel()[bins]
        return found

    def prepare(self, batch: Batch) -> list[tuple[I64, I64] | tuple[I64, I64, F64]]:
        """The distinct cells and their counts; or with weights those cells, and all terms."""
        prepared: list[tuple[I64, I64] | tuple[I64, I64, F64]] = []
        for name, pairs in batch.histogram_entries.items():
            section, cells = self._sections[name], pairs[:, 0] + self._first_cells[name]
            if section.weight:
                weights = pairs[:, 1].view(np.float64)
                cells = np.concatenate([cells, cells + cells_of_member(section) // 2])
                prepared.append((_distinct(cells), cells, np.concatenate([weights, weights**2])))
            else:
                prepared.append((cells, pairs[:, 1]))
        return prepared

    def write(self, prepared: list[Any]) -> None:
        if self._state["saved"]:  # The run was stopped, and now goes on.
            saved = read_saved(self._sections, self._directory)
            self._state["saved"] = False
            cells = np.flatnonzero(saved)
            self._totals[cells] = saved[cells]
            self._filled, self._filled_count = [cells], len(cells)
            self._pending.append(np.stack([cells, saved[cells]], axis=1))
        for cells, *terms in prepared:
            before = self._totals[cells]
            if len(terms) == 1:
                self._totals[cells] = before + terms[0]
            else:
                np.add.at(self._totals.view(np.float64), *terms)
            increments = self._totals[cells] - before
            self._pending.append(np.stack([cells, increments], axis=1))
            if len(fresh := cells[(before == 0) & (increments != 0)]):
                self._filled.append(fresh)
                self._filled_count += len(fresh)

    def finish(self) -> None:
        if not self._state["saved"]:
            unfinished = self._directory / f".{HISTOGRAMS}"
            filled = {name: bins for name, (bins, _) in self.filled().items()}
            write_histograms(unfinished, self._sections, self._totals, filled)
            note_closed(self._directory / HISTOGRAMS, unfinished)
            rename(unfinished, self._directory / HISTOGRAMS)
            self._state |= {"saved": True, "bytes": 0, "generation": self._state["generation"] + 1}
            self._pending, self._has_old_logs = [], True
            self.close()

    def sync(self) -> Any:
        if any(map(len, self._pending)):
            pairs, state = np.concatenate(self._pending), dict(self._state)
            limit = max(_LEAST_LOG_BYTES, _PAIRS_PER_CELL * _PAIR_BYTES * self._filled_count)
            if state["bytes"] + pairs.nbytes > limit:
                cells = _distinct(np.concatenate(self._filled))
                self._filled, self._filled_count = [cells], len(cells)
                pairs = np.stack([cells, self._totals[cells]], axis=1)
                state |= {"generation": state["generation"] + 1, "bytes": 0}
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


def _distinct(cells: I64) -> I64:
    """The different cells, in order. `np.unique` would hash them first, which is much slower."""
    cells = np.sort(cells)
    found: I64 = cells[np.diff(cells, prepend=-1) != 0]
    return found
