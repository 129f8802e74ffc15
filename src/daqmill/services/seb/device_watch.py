"""What the starting and stopping of a run's devices mean for the SEB of one source."""

from daqmill.building.silences import Range
from daqmill.rows import END, START
from daqmill.services.seb.arrival import DELAY_SECONDS
from daqmill.services.seb.reads import ReadResult
from daqmill.units import SECOND
from daqmill.wire.messages_pb2 import State, Turn

# A front end may begin to listen when it is configured. In this time, the SEB tries twice to
# connect. Then the devices start anyway, since it may begin to listen only then.
_CONNECT_SECONDS = 0.45


class DeviceWatch:
    """An SEB's view of the devices' turns.

    The devices start and stop one after another. Meanwhile it is no outage that a front end is not
    connected, or that it is silent while others send.
    """

    def __init__(self, now: float) -> None:
        self.stage: int = Turn.NONE
        self._has_devices = False
        self._saw_beginning: bool | None = None  # the run had no data yet when this SEB joined it
        self._joined_at, self._reached_at = now, dict[int, float]()  # by stage
        self._first_rows_at: float | None = None
        self._stopping_key = END

    def follow(self, state: State, now: float, top: int | None, heard_at: float) -> None:
        """Take in a State. The source's highest key is `top`, and its last rows came `heard_at`."""
        if self._saw_beginning is None:
            self._saw_beginning = not state.HasField("anchor")
        if self.stage < Turn.STOP_ANNOUNCED <= state.turn.stage and top is not None:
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

    def excused(self, bottom: int | None) -> list[Range]:
        """By time: the keys at which the devices were starting or stopping.

        They are reckoned by the clock from the source's own first key, `bottom`, and its last.
        """
        if not self._has_devices:
            return []
        ranges = [(self._stopping_key, END)]
        started_at = self._reached_at.get(Turn.STARTED)
        if self._saw_beginning and started_at is None:
            ranges.append((START, END))
        elif self._saw_beginning and started_at and bottom is not None and self._first_rows_at:
            since, until = self._joined_at - DELAY_SECONDS, started_at + DELAY_SECONDS
            first, last = (
                bottom + int((at - self._first_rows_at) * SECOND) for at in (since, until)
            )
            ranges.append((max(first, START), min(last, END)))
        return ranges
