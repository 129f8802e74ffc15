"""Whether Linux's own system calls are there, and the calls that differ on other systems.

Runs on files, in one process, need none of those calls. Live sources and several processes do.
"""

import os
import sys
import time

from daqmill.errors import ConfigError

# A system that imitates Linux, or a sandbox, may lack some of these.
IS_LINUX = (
    sys.platform == "linux"
    and hasattr(os, "posix_fadvise")
    and hasattr(os, "sched_getaffinity")
    and hasattr(time, "CLOCK_BOOTTIME")
    and os.access("/proc/self/fd", os.R_OK)
)
# This clock is never set. Linux's also counts the time for which the host was suspended.
STEADY_CLOCK = time.CLOCK_BOOTTIME if IS_LINUX else time.CLOCK_MONOTONIC


def require_linux(what: str) -> None:
    """Raises ConfigError unless Linux's calls are there."""
    if not IS_LINUX:
        raise ConfigError(f"{what} needs Linux; on this system, daqmill can only work on files")


def usable_cores() -> int:
    """The cores on which this process may run, as `taskset` or a batch system has left them."""
    return len(os.sched_getaffinity(0)) if IS_LINUX else os.cpu_count() or 1


def release_cached_pages(descriptor: int, offset: int, size: int) -> None:
    """Start writing a range of a file, and free its cached pages that are written already.

    Nothing but speed depends on it.
    """
    if IS_LINUX:
        os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_DONTNEED)
