import logging
import signal
import socket
from itertools import count
from pathlib import Path

import psutil
import pytest

import daqmill
from daqmill.config.load import load
from daqmill.monitor.alarms import Alarms, raise_without_controller
from daqmill.monitor.channels import open_channel
from tools.harness.shifts import Up, fetch
from tools.harness.stack import USER_CODE, Stack, command, wait_for, write_config
from tools.harness.webhook import SECRET

DEVICES = Path(__file__).parents[1] / "modules/devices.py"
OUTAGE = {"outage of source b": "Source b is silent."}


def tables(**alarms):
    return {
        "build": {"by": "number"},
        "sources": {"a": {"format": "simulator", "events": 1000}},
        "outputs": {"events": {"format": "arrow"}},
        "alarms": {"channels": "SHIFT_CHAT"} | alarms,
    }


@pytest.fixture
def started(tmp_path):
    """Makes the alarms of a process that has just started."""
    return lambda **keys: Alarms(load(tables(**keys) | {"output": tmp_path}), "controller")


def see(alarms, *moments, undecided=False):
    for now, found in moments:
        alarms.update(found, lambda _: undecided, now)
        alarms.deliver()


def test_a_problem_that_comes_and_goes_is_sent_once_also_across_a_restart(started, webhook):
    see(started(), (0, {}), (1, OUTAGE), (2, {}), (20, OUTAGE))
    again = started()
    see(again, (21, {}), (100, {}), undecided=True)
    see(again, (101, OUTAGE), (121, {}), (150, {}))
    assert webhook.alarms == [("began", "outage of source b")]
    see(again, (151, {}), (200, {}))
    see(started(), (300, {}), (400, {}))
    assert [(body["state"], body["time"]) for body in webhook.bodies] == [
        ("began", 1),
        ("ended", 121),
    ]
    assert all("Source b is silent." in body["text"] for body in webhook.bodies)


def test_what_passes_by_itself_or_is_ignored_wakes_nobody(started, webhook):
    absent = {"absent tap": "The tap does not answer."}
    see(started(ignore="disk"), (0, absent), (29, {"disk": "Full."}), (30, absent), (59, absent))
    assert not webhook.alarms
    see(started(), (0, absent), (30, absent))
    assert webhook.alarms == [("began", "absent tap")]


@pytest.mark.parametrize("status", [500, 302])
def test_a_notice_that_was_refused_is_sent_after_a_restart(started, webhook, status):
    webhook.status = status
    see(started(), (0, OUTAGE), (1, {}), (31, {}))
    webhook.status = 200
    started().deliver()
    assert [state for state, _ in webhook.alarms] == ["began", "ended"]


def test_an_alarm_is_sent_although_the_disk_is_full(started, webhook, full_disk):
    alarms = started()
    with full_disk(0):
        see(alarms, (0, {"disk": "Full."}), (1, {"disk": "Full."}))
    assert webhook.alarms == [("began", "disk")]


def test_apprise_delivers_and_a_dead_channel_keeps_no_other_from_it(
    started, webhook, monkeypatch, caplog
):
    monkeypatch.setattr(logging.getLogger("daqmill"), "propagate", True)
    with socket.socket() as closed, caplog.at_level(logging.INFO):
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}/{SECRET}"
        monkeypatch.setenv("DEAD", f"http://{address}")
        monkeypatch.setenv("DEAD_TOO", f"json://{address}")
        monkeypatch.setenv("PHONE", webhook.url.replace("http:", "json:"))
        see(started(channels=["DEAD", "DEAD_TOO", "PHONE"]), (0, OUTAGE))
    [body] = webhook.bodies
    assert "outage of source b" in body["title"] and "Source b is silent." in body["message"]
    assert "DEAD," in caplog.text and "DEAD_TOO" in caplog.text and SECRET not in caplog.text


@pytest.mark.parametrize(
    "url", ["", SECRET, f"nosuch://{SECRET}", f"http://127.0.0.1:{SECRET}/", f"http://a:{SECRET}@"]
)
def test_a_wrong_url_is_refused_without_being_shown(monkeypatch, url):
    monkeypatch.setenv("SHIFT_CHAT", url)
    with pytest.raises(daqmill.ConfigError, match="SHIFT_CHAT") as caught:
        open_channel("SHIFT_CHAT")
    assert SECRET not in str(caught.value)


