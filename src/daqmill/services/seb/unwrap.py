"""The second step from raw counters to keys: how often has the counter wrapped?

Confirmed values go on from each other, and for a file that is all the evidence. A live counter may
have wrapped unseen wherever its values have a gap. Its rows wait here until the time of their
arrival leaves exactly one count of wraps. If it leaves none or several, their keys are unknown.
"""

from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from daqmill.data.kernel import I64, U8
from daqmill.services.seb.arrival import DELAY_SECONDS, Arrival, ArrivalClock
from daqmill.sources.confirm import BREAK, GOOD, JUMP, OUT_OF_RANGE, Confirm, is_near_zero
from daqmill.sources.counter import Counter
from daqmill.sources.outages import Cause
from daqmill.units import SECOND

# Further verdicts, on rows that must not meet those of other sources.
AFTER_RESET, UNKNOWN = OUT_OF_RANGE + 1, OUT_OF_RANGE + 2

# Rows wait so long for the clock to agree. A busy host can delay several reads in a row.
_WAIT_SECONDS = 2.0
# A step is a gap if it is this many mean steps long, as one in ten million random steps is.
_GAP_STEPS = 16
# How likely it is that wraps were missed just before a row.
_UNLIKELY, _AFTER_SILENCE, _AFTER_GAP = range(3)
# After a reset, a wide trigger number goes on at a multiple of this, and so keeps its low bits.
_NUMBERS_APART = 2**32


class KeyBreak(NamedTuple):
    """A place at which keys stop following from each other."""

    cause: Cause
    first: int  # the keys between the rows before it and those after it
    last: int | None  # None if no later key is known
    value: int  # the first key after it, as the counter gives it
    moved: int = 0  # what is added to that and all later keys


class _ClockSample(NamedTuple):
    """The last row of a chunk that came without delay, so that the clock tells its value."""

    value: int
    arrival: Any
    first: int  # the rows of that chunk, among those that wait
    stop: int


@dataclass
class _WrapDoubt:
    """Wraps may have been missed since `top`."""

    top: int
    passed: bool  # rows beyond a gap have been built already
    since: float  # when rows began to wait, or were last catching up
    probe: Any = None


@dataclass
class _State:
    anchor: tuple[int, str] = (0, "0")  # the run's first key, and the wrap of its counter in keys
    shift: int | None = None  # the ticks that are added to confirmed values
    top: int = 0  # the highest and lowest values that were passed on
    bottom: int = 0
    count: int = 0
    ended: int = 0  # the verdict on all further rows
    heard: Any = field(default_factory=Arrival)  # the latest chunk with rows
    fresh: bool = False  # the SEB was waiting for that chunk
    silence: bool = False  # it ended a silence, and none of its rows has come here yet
    behind: bool = False  # more rows were waiting at the latest read
    unchecked: int | None = None  # `top` before a gap, that no clock has checked yet


