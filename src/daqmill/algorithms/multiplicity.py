"""The trigger `multiplicity`, which fires on the number of hits, sources or channels."""

from typing import Annotated, Any

import awkward as ak
import numpy as np
from pydantic import NonNegativeInt

from daqmill.components.model.declare import trigger
from daqmill.data import arrays
from daqmill.data.kernel import I64, Bool


@trigger(native=True, fields=("distinct",))
def multiplicity(
    hits: ak.Array,
    *,
    at_least: Annotated[NonNegativeInt, "The fewest that it fires on."] = 2,
    at_most: Annotated[NonNegativeInt | None, "The most. By default, no limit."] = None,
    distinct: Annotated[
        str | None, 'Count the different values of this field, such as `"source"`, and not hits.'
    ] = None,
) -> Bool:
    """Fires on the number of hits, sources or channels in an event."""
    starts, stops, items = arrays.spans(hits.layout)
    counts = stops - starts
    if distinct is not None:
        values = arrays.column(items, distinct)
        if values.dtype not in (np.uint8, np.uint16):
            values = np.unique(values, return_inverse=True)[1]
        counts = _distinct(starts, stops, values, int(values.max(initial=0)) + 1)
    fired: Bool = (counts >= at_least) & (counts <= (np.inf if at_most is None else at_most))
    return fired


@arrays.for_any_type
def _distinct(starts: I64, stops: I64, values: Any, limit: int) -> I64:
    """The number of different values, all from 0 and below `limit`, in each event."""
    counts = np.zeros(len(starts), np.int64)
    latest = np.zeros(limit, np.int64)  # for each value, 1 + the last event that has it
    for row in range(len(starts)):
        for at in range(starts[row], stops[row]):
            counts[row] += latest[values[at]] <= row
            latest[values[at]] = row + 1
    return counts
