"""Where to cut: by bytes, by age, and by how long slices take."""

from heapq import heappop, heappush

from daqmill.config.schema import Config
from daqmill.rows import END, START
from daqmill.runs.ledger import Cut

_AGE = 0.05
_SECONDS_A_SLICE = 0.25
_FIRST_BYTES = 256 << 10
_GROWTH = 8


class SliceCutter:
    def __init__(self, config: Config, reach: int) -> None:
        self._grid, self._reach, self._most = config.build.grid, reach, config.slice_size
        self._target = min(self._most, _FIRST_BYTES)
        self._marks: list[tuple[int, int]] = []
        self._gathered, self._last_time = 0, 0.0
        self.key = START  # where the next slice starts
        self.finished = False

    def add(self, marks: list[tuple[int, int]]) -> None:
        for mark in marks:
            heappush(self._marks, mark)

    def skip_to(self, key: int, last: bool) -> None:
        """Cuts up to `key` were made by an earlier controller."""
        self.key, self.finished = max(self.key, key), self.finished or last

    def took(self, size: int, seconds: float) -> None:
        """Slices start small and grow while they are quick, so that slow code is spread too."""
        fit = int(size * min(_GROWTH, _SECONDS_A_SLICE / max(seconds, 1e-9)))
        quick = seconds < _SECONDS_A_SLICE
        self._target = min(self._most, max(fit, self._target if quick else 1))

    def end_key(self, stop_at: int) -> int:
        """If all before the stop is cut already, the last slice is empty."""
        return max(self._edge_from(stop_at), self.key)

    def cut(self, frontier: int, end: int, now: float) -> Cut | None:
        """The next slice, if it is due. No slice goes past `end`, and the last one ends there."""
        limit = END if frontier == END else (frontier - self._reach) // self._grid * self._grid
        if self.finished or limit <= self.key:
            return None
        key = min(limit, end)
        while self._marks and self._marks[0][0] < key:
            mark, size = heappop(self._marks)
            self._gathered += size * (mark >= self.key)
            if self._gathered >= self._target and mark >= self.key:
                key = self._edge_from(mark + 1)
        due = key == end or self._gathered >= self._target or now >= self._last_time + _AGE
        if not due:
            return None
        cut = Cut(self.key, key, key == end, self._gathered)
        self.key, self.finished, self._gathered, self._last_time = key, cut.last, 0, now
        return cut

    def _edge_from(self, key: int) -> int:
        return -(-key // self._grid) * self._grid
