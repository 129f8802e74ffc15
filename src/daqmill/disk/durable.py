"""Ways to write files so that they survive the death of their writer, or of the machine."""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

from daqmill.disk.linux import release_cached_pages
from daqmill.errors import RunError

# One system call writes at most this many buffers.
_IOV_MAX = os.sysconf("SC_IOV_MAX")
# The disk is set to work after each step of this size. A step is long beside the cost of that
# call, and short beside a commit.
_STEP_BYTES = 16 << 20


def sync_path(path: Path) -> None:
    """Make a file's content, or a directory's names, durable."""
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
    """Write a file durably, and so that no reader ever finds only a part of it."""
    fresh = path.with_suffix(".tmp")
    try:
        fresh.write_bytes(content)
        rename(fresh, path)
    finally:
        fresh.unlink(missing_ok=True)


def size_of(pieces: Iterable[Any]) -> int:
    """Return the total bytes of some buffers."""
    return sum(memoryview(piece).nbytes for piece in pieces)


def write_at(descriptor: int, pieces: Iterable[Any], at: int) -> int:
    """Write contiguous buffers end to end from the offset `at`, and return where they end."""
    return max(_write_in_steps(descriptor, pieces, at), default=at)


def _write_in_steps(descriptor: int, pieces: Iterable[Any], at: int) -> Iterator[int]:
    """Do what `write_at` does, and yield the offset that each system call has reached."""
    views = [view for piece in pieces if (view := memoryview(piece)).nbytes]
    starts = list(accumulate((view.nbytes for view in views), initial=at))
    while at < starts[-1]:
        first = bisect_right(starts, at) - 1
        end = min(at + _STEP_BYTES, starts[min(first + _IOV_MAX, len(views))])
        last = bisect_left(starts, end) - 1
        step = views[first : last + 1]
        step[-1] = step[-1].cast("B")[: end - starts[last]]
        step[0] = step[0].cast("B")[at - starts[first] :]
        at += os.pwritev(descriptor, step, at)
        yield at


def lost_file_error(path: Path) -> RunError:
    """Return the error for a file of a run that somebody else has taken away or cut short."""
    return RunError(
        f"{path}: was deleted, moved or changed, so data that were committed are gone; "
        "put it back and use `daqmill run --resume`, or start a new run"
    )


class GrowingFile:
    """A file that is only appended to. Opening creates it, or cuts it back to `size`."""

    def __init__(self, path: Path, size: int) -> None:
        if size and (not path.exists() or path.stat().st_size < size):
            raise lost_file_error(path)
        self.path, self.size = path, size
        self._handed_over = size  # how far the disk has been asked to write
        # Without O_APPEND, a write would fill a file that was cut short with zeros, and hide that.
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        self._dirty = self._new = True
        os.ftruncate(self._descriptor, size)

    def append(self, *pieces: Any) -> None:
        """Write contiguous buffers. If that fails, none of them stays in the file."""
        self._dirty, end = True, self.size
        try:
            for end in _write_in_steps(self._descriptor, pieces, self.size):
                if end - self._handed_over >= _STEP_BYTES:
                    self._start_write_back(end)
        except OSError:
            os.ftruncate(self._descriptor, os.fstat(self._descriptor).st_size - (end - self.size))
            raise
        self.size = end

    def _start_write_back(self, end: int) -> None:
        """Have the disk write while more is appended, so that `sync` finds little left to do.

        The new pages stay cached, because they are not written yet.
        """
        start, self._handed_over = self._handed_over, end
        release_cached_pages(self._descriptor, start, end - start)

    def _is_intact(self) -> bool:
        """Return whether `path` still names this file, and its length is as written."""
        try:
            named = self.path.stat()
        except FileNotFoundError:
            return False
        return os.path.samestat(named, os.fstat(self._descriptor)) and named.st_size == self.size

    def sync(self) -> None:
        """Once this returns, all that was appended is durable, and is found under `path`."""
        if self._dirty:
            os.fsync(self._descriptor)
        if not self._is_intact():
            raise lost_file_error(self.path)
        if self._new:
            sync_path(self.path.parent)
        self._dirty = self._new = False

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1
