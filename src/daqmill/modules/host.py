"""What a running module has besides its ports."""

import threading
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from daqmill.data.kernel import U8
from daqmill.errors import RunError
from daqmill.modules.buffers import BufferPool
from daqmill.modules.ports import InPort, OutPort, PortQueue
from daqmill.units import SECOND, picoseconds


class Stopped(BaseException):
    """The exception that unwinds a module which is to end. `except Exception` lets it through."""


@dataclass(eq=False)
class GroupState:
    """What the modules of one source share."""

    directory: Path
    wake_all: Callable[[], None]  # makes every module, and the source, look at its state again
    pool: BufferPool = field(default_factory=BufferPool)
    closing: bool = False
    failure: str | None = None  # that of the first module that failed
    # The modules have reported these losses, and the source has not yet taken them.
    lost: int = 0
    gaps: tuple[str, ...] = ()
    losses_lock: threading.Lock = field(default_factory=threading.Lock)


class Host(ABC):
    """The surroundings of one running module. Times are seconds, or text such as "10 ms"."""

    def __init__(
        self,
        name: str,
        group: GroupState,
        inputs: Mapping[str, PortQueue],
        outputs: Mapping[str, PortQueue],
    ) -> None:
        self.name, self.directory, self._group = name, group.directory, group
        self.inputs = {InPort(port, q, self._wait_until): q for port, q in inputs.items()}
        self.outputs = {OutPort(port, q, self._wait_for_room): q for port, q in outputs.items()}
        self._finishing = self.ended = False
        for queue in (*inputs.values(), *outputs.values()):
            queue.watchers.append(self.wake)

    @property
    def stopping(self) -> bool:
        """Whether the module should return: the run is over, or nobody reads its outputs."""
        unread = bool(self.outputs) and all(q.receiver_ended for q in self.outputs.values())
        return self._group.closing or self._finishing or unread

    def finish(self) -> None:
        """End this module. What it has sent is still delivered."""
        self._finishing = True
        self.wake()

    def buffer(self, size: int) -> U8:
        """`size` bytes from the pool, with any content. Sending any part makes it read-only."""
        return self._group.pool.take(size)

    def lost(self, count: int = 1) -> None:
        """Count datagrams or buffers that never arrived."""
        with self._group.losses_lock:
            self._group.lost += int(count)

    def gap(self, reason: str) -> None:
        """Report a loss of unknown size."""
        with self._group.losses_lock:
            self._group.gaps += (f"module {self.name}: {reason}",)

    def sleep(self, delay: float | str) -> None:
        """Wait for `delay`, or until the module is stopped."""
        self._wait_until(lambda: False, _seconds(delay))

    def after(self, delay: float | str, callback: Callable[[], None]) -> None:
        """Call `callback` once, after `delay`."""
        self._start_timer(_seconds(delay), callback, repeats=False)

    def every(self, period: float | str, callback: Callable[[], None]) -> None:
        """Call `callback` every `period`. Calls that a held-up module misses are not made later."""
        self._start_timer(_seconds(period), callback, repeats=True)

    @abstractmethod
    def wake(self) -> None:
        """Make the module look at its queues and at `stopping`. Any thread may call this."""

    @abstractmethod
    def _wait_until(self, condition: Callable[[], object], seconds: float | None) -> bool:
        """Whether `condition` came true within `seconds`. Raises Stopped if `stopping`."""

    @abstractmethod
    def _wait_for_room(self, queue: PortQueue) -> None: ...

    @abstractmethod
    def _start_timer(self, seconds: float, callback: Callable[[], None], repeats: bool) -> None: ...

    @contextmanager
    def _failing_the_group(self) -> Iterator[None]:
        """An exception in the user's code stops all modules of the source, and fails the run."""
        try:
            yield
        except Stopped:
            pass
        except BaseException as error:
            group = self._group
            group.failure = group.failure or f"module {self.name} failed:{_cause(error)}"
            group.closing = True
            group.wake_all()

    def _end(self) -> None:
        for queue in self.inputs.values():
            queue.receiver_ended = True
        for queue in self.outputs.values():
            queue.sender_ended = True
        self.ended = True
        self._group.wake_all()


def _seconds(duration: float | str) -> float:
    return picoseconds(duration) / SECOND if isinstance(duration, str) else duration


def _cause(error: BaseException) -> str:
    """The traceback within the user's code; or only the message, if that says everything."""
    report, package = traceback.TracebackException.from_exception(error), Path(__file__).parents[1]
    report.stack[:] = [f for f in report.stack if package not in Path(f.filename).parents]
    if isinstance(error, RunError) or not report.stack:
        return f" {error}"
    return "\n" + "".join(report.format()).rstrip()
