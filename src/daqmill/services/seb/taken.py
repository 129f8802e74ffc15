"""When a source's rows were taken, for the plots of rates. Building never depends on this."""

from math import floor, inf
from typing import NamedTuple

import numpy as np

from daqmill.data.kernel import I64
from daqmill.services.seb.arrival import DELAY_SECONDS, ChunkArrival
from daqmill.units import SECOND

# A chunk's rows are placed at most this long before the newest row of the chunk before. That is
# the default disorder, and it keeps a sender that replays old data out of the run's past.
_OVERLAP_SECONDS = 1.0


class KeyTimes(NamedTuple):
    """The times of the keys of one chunk: a straight line through one key, between two limits."""

    key: int
    time: float
    seconds_a_key: float
    earliest: float = -inf
    latest: float = inf

    def rows_by_second(self, keys: I64) -> I64:
        """Pairs of a second and a number of rows. The `keys` are sorted, and there are some."""
        first, last = (floor(self._time(int(key))) for key in (keys[0], keys[-1]))
        if first == last:
            return np.array([[first, len(keys)]])
        if last - first > len(keys):
            times = self.time + (keys - self.key) * self.seconds_a_key
            seconds = np.floor(times.clip(self.earliest, self.latest)).astype(np.int64)
            return np.stack(np.unique(seconds, return_counts=True), axis=1)
        seconds = np.arange(first, last + 1)
        edges = self.key + np.ceil((seconds[1:] - self.time) / self.seconds_a_key).astype(np.int64)
        counts = np.diff(keys.searchsorted(edges), prepend=0, append=len(keys))
        return np.stack([seconds, counts], axis=1)[counts > 0]

    def _time(self, key: int) -> float:
        time = self.time + (key - self.key) * self.seconds_a_key
        return min(max(time, self.earliest), self.latest)


# The hits of a file are plotted by their own times.
OWN_TIMES = KeyTimes(0, 0.0, 1 / SECOND)


class AcquisitionClock:
    """Tells the Unix times at which the rows of a live source were taken.

    Rows may have waited in a socket while the SEB was paused, full or down. Hits are therefore
    placed by their own times, which catch up with the wall clock only while the SEB waits for
    data. Fragments have no times, and are spread over the time since the read before.
    """

    def __init__(self, by_time: bool, saved: list[float] | None) -> None:
        self._by_time = by_time
        # The highest key so far, when it was taken, and when the latest chunk came.
        self.state = saved

    def times(self, arrival: ChunkArrival, backlog: bool, top: int | None) -> KeyTimes:
        now = arrival.at
        if top is None or self.state is None:
            self.state = None if top is None else [top, now, now]
            return KeyTimes(top or 0, now, self._by_time / SECOND, now - _OVERLAP_SECONDS, now)
        before, taken, came = self.state
        away = min(max(arrival.away, 0), max(now - came, 0))
        if self._by_time:
            waited = max(now - came, 0) - (away if backlog or away > DELAY_SECONDS else 0)
            time, slope = min(taken + (top - before) / SECOND + waited, now), 1 / SECOND
        else:
            time, slope = now, away / max(top - before, 1)
        earliest = min(taken, now) - _OVERLAP_SECONDS if self._by_time else now - away
        self.state = [top, time if top > before or not self._by_time else taken, now]
        return KeyTimes(top, time, slope, earliest, now)
