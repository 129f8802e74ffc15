"""Run control, through the command line, Python and HTTP."""

import json
import socket
import stat
import subprocess
import sys

import psutil
import pytest

import daqmill
from daqmill.launch.broker import free_ports
from daqmill.rows import Kind
from tools.harness.shifts import crates, environment, fetch
from tools.harness.stack import USER_CODE, command, wait_for, write_config


def test_a_run_stops_at_its_limit_and_keeps_how_it_was_taken(up):
    options = "--type", "laser", "--comment", "HV \x1b[2J1450 V", "--set", "triggers.odd.prescale=1"
    result = up.command("start", "--events", 300, "--wait", *options)
    assert result.returncode == 0, result.stderr
    entry = json.loads(up.command("runs", "--json").stdout)[-1]
    run = up.opened(entry["run"])
    assert entry["events"] == run.summary["events"] >= 300
    assert (entry["status"], entry["type"]) == ("complete", "laser")
    assert run.summary["terms"]["comment"] == entry["comment"] == "HV \x1b[2J1450 V"
    assert run.summary["configuration"]["triggers"]["odd"]["prescale"] == 1
    assert (run.folder / "code/user_code.py").read_text() == USER_CODE.read_text()
    assert not (run.folder / ".state").exists()
    listed = command("runs", up.config).stdout
    assert "laser  HV  [2J1450 V" in listed
    assert "\x1b" not in listed


def test_settings_last_for_one_run(up):
    up.control.wait(up.start(duration="0.1 s", settings={"triggers.odd.prescale": 7}))
    run = up.opened(up.control.wait(up.start(duration="0.1 s"))["run"])
    assert run.summary["configuration"]["triggers"]["odd"]["prescale"] == 2


@pytest.mark.parametrize("keys", [[], ["outputs.raw.max_time=1 ms"]])
def test_prdf_gets_a_begin_and_an_end_event(up, tmp_path, keys):
    run = up.opened(up.control.wait(up.start(events=50, settings=keys))["run"])
    source = {"format": "prdf", "url": str(run.folder / "raw-*.prdf")}
    config = {"build": {"by": "number"}, "sources": {"raw": source}, "output": tmp_path}
    replay = daqmill.run(config | {"outputs": {"events": {"format": "arrow"}}})
    first, *between, last = replay.events.kind.to_list()
    assert (first, last) == (Kind.BEGIN_OF_RUN.label, Kind.END_OF_RUN.label)
    assert between == [Kind.PHYSICS.label] * run.summary["events"]
    assert replay.summary["status"] == "complete"


def test_a_failed_run_is_explained_and_the_next_can_start(up):
    result = up.command("start", "--set", "factories.faulty.how=raise", "--wait")
    assert result.returncode == 1
    assert "ValueError: no good" in result.stderr
    status = up.control.status()
    assert status["state"] == "failed"
    assert "faulty failed" in up.command("status").stdout
    assert "ValueError: no good" in (up.opened(status["run"]).folder / "report.html").read_text()
    assert up.control.wait(up.start(events=1))["status"] == "complete"


def test_wait_gives_the_exit_status_of_a_degraded_run(up):
    settings = "--set", "factories.faulty.how=raise", "--set", "factories.faulty.at=2"
    settings += "--set", "triggers.odd.prescale=1", "--set", "outputs.events.select=all"
    result = up.command("start", "--events", 20, "--wait", *settings)
    assert result.returncode == 3, result.stderr


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ({"settings": ["factories.size.use=os:system"]}, "factories.size.use.*code"),
        ({"settings": ["sources.a.url=/etc/passwd"]}, "sources.a.url"),
        ({"settings": ["output=elsewhere"]}, "output.*paths"),
        ({"settings": ["factories.faulty.how=../x"]}, "factories.faulty.how.*paths"),
        ({"settings": ["factories.faulty.hwo=x"]}, "'hwo'.*'how'"),
        ({"settings": ["factories.faulty.at=abc"]}, "factories.faulty.at"),
        ({"without": ["c"]}, "source 'c'"),
        ({"without": ["a", "b"]}, "one source"),
        ({"duration": "10"}, "duration: '10'"),
        ({"events": 0}, "events: "),
        ({"comment": "x" * 2001}, "2000"),
        ({"comment": "x" * 70_000}, "64000"),
        ({"comment": "\ud800"}, "Unicode"),
    ],
)
def test_a_wrong_start_is_refused_and_makes_no_run(up, terms, message):
    before = up.control.runs()
    with pytest.raises(daqmill.ConfigError, match=message):
        up.start(**terms)
    assert up.control.runs() == before


