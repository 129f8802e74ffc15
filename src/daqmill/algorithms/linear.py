"""The factory `linear`, which calibrates one field of the hits."""

from typing import Annotated, Any, TypeAlias

import awkward as ak
import numpy as np
from pydantic import Field

from daqmill.components.model.declare import factory, same_fields
from daqmill.data import arrays

# A number in quotes is still a number, and not the name of a field.
Constants: TypeAlias = Annotated[float | dict[int, float] | str, Field(union_mode="left_to_right")]


@factory(native=True, fields=("field", "by", "gain", "offset"), item_fields=same_fields)
def linear(
    hits: ak.Array,
    *,
    field: Annotated[str, "The field to calibrate."] = "energy",
    gain: Annotated[
        Constants,
        "A number, a table such as `{ 4 = 0.77, 5 = 0.98 }`, or a field of the hits, such as "
        "a column of their channel table.",
    ] = 1.0,
    offset: Annotated[Constants, "A number, a table or a field, like `gain`."] = 0.0,
    by: Annotated[str | None, "The field that the tables go by. By default, `channel`."] = None,
) -> ak.Array:
    """The hits, with one field replaced by `gain * field + offset`."""
    by = by or "channel"
    offsets, items = arrays.lists(hits.layout)
    items = arrays.take(items, slice(int(offsets[0]), int(offsets[-1])))

    def constants(name: str, given: Constants) -> Any:
        if isinstance(given, str):
            return arrays.column(items, given)
        if not isinstance(given, dict):
            return given
        wanted, known = arrays.column(items, by), np.array(sorted(given), np.int64)
        if not (found := np.isin(wanted, known)).all():
            raise ValueError(f"`{name}` has no entry for {by} {wanted[~found][0]}; add one")
        return np.array([given[at] for at in known])[np.searchsorted(known, wanted)]

    raw = arrays.column(items, field).astype(np.float64)
    fields = {name: items[name] for name in items.fields}
    fields[field] = raw * constants("gain", gain) + constants("offset", offset)
    return ak.Array(arrays.listed(offsets - offsets[0], arrays.records(**fields)))
