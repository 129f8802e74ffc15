"""The unfolder `chunks`, which makes subevents of a fixed size."""

from typing import Annotated

import awkward as ak
import numpy as np
from pydantic import Field

from daqmill.components.model.declare import unfolder
from daqmill.data import arrays
from daqmill.data.fragments import offsets_of


@unfolder(native=True, exhaustive=True)
def chunks(
    *,
    size: Annotated[int, Field(ge=1, lt=2**40), "The most items of a collection in one child."],
    **collections: ak.Array,
) -> dict[str, ak.Array]:
    """Each child has the next `size` items of each collection; the last has what is left."""
    spans = {name: arrays.spans(items.layout) for name, items in collections.items()}
    longest = np.maximum.reduce([stops - starts for starts, stops, _ in spans.values()])
    counts = -(-longest // size)
    offsets = offsets_of(counts)
    skipped = (np.arange(offsets[-1]) - np.repeat(offsets[:-1], counts)) * size
    result = {}
    for name, (starts, stops, items) in spans.items():
        limit = np.repeat(stops, counts)
        first = np.minimum(np.repeat(starts, counts) + skipped, limit)
        parts = arrays.spanned(first, np.minimum(first + size, limit), items)
        result[name] = ak.Array(arrays.listed(offsets, parts))
    return result
