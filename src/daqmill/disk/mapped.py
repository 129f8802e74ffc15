"""Parts of files in memory, and the way back from such memory to its place in the file."""

import ctypes
import mmap
import os
import weakref
from typing import Any

import numpy as np

from daqmill.data.kernel import U8

# Python's own mmap keeps a file descriptor open for each mapping.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_MFD_CLOEXEC = 1


def _failure() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class _File:
    """One descriptor for all mappings of a file."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = os.dup(descriptor)
        weakref.finalize(self, os.close, self.descriptor).atexit = False


_files: weakref.WeakValueDictionary[tuple[int, int], _File] = weakref.WeakValueDictionary()


class _Mapping:
    def __init__(self, descriptor: int, offset: int, size: int, populate: bool) -> None:
        lead, status = offset % mmap.ALLOCATIONGRANULARITY, os.fstat(descriptor)
        if offset + size > status.st_size:
            raise OSError("it has become shorter since it was read")
        flags = mmap.MAP_SHARED | mmap.MAP_POPULATE * populate
        address = _libc.mmap(None, lead + size, mmap.PROT_READ, flags, descriptor, offset - lead)
        if address == -1:
            raise _failure()
        weakref.finalize(self, _libc.munmap, address, lead + size).atexit = False
        self.address, self.offset, name = address + lead, offset, (status.st_dev, status.st_ino)
        self.file = _files[name] = _files.get(name) or _File(descriptor)
        self.__array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (self.address, True),
        }


def mapped(descriptor: int, offset: int, size: int, populate: bool = True) -> U8:
    """Read-only, and mapped for as long as an array refers to it.

    `populate` is quicker if all of it will be read, and wasted if not.
    """
    return np.asarray(_Mapping(descriptor, offset, size, populate))


def nameless_file() -> int:
    """The descriptor of an empty file in memory. Conda's Pythons lack `os.memfd_create`."""
    descriptor: int = _libc.memfd_create(b"daqmill", _MFD_CLOEXEC)
    if descriptor == -1:
        raise _failure()
    return descriptor


def place_of(memory: bytes | memoryview) -> tuple[int, int] | None:
    """A descriptor, open while `memory` lives, and an offset; if `mapped` gave that memory."""
    owner: Any = memory
    while isinstance(owner, memoryview | np.ndarray):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    if not isinstance(owner, _Mapping):
        return None
    into = np.frombuffer(memory, np.uint8).ctypes.data - owner.address
    return owner.file.descriptor, owner.offset + into
