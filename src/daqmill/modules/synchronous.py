"""Synchronous modules, which have a loop of their own on a thread of their own."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from daqmill.modules.asynchronous import AsynchronousHost
from daqmill.modules.declaration import YIELD_PORT, ModuleCode
from daqmill.modules.host import Host
from daqmill.modules.ports import PortQueue


class FunctionHost(Host):
    """The host of a function or a generator, which waits in `receive`, `send` and `sleep`."""

    def __init__(self, module: ModuleCode, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._module, self._has_begun, self._beginning = module, Future[None](), True

    def serve(self) -> None:
        """Run the module to its end, on the calling thread."""
        with self._changed:
            self._changed.wait_for(lambda: not self._held or self._must_end)
        if not self._held:
            with self._failing_the_group():
                result = self._module.call(self)
                if self._module.generator:
                    self._send_all(result, YIELD_PORT)
        self._end()

    @property
    def stopping(self) -> bool:
        # Every wait, send and yield asks this, so the first time shows that the set-up is done.
        if self._beginning:
            self._beginning = False
            self._has_begun.set_result(None)
        return self._must_end

    def begin(self, seconds: float) -> None:
        super().begin(seconds)
        self._await(self._has_begun, "start", seconds)

    def wake(self) -> None:
        self._unblock()

    def _wait_until(self, condition: Callable[[], object], seconds: float | None) -> bool:
        return self._block_until(condition, seconds)

    def _wait_for_room(self, queue: PortQueue) -> None:
        self._block_until(lambda: queue.room > 0, None)

    def _start_timer(self, seconds: float, callback: Callable[[], None], repeats: bool) -> None:
        raise TypeError("a synchronous module has no timers; use `sleep` in its loop")


class CallableHost(AsynchronousHost):
    """The host of a class whose `__call__` is its loop.

    The loop has a second thread, so that transitions, commands and timers need not wait for it.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._open_inputs.clear()  # The loop receives from them.
        self._thread = threading.Thread(None, self._run, f"module {self.name} loop", daemon=True)
        self._has_returned = Future[None]()

    def _make_callbacks(self) -> None:
        if not self._held and self._thread.ident is None:
            self._thread.start()
        super()._make_callbacks()

    def _run(self) -> None:
        with self._failing_the_group():
            result = self._instance()
            if self._module.generator:
                self._send_all(result, YIELD_PORT)
        self._has_returned.set_result(None)
        self.finish()

    async def _until_data_end(self) -> None:
        if self._thread.ident is not None:
            await asyncio.wrap_future(self._has_returned)

    def wake(self) -> None:
        self._unblock()
        super().wake()

    def _wait_until(self, condition: Callable[[], object], seconds: float | None) -> bool:
        if threading.current_thread() is self._thread:
            return self._block_until(condition, seconds)
        return super()._wait_until(condition, seconds)

    def _wait_for_room(self, queue: PortQueue) -> None:
        if threading.current_thread() is self._thread:
            self._block_until(lambda: queue.room > 0, None)
        else:
            super()._wait_for_room(queue)

    def _may_sleep(self) -> bool:
        return threading.current_thread() is not self._thread
