import json
import signal
import subprocess
from pathlib import Path

import pytest

import daqmill
from daqmill.config.load import load
from daqmill.hooks.archive import Archive
from daqmill.hooks.calling import load_hook
from daqmill.launch.hook_process import make_remaining_calls
from daqmill.runs.closed_files import closed_file
from tools.harness.shifts import Up
from tools.harness.stack import USER_CODE, Stack, command, wait_for, write_config

HOOKS = Path(__file__).with_name("user_hooks.py")
EVENTS = 4000


def tables(directory, live=False, **hooks):
    source = {"events": "endless", "rate": 2000} if live else {"events": EVENTS}
    return {
        "output": str(directory / "out"),
        "build": {"by": "number", "slice_size": "50 kB"},
        "sources": {"a": {"format": "simulator"} | source},
        "outputs": {
            "events": {"format": "parquet", "max_size": "200 kB"},
            "raw": {"format": "lmd", "max_size": "200 kB"},
        },
        "hooks": hooks,
    }


def logbook(directory, **keys):
    return {"use": f"{HOOKS}:Logbook", "path": str(directory / "logbook")} | keys


def entries(directory):
    path = directory / "logbook"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def verify(directory, summary):
    """Check the files as the manual says, with a program that is not daqmill."""
    lines = "".join(f"{file['xxh128']}  {name}\n" for name, file in summary["files"].items())
    subprocess.run(["xxhsum", "-c"], input=lines, text=True, cwd=directory, check=True)


def test_a_hook_gets_each_file_once_and_then_the_run_but_no_older_run(tmp_path):
    older = daqmill.run(tables(tmp_path))
    config = tables(tmp_path, logbook=logbook(tmp_path))
    files = daqmill.run(config).summary["files"]
    assert make_remaining_calls(load(config))
    assert len(files) > 3 and older.summary["files"].keys() == files.keys()
    assert entries(tmp_path) == [
        *(["closed", name, file["size"], file["xxh128"]] for name, file in files.items()),
        ["ended", 2, "complete", EVENTS],
    ]


@pytest.mark.parametrize(
    ("how", "cause"), [("raise", "logbook is down"), ("crash", "SIGKILL"), ("hang", "timeout")]
)
def test_a_broken_hook_harms_no_run_keeps_its_files_and_raises_an_alarm(
    tmp_path, webhook, how, cause
):
    (tmp_path / "trouble").write_text(how)
    archive = {"use": "archive", "url": str(tmp_path / "archive"), "delete": True}
    config = tables(tmp_path, archive=archive, logbook=logbook(tmp_path, timeout="100 ms"))
    config["alarms"] = {"channels": "SHIFT_CHAT"}
    run = daqmill.run(config)
    assert run.summary["status"] == "complete" and not entries(tmp_path)
    verify(run.folder, run.summary)
    verify(tmp_path / "archive/run-000001", run.summary)
    assert webhook.alarms == [("began", "hook logbook")] and cause in webhook.bodies[0]["text"]
    (tmp_path / "trouble").unlink()
    assert make_remaining_calls(load(config, {"hooks.logbook.timeout": "1 min"}))
    assert entries(tmp_path)[-1] == ["ended", 1, "complete", EVENTS]
    assert not any((run.folder / name).exists() for name in run.summary["files"])
    assert webhook.alarms[1:] == [("ended", "hook logbook")]


def test_parts_move_to_s3_during_a_run_that_is_killed_and_resumed(tmp_path, s3):
    archive = {"use": "archive", "url": "s3://beam/2025", "delete": True}
    config = write_config(tmp_path, tables(tmp_path, live=True, archive=archive))
    with Stack(config) as stack:
        first = stack.folder / "events-0000.parquet"
        wait_for(lambda: (stack.folder / "archived" / f"{first.name}.json").exists())
        wait_for(lambda: not first.exists())
        stack.wait_for_commits()
    with Stack(config, "--resume") as stack:
        stack.wait_for_commits(2)
        assert stack.stop() in (0, 3)
    run, copy = daqmill.open(stack.folder), s3 / "2025/run-000001"
    assert not any(path.suffix in (".parquet", ".lmd") for path in run.folder.iterdir())
    verify(copy, run.summary)
    assert run.events.entry.tolist() == list(range(run.summary["events"]))
    assert run.table("raw").equals(daqmill.open(copy).table("raw"))
    assert run.table().equals(daqmill.open(copy).table())
    with (copy / first.name).open("r+b") as file:
        file.write(b"rot")
    with pytest.raises(daqmill.RunError, match=f"{first.name}.*checksum"):
        run.table()