def test_a_command_that_does_not_fit_the_state_is_refused(up):
    for verb in "stop", "pause", "resume":
        with pytest.raises(daqmill.RunError, match=f"{verb}.*state"):
            getattr(up.control, verb)()
    up.start()
    result = up.command("start")
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert "start" in line and "running" in line
    with pytest.raises(daqmill.RunError, match="--broker"):
        up.control.scale("mapper", 3)
    with pytest.raises(daqmill.ConfigError, match=r"'maper'.*'mapper'"):
        up.control.scale("maper", 3)


def test_changes_need_the_token_which_only_the_user_can_read(up):
    for path in "start", "stop", "scale", "histograms/reset":
        assert fetch(up.url, f"/api/{path}", "POST")[0] == 401
        assert fetch(up.url, f"/api/{path}", "POST", Authorization="Bearer wrong")[0] == 401
    assert fetch(up.url, "/api/status")[0] == 200
    assert fetch(up.url, "/api/status", Host="daq.example")[0] == 401
    (kept,) = up.config.parent.glob("state/daqmill/*.token")
    assert stat.S_IMODE(kept.stat().st_mode) == 0o600
    assert fetch(up.url, "/api/start", "POST", Authorization=f"Bearer {kept.read_text()}")[0] == 200


def test_a_client_that_stalls_holds_up_nothing(up):
    with socket.create_connection(("127.0.0.1", up.control.port)) as stalled:
        stalled.sendall(b"GET /api/status HTTP/1.1\r\n")
        assert up.control.wait(up.start(events=10))["status"] == "complete"


def test_status_imports_nothing_heavy(up):
    arguments = [sys.executable, "-X", "importtime", "-m", "daqmill", "status", "--url", up.url]
    result = subprocess.run(arguments, capture_output=True, text=True, env=up.environment)
    assert result.stdout.startswith("partition ")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "numba", "daqmill.config", "fastapi", "rich"}


def test_a_plain_run_does_not_import_the_server(tmp_path):
    config = write_config(tmp_path, crates(events=100))
    arguments = [sys.executable, "-X", "importtime", "-m", "daqmill", "run", config]
    result = subprocess.run(arguments, capture_output=True, text=True, env=environment(tmp_path))
    assert result.stdout.splitlines()[-1] == f"report: {tmp_path}/out/run-000001/report.html"
    assert " numpy\n" in result.stderr
    assert "fastapi" not in result.stderr


def test_beyond_loopback_a_token_must_be_given(tmp_path):
    config = write_config(tmp_path, crates())
    result = command("up", config, "--http", "0.0.0.0:0", env=environment(tmp_path))
    assert result.returncode == 2
    assert "DAQMILL_TOKEN" in result.stderr


def test_down_drains_a_detached_stack_and_leaves_nothing_running(tmp_path):
    config, env = write_config(tmp_path, crates()), environment(tmp_path)
    env["DAQMILL_HTTP"] = env["DAQMILL_URL"] = f"127.0.0.1:{free_ports(1)[0]}"
    assert "`daqmill up`" in command("status", env=env).stderr
    try:
        result = command("up", config, "--detach", "--log", "json", env=env)
        assert f"page: http://{env['DAQMILL_URL']}/#token=" in result.stdout, result.stderr
        parent = psutil.Process(int(next(tmp_path.glob("state/daqmill/*.pid")).read_text()))
        processes = [parent, *parent.children(recursive=True)]
        assert "Address already in use" in command("up", config, env=env).stderr
        wait_for(lambda: command("start", env=env).returncode == 0)
    finally:
        ended = command("down", env=env)
    assert "ended" in ended.stdout
    wait_for(lambda: not any(map(_lives, processes)))
    assert daqmill.open(tmp_path / "out").summary["status"] == "complete"
    (log,) = tmp_path.glob("out/*.log")
    messages = [json.loads(line)["message"] for line in log.read_text().splitlines()]
    assert any("run 1" in message and "complete" in message for message in messages)
    assert "nothing" in command("down", env=env).stdout


def _lives(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
