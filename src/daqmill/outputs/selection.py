"""The choice of events that an output's key `select` makes."""

from collections.abc import Sequence

import numpy as np

from daqmill.data.batch import Table
from daqmill.data.kernel import Bool
from daqmill.rows import PHYSICS, Kind

# `select` may name these kinds of event as well as triggers.
OTHER_KINDS = {kind.label: kind for kind in Kind if kind != PHYSICS}


def selected(table: Table, select: str | Sequence[str] | None, triggers: Sequence[str]) -> Bool:
    """Return which events `select` names.

    Events that are not physics have no triggers. They all pass, unless `select` names some kinds.
    """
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
