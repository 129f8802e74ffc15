"""Live conditions from a real IOC and a real Mosquitto, which are both confined to loopback."""

import gc
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from paho.mqtt import publish

import daqmill
from daqmill.components.conditions import channels
from daqmill.components.conditions.live import LiveConditions
from daqmill.components.conditions.mqtt import number_in
from daqmill.config.load import load
from daqmill.launch.broker import free_ports
from daqmill.launch.check.preflight import check
from tools.harness.descriptors import descriptors
from tools.harness.shifts import Up, crates
from tools.harness.stack import wait_for

TOOLS = Path(__file__).parents[3] / ".tools/mosquitto/sbin"
# Each line on its standard input is a value for HV, and an alarm severity.
IOC = """
import asyncio, sys
from caproto import ChannelDouble
from caproto.asyncio.server import run

hv, trace = ChannelDouble(value=float(sys.argv[1])), ChannelDouble(value=[1.0, 2.0])

async def obey(_):
    while line := await asyncio.to_thread(sys.stdin.readline):
        value, severity = line.split()
        await hv.write(float(value), severity=int(severity), verify_value=False)

run({"TEST:HV": hv, "TEST:TRACE": trace}, interfaces=["127.0.0.1"], startup_hook=obey)
"""


class Server:
    """A process that can be killed and started again."""

    process = None

    def launch(self, port, *command):
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, text=True)

        def listens():
            assert self.process.poll() is None
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                return True

        wait_for(listens)

    def kill(self):
        with self.process:
            self.process.kill()


class Ioc(Server):
    def start(self, value):
        self.launch(int(os.environ["EPICS_CA_SERVER_PORT"]), sys.executable, "-c", IOC, str(value))

    def set(self, value, severity=0):
        print(value, severity, file=self.process.stdin, flush=True)


class Mosquitto(Server):
    def __init__(self, directory):
        (self.port,), self.settings = free_ports(1), directory / "mosquitto.conf"
        self.url = f"mqtt://127.0.0.1:{self.port}"

    def start(self, anonymous="true"):
        self.settings.write_text(f"listener {self.port} 127.0.0.1\nallow_anonymous {anonymous}\n")
        program = shutil.which("mosquitto", path=f"{TOOLS}{os.pathsep}{os.environ['PATH']}")
        assert program, "`make test` installs Mosquitto"
        self.launch(self.port, program, "-c", self.settings)

    def set(self, topic, payload):
        publish.single(topic, payload, 1, retain=True, hostname="127.0.0.1", port=self.port)


@pytest.fixture
def ioc(monkeypatch):
    """Searches, beacons and the registration with a repeater all stay on ports of this test."""
    (port,) = free_ports(1)
    with socket.socket(type=socket.SOCK_DGRAM) as repeater:
        repeater.bind(("127.0.0.1", 0))
        values = dict.fromkeys(
            ["CA_ADDR_LIST", "CAS_INTF_ADDR_LIST", "CAS_BEACON_ADDR_LIST"], "127.0.0.1"
        )
        values |= dict.fromkeys(["CA_AUTO_ADDR_LIST", "CAS_AUTO_BEACON_ADDR_LIST"], "NO")
        values |= dict.fromkeys(["CA_SERVER_PORT", "CAS_SERVER_PORT"], port)
        values |= dict.fromkeys(["CA_REPEATER_PORT", "CAS_BEACON_PORT"], repeater.getsockname()[1])
        for name, value in values.items():
            monkeypatch.setenv(f"EPICS_{name}", str(value))
        monkeypatch.setenv("CAPROTO_CLIENT_MAX_RETRY_SEARCHES_INTERVAL_SEC", "0.3")
        server = Ioc()
        server.start(1500)
        yield server
        server.kill()


@pytest.fixture
def mosquitto(tmp_path):
    server = Mosquitto(tmp_path)
    server.start()
    yield server
    server.kill()


