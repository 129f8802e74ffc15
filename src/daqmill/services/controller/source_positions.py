"""What the SEBs have announced, and what follows from all of it together."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from daqmill.config.schema import Config
from daqmill.rows import END, START
from daqmill.services.protocol import HEARTBEAT_SECONDS
from daqmill.units import SECOND, size_text
from daqmill.wire.messages_pb2 import Acknowledge, Announce


@dataclass
class _SebPosition:
    """How far one SEB has come."""

    index: int
    heard: int = START  # its marks have arrived up to here
    latest: Announce = field(default_factory=lambda: Announce(key=START, marks_from=START))
    at: float = 0.0  # when that came


class SourcePositions:
    """How far each source has been read, and the keys up to which slices can therefore be cut."""

    def __init__(self, config: Config, reach: int) -> None:
        self._config, self._stride = config, config.build.grid + 2 * reach
        self._all = {name: _SebPosition(index) for index, name in enumerate(config.sources)}
        # The same keys as in `_all`: a loop over a thousand sources is too slow for a message.
        self._keys, self._heard = np.full((2, len(self._all)), START)
        self._not_stopped = set(self._all)
        self._lead = START
        self.frontier = START  # every row below this key is known
        self.held = START  # the same, but lower while a restarted SEB gets its rows back

    def announce(self, name: str, announce: Announce, now: float) -> list[tuple[int, int]]:
        """Take in an SEB's Announce, and return the marks in it that are new."""
        source = self._all[name]
        source.latest, source.at = announce, now
        if announce.HasField("top"):
            self._lead = max(self._lead, min(announce.key, announce.top + 1))
        if announce.HasField("stop_at"):
            self._not_stopped.discard(name)
        else:
            self._not_stopped.add(name)  # a restarted SEB has to answer again
        self._keys[source.index] = announce.key
        self.held = int(self._keys.min())
        if self.misses(name):
            return []
        marks = zip(announce.mark_keys, announce.mark_bytes, strict=True)
        new = [mark for mark in marks if mark[0] >= source.heard]
        source.heard = self._heard[source.index] = max(source.heard, announce.key)
        self.frontier = int(self._heard.min())
        return new

    def misses(self, name: str) -> bool:
        """Whether the marks before the latest announce have not arrived."""
        return self._all[name].latest.marks_from > self._all[name].heard

    def acknowledgements(
        self, names: Iterable[str], now: float
    ) -> Iterator[tuple[str, Acknowledge]]:
        sources = self._all.values()
        pressed, lead = any(s.latest.full or s.heard == END for s in sources), self._lead
        if all(s.latest.unkeyed or s.heard == END for s in sources):
            # What is set aside leaves a buffer with a slice, so there have to be further slices.
            lead = min(max(lead, self.frontier + self._stride), END - 1)
        foremost = sorted(self._positions(now), reverse=True)[:2]
        for name in names:
            heard = self._all[name].heard if self.misses(name) else None
            others = next((key for key, other in foremost if other != name), None)
            yield name, Acknowledge(heard=heard, lead=lead, pressed=pressed, others=others)

    def _positions(self, now: float) -> Iterator[tuple[int, str]]:
        """The key that each live source has come to. A clock goes on without rows."""
        for name, source in self._all.items():
            if source.latest.HasField("top_age") and now < source.at + 2 * HEARTBEAT_SECONDS:
                age = (source.latest.top_age + now - source.at) * (self._config.build.by == "time")
                yield source.latest.top + int(age * SECOND), name

    @property
    def live_lead(self) -> int:
        """The key after the latest row of the foremost live source."""
        live = (s.latest for name, s in self._all.items() if self._config.sources[name].live)
        return max((min(a.key, a.top + 1) for a in live if a.HasField("top")), default=START)

    @property
    def caught_up(self) -> bool:
        """Whether any live source is being read as fast as it sends."""
        return any(source.latest.HasField("top_age") for source in self._all.values())

    @property
    def stop_at(self) -> int | None:
        """The key before which the run must not end, once every SEB has answered the stop."""
        if self._not_stopped:
            return None
        return max(source.latest.stop_at for source in self._all.values())

    def jam(self, flushed: int) -> str | None:
        """Why nothing can be cut although all is flushed, if a full buffer is the reason."""
        for name, source in self._all.items():
            latest = source.latest
            if latest.full and latest.flushed >= flushed and latest.key == self.frontier < END:
                by_time = self._config.build.by == "time"
                fix = "shorten build.timeslice or any reach, or " if by_time else ""
                return (
                    f"the buffer of source {name} ({size_text(self._config.buffer(name))}) is full "
                    f"but holds nothing that can be built; {fix}raise sources.{name}.buffer"
                )
        return None
