"""Building by time: hits are merged, and cut by a fixed grid."""

from collections.abc import Mapping, Sequence

import numpy as np

from daqmill.batch import Table
from daqmill.building.hits import in_lists, merged_hits
from daqmill.building.order import cells
from daqmill.rows import Rows


def build_timeslices(
    collections: Mapping[str, Sequence[tuple[int, Rows]]],
    absent: Sequence[Sequence[Sequence[int]]],
    grid: int,
) -> Table:
    """The timeslices that hold a hit. `absent` has, by source, the ranges of its silence."""
    merged = {name: merged_hits(runs, "time") for name, runs in collections.items()}
    starts = np.unique(np.concatenate([cells(time, grid)[0] for time, _ in merged.values()]))
    lists = {
        name: in_lists(hits, np.append(time.searchsorted(starts), len(time)))
        for name, (time, hits) in merged.items()
    }
    table = Table.of(starts, len(absent), collections=lists)
    for source, ranges in enumerate(absent):
        for since, until in ranges:
            first, stop = starts.searchsorted((since // grid * grid, until))
            table.missing[first:stop, source // 8] |= 1 << source % 8
    return table
