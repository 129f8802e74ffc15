"""Asynchronous modules, as services of the engine."""

import heapq
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from daqmill.engine.loop import Bus, Engine
from daqmill.engine.service import Event, Exit, Instruction, Signal
from daqmill.modules.host import Host
from daqmill.modules.ports import InPort, OutPort, Queue


@dataclass(eq=False)
class Callbacks:
    """Calls one module whenever it can go on. Each event only means: look at the queues."""

    next_tick = 0.0

    address: str
    create: Callable[[], Any]
    host: Host
    inputs: dict[InPort, Queue]  # those that have not ended
    outputs: dict[OutPort, Queue]
    guard: Callable[[], AbstractContextManager[None]]  # turns an exception into a failed run
    end: Callable[[], None]
    wake_at: Callable[["Callbacks", float], None] = field(init=False)
    woken: bool = False
    _module: Any = None

    def handle(self, event: Event, now: float) -> list[Instruction]:
        self.woken = False
        with self.guard():
            if not self.host.stopping:
                self._step()
        if not self.host.stopping:
            return []
        with self.guard():
            self._call("close")
        self.end()
        return [Exit()]

    def status(self) -> dict[str, Any]:
        return {port.name: len(queue.items) for port, queue in self.outputs.items()}

    def _step(self) -> None:
        """A little of everything, so that the other modules of the thread get their turn."""
        if self._module is None:
            self._module = self.create()
        timers, now = self.host.timers, time.monotonic()
        if timers and timers[0].due <= now and not self._overfull:
            timer = heapq.heappop(timers)
            if timer.period is not None:
                timer.due = max(timer.due + timer.period, now)
                heapq.heappush(timers, timer)
            timer.callback()
        for port, queue in list(self.inputs.items()):
            if queue.drained:
                del self.inputs[port]
                self._call("on_end", port)
                if not self.inputs:
                    self.host.finish()
            elif queue.items and all(output.ready for output in self.outputs):
                self.inputs[port] = self.inputs.pop(port)  # the others go first next time
                self._call("on_input", port, queue.take())
        for output in self.outputs:
            if output.ready and not self._overfull:
                self._call("on_ready", output)
        if timers and not self._overfull:
            self.wake_at(self, timers[0].due)

    @property
    def _overfull(self) -> bool:
        return any(len(q.items) > q.capacity and not q.abandoned for q in self.outputs.values())

    def _call(self, callback: str, *arguments: Any) -> None:
        if hasattr(self._module, callback) and (callback == "close" or not self.host.stopping):
            getattr(self._module, callback)(*arguments)


class SharedThread:
    """An engine for some modules, and an alarm clock that is finer than its tick."""

    def __init__(self, modules: list[Callbacks]) -> None:
        self._engine = Engine(modules, Bus(), lambda: None)
        self._alarms: dict[Callbacks, float] = {}
        self._changed, self._over = threading.Condition(), False
        for module in modules:
            module.wake_at = self._wake_at
            for queue in (*module.inputs.values(), *module.outputs.values()):
                queue.watchers.append(partial(self._wake, module))

    def run(self) -> None:
        clock = threading.Thread(target=self._ring, name="module timers", daemon=True)
        clock.start()
        try:
            self._engine.run()
        finally:
            with self._changed:
                self._over = True
                self._changed.notify()
            clock.join()

    def _wake(self, module: Callbacks) -> None:
        if not module.woken:  # one waiting event is enough
            module.woken = True
            self._engine.signal(module.address, Signal.TICK)

    def _wake_at(self, module: Callbacks, due: float) -> None:
        with self._changed:
            if self._alarms.get(module) != due:
                self._alarms[module] = due
                self._changed.notify()

    def _ring(self) -> None:
        with self._changed:
            while not self._over:
                now = time.monotonic()
                for module in [m for m, due in self._alarms.items() if due <= now]:
                    del self._alarms[module]
                    self._wake(module)
                self._changed.wait(min(self._alarms.values()) - now if self._alarms else None)