def test_hooks_go_on_under_run_control_when_their_process_is_killed(tmp_path, broker):
    config = tables(tmp_path, live=True, logbook=logbook(tmp_path)) | {"replicas": {"tap": 2}}
    with Up(tmp_path, config | {"partition": "hooks-test"}, "--broker", broker) as up:
        up.start()
        wait_for(lambda: entries(tmp_path))
        [process] = [each for each in up.process.children() if "hooks" in " ".join(each.cmdline())]
        process.send_signal(signal.SIGKILL)
        run = up.finish()
        wait_for(lambda: entries(tmp_path)[-1][0] == "ended")
        assert up.end() == 0
    parts = {name for name in run.summary["files"] if not name.startswith("set-aside")}
    assert {entry[1] for entry in entries(tmp_path)[:-1]} == parts
    verify(run.folder, run.summary)


def test_services_without_a_supervisor_call_hooks_and_send_alarms(tmp_path, broker, webhook):
    config = tables(tmp_path, logbook=logbook(tmp_path)) | {"partition": "hooks-serve"}
    config["alarms"] = {"channels": "SHIFT_CHAT"}
    faulty = {"use": f"{USER_CODE}:faulty", "inputs": ["keys"], "how": "raise"}
    path = write_config(tmp_path, config | {"factories": {"faulty": faulty}})
    assert command("serve", "all", path, "--broker", broker).returncode == 1
    assert entries(tmp_path) == [["ended", 1, "failed", 0]]
    assert webhook.alarms == [("began", "failure of run 1")]


def test_the_archive_never_writes_over_another_run_or_trusts_a_wrong_copy(tmp_path):
    one, other = (daqmill.run(tables(tmp_path / name)) for name in ("one", "other"))
    name = "raw-0000.lmd"

    def archive(run, url):
        file = closed_file(run.folder / name, run.summary["files"])
        Archive(url=url, delete=True).closed(run, file)

    archive(one, tmp_path / "archive")
    for url in (tmp_path / "archive", other.folder.parent):
        with pytest.raises(daqmill.RunError, match="not a copy of this run"):
            archive(other, url)
    verify(other.folder, other.summary)
    with (other.folder / name).open("r+b") as file:
        file.seek(50_000)
        file.write(b"rot in the middle")
    with pytest.raises(daqmill.RunError, match=f"other.*{name}.*checksum"):
        archive(other, tmp_path / "second")
    assert not (other.folder / "archived").exists()


def test_a_run_whose_parts_were_moved_can_be_replayed(tmp_path):
    archive = {"use": "archive", "url": "archive", "delete": True}
    config = write_config(tmp_path, tables(tmp_path, archive=archive))
    assert command("run", config).returncode == command("hooks", config).returncode == 0
    run = daqmill.open(tmp_path / "out")
    verify(tmp_path / "archive/run-000001", run.summary)
    replay = tables(tmp_path) | {"sources": {"a": {"format": "run", "url": str(run.folder)}}}
    assert daqmill.run(replay).events.key.tolist() == run.events.key.tolist()
    (run.folder / "summary.json").write_text("{")
    unread = command("hooks", config)
    assert (unread.returncode, unread.stdout) == (1, "") and run.folder.name in unread.stderr


@pytest.mark.parametrize(
    ("hook", "words"),
    [
        ({"use": f"{HOOKS}:not_a_class"}, "use.*class"),
        ({"use": f"{HOOKS}:WrongArguments"}, "use.*run, file"),
        ({"use": f"{HOOKS}:Logbook"}, "path"),
        ({"use": "archive", "url": "sftp://me:hunter2@127.0.0.1/data"}, "url.*password"),
        ({"use": "archive", "url": "memory://data"}, "url"),
        ({"use": "archive", "url": "nosuch://data"}, "url.*nosuch"),
        ({"use": "archive", "url": "data", "delte": True}, "delete"),
    ],
)
def test_a_wrong_hook_is_refused_before_the_run(tmp_path, hook, words):
    with pytest.raises(daqmill.ConfigError, match=rf"hooks\.mine.*{words}") as caught:
        load_hook(load(tables(tmp_path, mine=hook)), "mine")
    assert "hunter2" not in str(caught.value)
