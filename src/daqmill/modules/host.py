"""What a running module has besides its ports."""

import heapq
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from daqmill.data.kernel import U8
from daqmill.modules.buffers import Pool
from daqmill.modules.ports import Queue, Stopped
from daqmill.units import SECOND, picoseconds


@dataclass(eq=False)
class Shared:
    """What the modules of one source have in common."""

    directory: Path
    changed: threading.Condition = field(default_factory=threading.Condition)
    pool: Pool = field(default_factory=Pool)
    lost: int = 0
    gaps: deque[str] = field(default_factory=deque)
    closing: bool = False


@dataclass(order=True)
class Timer:
    due: float
    period: float | None = field(compare=False)
    callback: Callable[[], None] = field(compare=False)


class Host:
    """Times are seconds, or text such as "10 ms"."""

    def __init__(self, name: str, shared: Shared, outputs: list[Queue], blocks: bool) -> None:
        self.name, self.directory = name, shared.directory
        self._shared, self._outputs, self._blocks = shared, outputs, blocks
        self._finished = False
        self.timers: list[Timer] = []

    @property
    def stopping(self) -> bool:
        """Whether the module should return: the run is over, or nobody reads its outputs."""
        unread = bool(self._outputs) and all(queue.abandoned for queue in self._outputs)
        return self._shared.closing or self._finished or unread

    def finish(self) -> None:
        """End this module; what it has sent is still delivered."""
        self._finished = True

    def buffer(self, size: int) -> U8:
        """`size` bytes from the pool, with any content. Sending any part makes it read-only."""
        return self._shared.pool.take(size)

    def lost(self, count: int = 1) -> None:
        """Count datagrams or buffers that never arrived."""
        with self._shared.changed:
            self._shared.lost += int(count)

    def gap(self, reason: str) -> None:
        """Report a loss of unknown size."""
        self._shared.gaps.append(f"module {self.name}: {reason}")

    def after(self, delay: float | str, callback: Callable[[], None]) -> None:
        self._set(Timer(time.monotonic() + _seconds(delay), None, callback))

    def every(self, period: float | str, callback: Callable[[], None]) -> None:
        """Calls that fall due while the module is held up are not made up for."""
        self._set(Timer(time.monotonic() + _seconds(period), _seconds(period), callback))

    def sleep(self, delay: float | str) -> None:
        self.wait(lambda: False, _seconds(delay))

    def wait(self, condition: Callable[[], object], timeout: float | None) -> bool:
        """Until a change in the queues makes `condition` true. Raises Stopped if `stopping`."""
        if not self._blocks:
            raise TypeError("an asynchronous module must not wait; use `on_input` or a timer")
        with self._shared.changed:
            met = self._shared.changed.wait_for(lambda: self.stopping or condition(), timeout)
        if self.stopping:
            raise Stopped
        return bool(met)

    def _set(self, timer: Timer) -> None:
        if self._blocks:
            raise TypeError("a synchronous module has no timers; use `sleep` in its loop")
        heapq.heappush(self.timers, timer)


def _seconds(duration: float | str) -> float:
    return picoseconds(duration) / SECOND if isinstance(duration, str) else duration
