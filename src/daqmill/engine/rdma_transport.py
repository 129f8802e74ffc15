"""Payloads by RDMA: the receiver reads them from the sender's memory.

The request and all that steers the read go over the data port's TCP connection. The queue pairs are
joined only after a request that proves the secret, so nobody else can read a buffer.
"""

import logging
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from daqmill.engine.transports import Carrier
from daqmill.errors import ConfigError
from daqmill.wire.codec import Frame

if TYPE_CHECKING:
    from daqmill.engine.verbs import QueuePair, RdmaPort

log = logging.getLogger(__name__)

# A read of this size takes far longer than it takes to start, and still shows progress often.
_READ_BYTES = 1 << 20
# A process must be able to lock at least a slice in memory.
_LEAST_LOCKED_BYTES = 64 << 20
# The sender tells the address and the key of its buffer. The receiver confirms each read.
_PLACE, _HAS_READ = struct.Struct("<QI"), b"\1"


def check_rdma() -> None:
    """Raise ConfigError unless this host has the library and an active port."""
    with _refusing():
        from daqmill.engine.verbs import local_addresses

        local_addresses()


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ConfigError(
            f'transport = "rdma" needs your system\'s package python3-pyverbs: {error}'
        ) from None
    except OSError as error:
        raise ConfigError(f'transport = "rdma": {error.strerror}') from None


def open_rdma_port(host: str) -> "RdmaPort":
    """The port for a process whose data port is at `host`. Raises ConfigError."""
    with _refusing():
        from daqmill.engine.verbs import RdmaPort

        port = RdmaPort(host)
    try:
        port.incoming.take(_LEAST_LOCKED_BYTES)
    except OSError as error:
        raise ConfigError(
            f'transport = "rdma" must lock its buffers in memory, so raise `ulimit -l` '
            f"({error.strerror})"
        ) from None
    return port


class RdmaCarrier:
    """The carrier that moves the bytes of one connection by RDMA."""

    def __init__(self, port: "RdmaPort", tcp: Carrier, progress: Callable[[], None]) -> None:
        self._port, self._tcp, self._progress = port, tcp, progress
        self._pair: QueuePair | None = None

    def send(self, pieces: list[Frame]) -> None:
        self._joined(sends=True)
        try:
            lease = self._port.outgoing.take(size := sum(map(len, pieces)))
        except OSError as error:  # The receiver would see only that its connection ends.
            log.warning("%s; `ulimit -l` may be too low", error.strerror)
            raise
        np.concatenate([np.frombuffer(piece, np.uint8) for piece in pieces], out=lease.memory)
        self._tcp.send([_PLACE.pack(lease.memory.ctypes.data, lease.region.rkey)])
        for _ in range(0, size, _READ_BYTES):
            self._tcp.receive(len(_HAS_READ))

    def receive(self, size: int) -> memoryview:
        pair, lease = self._joined(sends=False), self._port.incoming.take(size)
        address, key = _PLACE.unpack(self._tcp.receive(_PLACE.size))
        for at in range(0, size, _READ_BYTES):
            pair.read(lease, at, min(_READ_BYTES, size - at), address, key)
            self._tcp.send([_HAS_READ])
            self._progress()
        return lease.memory.data

    def close(self) -> None:
        if self._pair is not None:
            self._pair.close()
        self._tcp.close()

    def _joined(self, sends: bool) -> "QueuePair":
        if self._pair is None:
            from daqmill.engine.verbs import QueuePair

            self._pair = QueuePair(self._port, lets_read=sends)
            self._tcp.send([address := self._pair.address])
            self._pair.join(self._tcp.receive(len(address)))
        return self._pair
