"""The client of an MBS transport or stream server. It passes on the buffers as they come."""

import struct
from contextlib import suppress

from daqmill.errors import RunError
from daqmill.rows import MAX_FRAGMENT_BYTES
from daqmill.sources.address import Address
from daqmill.sources.connections import TcpClient

TRANSPORT_PORT, STREAM_PORT = 6000, 6002
GET_EVENTS, CLOSE = (word.ljust(12, b"\0") for word in (b"GETEVT", b"CLOSE"))

_GREETING_BYTES, _HEADER_BYTES = 16, 48
_REDIRECT = 0x5054


def samples(address: Address) -> bool:
    """Whether this is a stream server, which sends only what it is asked for."""
    return address.scheme == "mbss" or (address.scheme == "mbs" and address.port == STREAM_PORT)


class MbsClient:
    def __init__(self, address: Address) -> None:
        self._address, self._tcp = address, TcpClient(address)
        self._reset()

    @property
    def trouble(self) -> str:
        return self._tcp.trouble or ("" if self._per_stream else "the server takes no client")

    def _reset(self) -> None:
        self._greeting, self._header = b"", b""
        self._order = "<"
        self._size = 0  # of every buffer, or 0 if they vary
        self._per_stream = self._buffers = self._left = 0
        self._dismissed = False

    def receive(self, into: memoryview, seconds: float) -> int | None:
        if len(self._greeting) < _GREETING_BYTES:
            piece = memoryview(bytearray(_GREETING_BYTES - len(self._greeting)))
            count = self._tcp.receive(piece, seconds)
            self._greeting += piece[: count or 0]
            if len(self._greeting) == _GREETING_BYTES:
                self._greet()
            return 0 if count == 0 else None
        if self._dismissed and not self._left:
            return 0
        count = self._tcp.receive(into[: self._left or _HEADER_BYTES - len(self._header)], seconds)
        if not count:
            return count
        if self._left:
            self._left -= count
        else:
            self._header += into[:count]
            if len(self._header) < _HEADER_BYTES:
                return count
            elements, used = struct.unpack(f"{self._order}16xi20xI4x", self._header)
            self._left = self._size - _HEADER_BYTES if self._size else 2 * used
            self._header, self._dismissed = b"", bool(self._size) and elements < 0
        if not self._left:
            self._buffers += 1
            self._ask()
        return count

    def _greet(self) -> None:
        self._order = "<" if self._greeting[0] else ">"
        mark, size, per_stream, streams = struct.unpack(f"{self._order}IiiI", self._greeting)
        if mark == 1 and streams >> 16 == _REDIRECT:
            raise RunError(f"{self._address}: its data are on port {streams & 0xFFFF}; use that")
        if mark == 1 and size < 0:  # it has no data yet, or too many clients
            self.drop()
            return
        if mark != 1 or (streams and not _HEADER_BYTES <= size <= MAX_FRAGMENT_BYTES):
            raise RunError(f"{self._address}: not an MBS server; for bare LMD data, use tcp://")
        self._size, self._per_stream = (size, max(per_stream, 1)) if streams else (0, 1)
        self._ask()

    def _ask(self) -> None:
        if samples(self._address) and self._buffers % self._per_stream == 0:
            self._send(GET_EVENTS)

    def _send(self, request: bytes) -> None:
        if self._tcp.connection is not None:
            with suppress(OSError):  # the next read finds out
                self._tcp.connection.send(request)

    def drop(self) -> None:
        if samples(self._address):
            self._send(CLOSE)
        self._tcp.drop()
        self._reset()

    def close(self) -> None:
        self.drop()
        self._tcp.close()
