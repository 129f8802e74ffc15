"""Keys for the events that a source's trigger counter does not number, such as scaler events."""

import numpy as np

from daqmill.data.kernel import I64, U8
from daqmill.sources.counter.keys import Counter
from daqmill.sources.counter.look_ahead import distance
from daqmill.sources.counter.unwrap import AFTER_RESET, BREAK, GOOD


class UncountedEventPlacer:
    """Gives keys to the events that the trigger counter does not number, such as scaler events.

    Each is placed among the numbered rows that were read before it. It keeps its own number only
    if that is near theirs.
    """

    def __init__(self, counter: Counter, top: int, verdict: int) -> None:
        self._counter = counter
        self.top = top  # the highest key so far, or else the first to come
        self.verdict = verdict  # on the next such event: it has no key if the row before has none

    def follow(self, keys: I64) -> None:
        """Take note of rows that are all numbered and believed."""
        self.top, self.verdict = max(int(keys.max()), self.top), GOOD

    def place(
        self, raw: I64, counted: I64, key: I64, verdict: U8, watermark: int
    ) -> tuple[I64, U8]:
        """The keys and verdicts of all rows, given those of the rows at `counted`."""
        believed, counter = verdict <= BREAK, self._counter
        before = np.maximum.accumulate(np.append(self.top, key[believed]))
        self.top, rows = int(before[-1]), np.arange(len(raw))
        near = before[counted[believed].searchsorted(rows)]
        step = distance(raw + counter.offset, near, 64 - counter.bits)
        most = counter.limits.jump or counter.limits.far
        keys = near + step * ((-most <= step) & (step <= most))
        if counter.disorder is not None:
            keys = np.maximum(keys, near - counter.disorder)
        decisive = believed | (verdict >= AFTER_RESET)
        passed_on = np.append(self.verdict, verdict[decisive] * ~believed[decisive])
        verdicts = passed_on[counted[decisive].searchsorted(rows)].astype(np.uint8)
        self.verdict = int(passed_on[-1])
        keys = np.where(verdicts, keys, np.maximum(keys, watermark))
        keys[counted], verdicts[counted] = key, verdict
        return keys, verdicts
