"""An SEB that is killed loses nothing of a source whose sockets a holder keeps open."""

import itertools
import multiprocessing
import os
import random
import signal
import socket
import struct
import time
from contextlib import closing

import numpy as np
import pytest

from daqmill.config.load import validate
from daqmill.rows import START
from daqmill.services.seb.reader import SourceReader
from daqmill.services.seb.reads import DecisionsSinceRead
from daqmill.sources import receipt, udp
from daqmill.sources.datagram_queue import DatagramQueue
from daqmill.sources.holder import Session, SocketHolder
from daqmill.wire.messages_pb2 import Anchor
from tests.formats.lmd_bytes import buffers, packed, simple
from tests.sources.reading import free_port

FORK = multiprocessing.get_context("fork")
REQUEST = DecisionsSinceRead(Anchor(source="a", key=1), START)
RECORDS = {"format": "records", "fields": {"number": "<u4", "rest": "u1"}}


@pytest.fixture
def holder():
    with closing(SocketHolder()) as holder:
        yield holder


def configure(directory, **keys):
    tables = {"build": {"by": "number"}, "sources": {"a": keys | {"buffer": "100 kB"}}}
    return validate(tables, directory)


def records(first, stop):
    return b"".join(struct.pack("<IB", number, number % 251) for number in range(first, stop))


def killed_seb(config, holder, rng):
    """Run an SEB that is killed just after the kernel has given it bytes, or at any moment."""
    reading, in_read, calls = FORK.Event(), rng.random() < 0.5, rng.randrange(20)

    def deadly(call):
        def wrapper(*arguments):
            call(*arguments)
            if next(count) == calls:
                os.kill(os.getpid(), signal.SIGKILL)

        count = itertools.count()
        return wrapper

    def main():
        reader = SourceReader(config, "a", 1, 0, holder)
        while reader.read(REQUEST).replayed:
            pass
        if in_read:
            receipt.receive, receipt.splice = deadly(receipt.receive), deadly(receipt.splice)
        reading.set()
        while True:
            reader.read(REQUEST)

    process = FORK.Process(target=main)
    process.start()
    assert reading.wait(30)
    process.join(rng.uniform(0, 0.06))
    process.kill()
    process.join()
    assert process.exitcode == -signal.SIGKILL


def read_until(reader, enough):
    steps, deadline = [], time.monotonic() + 30
    while not (steps and enough(steps[-1].report)):
        assert time.monotonic() < deadline
        steps += reader.read(REQUEST).steps
    return steps


def keys_of(steps):
    blocks = [rows for step in steps for rows in step.blocks] + steps[-1].undecided
    return [key for rows in blocks for key in rows.key.tolist()]


def connected(kind, directory, holder):
    """A configuration, its first SEB, a function that sends to it, and the sender to close."""
    if kind == "pipe":
        os.mkfifo(directory / "pipe")
        config = configure(directory, url="pipe", **RECORDS)
        reader = SourceReader(config, "a", 1, 0, holder)
        reader.read(REQUEST)
        pipe = (directory / "pipe").open("wb", buffering=0)
        return config, reader, pipe.write, pipe
    if kind in ("listen", "udp"):
        family = socket.SOCK_DGRAM if kind == "udp" else socket.SOCK_STREAM
        port, sender = free_port(family), socket.socket(type=family)
        url = f"{'udp' if kind == 'udp' else 'tcp'}://:{port}"
        config = configure(directory, url=url, listen=True, **RECORDS)
        reader = SourceReader(config, "a", 1, 0, holder)
        reader.read(REQUEST)
        sender.connect(("127.0.0.1", port))
    else:
        with socket.create_server(("127.0.0.1", 0)) as server:
            url = f"{kind}://:{server.getsockname()[1]}"
            config = configure(
                directory, url=url, **RECORDS if kind == "tcp" else {"format": "lmd"}
            )
            reader = SourceReader(config, "a", 1, 0, holder)
            for _ in range(2):
                reader.read(REQUEST)
            sender = server.accept()[0]
    for _ in range(2):
        reader.read(REQUEST)
    return config, reader, sender.sendall, sender


