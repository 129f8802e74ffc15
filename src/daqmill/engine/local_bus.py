"""The bus between the processes of one supervisor, which needs no broker.

Each process has an inbox: a pair of datagram sockets that the supervisor makes before it forks.
An inbox has no name that a stranger could reach, leaves no file behind, and keeps its messages
while its process is restarted. A small message travels in a datagram. A large one travels in shared
memory, and its datagram carries the descriptors, so it arrives even if its sender dies meanwhile.
"""

import os
import socket
import struct
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue

from daqmill.engine.loop import Bus
from daqmill.engine.segments import MAX_DESCRIPTORS, TRIM_SECONDS, Segments, borrowed
from daqmill.engine.service import ALL, TAP, Message
from daqmill.wire import codec
from daqmill.wire.messages_pb2 import Envelope, Payload

# Up to this size, copying a message through the socket is quicker than mapping it.
_MAX_INLINE_BYTES = 32 << 10
# By default, a local socket sends no more than this at once.
_MAX_DATAGRAM_BYTES = 256 << 10
# Beyond this many messages for one process, new ones are dropped, so that a process that hangs
# costs bounded memory. A slice of 1,024 sources takes a few thousand.
_MAX_WAITING_MESSAGES = 100_000
# A datagram begins with the size of the description of its frames.
_HEAD = struct.Struct("<Q")


class Inboxes:
    """The inboxes of all the processes of a supervisor."""

    def __init__(self, addresses: Sequence[Sequence[str]]) -> None:
        """`addresses` has those of each process's services."""
        self.process_of = {name: n for n, names in enumerate(addresses) for name in names}
        pairs = [socket.socketpair(type=socket.SOCK_DGRAM) for _ in addresses]
        self.readers, self.writers = [pair[0] for pair in pairs], [pair[1] for pair in pairs]

    def close(self) -> None:
        for each in (*self.readers, *self.writers):
            each.close()


class LocalBus(Bus):
    """One process's end of the bus. A process that hangs holds up only the messages to itself."""

    def __init__(self, inboxes: Inboxes, addresses: Sequence[str]) -> None:
        self._inboxes, self._own = inboxes, inboxes.process_of[addresses[0]]
        self._others = [n for n in range(len(inboxes.writers)) if n != self._own]
        self._waiting: dict[int, SimpleQueue[Message]] = {}  # by process
        self._segments = Segments()

    def start(self, deliver: Callable[[Message], None], fail: Callable[[Exception], None]) -> None:
        self._deliver, self._fail = deliver, fail
        self._inboxes.readers[self._own].settimeout(TRIM_SECONDS)
        self._repeat("receive", self._receive)

    def send(self, message: Message) -> None:
        if message.to == ALL:
            for process in self._others:
                self._enqueue(process, message)
        elif (process := self._inboxes.process_of[message.to]) != self._own:
            self._enqueue(process, message)

    def _enqueue(self, process: int, message: Message) -> None:
        if process not in self._waiting:
            waiting = self._waiting[process] = SimpleQueue()
            inbox = self._inboxes.writers[process]
            self._repeat(f"send {process}", lambda: self._write(inbox, waiting.get()))
        if self._waiting[process].qsize() < _MAX_WAITING_MESSAGES:
            self._waiting[process].put(message)

    def _repeat(self, name: str, step: Callable[[], None]) -> None:
        def run() -> None:
            try:
                while True:
                    step()
            except Exception as error:
                self._fail(error)

        threading.Thread(target=run, name=name, daemon=True).start()

    def _write(self, inbox: socket.socket, message: Message) -> None:
        frames: list[codec.Frame] = [message.to.encode(), message.envelope.SerializeToString()]
        if message.payload is not None:
            frames += codec.encode(message.payload)
        if sum(map(len, frames)) <= _MAX_INLINE_BYTES:
            inbox.send(_datagram(Payload(sizes=map(len, frames)), frames))
        else:
            with self._segments.lend(frames) as (description, descriptors):
                socket.send_fds(inbox, [_datagram(description, frames[:1])], descriptors)

    def _receive(self) -> None:
        self._segments.trim()
        inbox = self._inboxes.readers[self._own]
        with suppress(TimeoutError):
            datagram, descriptors, _, _ = socket.recv_fds(
                inbox, _MAX_DATAGRAM_BYTES, MAX_DESCRIPTORS
            )
            try:
                self._deliver(_message(datagram, descriptors))
            finally:
                for descriptor in descriptors:
                    os.close(descriptor)


def _datagram(description: Payload, frames: list[codec.Frame]) -> bytes:
    text = description.SerializeToString()
    return b"".join(codec.padded([_HEAD.pack(len(text)), text, *frames]))


def _message(datagram: bytes, descriptors: list[int]) -> Message:
    (size,) = _HEAD.unpack_from(datagram)
    description = Payload.FromString(datagram[_HEAD.size : _HEAD.size + size])
    frames = codec.split(datagram, [_HEAD.size, size, *description.sizes])[2:]
    to = bytes(frames[0]).decode()  # this frame is always in the datagram
    if descriptors:
        # Only a tap is sure to read all that it gets.
        frames = borrowed(description, descriptors, populate=to.startswith(TAP))
    envelope = Envelope.FromString(bytes(frames[1]))
    try:
        return Message(to, envelope, codec.decode(frames[2:]) if frames[2:] else None)
    except codec.Undecodable as error:
        return Message(to, envelope, failure=f"from {envelope.sender} to {to}, {error}")
