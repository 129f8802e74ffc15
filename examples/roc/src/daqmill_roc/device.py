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
    """A malformed packet is left out, so it is asked for again."""
    select.select([data], [], [], 0.005)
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
    def __init__(self, link: socket.socket, where: str) -> None:
        self._link, self._where, self._id = link, where, 0
        link.settimeout(0.05)

    def write(self, register: int, value: int) -> None:
        self._id += 1
        command = p.CONTROL.pack(p.WRITE, p.MAGIC, self._id, register, value) + p.PADDING
        deadline = time.monotonic() + 2
        while time.monotonic() < deadline:
            try:
                self._link.send(command)
                error = self._reply()
            except TimeoutError:
                continue
            except ConnectionRefusedError:
                time.sleep(0.05)
                continue
            if error:
                raise RunError(f"{self._where}: register {register:#x} refused with error {error}")
            return
        raise RunError(f"{self._where}: no board answers; check `address` and the cable")

    def _reply(self) -> int:
        """Console output and replies to earlier commands are passed over."""
        while True:
            reply = self._link.recv(p.MAX_PAYLOAD)
            if len(reply) >= p.CONTROL.size:
                *head, _, error = p.CONTROL.unpack_from(reply)
                if head == [p.WRITE, p.MAGIC, self._id]:
                    return int(error)
