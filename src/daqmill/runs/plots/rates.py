"""A run's counts for each second, as they are stored, and the rates that follow from them.

The table has a row of 64-bit integers for each second in which something came: the second, the
events built and accepted, and the rows of each source. A second may have several rows, which add
up. The journal has the last few rows, and says how many of those in the file are committed.
"""

from collections.abc import Mapping
from datetime import datetime
from math import ceil, floor
from pathlib import Path
from typing import Any

import numpy as np

from daqmill.data.kernel import F64, I64
from daqmill.errors import RunError
from daqmill.runs.plots.packing import packed
from daqmill.runs.plots.queries import MOST_PICTURE_BINS, RatesQuery
from daqmill.units import SECOND

NAME = "rates-v1.bin"
# The columns before those of the sources: the second, and the events built and accepted.
FIRST_SOURCE_COLUMN = 3
# The seconds are Unix times at which live data were taken, or the times of the hits in files, or
# Unix times at which files without times were read.
TAKEN, KEYS, READ = "taken", "keys", "read"
# Sources differ in how soon their rows are written, so this much before the newest is incomplete.
_INCOMPLETE_SECONDS = 1
# After its last row, a run takes up to this long to end. That is not drawn as a time without data.
_ENDING_SECONDS = 4


def rates(
    directory: Path,
    state: Mapping[str, Any],
    summary: Mapping[str, Any],
    query: RatesQuery,
    now: float | None,
    quiet: bool,
) -> dict[str, Any]:
    """The counts between `edges`, in a row for each name.

    `now` is given for a run that is going on, and `quiet` says that it has nothing left to write.
    """
    sources = list(summary["sources"])
    tables = _tables(directory, state, FIRST_SOURCE_COLUMN + len(sources))
    seconds = [np.array(table[:, 0]) for table in tables]
    names, column = (
        (sources, FIRST_SOURCE_COLUMN) if query.of == "sources" else (["built", "accepted"], 1)
    )
    begin, end = _span(state, summary, np.concatenate(seconds), now, quiet)
    latest = max(now, end) if now and state["clock"] != KEYS else end
    wanted = sorted(query.range or (latest - query.last if query.last else begin, latest))
    low, high = (min(max(at, begin), end) for at in wanted)
    most = min(query.most, max(MOST_PICTURE_BINS // len(names), 1))
    step = max(ceil((high - low) / most), 1)
    edges = _edges(low, high, step, begin, end)
    counts = np.zeros((len(names), len(edges) - 1))
    for table, at in zip(tables, seconds, strict=True):
        inside = (at >= edges[0]) | (edges[0] == begin)
        rows = np.flatnonzero(inside & (at < edges[-1]) & (high > low))
        bins = np.maximum(edges.searchsorted(at[rows], "right") - 1, 0)
        for index, sums in enumerate(counts):
            sums += np.bincount(bins, table[rows, column + index], len(sums))
    origin = state["clock"] == KEYS and summary.get("origin")
    return {
        "clock": state["clock"],
        "origin": datetime.fromisoformat(origin).timestamp() if origin else None,
        "begin": begin,
        "end": end,
        "latest": latest,
        "names": names,
        "edges": packed(edges),
        "counts": packed(counts),
    }


def _tables(directory: Path, state: Mapping[str, Any], width: int) -> list[I64]:
    recent = np.array(state["recent"], np.int64).reshape(-1, width)
    if not state["rows"]:
        return [recent]
    try:
        stored = np.memmap(directory / NAME, "<i8", "r", shape=(state["rows"], width))
    except (OSError, ValueError):
        raise RunError(f"{directory / NAME} is missing, or shorter than was committed") from None
    return [np.asarray(stored), recent]


def _span(
    state: Mapping[str, Any],
    summary: Mapping[str, Any],
    seconds: I64,
    now: float | None,
    quiet: bool,
) -> tuple[float, float]:
    """The times between which the counts are complete."""
    if state["clock"] == KEYS:
        timed = [s for s in summary["sources"].values() if "last" in s and "follows" not in s]
        begin = min((source["first"] for source in timed), default=0) / SECOND
        end = (max((source["last"] for source in timed), default=-1) + 1) / SECOND
    else:
        begin, end = state["until"] - summary["seconds"], state["until"]
    # A run that release 0.1.0 began has no counts of the time before it was resumed.
    begin = max(begin, int(seconds.min())) if state["partial"] and len(seconds) else begin
    if now is not None and state["clock"] != KEYS:
        end = floor(now if quiet else seconds.max(initial=0)) - _INCOMPLETE_SECONDS
    elif state["clock"] == TAKEN and max(begin + 1, end - _ENDING_SECONDS) < seconds.max(initial=0):
        end = int(seconds.max())
    return begin, max(begin, end)


def _edges(low: float, high: float, step: int, begin: float, end: float) -> F64:
    """Multiples of `step`. A short piece at an end of the run, which is noisy, joins the next."""
    edges = np.arange(floor(low / step), max(ceil(high / step), floor(low / step) + 1) + 1) * step
    inner = edges[1:-1]
    inner = inner[(inner >= begin + step / 2) & (inner <= end - step / 2)]
    return np.array([max(edges[0], begin), *inner, min(edges[-1], end)], np.float64)
