"""Asynchronous modules: classes with callbacks, each driven by a task on an asyncio loop."""

import asyncio
import inspect
import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from daqmill.errors import RunError
from daqmill.modules.declaration import ModuleCode
from daqmill.modules.host import CallTimeout, Host, cause_of, seconds_of
from daqmill.modules.ports import PortQueue

# The manual promises `on_ready` at least this often, so that a module can poll a device in it.
_POLL_SECONDS = 0.05
# A busy module lets the timers and the other modules of its thread run this often. Doing so after
# every item would cost a system call each time, and the loop's timers are no finer than this.
_TURN_SECONDS = 0.001


def run_together(
    loop: asyncio.AbstractEventLoop, modules: Iterable[Coroutine[Any, Any, None]]
) -> None:
    """Run the modules that share a thread, until all have ended."""

    async def gather() -> None:
        await asyncio.gather(*modules)

    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.run(gather())


class AsynchronousHost(Host):
    """The host of a class, which is called whenever it can go on.

    Its transitions and commands run one at a time, on the same thread as its callbacks.
    """

    def __init__(
        self, loop: asyncio.AbstractEventLoop, module: ModuleCode, *arguments: Any
    ) -> None:
        super().__init__(*arguments)
        self._loop, self._module = loop, module
        self._instance: Any = None
        self._open_inputs = dict(self.inputs)
        self._due_timers: deque[Callable[[], None]] = deque()
        self._woken, self._asleep, self._wakeup = True, False, asyncio.Event()
        self._constructed, self._one_call = asyncio.Event(), asyncio.Lock()
        self._in_call = self._needs_stop = self._closed = False

    async def serve(self) -> None:
        """Run the module to its end."""
        with self._failing_the_group():
            self._instance = self._module.call(self)
            self._constructed.set()
            if hasattr(self._instance, "on_ready"):
                self.every(_POLL_SECONDS, self.wake)
            turn_ends = self._loop.time() + _TURN_SECONDS
            while not self.stopping:
                self._make_callbacks()
                if not self._woken or self._loop.time() > turn_ends:
                    await self._until_woken()
                    turn_ends = self._loop.time() + _TURN_SECONDS
                self._woken = False  # Whatever woke the module is looked at after this.
        await self._until_data_end()
        # A device that has been started gets its `stop` in its turn, even after a failure.
        if self._needs_stop:
            self._end_ports()
        while self._needs_stop and not self._group.closed:
            await self._until_woken()
            self._woken = False
        self._closed = True
        with self._failing_the_group():
            if hasattr(self._instance, "close"):
                self._instance.close()
        self._end()

    async def _until_data_end(self) -> None:
        """Wait for anything else that still uses the ports."""

    def transition(self, name: str, seconds: float | None) -> None:
        # Even without the method, this waits until the class has been constructed.
        arguments = {"run": self.run} if name in self._module.transitions else None
        self._request(name, arguments, seconds)

    def call(self, command: str, arguments: Mapping[str, Any], seconds: float) -> Any:
        if (outcome := self._request(command, arguments, seconds)).done():
            return outcome.result()
        why = f": {self._group.failure}" if self._group.failure else ""
        raise RunError(f"module {self.name} has ended, so it cannot carry out {command}{why}")

    def _request(
        self, method: str, arguments: Mapping[str, Any] | None, seconds: float | None
    ) -> Future[Any]:
        """Have a method called, and wait for it. The outcome stays open if the module has ended."""
        outcome = Future[Any]()
        call = self._invoke(method, arguments, outcome)
        try:
            task = asyncio.run_coroutine_threadsafe(call, self._loop)
        except RuntimeError:  # The module and its loop have ended.
            call.close()
            return outcome
        try:
            if seconds is not None:
                self._await(outcome, method, seconds)
        except CallTimeout:
            outcome.cancel()  # If the method has not begun, it now never will.
            task.cancel()
            raise
        if seconds is not None and outcome.done() and (error := outcome.exception()):
            raise error
        return outcome

    async def _invoke(
        self, method: str, arguments: Mapping[str, Any] | None, outcome: Future[Any]
    ) -> None:
        await self._constructed.wait()
        async with self._one_call:
            if self._closed or self._group.closed or not outcome.set_running_or_notify_cancel():
                return
            self._needs_stop |= method == "start" and "stop" in self._module.transitions
            self._in_call = True
            try:
                result = None if arguments is None else getattr(self._instance, method)(**arguments)
                outcome.set_result(await result if inspect.isawaitable(result) else result)
            except BaseException as error:
                text = f"module {self.name} failed in {method}:{cause_of(error)}"
                outcome.set_exception(RunError(text))
            self._needs_stop &= method != "stop"
            self._in_call = self.stuck = False
            self.wake()

    def sleep(self, delay: float | str) -> None:
        if self._may_sleep():
            time.sleep(seconds_of(delay))
        else:
            super().sleep(delay)

    def _may_sleep(self) -> bool:
        """Whether the module is in a transition or a command, or has no data to hold up."""
        return self._in_call or not self._module.has_ports

    def _make_callbacks(self) -> None:
        """Give one timer and each port a turn, so that none of them can starve the others."""
        # Without a `start`, a module that is held has no way to keep its timers from sending.
        too_early = self._held and "start" not in self._module.transitions
        if self._due_timers and not (self._overfull or self.stopping or too_early):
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
            if output.ready and not (self._overfull or self._held):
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
        if queue.sender_ended and not self._group.closing:
            raise RunError("it has ended its outputs, so it cannot send any more")
