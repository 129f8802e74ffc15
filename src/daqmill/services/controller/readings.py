"""The controller's part in live conditions: it gives each reading a key, and hands it to slices."""

import time
from bisect import bisect_left
from collections import defaultdict
from functools import partial
from operator import attrgetter
from typing import Any

from daqmill.components.conditions.channels import Sample
from daqmill.components.conditions.live import LiveConditions
from daqmill.components.conditions.readings import Reading, split_sample
from daqmill.engine.service import Outbox
from daqmill.rows import START
from daqmill.runs.ledger import Ledger
from daqmill.services.controller.changes import LedgerWrite
from daqmill.services.controller.source_positions import SourcePositions
from daqmill.wire.messages_pb2 import Slice

# Slow controls change far less often than this, and each reading costs a write to the ledger.
_SAMPLE_SECONDS = 0.1
# The first slice waits this long for every channel's first value. That is enough to connect, and
# less than the time after which a full buffer that nothing is cut from fails the run.
_FIRST_VALUES_SECONDS = 1.5
_RESTARTED = "the controller was restarted"
_key_of = attrgetter("key")


class ConditionReadings:
    """The readings that the slices of one run may still need.

    A reading is in the ledger before a slice gets it, and its key lies beyond the reach of every
    slice that is cut. So each attempt at a slice gets the same readings.
    """

    def __init__(
        self,
        conditions: LiveConditions,
        stored: list[tuple[str, int, str]],
        ledger: Ledger,
        reach: int,
        outbox: Outbox,
    ) -> None:
        self._conditions, self._ledger, self._reach, self._outbox = (
            conditions,
            ledger,
            reach,
            outbox,
        )
        self._readings: dict[str, list[Reading]] = defaultdict(list)  # by condition, in key order
        for reading in *conditions.recorded, *(Reading(*row) for row in stored):
            self._readings[reading.condition].append(reading)
        self._latest: dict[str, Sample] = {}
        self._written: dict[str, Sample] = {}  # by this controller
        self._next_sample, self._sampling = 0.0, False
        self._first_due = outbox.now + _FIRST_VALUES_SECONDS
        self._is_after_restart = bool(stored)  # until the sources have caught up with the present

    @property
    def allows_cuts(self) -> bool:
        """Whether the readings so far say what holds for the next keys."""
        return bool(self._written) or not self._conditions.receivers

    def status(self) -> dict[str, Any]:
        return {name: split_sample(sample) for name, sample in self._written.items()}

    def sample_if_due(self) -> None:
        def sampled(samples: dict[str, Sample]) -> None:
            self._latest, self._sampling = samples, False

        now = self._outbox.now
        if self._conditions.receivers and not self._sampling and now >= self._next_sample:
            self._sampling, self._next_sample = True, now + _SAMPLE_SECONDS
            self._outbox.work("conditions", self._conditions.sample, sampled)

    def has_news(self, sources: SourcePositions) -> bool:
        """Whether a reading is to be written."""
        if not self._latest:
            return False
        if not self._written:
            values = (value for sample in self._latest.values() for value in sample.values())
            is_whole = not any(isinstance(value, str) for value in values)
            return is_whole or self._is_after_restart or self._outbox.now >= self._first_due
        # Rows that were waiting during a restart must not get the present values.
        self._is_after_restart = self._is_after_restart and not sources.caught_up
        return self._latest != self._written and not self._is_after_restart

    def next_write(self, uncut: int, lead: int, committed: int) -> LedgerWrite:
        """Record the news. Slices are cut up to `uncut`, and the live data have come to `lead`."""
        samples, new, free = dict(self._latest), [], uncut + self._reach
        for name, sample in samples.items():
            earlier = self._readings[name]
            if self._written:
                key = max(free, lead, earlier[-1].key)
            elif earlier:  # Nobody knows the values from the last reading until now.
                key = max(free, earlier[-1].key + 1)
                sample = samples[name] = dict.fromkeys(sample, _RESTARTED)
            else:
                key = START
            if sample != self._written.get(name):
                del earlier[: self._first_needed(earlier, committed)]
                new.append(Reading.of(name, key, time.time(), sample))
        keep_from = {name: kept[0].key for name in samples if (kept := self._readings[name])}

        def written() -> None:
            self._written = samples
            for reading in new:
                earlier = self._readings[reading.condition]
                # No slice has seen an earlier reading with the same key.
                earlier[bisect_left(earlier, reading.key, key=_key_of) :] = [reading]

        return partial(self._ledger.add_readings, self._outbox.run.number, new, keep_from), written

    def for_slice(self, slice_: Slice) -> str:
        """The lines of the readings that hold anywhere in a slice, or within reach of it."""
        lines = []
        for readings in self._readings.values():
            stop = bisect_left(readings, slice_.end + self._reach, key=_key_of)
            lines += [
                each.line for each in readings[self._first_needed(readings, slice_.start) : stop]
            ]
        return "".join(lines)

    def _first_needed(self, readings: list[Reading], start: int) -> int:
        return max(bisect_left(readings, start - self._reach, key=_key_of) - 1, 0)
