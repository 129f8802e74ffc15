"""Streams of bytes that can be read only once: pipes, devices and TCP connections."""

import errno
import fcntl
import logging
import os
import select
import socket
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import Any

from daqmill.data.kernel import U8
from daqmill.errors import RunError
from daqmill.sources.address import Address
from daqmill.sources.holder import Session
from daqmill.sources.ring import RingFile

_log = logging.getLogger(__name__)

# A client tries again this often, which finds a server promptly and is no load on it.
_RETRY_SECONDS = 0.2
# An attempt to connect is given up after this time, in which Linux has sent three requests.
_CONNECT_SECONDS = 5
# This is the largest pipe that Linux allows by default. The usual 64 KiB would hold up its writer.
_PIPE_BYTES = 1 << 20
# A peer that loses power does not close its connection. These probes notice that within 15 s.
_KEEPALIVE_IDLE_SECONDS, _KEEPALIVE_INTERVAL_SECONDS, _KEEPALIVE_PROBES = 5, 2, 5


class Connection(ABC):
    """A source of byte streams, one after another."""

    @property
    def problem(self) -> str:
        """Why no stream has begun, or "" if one has."""
        return ""

    @abstractmethod
    def receive(self, into: RingFile, seconds: float) -> int | None:
        """Wait up to `seconds` for bytes, and return how many came.

        The result is None if none came, and 0 if the stream has ended. Raises OSError if the
        stream broke. In both of the last cases, the next stream begins only after `drop`.
        """

    def follow(self, data: U8, state: Any) -> Any:
        """See the next bytes of the stream, answer them, and return the protocol's next state.

        `state` is JSON, and None at the start of a stream. An SEB that takes over a connection
        first calls this with the last recorded state, and with any bytes that came after it.
        """
        return None

    @abstractmethod
    def drop(self) -> None:
        """Let go of the stream that has ended, and wait for the next one."""

    @abstractmethod
    def close(self) -> None: ...


def _is_ready(descriptor: int, seconds: float, event: int = select.POLLIN) -> bool:
    poller = select.poll()
    poller.register(descriptor, event)
    return bool(poller.poll(seconds * 1000))


def _open_for_reading(path: Path) -> int:
    try:
        return os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError as error:
        raise RunError(f"{path}: {error.strerror}") from None


class NamedPipe(Connection):
    """A named pipe. A stream ends when its last writer closes the pipe."""

    def __init__(self, path: Path, session: Session) -> None:
        self._path, self._session = path, session
        self._has_begun = False  # the current stream has given bytes
        inherited = session.inherit("pipe")
        self._descriptor = self._open() if inherited is None else inherited

    def _open(self) -> int:
        descriptor = _open_for_reading(self._path)
        with suppress(OSError):  # The user's limit may be lower, which only costs speed.
            fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self._session.hold(pipe=descriptor)
        return descriptor

    def receive(self, into: RingFile, seconds: float) -> int | None:
        if self._descriptor < 0:
            time.sleep(seconds)
            self.drop()
        # A pipe without a writer reads as ended even before the first one comes, so this waits to
        # be told. But a pipe that was opened after its writer left is never told of the end.
        elif _is_ready(self._descriptor, seconds) or self._has_begun:
            with suppress(BlockingIOError):
                return into.splice_from(self._descriptor)
        return None

    def follow(self, data: U8, state: Any) -> Any:
        self._has_begun = bool(state or len(data))
        return self._has_begun

    def drop(self) -> None:
        # The pipe is opened again before it is closed. Without a reader, it would kill a writer.
        old, self._descriptor, self._has_begun = self._descriptor, -1, False
        with suppress(RunError):  # Its writer may remove the pipe, and make it again later.
            self._descriptor = self._open()
        if old >= 0:
            os.close(old)

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1


