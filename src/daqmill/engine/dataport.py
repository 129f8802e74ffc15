"""Payloads beside the broker: the sender holds the frames, and the receiver fetches them."""

import hmac
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from daqmill.engine.rdma_transport import open_rdma_port
from daqmill.engine.segments import TRIM_SECONDS
from daqmill.engine.tcp_transport import TcpPeer, TcpPort
from daqmill.engine.transports import (
    FETCH_TIMEOUT_SECONDS,
    IDLE_SECONDS,
    LocalPeer,
    LocalPort,
    Peer,
)
from daqmill.wire.codec import Frame
from daqmill.wire.messages_pb2 import Envelope, Payload, Unreachable

log = logging.getLogger(__name__)

# A payload's id is random, and so long that it cannot be guessed.
_ID_BYTES = 16
# Payloads count as arriving while bytes have come from their sender within this time.
_FLOWING_SECONDS = 1
# A port is unreachable if it still offers payloads this long after its bytes have stopped, and
# those cannot be fetched. A process that has died makes no such offers.
_UNREACHABLE_AFTER_SECONDS = 1
# An unreachable port is tried this often.
_PROBE_SECONDS = 0.5
# It is forgotten when it has offered nothing for this long, because its process may be gone.
_FORGET_SECONDS = 30


@dataclass
class _HeldPayload:
    """The frames that wait for one receiver to fetch them."""

    to: str
    frames: Sequence[Frame]  # empty once they are taken
    until: float


class _Fetch(NamedTuple):
    """A payload that a service of this process waits for."""

    to: str
    envelope: Envelope
    then: Callable[[list[Frame]], None]
    offered: float


@dataclass
class _RemotePort:
    """The data port of another process, and the payloads that are to be fetched from it."""

    name: bytes
    endpoint: str
    news: threading.Condition
    wanted: deque[_Fetch] = field(default_factory=deque)  # the first is the one in hand
    heard: float = 0.0  # when bytes last came, or were first asked for
    began: float | None = None  # when the first bytes of the payload in hand came over a network
    failed: float | None = None  # when it was last heard before the present failures
    logged: _Fetch | None = None  # the fetch with which the log has named those failures
    unreachable: tuple[_Fetch, Unreachable] | None = None  # with the last fetch that it cost

    def note_progress(self) -> None:
        self.heard = time.monotonic()
        self.began = self.began or self.heard


