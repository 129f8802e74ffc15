"""The modules of one source, from their start to the end of their threads."""

import logging
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from daqmill.errors import RunError
from daqmill.modules.asynchronous import Callbacks, SharedThread
from daqmill.modules.host import Host, Shared
from daqmill.modules.ports import InPort, OutPort, Queue, Stopped
from daqmill.modules.wiring import YIELDED, Graph, Node, Outlet

_log = logging.getLogger(__name__)

_CLOSE_SECONDS = 3
_PACKAGE = Path(__file__).parents[1]


class Running:
    """`prepare` checks and converts each item that is sent to the source."""

    def __init__(self, graph: Graph, prepare: Callable[[Any], Any]) -> None:
        self._shared = shared = Shared(graph.directory)
        self._queues = {
            Outlet(name, port): Queue(node.table.queue, shared.changed)
            for name, node in graph.nodes.items()
            for port in node.outputs
        }
        self._last = self._queues[graph.outlet]
        self._last.prepare = prepare
        self._sinks = {name for name, node in graph.nodes.items() if not node.outputs}
        self._first: list[Host] = []  # of the modules without inputs
        self._finish_by: float | None = None
        self._failure: str | None = None
        self._closed = False
        self._loops: dict[str, Callable[[], None]] = {}
        self._sharing: dict[str, list[Callbacks]] = {}
        for name, node in graph.nodes.items():
            self._add(name, node)
        self._loops |= {name: SharedThread(group).run for name, group in self._sharing.items()}
        self._threads = [
            threading.Thread(target=loop, name=f"module {name}", daemon=True)
            for name, loop in self._loops.items()
        ]
        for thread in self._threads:
            thread.start()

    def take(self, seconds: float) -> Any:
        """The next item for the source, or None if none comes within `seconds`."""
        with self._shared.changed:
            self._shared.changed.wait_for(lambda: self._last.items or self.ended, seconds)
        return self._last.take() if self._last.items else None

    @property
    def ended(self) -> bool:
        return self._last.drained and not self._sinks and self._failure is None

    def losses(self) -> tuple[int, tuple[str, ...]]:
        """The count and the gaps that modules have reported since the last call."""
        shared = self._shared
        with shared.changed:
            lost, shared.lost = shared.lost, 0
        return lost, tuple(shared.gaps.popleft() for _ in range(len(shared.gaps)))

    def raise_failure(self) -> None:
        """That of a module, once the source has had all that was sent to it before."""
        if self._failure is not None and not self._last.items:
            self._closed = True
            raise RunError(self._failure)

    def finish(self) -> bool:
        """End the first modules, so that the others send what they hold.

        Returns whether they are still worth waiting for.
        """
        if self._finish_by is None:
            self._finish_by = time.monotonic() + _CLOSE_SECONDS
            for host in self._first:
                host.finish()
            self._wake()
        return not self.ended and time.monotonic() < self._finish_by

    def close(self) -> None:
        self._stop()
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
            if thread.is_alive():
                _log.warning("%s does not stop; give its blocking calls a timeout", thread.name)
        if self._failure is not None and not self._closed:
            _log.error("%s", self._failure)
        self._closed = True

    def _add(self, name: str, node: Node) -> None:
        sends = {port: self._queues[Outlet(name, port)] for port in node.outputs}
        host = Host(name, self._shared, list(sends.values()), node.synchronous)
        self._first += [] if node.feeds else [host]
        wait = host.wait if node.synchronous else None
        outputs = {OutPort(port, queue, wait): queue for port, queue in sends.items()}
        feeds = {port: self._queues[outlet] for port, outlet in node.feeds.items()}
        inputs = {InPort(port, queue, host.wait): queue for port, queue in feeds.items()}
        ports: dict[str, Any] = {port.name: port for port in inputs}
        ports |= {port.name: port for port in outputs}
        arguments = [host if kind is Host else ports[a] for a, kind in node.arguments.items()]
        call = partial(node.code.target, *arguments, **node.code.values)
        end = partial(self._end, name, list(feeds.values()), list(sends.values()))
        if node.generator:
            call = partial(_drive, call, ports[YIELDED], host)
        if node.synchronous:
            self._loops[name] = partial(self._run, name, call, end)
        else:
            module = Callbacks(
                f"module {name}", call, host, inputs, outputs, partial(self._guard, name), end
            )
            self._sharing.setdefault(node.table.thread or name, []).append(module)

    def _run(self, name: str, call: Callable[[], None], end: Callable[[], None]) -> None:
        with self._guard(name):
            call()
        end()

    @contextmanager
    def _guard(self, name: str) -> Iterator[None]:
        try:
            yield
        except Stopped:
            pass
        except BaseException as error:
            self._failure = self._failure or f"module {name} failed:{_cause(error)}"
            self._stop()

    def _end(self, name: str, inputs: list[Queue], outputs: list[Queue]) -> None:
        self._sinks.discard(name)
        for queue in inputs:
            queue.abandoned = True
            queue.announce()
        for queue in outputs:
            queue.ended = True
            queue.announce()

    def _stop(self) -> None:
        self._shared.closing = True
        self._wake()

    def _wake(self) -> None:
        for queue in self._queues.values():
            queue.announce()


def _cause(error: BaseException) -> str:
    """With a traceback only if it passes through the user's code, and then only of that."""
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [f for f in report.stack if _PACKAGE not in Path(f.filename).parents]
    if isinstance(error, RunError) or not report.stack:
        return f" {error}"
    return "\n" + "".join(report.format()).rstrip()


def _drive(generator: Callable[[], Any], port: OutPort, host: Host) -> None:
    with closing(generator()) as items:
        for item in items:
            if item is not None:
                port.send(item)
            elif host.stopping:
                return
