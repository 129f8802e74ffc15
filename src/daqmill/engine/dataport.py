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
from daqmill.wire.codec import Frame

log = logging.getLogger(__name__)

# Seconds after which a payload that nobody fetched, or a peer that does not answer, is given up.
_PATIENCE = 15
_Fetch: TypeAlias = tuple[bytes, Callable[[list[Frame]], None]]


class DataPort:
    def __init__(self, host: str, port: int, secret: bytes) -> None:
        self._secret = secret
        self._context = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        self._context.setsockopt(zmq.IPV6, ":" in host)
        self._server = self._context.socket(zmq.ROUTER)
        self._server.setsockopt(zmq.MAXMSGSIZE, 256)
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

    def fetch(self, endpoint: str, name: bytes, then: Callable[[list[Frame]], None]) -> None:
        """Call `then` with the frames if they arrive. A dead peer holds up no other."""
        with self._lock:
            if endpoint not in self._peers:
                self._peers[endpoint] = SimpleQueue()
                threading.Thread(target=self._pull, args=(endpoint,), daemon=True).start()
            self._peers[endpoint].put((name, then))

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
        if len(request) != 3 or not hmac.compare_digest(request[2], self._proof(request[1])):
            return
        with self._lock:
            _, frames = self._held.pop(request[1], (0, []))
        self._server.send_multipart([*request[:2], *frames], copy=False)

    def _pull(self, endpoint: str) -> None:
        wanted = self._peers[endpoint]
        try:
            with self._context.socket(zmq.DEALER) as socket:
                socket.connect(endpoint)
                while True:
                    name, then = wanted.get(timeout=4 * _PATIENCE)
                    socket.send_multipart([name, self._proof(name)])
                    if not socket.poll(1000 * _PATIENCE):
                        log.warning("the data port %s does not answer", endpoint)
                        return
                    _, *frames = socket.recv_multipart(copy=False)
                    if frames:
                        then([frame.buffer for frame in frames])
        except Empty:
            pass
        finally:
            with self._lock:
                del self._peers[endpoint]
