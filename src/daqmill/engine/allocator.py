"""Keeps the allocator and the garbage collector out of the way of slices."""

import ctypes
import gc
import platform

import pyarrow as pa

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def keep_memory() -> None:
    """Make this process keep the memory that it frees, and collect garbage less often."""
    # Imports have made objects that would be searched for garbage again and again.
    gc.freeze()
    gc.set_threshold(2000)
    # By default glibc hands large arrays back at once, and every new one costs page faults.
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        # Arrays are made on one thread and freed on another, so one heap serves them best.
        mallopt(_M_ARENA_MAX, 1)
        pa.set_memory_pool(pa.system_memory_pool())