def test_a_url_in_the_configuration_is_refused_without_being_shown(webhook):
    with pytest.raises(daqmill.ConfigError, match=r"alarms\.channels") as caught:
        load(tables(channels=[webhook.url]))
    assert SECRET not in str(caught.value)


def test_the_command_tests_each_channel(tmp_path, webhook):
    assert command("alarm", write_config(tmp_path, tables())).returncode == 0
    assert webhook.alarms == [("began", "test")]


def test_a_failed_run_is_sent_and_the_next_run_ends_that_alarm(tmp_path, webhook):
    sound = tables() | {"output": tmp_path}
    faulty = {"use": f"{USER_CODE}:faulty", "inputs": ["keys"], "how": "raise"}
    with pytest.raises(daqmill.RunError):
        daqmill.run(sound | {"factories": {"faulty": faulty}})
    assert webhook.alarms == [("began", "failure of run 1")]
    assert "faulty" in webhook.bodies[0]["text"]
    daqmill.run(sound)
    assert webhook.alarms[1:] == [("ended", "failure of run 1")]


def test_a_supervisor_sends_a_failure_only_if_the_controller_has_not(tmp_path, webhook):
    for _ in range(2):
        raise_without_controller(load(tables() | {"output": tmp_path}), {"failure": "It died."})
    assert webhook.alarms == [("began", "failure")]


def test_a_value_that_leaves_its_range_is_sent_between_runs(tmp_path, webhook):
    config = tables(delay="100 ms", ranges={"hv": {"volts": {"max": 50}}}, ignore="absent")
    with pytest.raises(daqmill.ConfigError, match=r"alarms\.ranges.*hv"):
        daqmill.run(config | {"output": tmp_path})
    with Up(tmp_path, config | {"modules": {"hv": {"use": f"{DEVICES}:Supply"}}}) as up:
        up.control.wait(up.start())
        up.control.call("hv", "ramp", volts=80)
        wait_for(lambda: webhook.alarms)
        up.control.call("hv", "ramp", volts=20)
        wait_for(lambda: len(webhook.alarms) > 1)
    assert webhook.alarms == [("began", "value hv.volts"), ("ended", "value hv.volts")]
    assert "80" in webhook.bodies[0]["text"]


def test_a_channel_that_hangs_does_not_hold_up_the_run(tmp_path, webhook):
    webhook.answering.clear()
    live = tables(disk_free="1000000 TB")
    live["sources"]["a"] |= {"events": "endless", "rate": 500}
    with Stack(write_config(tmp_path, live)) as stack:
        wait_for(lambda: webhook.requests)
        stack.wait_for_commits(3)
        webhook.answering.set()
        assert stack.stop() == 0
    assert webhook.alarms == [("began", "disk")]


def test_an_outage_is_sent_once_although_the_controller_is_killed(tmp_path, webhook):
    with socket.socket() as front_end:
        front_end.bind(("127.0.0.1", 0))
        source = {"format": "records", "fields": {"number": "<u8"}, "timeout": "200 ms"}
        source["url"] = f"tcp://127.0.0.1:{front_end.getsockname()[1]}"
        config = tables(delay="1 s", ignore=["quiet", "absent"]) | {"sources": {"board": source}}
        with Up(tmp_path, config) as up:
            up.start()
            wait_for(lambda: webhook.alarms)
            controller = up.services()[0]
            controller.send_signal(signal.SIGKILL)
            psutil.wait_procs([controller])
            up.when(lambda status: status["sources"]["board"]["outage"])
            assert webhook.alarms == [("began", "outage of source board")]
            front_end.listen()
            with front_end.accept()[0] as connection:
                rows = (number.to_bytes(8, "little") for number in count(1))
                wait_for(lambda: len(webhook.alarms) > 1 or connection.sendall(next(rows)))
                shown = fetch(up.url, "/api/status")[1] + fetch(up.url, "/")[1]
                up.finish()
            assert up.end() == 0
    assert webhook.alarms[1:] == [("ended", "outage of source board")]
    stored = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(SECRET.encode() in content for content in [*stored, shown.encode()])
