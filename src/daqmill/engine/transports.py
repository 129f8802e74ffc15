"""What every way to ask another process for a payload has, and the way through shared memory."""

import os
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Protocol, TypeAlias

from daqmill.engine.segments import MAX_DESCRIPTORS, Segments, borrowed
from daqmill.wire.codec import Frame
from daqmill.wire.messages_pb2 import Payload

# A payload that nobody fetches, or a peer that does not answer, is given up after this time. By
# then the controller has long assigned the slice again.
FETCH_TIMEOUT_SECONDS = 15
# A connection to a peer is closed after this long without a payload to fetch.
IDLE_SECONDS = 60
# A request is a payload's id and a digest.
REQUEST_BYTES = 48
# An answer lists the sizes of the frames. By default, a local socket sends no more at once.
_MAX_ANSWER_BYTES = 256 << 10

# Gives the frames that a request names: None if it lacks the secret, and [] if they are gone.
TakeFrames: TypeAlias = Callable[[bytes], Sequence[Frame] | None]


class Peer(Protocol):
    """A connection to the data port of another process."""

    def fetch(self, request: bytes) -> list[Frame]:
        """The frames, or [] if the peer no longer has them. Raises OSError if the peer is gone."""

    def close(self) -> None: ...


class Carrier(Protocol):
    """What moves the bytes of payloads over one connection between hosts. It raises OSError."""

    def send(self, pieces: list[Frame]) -> None: ...

    def receive(self, size: int) -> memoryview: ...

    def close(self) -> None: ...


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
        frames = self._take(client.recv(REQUEST_BYTES))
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
