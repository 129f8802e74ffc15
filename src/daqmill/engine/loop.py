"""Hosts any set of services in one process.

One thread runs all the state machines, and nothing else, so that heartbeats and control go on
while the work that they ask for runs on other threads.
"""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any, TypeAlias

from daqmill.engine.service import (
    ALL,
    CONTROLLER,
    Command,
    Done,
    Event,
    Exit,
    Message,
    Service,
    Signal,
    Task,
)

_TICK = 0.05
# A longer gap between two events means that this process was stalled, not that others were.
_STALL = 0.25


class Bus:
    """Reaches the services of other processes. Messages may be lost.

    This base is the bus in memory, for a process that hosts every service: the engine hands
    messages to those by reference, and there is nobody else to reach.
    """

    @property
    def connected(self) -> bool:
        return True

    def start(self, deliver: Callable[[Message], None], fail: Callable[[Exception], None]) -> None:
        pass

    def send(self, message: Message) -> None:
        """Returns at once."""

    def close(self) -> None:
        pass


_Question: TypeAlias = Future[dict[str, dict[str, Any]]]


class Engine:
    def __init__(self, services: Sequence[Service], bus: Bus, on_tick: Callable[[], None]) -> None:
        self._services = {service.address: service for service in services}
        self._bus, self._on_tick = bus, on_tick
        self._inbox: SimpleQueue[tuple[str, Event] | _Question | Exception] = SimpleQueue()
        self._lanes: dict[tuple[str, str], SimpleQueue[Task]] = {}
        self._exit = Exit()

    def signal(self, to: str, signal: Signal | Command) -> None:
        """Safe on any thread, and in a signal handler."""
        self._inbox.put((to, signal))

    def status(self, timeout: float) -> dict[str, dict[str, Any]]:
        """That of each service, by address. For other threads; raises TimeoutError."""
        question: _Question = Future()
        self._inbox.put(question)
        return question.result(timeout)

    def run(self) -> Exit:
        """Until every service has exited. Returns the controller's exit, if it is hosted here."""
        self._bus.start(lambda message: self._inbox.put((message.to, message)), self._inbox.put)
        now, next_tick, clock = 0.0, 0.0, time.monotonic()
        try:
            while self._services:
                if now >= next_tick:
                    next_tick = now + _TICK
                    self._on_tick()
                    self._dispatch(ALL, Signal.TICK, now)
                try:
                    item = self._inbox.get(timeout=next_tick - now)
                except Empty:
                    item = None
                before, clock = clock, time.monotonic()
                now += min(clock - before, _STALL)
                if isinstance(item, Exception):
                    raise item
                if isinstance(item, Future):
                    item.set_result({name: s.status() for name, s in self._services.items()})
                elif item is not None:
                    self._dispatch(*item, now)
        finally:
            self._bus.close()
        return self._exit

    def _dispatch(self, to: str, event: Event, now: float) -> None:
        for address in list(self._services) if to == ALL else [to]:
            if address not in self._services:
                continue
            for instruction in self._services[address].handle(event, now):
                if isinstance(instruction, Message):
                    self._send(instruction)
                elif isinstance(instruction, Task):
                    self._lane(address, instruction.queue).put(instruction)
                else:
                    self._services.pop(address, None)
                    self._exit = instruction if instruction.status else self._exit
                    if address == CONTROLLER:
                        self.signal(ALL, Signal.LEAVE)

    def _send(self, message: Message) -> None:
        if message.to == ALL or message.to in self._services:
            self._inbox.put((message.to, message))
        if message.to not in self._services:
            self._bus.send(message)

    def _lane(self, address: str, name: str) -> SimpleQueue[Task]:
        if (address, name) not in self._lanes:
            lane = self._lanes[address, name] = SimpleQueue()
            threading.Thread(
                target=self._work, args=(address, lane), name=f"{address} {name}", daemon=True
            ).start()
        return self._lanes[address, name]

    def _work(self, address: str, lane: SimpleQueue[Task]) -> None:
        while True:
            self._inbox.put((address, perform(lane.get())))


def perform(work: Task) -> Done:
    """Signals go to the main thread, so even a KeyboardInterrupt is an error of the work itself."""
    try:
        return Done(work, work.call())
    except BaseException as error:
        return Done(work, error=error)
