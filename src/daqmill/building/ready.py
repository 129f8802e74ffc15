"""Sources whose rows are whole events already, so that there is nothing to build."""

import numpy as np

from daqmill.rows import Rows

# One row an event. Its collections are the fields of `Rows.nested`.
READY = np.dtype([("tag", "u4"), ("kind", "u1"), ("flags", "u1")], align=True)


def is_ready(rows: Rows) -> bool:
    return bool(rows.data.dtype == READY)
