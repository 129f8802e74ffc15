"""Tells when a live source's SEB has read all that was sent before the run was stopped."""

from daqmill.services.seb.arrival import DELAY_SECONDS
from daqmill.services.seb.reads import ReadResult
from daqmill.services.seb.sorter import SortedChunk
from daqmill.sources.stream import WAIT_SECONDS

# A read waits for data no longer than this. The rest of a slow read is work, or a stall of this
# process, and says nothing about whether more was on its way.
_LONGEST_WAIT_SECONDS = 2 * WAIT_SECONDS


class BacklogAtStop:
    """How far an SEB is with reading what was waiting for it when the run was stopped.

    A sender may go on for ever, so no more is read than can have been waiting.
    """

    def __init__(self) -> None:
        self._waiting_bytes: int | None = None
        self._dry_seconds = 0.0
        self._rows: int | None = None  # those read by the time that nothing older was left

    def note(
        self, reading: ReadResult, step: SortedChunk | None, seconds: float, size: int
    ) -> None:
        """Count a read of up to `size` bytes, which began after the stop."""
        if reading.replayed or self._rows is not None:
            return
        if reading.backlog:
            left = reading.backlog if self._waiting_bytes is None else self._waiting_bytes
            self._waiting_bytes = left - size // 2  # a read may end early at the end of a buffer
        else:
            self._dry_seconds += min(seconds, _LONGEST_WAIT_SECONDS)
        spent = self._waiting_bytes is not None and self._waiting_bytes <= 0
        if (spent or self._dry_seconds > DELAY_SECONDS) and (step or not reading.unsorted):
            self._rows = step.report["read"] if step else 0

    @property
    def emptied(self) -> bool:
        """Whether all rows that were waiting at the stop have been read."""
        return self._rows is not None

    def has_keys(self, step: SortedChunk | None) -> bool:
        """Whether all those rows also have their keys."""
        decided = step.report["read"] - sum(map(len, step.undecided)) if step else 0
        return self._rows is not None and decided >= self._rows
