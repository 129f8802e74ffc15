"""Which events an output gets."""

from collections.abc import Sequence

import numpy as np

from daqmill.data.batch import Table
from daqmill.data.kernel import Bool
from daqmill.rows import PHYSICS, Kind

# What `select` may name beside triggers.
OTHER_KINDS = {kind.label: kind for kind in Kind if kind != PHYSICS}


def selected(table: Table, select: str | Sequence[str] | None, triggers: Sequence[str]) -> Bool:
    """The events that `select` names. Those that are not physics pass, unless it names kinds."""
    if select in (None, "all"):
        return np.ones(len(table), np.bool_)
    if select == "accepted":
        return table.accepted
    names = {select} if isinstance(select, str) else set(select or ())
    bits = np.uint64(sum(1 << bit for bit, name in enumerate(triggers) if name in names))
    kinds = [OTHER_KINDS[name] for name in names.difference(triggers)]
    others = np.isin(table.kind, kinds) if kinds else table.kind != PHYSICS
    chosen: Bool = (table.fired & bits != 0) | others
    return chosen
