"""A source's trigger or time counter, as its configuration describes it."""

from fractions import Fraction

import numpy as np

from daqmill.data.kernel import I64, Out, kernel
from daqmill.errors import RunError
from daqmill.rows import END, START, FragmentRows, Rows
from daqmill.sources.counter.unwrap import Limits, first_value, nearest
from daqmill.sources.source import Source
from daqmill.units import SECOND

# A longer step is a jump: front ends are out of order by less than this, unless they say so.
_JUMP_NUMBERS, _JUMP_PICOSECONDS = 64, SECOND
# With `disorder = 0`, the hits of one particle are still no jump.
_LEAST_JUMP_PICOSECONDS = SECOND // 10**6
# A first hit may be noise that comes a whole machine cycle before the beam.
_LONE_FIRST_PICOSECONDS = 100 * SECOND
# Room at both ends of the keys, for the reach of components and the end of a timeslice.
MARGIN_KEYS = 10**17
# After a reset, a wide trigger number goes on at a multiple of this, and so keeps its low bits.
_NUMBERS_APART = 2**32


@kernel
def _all_counted(rows: FragmentRows, kinds: int) -> bool:
    found = 1
    for row in rows:
        found &= kinds >> row["kind"]
    return found != 0


@kernel
def _scale(ticks: Out[I64], numerator: int, denominator: int, offset: int) -> None:
    halvings = int(np.log2(denominator))
    if denominator == 1:
        for i in range(np.uint64(len(ticks))):
            ticks[i] = ticks[i] * numerator + offset
    elif denominator == 1 << halvings:  # most ticks are such fractions, and need no division
        for i in range(np.uint64(len(ticks))):
            part = (ticks[i] & denominator - 1) * numerator >> halvings
            ticks[i] = (ticks[i] >> halvings) * numerator + part + offset
    else:
        for i in range(np.uint64(len(ticks))):
            whole, part = divmod(ticks[i], denominator)
            ticks[i] = whole * numerator + part * numerator // denominator + offset


class Counter:
    """The conversion between a source's counter and keys, and the limits of that counter.

    It has no state. `key = floor(ticks * tick) + offset`, where `ticks` is unwrapped.
    """

    def __init__(self, source: Source, name: str) -> None:
        self.name, self._follows = name, source.follows is not None
        self.by_time = source.by_time
        self.tick = source.raw_key_picoseconds if self.by_time else Fraction(1)
        self._numerator, self._denominator = self.tick.as_integer_ratio()
        self.bits, self.offset = source.bits, source.total_offset
        self.wrap: int = 2**source.bits  # in ticks
        self.wrap_keys = source.wrap_keys
        self.narrow = self.wrap_keys < END and source.bits < 62
        self._counted = sum(1 << kind for kind in source.counted)
        self.given_offset = source.offset
        self.disorder = source.disorder  # in keys
        if self.disorder is None and source.live and self.by_time:
            self.disorder = _JUMP_PICOSECONDS
        far = self.in_ticks(_JUMP_PICOSECONDS if self.by_time else _JUMP_NUMBERS)
        jump = None
        if source.disorder is not None:
            least = _LEAST_JUMP_PICOSECONDS if self.by_time else _JUMP_NUMBERS
            jump = self.in_ticks(max(source.disorder, least))
        self.limits = Limits(
            source.bits,
            far,
            jump,
            None if self.disorder is None else self.in_ticks(self.disorder),
            self.in_ticks(source.max_gap or 0),
            self.ticks(START + MARGIN_KEYS),
            self.ticks(END - MARGIN_KEYS),
            strays_recur=self.by_time,
            clocked=source.live,
            lone_first=self.in_ticks(_LONE_FIRST_PICOSECONDS) if self.by_time else far,
        )

    def key(self, ticks: int) -> int:
        return int(ticks) * self._numerator // self._denominator + self.offset

    def keys(self, ticks: I64) -> I64:
        """Turn ticks into keys. The array is changed in place."""
        if self.tick != 1 or self.offset:
            _scale(ticks, self._numerator, self._denominator, self.offset)
        return ticks

    def ticks(self, key: int) -> int:
        return max(-END, min((key - self.offset) * self._denominator // self._numerator, END))

    def in_ticks(self, length: float) -> int:
        """A difference of keys, as a number of ticks."""
        return min(int(length) * self._denominator // self._numerator, 2**62)

    def counted(self, rows: Rows) -> I64 | None:
        """The rows that this counter numbers, or None for all. The others count on their own."""
        if not rows.triggered or _all_counted(np.ascontiguousarray(rows.data), self._counted):
            return None
        return np.flatnonzero(self._counted >> rows.data["kind"].astype(np.int64) & 1)

    def readings(self, rows: Rows) -> I64:
        """The raw values of the rows that this counter numbers."""
        counted = self.counted(rows)
        return rows.key if counted is None else rows.key[counted]

    def first_value(self, readings: I64) -> int:
        """Where the counter starts. Raises RunError if keys do not reach there."""
        first, _ = first_value(readings, self.limits)
        if not self.limits.least <= first <= self.limits.most:
            raise RunError(
                f"source {self.name} starts at {first} ticks, beyond the 100 days that keys "
                "reach; check its `tick`, or set its `origin`"
            )
        return first

    def placed(self, first: int, anchor: int, anchor_wrap: Fraction) -> int:
        """The `first` value, with the wraps before it that suit the first key of the run.

        Sources that begin about together are taken to do so. Otherwise a counter has not wrapped
        yet, unless a wider one shows that it must have. An `offset` of about a wrap or more is
        the user's own count of the wraps.
        """
        target = self.ticks(anchor)
        # A follower takes on the numbers of its leader, whose counter may be the narrower one.
        wrap = min(self.wrap, int(anchor_wrap)) if self._follows else self.wrap
        closest = nearest(first, target, wrap.bit_length() - 1)
        together = 8 * abs(closest - target) < wrap
        wrapped = (self.wrap_keys < anchor_wrap and not 0 <= target < wrap) or (
            wrap < self.wrap and not 0 <= first < wrap
        )
        counted = 8 * abs(self.given_offset) >= 7 * self.wrap_keys
        return closest if (together or wrapped) and not counted else first

    def moved_after_reset(self, value: int, top: int) -> int:
        """The ticks to add from `value` on, so that those rows never meet the ones up to `top`."""
        if self.narrow and value > top:
            return 0
        unit = max(self.in_ticks(SECOND), 1) if self.by_time else _NUMBERS_APART
        apart = top + 2 * max(self.limits.far, self.limits.disorder or 0) - value
        return max(-(-apart // unit) * unit, 0)
