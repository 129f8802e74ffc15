"""Rows as Awkward records."""

from typing import Any

import awkward as ak
import numpy as np

from daqmill.data.fragments import Fragments
from daqmill.data.number_lists import packed
from daqmill.rows import Rows


def records_of(columns: dict[str, Any], nested: ak.Array | None) -> Any:
    """A record layout over NumPy columns and the fields of `nested`, without a copy."""
    contents = {name: ak.contents.NumpyArray(column) for name, column in columns.items()}
    if nested is not None:
        contents |= {name: nested[name].layout for name in nested.fields}
    return ak.contents.RecordArray(list(contents.values()), list(contents))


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
