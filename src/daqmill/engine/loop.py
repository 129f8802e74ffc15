"""The engine, which hosts any set of services in one process.

One thread runs all the state machines and nothing else, so that heartbeats and run control go on
while the tasks that the services ask for run on other threads.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import Any, TypeAlias

from daqmill.engine.service import (
    ALL,
    CONTROLLER,
    Command,
    Died,
    Event,
    Exit,
    Message,
    ModuleCall,
    PlotCall,
    Service,
    Signal,
    Task,
    Transfers,
)
from daqmill.engine.tasks import TaskThreads

# How often the engine looks for services that want a tick. The controller cuts slices this often.
_TICK_SECONDS = 0.05
# The services' clock advances by at most this much in one round of events. A longer round means
# that this process was stalled or overloaded, which must not make other services look absent.
_MAX_ROUND_SECONDS = 0.25


class Bus:
    """The way to the services of other processes. Messages may be lost on it.

    The engine hands messages to the services of its own process by reference, without the bus.
    This base class reaches nobody.
    """

    @property
    def connected(self) -> bool:
        return True

    def start(self, deliver: Callable[[Message], None], fail: Callable[[Exception], None]) -> None:
        """From now on, give each message that arrives to `deliver`, and a fatal error to `fail`."""

    def send(self, message: Message) -> None:
        """Send a message without waiting."""

    def transfers(self) -> Mapping[str, Transfers]:
        """By address, the payloads that are slow to come at this moment."""
        return {}

    def close(self) -> None:
        pass


_StatusRequest: TypeAlias = Future[dict[str, dict[str, Any]]]


class Engine:
    """The loop that gives events to the services, and carries out their instructions."""

    def __init__(self, services: Sequence[Service], bus: Bus, on_tick: Callable[[], None]) -> None:
        self._services = {service.address: service for service in services}
        self._bus, self._on_tick = bus, on_tick
        self._inbox: SimpleQueue[tuple[str, Event] | _StatusRequest | Exception] = SimpleQueue()
        self._threads = TaskThreads(lambda address, done: self._inbox.put((address, done)))
        self._exit, self._left = Exit(), False

    def signal(self, to: str, signal: Signal | Command | ModuleCall | PlotCall | Died) -> None:
        """Give a service an event. This is safe on any thread, and in a signal handler."""
        self._left |= signal is Signal.LEAVE
        self._inbox.put((to, signal))

    def status(self, timeout: float) -> dict[str, dict[str, Any]]:
        """The status of each service, by address. Call it on another thread; it may time out."""
        request: _StatusRequest = Future()
        self._inbox.put(request)
        return request.result(timeout)

    def run(self) -> Exit:
        """Go on until every service has exited. Returns the controller's exit, if it is here."""
        self._bus.start(lambda message: self._inbox.put((message.to, message)), self._inbox.put)
        now, next_tick, clock = 0.0, 0.0, time.monotonic()
        try:
            while self._services:
                if now >= next_tick:
                    next_tick = now + _TICK_SECONDS
                    self._tick(now)
                # A round takes all the events that wait, so that ticks cannot crowd them out.
                latest = now + _MAX_ROUND_SECONDS
                for _ in range(max(self._inbox.qsize(), 1)):
                    try:
                        item = self._inbox.get(timeout=max(next_tick - now, 0))
                    except Empty:
                        item = None
                    before, clock = clock, time.monotonic()
                    now = min(now + clock - before, latest)
                    if isinstance(item, tuple):
                        self._deliver(*item, now)
                    elif isinstance(item, Future):
                        item.set_result({name: s.status() for name, s in self._services.items()})
                    elif item is not None:
                        raise item
        finally:
            self._bus.close()
        return replace(self._exit, left=self._left)

    def _tick(self, now: float) -> None:
        self._on_tick()
        for address, transfers in self._bus.transfers().items():
            self._deliver(address, transfers, now)
        for address in [name for name, each in self._services.items() if each.next_tick <= now]:
            self._deliver(address, Signal.TICK, now)

    def _deliver(self, to: str, event: Event, now: float) -> None:
        for address in list(self._services) if to == ALL else [to]:
            if address not in self._services:
                continue
            for instruction in self._services[address].handle(event, now):
                if isinstance(instruction, Message):
                    self._send(instruction)
                elif isinstance(instruction, Task):
                    self._threads.submit(address, instruction)
                else:
                    self._services.pop(address, None)
                    self._exit = instruction if instruction.status else self._exit
                    if address == CONTROLLER:
                        self._inbox.put((ALL, Signal.LEAVE))

    def _send(self, message: Message) -> None:
        if message.to == ALL or message.to in self._services:
            self._inbox.put((message.to, message))
        if message.to not in self._services:
            self._bus.send(message)
