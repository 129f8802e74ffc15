"""The second step from raw counters to keys: finds the wraps that no reading has shown.

The first step, `sources/counter/unwrap.py`, has added the wraps that the readings show, and a
file offers no other evidence. A live counter may also have wrapped unseen, wherever its values have
a gap. Its rows wait here until the time of their arrival leaves exactly one count of wraps. If it
leaves none or several, their keys are unknown. A clock that is too coarse to count wraps, and that
has never contradicted the counter, is no clock: the source is then checked as a file is.
"""

from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from daqmill.data.kernel import I64, U8
from daqmill.services.seb.arrival import (
    DELAY_SECONDS,
    ChunkArrival,
    ConfirmedWraps,
    ExpectedCounterClock,
)
from daqmill.sources.counter.keys import Counter
from daqmill.sources.counter.unwrap import (
    BREAK,
    GOOD,
    JUMP,
    OUT_OF_RANGE,
    CounterUnwrapper,
    is_near_zero,
)
from daqmill.sources.outages import Cause
from daqmill.units import SECOND

# Further verdicts, on rows that must not meet those of other sources.
AFTER_RESET, UNKNOWN = OUT_OF_RANGE + 1, OUT_OF_RANGE + 2

# Rows wait this long for the clock to agree. A busy host can delay several reads in a row.
_WAIT_SECONDS = 2.0
# A step is a gap if it is this many mean steps long, as one in ten million random steps is.
_GAP_STEPS = 16
# How likely it is that wraps were missed just before a row.
_UNLIKELY, _AFTER_SILENCE, _AFTER_GAP = range(3)
# After a reset, a wide trigger number goes on at a multiple of this, and so keeps its low bits.
_NUMBERS_APART = 2**32


class CounterDiscontinuity(NamedTuple):
    """A place at which a source's counter was reset, or its wraps could not be counted."""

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
class _SuspectedWraps:
    """The suspicion that wraps were missed since the value `top`, until a clock settles it."""

    top: int
    passed: bool  # rows beyond a gap have been built already
    since: float  # when rows began to wait, or were last catching up
    sample: Any = None
    fitted: bool = False  # the clock allowed for no missed wrap as well as for some


@dataclass
class _CounterState:
    """What is known of the counter. It is stored in the checkpoint."""

    anchor: tuple[int, str] = (0, "0")  # the run's first key, and the wrap of its counter in keys
    shift: int | None = None  # the ticks that are added to confirmed values
    top: int = 0  # the highest and lowest values that were passed on
    bottom: int = 0
    count: int = 0
    ended: int = 0  # the verdict on all further rows
    heard: Any = field(default_factory=ChunkArrival)  # the latest chunk with rows
    fresh: bool = False  # the SEB was waiting for that chunk
    silence: bool = False  # it ended a silence, and none of its rows has come here yet
    behind: bool = False  # more rows were waiting at the latest read
    unchecked: int | None = None  # `top` before a gap, that no clock has checked yet


