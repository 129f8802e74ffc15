"""A source's trigger or time counter: where it starts, and how it turns into keys."""

from fractions import Fraction
from itertools import pairwise
from math import floor

import numpy as np

from daqmill.config.schema import Config
from daqmill.config.units import SECOND
from daqmill.errors import RunError
from daqmill.kernel import I64, U8
from daqmill.rows import END, FOLLOWS, FRAGMENT, PHYSICS, START, Rows
from daqmill.sources.source import in_keys
from daqmill.sources.unwrap import COUNTER, steady, unwrap

_NO_FRAGMENTS = np.empty(0, FRAGMENT)
_JUMP_IN_NUMBERS = 64
# Room at both ends of the keys, for the reach of components and the end of a timeslice.
_MARGIN = 10**17


class Counter:
    def __init__(self, config: Config, name: str) -> None:
        source, self._name = config.sources[name], name
        self.by_time = by_time = config.build.by == "time"
        self._tick = source.tick if by_time else Fraction(1)
        self._offset, self._bits = in_keys(source.offset), source.bits
        disorder = None if source.disorder is None else in_keys(source.disorder)
        self.turn = floor(2**self._bits * self._tick)  # in keys
        # In keys: the longest step that is believed on its own.
        self.jump = max(_JUMP_IN_NUMBERS, disorder or 0)
        if by_time:
            self.jump = SECOND if disorder is None else max(disorder, SECOND // 10**6)
        self._state = np.zeros(1, COUNTER)
        self._now = now = self._state[0]
        now["shift"], now["offset"] = 64 - self._bits, self._offset
        now["numerator"], now["denominator"] = self._tick.as_integer_ratio()
        now["least"], now["most"] = self._ticks(START + _MARGIN), self._ticks(END - _MARGIN)
        now["jump"] = min(-(-self.jump // self._tick), 2**62)
        now["counted"] = sum(1 << kind for kind in source.counted)
        now["adaptive"] = by_time and disorder is None and not source.live

    @property
    def last(self) -> int:
        return self._key(self._now["last"])

    @property
    def top(self) -> int:
        return self._key(self._now["top"])

    @property
    def bottom(self) -> int:
        return self._key(self._now["bottom"])

    @property
    def worst(self) -> int:
        """The furthest that a row was behind an earlier one."""
        return floor(int(self._now["worst"]) * self._tick)

    @property
    def pending(self) -> int | None:
        """The key of a last row that jumped, while no other has confirmed it."""
        return self._key(self._now["pending"]) if self._now["is_pending"] else None

    def save(self) -> list[int]:
        return list(self._now.item())

    def restore(self, saved: list[int]) -> None:
        self._state[0] = tuple(saved)

    def first_value(self, rows: Rows, insist: bool) -> int | None:
        """Where the counter starts, going by its first rows, one of which may be wild."""
        raw = rows.key
        if rows.triggered:
            physics = (rows.data["kind"] == PHYSICS) & (rows.data["mark"] & FOLLOWS == 0)
            raw = raw[physics] if physics.any() or not insist else raw
        values = [v if self._bits == 64 else v % 2**self._bits for v in raw[:4].tolist()]
        if not values:
            return None
        steps = [abs(self._nearest(b, a) - a) for a, b in pairwise(values)]
        wild = len(steps) > 1 and steps[0] > max(self._now["jump"], 1000 * max(steps[1:]))
        first: int = values[1 if wild else 0]
        if not self._now["least"] <= first <= self._now["most"]:
            raise RunError(
                f"source {self._name} starts at {first} ticks, beyond the 100 days that keys "
                "reach; check its `tick`, or set its `origin`"
            )
        return first

    def first_key(self, value: int) -> int:
        return self._key(value)

    def start(self, value: int, anchor: int, anchor_span: Fraction) -> None:
        """Start at `value`, in the turn of the counter that suits the other sources.

        A counter as wide as the anchor's counts from the same zero, unless one has just wrapped.
        """
        target, span = self._ticks(anchor), 2**self._bits
        nearest = self._nearest(value, target)
        if span * self._tick < anchor_span or 8 * abs(nearest - target) < span:
            value = nearest
        self._now["last"] = self._now["top"] = self._now["bottom"] = value

    def start_at(self, key: int) -> None:
        self._now["last"] = self._now["top"] = self._now["bottom"] = self._ticks(key)

    def expect(self, value: int, key: int, slack: int) -> None:
        """Take the next `value` in the turn that is nearest to `key`.

        Unless it misses that by over `slack`, and follows the last more closely: then its rows
        were only held up on their way.
        """
        last = int(self._now["last"])
        due = max(self._ticks(key), last)
        miss, step = (abs(self._nearest(value, near) - near) for near in (due, last))
        if miss <= step or miss * self._tick <= slack:
            self._now["last"] = due

    def go_on_at(self, key: int) -> None:
        """Take the next value in the turn that is nearest to `key`."""
        self._now["last"], self._now["is_pending"] = self._ticks(key), False

    def catch_up(self, key: int) -> None:
        """Other sources have come to `key`, so this counter has too, whatever it was last."""
        ticks = max(self._ticks(key), self._now["top"])
        self._now["last"] = self._now["top"] = ticks

    def keys(self, rows: Rows, lowest: int) -> tuple[I64, U8 | None, bool]:
        """The keys, the verdicts unless all are good, and whether the keys are in order."""
        fragments = np.ascontiguousarray(rows.data) if rows.triggered else _NO_FRAGMENTS
        raw, key = np.ascontiguousarray(rows.key), np.empty(len(rows), np.int64)
        if steady(raw, fragments, self._state, key):
            return key, None, True
        verdict = np.zeros(len(rows), np.uint8)
        doubtful, ordered = unwrap(raw, fragments, self._state, lowest, key, verdict)
        return key, verdict if doubtful else None, ordered

    def _key(self, ticks: int) -> int:
        return floor(int(ticks) * self._tick) + self._offset

    def _ticks(self, key: int) -> int:
        return max(-END, min((key - self._offset) // self._tick, END))

    def _nearest(self, value: int, target: int) -> int:
        half: int = 2 ** (self._bits - 1)
        return target + (value - target + half) % (2 * half) - half