def test_events_get_the_live_values_or_none_and_a_replay_gets_the_same(tmp_path, ioc, mosquitto):
    tables = crates(timeout="1 h")
    tables["outputs"] = {
        "events": {"format": "arrow", "select": "all"},
        "raw": {"format": "prdf", "select": "all", "collections": ["fragments"]},
    }
    hall = {"mqtt": {"degrees": "hall#air.degrees"}, "broker": mosquitto.url, "timeout": "1 h"}
    tables["conditions"] = {"beam": {"epics": {"hv": "TEST:HV"}}, "hall": hall}
    tables["alarms"] = {"ranges": {"beam": {"hv": {"min": 1450}}}}
    mosquitto.set("hall", '{"air": {"degrees": 20.5}}')

    def take_events_with(hv, degrees):
        def holds(status):
            found = [each["values"] for each in status["conditions"].values()]
            return [value for each in found for value in [*each.values()] or [None]] == [
                hv,
                degrees,
            ]

        status = up.when(holds)
        read = up.when(lambda status: status["summary"])["summary"]["events"]
        wait_for(lambda: up.events() > read + 400)
        return [problem["text"] for problem in status["problems"] if problem["until"] is None]

    with Up(tmp_path, tables) as up:
        up.start()
        take_events_with(1500, 20.5)
        ioc.set(1400)
        mosquitto.set("hall", '{"air": {"degrees": 21}}')
        assert any("beam.hv is 1400" in text for text in take_events_with(1400, 21))
        ioc.kill()
        mosquitto.kill()
        problems = " ".join(take_events_with(None, None))
        assert "hv (not connected)" in problems and "degrees (not connected)" in problems
        ioc.start(1300)
        mosquitto.start()
        mosquitto.set("hall", '{"air": {"degrees": 22}}')
        take_events_with(1300, 22)
    ioc.set(1200)  # Leaving the block above has killed every process of daqmill.
    with Up(tmp_path, tables) as up:
        take_events_with(1200, 22)
        run = up.finish()

    events, lacking = run.arrays("events"), run.summary["conditions"]["beam"]["lacking"]
    hv, degrees = (
        events[name][field].tolist() for name, field in [("beam", "hv"), ("hall", "degrees")]
    )
    assert [value for value, _ in groupby(hv)] in (
        [1500, 1400, None, 1300, None, 1200],
        [1500, 1400, None, 1300, 1200],  # No row may have come between the kill and the restart.
    )
    assert [value for value, _ in groupby(degrees)][:4] == [20.5, 21, None, 22]
    assert sum(lacking.values()) == hv.count(None)
    assert any("beam" in text and "not connected" in text for text in run.summary["warnings"])
    assert "conditions.jsonl" in run.summary["files"]
    lines = map(json.loads, (run.folder / "conditions.jsonl").read_text().splitlines())
    stored = {
        each["key"]: each["values"].get("hv") for each in lines if each["condition"] == "beam"
    }
    assert hv == [
        [*stored.values()][n - 1] for n in np.searchsorted([*stored], events.key, "right")
    ]

    ioc.set(0)
    replay = {"build": tables["build"] | {"slice_size": "10 kB"}, "output": tmp_path / "replays"}
    replay |= {"conditions": tables["conditions"], "outputs": {"events": {"format": "arrow"}}}
    recorded = {f"conditions.{name}.recorded": str(run.folder) for name in tables["conditions"]}
    for source in (
        {"format": "run", "url": str(run.folder), "output": "events"},
        {"format": "prdf", "url": str(run.folder / "raw-*.prdf")},
    ):
        replay["sources"] = {"old": source}
        with pytest.raises(daqmill.ConfigError, match=r"conditions\.beam.*recorded"):
            daqmill.run(replay)
        again = daqmill.run(replay, settings=recorded).events
        again = again[again.kind == "physics"]
        assert (again.beam.hv.tolist(), again.hall.degrees.tolist()) == (hv, degrees)
    with pytest.raises(daqmill.ConfigError, match="no channel 'volts'"):
        daqmill.run(replay, settings=recorded | {"conditions.beam.epics": {"volts": "TEST:HV"}})


def configured(**condition):
    return load(crates() | {"conditions": {"slow": condition}})


def becomes(conditions, **sample):
    wait_for(lambda: conditions.sample()["slow"] == sample, 20)


def test_a_range_must_name_a_channel():
    tables = crates() | {"conditions": {"slow": {"epics": {"current": "TEST:NO"}}}}
    with pytest.raises(daqmill.ConfigError, match=r"alarms\.ranges\.slow.*'current'"):
        check(load(tables | {"alarms": {"ranges": {"slow": {"curent": {"max": 1}}}}}))


