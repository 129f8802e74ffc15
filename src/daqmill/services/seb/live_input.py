"""An SEB's input from a live source, whose data can be read only once."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from daqmill.config.schema import Config
from daqmill.disk.durable import write_whole
from daqmill.errors import RunError
from daqmill.modules.readers import open_source
from daqmill.modules.transitions import RunTransitions
from daqmill.rows import START
from daqmill.services.seb import checkpoint
from daqmill.services.seb.reads import DecisionsSinceRead
from daqmill.services.seb.sorter import ChunkPipeline, ReceivedChunk
from daqmill.services.seb.spool import LiveChunkSpool
from daqmill.sources.encoded import EncodedSource
from daqmill.sources.holder import SocketHolder
from daqmill.sources.ring import Ring, RingWindow
from daqmill.sources.source import Reader, finish

# Each read costs about 2 ms of Python, which would show in the rate if reads were smaller.
_READ_BYTES = 16 << 20
# After a stop, the SEB judges from the size of its reads when the backlog has been read. A read of
# this size is full well before its time is up.
_STOPPING_READ_BYTES = 4 << 20
# A read and a file of the spool are at most this share of the buffer, so that it holds several.
_READS_PER_BUFFER = 8
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class LiveInput:
    """The chunks of a live source: first those that an earlier SEB spooled, and then new ones.

    Each new chunk goes to the spool before it is sorted, together with all that the SEB decided
    for it. A restarted SEB therefore feeds its sorter exactly the same input again.

    The spool has three kinds of record:

    - A tuple is a received chunk with its rows.
    - A dict with a `window` is a received chunk without its rows. Their bytes lie in the ring, and
      are decoded again in a replay.
    - A dict with only a `position` stands for a read that took bytes, but had no news.
    """

    def __init__(
        self,
        config: Config,
        name: str,
        directory: Path,
        sorter: ChunkPipeline,
        holder: SocketHolder | None,
        transitions: RunTransitions | None,
    ) -> None:
        self._transitions, self.opened, self.listening = transitions, False, False
        self._config, self._name, self._source = config, name, config.sources[name]
        self._directory, self._sorter, self._holder = directory, sorter, holder
        share_bytes = max(config.buffer(name) // _READS_PER_BUFFER, 1)
        self.read_bytes = min(_READ_BYTES, share_bytes)
        # This file exists once the source has been opened, and holds the host's boot id of then.
        self._opened = directory / "opened"
        self.rebooted = self._opened.exists() and self._opened.read_text() != _BOOT_ID.read_text()
        spool_position = sorter.position and sorter.position[0]
        self._position: Any = sorter.position and sorter.position[1]  # that of the source's reader
        self._spool = LiveChunkSpool(directory, share_bytes, spool_position, holes=self.rebooted)
        self._ring = Ring(directory)
        self._ring_file = 0  # the file of the ring in which the latest rows lay
        self._no_rows = self._source.template()
        self._reader: Reader | None = None
        self.replaying = True
        self._read_at = -math.inf
        # As last spooled: why the source is not connected, and whether it has a backlog.
        self._status: tuple[str, bool] | None = None

    def read(self, request: DecisionsSinceRead) -> ReceivedChunk | None:
        """The next chunk, or None if the read brought nothing that the sorter needs to know."""
        received = self._replay() if self.replaying else None
        self.replaying = received is not None
        if received is None and not request.replay_only:
            received = self._record(self._from_source(request))
        if received is None:
            return None
        chunk = received.chunk
        self._position, self._status = chunk.position, (chunk.down, chunk.backlog > 0)
        position = [self._spool.position, self._position, self._ring_file]
        return received._replace(chunk=replace(chunk, position=position))

    def _record(self, received: ReceivedChunk) -> ReceivedChunk | None:
        """Put a read into the spool. Returns it, unless the sorter does not need it."""
        chunk = received.chunk
        if window := self._ring.take_latest():
            bare = received._replace(chunk=replace(chunk, rows=self._no_rows))
            self._spool.append({"received": tuple(bare), "window": tuple(window)})
            self._ring_file = window.file
        elif self._is_news(received):
            self._spool.append(tuple(received))
        else:
            if chunk.position != self._position:
                self._spool.append({"position": chunk.position})
                self._position = chunk.position
            return None
        return received

    def _replay(self) -> ReceivedChunk | None:
        """The next chunk that an earlier SEB gave to its sorter."""
        while isinstance(record := self._spool.replay(), dict) and "position" in record:
            self._position = record["position"]
        if not isinstance(record, dict):
            return None if record is None else checkpoint.spooled_input(record)
        assert isinstance(self._source, EncodedSource)
        received, window = (
            checkpoint.spooled_input(record["received"]),
            RingWindow(*record["window"]),
        )
        self._ring_file = window.file
        if (rows := self._source.rows_again(self._ring, window)) is not None:
            return received._replace(chunk=replace(received.chunk, rows=rows))
        if not self.rebooted:
            raise RunError(
                f"{self._directory}: file {window.file} of the ring is missing or has changed, "
                f"at byte {window.start}"
            )
        # A power cut has lost these bytes. The run is degraded because its host was restarted.
        return received._replace(chunk=replace(received.chunk, resets=()))

    def _from_source(self, request: DecisionsSinceRead) -> ReceivedChunk:
        if request.stopping:
            self.read_bytes = min(self.read_bytes, _STOPPING_READ_BYTES)
        restarted = self._reader is None and self._opened.exists()
        reader = self._reader = self._reader or self._open()
        chunk = reader.read(self.read_bytes)
        if request.finish and not (chunk.backlog or finish(reader)):
            chunk = replace(chunk, last=True)
        # A client first tries to connect in its second read.
        connected = self.opened and not chunk.down
        self.opened, self.listening = True, connected or getattr(self._source, "listen", False)
        if request.may_be_down and not (self._status and self._status[0]):
            chunk = replace(chunk, down="")
        floor = request.floor if request.floor > self._sorter.watermark else START
        before, self._read_at = self._read_at, self._source.now()
        arrival = request.arrival._replace(at=self._read_at, away=self._read_at - before)
        return ReceivedChunk(chunk, floor, arrival, restarted, request.settle)

    def _open(self) -> Reader:
        opened_before = self._opened.exists()
        if opened_before and self._position is None:
            self._position = self._source.blank_position
        if isinstance(self._source, EncodedSource) and not self._source.is_fed_by_module:
            reader = self._source.open_live(self._position, self._ring, self._holder)
        else:
            reader = open_source(self._config, self._name, self._position, self._transitions)
        if not opened_before:
            write_whole(self._opened, _BOOT_ID.read_bytes())
        return reader

    def _is_news(self, received: ReceivedChunk) -> bool:
        """Whether this read can change what the sorter holds or reports."""
        chunk = received.chunk
        found = len(chunk.rows) or chunk.last or chunk.damage or chunk.lost or chunk.gaps
        status = self._status or (None if received.restarted else ("", False))
        return (
            bool(found or chunk.notes)
            or (chunk.down, chunk.backlog > 0) != status
            or received.floor > START
            or self._sorter.waits(received)
        )

    def trim(self, position: list[Any]) -> None:
        """Free what was spooled before `position`, which is that of a saved checkpoint."""
        self._spool.trim(position[0])
        if len(position) > 2:  # Version 1 had no ring.
            self._ring.trim(position[2])

    def close(self) -> None:
        if self._reader is not None:
            self._reader.close()
        self._spool.close()
        self._ring.close()
