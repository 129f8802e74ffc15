"""What a running module has besides its ports."""

import numbers
import re
import threading
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from daqmill.data.kernel import U8
from daqmill.errors import RunError
from daqmill.modules.buffers import BufferPool
from daqmill.modules.ports import InPort, OutPort, PortQueue
from daqmill.units import SECOND, picoseconds

# Published values are repeated five times a second, and each is a series in Prometheus.
MAX_VALUES, MAX_TEXT_CHARACTERS = 256, 200
_VALUE_NAME = re.compile(r"[A-Za-z_][\w.-]{0,63}", re.ASCII)

PublishedValues: TypeAlias = dict[str, float | str | None]


@dataclass(frozen=True)
class CurrentRun:
    """What a module is told about the run that it takes part in."""

    number: int
    settings: Mapping[str, Any]  # the module's parameters, with any that were set for this run
    type: str = ""
    comment: str = ""
    resumed: bool = False  # an earlier process has started the module, and has not stopped it


class CallTimeout(RunError):
    """The error for a transition or a command that has not returned in time."""


class Stopped(BaseException):
    """The exception that unwinds a module which is to end. `except Exception` lets it through."""


@dataclass(eq=False)
class GroupState:
    """What the modules of one source share."""

    directory: Path
    wake_all: Callable[[], None]  # makes every module, and the source, look at its state again
    pool: BufferPool = field(default_factory=BufferPool)
    closing: bool = False  # the modules are to end, because of a failure or because of `closed`
    closed: bool = False  # they get no more transitions or commands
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
        values: PublishedValues,
        held: bool,
    ) -> None:
        """If the module is `held`, it handles no data until `begin` is called."""
        self.run: CurrentRun | None = None  # the current run or, between runs, the last one
        self._values, self._held = values, held
        self._changed, self._has_ended = threading.Condition(), Future[None]()
        self.stuck = False  # a call has timed out, and none has returned since
        self.name, self.directory, self._group = name, group.directory, group
        self.inputs = {InPort(port, q, self._wait_until): q for port, q in inputs.items()}
        self.outputs = {OutPort(port, q, self._wait_for_room): q for port, q in outputs.items()}
        self._finishing = self.ports_ended = False
        for queue in (*inputs.values(), *outputs.values()):
            queue.watchers.append(self.wake)

    @property
    def stopping(self) -> bool:
        """Whether the module should return: the run is over, or nobody reads its outputs."""
        return self._must_end

    @property
    def ended(self) -> bool:
        return self._has_ended.done()

    @property
    def _must_end(self) -> bool:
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

    def publish(self, **values: float | str | None) -> None:
        """Show these numbers or words in the status, until they are published again."""
        for name, given in values.items():
            value = given.item() if isinstance(given, np.generic) else given
            if not _VALUE_NAME.fullmatch(name):
                raise ValueError(f"publish: {name!r} must be up to 64 letters, digits, _, . and -")
            if not isinstance(value, numbers.Real | str | None):
                raise TypeError(
                    f"publish: {name} is a {type(value).__name__}, not a number or text"
                )
            if isinstance(value, str) and len(value) > MAX_TEXT_CHARACTERS:
                raise ValueError(f"publish: {name} is over {MAX_TEXT_CHARACTERS} characters long")
            if name not in self._values and len(self._values) >= MAX_VALUES:
                raise ValueError(f"publish: a module may have up to {MAX_VALUES} values")
            self._values[name] = value if isinstance(value, int | str | None) else float(value)

    def sleep(self, delay: float | str) -> None:
        """Wait for `delay`, or until the module is stopped."""
        self._wait_until(lambda: False, seconds_of(delay))

    def after(self, delay: float | str, callback: Callable[[], None]) -> None:
        """Call `callback` once, after `delay`."""
        self._start_timer(seconds_of(delay), callback, repeats=False)

    def every(self, period: float | str, callback: Callable[[], None]) -> None:
        """Call `callback` every `period`. Calls that a held-up module misses are not made later."""
        self._start_timer(seconds_of(period), callback, repeats=True)

    def transition(self, name: str, seconds: float | None) -> None:
        """Call the module's `configure`, `start` or `stop` if it has that. Raises RunError.

        This waits for up to `seconds`, or not at all if that is None. A function has none.
        """
        return

    def call(self, command: str, arguments: Mapping[str, Any], seconds: float) -> Any:
        """Call one of the module's commands, and return its result. Raises RunError."""
        raise RunError(f"module {self.name} is a function, so it has no commands")

    def begin(self, seconds: float) -> None:
        """Let a module that was held handle data. Raises CallTimeout."""
        self._held = False
        self.wake()

    def end(self, seconds: float) -> None:
        """End the module, and wait for that. Raises CallTimeout."""
        self.finish()
        self._await(self._has_ended, "stop", seconds)

    def _await(self, outcome: Future[Any], what: str, seconds: float) -> None:
        """Wait for `outcome`, or for the end of the module."""
        if not wait([outcome, self._has_ended], seconds, FIRST_COMPLETED).done:
            self.stuck = True
            raise CallTimeout(
                f"module {self.name} hangs in {what}: it has not returned within {seconds:g} s, "
                "which is its `call_timeout`"
            )

    def _block_until(self, condition: Callable[[], object], seconds: float | None) -> bool:
        """`_wait_until` for a module's own loop. Its `wake` must call `_unblock`."""
        if not (met := condition()):
            with self._changed:
                met = self._changed.wait_for(lambda: self.stopping or condition(), seconds)
        if self.stopping:
            raise Stopped
        return bool(met)

    def _unblock(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _send_all(self, generator: Any, port_name: str) -> None:
        port = next(port for port in self.outputs if port.name == port_name)
        with closing(generator):
            for item in generator:
                if item is not None:
                    port.send(item)
                elif self.stopping:
                    return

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
            group.failure = group.failure or f"module {self.name} failed:{cause_of(error)}"
            group.closing = True
            group.wake_all()

    def _end(self) -> None:
        self._end_ports()
        self._has_ended.set_result(None)

    def _end_ports(self) -> None:
        for queue in self.inputs.values():
            queue.receiver_ended = True
        for queue in self.outputs.values():
            queue.sender_ended = True
        self.ports_ended = True
        self._group.wake_all()


def seconds_of(duration: float | str) -> float:
    return picoseconds(duration) / SECOND if isinstance(duration, str) else duration


def cause_of(error: BaseException) -> str:
    """The traceback within the user's code; or only the message, if that says everything."""
    report, package = traceback.TracebackException.from_exception(error), Path(__file__).parents[1]
    report.stack[:] = [f for f in report.stack if package not in Path(f.filename).parents]
    if isinstance(error, RunError) or not report.stack:
        return f" {error}"
    return "\n" + "".join(report.format()).rstrip()
