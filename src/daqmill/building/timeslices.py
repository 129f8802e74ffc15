"""Building by time: hits are merged, and cut by a fixed grid."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from daqmill.building.hits import in_lists
from daqmill.building.order import cells
from daqmill.data.batch import Table
from daqmill.data.kernel import I64


def build_timeslices(merged: Mapping[str, tuple[I64, Any]], sources: int, grid: int) -> Table:
    """The timeslices that hold a hit. `merged` has each collection's times and items."""
    starts = np.unique(np.concatenate([cells(time, grid)[0] for time, _ in merged.values()]))
    lists = {
        name: in_lists(hits, np.append(time.searchsorted(starts), len(time)))
        for name, (time, hits) in merged.items()
    }
    return Table.of(starts, sources, collections=lists)
