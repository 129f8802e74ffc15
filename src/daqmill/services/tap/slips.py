"""Finds the first trigger at which a source slipped, from two sources' numbers and times.

A source slips when it misses a trigger without counting it, or counts one that no other saw. From
then on its numbers stand for other triggers. Both searches go on from slice to slice, so their
results do not depend on where slices are cut. Their states are JSON, for the journal.
"""

from itertools import product
from typing import Any, NamedTuple, TypedDict

import numpy as np

from daqmill.data.kernel import F64, I64, Bool

# Two sources are in step, or in step again with a shift, if so many triggers in a row agree. Times
# or numbers that have nothing to do with each other do not.
_AGREEING_TRIGGERS = 12
# The size of a slip is searched up to this many triggers either way, nearest first.
_SHIFTS = sorted(range(-8, 9), key=abs)
# A disagreement is judged by this many triggers after it, which is enough for the largest shift.
_FOLLOWING_TRIGGERS = _AGREEING_TRIGGERS + 2 * max(_SHIFTS) + 1
# The clocks are compared on one of the first three groups of triggers, in case one has the slip.
_LEARNING_TRIGGERS = 2 * _AGREEING_TRIGGERS + _FOLLOWING_TRIGGERS + 1
# An interval may be off by this many times the usual error, and that by this share of an interval.
_ERROR_FACTOR, _LARGEST_ERROR_SHARE = 4, 1 / 8
# The rates of two crystals change against each other by less than this during a run.
_RATE_TOLERANCE = 1e-4


class Slip(TypedDict):
    """A slip, as the summary has it."""

    against: str  # the source that it was compared with
    trigger: int  # the first number that is out of step
    by: int | None  # what its numbers lack from there on; None if no shift explains its times


class _ClockRatio(NamedTuple):
    """How a source's clock runs against the other's. Times are in the source's own ticks."""

    ratio: float
    error: float  # of a short interval
    measured_over: float

    def agree(self, own: Any, other: Any) -> Bool:
        expected = self.ratio * other
        error = self.error + abs(expected) * (self.error / self.measured_over + _RATE_TOLERANCE)
        agreeing: Bool = abs(own - expected) <= error
        return agreeing


class TimeComparison:
    """The comparison of two sources' time stamps, for triggers that were matched by number.

    The clocks may have any units and zeros, since only the intervals between triggers are compared.
    If those do not agree at the start, one of the fields is no clock, and nothing is reported.
    """

    def __init__(self, saved: dict[str, Any]) -> None:
        self.slip: Slip | None = saved.get("slip")
        self._clocks = _ClockRatio(*saved["clocks"]) if saved.get("clocks") else None
        self._done: bool = saved.get("done", False)
        # The triggers that are not judged yet: their numbers, own times and the other's times.
        self._rest = [np.array(each, np.int64) for each in saved.get("rest", [[], [], []])]
        self._disagrees: bool = saved.get("disagrees", False)  # the interval before those does

    def save(self) -> dict[str, Any]:
        state = {"slip": self.slip, "clocks": self._clocks, "done": self._done}
        return state | {
            "rest": [each.tolist() for each in self._rest],
            "disagrees": self._disagrees,
        }

    def add(self, other: str, bits: tuple[int, int], columns: tuple[I64, ...], last: bool) -> None:
        if self._done:
            return
        number, *times = self._rest = list(map(np.append, self._rest, columns))
        own, theirs = (_intervals(time, width) for time, width in zip(times, bits, strict=True))
        if self._clocks is None:
            if len(number) < _LEARNING_TRIGGERS and not last:
                return
            if shift := self._learn(own[:_LEARNING_TRIGGERS], theirs[:_LEARNING_TRIGGERS]):
                self.slip = Slip(against=other, trigger=int(number[0]), by=shift)
            self._done = self._clocks is None or bool(shift)
        judged = max(len(own) - _FOLLOWING_TRIGGERS * (not last), 0)
        if self._clocks and judged and not self._done:
            wrong = ~self._clocks.agree(own, theirs)
            if wrong.any():  # A long interval may hide wraps of the narrower clock.
                wrong &= (self._clocks.ratio * theirs < 2.0 ** bits[0]) & (
                    own < self._clocks.ratio * 2.0 ** bits[1]
                )
            before = np.append(self._disagrees, wrong[: judged - 1])
            self._disagrees = bool(wrong[judged - 1])
            for at in np.flatnonzero(wrong[:judged] & ~before).tolist():
                ahead = slice(at, at + _FOLLOWING_TRIGGERS)
                shift = _shift_after(self._clocks, own[ahead], theirs[ahead])
                if shift or (self.slip is None and wrong[ahead].sum() > _AGREEING_TRIGGERS):
                    self.slip = Slip(against=other, trigger=int(number[at + 1]), by=shift or None)
                if self.slip:
                    self._done = True
                    break
        self._rest = [each[len(each) if self._done else judged :].copy() for each in self._rest]

    def _learn(self, own: F64, theirs: F64) -> int:
        """Measure the clocks. Returns the shift, if the source is out of step from the start."""
        starts = range(0, 3 * _AGREEING_TRIGGERS, _AGREEING_TRIGGERS)
        # A pulser's intervals agree with any shift, so all groups are first tried without one.
        for start, shift in sorted(product(starts, _SHIFTS), key=lambda each: each[1] != 0):
            ours, others = _shifted(own[start:], theirs[start:], shift, 0)
            if len(ours) < _AGREEING_TRIGGERS or min(ours.min(), others.min()) < 0:
                continue
            ratio = ours.sum() / max(others.sum(), 1)
            error = _ERROR_FACTOR * abs(ours - ratio * others).max() + 2 * (1 + ratio)
            if error < _LARGEST_ERROR_SHARE * np.median(ours):
                self._clocks = _ClockRatio(float(ratio), float(error), float(ours.sum()))
                return 0 if start else shift
        return 0


