"""The reader of a UDP socket."""

import ipaddress
import logging
import socket
import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from daqmill.data.kernel import I64
from daqmill.sources.address import Address
from daqmill.sources.datagram_queue import QUEUE_BYTES, QUEUE_DATAGRAMS, DatagramQueue
from daqmill.sources.decoder import Decoder, damage_of
from daqmill.sources.holder import Session
from daqmill.sources.source import Chunk
from daqmill.sources.stream import WAIT_SECONDS, restart_gaps

_log = logging.getLogger(__name__)

# This holds half a second at 1 Gbit/s. The kernel gives at most net.core.rmem_max.
_SOCKET_BYTES = 64 << 20
# A read's datagrams stay in the queue until the next read, so they must be a small part of it.
_LARGEST_READ_BYTES = QUEUE_BYTES // 8
# A socket option of Linux, and the places in its answer of the waiting bytes and dropped datagrams.
_SO_MEMINFO, _MEMINFO_WAITING, _MEMINFO_DROPPED = 55, 0, 8


@dataclass
class _DatagramPosition:
    """All that a successor needs to continue with the next datagram."""

    session: str
    state: Any  # that of the decoder
    taken: int = 0  # how many datagrams have been decoded
    offset: int = 0  # how many bytes those had
    skipped: int = 0  # how many sequence numbers are missing
    lost: int = 0  # how many datagrams have been reported as lost


class UdpReader:
    """A reader that decodes datagrams, and counts those that were lost.

    A chunk's datagrams stay in the queue until the next read. By then the SEB has spooled the
    chunk, so a successor finds each datagram either in the spool or in the queue.
    """

    def __init__(self, address: Address, decoder: Decoder, position: Any, session: Session) -> None:
        self._where, self._decoder, self._no_rows = str(address), decoder, decoder.empty(None)
        self._logged: set[str] = set()
        self._gaps = () if session.continued else restart_gaps(self._where, position)
        if session.continued:
            self._at = _DatagramPosition(**position)
        else:
            self._at = _DatagramPosition(session.name, position["state"] if position else None)
        self._socket = session.inherit_socket("socket") or address.bind(socket.SOCK_DGRAM)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _SOCKET_BYTES)
        self._queue = DatagramQueue(self._socket, session.inherit("queue"))
        session.hold(socket=self._socket, queue=self._queue.descriptor)
        local = ipaddress.ip_address(self._socket.getsockname()[0]).is_loopback
        reach = ", which only this host reaches; for a board, give the address that it sends to"
        _log.info("listening on %s%s", self._where, reach if local else "")

    def read(self, size: int) -> Chunk:
        at, size = self._at, min(size, _LARGEST_READ_BYTES)
        sizes = self._queue.sizes_from(at.taken)
        behind = sizes.sum() >= size or len(sizes) > QUEUE_DATAGRAMS // 2
        if not behind:
            time.sleep(WAIT_SECONDS)
            sizes = self._queue.sizes_from(at.taken)
        chunk = self._decode(sizes, size) if len(sizes) else Chunk(self._no_rows, None)
        # A datagram that the kernel drops also leaves a hole in the sequence numbers, if there are
        # any. Taking the larger count avoids counting it twice.
        dropped, lost_before = self._socket_count(_MEMINFO_DROPPED), at.lost
        at.lost = max(at.skipped, dropped)
        advice = self._buffer_advice() if dropped and at.lost > lost_before else ()
        gaps, self._gaps = self._gaps, ()
        if chunk.damage:
            self._warn_once("damage", chunk.damage[0].detail)
        for note in advice:
            self._warn_once(note, f"{self._where}: {note}")
        return replace(
            chunk,
            position=dict(vars(at)),
            lost=at.lost - lost_before,
            gaps=gaps,
            notes=chunk.notes + advice,
            backlog=QUEUE_BYTES + self._socket_count(_MEMINFO_WAITING) if behind else 0,
        )

    def _decode(self, sizes: I64, size: int) -> Chunk:
        """Decode as many of the waiting datagrams as make about `size` bytes."""
        at = self._at
        sizes = sizes[: int(np.cumsum(sizes).searchsorted(size)) + 1]
        datagrams = self._queue.copy(at.taken, sizes)
        decoded = self._decoder.decode_datagrams(datagrams, at.state)
        damage = damage_of(decoded, datagrams.data, self._where, at.offset)
        at.state = decoded.state
        at.taken += len(sizes)
        at.offset += len(datagrams.data)
        at.skipped += decoded.lost
        return Chunk(decoded.rows, None, damage=damage, notes=decoded.notes, resets=decoded.resets)

    def _warn_once(self, cause: str, text: str) -> None:
        """Log a problem now, since the summary comes too late for someone who sees no events."""
        if cause not in self._logged:
            _log.warning("%s", text)
            self._logged.add(cause)

    def _buffer_advice(self) -> tuple[str, ...]:
        if self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF) >= _SOCKET_BYTES:
            return ()
        return (
            "the kernel dropped datagrams, and it limits the socket's buffer; raise the limit with "
            f"`sysctl -w net.core.rmem_max={_SOCKET_BYTES}`",
        )

    def _socket_count(self, index: int) -> int:
        counts = self._socket.getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, 4 * (index + 1))
        return int(np.frombuffer(counts, np.uint32)[index])

    def close(self) -> None:
        self._queue.close()
        self._socket.close()
