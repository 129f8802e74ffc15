"""Decides where one slice ends and the next begins."""

import math
from heapq import heappop, heappush

from daqmill.config.schema import Config
from daqmill.rows import END, START
from daqmill.runs.ledger import Cut

# Rows wait at most this long to be cut, which sets the latency of a slow live run.
_LONGEST_WAIT_SECONDS = 0.05
# A slice should take its slowest stage about this long, so that slow code is spread over workers.
_SLICE_SECONDS = 0.25
# With user code the first slice is small, since nothing is known yet of that code's speed.
_FIRST_BYTES = 256 << 10
# Slices grow by at most this factor at a time, since a small one is timed only roughly.
_GROWTH_FACTOR = 64


class SliceCutter:
    """Cuts the keys into slices, by their bytes, their age, and how long earlier slices took."""

    def __init__(self, config: Config, reach: int, has_user_code: bool) -> None:
        self._grid, self._reach, self._most = config.build.grid, reach, config.slice_size
        self._target = min(self._most, _FIRST_BYTES) if has_user_code else self._most // 2 + 1
        self._is_sized = not has_user_code  # whether the target rests on more than a guess
        self._shares = {name: config.slice_share(name) for name in config.sources}
        self._marks: list[tuple[int, int, str]] = []
        self._gathered, self._last_time = 0, -math.inf if has_user_code else 0.0
        self._room = dict(self._shares)  # by source, the bytes that the next slice may still take
        self.key = START  # where the next slice starts
        self.finished = False

    def add(self, source: str, marks: list[tuple[int, int]]) -> None:
        for key, size in marks:
            heappush(self._marks, (key, size, source))

    def skip_to(self, key: int, last: bool) -> None:
        """Go on from `key`, since an earlier controller made the cuts up to there."""
        self.key, self.finished = max(self.key, key), self.finished or last

    def took(self, size: int, seconds: float) -> None:
        """Adapt the size of slices to the time that one took."""
        fit = int(size * min(_GROWTH_FACTOR, _SLICE_SECONDS / max(seconds, 1e-9)))
        quick = seconds < _SLICE_SECONDS
        self._target = min(self._most, max(fit, self._target if quick else 1))
        self._is_sized = True

    def end_key(self, stop_at: int) -> int:
        """The key at which a stopped run ends. If that is cut already, the last slice is empty."""
        return max(self._edge_from(stop_at), self.key)

    def cut(self, frontier: int, end: int, now: float) -> Cut | None:
        """The next slice, if it is due. No slice goes past `end`, and the last one ends there."""
        limit = END if frontier == END else (frontier - self._reach) // self._grid * self._grid
        if self.finished or limit <= self.key:
            return None
        has_waited = now >= self._last_time + _LONGEST_WAIT_SECONDS
        if not (self._is_sized or has_waited):
            return None  # Quick code has then been timed, and is spared many tiny slices.
        key, is_full = min(limit, end), self._gathered >= self._target
        while self._marks and self._marks[0][0] < key:
            mark, size, source = heappop(self._marks)
            if mark >= self.key:
                self._gathered += size
                self._room[source] -= size
                if self._gathered >= self._target or self._room[source] <= 0:
                    key, is_full = self._edge_from(mark + 1), True
        if not (key == end or is_full or has_waited):
            return None
        cut = Cut(self.key, key, key == end, self._gathered)
        self.key, self.finished, self._gathered, self._last_time = key, cut.last, 0, now
        self._room = dict(self._shares)
        return cut

    def _edge_from(self, key: int) -> int:
        return -(-key // self._grid) * self._grid
