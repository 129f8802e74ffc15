"""Memory maps of parts of files, and the way back from mapped memory to its place in a file."""

import ctypes
import mmap
import os
import weakref
from typing import Any

import numpy as np

from daqmill.data.kernel import U8, kernel

# Python's own mmap keeps a file descriptor open for each mapping, so libc is called here.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_MFD_CLOEXEC = 1  # from <sys/mman.h>
# When a page of a file is first read, Linux maps all cached pages in a block of this size.
_FAULT_AROUND_BYTES = 64 << 10


def _last_os_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class _SharedDescriptor:
    """The one descriptor that all mappings of a file share."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = os.dup(descriptor)
        weakref.finalize(self, os.close, self.descriptor).atexit = False


_files: weakref.WeakValueDictionary[tuple[int, int], _SharedDescriptor] = (
    weakref.WeakValueDictionary()
)


class _FileRange:
    """Memory that shows a range of a file, and which NumPy can view read-only."""

    def __init__(
        self, descriptor: int, offset: int, address: int, size: int, owner: object = None
    ) -> None:
        status = os.fstat(descriptor)
        self.address, self.offset, name = address, offset, (status.st_dev, status.st_ino)
        self.file = _files[name] = _files.get(name) or _SharedDescriptor(descriptor)
        self._owner = owner
        self.__array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, True),
        }


def mapped(descriptor: int, offset: int, size: int, populate: bool = True) -> U8:
    """Return a read-only view of a range of a file. It stays mapped while an array refers to it.

    `populate` maps all pages at once, which is quicker only if they will be read once, in order.
    """
    if offset + size > os.fstat(descriptor).st_size:
        raise OSError("it has become shorter since it was read")
    lead = offset % mmap.ALLOCATIONGRANULARITY
    address = _libc.mmap(
        None, lead + size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, offset - lead
    )
    if address == -1:
        raise _last_os_error()
    shown = _FileRange(descriptor, offset, address + lead, size)
    weakref.finalize(shown, _libc.munmap, address, lead + size).atexit = False
    memory = np.asarray(shown)
    if populate:
        # Otherwise unmapping moves each page to the list of those that are worth keeping cached.
        _libc.madvise(address, lead + size, mmap.MADV_SEQUENTIAL)
        _touch(memory)
    return memory


@kernel
def _touch(memory: U8) -> int:
    """Have all pages mapped. `MAP_POPULATE` is slower, and holds up other threads' mappings."""
    total = 0
    for at in range(0, len(memory), _FAULT_AROUND_BYTES):
        total += memory[at]
    return total


def view_of(memory: U8, descriptor: int, offset: int) -> U8:
    """Return a view like that of `mapped`, of `memory` that already maps a file from `offset`."""
    return np.asarray(_FileRange(descriptor, offset, memory.ctypes.data, len(memory), memory))


def nameless_file() -> int:
    """Return the descriptor of an empty file in memory. Conda's Pythons lack `os.memfd_create`."""
    descriptor: int = _libc.memfd_create(b"daqmill", _MFD_CLOEXEC)
    if descriptor == -1:
        raise _last_os_error()
    return descriptor


def place_of(memory: bytes | memoryview) -> tuple[int, int] | None:
    """Return the descriptor of the file that `memory` lies in, and its offset there.

    The result is None unless `mapped` gave that memory. The descriptor is open while it lives.
    """
    owner: Any = memory
    while isinstance(owner, memoryview | np.ndarray):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    if not isinstance(owner, _FileRange):
        return None
    into = np.frombuffer(memory, np.uint8).ctypes.data - owner.address
    return owner.file.descriptor, owner.offset + into
