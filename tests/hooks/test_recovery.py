"""The hooks catch up after a change of their table, and after a fault of the disk."""

from contextlib import closing

import pytest

import daqmill
from daqmill.config.load import load
from daqmill.engine.parent_watch import ParentWatch
from daqmill.hooks.archive import Archive
from daqmill.hooks.calling import load_hook
from daqmill.launch.check.preflight import check
from daqmill.launch.hook_process import HookProcess
from daqmill.runs.closed_files import closed_file
from tests.hooks.test_hooks import EVENTS, entries, logbook, tables, verify
from tools.harness.stack import wait_for, write_config


def test_an_archive_with_a_summary_is_whole_although_parts_went_to_an_earlier_url(tmp_path):
    run = daqmill.run(tables(tmp_path))
    moved, *_ = files = [
        closed_file(run.folder / n, run.summary["files"]) for n in run.summary["files"]
    ]
    for file in files:
        Archive(url=tmp_path / "old", delete=True).closed(run, file)
    moved.path.unlink()
    Archive(url=tmp_path / "new").ended(run)
    verify(tmp_path / "new/run-000001", run.summary)
    (tmp_path / "old/run-000001" / moved.path.name).unlink()
    with pytest.raises(daqmill.RunError, match=moved.path.name):
        Archive(url=tmp_path / "third").ended(run)
    assert not (tmp_path / "third/run-000001/summary.json").exists()


def test_a_glob_that_misses_the_parts_which_were_moved_is_refused(tmp_path):
    run = daqmill.run(tables(tmp_path))
    first = closed_file(run.folder / "raw-0000.lmd", run.summary["files"])
    Archive(url=tmp_path / "archive", delete=True).closed(run, first)
    source = {"format": "lmd", "url": str(run.folder / "raw-*.lmd")}
    check(replay := load(tables(tmp_path) | {"sources": {"a": source}}))
    first.path.unlink()
    with pytest.raises(daqmill.ConfigError, match=r"sources\.a\.url.*raw-0000"):
        check(replay)


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_relative_archive_lies_beside_the_configuration(tmp_path, scheme):
    config = write_config(tmp_path, tables(tmp_path, a={"use": "archive", "url": f"{scheme}tape"}))
    assert load_hook(load(config), "a").values["url"] == tmp_path / "tape"


def test_a_run_that_could_not_be_read_for_a_while_still_gets_its_calls(tmp_path):
    (tmp_path / "trouble").write_text("raise")
    config = tables(tmp_path, logbook=logbook(tmp_path))
    setup = daqmill.run(config).folder / "setup.json"
    daqmill.run(config)
    (tmp_path / "trouble").unlink()
    away = setup.rename(tmp_path / "away")
    setup.symlink_to(tmp_path)  # Reading it now raises an OSError.
    with closing(ParentWatch()) as watch, closing(HookProcess(load(config), watch)) as hooks:
        hooks.keep_alive()
        wait_for(lambda: entries(tmp_path))
        away.replace(setup)
        assert hooks.finish(60)
    assert ["ended", 1, "complete", EVENTS] in entries(tmp_path)
