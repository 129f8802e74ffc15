"""Modules as users write them. A `name` picks the list in `seen` that a test looks at."""

import asyncio
import threading
import zlib
from collections import defaultdict

import numpy as np

from daqmill.modules import Host, InPort, OutPort

seen = defaultdict(list)


def count(*, stop: int = 100, name: str = ""):
    record = np.zeros(1, [("number", "u4"), ("value", "u4")])
    try:
        for number in range(stop):
            record[0] = (number, 2 * number)  # the same array each time
            seen[name].append(number)
            yield record
    finally:
        seen[name].append("closed")


def pooled(host: Host, out: OutPort, *, stop: int = 100):
    for number in range(stop):
        head, body = host.buffer(4), host.buffer(4)
        head.view("u4")[0], body.view("u4")[0] = number, 2 * number
        seen["sent"].append(head.ctypes.data)
        out.send([head, body])


def relay(items: InPort):
    for item in items:
        seen["received"].append(item[0].ctypes.data)
        yield item


def inflate(packed: InPort):
    stream = zlib.decompressobj()
    for piece in packed:
        yield stream.decompress(piece)


def unwrap(datagrams: InPort):
    for gathered in datagrams:
        yield [datagram[2:] for datagram in gathered]


def give(*, rows: dict):
    yield rows


def lossy(host: Host):
    host.lost(3)
    host.gap("the cable was out")
    yield {"number": [0], "value": 0}


def idle(host: Host):
    host.sleep("1 h")
    yield


def overwrite(host: Host, out: OutPort):
    buffer = host.buffer(8)
    out.send(buffer[:0])
    buffer[0] = 1


def broken(items: InPort):
    yield items.receive()
    raise KeyError("no such channel")


def record(items: InPort):
    seen["copies"] += [int(item["number"][0]) for item in items]


def shadowed(*, timeout: int = 1):
    yield


class Pass:
    def __init__(self, items: InPort, out: OutPort, *, name: str = ""):
        self.out, self.name = out, name

    def on_input(self, port, item):
        seen[self.name].append(threading.get_ident())
        self.out.send(item)


class Tee:
    def __init__(self, items: InPort, main: OutPort, copy: OutPort):
        self.outputs = main, copy

    def on_input(self, port, item):
        for output in self.outputs:
            output.send(item)


class Merge:
    def __init__(self, left: InPort, right: InPort, out: OutPort):
        self.out = out

    def on_input(self, port, item):
        self.out.send(item)

    def on_end(self, port):
        seen["ended"].append(port.name)

    def close(self):
        self.out.send(np.array([1000, 0], "u4"))


class Clock:
    def __init__(self, host: Host, out: OutPort, *, stop: int = 100, timed: bool = True):
        self.host, self.out, self.stop, self.timed = host, out, stop, timed
        if timed:
            host.every("1 ms", self.tick)

    def on_ready(self, port):
        if not self.timed:
            self.tick()

    def tick(self):
        number = len(seen["ticks"])
        seen["ticks"].append(number)
        self.out.send(np.array([number, 2 * number], "u4"))
        if number + 1 == self.stop:
            self.host.finish()


class Waits(Pass):
    def __init__(self, items: InPort, out: OutPort):
        self.items = items

    def on_input(self, port, item):
        self.items.receive()


class Misspelt(Pass):
    def on_reddy(self, port):
        pass


def then_idle(host: Host):
    yield from count()
    yield from idle(host)


def hoard(items: InPort):
    for item in items:
        seen["held"].append(item)
    yield seen["held"]


def cancelled(*, error: str):
    yield None
    raise {"cancel": asyncio.CancelledError, "close": GeneratorExit}[error]


def send_at_the_end(host: Host, out: OutPort):
    try:
        seen["waiting"].append(True)
        host.sleep("1 h")
    finally:
        out.send(np.array([5, 0], "u4"))


class Delayed:
    def __init__(self, host: Host, out: OutPort):
        host.after("4 ms", lambda: out.send(np.array([2, 0], "u4")))
        host.after(0, lambda: out.send(np.array([1, 0], "u4")))
        host.after(0.02, host.finish)


class Polled:
    def __init__(self, host: Host, out: OutPort):
        self.host, self.calls = host, 0

    def on_ready(self, port):
        self.calls += 1
        if self.calls == 3:
            port.send(np.array([self.calls, 0], "u4"))
            self.host.finish()


class FirstOnly:
    def __init__(self, wanted: InPort, other: InPort, out: OutPort, host: Host):
        self.out, self.host = out, host

    def on_input(self, port, item):
        if port.name == "wanted":
            self.out.send(item)

    def on_end(self, port):
        self.host.finish()
