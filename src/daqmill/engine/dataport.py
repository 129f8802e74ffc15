"""Payloads beside the broker: the sender holds the frames, and the receiver fetches them."""

import hmac
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeAlias

from daqmill.engine.segments import TRIM_SECONDS
from daqmill.engine.transports import (
    FETCH_TIMEOUT_SECONDS,
    LocalPeer,
    LocalPort,
    Peer,
    TcpPeer,
    TcpPort,
)
from daqmill.wire.codec import Frame
from daqmill.wire.messages_pb2 import Payload

# A payload's id is random, and so long that it cannot be guessed.
_ID_BYTES = 16
_Fetch: TypeAlias = tuple[bytes, Callable[[list[Frame]], None]]


class DataPort:
    """Holds the payloads that this process has sent, and fetches those that others hold."""

    def __init__(self, host: str, port: int, secret: bytes, shares: bool, populate: bool) -> None:
        """With `shares`, peers on this host use shared memory. For `populate`, see `mapped`."""
        self._secret, self._populate, self._name = secret, populate, os.urandom(_ID_BYTES)
        self._tcp = TcpPort(host, port, self._take)
        self._local = LocalPort(self._name, self._take, self._start) if shares else None
        self._held: dict[bytes, tuple[float, Sequence[Frame]]] = {}
        self._peers: dict[bytes, SimpleQueue[_Fetch]] = {}
        self._lock = threading.Lock()

    def start(self, fail: Callable[[Exception], None]) -> None:
        self._fail = fail
        self._start(self._expire)
        self._start(self._tcp.serve)
        if self._local:
            self._start(self._local.serve)

    def offer(self, payload: Payload, frames: Sequence[Frame]) -> None:
        """Hold `frames` for one fetch, and say in `payload` where."""
        payload.endpoint, payload.port = self._tcp.endpoint, self._name
        with self._lock:
            self._held[payload.id] = (time.monotonic() + FETCH_TIMEOUT_SECONDS, frames)

    def fetch(self, payload: Payload, then: Callable[[list[Frame]], None]) -> None:
        """Call `then` with the frames if they arrive whole.

        A dead peer holds up no other, not even its successor at the same endpoint.
        """
        with self._lock:
            if payload.port not in self._peers:
                self._peers[payload.port] = SimpleQueue()
                self._start(self._pull, payload.port, payload.endpoint)
            self._peers[payload.port].put((payload.id + self._proof(payload.id), then))

    def _start(self, call: Callable[..., None], *arguments: Any) -> None:
        def run() -> None:
            try:
                call(*arguments)
            except Exception as error:
                self._fail(error)

        threading.Thread(target=run, name=f"data port {call.__name__}", daemon=True).start()

    def _proof(self, name: bytes) -> bytes:
        return hmac.digest(self._secret, name, "sha256")

    def _take(self, request: bytes) -> Sequence[Frame] | None:
        name, proof = request[:_ID_BYTES], request[_ID_BYTES:]
        if not hmac.compare_digest(proof, self._proof(name)):
            return None
        with self._lock:
            return self._held.pop(name, (0, []))[1]

    def _expire(self) -> None:
        while True:
            time.sleep(TRIM_SECONDS)
            with self._lock:
                now = time.monotonic()
                self._held = {name: held for name, held in self._held.items() if held[0] > now}
            if self._local:
                self._local.segments.trim()

    def _connect(self, name: bytes, endpoint: str) -> Peer:
        if self._local:
            with suppress(ConnectionError):
                return LocalPeer(name, self._populate)
        return TcpPeer(self._tcp, endpoint)

    def _pull(self, name: bytes, endpoint: str) -> None:
        wanted = self._peers[name]
        gone = suppress(Empty, ConnectionError, TimeoutError)
        with gone, closing(self._connect(name, endpoint)) as peer:
            while True:
                request, then = wanted.get(timeout=4 * FETCH_TIMEOUT_SECONDS)
                if frames := peer.fetch(request):
                    then(frames)
                del frames, then  # or they are kept while this thread waits
        with self._lock:
            del self._peers[name]
