"""How many cores daqmill may use."""

import os

from daqmill.disk.linux import IS_LINUX


def usable_cores() -> int:
    """The cores on which this process may run, as `taskset` or a batch system has left them."""
    return len(os.sched_getaffinity(0)) if IS_LINUX else os.cpu_count() or 1
