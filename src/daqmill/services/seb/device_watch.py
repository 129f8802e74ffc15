"""What the starting and stopping of a run's devices mean for the SEB of one source."""

from typing import NamedTuple

from daqmill.building.silences import Range
from daqmill.rows import END, START
from daqmill.services.seb.arrival import DELAY_SECONDS
from daqmill.services.seb.reads import ReadResult
from daqmill.units import SECOND
from daqmill.wire.messages_pb2 import State, Turn

# A front end may begin to listen when it is configured. In this time, the SEB tries twice to
# connect. Then the devices start anyway, since it may begin to listen only then.
_CONNECT_SECONDS = 0.45


class ExcusedSilences(NamedTuple):
    """The keys at which a source's silence is no outage, as an SEB saves them for its successor."""

    started: bool = False  # the devices have started, so `starting` is final
    starting: Range | None = None
    stopping: int | None = None  # the key from which the devices were being stopped


class DeviceStartStopTimes:
    """An SEB's view of the devices' turns.

    The devices start and stop one after another. Meanwhile it is no outage that a front end is not
    connected, or that it is silent while others send.
    """

    def __init__(self, now: float) -> None:
        self.stage: int = Turn.NONE
        self._has_devices = False
        self._earlier, self._is_successor = ExcusedSilences(), False
        self._joined_at, self._reached_at = now, dict[int, float]()  # by stage
        self._first_rows_at: float | None = None
        self._stopping_key: int | None = None

    def follow(self, state: State, now: float, top: int | None, heard_at: float) -> None:
        """Take in a State. The source's highest key is `top`, and its last rows came `heard_at`."""
        begins_to_stop = self.stage < Turn.STOP_ANNOUNCED <= state.turn.stage
        if begins_to_stop and top is not None and self._stopping_key is None:
            self._stopping_key = min(top + int((now - heard_at - DELAY_SECONDS) * SECOND), END)
        self.stage = max(self.stage, state.turn.stage)
        self._has_devices |= state.has_devices
        for stage in (Turn.CONNECTING, Turn.STARTED):
            if self.stage >= stage:
                self._reached_at.setdefault(stage, now)

    def rows_came(self, now: float) -> None:
        self._first_rows_at = now if self._first_rows_at is None else self._first_rows_at

    @property
    def in_transition(self) -> bool:
        return self.stage not in (Turn.NONE, Turn.STARTED)

    @property
    def at_rest(self) -> bool:
        """Whether no device is left to stop, so that the end of the run can be fixed."""
        return self.stage in (Turn.NONE, Turn.STOPPED)

    def ready_for(self, reading: ReadResult | None, old_read: bool, now: float) -> int:
        """The stage to announce. `old_read` says that a read from before it is still in hand."""
        if self.stage >= Turn.STOP_ANNOUNCED:
            return Turn.STARTED if old_read else Turn.STOP_ANNOUNCED
        if self.stage == Turn.NONE or reading is None or not (reading.opened or reading.ended):
            return Turn.NONE
        waited = now - self._reached_at.get(Turn.CONNECTING, now) > _CONNECT_SECONDS
        return Turn.CONNECTING if reading.listening or reading.ended or waited else Turn.OPENING

    def excused(self, bottom: int | None, top: int | None) -> list[Range]:
        """By time: the keys at which the devices were starting or stopping.

        They are reckoned by the clock from the source's own first key, `bottom`, and its last.
        """
        if not self._has_devices:
            return []
        ranges = [starting] if (starting := self._starting(bottom)) else []
        if self._stopping_key is not None:
            ranges.append((self._stopping_key, END))
        elif self.stage >= Turn.STOP_ANNOUNCED and top is not None:
            # No SEB was there when the stop began, so the source's last row has to stand for that.
            ranges.append((top, END))
        return ranges

    def to_save(self, bottom: int | None, now: float) -> ExcusedSilences | None:
        """What a successor could not find out for itself. It changes only a few times in a run."""
        if not self._has_devices:
            return None
        started = now > self._reached_at.get(Turn.STARTED, now) + DELAY_SECONDS
        if started or self._earlier.started:
            return ExcusedSilences(True, self._starting(bottom), self._stopping_key)
        return ExcusedSilences(False, None, self._stopping_key)

    def take_over(self, earlier: ExcusedSilences) -> None:
        """Go on with what the last SEB of this source has saved."""
        self._earlier, self._has_devices, self._is_successor = earlier, True, True
        if earlier.stopping is not None:
            self._stopping_key = earlier.stopping

    def _starting(self, bottom: int | None) -> Range | None:
        if self._earlier.started:
            return self._earlier.starting
        if (started_at := self._reached_at.get(Turn.STARTED)) is None:
            return START, END
        if bottom is None or self._first_rows_at is None:
            return None
        since, until = self._joined_at - DELAY_SECONDS, started_at + DELAY_SECONDS
        first, last = (bottom + int((at - self._first_rows_at) * SECOND) for at in (since, until))
        return START if self._is_successor else max(first, START), min(last, END)
