"""The bounded queue from one module to the next, and the ports at its two ends."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from daqmill.modules.buffers import read_only


@dataclass(eq=False)
class PortQueue:
    """The items that wait between two ports. Sender and receiver may be on different threads."""

    capacity: int
    # This runs on each item in the sender's thread, so that a bad item is the sender's failure.
    prepare: Callable[[Any], Any] = read_only
    items: deque[Any] = field(default_factory=deque)
    sender_ended: bool = False
    receiver_ended: bool = False
    # These are called after an item has been put or taken.
    watchers: list[Callable[[], None]] = field(default_factory=list)

    @property
    def exhausted(self) -> bool:
        """Whether the last item has been taken."""
        return self.sender_ended and not self.items

    @property
    def room(self) -> int:
        """How many more items fit. This is negative if the queue is overfull."""
        return self.capacity - (0 if self.receiver_ended else len(self.items))

    def put(self, item: Any) -> None:
        if not self.receiver_ended:
            self.items.append(item)
            self._notify()

    def take(self) -> Any:
        """The oldest item. The queue must have one."""
        item = self.items.popleft()
        self._notify()
        return item

    def _notify(self) -> None:
        for watcher in self.watchers:
            watcher()


class LooseQueue(PortQueue):
    """The queue of a port that is connected to nothing, between runs. It drops what it is sent."""

    def put(self, item: Any) -> None:
        pass


@dataclass(frozen=True, eq=False)
class InPort:
    """An input of a module."""

    name: str
    _queue: PortQueue
    _wait_until: Callable[[Callable[[], object], float | None], bool]

    def receive(self, timeout: float | None = None) -> Any:
        """The next item, or None once the sender has ended. Raises TimeoutError."""
        queue = self._queue
        if not self._wait_until(lambda: queue.items or queue.sender_ended, timeout):
            raise TimeoutError(f"nothing came to port {self.name}")
        return queue.take() if queue.items else None

    def __iter__(self) -> Iterator[Any]:
        while (item := self.receive()) is not None:
            yield item


@dataclass(frozen=True, eq=False)
class OutPort:
    """An output of a module."""

    name: str
    _queue: PortQueue
    _wait_for_room: Callable[[PortQueue], None]

    @property
    def ready(self) -> bool:
        """Whether the queue has room."""
        return self._queue.room > 0

    def send(self, item: Any) -> None:
        """A synchronous module waits here for room. An asynchronous one is held up afterwards."""
        item = self._queue.prepare(item)
        try:
            self._wait_for_room(self._queue)
        finally:  # A module that is stopped here still delivers the item that it has in hand.
            self._queue.put(item)
