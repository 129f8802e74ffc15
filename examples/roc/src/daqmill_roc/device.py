"""The module that reads a board."""

import select
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any

from pydantic import Field

from daqmill import Duration, RunError
from daqmill.modules import Host
from daqmill_roc import protocol as p
from daqmill_roc.window import Window

Port = Annotated[int, Field(ge=1, le=65535)]

# The module waits this long for a packet, which is short beside the time between two requests.
_POLL_SECONDS = 0.005
# A board replies within milliseconds. A command is sent again after the first of these times, and
# the board is taken to be absent after the second.
_REPLY_SECONDS, _COMMAND_SECONDS = 0.05, 2


def read_board(
    host: Host,
    *,
    address: str,
    control_port: Port = p.CONTROL_PORT,
    data_port: Port = p.DATA_PORT,
    window: Annotated[int, Field(ge=1, le=360)] = 40,
    retry: Duration = "100 ms",  # type: ignore[assignment]
) -> Iterator[list[Any] | None]:
    """Yields gather lists of messages. While a yield waits, the board gets no more credit."""
    with _connect(address, control_port) as link, _connect(address, data_port) as data:
        control = _Control(link, f"{address}:{control_port}")
        control.write(p.LOG_IN, 0)
        try:
            control.write(p.HOST_PORT, data.getsockname()[1])
            control.write(p.START, 1)
            packets = Window(window, retry / 1e12)
            while True:
                _receive(host, data, packets, 2 * window)
                if request := packets.request(time.monotonic()):
                    with suppress(ConnectionRefusedError):
                        data.send(request)
                yield packets.take() or None
        finally:
            control.write(p.STOP, 1)
            control.write(p.LOG_OUT, 1)


def _receive(host: Host, data: socket.socket, packets: Window, most: int) -> None:
    """Take up to `most` packets. A malformed one is left out, so it is asked for again."""
    select.select([data], [], [], _POLL_SECONDS)
    with suppress(BlockingIOError, ConnectionRefusedError):
        for _ in range(most):
            buffer = host.buffer(p.MAX_PAYLOAD)
            size = data.recv_into(buffer.data, 0, socket.MSG_DONTWAIT)
            packet_id, _, count = p.PACKET.unpack_from(buffer.data)
            if (end := p.PACKET.size + count * p.MESSAGE_BYTES) <= size:
                packets.add(packet_id, buffer[p.PACKET.size : end])


def _connect(address: str, port: int) -> socket.socket:
    link = socket.socket(type=socket.SOCK_DGRAM)
    try:
        link.connect((address, port))
    except OSError as error:
        link.close()
        raise RunError(f"{address}: {error.strerror}; check `address`") from None
    return link


class _Control:
    """The board's control port, through which its registers are written."""

    def __init__(self, link: socket.socket, where: str) -> None:
        self._link, self._where, self._id = link, where, 0
        link.settimeout(_REPLY_SECONDS)

    def write(self, register: int, value: int) -> None:
        self._id += 1
        command = p.CONTROL.pack(p.WRITE, p.MAGIC, self._id, register, value) + p.PADDING
        deadline = time.monotonic() + _COMMAND_SECONDS
        while time.monotonic() < deadline:
            try:
                self._link.send(command)
                error = self._reply()
            except TimeoutError:
                continue
            except ConnectionRefusedError:
                time.sleep(_REPLY_SECONDS)
                continue
            if error:
                raise RunError(f"{self._where}: register {register:#x} refused with error {error}")
            return
        raise RunError(f"{self._where}: no board answers; check `address` and the cable")

    def _reply(self) -> int:
        """The error code for the last command. Console output and older replies are skipped."""
        while True:
            reply = self._link.recv(p.MAX_PAYLOAD)
            if len(reply) >= p.CONTROL.size:
                *head, _, error = p.CONTROL.unpack_from(reply)
                if head == [p.WRITE, p.MAGIC, self._id]:
                    return int(error)
