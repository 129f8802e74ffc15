"""A board on loopback, behind a network that drops, repeats and reorders datagrams."""

import random
import select
import socket
import struct
import threading
from collections.abc import Container
from contextlib import suppress

from daqmill_roc import protocol as p

HITS = p.MAX_MESSAGES - 1


def packet(number: int) -> bytes:
    """Epoch `number`, and in it a hit every 60 ns; hit `i` has channel `i % 128`."""
    hits = (p.HIT << 45 | 60 * i << 23 | i % 128 << 16 | number % 4096 << 3 for i in range(HITS))
    words = (p.EPOCH << 45 | number << 8, *hits)
    return b"".join(word.to_bytes(p.MESSAGE_BYTES) for word in words)


class Board:
    """A simulated board.

    `trouble` is the chance of each mishap for a datagram. The packets in `never` never arrive.
    """

    def __init__(
        self,
        packets: int,
        trouble: float = 0.05,
        never: Container[int] = (),
        ports: tuple[int, int] = (0, 0),
    ) -> None:
        self._packets, self._trouble, self._never = packets, trouble, never
        self._control, self._data = (socket.socket(type=socket.SOCK_DGRAM) for _ in ports)
        self._control.bind(("127.0.0.1", ports[0]))
        self._data.bind(("127.0.0.1", ports[1]))
        self.ports = self._control.getsockname()[1], self._data.getsockname()[1]
        self.written: list[int] = []  # the registers, without repeats of a command
        self.sent = self.resent = self.tail = 0
        self._random, self._host_port, self._running = random.Random(1), 0, False
        self.off = threading.Event()

    def serve(self) -> None:
        with self._control, self._data:
            while not self.off.is_set():
                for link in select.select([self._control, self._data], [], [], 0.02)[0]:
                    datagram, sender = link.recvfrom(p.MAX_PAYLOAD)
                    if self._mishap():
                        continue
                    if link is self._control:
                        self._obey(datagram, sender)
                    elif self._running and sender[1] == self._host_port:
                        self._answer(datagram, sender)

    def _mishap(self) -> bool:
        return self._random.random() < self._trouble

    def _obey(self, datagram: bytes, sender: tuple[str, int]) -> None:
        tag, magic, command, register, value = p.CONTROL.unpack_from(datagram)
        if (tag, magic) != (p.WRITE, p.MAGIC):
            return
        if self.written[-1:] != [register]:
            self.written.append(register)
        if register == p.HOST_PORT:
            self._host_port = value
        elif register == p.START:
            self._running, self.sent = True, 0
        elif register == p.STOP:
            self._running = False
        if not self._mishap():
            self._control.sendto(p.CONTROL.pack(tag, magic, command, register, 0), sender)

    def _answer(self, datagram: bytes, sender: tuple[str, int]) -> None:
        magic, request, front, tail, count = p.REQUEST.unpack_from(datagram)
        if magic != p.MAGIC:
            return
        self.tail = tail
        asked = struct.unpack_from(f">{count}I", datagram, p.REQUEST.size)
        again = [number for number in asked if tail <= number < self.sent]
        fresh = range(self.sent, min(front, self._packets))
        self.sent, self.resent = self.sent + len(fresh), self.resent + len(again)
        numbers = [n for n in (*again, *fresh) if n not in self._never and not self._mishap()]
        numbers += [number for number in numbers if self._mishap()]
        numbers.sort(key=lambda number: number + 5 * self._mishap())
        for number in numbers:
            head = p.PACKET.pack(number, request, p.MAX_MESSAGES)
            self._data.sendto(head + packet(number), sender)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        Board(2**32, ports=(p.CONTROL_PORT, p.DATA_PORT)).serve()
