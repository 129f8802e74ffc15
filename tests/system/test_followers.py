"""A leader and a follower on real sockets and files, while their processes are killed."""

import socket
import threading
import time

import awkward as ak
import numpy as np
import pytest

import daqmill
from tests.services.test_followers import beam, strips_of
from tools.harness.shifts import Up
from tools.harness.stack import Stack, command, wait_for, write_config

RATE = 50_000  # triggers a second, so that the narrow numbers wrap in every run
TRIGGER = np.dtype([("time", "<u8"), ("number", "<u2")])
STRIP = np.dtype([("number", "<u2"), ("adc", "<u4")])


class FrontEnds:
    """A trigger unit and a strip detector. Both begin at zero with each pair of connections."""

    def __init__(self, directory):
        self._servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
        self.tables = beam(directory, [0], [0], strips_of(directory, [0], "<u2"), "<u2")
        self.tables["output"] = str(directory / "out")
        for source, server in zip(self.tables["sources"].values(), self._servers, strict=True):
            source["url"] = f"tcp://127.0.0.1:{server.getsockname()[1]}"
        self.tables["sources"]["tlu"] |= {"origin": "start", "disorder": "1 ms"}

    def start(self):
        self._sending, self._sent = True, 0
        self._thread = threading.Thread(target=self._send, daemon=True)
        self._thread.start()

    def _send(self):
        self._connections = tlu, strips = [server.accept()[0] for server in self._servers]
        began = time.monotonic()
        while self._sending:
            time.sleep(0.02)
            numbers = np.arange(self._sent, int((time.monotonic() - began) * RATE))
            tlu.sendall(np.rec.fromarrays([numbers * 10**9 // RATE, numbers], TRIGGER).tobytes())
            strips.sendall(np.rec.fromarrays([numbers, numbers], STRIP).tobytes())
            self._sent += len(numbers)

    def finish(self):
        self._sending = False
        self._thread.join(90)

    def check(self, run):
        assert (run.summary["status"], run.summary["warnings"]) == ("complete", [])
        assert_true_events(run, np.arange(self._sent))
        for connection in self._connections:
            connection.close()

    def close(self):
        for server in self._servers:
            server.close()


@pytest.fixture
def front_ends(tmp_path):
    yield (front_ends := FrontEnds(tmp_path))
    front_ends.close()


def assert_true_events(run, numbers):
    assert np.array_equal(ak.to_numpy(run.events.strips.adc), numbers[:, None])
    assert np.array_equal(ak.to_numpy(run.events.tlu.trigger_key), numbers[:, None])


def test_over_a_broker_either_seb_may_be_killed(tmp_path, broker, front_ends):
    front_ends.start()
    with Stack(write_config(tmp_path, front_ends.tables), "--broker", broker) as stack:
        for role in "seb:tlu", "seb:strips":
            stack.wait_for_commits(3)
            wait_for(lambda role=role: stack.services(role))[0].kill()
        stack.wait_for_commits(3)
        front_ends.finish()
        assert stack.stop() == 0
    front_ends.check(daqmill.open(stack.folder))


def test_each_run_under_run_control_begins_anew(tmp_path, front_ends):
    with Up(tmp_path, front_ends.tables) as up:
        for _ in range(2):
            front_ends.start()
            up.start()
            wait_for(up.events)
            front_ends.finish()
            front_ends.check(up.finish())


def test_a_run_on_files_is_resumed_after_all_its_processes_were_killed(tmp_path):
    numbers = np.arange(400_000)
    strips = strips_of(tmp_path, numbers, "<u2") | {"buffer": "600 kB"}
    tables = beam(tmp_path, numbers * 700, numbers, strips, "<u2", buffer="600 kB")
    tables |= {"output": str(tmp_path / "out"), "build": {"by": "time", "timeslice": "2 ms"}}
    with Stack(config := write_config(tmp_path, tables)) as stack:
        wait_for(lambda: stack.events() > 80_000)
    assert daqmill.open(stack.folder).summary["status"] == "running"
    assert command("run", config, "--resume").returncode == 0
    assert_true_events(daqmill.open(stack.folder), numbers)
