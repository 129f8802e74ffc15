"""Linear calibration."""

from typing import Any

import awkward as ak
import numpy as np

from daqmill import arrays
from daqmill.components.declare import factory


@factory(native=True, fields=("field",))
def linear(
    hits: ak.Array,
    *,
    field: str = "energy",
    gain: float | dict[int, float] = 1.0,
    offset: float | dict[int, float] = 0.0,
    by: str = "channel",
) -> ak.Array:
    """The hits, with `field` as `gain * field + offset`. Each may be a table by the field `by`."""
    offsets, items = arrays.lists(hits.layout)
    items = arrays.take(items, slice(int(offsets[0]), int(offsets[-1])))

    def constants(name: str, given: float | dict[int, float]) -> Any:
        if not isinstance(given, dict):
            return given
        wanted, known = arrays.column(items, by), np.array(sorted(given), np.int64)
        if not (found := np.isin(wanted, known)).all():
            raise ValueError(f"`{name}` has no entry for {by} {wanted[~found][0]}")
        return np.array([given[at] for at in known])[np.searchsorted(known, wanted)]

    raw = arrays.column(items, field).astype(np.float64)
    fields = {name: items[name] for name in items.fields}
    fields[field] = raw * constants("gain", gain) + constants("offset", offset)
    return ak.Array(arrays.listed(offsets - offsets[0], arrays.records(**fields)))
