"""The reader of pipes, devices and TCP connections, which decodes their bytes as they come."""

import time
from dataclasses import dataclass, replace
from typing import Any

from daqmill.data.kernel import U8
from daqmill.sources.connections import Connection
from daqmill.sources.decoder import Decoder, Window, damage_of, decode_window
from daqmill.sources.holder import Session
from daqmill.sources.ring import ALIGNMENT_BYTES, DATA_START_BYTES, Ring, RingFile
from daqmill.sources.source import STREAM_BACKLOG_BYTES, Chunk

# A live read collects data for this long. A shorter time would give more and smaller chunks, and a
# longer one would delay the events.
WAIT_SECONDS = 0.025
# A file of the ring has room for this many reads. More would hold disk space for longer, and fewer
# would more often move an unfinished record to the next file.
_READS_PER_FILE = 2
# Even with tiny reads, a file has this much room, so that the ring does not get many files.
_MIN_FILE_BYTES = 64 << 10


def restart_gaps(where: str, position: Any) -> tuple[str, ...]:
    """The gap to report if a live source is opened afresh at the `position` of an earlier SEB."""
    return (f"{where}: nothing was read while its SEB restarted",) if position else ()


@dataclass
class _StreamPosition:
    """All that a successor needs to continue a stream at the exact byte."""

    session: str
    state: Any  # that of the decoder
    file: int  # the number of the ring's file that the next bytes go to
    start: int = DATA_START_BYTES  # where in that file the bytes begin that are not yet decoded
    stop: int = DATA_START_BYTES  # and where they end
    offset: int = 0  # the place of `start` in the stream
    protocol: Any = None  # the state of the connection's protocol at `stop`
    ended: bool = False  # the stream has no bytes after `stop`
    closed: str = ""  # how the last stream ended, until another one brings data
    down: str = ""  # as in the latest chunk


