"""Files that survive the death of their writer."""

import os
from pathlib import Path
from typing import Any

from daqmill.errors import RunError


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
        at = self.size
        self._dirty = True
        for piece in pieces:
            view = memoryview(piece)
            rest = view.cast("B") if view.nbytes else memoryview(b"")
            while rest:
                written = os.pwrite(self._descriptor, rest, at)
                rest, at = rest[written:], at + written
        self.size = at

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
