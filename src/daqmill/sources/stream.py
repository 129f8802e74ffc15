"""Reads rows from a link, as they come."""

import time
from typing import Any

import numpy as np

from daqmill.rows import Rows
from daqmill.sources.connections import Connection
from daqmill.sources.decoder import Decoder, Window, damage_of, decode_window
from daqmill.sources.source import STREAM_BACKLOG_BYTES, Chunk, Damage

WAIT_SECONDS = 0.025


def restart_gaps(where: str, position: Any) -> tuple[str, ...]:
    return (f"{where}: nothing was read while its SEB restarted",) if position else ()


class StreamReader:
    """Bytes are appended to a buffer that rows refer to, and a full buffer is left to them."""

    def __init__(
        self, link: Connection, where: str, decoder: Decoder, reconnect: bool, position: Any
    ) -> None:
        self._link, self._where, self._decoder, self._reconnect = link, where, decoder, reconnect
        self._none = decoder.empty(None)
        self._state = position["state"] if position else None
        self._gaps = restart_gaps(where, position)
        self._buffer = np.empty(0, np.uint8)
        self._start = self._stop = 0  # of the bytes not yet decoded
        self._offset = 0  # of `_start`, in the stream
        self._fresh = False  # the decoder has not yet given up on those bytes
        self._ended = False
        self._notes: tuple[str, ...] = ()
        self._resets: tuple[int, ...] = ()
        self._closed = ""  # how the last stream ended, until another brings data
        self._dry = True  # the link had nothing at some moment of the latest fill

    def read(self, size: int) -> Chunk:
        rows, damage, lost = self._decode(0)
        if not (len(rows) or damage or self._ended):
            self._fill(size, time.monotonic() + WAIT_SECONDS)
            rows, damage, lost = self._decode(lost)
        over = self._ended and self._start == self._stop
        if over and self._reconnect:
            self._link.drop()
            self._buffer, self._ended, self._fresh = np.empty(0, np.uint8), False, False
            self._start = self._stop = self._offset = 0
        trouble = getattr(self._link, "trouble", "")
        chunk = Chunk(
            rows,
            {"state": self._state},
            last=over and not self._reconnect,
            damage=damage,
            lost=lost,
            gaps=self._gaps,
            notes=self._notes,
            resets=self._resets,
            down=self._closed or (trouble and f"{self._where}: {trouble}"),
            backlog=0 if self._dry else STREAM_BACKLOG_BYTES,
        )
        self._gaps, self._notes, self._resets = (), (), ()
        return chunk

    def finish(self) -> bool:
        """End the stream here, so that the bytes in hand give their rows or are set aside."""
        self._ended, self._fresh, self._reconnect = True, True, False
        return self._start < self._stop

    def _decode(self, lost: int) -> tuple[Rows, tuple[Damage, ...], int]:
        """Go on until there are rows or damage, or more bytes are needed."""
        rows = self._none
        damage: tuple[Damage, ...] = ()
        while self._fresh and not (len(rows) or damage):
            window = Window(self._buffer[self._start : self._stop], self._offset, self._ended)
            decoded = (
                decode_window(self._decoder, window, self._state) if len(window.data) else None
            )
            if decoded is None:
                self._fresh = False
                break
            rows, self._state = decoded.rows if len(decoded.rows) else rows, decoded.state
            damage = damage_of(decoded, window.data, self._where, self._offset)
            lost, self._notes = lost + decoded.lost, self._notes + decoded.notes
            self._resets, self._gaps = decoded.resets, self._gaps + decoded.gaps
            self._start, self._offset = self._start + decoded.used, self._offset + decoded.used
        return rows, damage, lost

    def _fill(self, size: int, deadline: float) -> None:
        if len(self._buffer) - self._stop <= size // 4:
            held = self._buffer[self._start : self._stop]
            self._buffer = np.empty(2 * len(held) + size, np.uint8)
            self._buffer[: len(held)] = held
            self._start, self._stop = 0, len(held)
        room, self._dry = self._buffer.data, False
        while self._stop < len(room) and (seconds := deadline - time.monotonic()) > 0:
            try:
                count = self._link.receive(room[self._stop :], 0)
                if count is None:
                    self._dry, count = True, self._link.receive(room[self._stop :], seconds)
            except OSError as error:
                self._end(f"{self._where}: broke off: {error.strerror}", broken=True)
                return
            if count == 0:
                self._end(f"{self._where}: the sender closed the connection", broken=False)
                return
            if count:
                self._stop, self._fresh, self._closed = self._stop + count, True, ""

    def _end(self, how: str, broken: bool) -> None:
        """A stream that is closed ends its source as a file does, unless more are expected."""
        self._ended = self._fresh = self._dry = True
        if self._reconnect:
            self._closed = self._closed or how
        elif broken:
            self._gaps += (how,)

    def close(self) -> None:
        self._link.close()
