import json
import os
import signal
from pathlib import Path

import pytest

import daqmill
from daqmill import ConfigError, RunError
from daqmill.config.load import validate
from daqmill.launch.broker import free_ports
from daqmill.launch.check import preflight
from tools.harness.shifts import Up, fetch
from tools.harness.stack import Stack, command, wait_for, write_config

DEVICES = Path(__file__).with_name("devices.py")
STARTS = ["hv configure", "hv start", "sender start", "tlu start"]
STOPS = ["tlu stop", "sender stop", "hv stop"]


def use(code, **keys):
    return {"use": f"{DEVICES}:{code}", **keys}


def beam():
    """A supply, then a front end on a TCP source, and last a trigger unit that is a source."""
    (port,) = free_ports(1)
    plane = {"format": "records", "url": f"tcp://127.0.0.1:{port}", "listen": True}
    tlu = use("TriggerUnit", format="module", starts_after=["sender", "plane"], collection="tlu")
    return {
        "partition": f"test-{os.urandom(4).hex()}",
        "build": {"by": "time"},
        "sources": {
            "plane": plane | {"fields": {"time": "<u8"}, "tick": "1 ns"},
            "tlu": tlu | {"fields": {"time": "u8", "threshold": "u2"}, "tick": "1 ns"},
        },
        "modules": {"hv": use("Supply"), "sender": use("Sender", port=port, starts_after="hv")},
        "outputs": {"slices": {"format": "arrow", "level": "timeslice"}},
    }


def counter(modules, **keys):
    source = use("Counter", format="module", fields={"time": "u8"}, tick="1 ns", **keys)
    return {"build": {"by": "time"}, "sources": {"counter": source}, "modules": modules}


def calls(directory, clear=False):
    path = directory / "calls"
    lines = path.read_text().splitlines() if path.exists() else []
    if clear:
        path.unlink(missing_ok=True)
    return lines


def assert_sound(summary):
    assert (summary["status"], summary["reasons"]) == ("complete", [])
    assert [source["after_end"] for source in summary["sources"].values()] == [0, 0]
    assert all(source["built"] for source in summary["sources"].values())


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    tables = beam()
    tables["modules"]["hv"]["call_timeout"] = "2 s"
    with Up(tmp_path_factory.mktemp("devices"), tables) as up:
        yield up


@pytest.fixture
def up(services):
    services.idle()
    calls(services.config.parent, clear=True)
    return services


def values(up, module):
    return up.control.status()["modules"][module]["values"]


def test_devices_start_in_order_and_stop_in_reverse_before_the_end_is_fixed(up):
    settings = {"sources.tlu.threshold": 80, "modules.hv.volts": 50, "modules.hv.label": "a/b, [c]"}
    number = up.start(settings=settings, duration="200 ms")
    assert calls(up.config.parent)[:4] == STARTS
    run = up.opened(up.control.wait(number)["run"])
    assert calls(up.config.parent) == STARTS + STOPS
    assert_sound(run.summary)
    assert run.summary["sources"]["plane"]["built"] == values(up, "sender")["sent"]
    assert run.summary["sources"]["tlu"]["built"] == values(up, "tlu")["sent"]
    assert run.summary["configuration"]["sources"]["tlu"]["threshold"] == 80
    assert values(up, "hv").items() >= {"run": number, "setting": 50, "label": "a/b, [c]"}.items()


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("configure raises", ["hv configure"]),
        ("start hangs", ["hv configure", "hv start"]),
        ("start raises", ["hv configure", "hv start", "hv stop"]),
    ],
)
def test_a_device_that_cannot_start_is_named_and_later_ones_never_start(up, fault, expected):
    transition, how = fault.split()
    with pytest.raises(
        RunError, match=f"hv {'hangs' if how == 'hangs' else 'failed'} in {transition}"
    ):
        up.control.start(settings={"modules.hv.fault": fault})
    assert calls(up.config.parent) == expected
    assert up.control.status()["state"] == "failed"
    assert up.control.call("hv", "ramp", volts=0)["volts"] == 0


@pytest.mark.parametrize("how", ["in its stop", "in the middle"])
def test_a_run_whose_device_fails_later_writes_its_data_and_then_fails(up, how):
    number = up.start(settings={"modules.hv.fault": "stop raises"} if how == "in its stop" else {})
    up.control.stop() if how == "in its stop" else up.control.call("hv", "break_down")
    entry = up.control.wait(number)
    assert (entry["status"], "module hv failed" in entry["failure"]) == ("failed", True)
    assert calls(up.config.parent) == STARTS + STOPS
    assert up.opened(number).summary["sources"]["plane"]["built"] == values(up, "sender")["sent"]


def test_kills_of_the_controller_and_of_a_device_leave_the_run_sound(up):
    number, pid = up.start(), values(up, "hv")["pid"]
    up.services("controller")[0].kill()
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: "hv start resumed" in calls(up.config.parent))
    up.when(lambda status: status["state"] == "running")
    again = ["hv configure resumed", "hv start resumed"]
    assert_sound(up.finish().summary)
    assert calls(up.config.parent) == [*STARTS, *again, *STOPS[:2], "hv stop resumed"]
    assert up.control.status()["run"] == number


