"""The client of an MBS transport server or stream server."""

import struct
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from daqmill.data.kernel import U8
from daqmill.errors import RunError
from daqmill.formats.lmd.events import HEADER_BYTES, ORDER_MARK_AT
from daqmill.rows import MAX_FRAGMENT_BYTES
from daqmill.sources.address import Address
from daqmill.sources.connections import TcpClient
from daqmill.sources.holder import Session
from daqmill.sources.ring import RingFile

# The ports, the requests and the sizes below are fixed by MBS.
TRANSPORT_PORT, STREAM_PORT = 6000, 6002
GET_EVENTS, CLOSE = (word.ljust(12, b"\0") for word in (b"GETEVT", b"CLOSE"))
GREETING_BYTES = 16
# In place of its number of streams, ucesb sends this mark above a port that also serves its data.
_PORT_MAP_MARK = 0x5054


def is_stream_server(address: Address) -> bool:
    """A stream server sends only what it is asked for, and so leaves events out."""
    return address.scheme == "mbss" or (address.scheme == "mbs" and address.port == STREAM_PORT)


class Greeting(NamedTuple):
    """The first words of an MBS server."""

    mark: int  # 1 from any MBS server
    max_bytes: int  # the size of its largest buffer; negative if it does not serve this client
    buffers_per_stream: int
    streams: int  # 0 if the sizes of its buffers vary

    @classmethod
    def parse(cls, greeting: bytes) -> Self:
        return cls(*struct.unpack("<IiiI" if greeting[0] else ">IiiI", greeting))

    @property
    def buffer_bytes(self) -> int:
        """The size at which every buffer is sent, or 0 if their sizes vary."""
        return max(self.max_bytes, 0) if self.streams else 0

    @property
    def data_port(self) -> int:
        """The port that ucesb's port map names, or 0."""
        return self.streams & 0xFFFF if self.streams >> 16 == _PORT_MAP_MARK else 0


@dataclass
class _Progress:
    """Where in the server's greeting and buffers the bytes so far have ended."""

    header: str = ""  # in hex, as much of the greeting or of a buffer's header as has come
    buffer_bytes: int = 0  # the size of every buffer, or 0 if their sizes vary
    buffers_per_request: int = 0  # 0 until the server has accepted this client
    buffers: int = 0  # how many buffers have begun
    left_bytes: int = 0  # what is still to come of the current buffer
    dismissed: bool = False  # the server has said that nothing follows the current buffer
    data_port: int = 0  # the port to which the server has sent this client on


class MbsClient(TcpClient):
    """A connection to an MBS server, which sends a greeting and then buffers.

    All of these go to the decoder as they are. The client only follows their headers, to know when
    to ask a stream server for more, and when a server has dismissed it or sent it to another port.
    """

    def __init__(self, address: Address, session: Session) -> None:
        super().__init__(address, session)
        self._progress, self._named_targets = _Progress(), self._targets

    @property
    def problem(self) -> str:
        accepted = self._progress.buffers_per_request > 0
        return super().problem or ("" if accepted else "the server takes no client")

    def receive(self, into: RingFile, seconds: float) -> int | None:
        if self._progress.dismissed and not self._progress.left_bytes:
            return 0
        return super().receive(into, seconds)

    def follow(self, data: U8, state: Any) -> Any:
        now = self._progress = _Progress(*state or ())
        at = 0
        while at < len(data) and (now.left_bytes or not now.dismissed):
            if now.left_bytes:
                count = min(now.left_bytes, len(data) - at)
                now.left_bytes -= count
            else:
                size = HEADER_BYTES if now.buffers_per_request else GREETING_BYTES
                count = size - len(now.header) // 2
                now.header += data[at : at + count].tobytes().hex()
                if len(now.header) == 2 * size:
                    header, now.header = bytes.fromhex(now.header), ""
                    (self._begin_buffer if now.buffers_per_request else self._greet)(header)
            at += count
        # A successor cannot know whether this request was sent. Asking twice does no harm.
        between_buffers = now.buffers_per_request and not (now.left_bytes or now.header)
        if between_buffers and not now.dismissed and now.buffers % now.buffers_per_request == 0:
            self._request(GET_EVENTS)
        return list(vars(now).values())

    def _greet(self, words: bytes) -> None:
        now, greeting = self._progress, Greeting.parse(words)
        if greeting.mark == 1 and greeting.max_bytes < 0:
            # The server has no data yet, has too many clients, or serves only on its data port.
            now.dismissed, now.data_port = True, greeting.data_port
        elif greeting.mark != 1 or (
            greeting.streams and not HEADER_BYTES <= greeting.max_bytes <= MAX_FRAGMENT_BYTES
        ):
            raise RunError(
                f"{self._address}: this is not an MBS server; for bare LMD data, use tcp://"
            )
        else:
            now.buffer_bytes = greeting.buffer_bytes
            now.buffers_per_request = max(greeting.buffers_per_stream, 1) if greeting.streams else 1

    def _begin_buffer(self, header: bytes) -> None:
        # ucesb may send its buffers in another byte order than its greeting.
        now, order = self._progress, ">" if header[ORDER_MARK_AT + 3] else "<"
        elements, used_words = struct.unpack(f"{order}16xi20xI4x", header)
        now.left_bytes = now.buffer_bytes - HEADER_BYTES if now.buffer_bytes else 2 * used_words
        now.buffers, now.dismissed = now.buffers + 1, bool(now.buffer_bytes) and elements < 0

    def _request(self, request: bytes) -> None:
        """Only a stream server takes requests."""
        if self._socket is not None and is_stream_server(self._address):
            with suppress(OSError):  # The next read finds out that the connection is broken.
                self._socket.send(request)

    def drop(self) -> None:
        self._request(CLOSE)
        super().drop()
        # A data port is on the same host, and is tried first. It changes when the server restarts.
        port, named = self._progress.data_port, self._named_targets
        mapped = [(family, (host, port, *rest)) for family, (host, _, *rest) in named if port]
        self._targets = [*mapped, *named]
        self._progress = _Progress()

    def close(self) -> None:
        if not self._session.is_held:
            self._request(CLOSE)
        super().close()
