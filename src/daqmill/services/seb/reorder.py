"""The third step from raw counters to keys: sort rows, and say below which key all have come."""

from typing import Any

import numpy as np

from daqmill.building.order import in_order
from daqmill.data.kernel import I64, Bool, kernel
from daqmill.rows import END, START, Rows

# New rows may be sorted into the latest half of the buffer. That window moves in this many steps,
# which keeps its state small.
_WINDOW_STEPS = 64


@kernel
def _extreme_steps(keys: I64) -> tuple[int, int]:
    shortest = longest = 0
    for i in range(np.uint64(1), np.uint64(len(keys))):
        step = keys[i] - keys[i - np.uint64(1)]
        shortest, longest = min(shortest, step), max(longest, step)
    return shortest, longest


def _ranges(numbers: I64) -> I64:
    """Sorted numbers as the edges of ranges: each range's first, and the one after its last."""
    holes = np.flatnonzero(np.diff(numbers) > 1)
    inner = np.column_stack([numbers[:-1][holes] + 1, numbers[1:][holes]])
    return np.concatenate([numbers[:1], inner.ravel(), numbers[-1:] + 1])


class Reorderer:
    """Sorts a source's rows, and keeps the watermark: the key below which every row has come.

    Only believed keys move the watermark.
    """

    def __init__(
        self, window_bytes: int, disorder: int | None, by_number: bool, saved: Any
    ) -> None:
        self._window_bytes, self._disorder, self._by_number = window_bytes, disorder, by_number
        saved = saved or {"window": [], "watermark": START, "middle": START, "taken": []}
        self.watermark: int = saved["watermark"]
        self._window: list[list[int]] = saved["window"]  # bytes, and the highest key by then
        self._middle: int = saved["middle"]  # of the latest rows
        self._taken: list[I64] = saved["taken"]  # by number: the ranges above the watermark

    def save(self) -> dict[str, Any]:
        keys = {"watermark": self.watermark, "middle": self._middle}
        return keys | {"window": self._window, "taken": self._taken}

    def admit(self, rows: Rows, ordered: bool, strays: I64 | None) -> tuple[Rows, Rows]:
        """The rows in key order, as those that come too late and the others.

        They may be known to be `ordered`. The numbers of the rows at `strays` stay free.
        """
        shortest, longest = (0, 0) if ordered and not self._by_number else _extreme_steps(rows.key)
        own = rows.key if strays is None else np.delete(rows.key, strays)
        rows = rows if shortest == 0 else in_order(rows)
        if self._by_number and strays is None and shortest == 0 and longest <= 1:
            self._taken = [*self._taken, np.array([own[0], own[-1] + 1])]
        elif self._by_number and len(own):
            self._taken = [*self._taken, _ranges(rows.key if strays is None else np.sort(own))]
        late = int(rows.key.searchsorted(self.watermark))
        if late < len(rows):
            rows.key.flags.writeable = False  # in one process, user code gets these very keys
            self._middle = int(rows.key[(late + len(rows)) // 2])
        return rows[:late], rows[late:] if late else rows

    def pass_over(self, keys: I64) -> None:
        """Take note of rows that are not built, since they too show how far the source has got."""
        self._middle = int(np.partition(keys, len(keys) // 2)[len(keys) // 2])

    def free(self, numbers: I64, believed: Bool, strays: I64) -> I64:
        """Those of the rows at `strays` whose trigger number no believed row before them has."""
        seen, firsts = np.unique(np.where(believed, numbers, END), return_index=True)
        place = np.minimum(seen.searchsorted(numbers[strays]), len(seen) - 1)
        free = (seen[place] != numbers[strays]) | (firsts[place] > strays)
        for edges in self._taken:
            free &= edges.searchsorted(numbers[strays], "right") % 2 == 0
        found: I64 = strays[free]
        return found

    def advance(self, size: int, top: int | None, floor: int) -> None:
        """Move the watermark after `size` bytes of input, with `top` as the highest key so far."""
        if size:
            left = self._leave_window(size, START if top is None else top)
            # Past that key, the buffer can free the whole chunk that has left.
            floor = max(floor, min(left + (left > START), self._middle))
        if top is not None and self._disorder is not None:
            floor = max(floor, top - self._disorder)
        self.watermark = max(self.watermark, floor)
        self._taken = [edges for edges in self._taken if edges[-1] > self.watermark]

    def _leave_window(self, size: int, top: int) -> int:
        """Returns the highest key of what has left the window."""
        steps = list(self._window)
        if steps and steps[-1][0] < self._window_bytes // _WINDOW_STEPS:
            size += steps.pop()[0]
        steps.append([size, top])
        left, held = START, sum(step[0] for step in steps)
        while held - steps[0][0] >= self._window_bytes:
            size, left = steps.pop(0)
            held -= size
        self._window = steps
        return left