def test_a_variable_that_is_absent_an_array_or_invalid_has_no_value(ioc):
    live = LiveConditions(configured(epics={"hv": "TEST:HV", "a": "TEST:TRACE", "b": "TEST:NO"}))
    others = {"a": channels.NOT_A_NUMBER, "b": channels.NOT_CONNECTED}
    becomes(live, hv=1500, **others)
    ioc.set(1400, severity=3)
    becomes(live, hv="its alarm severity is INVALID", **others)
    ioc.set(1300, severity=1)
    becomes(live, hv=1300, **others)
    live.receivers["slow"].close()


def test_a_value_that_comes_while_the_connection_is_looked_at_is_kept(ioc):
    receiver = LiveConditions(configured(epics={"hv": "TEST:NO"})).receivers["slow"]
    subscription = SimpleNamespace(pv=SimpleNamespace(name="TEST:NO"))
    response = SimpleNamespace(data=[7], metadata=SimpleNamespace(severity=0))
    update = threading.Thread(target=receiver._on_update, args=(subscription, response))

    class ConnectsJustAfterItIsAsked:
        @property
        def connected(self):
            if update.ident:
                return True
            update.start()
            update.join(0.1)
            return False

    receiver._variables["hv"] = ConnectsJustAfterItIsAsked()
    receiver.sample()
    update.join()
    assert receiver.sample() == {"hv": 7}
    receiver.close()


def test_closed_connections_leave_no_descriptors_open(ioc, mosquitto):
    mosquitto.set("t", "7")
    hall = {"mqtt": {"t": "t"}, "broker": mosquitto.url, "timeout": "1 h"}
    config = load(crates() | {"conditions": {"slow": {"epics": {"hv": "TEST:HV"}}, "hall": hall}})

    gc.disable()
    try:
        before = descriptors()
        live = LiveConditions(config)
        wait_for(lambda: live.sample() == {"slow": {"hv": 1500}, "hall": {"t": 7}})
        assert descriptors() - before
        live.close()
        wait_for(lambda: descriptors() <= before, 30)
    finally:
        gc.enable()


def test_a_silent_publisher_and_a_refused_login_give_no_value(mosquitto):
    live = LiveConditions(configured(mqtt={"t": "t"}, broker=mosquitto.url, timeout="1 s"))
    becomes(live, t=channels.NO_VALUE_YET)
    mosquitto.set("t", "7")
    becomes(live, t=7)
    becomes(live, t=channels.TIMED_OUT)
    mosquitto.kill()
    mosquitto.start(anonymous="false")
    becomes(live, t="the broker refused the connection")
    live.receivers["slow"].close()


@pytest.mark.parametrize(
    ("payload", "field", "value"),
    [
        (b" +5.\n", "", 5),
        (b"true", "", 1),
        (b'{"a": {"b": -2e3}}', "a.b", -2000),
        *((bad, "", channels.NOT_A_NUMBER) for bad in (b"", b"on", b"\xff", b"1" * 70_000)),
        *((bad, "a", channels.NOT_A_NUMBER) for bad in (b"5", b"{}", b'{"a": [1]}', b"[" * 9999)),
    ],
    ids=lambda each: repr(each)[:20],
)
def test_a_message_gives_one_number_or_a_cause(payload, field, value):
    assert number_in(payload, field) == value


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"timeout": None}, "timeout"),
        ({"broker": None}, "broker"),
        ({"broker": "localhost"}, "mqtt://"),
        ({"broker": "mqtt://me:secret@localhost"}, "DAQMILL_MQTT_PASSWORD"),
        ({"mqtt": {"t": "hall/#"}}, "wildcard"),
        ({"mqtt": {f"t{n}": "t" for n in range(257)}}, "256"),
        ({"max_age": 5}, "timeout"),
    ],
)
def test_a_wrong_table_is_refused(keys, cause):
    with pytest.raises(daqmill.ConfigError, match=f"conditions.slow.*{cause}"):
        configured(**{"mqtt": {"t": "t"}, "broker": "mqtt://localhost", "timeout": "1 s"} | keys)
