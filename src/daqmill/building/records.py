"""Rows as Awkward records."""

from typing import Any

import awkward as ak
import numpy as np

from daqmill.data import arrays
from daqmill.data.fragments import Fragments
from daqmill.data.number_lists import packed
from daqmill.rows import Rows


def records_of(columns: dict[str, Any], nested: ak.Array | None) -> Any:
    """A record layout over NumPy arrays or layouts, and the fields of `nested`, without a copy."""
    if nested is not None:
        columns = columns | {name: nested[name].layout for name in nested.fields}
    return arrays.records(**columns)


def as_records(rows: Rows) -> ak.Array:
    """A copy of all that the rows say, which keeps no buffer alive."""
    if rows.triggered:
        data = rows.data.copy()
        data["block"] = 0
        fragments = Fragments(np.array([0, len(rows)]), data, (rows.words,)).compacted()
        names, nested = ["kind", "tag"], fragments.to_awkward()[0][["id", "status", "words"]]
    else:
        names, nested = list(rows.data.dtype.names or ()), rows.nested
    columns = {"key": rows.key} | {name: rows.data[name] for name in names}
    return ak.copy(packed(ak.Array(records_of(columns, nested))))
