"""Front ends that send numbered LMD events over TCP or a pipe, and know how many they have sent."""

import os
import random
import socket
import threading
import time
from contextlib import ExitStack, suppress

import numpy as np

from daqmill.launch.broker import free_ports
from tools.harness.stack import wait_for

# Each event has one subevent with this many words.
WORDS = 50
_TYPE_10_1 = 0x0001000A
_MBS_GREETING = np.array([1, 2**20, 1, 0], "<u4").tobytes()


def payloads(source, numbers):
    return (numbers[:, None] * 7919 + source + np.arange(WORDS)).astype("<u4")


def _buffer(source, numbers):
    """One MBS buffer of variable length, with these events."""
    events = np.empty((len(numbers), 7 + WORDS), "<u4")
    events[:, :7] = (2 * WORDS + 10, _TYPE_10_1, 1 << 16, 0, 2 * WORDS + 2, _TYPE_10_1, source)
    events[:, 3], events[:, 7:] = numbers, payloads(source, numbers)
    header = [0, 0x00010064, 0, 0, len(numbers), 0, 0, 0, 1, 0, 2 * events.size, 0]
    return np.array(header, "<u4").tobytes() + events.tobytes()


class Senders:
    """Three front ends: a TCP client, an MBS server and the writer of a pipe.

    None of them connects a second time, so a connection that closes is an error. They send the
    same trigger numbers at `rate`, in pieces that end anywhere.
    """

    def __init__(self, directory, rate):
        self._rate, self._began, self._last = rate, time.monotonic(), None
        self._pipe, [self._port] = directory / "pipe", free_ports(1)
        self._server, self._open = socket.create_server(("127.0.0.1", 0)), ExitStack()
        os.mkfifo(self._pipe)
        self.sources = {
            "client": {"format": "lmd", "url": f"tcp://:{self._port}", "listen": True},
            "server": {"format": "lmd", "url": f"mbs://:{self._server.getsockname()[1]}"},
            "pipe": {"format": "lmd", "url": str(self._pipe)},
        }
        self.sent = [0, 0, 0]
        self._threads = [
            threading.Thread(target=self._send, args=each, daemon=True)
            for each in enumerate([self._connect, self._accept, self._open_pipe])
        ]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._last = 0
        self._server.close()
        with suppress(BrokenPipeError):
            self._open.close()

    def finish(self):
        """Stop after a common trigger number, and return it once all have sent that much."""
        self._last = self._due() + self._rate // 10
        for thread in self._threads:
            thread.join(90)
        assert self.sent == [self._last] * 3, "a front end could not send"
        return self._last

    def _due(self):
        due = int((time.monotonic() - self._began) * self._rate)
        return due if self._last is None else min(due, self._last)

    def _connect(self):
        def attempt():
            with suppress(ConnectionRefusedError):
                return socket.create_connection(("127.0.0.1", self._port))

        return self._open.enter_context(wait_for(attempt)).sendall

    def _accept(self):
        connection = self._open.enter_context(self._server.accept()[0])
        connection.sendall(_MBS_GREETING)
        return connection.sendall

    def _open_pipe(self):
        return self._open.enter_context(self._pipe.open("wb", buffering=0)).write

    def _send(self, source, connect):
        send, rng, held = connect(), random.Random(source), b""
        while self._last is None or self.sent[source] < self._last:
            time.sleep(0.02)
            due = min(self._due(), self.sent[source] + 1000)
            held += _buffer(source, np.arange(self.sent[source], due) + 1)
            cut = len(held) if due == self._last else rng.randrange(len(held))
            send(held[:cut])
            held, self.sent[source] = held[cut:], due

    def check(self, run, count):
        """Assert that the run has each event that was sent exactly once, with the right words."""
        summary, events, numbers = run.summary, run.events, np.arange(count) + 1
        assert (summary["status"], summary["events"]) == ("complete", count), summary["reasons"]
        assert np.array_equal(events.key, numbers)
        for source, name in enumerate(self.sources):
            counts = summary["sources"][name]
            assert (counts["read"], counts["built"], counts["outages"]) == (count, count, [])
            words = events.fragments.words[events.fragments.id == source][:, 0]
            assert np.array_equal(words.to_numpy(), payloads(source, numbers))
