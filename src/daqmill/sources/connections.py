"""Byte streams that can be read only once: pipes, devices and TCP connections."""

import errno
import fcntl
import logging
import os
import select
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from daqmill.errors import RunError
from daqmill.sources.address import Address

_log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.2
_CONNECT_SECONDS = 5
_PIPE_BYTES = 1 << 20
# A peer that loses power sends no goodbye. These find that out within about 15 s.
_KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 5}


class Connection(Protocol):
    """One that has to be connected says in an attribute `trouble` why it is not."""

    def receive(self, into: memoryview, seconds: float) -> int | None:
        """How many bytes came within `seconds`: None if none, and 0 if the stream has ended.

        Raises OSError if it broke. Either way, after `drop` it waits for a new stream.
        """

    def drop(self) -> None: ...

    def close(self) -> None: ...


def ready(descriptor: int, seconds: float, event: int = select.POLLIN) -> bool:
    poller = select.poll()
    poller.register(descriptor, event)
    return bool(poller.poll(seconds * 1000))


class Pipe:
    """A named pipe or a character device."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None
        try:
            self._open()
        except OSError as error:
            raise RunError(f"{path}: {error.strerror}") from None

    def _open(self) -> None:
        self._descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        with suppress(OSError, AttributeError):
            fcntl.fcntl(self._descriptor, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    def receive(self, into: memoryview, seconds: float) -> int | None:
        if self._descriptor is None:
            time.sleep(seconds)
            with suppress(OSError):  # a device may be unplugged for a while
                self._open()
        elif ready(self._descriptor, seconds):
            with suppress(BlockingIOError):
                return os.readv(self._descriptor, [into])
        return None

    def drop(self) -> None:
        # A pipe that is without a reader, however briefly, would kill its next writer.
        old, self._descriptor = self._descriptor, None
        if self._path.is_fifo():
            with suppress(OSError):
                self._open()
        if old is not None:
            os.close(old)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


class _Tcp:
    connection: socket.socket | None = None
    trouble = ""

    def _connect(self, seconds: float) -> socket.socket | None:
        raise NotImplementedError

    def receive(self, into: memoryview, seconds: float) -> int | None:
        if self.connection is None:
            self.connection = connection = self._connect(seconds)
            if connection is not None:
                self.trouble = ""
                connection.setblocking(False)
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                for name, value in _KEEPALIVE.items():
                    if hasattr(socket, name):
                        connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        elif ready(self.connection.fileno(), seconds):
            with suppress(BlockingIOError):
                return self.connection.recv_into(into)
        return None

    def drop(self) -> None:
        if self.connection is not None:
            self.connection.close()
            self.connection = None


class TcpServer(_Tcp):
    """Serves one sender at a time; the next waits its turn."""

    def __init__(self, address: Address) -> None:
        self._listener = address.bind(socket.SOCK_STREAM)
        self._listener.setblocking(False)
        self.trouble = "no sender has connected"

    def _connect(self, seconds: float) -> socket.socket | None:
        if ready(self._listener.fileno(), seconds):
            with suppress(OSError):
                return self._listener.accept()[0]
        return None

    def close(self) -> None:
        self.drop()
        self._listener.close()


class TcpClient(_Tcp):
    """Keeps trying until its server is there."""

    def __init__(self, address: Address) -> None:
        self._address, self._places = address, address.resolve(socket.SOCK_STREAM)
        self._attempt: socket.socket | None = None
        self._began, self._failures = -_RETRY_SECONDS, 0
        self.trouble = "cannot be reached: no answer"

    def _connect(self, seconds: float) -> socket.socket | None:
        code = errno.EINPROGRESS
        if self._attempt is None:
            if time.monotonic() < self._began + _RETRY_SECONDS:
                time.sleep(seconds)
                return None
            family, place = self._places[self._failures % len(self._places)]
            self._attempt, self._began = socket.socket(family), time.monotonic()
            self._attempt.setblocking(False)
            code = self._attempt.connect_ex(place)
        attempt = self._attempt
        if code == errno.EINPROGRESS:
            if ready(attempt.fileno(), seconds, select.POLLOUT):
                code = attempt.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            elif time.monotonic() < self._began + _CONNECT_SECONDS:
                return None
            else:
                code = errno.ETIMEDOUT
        self._attempt = None
        if code == 0:
            self._failures = 0
            return attempt
        attempt.close()
        self._failures, self.trouble = self._failures + 1, f"cannot be reached: {os.strerror(code)}"
        if self._failures == len(self._places):
            _log.warning("%s: %s; trying on", self._address, os.strerror(code))
        return None

    def close(self) -> None:
        self.drop()
        if self._attempt is not None:
            self._attempt.close()
