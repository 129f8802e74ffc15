"""A queue of datagrams in shared memory, and the thread that fills it from a UDP socket.

A UDP sender cannot be made to wait, so the thread never needs the GIL.
"""

import mmap
import os
import select
import socket
import threading
from typing import Any

import numba
import numpy as np

from daqmill.data.kernel import I64, U8, Out, kernel
from daqmill.disk.mapped import nameless_file
from daqmill.sources.decoder import Datagrams, joined
from daqmill.sources.receipt import RECEIPT_BYTES, RESULT, TARGET_ADDRESS, TARGET_BYTES, receipt_at

# The queue bridges a quarter of a second in which the SEB does not read: at 1 Gbit/s, or at a
# million datagrams a second.
QUEUE_BYTES, QUEUE_DATAGRAMS = 32 << 20, 1 << 18
# No UDP datagram is larger.
_MAX_DATAGRAM_BYTES = 1 << 16
# While datagrams keep coming, the thread sleeps this long between bursts. Being woken for each
# datagram would cost more than reading it.
_BURST_MICROSECONDS = 200
# An idle thread looks this often whether it should stop, which no user will notice.
_IDLE_MILLISECONDS = 20
_DONT_WAIT = int(socket.MSG_DONTWAIT)

# The counters that the two threads share: the datagrams received and freed, and the order to stop.
_RECEIVED, _FREED, _STOP = range(3)
# The receipt's result has the number of the awaited datagram in its high half, cut to 31 bits. Its
# low half has this value until the kernel puts the size there.
_NUMBER_MASK, _NO_SIZE = 0x7FFFFFFF, 0xFFFFFFFF

_int, _long = numba.int32, numba.int64
_recvmmsg = numba.types.ExternalFunction("recvmmsg", _int(_int, _long, _int, _int, _long))
_poll = numba.types.ExternalFunction("poll", _int(_long, _long, _int))
_usleep = numba.types.ExternalFunction("usleep", _int(_int))


def _fence_signature(_context: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, _arguments: Any) -> None:
        builder.fence("acq_rel")

    return numba.void(), generate


# A memory barrier, which orders a thread's reads and writes as the other thread sees them.
_fence = numba.extending.intrinsic(_fence_signature)


@kernel
def _receive(
    descriptor: int,
    pollfd: Out[U8],
    receipt: Out[I64],
    data: Out[U8],
    starts: Out[I64],
    sizes: Out[I64],
    counters: Out[I64],
) -> None:
    """Fill the queue until told to stop. `starts` only rise, and are taken modulo `len(data)`."""
    count, slots = counters[_RECEIVED], len(starts)
    at = starts[(count - 1) % slots] + sizes[(count - 1) % slots] if count else 0
    receipt[TARGET_BYTES] = _MAX_DATAGRAM_BYTES
    busy = False
    while not counters[_STOP]:
        _fence()
        freed = counters[_FREED]
        if at % len(data) + _MAX_DATAGRAM_BYTES > len(data):
            at += len(data) - at % len(data)
        oldest = starts[freed % slots] if freed < count else at
        full = count - freed >= slots or at + _MAX_DATAGRAM_BYTES - oldest > len(data)
        if not full:
            starts[count % slots] = at
            receipt[TARGET_ADDRESS] = np.int64(data.ctypes.data) + at % len(data)
            receipt[RESULT] = (count & _NUMBER_MASK) << 32 | _NO_SIZE
        if not full and _recvmmsg(descriptor, np.int64(receipt.ctypes.data), 1, _DONT_WAIT, 0) == 1:
            _fence()
            sizes[count % slots] = size = receipt[RESULT] & _NO_SIZE
            at, count, busy = at + size, count + 1, True
            _fence()
            counters[_RECEIVED] = count
        elif busy or full:
            _usleep(_BURST_MICROSECONDS)
            busy = False
        else:
            _poll(np.int64(pollfd.ctypes.data), 1, _IDLE_MILLISECONDS)


@kernel
def _exchange(counters: Out[I64], freed: int) -> int:
    """Free the datagrams below `freed`, and return how many have been received."""
    _fence()
    counters[_FREED] = freed
    received = counters[_RECEIVED]
    _fence()
    return int(received)


class DatagramQueue:
    """The datagrams of one socket, numbered from 0 in the order of their arrival.

    All of its state is in a file in memory. Whoever has that file and the socket can go on where a
    killed process stopped, without losing a datagram.
    """

    def __init__(self, receiver: socket.socket, descriptor: int | None) -> None:
        """`descriptor` is that of an earlier queue of the socket, if there was one."""
        ends = np.cumsum([RECEIPT_BYTES, 8 * 3, 8 * QUEUE_DATAGRAMS, 8 * QUEUE_DATAGRAMS])
        self.descriptor = nameless_file() if descriptor is None else descriptor
        os.ftruncate(self.descriptor, int(ends[-1]) + QUEUE_BYTES)
        memory = np.frombuffer(mmap.mmap(self.descriptor, 0), np.uint8)
        head, *numbers, self._data = np.split(memory, ends)
        self._counters, self._starts, self._sizes = (each.view(np.int64) for each in numbers)
        receipt, count = receipt_at(head), int(self._counters[_RECEIVED])
        number, size = divmod(int(receipt[RESULT]), 1 << 32)
        if descriptor is None:
            receipt[RESULT] = _NO_SIZE
        elif number == count & _NUMBER_MASK and size != _NO_SIZE:
            # The last process was killed between receiving a datagram and counting it.
            self._sizes[count % QUEUE_DATAGRAMS] = size
            self._counters[_RECEIVED] = count + 1
        self._counters[_STOP] = 0
        pollfd = np.array([(receiver.fileno(), select.POLLIN, 0)], "i4,i2,i2").view(np.uint8)
        shared = receipt, self._data, self._starts, self._sizes, self._counters
        arguments = (receiver.fileno(), pollfd, *shared)
        self._thread = threading.Thread(target=_receive, args=arguments, name="udp", daemon=True)
        self._thread.start()

    def sizes_from(self, first: int) -> I64:
        """Free the datagrams before `first`, and return the sizes of those that are waiting."""
        return self._sizes[np.arange(first, _exchange(self._counters, first)) % QUEUE_DATAGRAMS]

    def copy(self, first: int, sizes: I64) -> Datagrams:
        """The waiting datagrams from `first` on that have these sizes."""
        slots = np.arange(first, first + len(sizes)) % QUEUE_DATAGRAMS
        starts = self._starts[slots] % len(self._data)
        return Datagrams(joined(self._data, starts, starts + sizes), np.append(0, np.cumsum(sizes)))

    def close(self) -> None:
        self._counters[_STOP] = 1
        self._thread.join()
        os.close(self.descriptor)
