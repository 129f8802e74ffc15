"""Gates, which are a range of one quantity or a polygon on two, and the trigger `gate`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, cast

import awkward as ak
import numpy as np

from daqmill.components.model.declare import trigger
from daqmill.components.quantities import (
    EVENT,
    UNPAIRED,
    Columns,
    Quantity,
    across_sources,
    of_two_sources,
    side_by_side,
)
from daqmill.config.components import Gate
from daqmill.data import arrays
from daqmill.data.kernel import F64, I64, Bool


@dataclass(frozen=True)
class WiredGate:
    """A gate with the quantities that it reads: x, and for a polygon also y."""

    section: Gate
    quantities: Mapping[str, Quantity]  # by the name of their column

    @property
    def is_across_sources(self) -> bool:
        x, *y = self.quantities.values()
        return of_two_sources(x, y[0] if y else None)

    def holds(self, columns: Columns) -> Bool:
        """Whether each entry lies inside."""
        x, *y = (columns[name] for name in self.quantities)
        if self.section.range:
            low, high = self.section.range
            return cast(Bool, (x >= low) & (x < high))
        return cast(Bool, in_polygon(x, *y, *np.array(self.section.polygon).T))

    def count(self, values: Mapping[str, ak.Array]) -> tuple[I64, Bool]:
        """How many entries of each event lie inside, and the events in which none pair up."""
        own = [{name: values[name]} for name in self.quantities]
        tables: Iterable[Columns]
        if self.is_across_sources:
            tables, unpaired = across_sources(*own)
        else:
            columns, unpaired = side_by_side(own[0] | own[-1], with_event=True)
            tables = [columns]
        counts = np.zeros(len(unpaired), np.int64)
        for columns in tables:
            counts += np.bincount(columns[EVENT][self.holds(columns)], minlength=len(counts))
        return counts, unpaired


@trigger(native=True)
def gate(*, gate: Annotated[str, "The name of a `[gates.*]` table."], **inputs: ak.Array) -> Bool:
    """Fires if a hit of the event, or a pair of hits from two sources, lies inside a gate."""
    wired = cast(WiredGate, gate)  # The planner puts the gate in the place of its name.
    values = {name: each.numbers(inputs[name]) for name, each in wired.quantities.items()}
    counts, unpaired = wired.count(values)
    if unpaired.any():
        raise ValueError(UNPAIRED)
    return counts > 0


@arrays.for_any_type
def in_polygon(x: F64, y: F64, corners_x: F64, corners_y: F64) -> Bool:
    """Whether a ray from each point to the right crosses an odd number of the polygon's edges.

    As with the bins of a histogram, left and lower edges are inside, and right and upper ones are
    not. The test has no division, so it is exact for integers.
    """
    inside = np.zeros(len(x), np.bool_)
    for corner in range(len(corners_x)):
        x0, y0 = corners_x[corner - 1], corners_y[corner - 1]
        x1, y1 = corners_x[corner], corners_y[corner]
        if y0 > y1:
            x0, y0, x1, y1 = x1, y1, x0, y0
        for at in range(len(x)):
            is_level = (y[at] >= y0) & (y[at] < y1)
            inside[at] ^= is_level & ((x[at] - x0) * (y1 - y0) < (y[at] - y0) * (x1 - x0))
    return inside
