"""Decides how long building waits for a live source that sends nothing."""

from collections import deque

from daqmill.config.schema import Config
from daqmill.rows import START
from daqmill.services.seb.arrival import DELAY_SECONDS, ChunkArrival
from daqmill.units import SECOND
from daqmill.wire.messages_pb2 import Acknowledge

# How long a fragment may lag behind later ones, by default.
_DISORDER_SECONDS = 1.0
# For how long after the other sources have moved on they count as taking data.
_BEAM_SECONDS = 0.5
# News of the other sources comes at least five times a second. After this, it has ceased.
_NEWS_SECONDS = 0.5


class SilenceTimer:
    """Measures for how long a live source has been silent while the other sources went on.

    Time counts only while the SEB listens, so an SEB that is full or down blames nothing on its
    source.
    """

    def __init__(self, config: Config, name: str) -> None:
        source, self._by_time = config.sources[name], config.sources[name].by_time
        self._timeout = source.timeout / SECOND
        self._by_clock = not self._by_time and source.disorder is None
        self._expected = not self._by_time and source.role != "optional"
        self._grid = config.build.grid if self._by_time else 1  # the end lies on it
        self._tops: deque[tuple[float, int]] = deque()
        self._others: deque[tuple[float, int]] = deque()  # their key, and when that was heard
        self._lead_after_rows: int | None = None
        self._listened = self.quiet = self._left_behind = self._beam_until = 0.0
        self._lead, self._top = START, START
        self._pressed = False
        self._moved_at = 0.0  # when its highest key last rose
        self._ending_at: float | None = None  # when the end of the run became known

    def acknowledged(self, acknowledge: Acknowledge, now: float) -> None:
        """Take in the controller's news of the other sources."""
        if acknowledge.lead > self._lead:
            self._lead, self._beam_until = acknowledge.lead, self._listened + _BEAM_SECONDS
        self._pressed = acknowledge.pressed
        # A message that was held up has an earlier key.
        if acknowledge.HasField("others") and (
            self._by_time or not self._others or acknowledge.others >= self._others[-1][1]
        ):
            self._others.append((now, acknowledge.others))
            if self._lead_after_rows is None and self.quiet > DELAY_SECONDS and not self._by_time:
                self._lead_after_rows = acknowledge.others
        while len(self._others) > 1 and self._others[1][0] <= now - DELAY_SECONDS:
            self._others.popleft()

    def listened(self, seconds: float, heard: bool, top: int | None) -> None:
        """Count a read that took `seconds`, and that brought rows if `heard`."""
        self._listened += seconds
        self.quiet = 0.0 if heard else self.quiet + seconds
        if top is not None and top > self._top:
            self._top, self._moved_at = top, self._listened
            self._tops.append((self._listened, top))
        if heard:
            self._left_behind, self._lead_after_rows = 0.0, None
        elif self._lead > self._top + 1 and (self._pressed or self.others_send):
            # A pause of all sources is no silence, so only this time counts.
            self._left_behind += seconds

    @property
    def others_send(self) -> bool:
        return self._listened < self._beam_until

    @property
    def absent(self) -> bool:
        """Whether building goes on without this source."""
        return self._left_behind > self._timeout

    def arrival(self, now: float) -> ChunkArrival:
        arrival = ChunkArrival(quiet=self.quiet, lead_after_rows=self._lead_after_rows)
        if not self._others or now > self._others[-1][0] + _NEWS_SECONDS:
            return arrival
        heard_at, lead = self._others[-1]
        lead += int((now - heard_at) * SECOND) * self._by_time
        return arrival._replace(lead=lead, earlier_lead=self._others[0][1])

    def floor(self, unkeyed: bool) -> int:
        """The key that the watermark may be raised to."""
        floor = START
        while self._tops and self._tops[0][0] + _DISORDER_SECONDS <= self._listened:
            floor = self._tops.popleft()[1] + 1
        if self.absent or unkeyed:
            return self._lead
        return floor if self._by_clock else START

    @property
    def still(self) -> float:
        """The seconds since its highest key rose. Scaler events may have come meanwhile."""
        return self._listened - self._moved_at

    def drained(self, end: int) -> bool:
        """Whether a source has had its time to send all rows below the run's end."""
        self._ending_at = self._listened if self._ending_at is None else self._ending_at
        behind, waited = self._top + 1 < end, self._listened - self._ending_at
        if self._top + self._grid < end and waited > self._timeout + _DISORDER_SECONDS:
            return True  # its counter lags far behind the others
        return self.still > (self._timeout if behind and self._expected else _DISORDER_SECONDS)
