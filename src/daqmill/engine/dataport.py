"""Payloads over TCP: the sender holds the frames, and the receiver fetches them by reference."""

import hmac
import logging
import threading
import time
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from typing import TypeAlias

import zmq

from daqmill.errors import ConfigError
from daqmill.wire.codec import Frame, checksum

log = logging.getLogger(__name__)

# Seconds after which a payload that nobody fetched, or a peer that does not answer, is given up.
_PATIENCE = 15
_Fetch: TypeAlias = tuple[bytes, dict[int, Frame], Callable[[list[Frame]], None]]


class DataPort:
    def __init__(self, host: str, port: int, secret: bytes) -> None:
        self._secret = secret
        self._context = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        self._context.setsockopt(zmq.IPV6, ":" in host)
        self._server = self._context.socket(zmq.ROUTER)
        self._server.setsockopt(zmq.MAXMSGSIZE, 1 << 16)
        try:
            self._server.bind(f"tcp://{f'[{host}]' if ':' in host else host}:{port or '*'}")
        except zmq.ZMQError as error:
            raise ConfigError(f"the data port cannot listen on {host}: {error.strerror}") from None
        self.endpoint = self._server.getsockopt_string(zmq.LAST_ENDPOINT)
        self._held: dict[bytes, tuple[float, Sequence[Frame]]] = {}
        self._peers: dict[str, SimpleQueue[_Fetch]] = {}
        self._lock = threading.Lock()
        threading.Thread(target=self._serve, name="data port", daemon=True).start()

    def offer(self, name: bytes, frames: Sequence[Frame]) -> None:
        """Hold `frames` for one fetch."""
        with self._lock:
            self._held[name] = (time.monotonic() + _PATIENCE, frames)

    def fetch(
        self, endpoint: str, name: bytes, had: dict[int, Frame], then: Callable[[list[Frame]], None]
    ) -> None:
        """Call `then` with the frames if they arrive whole. Those in `had` are not sent.

        A dead peer holds up no other.
        """
        with self._lock:
            if endpoint not in self._peers:
                self._peers[endpoint] = SimpleQueue()
                threading.Thread(target=self._pull, args=(endpoint,), daemon=True).start()
            self._peers[endpoint].put((name, had, then))

    def _proof(self, name: bytes) -> bytes:
        return hmac.digest(self._secret, name, "sha256")

    def _serve(self) -> None:
        while True:
            if self._server.poll(1000):
                self._answer(self._server.recv_multipart())
            with self._lock:
                now = time.monotonic()
                self._held = {name: held for name, held in self._held.items() if held[0] > now}

    def _answer(self, request: list[bytes]) -> None:
        if len(request) != 4 or not hmac.compare_digest(request[2], self._proof(request[1])):
            return
        with self._lock:
            _, frames = self._held.pop(request[1], (0, []))
        # The request ends with a byte for each frame, which says whether the peer has it.
        frames = [b"" if request[3][i : i + 1] == b"\1" else f for i, f in enumerate(frames)]
        self._server.send_multipart([request[0], checksum(frames).to_bytes(8), *frames], copy=False)

    def _pull(self, endpoint: str) -> None:
        wanted = self._peers[endpoint]
        try:
            with self._context.socket(zmq.DEALER) as socket:
                socket.connect(endpoint)
                while True:
                    name, had, then = wanted.get(timeout=4 * _PATIENCE)
                    mask = bytes(index in had for index in range(max(had, default=0) + 1))
                    socket.send_multipart([name, self._proof(name), mask])
                    if not socket.poll(1000 * _PATIENCE):
                        log.warning("the data port %s does not answer", endpoint)
                        return
                    seal, *frames = (part.buffer for part in socket.recv_multipart(copy=False))
                    if checksum(frames) != int.from_bytes(seal):
                        log.warning("a payload from %s does not match its checksum", endpoint)
                    elif frames:
                        then([had.get(index, frame) for index, frame in enumerate(frames)])
                    del had, frames, then  # or they are kept while this thread waits
        except Empty:
            pass
        finally:
            with self._lock:
                del self._peers[endpoint]
