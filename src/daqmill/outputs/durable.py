"""Files that survive the death of their writer."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from daqmill.errors import RunError

_IOV_MAX = os.sysconf("SC_IOV_MAX")


def sync_path(path: Path) -> None:
    """Make a file's content, or a folder's names, durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def rename(source: Path, target: Path) -> None:
    """Give a whole file its name, durably."""
    sync_path(source)
    source.replace(target)
    sync_path(target.parent)


def write_whole(path: Path, content: bytes) -> None:
    """Durably, and so that no reader finds a part of it."""
    fresh = path.with_suffix(".tmp")
    try:
        fresh.write_bytes(content)
        rename(fresh, path)
    finally:
        fresh.unlink(missing_ok=True)


def write_at(descriptor: int, pieces: Iterable[Any], at: int) -> int:
    """Write contiguous buffers end to end, and return where they stop."""
    views = [view for piece in pieces if (view := memoryview(piece)).nbytes]
    first = 0
    while first < len(views):
        written = os.pwritev(descriptor, views[first : first + _IOV_MAX], at)
        at += written
        while written and written >= views[first].nbytes:
            written, first = written - views[first].nbytes, first + 1
        if written:
            views[first] = views[first].cast("B")[written:]
    return at


class GrowingFile:
    """A file that is appended to. Opening creates it, or cuts it back to `size`."""

    def __init__(self, path: Path, size: int) -> None:
        if size and (not path.exists() or path.stat().st_size < size):
            raise RunError(f"{path}: {size} bytes were committed, but are gone; start a new run")
        self.path, self.size = path, size
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
        self._dirty = self._new = True
        os.ftruncate(self._descriptor, size)

    def append(self, *pieces: Any) -> None:
        """Write contiguous buffers. If that fails, `size` stays, and the next call starts there."""
        self._dirty = True
        self.size = write_at(self._descriptor, pieces, self.size)

    def sync(self) -> None:
        if self._dirty:
            os.fsync(self._descriptor)
        if self._new:
            sync_path(self.path.parent)
        self._dirty = self._new = False

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1
