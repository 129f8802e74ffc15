"""What the controller's observer makes of counters that it samples: rates, and lasting losses."""

from collections import deque
from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)

# Rates are taken over this time, which evens out the commits and still shows a change soon.
_RATE_SECONDS = 4.0
# Samples that are closer together than this add nothing, and a shorter time gives no sound rate.
_LEAST_SECONDS = 0.45
# Losses that come at random leave a gap of 20 times their mean distance once in 500 million times.
_GAPS_TO_END = 20
# Whatever that gives, a loss is shown for long enough to be read, and a single one not all night.
_LEAST_SHOWN_SECONDS, _MOST_SHOWN_SECONDS = 30.0, 600.0


class CounterRates(Generic[Key]):
    """The rise per second of some counters. The first value of a counter is never a rise."""

    def __init__(self) -> None:
        self._samples: dict[Key, deque[tuple[float, float]]] = {}

    def update(self, totals: Mapping[Key, float], now: float) -> dict[Key, float]:
        """Take the counters that are known now. One that is left out, or falls, begins anew."""
        self._samples = {key: self._samples.get(key, deque()) for key in totals}
        rates = {}
        for key, value in totals.items():
            samples = self._samples[key]
            if samples and value < samples[-1][1]:
                samples.clear()
            if not samples or now >= samples[-1][0] + _LEAST_SECONDS:
                samples.append((now, value))
            while len(samples) > 2 and samples[1][0] <= now - _RATE_SECONDS:
                samples.popleft()
            then, before = samples[0]
            rates[key] = (value - before) / max(now - then, _LEAST_SECONDS)
        return rates


class RecurringLoss:
    """A count that should not rise, such as that of the events which lack a source.

    A loss lasts from a rise until the next one is long overdue, so a rare loss does not flap.
    """

    def __init__(self, count: float, total: float) -> None:
        self._count, self._total = count, total
        self._before: tuple[float, float] | None = None  # the two counts before the loss began
        self._rose_at = 0.0

    def update(self, count: float, total: float, seconds: float) -> dict[str, int] | None:
        """Take the counts at a time of the run. While a loss lasts, return their rise in it."""
        if count > self._count:
            self._before = self._before or (self._count, self._total)
            self._count, self._rose_at = count, seconds
        elif self._before:
            overdue = _GAPS_TO_END * self._rose_at / self._count
            shown = min(max(overdue, _LEAST_SHOWN_SECONDS), _MOST_SHOWN_SECONDS)
            self._before = self._before if seconds < self._rose_at + shown else None
        self._total = max(total, self._total)
        if self._before is None:
            return None
        return {
            "count": int(self._count - self._before[0]),
            "of": int(self._total - self._before[1]),
        }
