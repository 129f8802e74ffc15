"""The standby routes, with two addresses of one real broker as the list of nodes."""

import math
import os
from contextlib import ExitStack, closing
from queue import SimpleQueue

import pytest

from daqmill.engine import addresses, amqp
from daqmill.engine.addresses import Addresses
from daqmill.engine.amqp import connect
from daqmill.engine.amqp_session import BrokerSession, SessionLost
from daqmill.engine.routes import Routes
from tools.harness.stack import wait_for


class Process:
    """Routes with one address, and what has arrived there."""

    def __init__(self, broker, address, **options):
        self.address, self.inbox = address, SimpleQueue()
        self.routes = Routes(broker, [address], self._receive, self.inbox.put, **options)

    def _receive(self, key, body):
        self.inbox.put((key, body))

    def is_ready(self):
        return all(each.connected.is_set() for each in self.routes._connections.values())

    def take(self, count):
        return [self.inbox.get(timeout=60) for _ in range(count)]

    def reach(self, other, key, body):
        """Send until it arrives, as services do."""

        def has_arrived():
            self.routes.publish(key, [body])
            return (key, body) in other.take(other.inbox.qsize())

        return wait_for(has_arrived)


@pytest.fixture
def start(broker):
    prefix = f"daqmill.routes_{os.urandom(4).hex()}."

    def start(name, hosts="127.0.0.1,localhost", wait=True, **options):
        url = ",".join(broker.replace("127.0.0.1", host) for host in hosts.split(","))
        process = Process(url, prefix + name, **options)
        stack.callback(process.routes.close)
        wait_for(lambda: not wait or process.is_ready())
        return process

    with ExitStack() as stack:
        yield start


def test_a_message_arrives_once_and_in_order_however_the_broker_is_named(start):
    listed, turned = start("listed"), start("turned", "localhost,127.0.0.1")
    single, bodies = start("single", "127.0.0.1"), [b"%d" % number for number in range(50)]
    for sender, receiver in (listed, turned), (single, turned), (turned, single), (turned, listed):
        sender.routes.publish(receiver.address, bodies)
        assert receiver.take(len(bodies)) == [(receiver.address, body) for body in bodies]
    assert all(process.inbox.empty() for process in (listed, turned, single))


def test_messages_and_payloads_pass_while_no_new_session_can_be_made(start, broker, monkeypatch):
    everyone = f"daqmill.routes_{os.urandom(4).hex()}.all"
    sender, receiver = start("sender"), start("receiver", broadcast_key=everyone)
    bulk_sender = start("sender/bulk", follows=sender.routes)
    bulk_receiver = start("receiver/bulk", follows=receiver.routes)

    async def refuse(*_, **__):
        raise SessionLost(ConnectionRefusedError())

    monkeypatch.setattr(BrokerSession, "open", refuse)
    monkeypatch.setattr(amqp, "_ECHO_SECONDS", 0.1)
    with closing(connect(broker)) as connection:  # A node with two of the routes falls silent.
        channel = connection.channel()
        for process in sender, receiver, bulk_sender, bulk_receiver:
            channel.exchange_delete(process.address)
            channel.exchange_delete(f"{process.address}/standby1")

    assert sender.reach(receiver, receiver.address, b"message")
    assert sender.reach(receiver, everyone, b"broadcast")
    assert bulk_sender.reach(bulk_receiver, bulk_receiver.address, b"payload")
    wait_for(lambda: sender.routes.connected)


def test_a_process_that_was_replaced_leaves_all_its_routes(start, broker, monkeypatch):
    monkeypatch.setattr(addresses, "_HANDOVER_SECONDS", math.inf)
    stalled, take = start("tap"), Addresses.take
    successor = start("tap", "127.0.0.1", wait=False)
    wait_for(lambda: successor.routes._addresses.are_refused)

    async def too_late(names, session):
        while names is stalled.routes._addresses and not successor.is_ready():
            await session.pause(0.05)
        await take(names, session)

    monkeypatch.setattr(Addresses, "take", too_late)
    monkeypatch.setattr(amqp, "_ECHO_SECONDS", 0.1)
    with closing(connect(broker)) as connection:
        connection.channel().exchange_delete(stalled.address)  # as if it had found the owner silent
    wait_for(lambda: stalled.routes._connections[""]._session is None)
    assert not stalled.routes.connected
    assert successor.reach(successor, successor.address, b"taken over")
