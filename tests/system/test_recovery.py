"""Real deaths: of the whole run, of user code and of the disk."""

import asyncio
import os
import signal
import subprocess
import sys

import pytest

import daqmill
from daqmill.outputs.parts import FileSink
from tools.harness.stack import USER_CODE, Stack, command, experiment, wait_for, write_config


@pytest.mark.parametrize("over_broker", [False, True])
def test_resume_finishes_a_run_of_which_every_process_was_killed(tmp_path, broker, over_broker):
    tables = experiment("time", events=40_000, buffer="1 MB", rate=20_000, disorder="1 ms")
    config, options = write_config(tmp_path, tables), ["--broker", broker] * over_broker
    with Stack(config, *options) as stack:
        stack.wait_for_commits(2)
    crashed = daqmill.open(stack.folder)
    committed = crashed.table().combine_chunks()
    assert crashed.summary["status"] == "running"
    assert len(committed) == crashed.summary["accepted"] > 0

    with pytest.raises(daqmill.ConfigError, match=r"^unfolders: .*run 1"):
        daqmill.run(config, resume=True, settings=["unfolders.events.gap=1us"])
    assert command("run", config, "--resume", *options).returncode == 0
    resumed, undisturbed = daqmill.open(stack.folder), daqmill.run(config)
    for name in resumed.outputs:
        assert resumed.table(name).equals(undisturbed.table(name))
    assert resumed.table()[: len(committed)].equals(committed)
    with pytest.raises(daqmill.ConfigError, match="no unfinished run"):
        daqmill.run(config, resume=True)


def test_the_services_end_when_only_their_supervisor_is_killed(tmp_path):
    with Stack(write_config(tmp_path, experiment("number", events="endless", rate=100))) as stack:
        stack.wait_for_commits()
        services = stack.services()
        stack.process.kill()
        assert len(services) > 1
        wait_for(lambda: all(not s.is_running() or s.status() == "zombie" for s in services))


def test_without_a_broker_each_process_may_be_killed_or_told_to_leave(tmp_path):
    tables = experiment("time", events=400_000, buffer="1 MB") | {"replicas": {"mapper": 2}}
    with Stack(write_config(tmp_path, tables)) as stack:
        for number in signal.SIGKILL, signal.SIGTERM:
            for role in "mapper", "controller":
                stack.wait_for_commits(2)
                victim = wait_for(lambda role=role: stack.services(role))[0]
                victim.send_signal(number)
                wait_for(lambda victim=victim: not victim.is_running())
        assert stack.process.wait(90) == 0
    disturbed = daqmill.open(stack.folder)
    quick = [f"sources.{name}.buffer=64 MB" for name in "ab"]
    undisturbed = daqmill.run(tmp_path / "run.toml", settings=quick)
    for name in disturbed.outputs:
        assert disturbed.table(name).equals(undisturbed.table(name))


def faulty(how, **parameters):
    tables = experiment("number", events=5000) | {"triggers": {}}
    use = {"use": f"{USER_CODE}:faulty", "how": how, "timeout": "1 s" if how == "hang" else "10 s"}
    return tables | {"factories": {"next": use | parameters}}


@pytest.mark.parametrize(
    ("how", "detail", "over_broker"),
    [
        ("raise", "ValueError: no good", False),
        ("crash", "SIGSEGV", False),
        ("exit", "exit status 7", True),
        ("hang", "timeout of 1 s", True),
    ],
)
def test_user_code_that_fails_costs_only_its_event(tmp_path, broker, how, detail, over_broker):
    config = write_config(tmp_path, faulty(how, at=3456))
    result = command("run", config, *["--broker", broker] * over_broker)
    assert result.returncode == 3, result.stderr
    run = daqmill.open(tmp_path / "out")
    assert run.events.next.tolist() == [key + 1 for key in range(1, 5001) if key != 3456]
    [aside] = run.set_aside
    assert (aside["origin"], aside["data"]["key"]) == ("next", 3456)
    assert [len(fragment["words"]) for fragment in aside["data"]["fragments"]] == [16, 16]
    assert detail in aside["detail"]
    [warning] = run.summary["warnings"]
    assert "set-aside.jsonl" in warning and detail in warning
    assert how == "exit" or "user_code.py" in aside["detail"]


def test_a_crash_of_a_factory_that_only_a_plot_needs_costs_no_event(tmp_path):
    tables = faulty("crash") | {"histograms": {"h": {"x": "next", "range": [0, 9]}}}
    tables["outputs"] = {"raw": {"format": "arrow", "collections": ["fragments"]}}
    run = daqmill.run(write_config(tmp_path, tables))
    assert (run.summary["status"], len(run.events)) == ("complete", 5000)
    assert run.summary["warnings"] == [
        "histograms.h lacks 5,000 events: next failed (it crashed or hung, and was switched off)"
    ]


