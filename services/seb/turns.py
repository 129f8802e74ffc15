"""In which turn a live source's counter is, after time in which none of its rows were read.

Rows that were only held up go on from the earlier ones. Where some were lost, the keys have a
break, and the shortest way round the counter may be wrong there. A pause of the beam is a break
too, so one counts only if rows are known to be lost, or if the source has never paused.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from daqmill.config.units import SECOND
from daqmill.kernel import I64, Bool
from daqmill.sources.counter import Counter

# How well the wall clock tells a row's time, either way. Shorter turns cannot be counted.
SLACK = SECOND // 4
# How far the source's clock may fall behind the wall clock.
_DRIFT = 1e-4
# What was held up on its way has been read after this many chunks.
_BACKLOG_CHUNKS = 200
_SAMPLE_SECONDS = 0.5
_FEW_ROWS = 8
_NEVER = 1e18
_UNKNOWN = -1


class Timing(NamedTuple):
    """Of a chunk, in seconds."""

    at: float = 0.0  # the wall clock when it was read
    quiet: float = 0.0  # how long the source had been listened to in vain
    missed: float = 0.0  # for how long of that the other sources moved on


class Slip(NamedTuple):
    """A row that the shortest way puts in the wrong turn."""

    row: int
    lacking: int | None  # how many turns, if that can be told
    went_back: bool  # else only the wall clock or the rate suggests it


@dataclass
class Turns:
    heard_at: float | None = None
    lossy: bool = False  # rows are known to be lost since it was last read as it sent
    # What the source was like while it was read:
    zero_at: float = _NEVER  # by time: the wall clock at key 0
    on_time: bool = True  # its latest rows were not behind that
    rate: float = 0.0  # by number: the most keys a second
    longest: int = 0  # of the recent steps between keys
    longest_ever: int = 0
    sampled_at: float | None = None
    sampled_top: int = 0
    # The latest time without rows:
    away: float = 0.0  # its length
    back_at: float = 0.0  # its end
    watch: int = 0  # for how many more chunks a break may stem from it

    def begin(self, timing: Timing, counter: Counter) -> bool:
        """Before a chunk with rows. Returns whether nothing can have held up its first."""
        since = timing.quiet if self.heard_at is None else timing.at - self.heard_at
        away = since - timing.quiet + (0.0 if counter.by_time else timing.missed)
        least = max(SLACK, counter.turn / 4 * counter.by_time) / SECOND
        fresh = bool(timing.quiet) or self.watch == 1
        if away > max(least, self.away / 2) and self.zero_at < _NEVER:
            self.away, self.back_at = max(away, self.away), timing.at
            self.watch, self.sampled_at, fresh = _BACKLOG_CHUNKS, None, False
        elif fresh:
            self.back_at = timing.at
        self.heard_at, self.zero_at = timing.at, self.zero_at + _DRIFT * since
        return fresh

    def end(self, at: float, counter: Counter, keys: I64, previous: int) -> None:
        """After a chunk with good rows, whose sorted `keys` followed the key `previous`."""
        self.zero_at = min(self.zero_at, at - counter.top / SECOND)
        caught_up = counter.by_time and counter.top >= self._key_at(self.back_at) - SLACK
        self.watch = 0 if caught_up else max(self.watch - 1, 0)
        if self.watch:
            return
        if self.sampled_at is not None:
            self.longest_ever = max(self.longest_ever, int(keys[0]) - previous)
        self.lossy, self.on_time = False, counter.top >= self._key_at(at) - 2 * SLACK
        if self.sampled_at is not None and at < self.sampled_at + _SAMPLE_SECONDS:
            return
        if self.sampled_at is not None:
            self.rate = max(self.rate, (counter.top - self.sampled_top) / (at - self.sampled_at))
            steps = np.diff(keys, prepend=previous if len(keys) < _FEW_ROWS else keys[0])
            self.longest = max(int(steps.max()), self.longest // 2)
        self.away, self.sampled_at, self.sampled_top = 0.0, at, counter.top

    def skipped(self) -> None:
        """The counter was moved on to the other sources, so it has missed nothing before."""
        self.heard_at = self.sampled_at = None
        self.away, self.watch = 0.0, 0

    def find(self, keys: I64, sure: Bool, counter: Counter, at: float, fresh: bool) -> Slip | None:
        """The first of `keys` that is in the wrong turn.

        The keys are in the order of reading, unwrapped by the shortest way. `sure` says which of
        them later ones bear out. The first one is `fresh` if nothing can have held it up.
        """
        turn, steps = counter.turn, np.diff(keys, prepend=counter.last)
        usual = max(min(4 * self.longest, turn // 8), 2 * counter.worst)
        breaks = abs(steps) > (usual if counter.by_time else max(usual, counter.jump))
        back = breaks & sure & (steps < -min(counter.jump, turn // 8))
        if counter.by_time:
            if not self.lossy:
                never_pauses = self.on_time and 32 * self.longest_ever < turn
                breaks = back | breaks & never_pauses & (abs(steps) > 4 * self.longest_ever)
                fresh &= self.on_time
            # If a step this short lacks turns, the break was an earlier one that did not show.
            unseen = not breaks[0] and 64 * usual < turn and self.watch < _BACKLOG_CHUNKS
            breaks[0] |= fresh and not (breaks & (abs(steps) > abs(steps[0]))).any()
            turns = self._by_clock(keys, abs(steps) * breaks + breaks, back, turn, at)
            turns[0] = _UNKNOWN if self.lossy and unseen and turns[0] else turns[0]
        else:
            most, onward = 2 * self.rate * self.away, steps + back * turn
            turns = (back & (onward <= most)).astype(np.int64)
            turns[back & (onward > most) & (steps < -turn // 8)] = _UNKNOWN
            turns[self.lossy & breaks & sure & (onward + turn <= most)] = _UNKNOWN
        for first in np.flatnonzero(turns)[:1].tolist():
            lacking = None if turns[first] == _UNKNOWN else int(turns[first])
            return Slip(first, lacking, bool(back[first]))
        return None

    def _by_clock(self, keys: I64, breaks: I64, back: Bool, turn: int, at: float) -> I64:
        """The turns lost at each row. `breaks` has their sizes, and 0 at the other rows."""
        # No row is from the future, and those after a loss go on to the time of the return.
        lacking = (self._key_at(at) + SLACK - int(keys[-1])) // turn
        earliest = self._key_at(self.back_at) - SLACK - lacking * turn
        turns = back.astype(np.int64) * (lacking > 0)
        if lacking > turns.sum() and keys[-1] >= earliest and breaks.any():
            recent = breaks * (keys >= earliest)
            clear = keys[-1] < earliest + turn and (recent.any() or np.count_nonzero(breaks) == 1)
            if clear:
                turns[(recent if recent.any() else breaks).argmax()] = lacking
            else:
                turns[(breaks > 0).argmax()] = _UNKNOWN
        return turns

    def _key_at(self, wall: float) -> int:
        return int((wall - self.zero_at) * SECOND)