class Device(Connection):
    """A character device. It is not held for a successor, since it cannot make its sender wait."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = _open_for_reading(path)

    def receive(self, into: RingFile, seconds: float) -> int | None:
        if self._descriptor is None:
            time.sleep(seconds)
            with suppress(RunError):  # A device may be unplugged for a while.
                self._descriptor = _open_for_reading(self._path)
        elif _is_ready(self._descriptor, seconds):
            with suppress(BlockingIOError):
                return into.read_from(self._descriptor)
        return None

    def drop(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def close(self) -> None:
        self.drop()


class _TcpConnection(Connection):
    """What a TCP server and a TCP client share: the reading of an established connection."""

    def __init__(self, session: Session, problem: str) -> None:
        self._session = session
        self._socket = session.inherit_socket("connection")
        self._problem = "" if self._socket else problem

    @property
    def problem(self) -> str:
        return self._problem

    @abstractmethod
    def _connect(self, seconds: float) -> None:
        """Work on the next connection for up to `seconds`, and call `_use` if there is one."""

    @abstractmethod
    def _hold(self) -> None:
        """Give the sockets that are open now to the session."""

    def _use(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_IDLE_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _KEEPALIVE_INTERVAL_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _KEEPALIVE_PROBES)
        self._socket, self._problem = connection, ""

    def receive(self, into: RingFile, seconds: float) -> int | None:
        if self._socket is None:
            self._connect(seconds)
        elif not seconds or _is_ready(self._socket.fileno(), seconds):
            with suppress(BlockingIOError):
                return into.receive_from(self._socket.fileno())
        return None

    def drop(self) -> None:
        self._close_connection()
        self._hold()

    def _close_connection(self) -> None:
        if self._socket is not None:
            self._socket.close()
            self._socket = None


class TcpServer(_TcpConnection):
    """A listening socket. It serves one sender at a time, while the next one waits its turn."""

    def __init__(self, address: Address, session: Session) -> None:
        super().__init__(session, "no sender has connected")
        self._listener = session.inherit_socket("listener") or address.bind(socket.SOCK_STREAM)
        self._listener.setblocking(False)
        self._hold()

    def _hold(self) -> None:
        self._session.hold(listener=self._listener, connection=self._socket)

    def _connect(self, seconds: float) -> None:
        if _is_ready(self._listener.fileno(), seconds):
            # A connection dies with this process until it is held. If the process dies in that
            # moment, its successor must not believe that it continues without a loss.
            self._session.release()
            with suppress(OSError):  # The sender may have given up meanwhile.
                self._use(self._listener.accept()[0])
            self._hold()

    def close(self) -> None:
        self._close_connection()
        self._listener.close()


class TcpClient(_TcpConnection):
    """A connection to a server. It keeps trying until the server is there."""

    def __init__(self, address: Address, session: Session) -> None:
        super().__init__(session, "cannot be reached: no answer")
        self._address, self._targets = address, address.resolve(socket.SOCK_STREAM)
        self._attempt = session.inherit_socket("attempt")
        self._began = time.monotonic() if self._attempt else -_RETRY_SECONDS
        self._failures = 0
        self._hold()

    def _hold(self) -> None:
        self._session.hold(attempt=self._attempt, connection=self._socket)

    def _connect(self, seconds: float) -> None:
        code = errno.EINPROGRESS
        if self._attempt is None:
            if time.monotonic() < self._began + _RETRY_SECONDS:
                time.sleep(seconds)
                return
            family, target = self._targets[self._failures % len(self._targets)]
            self._attempt, self._began = socket.socket(family), time.monotonic()
            self._attempt.setblocking(False)
            self._hold()  # The server may send as soon as the connection stands.
            code = self._attempt.connect_ex(target)
        attempt = self._attempt
        if code == errno.EINPROGRESS:
            if _is_ready(attempt.fileno(), seconds, select.POLLOUT):
                code = attempt.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            elif time.monotonic() < self._began + _CONNECT_SECONDS:
                return
            else:
                code = errno.ETIMEDOUT
        self._attempt = None
        if code == 0:
            self._failures = 0
            self._use(attempt)
        else:
            attempt.close()
            self._failures += 1
            self._problem = f"cannot be reached: {os.strerror(code)}"
            if self._failures == len(self._targets):
                _log.warning("%s: %s; daqmill keeps trying", self._address, os.strerror(code))
        self._hold()

    def close(self) -> None:
        self._close_connection()
        if self._attempt is not None:
            self._attempt.close()
