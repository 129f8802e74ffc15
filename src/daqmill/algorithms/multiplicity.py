"""A trigger on the number of hits, sources or channels."""

import awkward as ak
import numpy as np
from pydantic import NonNegativeInt

from daqmill import arrays
from daqmill.components.declare import trigger
from daqmill.kernel import Bool


@trigger(native=True, fields=("distinct",))
def multiplicity(
    hits: ak.Array,
    *,
    at_least: NonNegativeInt = 2,
    at_most: NonNegativeInt | None = None,
    distinct: str | None = None,
) -> Bool:
    """Counts hits or, with `distinct`, the different values that they have in that field."""
    starts, stops, items = arrays.spans(hits.layout)
    counts = stops - starts
    if distinct is not None:
        values = arrays.records(values=arrays.column(items, distinct)).content("values")
        ordered = ak.sort(ak.Array(arrays.spanned(starts, stops, values)), axis=1)
        counts = counts - ak.to_numpy(ak.sum(ordered[:, 1:] == ordered[:, :-1], axis=1))
    fired: Bool = (counts >= at_least) & (counts <= (np.inf if at_most is None else at_most))
    return fired
