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


class RunAbandoned(RunError):
    """The user does not want to wait until the run has drained."""


@contextmanager
def stop_on_signal() -> Iterator[threading.Event]:
    """The first signal sets the event, to stop the run. The second raises, to abandon the run."""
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
            for number in STOP_SIGNALS:
                stack.callback(signal.signal, number, signal.signal(number, handle))
        yield stop
