"""Payloads over TCP: a data port's server, and a client that can tell a slow link from a cut one.

The client names the port that it wants, and the server confirms that it is that port. Each request
is then answered by a head, the sizes of the frames, and the frames themselves. With RDMA,
only those frames take another way.
"""

import errno
import logging
import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import TYPE_CHECKING

import numpy as np

from daqmill.engine.rdma_transport import RdmaCarrier
from daqmill.engine.transports import (
    FETCH_TIMEOUT_SECONDS,
    IDLE_SECONDS,
    REQUEST_BYTES,
    Carrier,
    TakeFrames,
)
from daqmill.errors import ConfigError
from daqmill.wire import codec
from daqmill.wire.codec import Frame, checksum

if TYPE_CHECKING:
    from daqmill.engine.verbs import RdmaPort

log = logging.getLogger(__name__)

# A larger slice is a mistake in the configuration, and would exhaust the receiver's memory.
MAX_PAYLOAD_BYTES = 2 << 30
# A peer from which no byte comes for this long cannot be reached. TCP repeats a lost packet
# several times within it.
_SILENCE_SECONDS = 3
# A read that waits for a whole payload returns this often, with what has come so far.
_READ_SECONDS = 0.2
# At most so many connections may wait to prove that they have the secret. Each costs a thread.
_MOST_STRANGERS = 256
# Linux sends at most so many buffers in one call.
_MOST_BUFFERS = 1024
# The head has the checksum and the number of the frames.
_HEAD = struct.Struct("<QI")
# The server confirms its name with the way that its frames take.
_BY_TCP, _BY_RDMA = b"\1", b"\2"


def _endpoint(address: Sequence[object]) -> str:
    host, port, *_ = address
    return f"[{host}]:{port}" if ":" in str(host) else f"{host}:{port}"


def _set_options(connection: socket.socket) -> None:
    """Make calls block in the kernel, so that a whole payload needs Python's lock only once."""
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    interval = struct.pack("@ll", 0, int(_READ_SECONDS * 1e6))
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, interval)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * FETCH_TIMEOUT_SECONDS)


def _read(
    connection: socket.socket, size: int, progress: Callable[[], None] = lambda: None
) -> memoryview:
    """Read `size` bytes. Silence is counted in reads, so a stall of this process is no silence."""
    buffer = np.empty(size, np.uint8).data
    at = silent_reads = 0
    while at < size:
        try:
            count = connection.recv_into(buffer[at:], 0, socket.MSG_WAITALL)
        except BlockingIOError:
            silent_reads += 1
            if silent_reads * _READ_SECONDS >= _SILENCE_SECONDS:
                raise TimeoutError from None
            continue
        if not count:
            raise ConnectionResetError
        at, silent_reads = at + count, 0
        progress()
    return buffer


def _send(connection: socket.socket, pieces: list[Frame]) -> None:
    at = 0
    while at < len(pieces):
        sent = connection.sendmsg(pieces[at : at + _MOST_BUFFERS], [], socket.MSG_NOSIGNAL)
        while at < len(pieces) and sent >= len(pieces[at]):
            sent, at = sent - len(pieces[at]), at + 1
        if sent:
            pieces[at] = memoryview(pieces[at])[sent:]


class _TcpCarrier:
    """The carrier that moves bytes over the connection itself."""

    def __init__(self, connection: socket.socket, progress: Callable[[], None]) -> None:
        self._connection, self._progress = connection, progress

    def send(self, pieces: list[Frame]) -> None:
        _send(self._connection, pieces)

    def receive(self, size: int) -> memoryview:
        return _read(self._connection, size, self._progress)

    def close(self) -> None:
        self._connection.close()


def _carrier(
    connection: socket.socket, rdma: "RdmaPort | None", progress: Callable[[], None]
) -> Carrier:
    tcp = _TcpCarrier(connection, progress)
    return RdmaCarrier(rdma, tcp, progress) if rdma else tcp


