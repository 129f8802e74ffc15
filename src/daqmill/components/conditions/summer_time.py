"""Turns local times into UTC across changes to and from summer time.

All times are microseconds from 1970. Those called `clock` are what a local clock showed.
"""

from bisect import bisect
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

import numpy as np

from daqmill.data.kernel import I64, Bool

MICROSECOND = timedelta(microseconds=1)
UNIX_ZERO = datetime(1970, 1, 1, tzinfo=UTC)
_WEEK_SECONDS = 7 * 86400  # No zone changes its clocks twice in a week.
_REACH_WEEKS = 16  # Keys reach a little over 100 days from the origin.
# The time between two rows may differ from the usual one by a minute, however short that is.
_JITTER_MICROSECONDS = 60 * 10**6


def clock_reading(moment: datetime) -> int:
    return (moment.replace(tzinfo=UTC) - UNIX_ZERO) // MICROSECOND


def utc_offset(moment: datetime) -> int:
    return (moment.utcoffset() or timedelta()) // MICROSECOND


@dataclass(frozen=True, order=True)
class _ClockChange:
    """A change of the clocks.

    They skip the times from `start` to `end`, or show them twice if `shift` is negative.
    """

    start: int
    end: int
    shift: int
    before_origin: bool

    def inside(self, clock: I64, moved: int = 0) -> Bool:
        return (clock >= self.start + moved) & (clock < self.end + moved)

    def beyond(self, clock: I64) -> Bool:
        """The rows that this change separates from the origin."""
        return clock < self.start if self.before_origin else clock >= self.end


def to_utc(clock: I64, lines: I64, origin: datetime, zone: tzinfo | None) -> I64:
    """Convert the times of a log's `lines`. Raises ValueError for one that is ambiguous.

    Without a `zone`, times have the offset of `origin`, and are refused if that may be wrong.
    """
    if not len(clock):
        return clock
    if not zone:
        for change in _possible_changes(origin, origin.utcoffset()):
            if (doubtful := _doubtful(change, clock)).any():
                day = UNIX_ZERO + change.start * MICROSECOND
                raise ValueError(
                    f"line {lines[doubtful.argmax()]}: the log's clock may have changed to or from "
                    f'summer time on {day:%Y-%m-%d}; set `timezone`, such as "Europe/Berlin", or '
                    'such as "+01:00" for a clock that does not change'
                )
        return clock - utc_offset(origin)
    utc = clock - utc_offset(origin.astimezone(zone))
    for change in _changes(zone, origin):
        moved, inside = change.beyond(clock), np.flatnonzero(change.inside(clock))
        if len(inside) and change.shift > 0:
            raise ValueError(f"line {lines[inside[0]]}: clocks in {zone} skipped this time")
        if len(inside):
            if (second := _second_pass(change, clock)) is not None:
                moved[inside] = second != change.before_origin
            elif moved.any() or _steps_back(change, clock).any():
                raise ValueError(
                    f"line {lines[inside[0]]}: clocks in {zone} showed this time twice, and the "
                    "order of the rows does not say which is meant; add its offset, as in +02:00"
                )
        utc[moved] += change.shift if change.before_origin else -change.shift
    return utc


def _steps_back(change: _ClockChange, clock: I64) -> Bool:
    """The rows in the repeated hour that go against the order of the log."""
    inside, steps = change.inside(clock), _direction(clock) * np.diff(clock, prepend=clock[0])
    hourly = np.count_nonzero(inside) == 2  # Such a log shows the same time twice in a row.
    back: Bool = (steps <= 0 if hourly else steps < 0) & inside & np.append(False, inside[:-1])
    return back


def _direction(clock: I64) -> int:
    """1 for a log that has its oldest row first, and -1 for one that has its newest row first."""
    return -1 if np.sign(np.diff(clock)).sum() < 0 else 1


def _second_pass(change: _ClockChange, clock: I64) -> Bool | None:
    """For each row in the repeated hour, whether it is from after the change, if order tells."""
    rows = np.flatnonzero(change.inside(clock))
    back = _steps_back(change, clock)[rows]
    if back.sum() != 1 or rows[-1] - rows[0] >= len(rows):
        return None
    second: Bool = (np.cumsum(back) > 0) == (_direction(clock) > 0)
    return second


def _doubtful(change: _ClockChange, clock: I64) -> Bool:
    """The rows that this change would move, unless the log shows that its clock ran steadily."""
    beyond, count = change.beyond(clock), np.count_nonzero(change.inside(clock))
    if not count:
        return beyond
    if change.shift > 0:
        return np.zeros_like(beyond)
    if (back := _steps_back(change, clock)).any():
        return back
    if not _keeps_pace(change, clock):
        return beyond
    # Once sorted, a log still has twice the usual number of rows in a repeated hour.
    usual = max(np.count_nonzero(change.inside(clock, n * change.shift)) for n in (-1, 1))
    return beyond & (count >= 1.5 * usual)


def _keeps_pace(change: _ClockChange, clock: I64) -> bool:
    """Whether rows pass the repeated hour at their usual step. A long step can hide the change."""
    times = np.unique(clock)
    steps, inside = np.diff(times), change.inside(times)
    near = inside[:-1] | inside[1:]
    if near.all():
        return False
    usual = np.median(steps[~near])
    return bool((abs(steps[near] - usual) <= max(usual / 10, _JITTER_MICROSECONDS)).all())


@cache
def _possible_changes(origin: datetime, offset: timedelta | None) -> list[_ClockChange]:
    """The changes of all zones that keep summer time and have this offset at the origin."""
    changes = set()
    for zone in map(ZoneInfo, available_timezones()):
        january, july = (zone.utcoffset(datetime(origin.year, month, 1)) for month in (1, 7))
        there = origin.replace(tzinfo=zone) if offset is None else origin.astimezone(zone)
        if january != july and offset in (None, there.utcoffset()):
            changes.update(_changes(zone, there))
    return sorted(changes)


def _changes(zone: tzinfo, origin: datetime) -> list[_ClockChange]:
    def offset(second: int) -> int:
        return utc_offset(datetime.fromtimestamp(second, zone))

    zero, changes = int(origin.timestamp()), []
    for week in range(-_REACH_WEEKS, _REACH_WEEKS):
        seconds = range(zero + week * _WEEK_SECONDS, zero + (week + 1) * _WEEK_SECONDS + 1)
        if (old := offset(seconds[0])) != (new := offset(seconds[-1])):
            at = seconds[bisect(seconds, False, key=lambda second: offset(second) == new)]
            start, end = sorted([at * 10**6 + old, at * 10**6 + new])
            changes.append(_ClockChange(start, end, new - old, at <= zero))
    return changes