class Unwrapper:
    def __init__(self, counter: Counter, alone: bool, widest: Fraction, saved: Any) -> None:
        """`widest` is the longest wrap of any of the run's counters, in keys."""
        self._counter, self._alone, self._widest = counter, alone, widest
        saved = saved or {}
        self._now, self.clock = (
            _State(**saved.get("now", {})),
            ArrivalClock(**saved.get("clock", {})),
        )
        self._doubt = _WrapDoubt(**saved["doubt"]) if saved.get("doubt") else None
        # The rows that wait: their values, their verdicts, and how likely wraps are before each.
        empty = (np.empty(0, np.int64), np.empty(0, np.uint8), np.empty(0, np.uint8))
        self._value, self._verdict, self._gap = map(np.array, saved.get("rows", empty))

    def save(self) -> dict[str, Any]:
        rows = [self._value.copy(), self._verdict.copy(), self._gap]
        doubt = self._doubt and dict(vars(self._doubt))
        state = {"now": dict(vars(self._now)), "clock": dict(vars(self.clock)), "doubt": doubt}
        return state | {"rows": rows}

    def start(self, anchor: int, anchor_wrap: Fraction) -> None:
        self._now.anchor = (anchor, str(anchor_wrap))

    def placed(self, first: int) -> int:
        return self._counter.placed(first, self._now.anchor[0], Fraction(self._now.anchor[1]))

    @property
    def waiting(self) -> bool:
        return len(self._value) > 0

    @property
    def ended(self) -> bool:
        """Whether none of the source's further rows will have a known key."""
        return self._now.ended != 0

    @property
    def checked(self) -> bool:
        """Whether a clock vouches for the wraps. It cannot for those before the first row."""
        sure = self.clock.counts_wraps and not (self._doubt and self._doubt.passed)
        return sure and Fraction(self._now.anchor[1]) >= self._widest

    @property
    def span(self) -> tuple[int, int] | None:
        """The lowest and highest key so far."""
        now, key = self._now, self._counter.key
        return (key(now.bottom), key(now.top)) if now.count else None

    def key(self, value: int) -> int:
        """That of a confirmed value, if no wraps turn out to be missing."""
        return self._counter.key(value + (self._now.shift or 0))

    def expects(self, raw: int, arrival: Arrival) -> bool:
        """Whether the clock has moved on since the last row, and agrees with this reading."""
        counter, now = self._counter, self._now
        if not now.count or not (interval := self.clock.interval(counter, arrival, arrival)):
            return False
        low, high = interval
        fits = (raw + (now.shift or 0) - low) % counter.wrap <= high - low
        silence = arrival.at > now.heard[0] + DELAY_SECONDS
        return fits and silence and low > now.top and 2 * (high - low) < counter.wrap

    def hear(self, arrival: Arrival, rows: bool, behind: bool) -> None:
        """Before a live chunk is fed. It may have `rows`, and may leave more `behind`."""
        now = self._now
        if rows:
            now.heard = tuple(arrival)
            now.fresh = arrival.away < DELAY_SECONDS and not (behind or now.behind)
            now.silence |= arrival.quiet > DELAY_SECONDS
        now.behind = behind

    def feed(
        self, value: I64, verdict: U8, confirm: Confirm, arrival: Arrival | None, hurry: bool
    ) -> tuple[I64, U8, list[KeyBreak]]:
        """The keys and verdicts of the next rows, as far as they are known now.

        `value` and `verdict` come from `confirm`, and are changed. With `hurry`, no row waits.
        """
        now, faults = self._now, list[KeyBreak]()
        if now.shift is None and confirm.first is not None:
            now.top = now.bottom = self.placed(confirm.first)
            now.shift = now.top - confirm.first
        if now.shift:
            value += now.shift
        direct = True  # the rows that are passed on are just those that came
        fresh = now.fresh and len(value) > 0 and not confirm.waiting
        if arrival is not None and self._counter.narrow and not now.ended:
            self._hold(value, verdict, arrival, fresh)
            if self._doubt is not None:
                direct = False
                value, verdict = self._release(self._doubt, arrival, hurry, faults)
        if direct and len(value) and not (now.ended or verdict.any()):
            lowest, highest = (each + (now.shift or 0) for each in confirm.span)
            self._extend(lowest, highest, len(value))
        else:
            self._pass_on(value, verdict, faults)
        if fresh and now.count and not self._doubt:
            self.clock.check(self._counter, Arrival(*now.heard), now.top)
        return self._counter.keys(value), verdict, faults

    def _hold(self, value: I64, verdict: U8, arrival: Arrival, fresh: bool) -> None:
        """Let rows wait if they may lack a wrap, or follow a reset."""
        now = self._now
        if len(believed := value[verdict <= BREAK]):
            gap, top = self._gaps(value, verdict), int(believed.max())
            if self._doubt is None:
                self._raise_doubt(top, verdict, gap, arrival)
            now.silence = False
        if (doubt := self._doubt) is None:
            return
        first, gap = len(self._value), gap if len(believed) else np.zeros_like(verdict)
        doubt.since = arrival.at if now.behind or not first else doubt.since
        self._value, self._gap = np.append(self._value, value), np.append(self._gap, gap)
        self._verdict = np.append(self._verdict, verdict)
        if fresh and len(believed) and doubt.probe is None:
            doubt.probe = _ClockSample(top, now.heard, first, len(self._value))

    def _gaps(self, value: I64, verdict: U8) -> U8:
        now, at, gap = self._now, np.flatnonzero(verdict <= BREAK), np.zeros_like(verdict)
        top = self._value[self._verdict <= BREAK].max(initial=now.top)
        steps = value[at] - np.maximum.accumulate(np.append(top, value[at[:-1]]))
        gap[at[0]] = _AFTER_SILENCE * now.silence
        if now.count >= _GAP_STEPS:
            usual = _GAP_STEPS * max((now.top - now.bottom) // now.count, 1)
            behind = max(usual, self._counter.limits.disorder or 0)
            gap[at[(steps > usual) | (steps < -behind)]] = _AFTER_GAP
        gap[at[verdict[at] != GOOD]] = _AFTER_GAP
        if not (now.count or self.waiting):
            gap[at[0]] *= _AFTER_GAP  # nothing ties a first row to any before it
        return gap

    def _raise_doubt(self, top: int, verdict: U8, gap: U8, arrival: Arrival) -> None:
        now, heard, on_time = self._now, Arrival(*self._now.heard), self.clock.on_time
        before, passed = (now.top, False) if now.unchecked is None else (now.unchecked, True)
        if (interval := self.clock.interval(self._counter, heard, heard)) is None:
            now.unchecked = before if passed or _AFTER_GAP in gap else None
            return
        low, high = interval
        now.unchecked = now.unchecked if top < low else None
        room = top < low and high - top >= self._counter.wrap
        off_time = on_time and JUMP in verdict and not low <= top <= high
        # A sender that replays data lags behind at will, so the clock has to have proved itself.
        trusted = (
            on_time or now.silence or (on_time is None and self._counter.by_time and gap.any())
        )
        if BREAK in verdict or off_time or (room and trusted):
            self._doubt, now.unchecked = _WrapDoubt(before, passed, arrival.at), None

    def _release(
        self, doubt: _WrapDoubt, arrival: Arrival, hurry: bool, faults: list[KeyBreak]
    ) -> tuple[I64, U8]:
        """The rows that need not wait any longer, with any missed wraps added."""
        overdue = arrival.at > doubt.since + _WAIT_SECONDS
        probe = doubt.probe and _ClockSample(*doubt.probe)
        if probe and (hurry or arrival.at >= probe.arrival[0] + DELAY_SECONDS):
            self._compare(doubt, probe, arrival, overdue, faults)
        if self._doubt and not (hurry or (overdue and doubt.probe is None)):
            return self._value[:0], self._verdict[:0]
        doubt.passed, doubt.probe = doubt.passed or _AFTER_GAP in self._gap, None
        value, verdict = self._value, self._verdict
        self._value, self._verdict, self._gap = value[:0], verdict[:0], verdict[:0]
        return value, verdict

    def _compare(
        self,
        doubt: _WrapDoubt,
        probe: _ClockSample,
        arrival: Arrival,
        overdue: bool,
        faults: list[KeyBreak],
    ) -> None:
        """Compare the probe with the clock. That ends the doubt, or else asks for another probe."""
        counter, wrap, value = self._counter, self._counter.wrap, probe.value
        interval = self.clock.interval(counter, Arrival(*probe.arrival), arrival)
        later = self.clock.interval(counter, arrival, arrival)
        top = int(self._value[self._verdict <= BREAK].max(initial=value))
        if not (interval and later) or self._now.behind or top - value > later[1] - interval[0]:
            doubt.probe, doubt.since = None, arrival.at if interval and later else doubt.since
            return
        low, high = interval
        if len(fits := _wraps_between(value, low, high, wrap)) != 1 and not overdue:
            doubt.probe = None if top > value else probe
            return
        self._doubt, gap = None, self._gap[: probe.stop]
        places = np.flatnonzero(gap == max(gap.max(initial=0), _AFTER_SILENCE))
        jumps = places[self._verdict[places] != GOOD]
        restarts = jumps[(self._value[jumps] - self._now.shift) % wrap <= high - doubt.top]
        if not fits and self.clock.on_time and len(restarts):
            self._verdict[restarts[0]] = BREAK
        # A source that sends late is still in the right wrap, if that is clear within an eighth.
        elif (
            len(fits := fits or _wraps_between(value, low - wrap // 8, high + wrap // 8, wrap)) == 1
        ):
            paused = [at for at in places.tolist() if not self._is_at_zero(at)]
            self._verdict[paused] = JUMP
            first, last = (places[0], places[-1]) if len(places) else (0, probe.first)
            self._add_wraps(fits[0] * wrap, doubt, int(first), int(last), faults)
        elif high - value >= wrap and (doubt.passed or _AFTER_GAP in gap):
            first = int(places[0]) if len(places) else 0
            resumed = int(self._value[first]) if self._alone else None
            faults.append(self._fault(Cause.KEY_UNKNOWN, doubt.top, resumed, value))
            if self._alone:  # its rows have no others to meet
                self._verdict[places], self.clock.base = JUMP, (probe.arrival[0], value)
            else:
                self._verdict[first:] = self._now.ended = UNKNOWN

    def _is_at_zero(self, at: int) -> bool:
        """A counter that begins again at zero was reset, even if the clock agrees by chance."""
        raw = int(self._value[at]) - (self._now.shift or 0)
        return self._verdict[at] == BREAK and is_near_zero(raw, self._counter.wrap)

    def _add_wraps(
        self, ticks: int, doubt: _WrapDoubt, first: int, last: int, faults: list[KeyBreak]
    ) -> None:
        """They were missed before one of the waiting rows from `first` to `last`."""
        self._value[last:] += ticks
        self._now.shift = (self._now.shift or 0) + ticks
        if ticks and (doubt.passed or first < last):
            self._verdict[first:last], resumed = UNKNOWN, int(self._value[last])
            before = (
                int(self._value[:first][self._verdict[:first] <= BREAK].max(initial=doubt.top))
                if not doubt.passed
                else doubt.top
            )
            faults.append(self._fault(Cause.KEY_UNKNOWN, before, resumed, resumed))

    def _extend(self, lowest: int, highest: int, count: int) -> None:
        now = self._now
        now.bottom = min(now.bottom, lowest) if now.count else lowest
        now.top, now.count = max(now.top, highest), now.count + count

    def _pass_on(self, value: I64, verdict: U8, faults: list[KeyBreak]) -> None:
        """Keep the rows after each reset apart from those before it."""
        now, counter, start = self._now, self._counter, 0
        for at in [*np.flatnonzero(verdict == BREAK).tolist(), len(value)]:
            if now.ended and not faults:
                break
            believed = value[start:at][verdict[start:at] <= BREAK]
            if len(believed):
                self._extend(int(believed.min()), int(believed.max()), len(believed))
            start = at
            if at == len(value):
                return
            moved = self._move_after_reset(int(value[at]))
            resumed = int(value[at]) + moved
            room = int(value[at:].max()) + moved <= counter.limits.most
            if not (self._alone and room):
                faults.append(self._fault(Cause.RESET, now.top, None, int(value[at])))
                now.ended = AFTER_RESET
                break
            fault = self._fault(Cause.RESET, now.top, resumed, int(value[at]))
            faults.append(fault._replace(moved=counter.key(resumed) - fault.value))
            value[at:] += moved
            now.shift, self.clock = (now.shift or 0) + moved, ArrivalClock()
        verdict[start:][verdict[start:] != OUT_OF_RANGE] = now.ended

    def _move_after_reset(self, value: int) -> int:
        """In ticks. It leaves room for disorder, so that the rows never meet the earlier ones."""
        counter = self._counter
        if counter.narrow and value > self._now.top:
            return 0
        unit = max(counter.in_ticks(SECOND), 1) if counter.by_time else _NUMBERS_APART
        apart = self._now.top + 2 * max(counter.limits.far, counter.limits.disorder or 0) - value
        return max(-(-apart // unit) * unit, 0)

    def _fault(self, cause: Cause, top: int, resumed: int | None, value: int) -> KeyBreak:
        key = self._counter.key
        return KeyBreak(
            cause, key(top) + 1, None if resumed is None else key(resumed) - 1, key(value)
        )


def _wraps_between(value: int, low: int, high: int, wrap: int) -> range:
    """The counts of wraps that, added to `value`, bring it between `low` and `high`."""
    return range(max(-((value - low) // wrap), 0), (high - value) // wrap + 1)
