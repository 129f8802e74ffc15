"""Which events an output gets."""

from collections.abc import Sequence

import numpy as np

from daqmill.batch import Table
from daqmill.kernel import Bool
from daqmill.rows import PHYSICS


def selected(table: Table, select: str | Sequence[str] | None, triggers: Sequence[str]) -> Bool:
    """The events that `select` names. Those that are not physics bypass triggers."""
    if select in (None, "all"):
        return np.ones(len(table), np.bool_)
    if select == "accepted":
        return table.accepted
    names = [select] if isinstance(select, str) else select or ()
    bits = np.uint64(sum(1 << triggers.index(name) for name in set(names)))
    chosen: Bool = (table.fired & bits != 0) | (table.kind != PHYSICS)
    return chosen
