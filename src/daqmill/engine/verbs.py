"""An InfiniBand or RoCE port, its registered buffers and its queue pairs, through pyverbs."""

import errno
import mmap
import os
import secrets
import socket
import struct
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import IPv6Address, ip_address
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pyverbs import addr, cq, device, mr, pd, qp, wr
from pyverbs.pyverbs_error import PyverbsError

from daqmill.data.kernel import U8

# These are from <infiniband/verbs.h>. The releases of pyverbs give them different names.
_LOCAL_WRITE, _REMOTE_READ = 1, 4
_PORT_ACTIVE, _ETHERNET, _ROCE_V2 = 4, 2, 2
_RELIABLE_CONNECTION, _READ = 2, 4

# A packet is sent again after 4.096 us times 2 to this power, which is half a second, and so often.
_TIMEOUT_EXPONENT, _RETRIES = 17, 7
# RoCE v2 packets may pass this many routers, as IP packets may by default.
_HOP_LIMIT = 64
# pyverbs can wait for a read only while it holds Python's lock, so the wait is a loop of sleeps.
_POLL_SECONDS = 50e-6
# Linux lists a device's addresses in at most 64 kB, which is room for this many.
_MOST_ADDRESSES = 2047
# Buffers have sizes that are powers of two from this on, so that most payloads find one that fits.
_SMALLEST_BUFFER_BYTES = 256 << 10
# An unused buffer is kept over the gap between two spills, and then given back to the system.
_KEEP_UNUSED_SECONDS = 60
# This is a queue pair's address: the port's GID, LID and MTU, its number, and its first packet's.
QUEUE_PAIR_ADDRESS = struct.Struct("<16sHBII")


@contextmanager
def _os_errors() -> Iterator[None]:
    try:
        yield
    except PyverbsError as error:
        raise OSError(errno.EIO, f"RDMA: {error}") from None


class Lease(NamedTuple):
    """Registered memory. Its buffer is used again once nothing refers to `memory`."""

    memory: U8
    region: Any


class RegisteredBuffers:
    """The buffers with one kind of access. Registering is slow, so each is used many times."""

    def __init__(self, domain: Any, access: int) -> None:
        self._domain, self._access = domain, access
        # Finalizers append to these on any thread, and a deque needs no lock for that.
        self._free = defaultdict[int, deque[tuple[float, mmap.mmap, Any]]](deque)

    def take(self, size: int) -> Lease:
        capacity = max(1 << (size - 1).bit_length(), _SMALLEST_BUFFER_BYTES)
        free = self._free[capacity]
        try:
            _, buffer, region = free.pop()
        except IndexError:
            buffer = mmap.mmap(-1, capacity, mmap.MAP_PRIVATE)
            address = np.frombuffer(buffer, np.uint8).ctypes.data
            with _os_errors():
                region = mr.MR(self._domain, capacity, self._access, address=address)
        memory = np.frombuffer(buffer, np.uint8, size)
        weakref.finalize(memory, lambda: free.append((time.monotonic(), buffer, region)))
        return Lease(memory, region)

    def trim(self) -> None:
        """Let go of the buffers that have not been needed lately."""
        for free in list(self._free.values()):
            try:
                while (oldest := free.popleft())[0] + _KEEP_UNUSED_SECONDS < time.monotonic():
                    oldest[2].close()
                free.appendleft(oldest)
            except IndexError:
                continue


class _LocalAddress(NamedTuple):
    """One of the addresses (GIDs) of an active port."""

    device: str
    port: int
    gid_index: int
    gid: IPv6Address
    is_infiniband: bool


def local_addresses() -> list[_LocalAddress]:
    """Raises OSError if there are none."""
    found = list[_LocalAddress]()
    with _os_errors():
        # Without its kernel driver, libibverbs gives an error in place of an empty list.
        devices = device.get_device_list() if Path("/dev/infiniband").is_dir() else []
        for name in (each.name.decode() for each in devices):
            with device.Context(name=name) as context:
                found += _addresses_of(name, context)
    if not found:
        raise OSError(errno.ENODEV, "this host has no active InfiniBand or RoCE port")
    return found


def _addresses_of(name: str, context: Any) -> Iterator[_LocalAddress]:
    for entry in context.query_gid_table(_MOST_ADDRESSES):
        port = context.query_port(entry.port_num)
        is_infiniband = port.link_layer != _ETHERNET
        if port.state == _PORT_ACTIVE and (is_infiniband or entry.gid_type == _ROCE_V2):
            gid = IPv6Address(context.query_gid(entry.port_num, entry.gid_index).gid)
            yield _LocalAddress(name, entry.port_num, entry.gid_index, gid, is_infiniband)


