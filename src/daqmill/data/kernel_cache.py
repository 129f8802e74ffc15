"""Where Numba keeps the machine code of kernels.

Numba uses `NUMBA_CACHE_DIR`, the directory of the source, or the user's cache directory. On a batch
node none of those may be writable, and the code then goes to the temporary directory.
"""

import os
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba


def cached_njit(function: Callable[..., Any], *signature: Any, **options: Any) -> Any:
    """Return `numba.njit` of `function`, with a cache if there can be one."""
    with_cache = numba.njit(*signature, cache=True, **options)
    with suppress(RuntimeError):  # Numba raises this if it finds no directory to write to.
        return with_cache(function)
    with suppress(OSError, RuntimeError):
        numba.config.CACHE_DIR = os.environ["NUMBA_CACHE_DIR"] = str(_private_directory())
        return with_cache(function)
    return numba.njit(*signature, **options)(function)


def _private_directory() -> Path:
    """This user's temporary directory for the cache. Raises OSError if there can be none."""
    directory = Path(tempfile.gettempdir(), f"daqmill-numba-{os.getuid()}")
    directory.mkdir(mode=0o700, exist_ok=True)
    # Cached code is run, so nobody else may have been able to put any there.
    status = directory.lstat()
    shared = status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    if shared or not stat.S_ISDIR(status.st_mode):
        raise PermissionError(f"others can write to {directory}")
    return directory