@pytest.mark.parametrize("kind", ["listen", "tcp", "pipe", "mbs", "udp"])
def test_a_successor_continues_at_the_exact_byte(tmp_path, holder, kind):
    config, first, send, sender = connected(kind, tmp_path, holder)
    first.close(forget=False, hand_over=True)
    rng, count = random.Random(kind), 2000 if kind == "udp" else 20_000
    data, sent = records(1, count + 1), list(range(1, count + 1))
    if kind == "mbs":
        events = simple(count // 4)
        data = b"".join(packed(words) for words in [[1, 512, 4, 2], *buffers(events)])
        count, sent = len(events), None
    piece = 50 if kind == "udp" else len(data) // 500 + 1

    def send_slowly():
        for at in range(0, len(data), piece):
            send(data[at : at + piece])
            time.sleep(piece / len(data))

    sending = FORK.Process(target=send_slowly)
    sending.start()
    while sending.is_alive():
        killed_seb(config, holder, rng)
    last = SourceReader(config, "a", 1, 0, holder)
    steps = read_until(last, lambda report: report["read"] >= count)
    last.close(forget=True)
    sender.close()
    found, report = keys_of(steps), steps[-1].report
    assert found == (sent or list(range(found[0], found[0] + count)))
    assert (report["outages"], report["damage"], report["lost"]) == ([], [], 0)


def test_datagrams_that_overflow_while_no_seb_reads_are_counted(tmp_path, holder, monkeypatch):
    monkeypatch.setattr(udp, "_SOCKET_BYTES", 100_000)
    config, first, send, sender = connected("udp", tmp_path, holder)
    first.close(forget=False, hand_over=True)
    for number in range(1, 2001):
        send(records(number, number + 1))
    sender.close()
    successor = SourceReader(config, "a", 1, 0, holder)
    steps = read_until(successor, lambda report: report["read"] + report["lost"] >= 2000)
    successor.close(forget=True)
    found, [outage] = keys_of(steps), steps[-1].report["outages"]
    assert len(found) > 0 and found == list(range(1, len(found) + 1))
    assert (outage["cause"], outage["count"]) == ("rows lost", 2000 - len(found))


def test_without_its_holder_a_successor_records_an_outage(tmp_path, holder):
    config, first, send, sender = connected("listen", tmp_path, holder)
    send(records(1, 100))
    read_until(first, lambda report: report["read"] == 99)
    first.close(forget=False)
    assert sender.recv(1) == b""
    sender.close()
    successor = SourceReader(config, "a", 1, 0, holder)
    steps = read_until(successor, lambda report: report["outages"])
    successor.close(forget=True)
    assert keys_of(steps) == list(range(1, 100))
    assert steps[-1].report["outages"][0]["cause"] == "restarted"


def test_what_another_session_has_left_is_closed(holder):
    ours, theirs = socket.socketpair()
    old = Session(holder, None)
    old.hold(connection=ours)
    ours.close()
    successor = Session(holder, {"session": old.name})
    with successor.inherit_socket("connection") as inherited:
        inherited.send(b"open")
    assert successor.continued and theirs.recv(10) == b"open"
    assert not Session(holder, {"session": "of another run"}).continued
    assert theirs.recv(10) == b""
    theirs.close()


def test_a_datagram_that_was_received_but_not_counted_is_found():
    sender, receiver = socket.socketpair(type=socket.SOCK_DGRAM)
    queue = DatagramQueue(receiver, None)
    memory = os.dup(queue.descriptor)
    sender.send(b"first")
    while not len(queue.sizes_from(0)):
        time.sleep(0.001)
    queue.close()
    # The thread has prepared the next read. Make just that call, as a thread that dies in it does.
    sender.send(b"second")
    words = receipt.receipt_at(np.memmap(f"/proc/self/fd/{memory}", np.uint8))
    receipt.receive(receiver.fileno(), words.ctypes.data)
    successor = DatagramQueue(receiver, memory)
    found = successor.copy(0, successor.sizes_from(0))
    for each in successor, sender, receiver:
        each.close()
    assert (found.data.tobytes(), found.bounds.tolist()) == (b"firstsecond", [0, 5, 11])
