"""Who owns an address or a source, on a real broker."""

import os
import subprocess
import sys
import threading
import time
from contextlib import closing
from queue import SimpleQueue

import pytest
from pika.exceptions import ChannelClosedByBroker

import daqmill
from daqmill.engine import addresses, claim
from daqmill.engine.addresses import Addresses
from daqmill.engine.amqp import BrokerConnection, connect
from daqmill.engine.broker_url import nodes
from daqmill.engine.claim import Claim
from daqmill.launch.broker import free_ports
from tools.harness.stack import wait_for


@pytest.fixture
def name():
    return f"name_{os.urandom(4).hex()}"


def hold_silently(connection, name, owner):
    """Own a name as a process does that has stalled or vanished."""
    channel, queue = connection.channel(), f"daqmill:silent:{name}"
    arguments = {"alternate-exchange": f"daqmill:owner:{owner}"}
    channel.exchange_declare(name, "fanout", auto_delete=True, arguments=arguments)
    channel.queue_declare(queue, exclusive=True)
    channel.queue_bind(queue, name)


def exists(broker, exchange):
    with closing(connect(broker)) as connection:
        try:
            connection.channel().exchange_declare(exchange, passive=True)
        except ChannelClosedByBroker:
            return False
        return True


def serving(broker, *wanted):
    inbox = SimpleQueue()
    receive, names = lambda _, body, __: inbox.put(body), Addresses(wanted)
    return closing(BrokerConnection(nodes(broker), names, receive, inbox.put)), inbox


def test_an_address_stays_with_a_process_that_answers(broker, name, monkeypatch):
    monkeypatch.setattr(addresses, "_HANDOVER_SECONDS", 0)
    address, [unused] = f"daqmill.{name}.tap", free_ports(1)
    # The first node of its list is down.
    serves, inbox = serving(f"amqp://127.0.0.1:{unused}/,{broker}", address)
    with serves as first:
        wait_for(first.connected.is_set)
        rival, failures = serving(broker, address)
        with rival:
            assert f"another process serves {address}" in str(failures.get(timeout=60))
        first.publish(address, [b"still here"])
        assert inbox.get(timeout=60) == b"still here"
    wait_for(lambda: not exists(broker, address))


def test_an_address_is_taken_from_a_process_that_is_silent(broker, name, monkeypatch):
    monkeypatch.setattr(addresses, "_MOST_QUESTIONS", 2)
    address = f"daqmill.{name}.tap"
    with closing(connect(broker)) as vanished:
        hold_silently(vanished, address, "vanished")
        serves, inbox = serving(broker, address)
        with serves as successor:
            wait_for(successor.connected.is_set)
            successor.publish(address, [b"taken over"])
            assert inbox.get(timeout=60) == b"taken over"


def test_a_source_is_not_taken_from_an_owner_that_does_not_answer(broker, name, monkeypatch):
    monkeypatch.setattr(claim, "_REFUSAL_TIMEOUT_SECONDS", 1)
    with closing(connect(broker)) as owner:
        hold_silently(owner, f"daqmill:source:{name}", name)
        hold_silently(owner, f"daqmill:partition:{name}", name)
        with pytest.raises(daqmill.RunError, match="cannot start"):
            Claim(broker, "other", [name], new=True)
        # The successor of that controller gets the source, and can give it up.
        monkeypatch.undo()
        Claim(broker, name, [name], new=False).close()
        Claim(broker, "other", [name], new=True).close()


def test_a_source_outlasts_its_owners_connection_for_a_while(broker, name):
    script = (
        "import os, sys; from daqmill.engine.claim import Claim; "
        "Claim(sys.argv[1], sys.argv[2], sys.argv[2:], new=True); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, broker, name]).returncode == -9
    died = time.monotonic()
    with closing(Claim(broker, "other", [name], new=False)):
        assert time.monotonic() - died > 1


def test_a_source_is_free_if_its_owner_died_while_taking_it(broker, name):
    with closing(connect(broker)) as owner:
        owner.channel().exchange_declare(f"daqmill:source:{name}", "fanout", auto_delete=True)
    Claim(broker, "other", [name], new=True).close()


def test_a_second_controller_of_a_partition_leaves_the_sources_to_the_first(
    broker, name, monkeypatch
):
    monkeypatch.setattr(claim, "_ANSWER_SECONDS", 1)
    shared, own = f"{name}_shared", f"{name}_own"
    with closing(Claim(broker, name, [f"{name}_first", shared], new=True)):
        Claim(broker, name, [shared, own], new=True).close()
        with pytest.raises(daqmill.ConfigError, match=f"belongs to partition {name}"):
            Claim(broker, "other", [shared], new=True)
        Claim(broker, "other", [own], new=True).close()
    assert not exists(broker, f"daqmill:source:{shared}")


def test_a_partition_whose_source_was_taken_while_it_was_away_gives_way(broker, name):
    lost, source = threading.Event(), f"daqmill:source:{name}"
    with closing(Claim(broker, name, [name], True, lost.set)), closing(connect(broker)) as other:
        # The broker deletes both names when it has missed their owner's heartbeats.
        other.channel().exchange_delete(source)
        hold_silently(other, source, "other")
        other.channel().exchange_delete(f"daqmill:partition:{name}")
        wait_for(lost.is_set)
        lost.clear()  # The run may not have been ready to stop.
        wait_for(lost.is_set)
