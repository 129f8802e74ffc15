"""Payloads in shared memory: frames as places in files, which another process maps read-only.

A frame that lies in a mapped file, such as an input, stays there. The others are copied to a
segment. A segment is lent as a descriptor with a shared lock, which the kernel keeps for as long as
any process has that descriptor, or a mapping of it. So a segment is never reused while it can be
read. It has no name, and goes when its last user does.
"""

import fcntl
import mmap
import os
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from daqmill.disk.mapped import mapped, nameless_file, place_of
from daqmill.wire import codec
from daqmill.wire.codec import Frame
from daqmill.wire.messages_pb2 import Payload

# Linux passes at most this many descriptors with one message.
MAX_DESCRIPTORS = 253
# A smaller frame is copied, so that whoever keeps it does not keep a whole segment.
_MIN_SHARED_BYTES = 64 << 10
# An unused segment is kept over the gap between two spills, and then given back to the system.
_KEEP_UNUSED_SECONDS = 5
# How often a bus should call `trim`, so that the time above is kept roughly.
TRIM_SECONDS = 2


class _Segment:
    """A file in memory, without a name, that this process writes and others read."""

    def __init__(self, size: int) -> None:
        self.descriptor, self.used = nameless_file(), 0.0
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        os.ftruncate(self.descriptor, size)
        self.memory = np.frombuffer(mmap.mmap(self.descriptor, size), np.uint8)

    def is_free(self) -> bool:
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        return True

    def lease(self) -> int:
        descriptor = os.open(f"/proc/self/fd/{self.descriptor}", os.O_RDONLY)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        self.used = time.monotonic()
        return descriptor


class Segments:
    """The segments of one process. They are used again: fresh memory costs three times a copy."""

    def __init__(self) -> None:
        self._all: list[_Segment] = []
        self._lock = threading.Lock()

    @contextmanager
    def lend(self, frames: Sequence[Frame]) -> Iterator[tuple[Payload, list[int]]]:
        """Gives the arguments of `borrowed`. Pass the descriptors on within this block."""
        payload, descriptors, rest = Payload(sizes=map(len, frames)), list[int](), list[Frame]()
        for index, frame in enumerate(frames):
            may_stay = len(frame) >= _MIN_SHARED_BYTES and len(descriptors) + 1 < MAX_DESCRIPTORS
            if may_stay and (place := place_of(frame)):
                descriptors.append(place[0])
                payload.places.add(frame=index, offset=place[1])
            else:
                rest.append(frame)
        pieces = [np.frombuffer(piece, np.uint8) for piece in codec.padded(rest)]
        size = sum(map(len, pieces))
        with self._lock:
            segment = self._free(size)
            lease = segment.lease()
        try:
            np.concatenate(pieces, out=segment.memory[:size])
            yield payload, [lease, *descriptors]
        finally:
            os.close(lease)

    def trim(self) -> None:
        """Let go of the segments that have not been needed lately."""
        with self._lock:
            self._all = [s for s in self._all if time.monotonic() < s.used + _KEEP_UNUSED_SECONDS]

    def _free(self, size: int) -> _Segment:
        for segment in self._all:
            if size <= len(segment.memory) and segment.is_free():
                return segment
        self._all.append(_Segment(max(2 * size, _MIN_SHARED_BYTES)))
        return self._all[-1]


def borrowed(payload: Payload, descriptors: Sequence[int], populate: bool) -> list[Frame]:
    """The frames that were lent. The descriptors may then be closed."""
    frames: dict[int, Frame] = {
        place.frame: mapped(descriptor, place.offset, payload.sizes[place.frame], populate).data
        for place, descriptor in zip(payload.places, descriptors[1:], strict=True)
    }
    rest = {index: size for index, size in enumerate(payload.sizes) if index not in frames}
    segment = mapped(descriptors[0], 0, sum(size + -size % 8 for size in rest.values()), populate)
    for index, frame in zip(rest, codec.split(segment.data, list(rest.values())), strict=True):
        frames[index] = frame if len(frame) >= _MIN_SHARED_BYTES else bytes(frame)
    return [frames[index] for index in range(len(frames))]
