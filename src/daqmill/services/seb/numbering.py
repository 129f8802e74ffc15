"""Unwraps the trigger numbers of a leader: the source whose rows give its followers their times.

The rows are taken in order of time, once the watermark has passed them. Each verdict depends on the
rows alone, and not on where reads end. The numbers that are believed always rise, so a range of
times stands for a range of numbers.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from daqmill.building.order import merge
from daqmill.data.kernel import I64, Out, kernel
from daqmill.rows import END, START, Rows
from daqmill.sources.counter.look_ahead import distance
from daqmill.units import SECOND

# These stand in place of a number that is not believed, and of all numbers after a reset.
UNNUMBERED, AFTER_RESET = -1, -2
# A longer step is a jump, as it is for any trigger counter. Its neighbours have to agree with it.
_NEAR_NUMBERS = 64
# Only a row within this time can speak against the row before it. Building waits so long for one.
_WITNESS_PICOSECONDS = SECOND


class NumberedRows(NamedTuple):
    """Some of a leader's rows, in order of time."""

    time: I64
    number: I64  # unwrapped, or UNNUMBERED or AFTER_RESET
    raw: I64


class NumberingProgress(NamedTuple):
    """What one read adds to the leader's triggers."""

    rows: NumberedRows
    known: int  # every row before this time has been numbered
    newest: int | None  # the number of the latest row that was read, which may not be sorted yet


@kernel
def _number(
    time: I64, raw: I64, watermark: int, bits: int, state: Out[I64], number: Out[I64]
) -> int:
    """Returns how many rows have a verdict.

    `state` has the highest number so far, and the verdict and raw number of the latest row.
    """
    top, verdict, before = state[0], state[1], state[2]
    spare, near = 64 - bits, min(_NEAR_NUMBERS, 1 << min(bits - 2, 32))
    mask, done = (1 << min(bits, 62)) - 1, 0
    for i in range(len(raw)):
        step = distance(raw[i], top, spare)
        if verdict == AFTER_RESET:
            pass
        elif step == 1 and top >= 0:
            verdict = top + 1
        else:
            if i + 1 == len(raw) and watermark - _WITNESS_PICOSECONDS <= time[i]:
                break
            witness = i + 1 < len(raw) and time[i + 1] - _WITNESS_PICOSECONDS <= time[i]
            after = raw[i + witness]
            agreed = 0 < distance(after, raw[i], spare) <= near
            agreed |= before != START and 0 < distance(raw[i], before, spare) <= near
            verdict = UNNUMBERED
            if top < 0:
                verdict = raw[i] & mask if agreed or not witness else UNNUMBERED
            elif -near <= step <= near:
                if step > 0 and not 0 < distance(after, top, spare) < step:
                    verdict = top + step
            elif agreed:
                verdict = AFTER_RESET if step < 0 or raw[i] & mask <= 1 else top + step
        number[i], top, before, done = verdict, max(top, verdict), raw[i], i + 1
    state[0], state[1], state[2] = top, verdict, before
    return done


@kernel
def _follow(raw: I64, number: int, bits: int) -> int:
    """The number that is reached by taking the shortest way to each reading in turn."""
    for reading in raw:
        number += distance(reading, number, 64 - bits)
    return number


def first_state() -> dict[str, Any]:
    """The state before any row. A checkpoint holds the state before the time `since`."""
    return {"since": START, "first": None, "top": UNNUMBERED, "verdict": UNNUMBERED, "raw": START}


class TriggerNumbering:
    """Gives each of a leader's rows its unwrapped trigger number, or says that it has none."""

    def __init__(self, bits: int, saved: dict[str, Any]) -> None:
        self._bits, self._since, self._known = bits, saved["since"], saved["since"]
        self._state = np.array([saved["top"], saved["verdict"], saved["raw"]], np.int64)
        self._newest: int | None = saved["top"] if saved["top"] >= 0 else None
        self._waiting: list[tuple[I64, I64]] = []  # the times and raw numbers of sorted blocks

    def feed(self, blocks: Sequence[Rows], watermark: int) -> NumberingProgress:
        for block in blocks:
            # A restarted SEB reads some committed rows again.
            if len(block := block[int(block.key.searchsorted(self._since)) :]):
                raw = block.data["number"].astype(np.int64)
                start = int(raw[0]) % 2**self._bits if self._newest is None else self._newest
                self._newest = _follow(raw, start % 2**62, self._bits)
                self._waiting.append((block.key, raw))
        time, raw = self._take_below(watermark)
        number = np.empty(len(raw), np.int64)
        done = _number(time, raw, watermark, self._bits, self._state, number)
        if done < len(raw):
            self._waiting.insert(0, (time[done:], raw[done:]))
        self._known = max(self._known, int(time[done]) if done < len(raw) else watermark)
        newest = None if self._state[1] == AFTER_RESET else self._newest
        rows = NumberedRows(time[:done], number[:done], raw[:done])
        return NumberingProgress(rows, END if watermark == END else self._known, newest)

    def _take_below(self, watermark: int) -> tuple[I64, I64]:
        """The waiting rows before this time, in the order in which the ATP merges them."""
        cuts = [(time, raw, time.searchsorted(watermark)) for time, raw in self._waiting]
        self._waiting = [(time[at:], raw[at:]) for time, raw, at in cuts if at < len(time)]
        below = [(time[:at], raw[:at]) for time, raw, at in cuts if at]
        if not below:
            return np.empty(0, np.int64), np.empty(0, np.int64)
        time, order = merge([time for time, _ in below])
        raw = below[0][1] if len(below) == 1 else np.concatenate([raw for _, raw in below])
        return np.ascontiguousarray(time), raw if order is None else raw[order]
