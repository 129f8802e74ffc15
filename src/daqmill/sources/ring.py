"""The ring: mapped files into which a live stream is received, and which are used over and over."""

import fcntl
import mmap
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from daqmill.data.kernel import U8
from daqmill.disk.mapped import nameless_file, view_of
from daqmill.sources import receipt
from daqmill.sources.decoder import Window
from daqmill.sources.receipt import RESULT, TARGET_ADDRESS, TARGET_BYTES

# The data of a file begin here, in the first cache line after its receipt.
DATA_START_BYTES = 128
# A stream begins at a multiple of this, so that a decoder can use its words where they lie.
ALIGNMENT_BYTES = 8
_PREFIX = "ring-"


class RingFile:
    """One file of the ring. It begins with a receipt, which says how far the file is filled.

    The reader calls `prepare`, and the connection then fills the file by one of four methods. Each
    returns how many bytes it has added, which is 0 at the end of a stream.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.memory = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
        self._address = self.memory.ctypes.data
        self._receipt = receipt.receipt_at(self.memory)
        self._start = self._stop = DATA_START_BYTES

    @property
    def filled(self) -> int:
        """The offset at which the last read ended, also if its process was killed in it."""
        return sum(divmod(int(self._receipt[RESULT]), 1 << 32))

    def prepare(self, start: int, stop: int) -> None:
        """Have the next read put its bytes at `start`, and end by `stop`."""
        self._start, self._stop = start, stop
        self._receipt[RESULT] = start << 32

    def receive_from(self, socket: int) -> int:
        self._receipt[TARGET_ADDRESS] = self._address + self._start
        self._receipt[TARGET_BYTES] = self._stop - self._start
        receipt.receive(socket, self._address)
        return self.filled - self._start

    def splice_from(self, pipe: int) -> int:
        self._receipt[RESULT] = self._start
        receipt.splice(pipe, self._descriptor, self._address, self._stop - self._start)
        return self.filled - self._start

    def read_from(self, device: int) -> int:
        """This leaves no receipt, so a successor cannot continue after it."""
        return os.readv(device, [self.memory[self._start : self._stop].data])

    def copy_from(self, data: U8) -> int:
        """Take as much of `data` as fits. This leaves no receipt either."""
        count = min(len(data), self._stop - self._start)
        self.memory[self._start : self._start + count] = data[:count]
        return count

    def lend(self, start: int, stop: int) -> U8:
        """Bytes that stay as they are for as long as any process refers to them.

        They come with a descriptor that has a shared lock. The kernel keeps that lock while any
        process has a copy of the descriptor, or a mapping that was made through one.
        """
        lease = os.open(f"/proc/self/fd/{self._descriptor}", os.O_RDONLY)
        try:
            fcntl.flock(lease, fcntl.LOCK_SH)
            return view_of(self.memory[start:stop], lease, start)
        finally:
            os.close(lease)

    @property
    def is_lent(self) -> bool:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        return False

    def close(self) -> None:
        os.close(self._descriptor)


class RingWindow(NamedTuple):
    """The place of some rows' bytes in the ring, and all that is needed to decode them again."""

    file: int
    start: int
    stop: int
    offset: int  # as in `Window`
    final: bool
    state: Any  # that of the decoder before this window
    used: int  # how many of the bytes gave the rows
    checksum: bytes  # of those bytes


class Ring:
    """The numbered files that hold a live stream's bytes.

    With a `directory`, the ring is the SEB's spool of those bytes. Without one, the files exist
    only in memory. A file is used again once no replay needs it and no row refers to it, so the
    ring grows no larger than what the SEB and the other services hold at once.
    """

    def __init__(self, directory: Path | None = None) -> None:
        self._directory = directory
        self._files: dict[int, RingFile] = {}
        self._needed: set[int] = set()  # the files with rows that a successor would replay
        self._latest: RingWindow | None = None
        for path in directory.glob(f"{_PREFIX}*") if directory else ():
            if path.stat().st_size > DATA_START_BYTES:
                self._files[int(path.name.removeprefix(_PREFIX))] = RingFile(
                    os.open(path, os.O_RDWR)
                )
            else:  # Its maker died before it had a size.
                path.unlink()

    def file(self, number: int) -> RingFile:
        return self._files[number]

    def next_file(self, current: int, size: int) -> RingFile:
        """An empty file with the number after `current`, and room for at least `size` bytes."""
        size += DATA_START_BYTES + -size % ALIGNMENT_BYTES
        self._remove(current + 1)  # An earlier SEB may have begun it, but has recorded nothing.
        spare = self._spare(current, size)
        file = self._create(current + 1, size) if spare is None else self._files.pop(spare)
        file.prepare(DATA_START_BYTES, DATA_START_BYTES)
        if spare is not None and self._directory:
            _path(self._directory, spare).rename(_path(self._directory, current + 1))
        self._files[current + 1] = file
        return file

    def keep(self, number: int, start: int, window: Window, state: Any, used: int) -> None:
        """Note that the bytes at `start` of a file gave rows, and keep them for a replay."""
        if self._directory:
            stop, checksum = start + len(window.data), _checksum(window.data[:used])
            self._latest = RingWindow(
                number, start, stop, window.offset, window.final, state, used, checksum
            )
            self._needed.add(number)

    def take_latest(self) -> RingWindow | None:
        """What was kept since the last call, for the SEB to put into its record of the read."""
        latest, self._latest = self._latest, None
        return latest

    def replay(self, kept: RingWindow) -> Window | None:
        """The window that an earlier SEB decoded, or None if the ring no longer has its bytes."""
        file = self._files.get(kept.file)
        if file is None or len(file.memory) < kept.stop:
            return None
        data = file.lend(kept.start, kept.stop)
        if _checksum(data[: kept.used]) != kept.checksum:
            return None
        self._needed.add(kept.file)
        return Window(data, kept.offset, kept.final)

    def trim(self, number: int) -> None:
        """No replay will need the files before this one."""
        self._needed = {needed for needed in self._needed if needed >= number}

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()

    def _spare(self, current: int, size: int) -> int | None:
        """The newest file that can be used again, which is the likeliest to be in a cache."""
        for number in sorted(self._files.keys() - self._needed, reverse=True):
            if number < current and len(self._files[number].memory) < size:
                self._remove(number)
            elif number < current and not self._files[number].is_lent:
                return number
        return None

    def _create(self, number: int, size: int) -> RingFile:
        path = self._directory and _path(self._directory, number)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o644) if path else nameless_file()
        try:
            # Without this, a full disk would show only when the mapping is written to.
            os.posix_fallocate(descriptor, 0, size)
            return RingFile(descriptor)
        except OSError as error:
            os.close(descriptor)
            error.filename = path
            raise

    def _remove(self, number: int) -> None:
        if number in self._files:
            self._files.pop(number).close()
            if self._directory:
                _path(self._directory, number).unlink()


def _path(directory: Path, number: int) -> Path:
    return directory / f"{_PREFIX}{number:06}"


def _checksum(data: U8) -> bytes:
    digest = xxhash.xxh3_64()
    digest.update(data.data)
    return digest.digest()
