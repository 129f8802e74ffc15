"""How a source's rate changes with time. The ATP tells an outage from a pause of the beam by this.

The hits of one particle come together, so a rate counts the microseconds that have a hit.
"""

from typing import Annotated, Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from daqmill.building.silences import FEWEST_HITS, POINT, STEADY_HITS, Points, Rates
from daqmill.data.kernel import I64, Out, kernel
from daqmill.rows import END, START

# Hits within one microsecond count as one. 2**20 ps is near enough, and a shift is quick.
_MICROSECOND_BITS = 20
# Of hits at random times, somewhat more than this share are over half a mean step apart.
_RANDOM_SHARE_APART = 0.5
# The rate is worked out anew every 64 hits, unless it seems to be changing.
_RENEW_HITS_MASK = 63
# The rate has changed once steps that are three times too long or too short add up to this, which
# random steps do less than once in 10^8 (a cumulative-sum test). One step this long is a gap.
_CHANGE_FACTOR, _CHANGE_STEPS = 3.0, 20.0

_STATE = np.dtype(
    [
        ("top", "i8"),
        ("count", "i8"),
        ("apart", "i8"),  # the hits that came over half a mean step after the one before
        ("rate", "f8"),  # 0 until it is known
        ("point", POINT),  # the latest
        ("settled", "?"),  # the rate has been measured since the latest change
        ("slower", "f8"),  # the evidence for a lower rate, and the hit at which it begins
        ("slower_key", "i8"),
        ("slower_count", "i8"),
        ("faster", "f8"),
        ("faster_key", "i8"),
        ("faster_count", "i8"),
    ]
)
_State: TypeAlias = Annotated[NDArray[np.void], _STATE]


@kernel
def _add_point(key: int, count: int, state: Out[_State], points: Out[Points], at: int) -> int:
    """Returns the place for the next point."""
    last = state[0]["point"]
    hits = count - last["count"]
    if hits <= 0:
        return at
    if hits >= STEADY_HITS:
        last["rates"] += float(hits) * hits / (key - last["key"])
        last["steady"] += hits
    last["key"], last["count"] = key, count
    points[at] = last
    return at + 1


@kernel
def _follow(keys: I64, state: Out[_State], points: Out[Points], gaps: Out[I64]) -> tuple[int, int]:
    """Returns how many points were added, and how many edges of gaps."""
    c = state[0]
    top, count, rate, slower, faster = c["top"], c["count"], c["rate"], c["slower"], c["faster"]
    slower_key, slower_count = c["slower_key"], c["slower_count"]
    faster_key, faster_count = c["faster_key"], c["faster_count"]
    added, edges, apart = 0, 0, c["apart"]
    for key in keys:
        before, top = top, max(top, key)
        if top >> _MICROSECOND_BITS == before >> _MICROSECOND_BITS:
            continue
        steps, seen = (top - before) * rate, count + 1 - c["point"]["count"]
        slower_key, slower_count = (slower_key, slower_count) if slower else (before, count)
        faster_key, faster_count = (faster_key, faster_count) if faster else (before, count)
        slower = max(slower + steps - _CHANGE_FACTOR, 0.0)
        faster = max(faster + (rate > 0) - _CHANGE_FACTOR * steps, 0.0)
        count, apart = count + 1, apart + (steps > 0.5 or rate == 0)
        if count == 1:
            added = _add_point(top, count, state, points, added)
        elif max(slower, faster) > _CHANGE_STEPS:
            since, earlier = (
                (slower_key, slower_count) if slower > faster else (faster_key, faster_count)
            )
            added = _add_point(since, earlier, state, points, added)
            if steps > _CHANGE_STEPS:
                added = _add_point(before, count - 1, state, points, added)
                gaps[edges], gaps[edges + 1], edges = before, top, edges + 2
                rate /= 2 if seen < STEADY_HITS else 1  # gap upon gap is a lower rate
            else:
                rate = (count - earlier) / (top - since)
            added, slower, faster = _add_point(top, count, state, points, added), 0.0, 0.0
            c["settled"] = False
        elif rate == 0 and seen == FEWEST_HITS:
            rate = seen / (top - c["point"]["key"])
        elif seen == STEADY_HITS and not c["settled"]:
            # These hits were held against an outdated rate, so they may hide a long step.
            rate, c["settled"] = seen / (top - c["point"]["key"]), True
            added = _add_point(top, count, state, points, added)
        elif seen & _RENEW_HITS_MASK == 0 and max(slower, faster) < _CHANGE_FACTOR:
            rate = seen / (top - c["point"]["key"])
    c["top"], c["count"], c["rate"], c["slower"], c["faster"] = top, count, rate, slower, faster
    c["slower_key"], c["slower_count"] = slower_key, slower_count
    c["faster_key"], c["faster_count"] = faster_key, faster_count
    c["apart"] = apart
    return added, edges


class RateChangeLog:
    """A record of the keys at which a source's rate changed, and of its gaps.

    It follows the highest key so far, in the order of reading.
    """

    def __init__(self, saved: Any) -> None:
        self._state = np.zeros(1, _STATE)
        self._state[0]["top"] = START
        self._points, self._gaps = np.empty(0, POINT), np.empty((0, 2), np.int64)
        if saved:
            self._state, self._points, self._gaps = map(np.array, saved)

    @classmethod
    def after(cls, points: Points) -> Self:
        """A log that goes on after these points."""
        log, last = cls(None), points[-1]
        log._points, now = points, log._state[0]
        now["top"], now["count"], now["point"] = last["key"], last["count"], last
        now["apart"] = last["count"]
        return log

    def save(self) -> list[Any]:
        return [self._state.copy(), self._points, self._gaps]

    def add(self, keys: I64) -> None:
        top = self._state[0]["top"]
        points, edges = np.empty(len(keys) + 2, POINT), np.empty(2 * len(keys), np.int64)
        added, count = _follow(keys, self._state, points, edges)
        if added:
            self._points = np.append(self._points, points[:added])
            self._gaps = np.append(self._gaps, edges[:count].reshape(-1, 2), axis=0)
        if len(self._gaps) and keys.min() < self._gaps[-1, 1]:
            self._fill_gaps(keys[keys < np.maximum(np.maximum.accumulate(keys), top)])

    def _fill_gaps(self, late: I64) -> None:
        """Rows that are out of order may fall into a gap. Its longest empty stretch remains."""
        late, gaps = np.sort(late), self._gaps.copy()
        firsts, stops = late.searchsorted(gaps[:, 0], "right"), late.searchsorted(gaps[:, 1])
        for at in np.flatnonzero(firsts < stops):
            edges = np.concatenate([gaps[at, :1], late[firsts[at] : stops[at]], gaps[at, 1:]])
            gaps[at] = edges[np.diff(edges).argmax() :][:2]
        self._gaps = gaps

    def rates(self) -> Rates:
        """The record up to the last hit before which no change of rate can still be found."""
        state, last = self._state.copy(), np.empty(1, POINT)
        now = state[0]
        ends = [
            (now[f"{way}_key"], now[f"{way}_count"]) for way in ("slower", "faster") if now[way]
        ]
        added = _add_point(*min(ends, default=(now["top"], now["count"])), state, last, 0)
        apart = min(int(now["apart"]) / max(int(now["count"]), 1) / _RANDOM_SHARE_APART, 1.0)
        return Rates(np.append(self._points, last[:added]), self._gaps, int(now["top"]), apart)

    def forget(self, below: int) -> None:
        """Drop the details below this key, which no slice will need."""
        self._points, self._gaps, *_ = Rates(self._points, self._gaps, START).near(below, END)
