"""The second step from raw counters to keys: finds the wraps that no reading has shown.

The first step, `sources/counter/unwrap.py`, has added the wraps that the readings show, and a
file offers no other evidence. A live counter may also have wrapped unseen, wherever its values have
a gap. Its rows wait here until the time of their arrival leaves exactly one count of wraps. If it
leaves none or several, their keys are unknown. A clock that is too coarse to count wraps, and that
has never contradicted the counter, is no clock: the source is then checked as a file is.
"""

from dataclasses import dataclass, field
from fractions import Fraction
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from daqmill.data.kernel import I64, U8, Out, kernel
from daqmill.rows import END
from daqmill.services.seb.arrival import (
    DELAY_SECONDS,
    ChunkArrival,
    ConfirmedWraps,
    ExpectedCounterClock,
)
from daqmill.sources.counter.keys import Counter
from daqmill.sources.counter.unwrap import (
    AFTER_RESET,
    BREAK,
    GOOD,
    JUMP,
    OUT_OF_RANGE,
    UNKNOWN,
    CounterUnwrapper,
    is_near_zero,
)
from daqmill.sources.outages import Cause

# Rows wait this long for the clock to agree. A busy host can delay several reads in a row.
_WAIT_SECONDS = 2.0
# A step is a gap if it is this many mean steps long, as one in ten million random steps is.
_GAP_STEPS = 16
# How likely it is that wraps were missed just before a row.
_UNLIKELY, _AFTER_SILENCE, _AFTER_GAP = range(3)


class CounterDiscontinuity(NamedTuple):
    """A place at which a source's counter was reset, or its wraps could not be counted."""

    cause: Cause
    first: int  # the keys between the rows before it and those after it
    last: int | None  # None if no later key is known
    value: int  # the first key after it, as the counter gives it
    moved: int  # what is added to that and all later keys


class _ClockSample(NamedTuple):
    """The last row of a chunk that came without delay, so that the clock tells its value."""

    value: int
    arrival: ChunkArrival
    first: int  # the rows of that chunk, among those that wait
    stop: int


