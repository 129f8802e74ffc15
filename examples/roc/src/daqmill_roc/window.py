"""The order of packets, and what to ask the board for. This module has no I/O and no clock."""

import struct
from typing import Any

from daqmill_roc.protocol import IDS, LOST_PACKET, MAGIC, PADDING, REQUEST

# A missing packet is asked for this many times, and is then counted as lost.
TRIES = 7


class Window:
    """The packets that the board may send ahead. They are numbered here without wrapping."""

    def __init__(self, size: int, retry: float) -> None:
        self._size, self._retry = size, retry
        self._tail = 0  # the next packet to hand on
        self._next = 0  # the one after the highest that came
        self._front = 0  # the board may send those below
        self._held: dict[int, Any] = {}
        self._missing: dict[int, tuple[int, float]] = {}  # how often it was asked for, and when
        self._requests, self._asked = 0, float("-inf")

    def add(self, packet_id: int, messages: Any) -> None:
        """Repeats are ignored, and so are packets that come after they were given up."""
        number = self._tail + (packet_id - self._tail) % IDS
        if number >= self._front or number in self._held:
            return
        self._missing |= dict.fromkeys(range(self._next, number), (0, float("-inf")))
        self._missing.pop(number, None)
        self._held[number], self._next = messages, max(self._next, number + 1)

    def take(self) -> list[Any]:
        """The messages of the packets that are next in order, with a marker for each lost one."""
        ready = []
        while self._tail in self._held:
            ready.append(self._held.pop(self._tail))
            self._tail += 1
        return ready

    def request(self, now: float) -> bytes | None:
        """The datagram to send now, if any."""
        resend = []
        for number, (tries, when) in list(self._missing.items()):
            if now < when + self._retry:
                continue
            if tries < TRIES:
                self._missing[number] = (tries + 1, now)
                resend.append(number)
            else:
                del self._missing[number]
                self._held[number] = LOST_PACKET
        front = self._tail + self._size
        if now >= self._asked + 2 * self._retry:
            # If the last packets were dropped, no later one will come to show it.
            resend += range(self._next, self._front)
        elif not resend and front - self._front < max(self._size // 3, 1):
            return None
        self._requests, self._asked, self._front = self._requests + 1, now, front
        head = REQUEST.pack(MAGIC, self._requests % IDS, front % IDS, self._tail % IDS, len(resend))
        return head + struct.pack(f">{len(resend)}I", *(n % IDS for n in resend)) + PADDING
