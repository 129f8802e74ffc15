"""Counts a run's events and rows for each second, and stores those counts with the commits."""

import os
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from math import floor
from pathlib import Path
from typing import Any

import numpy as np

from daqmill.config.schema import Config
from daqmill.data.counts import LevelCounts
from daqmill.data.kernel import I64
from daqmill.rows import START
from daqmill.runs.formatting import main_level
from daqmill.runs.plots import rates
from daqmill.wire.payloads import SliceContents

# The journal holds up to this many rows, so the file needs to be synced only once in so many.
_MOST_RECENT_ROWS = 8


class CountHistory:
    """The writer of the table that `runs.plots.rates` describes."""

    def __init__(self, config: Config, directory: Path, last: Mapping[str, Any]) -> None:
        """`last` is the last record of the run's journal."""
        live = any(source.live for source in config.sources.values())
        clock = rates.TAKEN if live else rates.KEYS if config.build.by == "time" else rates.READ
        new = {"clock": clock, "partial": last["key"] > START, "rows": 0, "recent": []}
        self._state = dict(last.get("rates") or new | {"until": time.time()})
        self._path = directory / rates.NAME
        self._columns = {
            name: column for column, name in enumerate(config.sources, rates.FIRST_SOURCE_COLUMN)
        }
        self._width = rates.FIRST_SOURCE_COLUMN + len(self._columns)
        self._recent = np.array(self._state["recent"], np.int64).reshape(-1, self._width)
        self._added_at = time.time()

    def add(self, slices: Sequence[SliceContents], now: float) -> None:
        """Add the slices of one commit. It takes the entry "taken" out of their reports."""
        taken, untimed = list[tuple[str, I64]](), Counter[int]()
        for contents in slices:
            counts = contents.batch.counts
            events = counts.levels.get(main_level(vars(counts)), LevelCounts())
            untimed.update({1: events.built, 2: events.accepted})
            for name, report in contents.reports.items():
                if (pairs := report.pop("taken", None)) is not None:
                    taken.append((name, pairs))
                elif name in counts.sources:
                    rows = counts.sources[name]
                    untimed[self._columns[name]] += rows.built + rows.unclaimed
        if slices:
            self._count(taken, untimed, now)
            self._added_at, self._state = now, self._state | {"until": now}

    def _count(self, taken: list[tuple[str, I64]], untimed: Counter[int], now: float) -> None:
        """`taken` has sources with their pairs of a second and a number of rows.

        The `untimed` counts, by column, are shared out over the seconds as those rows are. Without
        any such rows, they are shared out over the time since the commit before.
        """
        pairs = np.concatenate([np.empty((0, 2), np.int64), *(pairs for _, pairs in taken)])
        if len(pairs):
            seconds, places = np.unique(pairs[:, 0], return_inverse=True)
            table = np.zeros((len(seconds), self._width), np.int64)
            columns = [self._columns[name] for name, _ in taken]
            np.add.at(table, (places, np.repeat(columns, [len(p) for _, p in taken])), pairs[:, 1])
            shares = table.sum(axis=1).cumsum() / table.sum()
        elif self._state["clock"] == rates.KEYS or not untimed.total():
            return
        else:
            since = min(self._added_at, now - 1e-3)
            seconds = np.arange(floor(since), floor(now) + 1)
            table = np.zeros((len(seconds), self._width), np.int64)
            shares = (np.minimum(seconds + 1, now) - since) / (now - since)
        table[:, 0] = seconds
        shared = np.rint(np.outer(shares, list(untimed.values()))).astype(np.int64)
        table[:, list(untimed)] += np.diff(shared, axis=0, prepend=0)
        table = np.concatenate([self._recent, table])
        table = table[table[:, 0].argsort()]
        seconds, starts = np.unique(table[:, 0], return_index=True)
        self._recent = np.add.reduceat(table, starts)
        self._recent[:, 0] = seconds

    def sync(self) -> dict[str, Any]:
        """Make the counts durable, and return what the journal is to record of them."""
        rows = self._state["rows"]
        if len(self._recent) > _MOST_RECENT_ROWS:
            with os.fdopen(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
                if os.fstat(file.fileno()).st_size < rows * self._recent[0].nbytes:
                    # Somebody has deleted the file. Zeros in its place would look like a silence.
                    rows, self._state = 0, self._state | {"partial": True}
                file.seek(rows * self._recent[0].nbytes)
                file.write(self._recent.astype("<i8").tobytes())
                file.flush()
                os.fdatasync(file.fileno())
            rows, self._recent = rows + len(self._recent), self._recent[:0]
        self._state = self._state | {"rows": rows, "recent": self._recent.tolist()}
        return self._state