class DataPort:
    """Holds the payloads that this process has sent, and fetches those that others hold."""

    def __init__(
        self, host: str, port: int, secret: bytes, shares: bool, populate: bool, rdma: bool = False
    ) -> None:
        """With `shares`, peers on this host use shared memory. For `populate`, see `mapped`."""
        self._host, self._secret, self._populate = host, secret, populate
        self._name = os.urandom(_ID_BYTES)
        self._rdma = open_rdma_port(host) if rdma else None
        self._tcp = TcpPort(host, port, self._name, self._take, self._start, self._rdma)
        self._local = LocalPort(self._name, self._take, self._start) if shares else None
        self._held: dict[bytes, _HeldPayload] = {}  # in the order of their offers
        self._remotes: dict[bytes, _RemotePort] = {}
        self._lock = threading.Lock()

    def start(self, fail: Callable[[Exception], None]) -> None:
        self._fail = fail
        self._start(self._expire)
        self._start(self._tcp.serve)
        if self._local:
            self._start(self._local.serve)

    def offer(self, to: str, payload: Payload, frames: Sequence[Frame]) -> None:
        """Hold `frames` for one fetch, and say in `payload` where."""
        payload.endpoint, payload.port = self._tcp.endpoint, self._name
        until = time.monotonic() + FETCH_TIMEOUT_SECONDS
        with self._lock:
            self._held[payload.id] = _HeldPayload(to, frames, until)

    def fetch(self, to: str, envelope: Envelope, then: Callable[[list[Frame]], None]) -> None:
        """Call `then` with the frames of the envelope's payload if they arrive whole.

        A dead peer holds up no other, not even its successor at the same endpoint.
        """
        payload, now = envelope.payload, time.monotonic()
        with self._lock:
            if (remote := self._remotes.get(payload.port)) is None:
                remote = _RemotePort(
                    payload.port, payload.endpoint, threading.Condition(self._lock)
                )
                self._remotes[payload.port] = remote
                self._start(self._pull, remote)
            if not remote.wanted and remote.failed is None:
                remote.heard = now
            remote.wanted.append(_Fetch(to, envelope, then, now))
            remote.news.notify()

    def arriving(self, offered_before: float) -> list[tuple[str, Envelope]]:
        """The receivers and envelopes of the payloads that are on their way, or next in line."""
        since = time.monotonic() - _FLOWING_SECONDS
        with self._lock:
            flowing = [remote for remote in self._remotes.values() if remote.heard > since]
            fetches = [fetch for remote in flowing for fetch in remote.wanted]
        return [(each.to, each.envelope) for each in fetches if each.offered < offered_before]

    def unreachable(self) -> list[tuple[str, Unreachable]]:
        """The data ports that cannot be reached, each with the receiver that needs it."""
        with self._lock:
            found = [remote.unreachable for remote in self._remotes.values()]
        return [(fetch.to, report) for fetch, report in filter(None, found)]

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
            if (held := self._held.get(name)) is None:
                return []
            frames, held.frames = held.frames, []
            return frames

    def _expire(self) -> None:
        while True:
            time.sleep(TRIM_SECONDS)
            self._drop_old_payloads(time.monotonic())
            if self._local:
                self._local.segments.trim()
            if self._rdma:
                self._rdma.outgoing.trim()
                self._rdma.incoming.trim()

    def _drop_old_payloads(self, now: float) -> None:
        """A payload is kept while its receiver still reads an earlier one, however slowly."""
        being_sent, busy = {request[:_ID_BYTES] for request in self._tcp.answering.copy()}, set()
        with self._lock:
            for name, held in self._held.items():
                if name in being_sent:
                    busy.add(held.to)
                if held.to in busy:
                    held.until = now + FETCH_TIMEOUT_SECONDS
            self._held = {name: held for name, held in self._held.items() if held.until > now}

    def _connect(self, remote: _RemotePort) -> Peer:
        if self._local:
            with suppress(ConnectionError):
                return LocalPeer(remote.name, self._populate)
        return TcpPeer(remote.name, remote.endpoint, remote.note_progress, self._rdma)

    def _pull(self, remote: _RemotePort) -> None:
        while self._is_needed(remote):
            try:
                with closing(self._connect(remote)) as peer:
                    if remote.wanted:
                        while self._fetch_next(remote, peer):
                            self._note_success(remote)
                    else:  # It was a probe.
                        self._note_success(remote)
            except OSError as error:
                self._note_failure(remote, error)

    def _is_needed(self, remote: _RemotePort) -> bool:
        """Wait until there is a reason to connect, and forget the port if none comes."""
        with self._lock:
            if remote.failed is not None:
                seconds = _PROBE_SECONDS if remote.unreachable else _FORGET_SECONDS
                remote.news.wait_for(lambda: remote.wanted, seconds)
            since = time.monotonic() - _FORGET_SECONDS
            if remote.wanted or (remote.unreachable and remote.unreachable[0].offered > since):
                return True
            del self._remotes[remote.name]
            return False

    def _fetch_next(self, remote: _RemotePort, peer: Peer) -> bool:
        with self._lock:
            if not remote.news.wait_for(lambda: remote.wanted, IDLE_SECONDS):
                return False
            fetch = remote.wanted[0]
        payload, remote.began = fetch.envelope.payload, None
        if frames := peer.fetch(payload.id + self._proof(payload.id)):
            payload.seconds = remote.heard - (remote.began or remote.heard)
            fetch.then(frames)
        with self._lock:
            remote.note_progress()
            remote.wanted.popleft()
        return True

    def _note_success(self, remote: _RemotePort) -> None:
        if fetch := remote.logged:
            log.info("%s reaches the data port of %s again", fetch.to, fetch.envelope.sender)
        remote.failed = remote.unreachable = remote.logged = None

    def _note_failure(self, remote: _RemotePort, error: OSError) -> None:
        """Give up all that is wanted from the port. The controller assigns those slices again."""
        with self._lock:
            last = remote.wanted[-1] if remote.wanted else None
            remote.wanted.clear()
        if remote.failed is None:
            remote.failed = remote.heard
        if last is None:
            return
        sender = last.envelope.sender
        text = (
            f"{last.to} on {self._host} cannot reach the data port of {sender} at "
            f"{remote.endpoint}: {_explain(error)}"
        )
        if last.offered > remote.failed + _UNREACHABLE_AFTER_SECONDS:
            remote.unreachable = last, Unreachable(sender=sender, text=text)
        # A process that has died closes its connections, and its supervisor reports that.
        if remote.logged is None and (remote.unreachable or not isinstance(error, ConnectionError)):
            remote.logged = last
            log.warning("%s", text)


def _explain(error: OSError) -> str:
    if isinstance(error, TimeoutError):
        return "it does not answer"
    if isinstance(error, ConnectionError):
        return "the connection is refused or broken off"
    return str(error.strerror).lower()
