import socket
import struct

import numpy as np
import pytest

from daqmill import RunError
from daqmill.sources import datagram_queue, udp
from daqmill.sources.address import Address
from tests.sources.reading import damage, free_port, keys, source, until


def lost(read):
    return sum(chunk.lost for chunk in read)


@pytest.fixture
def connect():
    """Gives a reader, and a function that sends it a datagram."""
    opened = []

    def connect(**more):
        port, sender = free_port(socket.SOCK_DGRAM), socket.socket(type=socket.SOCK_DGRAM)
        url = f"udp://127.0.0.1:{port}"
        keys = {"format": "records", "url": url, "fields": {"time": "u4"}, "tick": "1 ns"}
        reader = source("time", **keys, **more).open()
        opened.extend([sender, reader])
        sender.connect(("127.0.0.1", port))
        return reader, sender.send

    yield connect
    for closable in opened:
        closable.close()


def test_holes_in_the_sequence_are_counted_and_bad_datagrams_set_aside(connect):
    reader, send = connect(header={"sequence": "u1"})
    for number in 253, 254, 1, 2:
        send(struct.pack("<BII", number, number, number))
    send(b"\3bad")
    read = until(reader, damage, 10)
    assert keys(read) == [253, 253, 254, 254, 1, 1, 2, 2]
    assert (lost(read), damage(read)[0].raw) == (2, b"\3bad")


def test_a_datagram_that_comes_twice_is_read_once(connect):
    reader, send = connect(header={"sequence": "u1"})
    for number in 1, 2, 3, 2:
        send(struct.pack("<BI", number, number))
    read = until(reader, damage)
    assert (keys(read), lost(read)) == ([1, 2, 3], 0)
    assert "came twice" in damage(read)[0].detail


def test_only_the_first_bad_datagram_is_logged(connect, monkeypatch):
    logged = []
    monkeypatch.setattr(udp._log, "warning", lambda _, text: logged.append(text))
    reader, send = connect()
    for _ in range(2):
        send(b"bad")
        until(reader, damage)
    assert len(logged) == 1 and "a datagram of 3 bytes" in logged[0]


def test_a_port_that_is_taken_is_refused_with_the_fix():
    address = Address("udp", "127.0.0.1", free_port(socket.SOCK_DGRAM))
    with address.bind(socket.SOCK_DGRAM), pytest.raises(RunError, match=f"{address.port}.*in use"):
        address.bind(socket.SOCK_DGRAM)


@pytest.mark.parametrize("header", [{}, {"sequence": "u4"}])
def test_beyond_its_limit_every_datagram_is_either_read_or_counted(connect, monkeypatch, header):
    monkeypatch.setattr(datagram_queue, "QUEUE_BYTES", 200_000)
    monkeypatch.setattr(udp, "_SOCKET_BYTES", 100_000)
    reader, send = connect(header=header)
    read, sent = [], 0

    def balanced(new):
        return len(keys(read + new)) // 250 + lost(read + new) >= sent

    for _ in range(3):
        for number in range(sent, sent + 500):
            send(struct.pack("<I", number) * (250 + len(header)))
        sent += 500
        read += until(reader, balanced)
    received = keys(read)[::250]
    assert keys(read) == np.repeat(received, 250).tolist() and received == sorted(set(received))
    assert lost(read) > 0 and len(received) + lost(read) == 1500
