"""The trigger `veto`, which rejects the events that lie in the intervals that a source gives."""

from dataclasses import dataclass
from typing import Annotated

import awkward as ak
import numpy as np
from pydantic import Field

from daqmill.components.model.declare import trigger
from daqmill.data import arrays
from daqmill.data.arrays import Layout
from daqmill.data.counts import VetoCounts
from daqmill.data.kernel import I64, Bool
from daqmill.rows import END
from daqmill.section import Listed
from daqmill.units import Tick, Time

# A margin is bounded so that adding it cannot overflow a key.
Margin = Annotated[Time, Field(ge=0, le=END // 1000)]


@trigger(native=True, reach=lambda before, after, **_: max(before, after))
@dataclass(frozen=True, kw_only=True)
class Veto:
    """Rejects the events that lie in busy or veto intervals, whatever other triggers say."""

    source: Annotated[str, "The source whose rows give the intervals."]
    state: Annotated[
        str | None, "The field that is not 0 where an interval begins, and 0 where it ends."
    ] = None
    length: Annotated[str | None, "The field that says how long each row's interval lasts."] = None
    tick: Annotated[Tick | None, "The unit of `length`."] = None
    before: Annotated[Margin, "How much earlier each interval begins."] = 0
    after: Annotated[Margin, "How much later each interval ends."] = 0
    where: Annotated[
        dict[str, Annotated[tuple[int, ...], Listed]] | None,
        "Only the rows with these values count, such as `{ channel = [14, 15] }`.",
    ] = None
    repeats: Annotated[
        bool, "Whether the source also sends its `state` when it has not changed."
    ] = False

    def __call__(self, keys: ak.Array, *, intervals: I64) -> Bool:
        """Which events pass. `intervals` has the start and then the stop of each, in order."""
        passes: Bool = _outside(arrays.column(keys.layout, "key"), intervals)
        return passes

    @property
    def needs_last_row(self) -> bool:
        """Whether a row can hold for longer than `after`."""
        return bool(self.state or self.length)

    @property
    def fields(self) -> dict[str, str]:
        """The fields of the source that it reads, by their key in its table."""
        named = {"state": self.state, "length": self.length}
        named |= {f"where.{name}": name for name in self.where or ()}
        return {key: name for key, name in named.items() if name}

    def intervals(self, rows: Layout) -> I64:
        """The start and then the stop of each interval that the source's rows give."""
        for name, values in (self.where or {}).items():
            rows = arrays.take(rows, np.flatnonzero(np.isin(arrays.column(rows, name), values)))
        start = stop = arrays.column(rows, "time")
        if self.state:
            on = arrays.column(rows, self.state) != 0
            start, stop = start[on], np.append(start[1:], END)[: len(on)][on]
        elif self.length:
            stop = np.maximum(self._ends(rows, self.length), start)
        edges: I64 = joined(start - self.before, stop + self.after)
        return edges

    def count_faults(self, rows: Layout, own: tuple[int, int], counts: VetoCounts) -> None:
        """Count the rows with keys in the range `own` that do not fit the row before them."""
        time = arrays.column(rows, "time")
        is_own = (time >= own[0]) & (time < own[1])
        if self.state:
            off = arrays.column(rows, self.state) == 0
            if len(off) and is_own[0] and off[0]:
                counts.first_end = int(time[0])
            if not self.repeats:
                counts.faulty_rows += int(np.count_nonzero(is_own[1:] & off[1:] & off[:-1]))
        elif self.length:
            ends = self._ends(rows, self.length)
            faulty = ends < time
            faulty[1:] |= ends[1:] < ends[:-1]
            counts.faulty_rows += int(np.count_nonzero(is_own & faulty))

    def _ends(self, rows: Layout, field: str) -> I64:
        """Where each row's length ends. One that is negative or NaN ends just before the row."""
        time, lengths = arrays.column(rows, "time"), arrays.column(rows, field).astype(np.float64)
        lengths = np.rint(np.nan_to_num(lengths * float(self.tick or 1), nan=-1).clip(-1, END))
        ends: I64 = time + np.minimum(lengths.astype(np.int64), END - time.clip(0))
        return ends


@arrays.for_any_type
def joined(starts: I64, stops: I64) -> I64:
    """The start and then the stop of each interval, once those that overlap are joined."""
    edges, count = np.empty(2 * len(starts), np.int64), 0
    for at in range(len(starts)):
        if count and starts[at] <= edges[count - 1]:
            edges[count - 1] = max(edges[count - 1], stops[at])
        else:
            edges[count], edges[count + 1] = starts[at], stops[at]
            count += 2
    return edges[:count]


@arrays.for_any_type
def _outside(keys: I64, edges: I64) -> Bool:
    """Whether an even number of edges lie at or before each key. Keys are mostly in order."""
    outside, passed = np.empty(len(keys), np.bool_), 0
    for at in range(len(keys)):
        while passed < len(edges) and edges[passed] <= keys[at]:
            passed += 1
        while passed and edges[passed - 1] > keys[at]:
            passed -= 1
        outside[at] = passed % 2 == 0
    return outside
