"""The bus between a supervisor's processes."""

import os
import select
import signal
import threading
from contextlib import closing
from multiprocessing import get_context
from queue import SimpleQueue

import numpy as np
import pytest

from daqmill.disk.mapped import mapped, place_of
from daqmill.engine.local_bus import Inboxes, LocalBus
from daqmill.engine.service import ALL, Message
from daqmill.wire.messages_pb2 import Envelope, Flush, Heartbeat


@pytest.fixture
def inboxes():
    with closing(Inboxes([["a"], ["b", "b2"], ["c"]])) as inboxes:
        yield inboxes


def join(inboxes, address):
    bus, arrived = LocalBus(inboxes, [address]), SimpleQueue()
    bus.start(arrived.put, arrived.put)
    return bus, lambda: arrived.get(timeout=60)


def flush(to, key, payload=None):
    return Message(to, Envelope(sender="a", flush=Flush(key=key)), payload)


def test_messages_of_any_size_arrive_whole_and_in_order(inboxes):
    (sender, _), (_, receive) = join(inboxes, "a"), join(inboxes, "b")
    sizes = [0, 1, 4000, 4100, 1_000_000, 3]
    for size in sizes:
        sender.send(flush("b2", size, np.arange(size)))
    sender.send(Message("b", Envelope(heartbeat=Heartbeat(failure="x" * 10**6))))
    for size in sizes:
        message = receive()
        assert (message.to, message.envelope.flush.key) == ("b2", size)
        assert np.array_equal(message.payload, np.arange(size))
    message = receive()
    assert (len(message.envelope.heartbeat.failure), message.payload) == (10**6, None)


def test_a_mapped_file_is_passed_without_a_copy(inboxes, tmp_path):
    (sender, _), (_, receive) = join(inboxes, "a"), join(inboxes, "b")
    np.arange(100_000, dtype="u4").tofile(tmp_path / "input")
    with (tmp_path / "input").open() as file:
        numbers = mapped(file.fileno(), 400, 300_000).view("u4")
    sender.send(flush("b", 1, numbers))
    assert place_of(receive().payload.data) == place_of(numbers.data)


def test_a_process_that_does_not_read_holds_up_no_other_and_misses_nothing(inboxes):
    (sender, _), (_, receive) = join(inboxes, "a"), join(inboxes, "c")
    keys = list(range(2000))  # far more than a socket holds
    for key in keys:
        sender.send(flush(ALL, key))
    assert [receive().envelope.flush.key for _ in keys] == keys
    _, receive = join(inboxes, "b")
    assert [receive().envelope.flush.key for _ in keys] == keys


def test_a_payload_outlives_its_sender(inboxes):
    def send():
        join(inboxes, "a")[0].send(flush("b", 1, np.arange(10**6)))
        threading.Event().wait()

    sender = get_context("fork").Process(target=send)
    sender.start()
    select.select([inboxes.readers[1]], [], [], 60)
    os.kill(sender.pid, signal.SIGKILL)
    sender.join()
    assert np.array_equal(join(inboxes, "b")[1]().payload, np.arange(10**6))
