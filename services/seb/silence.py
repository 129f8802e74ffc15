"""When a live source's SEB may announce past the rows that it has. No clock of its own."""

from collections import deque

from daqmill.config.schema import Config
from daqmill.config.units import SECOND
from daqmill.rows import START
from daqmill.wire.messages_pb2 import Acknowledge

# How long a fragment may lag behind later ones, by default.
_DISORDER_SECONDS = 1.0
# For how long after the other sources have moved on they count as taking data.
_BEAM_SECONDS = 0.5


class Silence:
    """Time passes here only while the SEB listens: one that is full or down judges nothing."""

    def __init__(self, config: Config, name: str) -> None:
        source = config.sources[name]
        self._timeout = source.timeout / SECOND
        self._by_clock = config.build.by == "number" and source.disorder is None
        self._expected = config.build.by == "number" and source.role != "optional"
        self._tops: deque[tuple[float, int]] = deque()
        self._now = self.quiet = self._left_behind = self._beam_until = 0.0
        self._lead, self._top = START, START
        self._pressed = False

    def acknowledged(self, acknowledge: Acknowledge) -> None:
        if acknowledge.lead > self._lead:
            self._lead, self._beam_until = acknowledge.lead, self._now + _BEAM_SECONDS
        self._pressed = acknowledge.pressed

    def listened(self, seconds: float, heard: bool, top: int | None) -> None:
        self._now += seconds
        self.quiet = 0.0 if heard else self.quiet + seconds
        if top is not None and top > self._top:
            self._top = top
            self._tops.append((self._now, top))
        if heard:
            self._left_behind = 0.0
        elif self._lead > self._top + 1 and (self._pressed or self._now < self._beam_until):
            # A pause of all sources is no silence, so only this time counts.
            self._left_behind += seconds

    @property
    def absent(self) -> bool:
        return self._left_behind > self._timeout

    @property
    def missed(self) -> float:
        """For how long the others have moved on past its counter. Their lead is told late."""
        return self._left_behind and _DISORDER_SECONDS + (0 if self.absent else self._left_behind)

    def floor(self) -> tuple[int, bool]:
        """The key that the watermark may be raised to, and whether that is for absence."""
        if self.absent:
            return self._lead, True
        floor = START
        while self._tops and self._tops[0][0] + _DISORDER_SECONDS <= self._now:
            floor = self._tops.popleft()[1] + 1
        return floor if self._by_clock else START, False

    def drained(self, end: int) -> bool:
        """Whether a source has had its time to send all rows below the run's end."""
        behind = self._expected and self._top + 1 < end
        return self.quiet > (self._timeout if behind else _DISORDER_SECONDS)
