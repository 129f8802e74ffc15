"""The table by which the SEBs of a leader and its followers turn times into trigger numbers."""

from bisect import bisect_left

import numpy as np

from daqmill.data.kernel import I64
from daqmill.rows import END, START


class TriggerTable:
    """The time and number of each trigger from the time `since` up to the time `known`.

    Numbers rise with time. Each follower's SEB has a copy, which it gets from the leader's.
    """

    def __init__(self, since: int = START, number_at_since: int = START) -> None:
        self.since = self.known = since
        self._number_at_since = number_at_since
        self._pieces: list[tuple[I64, I64]] = []  # of times and numbers; none is empty

    def add(self, time: I64, number: I64, known: int) -> None:
        if len(time):
            self._pieces.append((time, number))
        self.known = max(self.known, known)

    def number_at(self, key: int) -> int:
        """The number that follows those of all triggers before the time `key`.

        A slice owns the numbers between those at its edges. A number that the leader has skipped
        therefore belongs to the slice of the next trigger, or else to the last slice.
        """
        if key == END:
            return END
        earlier = bisect_left(self._pieces, key, key=lambda piece: piece[0][0])
        if not earlier:
            return self._number_at_since
        time, number = self._pieces[earlier - 1]
        return int(number[time.searchsorted(key) - 1]) + 1

    def trigger_from(self, wanted: int) -> tuple[int, int] | None:
        """The time and number of the first trigger that has this number or a higher one."""
        at = bisect_left(self._pieces, wanted, key=lambda piece: piece[1][-1])
        if at == len(self._pieces):
            return None
        time, number = self._pieces[at]
        row = number.searchsorted(wanted)
        return int(time[row]), int(number[row])

    def between(self, start: int, end: int) -> tuple[I64, I64]:
        """The times and numbers of the triggers in a range of times."""
        return columns_between(self._pieces, start, end)

    def forget(self, below: int) -> None:
        """Drop the triggers before this time, which must not lie beyond `known`."""
        if below > self.since:
            self.since, self._number_at_since = below, self.number_at(below)
            self._pieces = pieces_between(self._pieces, below, END)


def pieces_between(pieces: list[tuple[I64, I64]], start: int, end: int) -> list[tuple[I64, I64]]:
    """The parts of some pieces of times and values that lie in a range of times."""
    first = bisect_left(pieces, start, key=lambda piece: piece[0][-1])
    stop = bisect_left(pieces, end, key=lambda piece: piece[0][0])
    found = pieces[first:stop]
    for edge in {0, len(found) - 1} if found else ():
        time, value = found[edge]
        within = slice(*time.searchsorted((start, end)))
        found[edge] = time[within], value[within]
    return [piece for piece in found if len(piece[0])]


def columns_between(pieces: list[tuple[I64, I64]], start: int, end: int) -> tuple[I64, I64]:
    """The same as `pieces_between`, but joined."""
    found = pieces_between(pieces, start, end) or [(np.empty(0, np.int64),) * 2]
    if len(found) == 1:
        return found[0]
    return np.concatenate([time for time, _ in found]), np.concatenate([each for _, each in found])