def _intervals(time: I64, bits: int) -> F64:
    """The ticks from each trigger to the next. Only a wide clock can be seen to go back."""
    steps = np.diff(time)
    return (steps if bits > 62 else steps & (1 << bits) - 1).astype(np.float64)


def _shifted(own: F64, theirs: F64, shift: int, skip: int) -> tuple[F64, F64]:
    """The intervals that are the same ones, if the source's numbers lack `shift`."""
    own, theirs = own[skip + max(-shift, 0) :], theirs[skip + max(shift, 0) :]
    count = min(len(own), len(theirs), _AGREEING_TRIGGERS)
    return own[:count], theirs[:count]


def _shift_after(clocks: _ClockRatio, own: F64, theirs: F64) -> int:
    """The shift that explains the triggers after the last good one, or else 0.

    The time since that trigger has to agree too, since a pulser's intervals agree with any shift.
    """
    for shift in _SHIFTS:
        ours, others = _shifted(own, theirs, shift, 1)
        since = own[: 1 + max(-shift, 0)].sum(), theirs[: 1 + max(shift, 0)].sum()
        enough = 2 * len(ours) >= _AGREEING_TRIGGERS  # the run may end soon after a slip
        if enough and clocks.agree(*since) and clocks.agree(ours, others).all():
            return shift
    return 0


class NumberComparison:
    """The comparison of two sources' trigger numbers, for triggers that were matched by time."""

    def __init__(self, saved: dict[str, Any]) -> None:
        self.slip: Slip | None = saved.get("slip")
        self._usual: int | None = saved.get("usual")  # the difference of their numbers
        self._run: list[int] | None = saved.get("run")  # the latest, which may go on

    def save(self) -> dict[str, Any]:
        return {"slip": self.slip, "usual": self._usual, "run": self._run}

    def add(self, other: str, runs: tuple[I64, ...]) -> None:
        """Each run of triggers has its first number, its difference of numbers, and its length."""
        if self.slip:
            return
        table = np.column_stack(runs)
        if self._run and self._run[1] == table[0, 1]:
            table[0] = *self._run[:2], self._run[2] + table[0, 2]
        self._run = table[-1].tolist()
        for number, apart, _ in table[table[:, 2] >= _AGREEING_TRIGGERS].tolist():
            self._usual = apart if self._usual is None else self._usual
            if apart != self._usual:
                self.slip = Slip(against=other, trigger=number, by=self._usual - apart)
                return
