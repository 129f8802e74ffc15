"""The threads that run the services' tasks."""

import threading
from collections import Counter
from collections.abc import Callable
from queue import SimpleQueue

from daqmill.disk.linux import usable_cores
from daqmill.engine.service import Done, Task

# Tasks that share threads also wait for disks, so a few threads are needed to keep a core busy.
_SHARED_THREADS_PER_CORE = 4


class TaskThreads:
    """Runs the tasks of each queue of each service in order, and always on the same thread.

    A queue has a thread to itself unless its tasks may share one. Then the queues of that name, of
    all services, are dealt out over a few threads, so that a thousand sources need no thousand
    threads. A queue never changes its thread, since user code may keep things that belong to one.
    """

    def __init__(self, report: Callable[[str, Done], None]) -> None:
        """`report` gets the service's address and each task's outcome, on the task's thread."""
        self._report = report
        self._max_shared = _SHARED_THREADS_PER_CORE * usable_cores()
        self._thread_of: dict[tuple[str, str], str] = {}  # by address and queue
        self._sharers = Counter[str]()  # by queue
        self._waiting: dict[str, SimpleQueue[tuple[str, Task]]] = {}  # by thread

    def submit(self, address: str, task: Task) -> None:
        if (address, task.queue) not in self._thread_of:
            self._thread_of[address, task.queue] = self._choose_thread(address, task)
        self._waiting[self._thread_of[address, task.queue]].put((address, task))

    def _choose_thread(self, address: str, task: Task) -> str:
        name = f"{address} {task.queue}"
        if task.shares_thread:
            name = f"shared {task.queue} {self._sharers[task.queue] % self._max_shared}"
            self._sharers[task.queue] += 1
        if name not in self._waiting:
            tasks = self._waiting[name] = SimpleQueue()
            threading.Thread(target=self._work, args=(tasks,), name=name, daemon=True).start()
        return name

    def _work(self, tasks: SimpleQueue[tuple[str, Task]]) -> None:
        while True:
            address, task = tasks.get()
            self._report(address, perform(task))
            del task  # or its data are kept while this thread waits


def perform(task: Task) -> Done:
    """Signals go to the main thread, so even a KeyboardInterrupt is an error of the task itself."""
    try:
        return Done(task, task.call())
    except BaseException as error:
        return Done(task, error=error)
