"""Devices for the tests. Each appends its calls to a file, so that all processes share one list."""

import asyncio
import os
import signal
import socket
import threading
import time
from pathlib import Path
from typing import Literal

import numpy as np

from daqmill import RunError
from daqmill.modules import Host, OutPort, command


def note(host, what):
    with (host.directory / "calls").open("a") as file:
        file.write(f"{host.name} {what}\n")


class Supply:
    """A plain device without ports. `fault` is like "start raises" or "stop hangs"."""

    def __init__(
        self, host: Host, *, volts: float = 10, fault: str = "", label: str = "", file: Path = "x"
    ):
        self.host, self.fault, self.ramps = host, fault, 0
        host.publish(volts=volts, label=label, pid=os.getpid(), broken=float("nan"))

    def step(self, name, run):
        note(self.host, f"{name}{' resumed' * run.resumed}")
        self.host.publish(run=run.number, setting=run.settings["volts"])
        if self.fault == f"{name} raises":
            raise RunError("the fuse has blown")
        if self.fault == f"{name} hangs":
            threading.Event().wait()
        if self.fault == f"{name} dies" and not run.resumed:
            os.kill(os.getpid(), signal.SIGKILL)

    def configure(self, run):
        self.step("configure", run)

    def start(self, run):
        self.step("start", run)

    def stop(self, run):
        self.step("stop", run)

    @command
    def ramp(self, volts: float, way: Literal["up", "down"] = "up", why: str = ""):
        """Go to a voltage."""
        self.ramps += 1
        self.host.publish(volts=volts)
        return {"ramps": self.ramps, "volts": np.float32(volts), "why": why}

    @command
    def trip(self):
        raise OSError("no reply")

    @command
    def break_down(self):
        self.host.after(0, lambda: 1 / 0)


class Sender:
    """A device that steers a front end. It connects once, and loses what it cannot send."""

    def __init__(self, host: Host, *, port: int):
        self.host, self.port = host, port

    async def start(self, run):
        note(self.host, "start")
        self.socket, self.sent = socket.create_connection(("127.0.0.1", self.port)), 0
        self.task = asyncio.create_task(self.send())

    async def send(self):
        while True:
            self.socket.sendall(np.full(10, time.monotonic_ns(), "<u8"))
            self.sent += 10
            await asyncio.sleep(0.002)

    async def stop(self, run):
        self.task.cancel()
        self.socket.close()
        self.host.publish(sent=self.sent)
        note(self.host, "stop")


class Server:
    """A front end that listens only once it is configured, and needs its client at the start."""

    def __init__(self, host: Host, *, port: int):
        self.host, self.port = host, port

    def configure(self, run):
        self.host.sleep("500 ms")
        self.listener = socket.create_server(("127.0.0.1", self.port))

    def start(self, run):
        self.listener.setblocking(False)
        self.client, _ = self.listener.accept()
        self.client.sendall(np.arange(100, dtype="<u8"))
        note(self.host, "start")

    def stop(self, run):
        self.client.sendall(np.arange(100, 200, dtype="<u8"))
        self.client.close()
        self.listener.close()
        self.host.sleep("300 ms")


class TriggerUnit:
    """A device with a loop. It is slow to start, and takes a moment to stop."""

    def __init__(self, host: Host, *, threshold: int = 1):
        self.host, self.threshold, self.on, self.sent = host, threshold, threading.Event(), 0

    def start(self, run):
        self.host.sleep("600 ms")
        note(self.host, "start")
        self.on.set()

    def __call__(self):
        while self.on.is_set():
            self.sent += 10
            self.host.publish(sent=self.sent)
            yield {"time": np.full(10, time.monotonic_ns()), "threshold": self.threshold}
            self.host.sleep("2 ms")

    def stop(self, run):
        self.on.clear()
        note(self.host, "stop")
        self.host.sleep("600 ms")

    @command
    def level(self):
        return self.threshold


class Counter:
    """An asynchronous device, which ends by itself after `count` rows or fails there."""

    def __init__(self, out: OutPort, host: Host, *, count: int = 100, fails: bool = False):
        self.host, self.count, self.fails, self.started = host, count, fails, False

    def start(self, run):
        self.started = True
        note(self.host, "start")

    def on_ready(self, port):
        assert self.started
        port.send({"time": np.arange(self.count)})
        if self.fails:
            raise RunError("the link is down")
        self.host.finish()

    def stop(self, run):
        note(self.host, "stop")

    def close(self):
        note(self.host, "close")


def shutter(host: Host):
    """A function without ports."""
    note(host, "start")
    try:
        host.sleep(3600)
    finally:
        note(host, "stop")


class Careless:
    def start(self):
        pass


class Loader:
    @command
    def load(self, files: list[Path]):
        pass
