"""How many cores daqmill may use."""

import os


def usable_cores() -> int:
    """The cores on which this process may run, as `taskset` or a batch system has left them."""
    return len(os.sched_getaffinity(0))
