"""The modules of one source, from their start to the end of their threads."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from daqmill.errors import RunError
from daqmill.modules.asynchronous import AsynchronousHost, run_together
from daqmill.modules.host import GroupState, Host
from daqmill.modules.ports import PortQueue
from daqmill.modules.synchronous import SynchronousHost
from daqmill.modules.wiring import ModuleWiring, PortName

_log = logging.getLogger(__name__)

# Modules get this long to send what they hold, and again to return. It leaves time for a last
# exchange with a device, and a module that hangs does not hold up the end of the run for long.
_END_SECONDS = 3


class ModuleGroup:
    """The running modules of one source. `prepare` converts each item that the source is sent."""

    def __init__(
        self, wiring: ModuleWiring, directory: Path, prepare: Callable[[Any], Any]
    ) -> None:
        self.where = f"module {wiring.source_reads.module}"
        self._state, self._changed = GroupState(directory, self._wake_all), threading.Condition()
        self._finish_deadline: float | None = None
        self._failure_reported = False
        queues = {
            PortName(name, port): PortQueue(module.table.queue)
            for name, module in wiring.modules.items()
            for port in module.outputs
        }
        self._to_source = queues[wiring.source_reads]
        self._to_source.prepare = prepare
        self._to_source.watchers.append(self._wake_source)
        self._hosts: list[Host] = []
        self._threads: list[threading.Thread] = []
        tasks_by_thread = defaultdict(list)
        for name, module in wiring.modules.items():
            inputs = {port: queues[wiring.senders[PortName(name, port)]] for port in module.inputs}
            outputs = {port: queues[PortName(name, port)] for port in module.outputs}
            kind = SynchronousHost if module.synchronous else AsynchronousHost
            self._hosts.append(host := kind(name, self._state, inputs, outputs))
            if isinstance(host, AsynchronousHost):
                tasks_by_thread[module.table.thread or name].append(host.run(module))
            else:
                self._add_thread(name, host.run, module)
        for name, tasks in tasks_by_thread.items():
            self._add_thread(name, run_together, tasks)
        for thread in self._threads:
            thread.start()

    def take(self, seconds: float) -> Any:
        """The next item for the source, or None if none comes within `seconds`."""
        queue = self._to_source
        with self._changed:
            self._changed.wait_for(lambda: queue.items or self.ended, seconds)
        return queue.take() if queue.items else None

    @property
    def ended(self) -> bool:
        """Whether the source has had everything, as have the modules without outputs."""
        done = self._to_source.exhausted and all(h.ended or h.outputs for h in self._hosts)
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
            for host in self._hosts:
                if not host.inputs:
                    host.finish()
        return not self.ended and time.monotonic() < self._finish_deadline

    def close(self) -> None:
        """Stop all modules, and wait for their threads."""
        self._state.closing = True
        self._wake_all()
        deadline = time.monotonic() + _END_SECONDS
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
            if thread.is_alive():
                _log.warning("%s does not stop; give its blocking calls a timeout", thread.name)
        if self._state.failure is not None and not self._failure_reported:
            _log.error("%s", self._state.failure)
        self._failure_reported = True

    def _add_thread(self, name: str, run: Callable[[Any], Any], argument: Any) -> None:
        # It is a daemon, so that a module that hangs cannot keep the process alive.
        self._threads.append(threading.Thread(None, run, f"module {name}", [argument], daemon=True))

    def _wake_source(self) -> None:
        with self._changed:
            self._changed.notify()

    def _wake_all(self) -> None:
        for host in self._hosts:
            host.wake()
        self._wake_source()
