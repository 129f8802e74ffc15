"""The modules of one source, from their start to the end of their threads."""

import asyncio
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from daqmill.errors import RunError
from daqmill.modules.asynchronous import AsynchronousHost, run_together
from daqmill.modules.host import CurrentRun, GroupState, Host, PublishedValues
from daqmill.modules.ports import LooseQueue, PortQueue
from daqmill.modules.synchronous import CallableHost, FunctionHost
from daqmill.modules.wiring import ModuleWiring, PortName

_log = logging.getLogger(__name__)

# Modules get this long to send what they hold, and again to return. It leaves time for a last
# exchange with a device, and a module that hangs does not hold up the end of the run for long.
_END_SECONDS = 3


@dataclass(frozen=True)
class GroupOptions:
    """What the modules of a group get from the service that runs them."""

    directory: Path
    held: Collection[str] = ()  # the modules that handle no data until they are started
    runs: Mapping[str, CurrentRun] = field(default_factory=dict)  # by module
    values: Mapping[str, PublishedValues] = field(default_factory=dict)  # where each publishes


class ModuleGroup:
    """The running modules of one source, or one module that runs alone.

    `prepare` converts each item that the source is sent.
    """

    def __init__(
        self, wiring: ModuleWiring, options: GroupOptions, prepare: Callable[[Any], Any]
    ) -> None:
        self.wiring, last = wiring, wiring.source_reads
        self.is_alone = last is None
        self.where = f"module {last.module if last else min(wiring.modules)}"
        self._state = GroupState(options.directory, self._wake_all)
        self._changed = threading.Condition()
        self._finish_deadline: float | None = None
        self._close_deadline: float | None = None
        self._failure_reported = False
        queues: dict[PortName, PortQueue] = {
            PortName(name, port): (PortQueue if last else LooseQueue)(module.table.queue)
            for name, module in wiring.modules.items()
            for port in module.outputs
        }
        for name, module in wiring.modules.items():
            for port in (PortName(name, port) for port in module.inputs):
                queues[port] = queues[wiring.senders[port]] if last else LooseQueue(1)
        self._to_source = queues[last] if last else LooseQueue(1)
        self._to_source.prepare = prepare
        self._to_source.watchers.append(self._wake_source)
        self.hosts: dict[str, Host] = {}
        self._threads: list[threading.Thread] = []
        self._make_hosts(queues, options)
        for thread in self._threads:
            thread.start()

    def _make_hosts(self, queues: Mapping[PortName, PortQueue], options: GroupOptions) -> None:
        loops = defaultdict[str, asyncio.AbstractEventLoop](asyncio.new_event_loop)
        tasks_by_thread = defaultdict(list)
        for name, module in self.wiring.modules.items():
            inputs = {port: queues[PortName(name, port)] for port in module.inputs}
            outputs = {port: queues[PortName(name, port)] for port in module.outputs}
            values, held = options.values.get(name, {}), name in options.held
            arguments = (module, name, self._state, inputs, outputs, values, held)
            if module.is_class:
                thread = module.table.thread or name
                kind = CallableHost if module.synchronous else AsynchronousHost
                self.hosts[name] = class_host = kind(loops[thread], *arguments)
                tasks_by_thread[thread].append(class_host.serve())
            else:
                self.hosts[name] = function_host = FunctionHost(*arguments)
                self._add_thread(name, function_host.serve)
            self.hosts[name].run = options.runs.get(name)
        for name, tasks in tasks_by_thread.items():
            self._add_thread(name, partial(run_together, loops[name], tasks))

    @property
    def failure(self) -> str:
        return self._state.failure or ""

    @property
    def closed(self) -> bool:
        return self._state.closed

    @property
    def is_sound(self) -> bool:
        """Whether all its modules still run, and none of them hangs."""
        return not self._state.closing and not any(h.ended or h.stuck for h in self.hosts.values())

    def take(self, seconds: float) -> Any:
        """The next item for the source, or None if none comes within `seconds`."""
        queue = self._to_source
        with self._changed:
            self._changed.wait_for(lambda: queue.items or self.ended, seconds)
        return queue.take() if queue.items else None

    @property
    def ended(self) -> bool:
        """Whether the source has had everything, as have the modules without outputs."""
        hosts = self.hosts.values()
        done = self._to_source.exhausted and all(h.ports_ended or h.outputs for h in hosts)
        return done and self._state.failure is None

    def take_losses(self) -> tuple[int, tuple[str, ...]]:
        """The count and the gaps that modules have reported since the last call."""
        state = self._state
        with state.losses_lock:
            losses, state.lost, state.gaps = (state.lost, state.gaps), 0, ()
        return losses

    def raise_failure(self) -> None:
        """Raise RunError if a module has failed and the source has taken all that it was sent."""
        if self._state.failure is not None and not self._to_source.items:
            self._failure_reported = True
            raise RunError(self._state.failure)

    def finish(self) -> bool:
        """End the modules without inputs, so that the others send what they hold.

        Returns whether the source should still wait for them.
        """
        if self._finish_deadline is None:
            self._finish_deadline = time.monotonic() + _END_SECONDS
            for host in self.hosts.values():
                if not host.inputs:
                    host.finish()
        return not self.ended and time.monotonic() < self._finish_deadline

    def close(self) -> None:
        """Stop all modules, and wait for their threads."""
        if self._close_deadline is None:
            hangs = all(host.stuck for host in self.hosts.values())
            self._close_deadline = time.monotonic() + (0 if hangs else _END_SECONDS)
        self._state.closing = self._state.closed = True
        self._wake_all()
        for thread in self._threads:
            thread.join(max(self._close_deadline - time.monotonic(), 0))
            if thread.is_alive():
                _log.warning("%s does not stop; give its blocking calls a timeout", thread.name)
        if self._state.failure is not None and not self._failure_reported:
            _log.error("%s", self._state.failure)
        self._failure_reported = True

    def _add_thread(self, name: str, run: Callable[[], None]) -> None:
        # It is a daemon, so that a module that hangs cannot keep the process alive.
        self._threads.append(threading.Thread(None, run, f"module {name}", daemon=True))

    def _wake_source(self) -> None:
        with self._changed:
            self._changed.notify()

    def _wake_all(self) -> None:
        for host in self.hosts.values():
            host.wake()
        self._wake_source()
