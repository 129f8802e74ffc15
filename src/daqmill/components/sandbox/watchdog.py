"""Ends the process when user code overruns its timeout, even if that code holds the GIL.

A thread cannot be killed. So the stacks are printed, the process is restarted, and the slice is
tried again, at last in a sandbox.
"""

import faulthandler
import math
import sys
import threading
import time

from daqmill.components.execution.guard import Call

# Setting the timer starts a thread, so it is moved later only by steps of this many seconds.
_SLACK_SECONDS = 0.5


class Watchdog:
    """One timer for the earliest deadline of the calls that the threads of a process are in."""

    def __init__(self) -> None:
        self._deadlines: dict[int, float] = {}
        self._set_for = math.inf
        self._lock = threading.Lock()

    def watch(self, call: Call | None, seconds: float | None) -> None:
        with self._lock:
            limit = math.inf if seconds is None else seconds + _SLACK_SECONDS
            self._deadlines[threading.get_ident()] = time.monotonic() + limit
        if call is not None:
            self.adjust()

    def adjust(self) -> None:
        """Move the timer. Call this often, so that it does not go off for a call that has ended."""
        with self._lock:
            deadline = min(self._deadlines.values(), default=math.inf)
            if self._set_for <= deadline <= self._set_for + _SLACK_SECONDS:
                return
            self._set_for = deadline
            if deadline == math.inf:
                faulthandler.cancel_dump_traceback_later()
            else:
                seconds = max(deadline - time.monotonic(), 0.001)
                faulthandler.dump_traceback_later(seconds, exit=True, file=sys.__stderr__ or 2)
