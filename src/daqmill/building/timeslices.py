"""Building by time: hits are merged, and cut by a fixed grid."""

from collections.abc import Mapping, Sequence

import numpy as np

from daqmill.building.hits import in_lists, merged_hits
from daqmill.building.order import cells
from daqmill.data.batch import Table
from daqmill.rows import Rows


def build_timeslices(
    collections: Mapping[str, Sequence[tuple[int, Rows]]], sources: int, grid: int
) -> Table:
    """The timeslices that hold a hit."""
    merged = {name: merged_hits(blocks, "time") for name, blocks in collections.items()}
    starts = np.unique(np.concatenate([cells(time, grid)[0] for time, _ in merged.values()]))
    lists = {
        name: in_lists(hits, np.append(time.searchsorted(starts), len(time)))
        for name, (time, hits) in merged.items()
    }
    return Table.of(starts, sources, collections=lists)