def test_a_function_of_a_notebook_is_found_in_the_sandbox(tmp_path, monkeypatch):
    def crashing(keys):
        return os._exit(7) if 5 in keys.key else keys.key

    monkeypatch.setattr(sys.modules["__main__"], "crashing", crashing, raising=False)
    tables = experiment("number", events=8) | {"triggers": {}, "output": tmp_path}
    run = daqmill.run(tables | {"factories": {"same": {"use": "__main__:crashing"}}})
    assert run.events.same.to_list() == [1, 2, 3, 4, 6, 7, 8]
    assert [aside["data"]["key"] for aside in run.set_aside] == [5]


def test_any_exception_of_an_output_fails_the_run(tmp_path, monkeypatch):
    def cancelled(*_):
        raise asyncio.CancelledError

    monkeypatch.setattr(FileSink, "write", cancelled)
    with pytest.raises(daqmill.RunError, match="CancelledError"):
        daqmill.run(experiment("number", events=8) | {"output": tmp_path})


def test_a_stall_in_the_search_for_a_bad_event_costs_no_good_one(tmp_path):
    stalled = tmp_path / "stalled"
    tables = faulty("exit", at=3456, stalled=str(stalled), timeout="1 s")
    run = daqmill.run(write_config(tmp_path, tables))
    assert stalled.exists()
    assert [aside["data"]["key"] for aside in run.set_aside] == [3456]


@pytest.mark.parametrize(("how", "events"), [("raise", 5000), ("raise", 7), ("crash", 5000)])
def test_user_code_that_fails_on_everything_fails_the_run(tmp_path, how, events):
    settings = [f"sources.{name}.events={events}" for name in "ab"]
    with pytest.raises(daqmill.RunError, match=r"next .* in a row"):
        daqmill.run(write_config(tmp_path, faulty(how)), settings=settings)
    assert daqmill.open(tmp_path / "out").summary["status"] == "failed"


def test_a_component_that_is_slow_to_start_is_waited_for_aloud(tmp_path):
    gated = {"use": f"{USER_CODE}:Gated", "gate": str(tmp_path / "gate"), "timeout": "1 s"}
    with Stack(write_config(tmp_path, faulty("") | {"factories": {"gated": gated}})) as stack:
        wait_for(lambda: "waiting for mapper" in stack.log)
        (tmp_path / "gate").touch()
        assert stack.process.wait() == 0


@pytest.mark.parametrize("by", ["number", "time"])
def test_memory_is_flat_under_a_flood_of_tiny_rows(tmp_path, by):
    def peak(events):
        tables = experiment(by, events=events, size="4 B", buffer="4 MB")
        for output in tables["outputs"].values():
            output["max_size"] = "2 MB"  # converting a larger file takes more, up to a limit
        with Stack(write_config(tmp_path / str(events), tables)) as stack:
            return stack.peak_memory()

    peak(1000)  # this one may have kernels to compile
    assert peak(1_500_000) < 1.1 * peak(500_000)


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk]
    if os.geteuid() or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_fails_the_run_and_resume_finishes_it(tmp_path, small_disk):
    tables = experiment("number", events=100_000) | {"triggers": {}, "factories": {}}
    tables["build"]["slice_size"] = "500 kB"
    config = write_config(tmp_path, tables | {"output": str(small_disk)})
    result = command("run", config)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert str(small_disk) in result.stderr
    assert "No space left" in result.stderr or "disk is full" in result.stderr
    failed = daqmill.open(small_disk)
    assert 0 < len(failed.events) == failed.summary["events"] < 100_000

    subprocess.run(["mount", "-o", "remount,size=200m", small_disk], check=True)
    resumed = daqmill.run(config, resume=True)
    assert resumed.summary["status"] == "complete"
    assert resumed.table().equals(daqmill.run(config, settings=[f"output={tmp_path}"]).table())


def test_convert_on_a_full_disk_does_not_advise_to_resume(tmp_path, small_disk):
    tables = experiment("number", events=100_000) | {"triggers": {}, "factories": {}}
    taken = daqmill.run(write_config(tmp_path, tables))
    result = command("convert", taken.folder, small_disk / "events.arrow")
    assert (result.returncode, list(small_disk.iterdir())) == (1, [])
    assert "No space left" in result.stderr and "--resume" not in result.stderr
