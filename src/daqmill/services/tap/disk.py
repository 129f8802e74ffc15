"""The error that a tap gives when it cannot write."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from daqmill.disk.durable import lost_file_error
from daqmill.errors import RESUME_ADVICE, RunError


@contextmanager
def writing(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not directory.exists() and isinstance(error, FileNotFoundError):
            raise lost_file_error(directory) from None
        directory = directory.resolve()
        disk = next(path for path in (directory, *directory.parents) if path.is_mount())
        raise RunError(
            f"cannot write {error.filename or directory}: {error.strerror} (the disk at {disk} "
            f"has {shutil.disk_usage(disk).free // 10**6} MB free); "
            f"make writing possible again{RESUME_ADVICE}"
        ) from None
