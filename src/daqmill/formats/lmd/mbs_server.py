"""An MBS stream server, which shows a sample of the events to Go4, mbsprint and the like."""

import queue
import socket
import struct
import threading
import time
from contextlib import suppress
from dataclasses import replace
from itertools import count
from multiprocessing.connection import wait
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import AfterValidator, Field

from daqmill.data.batch import Batch
from daqmill.formats.lmd.events import HEADER_BYTES, VARIABLE_BUFFER
from daqmill.formats.lmd.mbs_client import GET_EVENTS, STREAM_PORT
from daqmill.formats.lmd.output import LmdEncoder
from daqmill.outputs.raw import RawOutput
from daqmill.outputs.selection import selected
from daqmill.outputs.sink import RunInfo, Sink
from daqmill.rows import MAX_FRAGMENT_BYTES
from daqmill.sources.address import parse
from daqmill.units import Size

# Each client costs a thread and a queue, so their number is limited.
MAX_CLIENTS = 16
_PORTS = {"mbs": STREAM_PORT, "mbss": STREAM_PORT}
# A short queue keeps what a slow client sees recent.
_QUEUED_BUFFERS = 4
# While a client waits for events, its thread looks this often whether it has gone.
_LOOK_SECONDS = 0.2
# ucesb refuses a server whose largest buffer is not a multiple of this.
_BUFFER_STEP_BYTES = 1024
# After `accept` fails, this pause keeps the thread from spinning.
_ACCEPT_RETRY_SECONDS = 0.05


class MbsOutput(RawOutput):
    """This output is an MBS stream server, which shows a sample of the events to Go4,
    ucesb or `mbsprint`."""

    url: Annotated[str, AfterValidator(lambda url: str(parse(url, _PORTS)))] = "mbs://127.0.0.1"
    """The address to listen at. The protocol has no password, so everyone who can reach the address
    sees the events."""
    buffer: Annotated[Size, Field(ge=1024, le=MAX_FRAGMENT_BYTES)] = 1 << 20
    """The most data that a client gets for one request. Larger events are not shown."""

    def open(self, name: str, collections: list[str], run: RunInfo, state: Any) -> Sink:
        return _StreamServer(self, collections, run)


class _Sample(NamedTuple):
    """The events of one buffer."""

    events: bytes
    elements: int

    def buffer(self, number: int) -> bytes:
        """A variable buffer. Both of its lengths are the used one, as ucesb demands."""
        used, now = len(self.events) // 2, int(time.time())
        words = (used, VARIABLE_BUFFER, 0, number % 2**32, self.elements, 0, now, 0, 1, 0, used, 0)
        return struct.pack("=12I", *words) + self.events


def _asks_for_events(client: socket.socket) -> bool:
    """Wait for the client's next request. Anything but a request for events ends its session."""
    return client.recv(len(GET_EVENTS), socket.MSG_WAITALL)[:7] == GET_EVENTS[:7]


def _next_sample(client: socket.socket, samples: queue.Queue[_Sample]) -> _Sample | None:
    """Wait for a request and then for events. Returns None if the client leaves.

    Go4's event API crashes on an empty buffer, so nothing is sent during a pause. It repeats its
    request after each timeout, and one buffer answers all of those.
    """
    while _asks_for_events(client):
        while not wait([client], 0):
            with suppress(queue.Empty):
                return samples.get(timeout=_LOOK_SECONDS)
    return None


class _StreamServer:
    """The sink that serves the clients. Each has a thread and a queue, so the run never waits."""

    def __init__(self, output: MbsOutput, collections: list[str], run: RunInfo) -> None:
        self._output, self._collections = output, collections
        self._encoder, self._triggers = LmdEncoder(run), run.triggers
        self._clients: dict[socket.socket, queue.Queue[_Sample]] = {}
        self._listener = parse(output.url, _PORTS).bind(socket.SOCK_STREAM)
        self._closed = False
        threading.Thread(target=self._accept, name="mbs-server", daemon=True).start()

    def prepare(self, batch: Batch) -> _Sample | None:
        if all(waiting.full() for waiting in list(self._clients.values())):
            return None
        table = batch.tables[self._output.level]
        kept = {n: table.collections[n] for n in self._collections if n in table.collections}
        table = replace(table, collections=kept)
        sizes, room = 4 * self._encoder.sizes(table), self._output.buffer - HEADER_BYTES
        shown = np.flatnonzero(
            selected(table, self._output.select, self._triggers) & (sizes <= room)
        )
        shown = shown[: np.searchsorted(np.cumsum(sizes[shown]), room, "right")]
        if not len(shown):
            return None
        return _Sample(b"".join(self._encoder.encode(table[shown])), len(shown))

    def write(self, prepared: _Sample | None) -> None:
        if prepared is None:
            return
        for waiting in list(self._clients.values()):
            with suppress(queue.Full):
                waiting.put_nowait(prepared)

    def _accept(self) -> None:
        while not self._closed:
            try:
                client = self._listener.accept()[0]
            except OSError:
                time.sleep(_ACCEPT_RETRY_SECONDS)
                continue
            if len(self._clients) >= MAX_CLIENTS or self._closed:
                client.close()
                continue
            self._clients[client] = queue.Queue(_QUEUED_BUFFERS)
            threading.Thread(None, self._serve, "mbs-client", (client,), daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with client, suppress(OSError):
            client.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            # This greeting announces buffers of varying length, one for each request.
            largest = self._output.buffer + -self._output.buffer % _BUFFER_STEP_BYTES
            client.sendall(struct.pack("=4I", 1, largest, 1, 0))
            for number in count(1):
                if (sample := _next_sample(client, self._clients[client])) is None:
                    break
                client.sendall(sample.buffer(number))
        del self._clients[client]

    def finish(self) -> None:
        pass

    def sync(self) -> Any:
        return None

    def settle(self) -> None:
        pass

    def close(self) -> None:
        self._closed = True
        # Shutting down wakes a thread that waits in `accept` or `recv`; closing would not.
        for connection in (self._listener, *list(self._clients)):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self._listener.close()
