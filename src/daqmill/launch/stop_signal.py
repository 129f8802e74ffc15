"""What Ctrl-C and SIGTERM mean to the supervisor."""

import logging
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from daqmill.errors import RunError
from daqmill.launch.children import STOP_SIGNALS

log = logging.getLogger(__name__)

# `make` and other programs pass on a signal that this process has got as well. A person does not
# press Ctrl-C twice within this time, so signals that are so close together count as one.
_SAME_SIGNAL_SECONDS = 0.2


# While the handlers of a block are in place, this holds its event.
_active: list[threading.Event] = []


class RunAbandoned(RunError):
    """The user does not want to wait until the run has drained."""


@contextmanager
def stop_on_signal() -> Iterator[threading.Event]:
    """The first signal sets the event, to stop the run. The second raises, to abandon the run.

    A block within another shares its event, so that a signal also ends a series of runs.
    """
    if _active and threading.current_thread() is threading.main_thread():
        yield _active[0]
        return
    stop = threading.Event()
    first = 0.0

    def handle(*_: object) -> None:
        nonlocal first
        if not stop.is_set():
            first = time.monotonic()
            stop.set()
            log.info("stopping: what was read is being written; Ctrl-C again abandons the run")
        elif time.monotonic() > first + _SAME_SIGNAL_SECONDS:
            raise RunAbandoned("abandoned; `daqmill run --resume` finishes the run")

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            _active.append(stop)
            stack.callback(_active.clear)
            for number in STOP_SIGNALS:
                stack.callback(signal.signal, number, signal.signal(number, handle))
        yield stop
