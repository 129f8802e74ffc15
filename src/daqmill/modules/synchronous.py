"""Synchronous modules: functions and generators, each on a thread of its own."""

import threading
from collections.abc import Callable
from contextlib import closing
from typing import Any

from daqmill.modules.declaration import YIELD_PORT, ModuleCode
from daqmill.modules.host import Host, Stopped
from daqmill.modules.ports import PortQueue


class SynchronousHost(Host):
    """The host of a module that has its own loop, and waits in `receive`, `send` and `sleep`."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._changed = threading.Condition()

    def run(self, module: ModuleCode) -> None:
        with self._failing_the_group():
            result = module.call(self)
            if module.generator:
                self._send_all(result)
        self._end()

    def _send_all(self, generator: Any) -> None:
        port = next(port for port in self.outputs if port.name == YIELD_PORT)
        with closing(generator):
            for item in generator:
                if item is not None:
                    port.send(item)
                elif self.stopping:
                    return

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _wait_until(self, condition: Callable[[], object], seconds: float | None) -> bool:
        if not (met := condition()):
            with self._changed:
                met = self._changed.wait_for(lambda: self.stopping or condition(), seconds)
        if self.stopping:
            raise Stopped
        return bool(met)

    def _wait_for_room(self, queue: PortQueue) -> None:
        self._wait_until(lambda: queue.room > 0, None)

    def _start_timer(self, seconds: float, callback: Callable[[], None], repeats: bool) -> None:
        raise TypeError("a synchronous module has no timers; use `sleep` in its loop")
