"""A run whose files are taken away or changed fails, and can be finished once they are back."""

import os
import shutil
from contextlib import suppress

import pytest

import daqmill
from daqmill.config.load import load
from daqmill.disk.durable import GrowingFile
from daqmill.errors import ConfigError, RunError
from tests.outputs.tapping import Tap, events
from tests.simulation.world import World
from tools.harness.stack import USER_CODE, Stack, command, experiment, wait_for, write_config


def replace(path):
    size = path.stat().st_size
    path.unlink()
    path.write_bytes(bytes(size))


HARMS = {
    "deleted": lambda path: path.unlink(),
    "renamed": lambda path: path.rename(path.with_name("other")),
    "replaced": replace,
    "cut short": lambda path: os.truncate(path, path.stat().st_size - 1),
    "added to": lambda path: path.write_bytes(path.read_bytes() + b"more"),
}


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("more", [b"", b"more data"])
def test_a_growing_file_is_checked_at_each_sync(tmp_path, harm, more):
    file = GrowingFile(tmp_path / "growing", 0)
    file.append(b"committed")
    file.sync()
    HARMS[harm](file.path)
    file.append(more)
    with pytest.raises(RunError, match=f"{file.path}: was deleted, moved or changed"):
        file.sync()
    file.close()


def with_closed_parts(folder, count):
    tap = Tap(folder, [], events={"format": "arrow", "max_size": "1 B"})
    tap.write(*(events(10 * part, 10) for part in range(count + 1))).commit()
    wait_for((folder / f"events-{count - 1:04}.arrow").exists)
    wait_for(lambda: len(list(folder.glob("*.part"))) == 1)
    return tap


@pytest.mark.parametrize("harm", HARMS)
def test_a_whole_part_is_checked_at_each_commit_and_at_a_restart(tmp_path, harm):
    tap, part = with_closed_parts(tmp_path, 2), tmp_path / "events-0001.arrow"
    content = part.read_bytes()
    HARMS[harm](part)
    for action in tap.commit, lambda: tap.reopen("events"):
        with pytest.raises(RunError, match=f"{part}: "):
            action()
    part.write_bytes(content)
    tap.reopen("events")
    assert daqmill.open(tap.finish()).events.entry.tolist() == list(range(30))


def test_all_of_many_parts_are_checked_at_the_end(tmp_path):
    tap = with_closed_parts(tmp_path, 70)
    (tmp_path / "events-0010.arrow").unlink()
    with pytest.raises(RunError, match=r"events-0010\.arrow: was deleted"):
        tap.finish()


@pytest.mark.parametrize("harm", ["deleted", "replaced", "cut short"])
def test_a_part_that_waits_for_its_conversion_is_checked(tmp_path, harm):
    tap = Tap(tmp_path, [], events={"format": "parquet"}).write(events(0, 10))
    sink = tap.sinks["outputs/events"]
    sink.finish()
    sink.sync()
    HARMS[harm](tmp_path / "events-0000.parquet.part")
    with pytest.raises(RunError, match=r"events-0000\.parquet"):
        sink.settle()
    assert not (tmp_path / "events-0000.parquet").exists()


def test_a_whole_part_may_be_replaced_by_a_link_to_its_copy(tmp_path):
    tap, part = with_closed_parts(tmp_path / "run", 1), tmp_path / "run/events-0000.arrow"
    shutil.copy(part, tmp_path / "archived")
    part.unlink()
    part.symlink_to(tmp_path / "archived")
    assert daqmill.open(tap.finish()).events.entry.tolist() == list(range(20))


@pytest.mark.parametrize("taps", [1, 2])
@pytest.mark.parametrize(
    "pattern", ["*.part", "set-aside.jsonl", "journal.jsonl", ".histograms-*", "../run-000001"]
)
def test_a_run_fails_and_names_what_was_taken_from_it(tmp_path, taps, pattern):
    tables = {
        "output": str(tmp_path / "out"),
        "build": {"by": "number", "slice_size": "5 kB"},
        "sources": {"a": {"format": "simulator", "events": 3000}},
        "replicas": {"tap": taps},
        "factories": {"next": {"use": f"{USER_CODE}:faulty", "how": "raise", "at": 3}},
        "histograms": {"next": {"x": "next", "range": [0, 1000]}},
        "outputs": {"events": {"format": "arrow"}},
    }
    world, folder, taken = World(load(tables)), tmp_path / "out/run-000001", []

    def take_away():
        if (folder / "set-aside.jsonl").exists() and any(folder.glob(".histograms-*")):
            taken.append(next(folder.glob(pattern)).resolve())
            taken[0].rename(tmp_path / "elsewhere")
        else:
            world.after(0.01, take_away)

    world.after(0, take_away)
    with suppress(ConfigError):  # there may be no run left to open
        world.run()
    assert world.exit.status == "failed"
    assert str(taken[0]) in world.exit.failure


def test_a_run_is_finished_once_its_part_is_back_and_is_not_begun_again_without_a_journal(tmp_path):
    tables = experiment("number", events=3000, rate=1000, disorder=1, buffer="100 kB")
    config = write_config(tmp_path, tables | {"triggers": {}})
    with Stack(config) as stack:
        stack.wait_for_commits()
        part = stack.folder / "events-0000.arrow.part"
        part.rename(tmp_path / "part")
        assert stack.process.wait() == 1
        assert f"{part}: was deleted" in stack.log
    assert daqmill.open(stack.folder).summary["status"] == "failed"

    (tmp_path / "part").rename(part)
    (stack.folder / "journal.jsonl").rename(tmp_path / "journal")
    assert "journal.jsonl: was deleted" in command("run", config, "--resume").stderr
    (tmp_path / "journal").replace(stack.folder / "journal.jsonl")
    assert daqmill.run(config, resume=True).events.key.tolist() == list(range(1, 3001))
