"""UDP. A sender cannot be made to wait, so a thread that never needs the GIL empties the socket."""

import ipaddress
import logging
import select
import socket
import sys
import threading
import time
from dataclasses import replace
from typing import Any

import numba
import numpy as np

from daqmill.data.kernel import I64, U8, Out, kernel
from daqmill.sources.address import Address
from daqmill.sources.decoder import Datagrams, Decoder, damage_of, joined
from daqmill.sources.source import Chunk
from daqmill.sources.stream import WAIT_SECONDS, restart_gaps

_log = logging.getLogger(__name__)

_RING_BYTES = 32 << 20
_RING_DATAGRAMS = 1 << 18
_DATAGRAM_BYTES = 1 << 16
_SOCKET_BYTES = 64 << 20  # the kernel gives at most net.core.rmem_max
_DONT_WAIT = int(socket.MSG_DONTWAIT)
# Linux's option, and where its answer has the bytes that wait and the datagrams that were dropped.
_SO_MEMINFO, _QUEUED, _DROPS = 55, 0, 8

# What the two threads share: how many datagrams each is done with, and the order to stop.
_RECEIVED, _TAKEN, _STOP = range(3)

_int, _long = numba.int32, numba.int64
_recv = numba.types.ExternalFunction("recv", _long(_int, _long, _long, _int))
_poll = numba.types.ExternalFunction("poll", _int(_long, _long, _int))
_usleep = numba.types.ExternalFunction("usleep", _int(_int))


def _fence_signature(_context: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, _arguments: Any) -> None:
        builder.fence("acq_rel")

    return numba.void(), generate


_fence = numba.extending.intrinsic(_fence_signature)


@kernel
def _receive(
    descriptor: int,
    pollfd: Out[U8],
    ring: Out[U8],
    starts: Out[I64],
    sizes: Out[I64],
    shared: Out[I64],
) -> None:
    """`starts` rise for ever; modulo the ring's length they are places in it."""
    at = count = 0
    busy = False
    while not shared[_STOP]:
        _fence()
        taken = shared[_TAKEN]
        if at % len(ring) + _DATAGRAM_BYTES > len(ring):
            at += len(ring) - at % len(ring)
        oldest = starts[taken % len(starts)] if taken < count else at
        size = -1
        if count - taken < len(starts) and at + _DATAGRAM_BYTES - oldest <= len(ring):
            target = np.int64(ring.ctypes.data) + at % len(ring)
            size = _recv(descriptor, target, _DATAGRAM_BYTES, _DONT_WAIT)
        else:
            busy = True
        if size >= 0:
            starts[count % len(starts)], sizes[count % len(starts)] = at, size
            at, count, busy = at + size, count + 1, True
            _fence()
            shared[_RECEIVED] = count
        elif busy:
            # Being woken for each datagram would cost more than reading it.
            _usleep(200)
            busy = False
        else:
            _poll(np.int64(pollfd.ctypes.data), 1, 20)


@kernel
def _exchange(shared: Out[I64], taken: int) -> int:
    """Free the datagrams below `taken`, and return how many have been received."""
    _fence()
    shared[_TAKEN] = taken
    received = shared[_RECEIVED]
    _fence()
    return int(received)


class UdpReader:
    def __init__(self, address: Address, decoder: Decoder, position: Any) -> None:
        self._where, self._decoder, self._none = str(address), decoder, decoder.empty(None)
        self._state = position["state"] if position else None
        self._gaps = restart_gaps(self._where, position)
        self._socket = address.bind(socket.SOCK_DGRAM)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _SOCKET_BYTES)
        self._ring = np.empty(_RING_BYTES, np.uint8)
        self._starts, self._sizes = np.empty((2, _RING_DATAGRAMS), np.int64)
        self._shared = np.zeros(3, np.int64)
        self._taken = self._offset = self._skipped = self._lost = 0
        descriptor = self._socket.fileno()
        pollfd = np.array([(descriptor, select.POLLIN, 0)], "i4,i2,i2").view(np.uint8)
        arguments = (descriptor, pollfd, self._ring, self._starts, self._sizes, self._shared)
        self._thread = threading.Thread(None, _receive, self._where, arguments, daemon=True)
        self._thread.start()
        self._logged: set[str] = set()
        local = ipaddress.ip_address(self._socket.getsockname()[0]).is_loopback
        reach = ", which only this host reaches; for a board, give the address that it sends to"
        _log.info("listening on %s%s", self._where, reach if local else "")

    def read(self, size: int) -> Chunk:
        behind = self._sizes[waiting := self._waiting()].sum() >= size
        behind |= len(waiting) > _RING_DATAGRAMS // 2
        if not behind:
            time.sleep(WAIT_SECONDS)
            waiting = self._waiting()
        chunk = self._decode(waiting, size) if len(waiting) else Chunk(self._none, None)
        # What the kernel drops also leaves a hole in the sequence numbers, if there are any.
        dropped, before = self._socket_counts()[_DROPS], self._lost
        self._lost = max(self._skipped, dropped)
        advice = self._small_buffer() if dropped and self._lost > before else ()
        gaps, self._gaps = self._gaps, ()
        if chunk.damage:
            self._warn_once("damage", chunk.damage[0].detail)
        for note in advice:
            self._warn_once(note, f"{self._where}: {note}")
        return replace(
            chunk,
            position={"state": self._state},
            lost=self._lost - before,
            gaps=gaps,
            notes=chunk.notes + advice,
            backlog=_RING_BYTES + self._socket_counts()[_QUEUED] if behind else 0,
        )

    def _decode(self, waiting: I64, size: int) -> Chunk:
        bounds = np.append(0, np.cumsum(self._sizes[waiting]))
        waiting = waiting[: max(int(np.searchsorted(bounds, size)), 1)]
        starts = self._starts[waiting] % _RING_BYTES
        data = joined(self._ring, starts, starts + self._sizes[waiting])
        self._taken += len(waiting)
        _exchange(self._shared, self._taken)
        datagrams = Datagrams(data, bounds[: len(waiting) + 1])
        decoded = self._decoder.decode_datagrams(datagrams, self._state)
        damage = damage_of(decoded, data, self._where, self._offset)
        self._state, self._offset = decoded.state, self._offset + len(data)
        self._skipped += decoded.lost
        return Chunk(decoded.rows, None, damage=damage, notes=decoded.notes, resets=decoded.resets)

    def _warn_once(self, cause: str, text: str) -> None:
        """The summary comes too late for someone who watches a board give no events."""
        if cause not in self._logged:
            _log.warning("%s", text)
            self._logged.add(cause)

    def _small_buffer(self) -> tuple[str, ...]:
        if self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF) >= _SOCKET_BYTES:
            return ()
        return (
            "the kernel dropped datagrams, and limits their buffer; raise that with "
            f"`sysctl -w net.core.rmem_max={_SOCKET_BYTES}`",
        )

    def _waiting(self) -> I64:
        return np.arange(self._taken, _exchange(self._shared, self._taken)) % _RING_DATAGRAMS

    def _socket_counts(self) -> list[int]:
        if sys.platform != "linux":
            return [0] * (_DROPS + 1)
        counts = self._socket.getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, 4 * (_DROPS + 1))
        return list(np.frombuffer(counts, np.uint32).tolist())

    def close(self) -> None:
        self._shared[_STOP] = 1
        self._thread.join()
        self._socket.close()
