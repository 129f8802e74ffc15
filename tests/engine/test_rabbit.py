"""The bus between processes, on a real broker."""

import hmac
import os
import subprocess
from contextlib import ExitStack, closing
from itertools import chain
from queue import Empty, SimpleQueue

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import daqmill
from daqmill.config.load import load
from daqmill.disk.mapped import mapped, place_of
from daqmill.engine.amqp_session import BrokerSession
from daqmill.engine.dataport import DataPort
from daqmill.engine.network import Network
from daqmill.engine.rabbit import RabbitBus
from daqmill.engine.service import Message
from daqmill.engine.tcp_transport import TcpPeer
from daqmill.engine.transports import LocalPeer
from daqmill.launch.broker import LocalBroker, free_ports
from daqmill.wire.codec import checksum
from daqmill.wire.messages_pb2 import Envelope, Flush, Payload
from tools.harness.stack import Stack, command, experiment, wait_for, write_config


class Peer:
    def __init__(self, stack, config, network, address):
        self.inbox, self.address = SimpleQueue(), address
        self.bus = RabbitBus(config, network, [address])
        self.bus.start(self.inbox.put, self.inbox.put)
        stack.callback(self.bus.close)

    def send(self, other, key, payload=None):
        envelope = Envelope(sender=self.address, flush=Flush(key=key))
        self.bus.send(Message(other.address, envelope, payload))

    def reach(self, other, key, payload=None):
        """Send until it arrives. Returns all that arrived until then."""
        arrived = []
        while not arrived or arrived[-1].envelope.flush.key != key:
            self.send(other, key, payload)
            try:
                arrived.append(other.inbox.get(timeout=0.3))
            except Empty:
                continue
        return arrived


@pytest.fixture
def peers(broker):
    tables = experiment("number")

    def peer(address, secret="ours", host="127.0.0.1", transport="auto"):
        config = load(tables | {"transport": transport})
        return Peer(stack, config, Network(broker, secret, host), address)

    with ExitStack() as stack:
        yield peer


def test_a_payload_that_changes_on_its_way_is_never_delivered(peers, caplog, monkeypatch):
    sender, receiver = peers("a", transport="tcp"), peers("b")
    sender.reach(receiver, 1)
    payload = np.zeros(100_000)

    def damaging(frames):
        seal = checksum(frames)
        payload[-1] = 1
        return seal

    monkeypatch.setattr("daqmill.engine.tcp_transport.checksum", damaging)
    sender.send(receiver, 2, payload)
    wait_for(lambda: "does not match its checksum" in caplog.text)
    arrived = sender.reach(receiver, 3, payload)
    assert 2 not in [message.envelope.flush.key for message in arrived]
    assert np.array_equal(arrived[-1].payload, payload)


@pytest.mark.parametrize("transports", [("auto", "auto"), ("auto", "tcp"), ("tcp", "auto")])
def test_memory_is_shared_where_both_can_and_else_sent(tmp_path, peers, transports):
    sender, receiver = (peers(n, transport=t) for n, t in zip("ab", transports, strict=True))
    np.arange(100_000, dtype="u4").tofile(tmp_path / "input")
    with (tmp_path / "input").open() as file:
        numbers = mapped(file.fileno(), 400, 300_000).view("u4")[7:]
    arrived = sender.reach(receiver, 1, [numbers, np.ones(50_000)])[-1].payload
    assert np.array_equal(arrived[0], np.arange(107, 75_100))
    assert np.array_equal(arrived[1], np.ones(50_000))
    shared = "tcp" not in transports
    assert place_of(arrived[0].data) == (place_of(numbers.data) if shared else None)
    assert (place_of(arrived[1].data) is not None) == shared


def test_a_fault_in_the_receiver_is_reported(peers, monkeypatch):
    sender, receiver = peers("a"), peers("b")
    sender.reach(receiver, 1)
    monkeypatch.setattr("daqmill.wire.codec.decode", lambda _: 1 / 0)
    for payload in np.ones(3), np.ones(50_000):
        sender.send(receiver, 2, payload)
        wait_for(lambda: isinstance(receiver.inbox.get(timeout=60), ZeroDivisionError))


def test_a_payload_that_can_never_be_decoded_arrives_as_a_failure(peers, monkeypatch):
    sender, receiver = peers("a"), peers("b")
    monkeypatch.setattr("daqmill.wire.codec._dtype", lambda text: np.dtype("no such type"))
    for key, payload in enumerate([np.ones(3), np.ones(50_000)], 1):
        failure = sender.reach(receiver, key, payload)[-1].failure
        assert failure.startswith("from a to b, a payload does not decode")


def test_a_connection_that_ends_while_it_is_set_up_is_made_again(peers, monkeypatch):
    outcome = BrokerSession._outcome

    async def too_late(session):
        monkeypatch.undo()
        connection = await outcome(session)
        connection.close()
        return connection

    monkeypatch.setattr(BrokerSession, "_outcome", too_late)
    peer = peers("a")
    wait_for(lambda: peer.bus.connected or not peer.inbox.empty())
    assert peer.inbox.empty()


def test_a_process_with_another_secret_is_not_heard(peers, caplog):
    stranger, friend, receiver = peers("a", "theirs"), peers("b"), peers("c")
    wait_for(lambda: stranger.send(receiver, 1) or "another config or secret" in caplog.text)
    assert {message.envelope.sender for message in friend.reach(receiver, 2)} == {"b"}


