"""What the time of their arrival says about the keys of a live source's rows."""

from dataclasses import dataclass
from typing import NamedTuple

from daqmill.sources.counter.keys import Counter
from daqmill.units import SECOND

# Rows, and news of the other sources, reach an SEB within about this time.
DELAY_SECONDS = 0.25
# A source is compared with the clock at this interval, which is long against the delay.
_CHECK_SECONDS = 1.0
# A sender whose pace is off by more than this share replays data. Oscillators are far better.
_DRIFT_SHARE = 0.05


class ChunkArrival(NamedTuple):
    """The circumstances in which a live source's chunk was read."""

    at: float = 0.0  # Unix time
    quiet: float = 0.0  # for how many seconds the source had been listened to in vain
    lead: int | None = None  # the key that the other sources have come to
    earlier_lead: int | None = None  # the same, DELAY_SECONDS before
    away: float = 0.0  # the seconds since the read before, which rows may have spent waiting
    lead_after_rows: int | None = None  # the first `lead` from well after the source's latest rows


@dataclass
class ExpectedCounterClock:
    """The clock that tells which value a live source's counter should have by now.

    By time, that is the wall clock. By number, it is the other sources' trigger number.
    """

    base: tuple[float, int] | None = None  # by time: a moment, and the source's ticks then
    checked_at: float | None = None
    lag: int = 0  # in ticks, at that check
    on_time: bool | None = None  # False for a source that replays data, or sends them late
    counts_wraps: bool = False  # it was on time then, to within less than a wrap
    slipped: int = 0  # by time: the ticks that it has lately lost on the clock, or gained

    def interval(
        self, counter: Counter, then: ChunkArrival, now: ChunkArrival
    ) -> tuple[int, int] | None:
        """The ticks between which a row lies that was sent just before `then`."""
        if counter.by_time:
            if self.base is not None:
                due = self.base[1] + counter.in_ticks((then.at - self.base[0]) * SECOND)
            elif then.lead is not None:
                due = counter.ticks(then.lead)
            else:
                return None
            # Both the base and the row may have been delayed.
            slack = counter.in_ticks(2 * DELAY_SECONDS * SECOND)
            slack = max(min(slack, counter.wrap // 8), slack // 2)
            return due - slack, due + slack
        if now.lead is None or then.earlier_lead is None:
            return None
        low, high = counter.ticks(then.earlier_lead), counter.ticks(now.lead)
        if now.at < then.at + DELAY_SECONDS:  # news of that moment is still on its way
            high += high - low
        return low - _slack_numbers(counter), high + _slack_numbers(counter)

    def check(self, counter: Counter, arrival: ChunkArrival, top: int) -> None:
        """Compare the source with the clock, when it has come to `top` and no rows are waiting."""
        if self.checked_at is None:
            self.base, self.checked_at = (arrival.at, top), arrival.at
        if (interval := self.interval(counter, arrival, arrival)) is None:
            return
        low, high = interval
        lag = _clip(top, low, high) - top
        if lag < 0 or arrival.at >= self.checked_at + _CHECK_SECONDS:
            # A source that is catching up is no measure of the time.
            if lag <= 0 or lag >= self.lag > 0:
                if counter.by_time and self.base:
                    elapsed = counter.in_ticks((arrival.at - self.base[0]) * SECOND)
                    self._add_slip((low + high) // 2 - top, elapsed, (high - low) // 2)
                self.base = (arrival.at, top)
            self.checked_at, self.lag = arrival.at, lag
            self.on_time = lag == 0 and 2 * abs(self.slipped) <= high - low
            self.counts_wraps = self.on_time and high - low < counter.wrap
            if counter.by_time and arrival.lead is not None:  # its own clock misses a wrong start
                self.counts_wraps &= 2 * abs(counter.ticks(arrival.lead) - top) < counter.wrap

    def _add_slip(self, slip: int, elapsed: int, slack: int) -> None:
        """A wrong pace shows only over several checks. One slip, as from a backlog, is no pace."""
        most, drift = min(slack, elapsed), int(elapsed * _DRIFT_SHARE)
        total = _clip(self.slipped + slip, min(self.slipped, 0) - most, max(self.slipped, 0) + most)
        self.slipped = _clip(total - _clip(total, -drift, drift), -2 * slack, 2 * slack)


@dataclass
class ConfirmedWraps:
    """How far the clock has confirmed that a counter lacks no wrap.

    Wraps that are found later are put down to one pause only if the confirmation has not lapsed.
    """

    top: int | None = None  # the latest value that is confirmed
    lapsed: bool = False  # later rows have gone on, although a wrap may be missing before them
    unsure_at: float = 0.0  # when the clock last failed to confirm a row

    def confirm(self, top: int) -> None:
        self.top, self.lapsed = top, False

    def look_back(self, counter: Counter, top: int, lead: int) -> bool:
        """Confirm `top` if the others had not come a wrap further even some time after it."""
        if fits := 0 <= counter.ticks(lead) + _slack_numbers(counter) - top < counter.wrap:
            self.confirm(top)
        return fits

    def compare(
        self,
        counter: Counter,
        interval: tuple[int, int] | None,
        top: int,
        at: float,
        fresh: bool,
        after_gap: bool,
    ) -> None:
        """Note rows up to `top` that go on without waiting. `fresh` ones were read as they came."""
        low, high = interval or (top, top)
        room = high - top >= counter.wrap
        # The other sources may be held up themselves, so their number has to agree, and to do so
        # for longer than a moment. The wall clock needs only to leave no room.
        agrees = top <= high and (top >= low - counter.wrap // 8 or not fresh)
        if interval and not room and (counter.by_time or agrees):
            if counter.by_time or not self.lapsed or at >= self.unsure_at + DELAY_SECONDS:
                self.confirm(top)
            return
        self.lapsed |= bool(room or after_gap or not fresh or (interval and self.top is None))
        self.unsure_at = at


def _clip(value: int, low: int, high: int) -> int:
    return min(max(value, low), high)


def _slack_numbers(counter: Counter) -> int:
    """By how many triggers a source may be ahead of the others, or behind them."""
    return min(counter.limits.far, counter.wrap // 8)
