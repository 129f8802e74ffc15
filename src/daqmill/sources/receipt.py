"""Reads whose size the kernel itself notes in a mapped file.

A process can be killed between a read and the line that notes how much it read. Those bytes would
then be lost without a trace. Two system calls of Linux store their result in the caller's memory
before they return: `recvmmsg` stores the size of a message, and `splice` stores the new offset in
the file. If that memory is a shared mapping, the note outlasts the process.
"""

import ctypes
import os
import socket

import numpy as np

from daqmill.data.kernel import I64, U8
from daqmill.disk.linux import IS_LINUX

# A receipt is a `struct mmsghdr` followed by its `struct iovec`. These are its 64-bit words.
RECEIPT_BYTES = 80
_IOVEC_ADDRESS, _IOVEC_COUNT = 2, 3
# The low half of RESULT is the message's size. Its high half is padding, which the kernel leaves
# alone, so one store can both clear the size and say which read the next size will belong to.
RESULT, TARGET_ADDRESS, TARGET_BYTES = 7, 8, 9

_SPLICE_F_NONBLOCK = 2  # as Linux defines it in <fcntl.h>

_libc = ctypes.CDLL(None, use_errno=True)
_int, _pointer = ctypes.c_int, ctypes.c_void_p
if IS_LINUX:
    _libc.recvmmsg.argtypes = [_int, _pointer, ctypes.c_uint, _int, _pointer]
    _libc.splice.argtypes = [_int, _pointer, _int, _pointer, ctypes.c_size_t, ctypes.c_uint]
    _libc.splice.restype = ctypes.c_ssize_t


def receipt_at(memory: U8) -> I64:
    """The receipt at the start of `memory`, made ready for this process. Its RESULT is kept."""
    words = memory[:RECEIPT_BYTES].view(np.int64)
    words[:RESULT] = 0
    words[_IOVEC_ADDRESS], words[_IOVEC_COUNT] = words[TARGET_ADDRESS:].ctypes.data, 1
    return words


def receive(descriptor: int, receipt_address: int) -> None:
    """Read from a socket to the receipt's target. Raises BlockingIOError if nothing is waiting."""
    _checked(_libc.recvmmsg(descriptor, receipt_address, 1, socket.MSG_DONTWAIT, None))


def splice(pipe: int, file: int, receipt_address: int, size: int) -> None:
    """Move bytes from a pipe to a file, at the offset in RESULT. Raises as `receive` does."""
    offset_address = receipt_address + 8 * RESULT
    _checked(_libc.splice(pipe, None, file, offset_address, size, _SPLICE_F_NONBLOCK))


def _checked(result: int) -> None:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
