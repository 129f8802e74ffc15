"""Asynchronous modules: classes with callbacks, each driven by a task on an asyncio loop."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from typing import Any

from daqmill.modules.declaration import ModuleCode
from daqmill.modules.host import Host
from daqmill.modules.ports import PortQueue

# The manual promises `on_ready` at least this often, so that a module can poll a device in it.
_POLL_SECONDS = 0.05
# A busy module lets the timers and the other modules of its thread run this often. Doing so after
# every item would cost a system call each time, and the loop's timers are no finer than this.
_TURN_SECONDS = 0.001


def run_together(modules: Iterable[Coroutine[Any, Any, None]]) -> None:
    """Run the modules that share a thread, until all have ended."""

    async def gather() -> None:
        await asyncio.gather(*modules)

    asyncio.run(gather())


class AsynchronousHost(Host):
    """The host of a module that never waits, and is called whenever it can go on."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._instance: Any = None
        self._open_inputs = dict(self.inputs)
        self._due_timers: deque[Callable[[], None]] = deque()
        self._woken, self._asleep, self._wakeup = True, False, asyncio.Event()

    async def run(self, module: ModuleCode) -> None:
        self._loop = asyncio.get_running_loop()
        with self._failing_the_group():
            self._instance = module.call(self)
            if hasattr(self._instance, "on_ready"):
                self.every(_POLL_SECONDS, self.wake)
            turn_ends = self._loop.time() + _TURN_SECONDS
            while not self.stopping:
                self._make_callbacks()
                if not self._woken or self._loop.time() > turn_ends:
                    await self._until_woken()
                    turn_ends = self._loop.time() + _TURN_SECONDS
                self._woken = False  # Whatever woke the module is looked at after this.
        with self._failing_the_group():
            if hasattr(self._instance, "close"):
                self._instance.close()
        self._end()

    def _make_callbacks(self) -> None:
        """Give one timer and each port a turn, so that none of them can starve the others."""
        if self._due_timers and not (self._overfull or self.stopping):
            self._due_timers.popleft()()
            self._woken = True
        for port, queue in list(self._open_inputs.items()):
            if queue.exhausted:
                del self._open_inputs[port]
                self._call("on_end", port)
                if not self._open_inputs:
                    self.finish()
            elif queue.items and all(output.ready for output in self.outputs):
                # This port goes to the back, so that the next free room goes to another.
                self._open_inputs[port] = self._open_inputs.pop(port)
                self._call("on_input", port, queue.take())
        for output in self.outputs if hasattr(self._instance, "on_ready") else ():
            if output.ready and not self._overfull:
                self._call("on_ready", output)

    @property
    def _overfull(self) -> bool:
        return any(queue.room < 0 for queue in self.outputs.values())

    def _call(self, callback: str, *arguments: Any) -> None:
        if hasattr(self._instance, callback) and not self.stopping:
            getattr(self._instance, callback)(*arguments)

    async def _until_woken(self) -> None:
        # `wake` sets its flag before it reads `_asleep`, and this does the reverse, so that one of
        # the two always sees the other.
        self._wakeup.clear()
        self._asleep = True
        await (asyncio.sleep(0) if self._woken else self._wakeup.wait())
        self._asleep = False

    def wake(self) -> None:
        self._woken = True
        if self._asleep:
            self._asleep = False
            with suppress(RuntimeError):  # The module and its loop may just have ended.
                self._loop.call_soon_threadsafe(self._wakeup.set)

    def _start_timer(self, seconds: float, callback: Callable[[], None], repeats: bool) -> None:
        due = self._loop.time() + seconds

        def fall_due() -> None:
            self._due_timers.append(fire)
            self.wake()

        def fire() -> None:
            nonlocal due
            if repeats:
                due = max(due + seconds, self._loop.time())
                self._loop.call_at(due, fall_due)
            callback()

        self._loop.call_at(due, fall_due)

    def _wait_until(self, condition: Callable[[], object], seconds: float | None) -> bool:
        raise TypeError("an asynchronous module must not wait; use `on_input` or a timer")

    def _wait_for_room(self, queue: PortQueue) -> None:
        """The module does not wait. It gets no callbacks while a queue is overfull."""
