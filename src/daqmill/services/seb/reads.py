"""What the SEB's state machine asks of its reader for one read, and what it gets back."""

from dataclasses import dataclass, field

from daqmill.rows import START
from daqmill.services.seb.arrival import ChunkArrival
from daqmill.services.seb.numbering import NumberingProgress
from daqmill.services.seb.sorter import SortedChunk
from daqmill.wire.messages_pb2 import Anchor


@dataclass(frozen=True)
class DecisionsSinceRead:
    """What the SEB has decided since the last read."""

    anchor: Anchor | None  # the first key of the run, once the controller has chosen it
    flushed: int  # all rows below this key are committed
    floor: int = START  # the watermark may be raised to this key
    arrival: ChunkArrival = field(default_factory=ChunkArrival)  # the reader adds the time to it
    stopping: bool = False  # the run has been asked to stop
    may_be_down: bool = False  # the run is starting or stopping, so a front end need not be there
    settle: bool = False  # no row may wait for later rows to confirm it
    finish: bool = False  # the SEB waits no longer for a live source
    replay_only: bool = False  # the run needs no further rows, apart from those in the spool


@dataclass(frozen=True)
class ReadResult:
    """What one read gave, and the state of the source after it."""

    steps: list[SortedChunk]
    first: int | None  # the source's first key, as its counter gave it
    keyless: bool  # the input began without a key
    heard: bool  # this read gave rows
    backlog: int  # at most this many bytes are still waiting at a live source
    unsorted: int  # the bytes of the rows that cannot be sorted until the anchor is known
    ended: bool  # the source has no more input
    down: str  # why a live source is not connected, with its address
    replayed: bool  # this read came from the spool, which may hold more
    triggers: NumberingProgress | None = None  # of a leader
    opened: bool = False  # a live source has been opened
    listening: bool = False  # it would also receive whatever its front end sent now