def test_commands_are_checked_and_answered_between_runs(up):
    first = up.control.call("hv", "ramp", volts=20)
    done = up.command("call", "hv", "ramp", "volts=30", "why=[1, 2]")
    assert json.loads(done.stdout) == {"ramps": first["ramps"] + 1, "volts": 30, "why": "[1, 2]"}
    assert up.control.call("tlu", "level") == 1
    for error, cause, *request in [
        (ConfigError, "'hw'", "hw", "ramp"),
        (ConfigError, "'ramp'", "hv", "rampe"),
        (ConfigError, "'step'", "hv", "step"),
        (ConfigError, "ramp.volts", "hv", "ramp"),
        (ConfigError, "ramp.volts", "hv", "ramp", "volts=high"),
        (ConfigError, "ramp.way", "hv", "ramp", "volts=1", "way=left"),
        (RunError, "no reply", "hv", "trip"),
    ]:
        with pytest.raises(error, match=cause):
            up.control.call(*request)
    assert "volts: float" in up.command("call", "hv").stdout
    assert (values(up, "hv")["volts"], values(up, "hv")["broken"]) == (30, None)
    assert "volts = 30" in json.loads(fetch(up.url, "/api/page")[1])["parts"]["modules"]
    metrics = fetch(up.url, "/metrics")[1].splitlines()
    assert any('module="hv",name="volts"' in line and line.endswith(" 30.0") for line in metrics)


@pytest.mark.parametrize(
    "setting",
    [
        "modules.hv.file=other",
        "modules.hv.label=../other",
        "modules.hv.use=Supply",
        "modules.hv.starts_after=[]",
        "modules.hv.volts=high",
        "sources.tlu.fields={time = 'u4'}",
    ],
)
def test_a_wrong_setting_is_refused_before_a_run_is_made(up, setting):
    before = up.control.runs()
    with pytest.raises(ConfigError, match=setting.partition("=")[0]):
        up.control.start(settings=[setting])
    assert up.control.runs() == before


def test_what_is_left_out_is_not_started(up):
    up.start(without=["tlu", "hv"])
    assert up.finish().summary["status"] == "complete"
    assert calls(up.config.parent) == ["sender start", "sender stop"]


def test_a_resumed_run_takes_over_the_devices_that_were_left_running(tmp_path):
    config = write_config(tmp_path, beam())
    with Stack(config):
        wait_for(lambda: calls(tmp_path) == STARTS)
    calls(tmp_path, clear=True)
    with Stack(config, "--resume") as stack:
        wait_for(lambda: "tlu start" in calls(tmp_path))
        assert stack.stop() == 3  # Its sources were not read for a while.
    resumed = ["hv configure resumed", "hv start resumed", *STARTS[2:]]
    assert calls(tmp_path) == [*resumed, *STOPS[:2], "hv stop resumed"]


def test_a_device_that_is_killed_in_its_stop_is_stopped_by_its_successor(up):
    number = up.start(settings={"modules.hv.fault": "stop dies"})
    up.control.stop()
    assert_sound(up.opened(up.control.wait(number)["run"]).summary)
    assert calls(up.config.parent) == [*STARTS, *STOPS, "hv configure resumed", "hv stop resumed"]


def test_a_front_end_need_not_be_there_before_it_is_configured_or_after_it_has_stopped(tmp_path):
    (port,) = free_ports(1)
    card = {"format": "records", "url": f"tcp://127.0.0.1:{port}", "timeout": "100 ms"}
    tables = {
        "build": {"by": "number"},
        "sources": {"card": card | {"fields": {"number": "<u4", "rest": "<u4"}}},
        "modules": {"card": use("Server", port=port)},
    }
    with Stack(write_config(tmp_path, tables)) as stack:
        wait_for(lambda: calls(tmp_path) or stack.process.poll() is not None)
        assert stack.stop() == 0
    assert daqmill.open(stack.folder).summary["events"] == 200


def test_ctrl_c_stops_the_devices_of_services_on_a_broker(tmp_path, broker):
    with Stack(write_config(tmp_path, beam()), "--broker", broker) as stack:
        wait_for(lambda: calls(tmp_path) == STARTS)
        assert stack.stop() == 0
    assert calls(tmp_path) == STARTS + STOPS
    assert_sound(daqmill.open(stack.folder).summary)


@pytest.mark.parametrize("fails", [False, True])
def test_devices_are_stopped_in_order_when_the_source_ends_or_fails(tmp_path, fails):
    modules = {"shutter": use("shutter", starts_after="counter")}
    done = command("run", write_config(tmp_path, counter(modules, fails=fails)))
    assert (done.returncode, "the link is down" in done.stderr) == (fails, fails)
    between = [] if fails and "shutter start" not in calls(tmp_path) else ["start", "stop"]
    shutter = [f"shutter {each}" for each in between]
    assert calls(tmp_path) == ["counter start", *shutter, "counter stop", "counter close"]


@pytest.mark.parametrize(
    ("modules", "cause"),
    [
        ({"a": use("Supply", starts_after="countr")}, "modules.a.starts_after.*'counter'"),
        ({"a": use("Supply", starts_after="b"), "b": use("Supply", starts_after="a")}, "circle"),
        ({"a": use("Careless")}, r"modules.a.use.*\(self, run\)"),
        ({"a": use("Loader")}, "modules.a.use.*'files'"),
        ({"a": use("Counter")}, "modules.a: no source"),
    ],
)
def test_a_wrong_device_is_refused_before_the_run(tmp_path, modules, cause):
    with pytest.raises(ConfigError, match=cause):
        preflight.check(validate(counter(modules), tmp_path))