@dataclass
class _SuspectedWraps:
    """The suspicion that wraps were missed since the value `top`, until a clock settles it."""

    top: int
    passed: bool  # rows beyond a gap have been built already
    since: float  # when rows began to wait, or were last catching up
    sample: _ClockSample | None = None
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
    heard: ChunkArrival = field(default_factory=ChunkArrival)  # the latest chunk with rows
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
        self._state.heard = ChunkArrival(*self._state.heard)  # A checkpoint has plain tuples.
        if self._doubt and (sample := self._doubt.sample):
            self._doubt.sample = _ClockSample(sample[0], ChunkArrival(*sample[1]), *sample[2:])
        self._breaks: list[CounterDiscontinuity] = []  # those that the latest `feed` has found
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
        silence = arrival.at > state.heard.at + DELAY_SECONDS
        return fits and silence and low > state.top and 2 * (high - low) < counter.wrap

    def hear(self, arrival: ChunkArrival, rows: bool, behind: bool) -> None:
        """Call this before a live chunk is fed. It may have `rows`, and may leave more `behind`."""
        state = self._state
        if rows:
            lead = arrival.lead_after_rows if state.count and not self._doubt else None
            if lead is not None and self._confirmed.look_back(self._counter, state.top, lead):
                state.unchecked = None
            state.heard = arrival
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
        state, counter, self._breaks = self._state, self._counter, []
        if state.shift is None and unwrapper.first is not None:
            state.top = state.bottom = self.placed(unwrapper.first)
            state.shift = state.top - unwrapper.first
        if shift := state.shift or 0:
            value += shift
        fresh = state.fresh and len(value) > 0 and not unwrapper.waiting
        if state.ended:
            self._end(verdict, state.ended)
        elif arrival and counter.narrow and (doubt := self._hold(value, verdict, arrival, fresh)):
            value, verdict = self._release(doubt, arrival, hurry)
            self._pass_on(value, verdict)
        elif verdict.any():
            self._pass_on(value, verdict)
        elif len(value):  # The unwrapper's span saves a pass over ordinary rows.
            lowest, highest = unwrapper.span
            self._extend(lowest + shift, highest + shift, len(value))
        if fresh and state.count and not self._doubt:
            self.clock.check(counter, state.heard, state.top)
        return counter.keys(value), verdict, self._breaks

    def _hold(
        self, value: I64, verdict: U8, arrival: ChunkArrival, fresh: bool
    ) -> _SuspectedWraps | None:
        """Let rows wait if they may lack a wrap, or follow a reset. Returns the reason, if so."""
        state, gap = self._state, np.zeros_like(verdict)
        if believed := len(verdict) > 0 and verdict.min() <= BREAK:
            top = self._mark_gaps(value, verdict, gap)
            if self._doubt is None:
                self._suspect_wraps(top, verdict, gap, arrival)
            state.silence = False
        if doubt := self._doubt:
            first = len(self._value)
            doubt.since = arrival.at if state.behind or not first else doubt.since
            self._value, self._gap = np.append(self._value, value), np.append(self._gap, gap)
            self._verdict = np.append(self._verdict, verdict)
            if fresh and believed and doubt.sample is None:
                doubt.sample = _ClockSample(top, state.heard, first, len(self._value))
        return doubt

    def _mark_gaps(self, value: I64, verdict: U8, gap: U8) -> int:
        """Fill in how likely missed wraps are before each row. Returns the top believed value."""
        state, first = self._state, int((verdict <= BREAK).argmax())
        gap[first], usual, behind = _AFTER_SILENCE * state.silence, END, END
        if state.count >= _GAP_STEPS:
            usual = min(_GAP_STEPS * max((state.top - state.bottom) // state.count, 1), END)
            behind = max(usual, self._counter.limits.disorder or 0)
        top = _mark_steps(value, verdict, self._top_of_waiting(state.top), usual, behind, gap)
        if not (state.count or self.waiting):
            gap[first] *= _AFTER_GAP  # nothing ties a first row to any before it
        return top

    def _suspect_wraps(self, top: int, verdict: U8, gap: U8, arrival: ChunkArrival) -> None:
        state, heard, on_time = self._state, self._state.heard, self.clock.on_time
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
        self, doubt: _SuspectedWraps, arrival: ChunkArrival, hurry: bool
    ) -> tuple[I64, U8]:
        """The rows that need not wait any longer, with any missed wraps added."""
        overdue = arrival.at > doubt.since + _WAIT_SECONDS
        if doubt.sample and (hurry or arrival.at >= doubt.sample.arrival.at + DELAY_SECONDS):
            self._compare(doubt, doubt.sample, arrival, overdue)
        if self._doubt and not (hurry or (overdue and doubt.sample is None)):
            return self._value[:0], self._verdict[:0]
        doubt.passed, doubt.sample = doubt.passed or _AFTER_GAP in self._gap, None
        self._confirmed.lapsed |= self._doubt is not None and self.waiting
        value, verdict = self._value, self._verdict
        self._value, self._verdict, self._gap = value[:0], verdict[:0], verdict[:0]
        return value, verdict

    def _compare(
        self, doubt: _SuspectedWraps, sample: _ClockSample, arrival: ChunkArrival, overdue: bool
    ) -> None:
        """Compare the sample with the clock. That settles the wraps, or asks for a new sample."""
        counter, value, top = self._counter, sample.value, self._top_of_waiting(sample.value)
        interval = self.clock.interval(counter, sample.arrival, arrival)
        later = self.clock.interval(counter, arrival, arrival)
        if not (interval and later):
            doubt.sample = None
        elif self._state.behind or top - value > later[1] - interval[0]:  # it is catching up
            doubt.sample, doubt.since = None, arrival.at
        elif overdue or len(_wraps_between(value, *interval, counter.wrap)) == 1:
            self._settle(doubt, sample, *interval)
        elif top > value:
            doubt.sample = None

    def _settle(self, doubt: _SuspectedWraps, sample: _ClockSample, low: int, high: int) -> None:
        """End the doubt, now that the sample is known to belong between `low` and `high`."""
        wrap, value, gap = self._counter.wrap, sample.value, self._gap[: sample.stop]
        self._doubt, fits = None, _wraps_between(value, low, high, wrap)
        # The first row of all is a place beside the likeliest ones after it.
        later_gaps = gap if self._state.count else gap[1:]
        places = np.flatnonzero(gap >= later_gaps.max(initial=_AFTER_SILENCE)).tolist()
        jumps = (at for at in places if self._verdict[at] != GOOD)
        restarts = [at for at in jumps if self._reading(at) <= high - doubt.top]
        if not fits and self.clock.on_time and restarts:
            self._verdict[restarts[0]] = BREAK
            return
        # A source that sends late is still in the right wrap, if that is clear within an eighth.
        fits = fits or _wraps_between(value, low - wrap // 8, high + wrap // 8, wrap)
        first, last = (places[0], places[-1]) if places else (0, sample.first)
        plausible, room = doubt.fitted and 0 in fits, high - value >= wrap
        if len(fits) == 1:
            self._verdict[[at for at in places if not self._is_at_zero(at)]] = JUMP
            self._confirmed.lapsed |= not places and self._state.count > 0
            self._add_wraps(fits[0] * wrap, doubt, first, last)
            self._confirmed.confirm(value + fits[0] * wrap)
        elif plausible or not (room and (doubt.passed or _AFTER_GAP in gap)):
            self._confirmed.lapsed |= plausible or room
        elif self._alone:  # its rows have no others to meet
            self._add_break(Cause.KEY_UNKNOWN, doubt.top, int(self._value[first]), value)
            self._verdict[places], self.clock.base = JUMP, (sample.arrival.at, value)
        else:
            self._add_break(Cause.KEY_UNKNOWN, doubt.top, None, value)
            self._end(self._verdict[first:], UNKNOWN)

    def _top_of_waiting(self, least: int, stop: int | None = None) -> int:
        return int(self._value[:stop][self._verdict[:stop] <= BREAK].max(initial=least))

    def _reading(self, at: int) -> int:
        """What the counter read for one of the waiting rows."""
        return (int(self._value[at]) - (self._state.shift or 0)) % self._counter.wrap

    def _is_at_zero(self, at: int) -> bool:
        """A counter that begins again at zero was reset, even if the clock agrees by chance."""
        return self._verdict[at] == BREAK and is_near_zero(self._reading(at), self._counter.wrap)

    def _add_wraps(self, ticks: int, doubt: _SuspectedWraps, first: int, last: int) -> None:
        """Add wraps that were missed before one of the waiting rows from `first` to `last`."""
        self._move(self._value[last:], ticks)
        if self._confirmed.lapsed:  # the wraps may as well be missing before rows that have gone on
            sure = self._confirmed.top
            doubt.top = min(self._state.bottom - 1 if sure is None else sure, doubt.top)
            doubt.passed = True
        if ticks and (doubt.passed or first < last):
            self._verdict[first:last], resumed = UNKNOWN, int(self._value[last])
            before = self._top_of_waiting(doubt.top, 0 if doubt.passed else first)
            self._add_break(Cause.KEY_UNKNOWN, before, resumed, resumed)

    def _pass_on(self, value: I64, verdict: U8) -> None:
        """Keep the rows after each reset apart from those before it."""
        state, counter = self._state, self._counter
        resets = np.flatnonzero(verdict == BREAK).tolist()
        for at, stop in pairwise([0, *resets, len(value)]):
            if len(believed := value[at:stop][verdict[at:stop] <= BREAK]):
                self._extend(int(believed.min()), int(believed.max()), len(believed))
            if stop == len(value):
                return
            after = int(value[stop])
            moved = counter.moved_after_reset(after, state.top)
            if not self._alone or int(value[stop:].max()) + moved > counter.limits.most:
                self._add_break(Cause.RESET, state.top, None, after)
                self._end(verdict[stop:], AFTER_RESET)
                return
            self._add_break(Cause.RESET, state.top, after + moved, after, moved)
            self._move(value[stop:], moved)
            self.clock = ExpectedCounterClock()

    def _extend(self, lowest: int, highest: int, count: int) -> None:
        state = self._state
        state.bottom = min(state.bottom, lowest) if state.count else lowest
        state.top, state.count = max(state.top, highest), state.count + count

    def _move(self, values: I64, ticks: int) -> None:
        """Add `ticks` to these values, and to all later ones."""
        values += ticks
        self._state.shift = (self._state.shift or 0) + ticks

    def _end(self, verdicts: U8, verdict: int) -> None:
        """Give this verdict to these rows, and to all later ones."""
        verdicts[verdicts != OUT_OF_RANGE] = self._state.ended = verdict

    def _add_break(
        self, cause: Cause, top: int, resumed: int | None, value: int, moved: int = 0
    ) -> None:
        """Record a discontinuity. The arguments are in ticks."""
        key = self._counter.key
        last, added = None if resumed is None else key(resumed) - 1, key(value + moved) - key(value)
        self._breaks.append(CounterDiscontinuity(cause, key(top) + 1, last, key(value), added))


@kernel
def _mark_steps(value: I64, verdict: U8, top: int, ahead: int, behind: int, gap: Out[U8]) -> int:
    """Mark the believed rows that jump, or lie far from the highest value before them.

    Returns the highest believed value among these rows.
    """
    highest = -(2**63)
    for i in range(np.uint64(len(value))):
        if verdict[i] <= BREAK:
            step = value[i] - max(top, highest)
            if verdict[i] != GOOD or step > ahead or step < -behind:
                gap[i] = _AFTER_GAP
            highest = max(highest, value[i])
    return highest


def _wraps_between(value: int, low: int, high: int, wrap: int) -> range:
    """The counts of wraps that, added to `value`, bring it between `low` and `high`."""
    return range(max(-((value - low) // wrap), 0), (high - value) // wrap + 1)
