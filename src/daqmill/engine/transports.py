"""The two ways to ask another process for a payload: over TCP, and through shared memory."""

import logging
import os
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Protocol, TypeAlias

import zmq

from daqmill.engine.segments import MAX_DESCRIPTORS, Segments, borrowed
from daqmill.errors import ConfigError
from daqmill.wire.codec import Frame, checksum
from daqmill.wire.messages_pb2 import Payload

log = logging.getLogger(__name__)

# A payload that nobody fetches, or a peer that does not answer, is given up after this time. By
# then the controller has long assigned the slice again.
FETCH_TIMEOUT_SECONDS = 15
# A request is an id and a digest, 48 bytes in all.
_MAX_REQUEST_BYTES = 256
# An answer lists the sizes of the frames. By default, a local socket sends no more at once.
_MAX_ANSWER_BYTES = 256 << 10
# An ATP has a socket for each of up to 1,024 SEBs, and for a while those of their predecessors.
_MAX_PEERS = 8192
# zmq gives frames below this size as parts of its own buffer, at any alignment.
_ZMQ_BUFFER_BYTES = 8192

# Gives the frames that a request names: None if it lacks the secret, and [] if they are gone.
TakeFrames: TypeAlias = Callable[[bytes], Sequence[Frame] | None]


class Peer(Protocol):
    """A connection to the data port of another process."""

    def fetch(self, request: bytes) -> list[Frame]:
        """The frames, or [] if the peer no longer has them. Raises OSError if the peer is gone."""

    def close(self) -> None: ...


class TcpPort:
    """The server that sends payloads over TCP."""

    def __init__(self, host: str, port: int, take: TakeFrames) -> None:
        self._take, self.context = take, zmq.Context()
        self.context.set(zmq.MAX_SOCKETS, _MAX_PEERS)
        self.context.setsockopt(zmq.LINGER, 0)
        self.context.setsockopt(zmq.IPV6, ":" in host)
        self._server = self.context.socket(zmq.ROUTER)
        self._server.setsockopt(zmq.MAXMSGSIZE, _MAX_REQUEST_BYTES)
        try:
            self._server.bind(f"tcp://{f'[{host}]' if ':' in host else host}:{port or '*'}")
        except zmq.ZMQError as error:
            raise ConfigError(f"the data port cannot listen on {host}: {error.strerror}") from None
        self.endpoint = self._server.getsockopt_string(zmq.LAST_ENDPOINT)

    def serve(self) -> None:
        while True:
            client, request, *_ = self._server.recv_multipart()
            if (frames := self._take(request)) is not None:
                digest = checksum(frames).to_bytes(8)
                self._server.send_multipart([client, digest, *frames], copy=False)
            del frames  # or they are kept while this thread waits


class TcpPeer:
    """A connection to another process's TcpPort."""

    def __init__(self, port: TcpPort, endpoint: str) -> None:
        self._socket, self._endpoint = port.context.socket(zmq.DEALER), endpoint
        self._socket.connect(endpoint)

    def fetch(self, request: bytes) -> list[Frame]:
        self._socket.send(request)
        if not self._socket.poll(1000 * FETCH_TIMEOUT_SECONDS):
            log.warning("the data port %s does not answer", self._endpoint)
            raise TimeoutError
        parts = self._socket.recv_multipart(copy=False)
        digest, *frames = (
            part.bytes if len(part) < _ZMQ_BUFFER_BYTES else part.buffer for part in parts
        )
        if checksum(frames) != int.from_bytes(digest):
            log.warning("a payload from %s does not match its checksum", self._endpoint)
            return []
        return list(frames)

    def close(self) -> None:
        self._socket.close()


def _local_address(name: bytes) -> str:
    """An address in Linux's abstract namespace, which needs no file and ends at this host."""
    return f"\0daqmill-{name.hex()}"


class LocalPort:
    """The server that lends payloads in shared memory to processes on this host."""

    def __init__(self, name: bytes, take: TakeFrames, start: Callable[..., None]) -> None:
        """`start` runs a function with its arguments on a thread."""
        self._take, self._start, self.segments = take, start, Segments()
        self._server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._server.bind(_local_address(name))
        self._server.listen()

    def serve(self) -> None:
        while True:
            self._start(self._answer_all, self._server.accept()[0])

    def _answer_all(self, client: socket.socket) -> None:
        with client, suppress(ConnectionError):
            while self._answer(client):
                pass

    def _answer(self, client: socket.socket) -> bool:
        frames = self._take(client.recv(_MAX_REQUEST_BYTES))
        if frames:
            with self.segments.lend(frames) as (payload, descriptors):
                socket.send_fds(client, [payload.SerializeToString()], descriptors)
        elif frames is not None:
            client.send(b"gone")
        return frames is not None


class LocalPeer:
    """A connection to another process's LocalPort."""

    def __init__(self, name: bytes, populate: bool) -> None:
        """Raises ConnectionError if that port is not on this host."""
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._populate = populate
        if self._socket.connect_ex(_local_address(name)):
            self.close()
            raise ConnectionRefusedError
        self._socket.settimeout(FETCH_TIMEOUT_SECONDS)

    def fetch(self, request: bytes) -> list[Frame]:
        self._socket.send(request)
        answer, descriptors, _, _ = socket.recv_fds(
            self._socket, _MAX_ANSWER_BYTES, MAX_DESCRIPTORS
        )
        if not answer:
            raise ConnectionResetError
        try:
            if not descriptors:
                return []
            return borrowed(Payload.FromString(answer), descriptors, self._populate)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def close(self) -> None:
        self._socket.close()
