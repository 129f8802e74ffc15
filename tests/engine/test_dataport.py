"""Payloads that are slow to come, or cannot come."""

import os
import socket
import time
from queue import SimpleQueue

from daqmill.engine import dataport
from daqmill.engine.dataport import DataPort
from daqmill.engine.pieces import PieceCollector
from daqmill.engine.transports import FETCH_TIMEOUT_SECONDS
from daqmill.wire.messages_pb2 import Envelope, Payload
from tools.harness.stack import wait_for


def started_port():
    port = DataPort("127.0.0.1", 0, b"ours", shares=False, populate=False)
    port.start(print)
    return port


def offered(port, frames, to="atp.1"):
    envelope = Envelope(sender="seb.a", payload=Payload(id=os.urandom(16)))
    port.offer(to, envelope.payload, frames)
    return envelope


def test_frames_of_any_number_and_size_arrive_whole():
    sender, receiver, arrived = started_port(), started_port(), SimpleQueue()
    frames = [b"", *(os.urandom(size) for size in range(1500)), os.urandom(9 << 20)]
    receiver.fetch("atp.1", offered(sender, frames), arrived.put)
    assert arrived.get(timeout=60) == frames


def test_a_port_that_goes_on_offering_but_cannot_be_reached_is_named(monkeypatch):
    monkeypatch.setattr(dataport, "_UNREACHABLE_AFTER_SECONDS", 0)
    sender, receiver = started_port(), started_port()
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        envelope = offered(sender, [b"rows"])
        envelope.payload.endpoint = endpoint = f"127.0.0.1:{deaf.getsockname()[1]}"
        [(to, report)] = wait_for(
            lambda: receiver.fetch("atp.1", envelope, print) or receiver.unreachable()
        )
    assert (to, report.sender) == ("atp.1", "seb.a")
    assert f"atp.1 on 127.0.0.1 cannot reach the data port of seb.a at {endpoint}" in report.text


def test_a_payload_is_kept_while_its_receiver_reads_an_earlier_one():
    port = started_port()
    first, second, other = (offered(port, [b"rows"], to).payload.id for to in "aab")
    port._tcp.answering.add(first)
    port._drop_old_payloads(time.monotonic() + 2 * FETCH_TIMEOUT_SECONDS)
    assert [port._take(name + port._proof(name)) for name in (second, other)] == [[b"rows"], []]


def test_a_payload_through_the_broker_is_arriving_until_it_or_a_later_one_is_whole():
    pieces = PieceCollector()
    lost, whole, later = (
        Envelope(sender="a", payload=Payload(id=bytes([n]), sizes=[1 << 20])) for n in range(3)
    )
    for envelope in lost, whole, later:
        pieces.announce("b", envelope)

    def add(piece):
        payload = Payload(id=whole.payload.id, piece=piece, pieces=2)
        return pieces.add("b", Envelope(sender="a", payload=payload), memoryview(b"%d" % piece))

    assert (add(0), len(pieces.arriving(time.monotonic()))) == (None, 3)
    assert (add(1), pieces.arriving(time.monotonic())) == (b"01", [("b", later)])