def test_the_data_port_serves_only_those_with_the_secret():
    port = DataPort("127.0.0.1", 0, b"ours", shares=True, populate=False)
    port.start(print)
    payloads = [Payload(id=os.urandom(16)) for _ in range(3)]
    for number, payload in enumerate(payloads):
        port.offer("b", payload, [b"private %d" % number])

    def request(number, secret):
        return payloads[number].id + hmac.digest(secret, payloads[number].id, "sha256")

    name, endpoint = payloads[0].port, payloads[0].endpoint
    for number, peer in (1, TcpPeer(name, endpoint, lambda: None)), (2, LocalPeer(name, False)):
        with closing(peer):
            assert peer.fetch(request(number, b"ours")) == [b"private %d" % number]
            assert peer.fetch(request(number, b"ours")) == []
            with pytest.raises(ConnectionError):
                peer.fetch(request(0, b"theirs"))
    with pytest.raises(ConnectionError):  # It is the successor of the port that is wanted.
        TcpPeer(bytes(16), endpoint, lambda: None)


def test_a_data_port_beyond_loopback_needs_a_secret(tmp_path):
    config = write_config(tmp_path, experiment("number"))
    environment = {name: value for name, value in os.environ.items() if name != "DAQMILL_SECRET"}
    options = ["--broker", "amqp://127.0.0.1:1", "--host", "eth0"]
    result = command("serve", "atp", config, *options, env=environment)
    assert (result.returncode, "needs DAQMILL_SECRET" in result.stderr) == (2, True)


def test_fuzz_a_changed_message_is_never_delivered(peers):
    sender, receiver = peers("a", host=None), peers("b", host=None)
    bodies = []
    sender.bus._bulk.publish = lambda _, pieces: bodies.extend(pieces)
    sender.send(receiver, 5, np.arange(4))
    [body] = wait_for(lambda: bodies)
    receiver.bus._receive("b", body)
    assert receiver.inbox.get_nowait().payload.tolist() == [0, 1, 2, 3]

    @given(st.integers(0, len(body) - 1), st.integers(1, 255), st.binary())
    def check(at, flip, noise):
        for changed in (body[:at], body[:at] + bytes([body[at] ^ flip]) + body[at + 1 :], noise):
            receiver.bus._receive("b", changed)
        while not receiver.inbox.empty():  # a change of padding
            assert receiver.inbox.get().payload.tolist() == [0, 1, 2, 3]

    check()


def test_pieces_for_two_services_of_one_process_may_overtake_each_other(peers, monkeypatch):
    monkeypatch.setattr("daqmill.engine.rabbit._PIECE_BYTES", 1000)
    sender, receiver = peers("a", host=None), peers("b", host=None)
    sent = []
    sender.bus._bulk.publish = lambda key, pieces: sent.append([(key, body) for body in pieces])
    for to in "bc":
        sender.bus.send(Message(to, Envelope(sender="a"), np.arange(200)))
    wait_for(lambda: len(sent) == 2)
    for key, body in chain(*zip(*sent, strict=True)):
        receiver.bus._receive(key, body)
    assert [receiver.inbox.get_nowait().to for _ in sent] == ["b", "c"]


def test_a_local_broker_takes_no_settings_from_its_host(monkeypatch):
    monkeypatch.setenv("RABBITMQ_DEFAULT_USER", "somebody")
    monkeypatch.setattr(LocalBroker, "start", lambda _: None)
    with LocalBroker() as local:
        assert "RABBITMQ_DEFAULT_USER" not in local.environment
        assert local.environment["RABBITMQ_CONFIG_FILES"].startswith(local.environment["HOME"])


def test_no_password_is_shown_anywhere(tmp_path, broker):
    password = broker.split(":")[2].partition("@")[0]
    config = write_config(tmp_path, experiment("number", events="endless", rate=100))
    with Stack(config, "--broker", broker) as stack:
        stack.wait_for_commits()
        titles = [
            " ".join(psutil.Process(p.pid).cmdline()) for p in (stack.process, *stack.services())
        ]
        assert stack.stop() == 0
    files = [path.read_bytes().decode("latin-1") for path in tmp_path.rglob("*") if path.is_file()]
    wrong = command("run", config, "--broker", broker.replace(password, f"{password}x"))
    assert (wrong.returncode, "wrong user or password" in wrong.stderr) == (2, True)
    unknown = command("run", config, "--broker", f"{broker}nowhere")
    assert (unknown.returncode, "virtual host" in unknown.stderr) == (2, True)
    malformed = command("run", config, "--broker", broker.replace("amqp://", "amqp:/"))
    assert malformed.returncode == 2
    assert not [
        text for text in (*titles, *files, wrong.stderr, malformed.stderr) if password in text
    ]


def test_a_broker_that_refuses_large_messages_fails_the_run_and_is_quoted(tmp_path):
    tables = experiment("number", events=100_000) | {"transport": "broker"}
    refusal = pytest.raises(daqmill.RunError, match="max_message_size")
    with LocalBroker("max_message_size = 20000") as local, refusal:
        daqmill.run(write_config(tmp_path, tables), broker=local.url)


def test_amqps_works_and_checks_the_certificate(tmp_path, monkeypatch):
    key, certificate, [port] = tmp_path / "key.pem", tmp_path / "cert.pem", free_ports(1)
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    options = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*request, *options], check=True, capture_output=True)
    settings = (
        f"listeners.ssl.1 = 127.0.0.1:{port}\nssl_options.verify = verify_none\n"
        f"ssl_options.certfile = {certificate}\nssl_options.keyfile = {key}\n"
    )
    config = write_config(tmp_path, experiment("number", events=1000) | {"transport": "broker"})
    with LocalBroker(settings) as local:
        url = f"{local.url.replace('amqp:', 'amqps:').rpartition(':')[0]}:{port}/"
        wait_for(lambda: port in [c.laddr.port for c in psutil.net_connections()])
        with pytest.raises(daqmill.ConfigError, match="certificate"):
            daqmill.run(config, broker=url)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert daqmill.run(config, broker=url).summary["events"] == 1000
