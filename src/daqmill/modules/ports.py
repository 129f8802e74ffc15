"""The bounded queue from one module to the next, and its two ends."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from daqmill.modules.buffers import sealed


class Stopped(BaseException):
    """Unwinds a module that is no longer needed. `except Exception` lets it through."""


@dataclass(eq=False)
class Queue:
    capacity: int
    changed: threading.Condition  # one for all the modules of a source
    prepare: Callable[[Any], Any] = sealed  # runs in the sender, so that faults are the sender's
    items: deque[Any] = field(default_factory=deque)
    ended: bool = False  # the sender has finished
    abandoned: bool = False  # the receiver has
    watchers: list[Callable[[], None]] = field(default_factory=list)

    @property
    def drained(self) -> bool:
        return self.ended and not self.items

    def take(self) -> Any:
        """The oldest item; there must be one."""
        item = self.items.popleft()
        self.announce()
        return item

    def announce(self) -> None:
        with self.changed:
            self.changed.notify_all()
        for watcher in self.watchers:
            watcher()


@dataclass(frozen=True, eq=False)
class InPort:
    name: str
    _queue: Queue
    _wait: Callable[[Callable[[], object], float | None], bool]

    def receive(self, timeout: float | None = None) -> Any:
        """The next item, or None once the sender has finished. Raises TimeoutError."""
        queue = self._queue
        if not self._wait(lambda: queue.items or queue.ended, timeout):
            raise TimeoutError(f"nothing came to port {self.name}")
        return queue.take() if queue.items else None

    def __iter__(self) -> Iterator[Any]:
        while (item := self.receive()) is not None:
            yield item


@dataclass(frozen=True, eq=False)
class OutPort:
    name: str
    _queue: Queue
    _wait: Callable[[Callable[[], object], float | None], bool] | None  # None if it must not

    @property
    def ready(self) -> bool:
        """Whether the queue has room."""
        return self._queue.abandoned or len(self._queue.items) < self._queue.capacity

    def send(self, item: Any) -> None:
        """A synchronous module waits here for room. An asynchronous one is held up afterwards."""
        item = self._queue.prepare(item)
        if self._wait:
            self._wait(lambda: self.ready, None)
        if not self._queue.abandoned:
            self._queue.items.append(item)
            self._queue.announce()