def _chosen_address(host: str) -> _LocalAddress:
    """The RoCE address that is `host`, or else the only port. DAQMILL_RDMA_PORT narrows them."""
    found = local_addresses()
    ports = sorted({f"{each.device}:{each.port}" for each in found})
    if wanted := os.environ.get("DAQMILL_RDMA_PORT"):
        found = [each for each in found if f"{each.device}:{each.port}" == wanted]
    ours = {ip_address(info[4][0]) for info in socket.getaddrinfo(host, None)}
    found = [each for each in found if (each.gid.ipv4_mapped or each.gid) in ours] or found
    if len({(each.device, each.port) for each in found}) != 1:
        choices = ", ".join(ports)
        raise OSError(errno.ENODEV, f"set DAQMILL_RDMA_PORT to one of the active ports: {choices}")
    # On Ethernet, an address that is valid only on one link may have no route to it.
    return min(found, key=lambda each: each.gid.is_link_local and not each.is_infiniband)


class RdmaPort:
    """The port of this process. Others can read its `outgoing` buffers, and can write nothing."""

    def __init__(self, host: str) -> None:
        """Raises OSError if there is no port to use."""
        with _os_errors():
            self.address = _chosen_address(host)
            self.context = device.Context(name=self.address.device)
            self.domain = pd.PD(self.context)
        self.outgoing = RegisteredBuffers(self.domain, _REMOTE_READ)
        self.incoming = RegisteredBuffers(self.domain, _LOCAL_WRITE)


class QueuePair:
    """One end of a reliable connection. It takes packets only from the end that it is joined to."""

    def __init__(self, port: RdmaPort, lets_read: bool) -> None:
        self._port, self._access = port, _REMOTE_READ if lets_read else 0
        self._first_packet = secrets.randbits(24)
        with _os_errors():
            self._link = port.context.query_port(port.address.port)
            self._done = cq.CQ(port.context, 2)
            one_at_a_time = qp.QPCap(max_send_wr=1, max_recv_wr=1)
            kind = qp.QPInitAttr(
                _RELIABLE_CONNECTION, scq=self._done, rcq=self._done, cap=one_at_a_time
            )
            self.verbs = qp.QP(port.domain, kind)

    @property
    def address(self) -> bytes:
        port = self._port.address.gid.packed, self._link.lid, self._link.active_mtu
        return QUEUE_PAIR_ADDRESS.pack(*port, self.verbs.qp_num, self._first_packet)

    def join(self, address: bytes | memoryview) -> None:
        gid, lid, mtu, number, first_packet = QUEUE_PAIR_ADDRESS.unpack(address)
        own, settings = self._port.address, qp.QPAttr()
        with _os_errors():
            target = addr.GID(IPv6Address(gid).exploded)
            route = addr.GlobalRoute(dgid=target, sgid_index=own.gid_index, hop_limit=_HOP_LIMIT)
            settings.ah_attr = addr.AHAttr(dlid=lid, port_num=own.port, is_global=1, gr=route)
            settings.port_num, settings.path_mtu = own.port, min(mtu, self._link.active_mtu)
            settings.dest_qp_num, settings.qp_access_flags = number, self._access
            settings.rq_psn, settings.sq_psn = first_packet, self._first_packet
            settings.max_rd_atomic = settings.max_dest_rd_atomic = 1
            settings.timeout, settings.retry_cnt = _TIMEOUT_EXPONENT, _RETRIES
            self.verbs.to_rts(settings)

    def read(self, into: Lease, at: int, size: int, address: int, key: int) -> None:
        """Fill `size` bytes from `at` on with those at the other end's `address + at`."""
        place = wr.SGE(into.memory.ctypes.data + at, size, into.region.lkey)
        request = wr.SendWR(opcode=_READ, num_sge=1, sg=[place])
        request.set_wr_rdma(key, address + at)
        self.carry_out(request)

    def carry_out(self, request: Any) -> None:
        """The device ends every request, at the latest after its retries. Raises OSError."""
        with _os_errors():
            self.verbs.post_send(request)
            while not (completions := self._done.poll()[1]):
                time.sleep(_POLL_SECONDS)
        if status := completions[0].status:
            raise OSError(errno.EIO, f"RDMA: {cq.cqe_status_to_str(status)}")

    def close(self) -> None:
        self.verbs.close()
        self._done.close()