class TcpPort:
    """The server that sends payloads over TCP."""

    def __init__(
        self,
        host: str,
        port: int,
        name: bytes,
        take: TakeFrames,
        start: Callable[..., None],
        rdma: "RdmaPort | None",
    ) -> None:
        """`start` runs a function with its arguments on a thread."""
        self._name, self._take, self._start, self._rdma = name, take, start, rdma
        self._strangers = threading.Semaphore(_MOST_STRANGERS)
        self.answering: set[bytes] = set()  # the requests whose frames are on their way
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self._server = socket.create_server(
                (host, port), family=family, backlog=socket.SOMAXCONN
            )
        except (OSError, OverflowError) as error:
            reason = getattr(error, "strerror", error)
            raise ConfigError(f"the data port cannot listen on {host}: {reason}") from None
        self.endpoint = _endpoint(self._server.getsockname())

    def serve(self) -> None:
        while True:
            self._strangers.acquire()
            try:
                self._start(self._answer_all, self._server.accept()[0])
            except OSError:  # Linux passes on the errors of a connection that has already failed.
                self._strangers.release()
                time.sleep(_READ_SECONDS)

    def _answer_all(self, client: socket.socket) -> None:
        with suppress(OSError), closing(_carrier(client, self._rdma, lambda: None)) as carrier:
            try:
                _set_options(client)
                if _read(client, len(self._name)) != self._name:
                    return
                client.sendall(_BY_RDMA if self._rdma else _BY_TCP)
                has_secret = self._answer(client, carrier)
            finally:
                self._strangers.release()
            while has_secret:
                # The client closes an idle connection, unless its host has vanished.
                client.settimeout(2 * IDLE_SECONDS)
                client.recv(1, socket.MSG_PEEK)
                client.settimeout(None)
                has_secret = self._answer(client, carrier)

    def _answer(self, client: socket.socket, carrier: Carrier) -> bool:
        request = bytes(_read(client, REQUEST_BYTES))
        if (frames := self._take(request)) is None:
            return False
        self.answering.add(request)
        try:
            sizes = np.array([len(frame) for frame in frames], "<u4").tobytes()
            _send(client, [_HEAD.pack(checksum(frames), len(frames)), sizes])
            if pieces := codec.padded(frames):
                carrier.send(pieces)
        finally:
            self.answering.discard(request)
        return True


class TcpPeer:
    """A connection to another process's TcpPort. Raises OSError if that cannot be reached."""

    def __init__(
        self,
        name: bytes,
        endpoint: str,
        progress: Callable[[], None],
        rdma: "RdmaPort | None" = None,
    ) -> None:
        """`progress` is called whenever a part of a payload has come."""
        self._endpoint = endpoint
        host, _, port = endpoint.rpartition(":")
        self._socket = socket.create_connection((host.strip("[]"), int(port)), _SILENCE_SECONDS)
        self._carrier = _carrier(self._socket, rdma, progress)
        try:
            _set_options(self._socket)
            self._socket.sendall(name)
            if _read(self._socket, len(_BY_TCP)) != (_BY_RDMA if rdma else _BY_TCP):
                raise OSError(errno.EPROTO, "only one of the two has the transport rdma")
        except OSError:
            self.close()
            raise

    def fetch(self, request: bytes) -> list[Frame]:
        self._socket.sendall(request)
        digest, count = _HEAD.unpack(_read(self._socket, _HEAD.size))
        sizes = np.frombuffer(_read(self._socket, _at_most_a_payload(4 * count)), "<u4").tolist()
        total = _at_most_a_payload(sum(size + -size % 8 for size in sizes))
        frames = codec.split(self._carrier.receive(total) if total else b"", sizes)
        if checksum(frames) != digest:
            log.warning("a payload from %s does not match its checksum", self._endpoint)
            raise ConnectionAbortedError  # The sizes may be wrong too, and so all that follows.
        return frames

    def close(self) -> None:
        self._carrier.close()


def _at_most_a_payload(size: int) -> int:
    if size > 2 * MAX_PAYLOAD_BYTES:  # The factor leaves room for the padding.
        raise ConnectionAbortedError
    return size