class MissedWrapFinder:
    """Adds to a source's confirmed values the wraps that passed unseen, and handles resets."""

    def __init__(self, counter: Counter, alone: bool, widest: Fraction, saved: Any) -> None:
        """`widest` is the longest wrap of any of the run's counters, in keys."""
        self._counter, self._alone, self._widest = counter, alone, widest
        saved = saved or {}
        self._state = _CounterState(**saved.get("now", {}))
        self.clock = ExpectedCounterClock(**saved.get("clock", {}))
        self._confirmed = ConfirmedWraps(**saved.get("confirmed", {}))
        self._doubt = _SuspectedWraps(**saved["doubt"]) if saved.get("doubt") else None
        # The rows that wait: their values, their verdicts, and how likely wraps are before each.
        empty = (np.empty(0, np.int64), np.empty(0, np.uint8), np.empty(0, np.uint8))
        self._value, self._verdict, self._gap = map(np.array, saved.get("rows", empty))

    def save(self) -> dict[str, Any]:
        rows = [self._value.copy(), self._verdict.copy(), self._gap]
        doubt = self._doubt and dict(vars(self._doubt))
        saved = {"now": dict(vars(self._state)), "clock": dict(vars(self.clock)), "doubt": doubt}
        return saved | {"rows": rows, "confirmed": dict(vars(self._confirmed))}

    def start(self, anchor: int, anchor_wrap: Fraction) -> None:
        self._state.anchor = (anchor, str(anchor_wrap))

    def placed(self, first: int) -> int:
        """The counter's first value, with the wraps that suit the run's first key."""
        return self._counter.placed(first, self._state.anchor[0], Fraction(self._state.anchor[1]))

    @property
    def waiting(self) -> bool:
        return len(self._value) > 0

    @property
    def ended(self) -> bool:
        """Whether none of the source's further rows will have a known key."""
        return self._state.ended != 0

    @property
    def checked(self) -> bool:
        """Whether a clock confirms the wraps. It cannot do so for those before the first row."""
        sure = self.clock.counts_wraps
        if self.clock.on_time is None and not self._counter.by_time:  # it has sent only briefly
            sure = self._confirmed.top is not None
        sure &= not (self._confirmed.lapsed or (self._doubt and self._doubt.passed))
        return sure and Fraction(self._state.anchor[1]) >= self._widest

    @property
    def span(self) -> tuple[int, int] | None:
        """The lowest and highest key so far."""
        state, key = self._state, self._counter.key
        return (key(state.bottom), key(state.top)) if state.count else None

    def key(self, value: int) -> int:
        """The key of a confirmed value, if no wraps turn out to be missing."""
        return self._counter.key(value + (self._state.shift or 0))

    def expects(self, raw: int, arrival: ChunkArrival) -> bool:
        """Whether the clock has moved on since the last row, and agrees with this reading."""
        counter, state = self._counter, self._state
        if not state.count or not (interval := self.clock.interval(counter, arrival, arrival)):
            return False
        low, high = interval
        fits = (raw + (state.shift or 0) - low) % counter.wrap <= high - low
        silence = arrival.at > state.heard[0] + DELAY_SECONDS
        return fits and silence and low > state.top and 2 * (high - low) < counter.wrap

    def hear(self, arrival: ChunkArrival, rows: bool, behind: bool) -> None:
        """Call this before a live chunk is fed. It may have `rows`, and may leave more `behind`."""
        state = self._state
        if rows:
            lead = arrival.lead_after_rows if state.count and not self._doubt else None
            if lead is not None and self._confirmed.look_back(self._counter, state.top, lead):
                state.unchecked = None
            state.heard = tuple(arrival)
            state.fresh = arrival.away < DELAY_SECONDS and not (behind or state.behind)
            state.silence |= arrival.quiet > DELAY_SECONDS
        state.behind = behind

    def feed(
        self,
        value: I64,
        verdict: U8,
        unwrapper: CounterUnwrapper,
        arrival: ChunkArrival | None,
        hurry: bool,
    ) -> tuple[I64, U8, list[CounterDiscontinuity]]:
        """The keys and verdicts of the next rows, as far as they are known now.

        `value` and `verdict` come from `unwrapper`, and are changed. With `hurry`, no row waits.
        """
        state, breaks = self._state, list[CounterDiscontinuity]()
        if state.shift is None and unwrapper.first is not None:
            state.top = state.bottom = self.placed(unwrapper.first)
            state.shift = state.top - unwrapper.first
        if state.shift:
            value += state.shift
        direct = True  # the rows that are passed on are just those that came
        fresh = state.fresh and len(value) > 0 and not unwrapper.waiting
        if arrival is not None and self._counter.narrow and not state.ended:
            self._hold(value, verdict, arrival, fresh)
            if self._doubt is not None:
                direct = False
                value, verdict = self._release(self._doubt, arrival, hurry, breaks)
        if direct and len(value) and not (state.ended or verdict.any()):
            lowest, highest = (each + (state.shift or 0) for each in unwrapper.span)
            self._extend(lowest, highest, len(value))
        else:
            self._pass_on(value, verdict, breaks)
        if fresh and state.count and not self._doubt:
            self.clock.check(self._counter, ChunkArrival(*state.heard), state.top)
        return self._counter.keys(value), verdict, breaks

    def _hold(self, value: I64, verdict: U8, arrival: ChunkArrival, fresh: bool) -> None:
        """Let rows wait if they may lack a wrap, or follow a reset."""
        state, gap = self._state, np.zeros_like(verdict)
        if len(believed := value[verdict <= BREAK]):
            gap, top = self._gaps(value, verdict), int(believed.max())
            if self._doubt is None:
                self._suspect_wraps(top, verdict, gap, arrival)
            state.silence = False
        if (doubt := self._doubt) is None:
            return
        first = len(self._value)
        doubt.since = arrival.at if state.behind or not first else doubt.since
        self._value, self._gap = np.append(self._value, value), np.append(self._gap, gap)
        self._verdict = np.append(self._verdict, verdict)
        if fresh and len(believed) and doubt.sample is None:
            doubt.sample = _ClockSample(top, state.heard, first, len(self._value))

    def _gaps(self, value: I64, verdict: U8) -> U8:
        """For each row, how likely it is that wraps were missed just before it."""
        state, at, gap = self._state, np.flatnonzero(verdict <= BREAK), np.zeros_like(verdict)
        top = self._top_of_waiting(state.top)
        steps = value[at] - np.maximum.accumulate(np.append(top, value[at[:-1]]))
        gap[at[0]] = _AFTER_SILENCE * state.silence
        if state.count >= _GAP_STEPS:
            usual = _GAP_STEPS * max((state.top - state.bottom) // state.count, 1)
            behind = max(usual, self._counter.limits.disorder or 0)
            gap[at[(steps > usual) | (steps < -behind)]] = _AFTER_GAP
        gap[at[verdict[at] != GOOD]] = _AFTER_GAP
        if not (state.count or self.waiting):
            gap[at[0]] *= _AFTER_GAP  # nothing ties a first row to any before it
        return gap

    def _suspect_wraps(self, top: int, verdict: U8, gap: U8, arrival: ChunkArrival) -> None:
        state, heard, on_time = self._state, ChunkArrival(*self._state.heard), self.clock.on_time
        before, passed = (state.top, False) if state.unchecked is None else (state.unchecked, True)
        any_gap, by_time = bool(gap.any()), self._counter.by_time
        if (interval := self.clock.interval(self._counter, heard, heard)) is None:
            state.unchecked = before if passed or _AFTER_GAP in gap else None
            # Rows that were held up, as by a pause of the run, come before the news of the others.
            unclear = self.clock.counts_wraps and not state.fresh
            contradicted = unclear and BREAK in verdict
        else:
            low, high = interval
            state.unchecked = state.unchecked if top < low else None
            # A sender that replays data lags at will, so the clock has to have proved itself.
            trusted = on_time or state.silence or (on_time is None and by_time and any_gap)
            room = trusted and high - top >= self._counter.wrap
            # Old news of the other sources leaves several counts of wraps, and fresh news may not.
            coarse = by_time or (bool(on_time) and not self.clock.counts_wraps)
            unclear = room and any_gap and not coarse
            off_time = bool(on_time) and JUMP in verdict and not low <= top <= high
            contradicted = BREAK in verdict or off_time or (room and top < low)
        if contradicted or unclear:
            self._doubt = _SuspectedWraps(before, passed, arrival.at, fitted=not contradicted)
            state.unchecked = None
        else:
            self._confirmed.compare(self._counter, interval, top, heard.at, state.fresh, any_gap)

    def _release(
        self,
        doubt: _SuspectedWraps,
        arrival: ChunkArrival,
        hurry: bool,
        breaks: list[CounterDiscontinuity],
    ) -> tuple[I64, U8]:
        """The rows that need not wait any longer, with any missed wraps added."""
        overdue = arrival.at > doubt.since + _WAIT_SECONDS
        sample = doubt.sample and _ClockSample(*doubt.sample)
        if sample and (hurry or arrival.at >= sample.arrival[0] + DELAY_SECONDS):
            self._compare(doubt, sample, arrival, overdue, breaks)
        if self._doubt and not (hurry or (overdue and doubt.sample is None)):
            return self._value[:0], self._verdict[:0]
        doubt.passed, doubt.sample = doubt.passed or _AFTER_GAP in self._gap, None
        self._confirmed.lapsed |= self._doubt is not None and self.waiting
        value, verdict = self._value, self._verdict
        self._value, self._verdict, self._gap = value[:0], verdict[:0], verdict[:0]
        return value, verdict

    def _compare(
        self,
        doubt: _SuspectedWraps,
        sample: _ClockSample,
        arrival: ChunkArrival,
        overdue: bool,
        breaks: list[CounterDiscontinuity],
    ) -> None:
        """Compare the sample with the clock. That settles the wraps, or asks for a new sample."""
        counter, wrap, value = self._counter, self._counter.wrap, sample.value
        interval = self.clock.interval(counter, ChunkArrival(*sample.arrival), arrival)
        later = self.clock.interval(counter, arrival, arrival)
        top = self._top_of_waiting(value)
        if not (interval and later) or self._state.behind or top - value > later[1] - interval[0]:
            doubt.sample, doubt.since = None, arrival.at if interval and later else doubt.since
            return
        low, high = interval
        if len(fits := _wraps_between(value, low, high, wrap)) != 1 and not overdue:
            doubt.sample = None if top > value else sample
            return
        self._doubt, gap = None, self._gap[: sample.stop]
        # The first row of all is a place beside the likeliest ones after it.
        later_gaps = gap if self._state.count else gap[1:]
        places = np.flatnonzero(gap >= later_gaps.max(initial=_AFTER_SILENCE))
        jumps = places[self._verdict[places] != GOOD]
        restarts = jumps[(self._value[jumps] - self._state.shift) % wrap <= high - doubt.top]
        if not fits and self.clock.on_time and len(restarts):
            self._verdict[restarts[0]] = BREAK
            return
        # A source that sends late is still in the right wrap, if that is clear within an eighth.
        fits = fits or _wraps_between(value, low - wrap // 8, high + wrap // 8, wrap)
        if len(fits) == 1:
            paused = [at for at in places.tolist() if not self._is_at_zero(at)]
            self._verdict[paused] = JUMP
            first, last = (places[0], places[-1]) if len(places) else (0, sample.first)
            self._confirmed.lapsed |= not len(places) and self._state.count > 0
            self._add_wraps(fits[0] * wrap, doubt, int(first), int(last), breaks)
            self._confirmed.confirm(value + fits[0] * wrap)
        elif doubt.fitted and 0 in fits:
            self._confirmed.lapsed = True
        elif high - value >= wrap and (doubt.passed or _AFTER_GAP in gap):
            first = int(places[0]) if len(places) else 0
            resumed = int(self._value[first]) if self._alone else None
            breaks.append(self._key_break(Cause.KEY_UNKNOWN, doubt.top, resumed, value))
            if self._alone:  # its rows have no others to meet
                self._verdict[places], self.clock.base = JUMP, (sample.arrival[0], value)
            else:
                self._verdict[first:] = self._state.ended = UNKNOWN
        elif high - value >= wrap:
            self._confirmed.lapsed = True

    def _top_of_waiting(self, least: int, stop: int | None = None) -> int:
        return int(self._value[:stop][self._verdict[:stop] <= BREAK].max(initial=least))

    def _is_at_zero(self, at: int) -> bool:
        """A counter that begins again at zero was reset, even if the clock agrees by chance."""
        raw = int(self._value[at]) - (self._state.shift or 0)
        return self._verdict[at] == BREAK and is_near_zero(raw, self._counter.wrap)

    def _add_wraps(
        self,
        ticks: int,
        doubt: _SuspectedWraps,
        first: int,
        last: int,
        breaks: list[CounterDiscontinuity],
    ) -> None:
        """Add wraps that were missed before one of the waiting rows from `first` to `last`."""
        self._value[last:] += ticks
        self._state.shift = (self._state.shift or 0) + ticks
        if self._confirmed.lapsed:  # the wraps may as well be missing before rows that have gone on
            sure = self._confirmed.top
            doubt.top = min(self._state.bottom - 1 if sure is None else sure, doubt.top)
            doubt.passed = True
        if ticks and (doubt.passed or first < last):
            self._verdict[first:last], resumed = UNKNOWN, int(self._value[last])
            before = self._top_of_waiting(doubt.top, 0 if doubt.passed else first)
            breaks.append(self._key_break(Cause.KEY_UNKNOWN, before, resumed, resumed))

    def _extend(self, lowest: int, highest: int, count: int) -> None:
        state = self._state
        state.bottom = min(state.bottom, lowest) if state.count else lowest
        state.top, state.count = max(state.top, highest), state.count + count

    def _pass_on(self, value: I64, verdict: U8, breaks: list[CounterDiscontinuity]) -> None:
        """Keep the rows after each reset apart from those before it."""
        state, counter, start = self._state, self._counter, 0
        for at in [*np.flatnonzero(verdict == BREAK).tolist(), len(value)]:
            if state.ended and not breaks:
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
                breaks.append(self._key_break(Cause.RESET, state.top, None, int(value[at])))
                state.ended = AFTER_RESET
                break
            found = self._key_break(Cause.RESET, state.top, resumed, int(value[at]))
            breaks.append(found._replace(moved=counter.key(resumed) - found.value))
            value[at:] += moved
            state.shift, self.clock = (state.shift or 0) + moved, ExpectedCounterClock()
        verdict[start:][verdict[start:] != OUT_OF_RANGE] = state.ended

    def _move_after_reset(self, value: int) -> int:
        """The ticks to add after a reset, so that later rows never meet earlier ones."""
        counter = self._counter
        if counter.narrow and value > self._state.top:
            return 0
        unit = max(counter.in_ticks(SECOND), 1) if counter.by_time else _NUMBERS_APART
        apart = self._state.top + 2 * max(counter.limits.far, counter.limits.disorder or 0) - value
        return max(-(-apart // unit) * unit, 0)

    def _key_break(
        self, cause: Cause, top: int, resumed: int | None, value: int
    ) -> CounterDiscontinuity:
        key = self._counter.key
        return CounterDiscontinuity(
            cause, key(top) + 1, None if resumed is None else key(resumed) - 1, key(value)
        )


def _wraps_between(value: int, low: int, high: int, wrap: int) -> range:
    """The counts of wraps that, added to `value`, bring it between `low` and `high`."""
    return range(max(-((value - low) // wrap), 0), (high - value) // wrap + 1)