class StreamReader:
    """A reader that receives a connection's bytes into a ring, and decodes them there.

    The SEB records the position of each chunk before it reads again, and may be killed at any
    moment. So that the recorded position always leads to all bytes, a read receives only into the
    file, and only from the stream, that the position before it names. Whatever changes those is the
    last thing that a read does.
    """

    def __init__(
        self,
        connection: Connection,
        where: str,
        decoder: Decoder,
        position: Any,
        *,
        reconnect: bool,
        session: Session,
        ring: Ring | None = None,
    ) -> None:
        """Without a `ring`, the reader makes one in memory. Messages name `where`."""
        self._connection, self._where, self._decoder = connection, where, decoder
        self._reconnect, self._finishing = reconnect, False
        self._ring, self._owns_ring = ring or Ring(), ring is None
        self._no_rows = decoder.empty(None)
        self._file: RingFile | None = None
        self._lent: U8 | None = (
            None  # the bytes from `start` to `stop`, once the ring has lent them
        )
        self._may_decode = session.continued  # False once the decoder has asked for more bytes
        self._drained = False  # the connection had nothing waiting at some moment of the last fill
        self._continued = session.continued
        self._gaps = () if session.continued else restart_gaps(where, position)
        if session.continued:
            self._at = _StreamPosition(**position)
        else:
            state, file = (position["state"], position.get("file", 0)) if position else (None, 0)
            self._at = _StreamPosition(session.name, state, file)

    def read(self, size: int) -> Chunk:
        if self._file is None:
            self._file = self._take_over() if self._continued else self._next_file(size)
            return self._completed(Chunk(self._no_rows, None))
        if self._stream_is_over and self._expects_another:
            self._begin_next_stream()
            return self._completed(Chunk(self._no_rows, None))
        chunk = self._decode(self._file, Chunk(self._no_rows, None))
        if not (len(chunk.rows) or chunk.damage or self._at.ended):
            self._fill(self._file, size)
            chunk = self._decode(self._file, chunk)
        if 2 * (len(self._file.memory) - self._at.stop) < size:
            self._file = self._next_file(size)
        problem = self._connection.problem
        self._at.down = self._at.closed or (problem and f"{self._where}: {problem}")
        return self._completed(chunk)

    def finish(self) -> bool:
        """End the stream here, so that the bytes in hand give their rows or are set aside."""
        self._at.ended = self._may_decode = self._finishing = True
        return self._at.start < self._at.stop

    def close(self) -> None:
        self._connection.close()
        if self._owns_ring:
            self._ring.close()

    @property
    def _stream_is_over(self) -> bool:
        return self._at.ended and self._at.start == self._at.stop

    @property
    def _expects_another(self) -> bool:
        """A stream that ended before it had properly begun is not the end of the source."""
        return not self._finishing and (self._reconnect or bool(self._connection.problem))

    def _completed(self, chunk: Chunk) -> Chunk:
        gaps, self._gaps = self._gaps, ()
        return replace(
            chunk,
            position=dict(vars(self._at)),
            last=self._stream_is_over and not self._expects_another,
            gaps=chunk.gaps + gaps,
            down=self._at.down,
            backlog=0 if self._drained else STREAM_BACKLOG_BYTES,
        )

    def _take_over(self) -> RingFile:
        """Add the bytes that the last SEB received after its last record."""
        at = self._at
        file = self._ring.file(at.file)
        filled = max(at.stop, file.filled)
        at.protocol = self._connection.follow(file.memory[at.stop : filled], at.protocol)
        if filled > at.stop:
            at.stop, at.closed = filled, ""
        return file

    def _next_file(self, size: int) -> RingFile:
        """Go on in another file of the ring, and take the bytes along that are not yet decoded."""
        at = self._at
        held = at.stop - at.start
        # Unless an unfinished record is large, all files have one size, and so can be used again.
        room = max(_READS_PER_FILE * size, _MIN_FILE_BYTES, 2 * held + size)
        file = self._ring.next_file(at.file, room)
        if self._file is not None:
            file.memory[DATA_START_BYTES:][:held] = self._file.memory[at.start : at.stop]
        at.file, at.start, at.stop = at.file + 1, DATA_START_BYTES, DATA_START_BYTES + held
        self._lent = None
        return file

    def _begin_next_stream(self) -> None:
        at = self._at
        self._connection.drop()
        at.start = at.stop = at.stop + -at.stop % ALIGNMENT_BYTES
        at.offset, at.protocol, at.ended = 0, None, False

    def _fill(self, file: RingFile, size: int) -> None:
        """Receive until there are `size` more bytes, the stream ends, or the time is up."""
        at, deadline = self._at, time.monotonic() + WAIT_SECONDS
        limit, self._drained, self._lent = min(at.stop + size, len(file.memory)), False, None
        while at.stop < limit and (seconds := deadline - time.monotonic()) > 0:
            file.prepare(at.stop, limit)
            try:
                count = self._connection.receive(file, 0)
                if count is None:
                    self._drained, count = True, self._connection.receive(file, seconds)
            except OSError as error:
                self._end(f"{self._where}: the connection broke: {error.strerror}", broken=True)
                return
            if count == 0:
                self._end(f"{self._where}: the sender closed the connection", broken=False)
                return
            if count:
                data = file.memory[at.stop : at.stop + count]
                at.protocol = self._connection.follow(data, at.protocol)
                at.stop, at.closed, self._may_decode = at.stop + count, "", True

    def _end(self, how: str, broken: bool) -> None:
        """A stream that is closed ends its source as a file does, unless another is expected."""
        self._at.ended = self._may_decode = self._drained = True
        if self._connection.problem:
            return
        if self._reconnect:
            self._at.closed = self._at.closed or how
        elif broken:
            self._gaps += (how,)

    def _decode(self, file: RingFile, chunk: Chunk) -> Chunk:
        """Add to `chunk` until it has rows or damage, or until the decoder needs more bytes."""
        at = self._at
        while self._may_decode and at.start < at.stop and not (len(chunk.rows) or chunk.damage):
            if self._lent is None:
                self._lent = file.lend(at.start, at.stop)
            window = Window(self._lent, at.offset, at.ended)
            if (decoded := decode_window(self._decoder, window, at.state)) is None:
                self._may_decode = False
                break
            if len(decoded.rows):
                self._ring.keep(at.file, at.start, window, at.state, decoded.used)
            chunk = Chunk(
                decoded.rows if len(decoded.rows) else self._no_rows,
                None,
                damage=damage_of(decoded, window.data, self._where, at.offset),
                lost=chunk.lost + decoded.lost,
                gaps=chunk.gaps + decoded.gaps,
                notes=chunk.notes + decoded.notes,
                resets=decoded.resets,
            )
            at.state = decoded.state
            self._advance(decoded.used)
        return chunk

    def _advance(self, count: int) -> None:
        self._at.start += count
        self._at.offset += count
        if self._lent is not None:
            self._lent = self._lent[count:]
