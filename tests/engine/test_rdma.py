"""The transport `rdma`. Most of these tests need pyverbs and a port, which may be software RoCE."""

import gc
import hmac
import os
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import daqmill
from daqmill.engine.dataport import DataPort
from daqmill.engine.rdma_transport import check_rdma, open_rdma_port
from daqmill.engine.tcp_transport import TcpPeer
from daqmill.wire.messages_pb2 import Payload
from tools.harness.stack import Stack, experiment, write_config

pytestmark = pytest.mark.timeout(3000)  # The port may be that of an emulated machine.


@pytest.fixture
def port():
    try:
        check_rdma()
    except daqmill.ConfigError as error:
        pytest.skip(str(error))
    return open_rdma_port("127.0.0.1")


def test_without_the_library_the_run_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyverbs", None)
    monkeypatch.delitem(sys.modules, "daqmill.engine.verbs", raising=False)
    with pytest.raises(daqmill.ConfigError, match="python3-pyverbs"):
        daqmill.run(experiment("number", events=1) | {"transport": "rdma", "output": tmp_path})
    assert not list(tmp_path.glob("run-*"))


def test_without_a_port_the_run_is_refused(tmp_path):
    pytest.importorskip("pyverbs")
    if Path("/dev/infiniband").exists():
        pytest.skip("this host has a port")
    with pytest.raises(daqmill.ConfigError, match="no active"):
        daqmill.run(experiment("number", events=1) | {"transport": "rdma", "output": tmp_path})


def test_only_a_holder_of_the_secret_gets_the_frames(port):
    sender, payload = DataPort("127.0.0.1", 0, b"ours", False, False, rdma=True), Payload()
    sender.start(pytest.fail)
    frames, payload.id = [b"abc", b"", os.urandom(5 << 20)], bytes(16)
    sender.offer("atp", payload, frames)

    def fetch(secret, rdma):
        with closing(TcpPeer(payload.port, payload.endpoint, lambda: None, rdma)) as peer:
            return peer.fetch(payload.id + hmac.digest(secret, payload.id, "sha256"))

    with pytest.raises(ConnectionResetError):
        fetch(b"theirs", port)
    with pytest.raises(OSError, match="transport rdma"):
        fetch(b"ours", None)
    assert list(map(bytes, fetch(b"ours", port))) == frames
    assert fetch(b"ours", port) == []


@pytest.mark.parametrize("kind", ["outgoing", "incoming"])
@pytest.mark.parametrize(("action", "opcode"), [("read", 4), ("write", 0)])
def test_the_other_end_can_only_read_and_only_what_is_sent(port, kind, action, opcode):
    from pyverbs.wr import SGE, SendWR

    from daqmill.engine.verbs import QueuePair

    theirs, ours = getattr(port, kind).take(8), port.incoming.take(8)
    theirs.memory[:], ours.memory[:] = 1, 2
    with closing(QueuePair(port, True)) as sender, closing(QueuePair(port, False)) as receiver:
        sender.join(receiver.address)
        receiver.join(sender.address)
        place = SGE(ours.memory.ctypes.data, 8, ours.region.lkey)
        request = SendWR(opcode=opcode, num_sge=1, sg=[place])
        request.set_wr_rdma(theirs.region.rkey, theirs.memory.ctypes.data)
        if allowed := (action, kind) == ("read", "outgoing"):
            receiver.carry_out(request)
        else:
            with pytest.raises(OSError, match="RDMA"):
                receiver.carry_out(request)
    assert (theirs.memory[0], ours.memory[0]) == (1, 1 if allowed else 2)


def test_a_buffer_is_used_again_but_not_while_any_view_of_it_lives(port):
    lease = port.incoming.take(1000)
    key, view = lease.region.lkey, np.frombuffer(lease.memory.data[8:], np.uint32)[1:]
    del lease
    other = port.incoming.take(1000)
    assert other.region.lkey != key
    del view
    gc.collect()
    assert port.incoming.take(900).region.lkey == key


def received_packets(port):
    """Cards count in `counters`, and software RoCE in `hw_counters`."""
    counters = Path(f"/sys/class/infiniband/{port.address.device}/ports/{port.address.port}")
    names = "hw_counters/rcvd_pkts", "counters/port_rcv_packets"
    return int(next(counters / n for n in names if (counters / n).exists()).read_text())


def test_the_events_are_those_of_tcp_also_when_a_worker_is_killed(port, broker, tmp_path):
    sources = {
        n: {"format": "simulator", "id": i, "events": 20_000, "size": "1 kB"}
        for i, n in enumerate("ab")
    }
    tables = {"build": {"by": "number", "slice_size": "1 MB"}, "sources": sources}
    tables["outputs"], found = {"events": {"format": "arrow"}}, {}
    for transport in "tcp", "rdma":
        config = write_config(tmp_path / transport, tables | {"transport": transport})
        before = received_packets(port)
        with Stack(config, "--broker", broker) as stack:
            while transport == "rdma" and not stack.events():
                assert stack.process.poll() is None
                time.sleep(0.1)
            if transport == "rdma":
                stack.services("atp")[0].kill()
            assert stack.process.wait() == 0
        found[transport] = daqmill.open(stack.folder), received_packets(port) - before
        print(transport, found[transport][1], "packets")
    (over_tcp, none), (over_rdma, packets) = found.values()
    assert over_rdma.table().equals(over_tcp.table()) and len(over_tcp.table()) == 20_000
    assert over_rdma.summary["retries"] > 0
    # Every byte goes to the ATP and then to the tap, in packets of at most 4 kB.
    assert none == 0 and packets > 2 * 40e6 / 4096
