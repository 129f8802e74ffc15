"""Rows of two versions of an input file never meet in one run."""

import os
import re
import shutil
from contextlib import closing

import numpy as np
import pytest

import daqmill
from daqmill.config.load import load
from daqmill.errors import RunError
from daqmill.runs import input_files
from daqmill.runs.input_files import InputFiles
from daqmill.runs.journal import last_record
from tests.formats import lmd_bytes
from tests.formats.podio import test_source as test_podio
from tests.outputs.tapping import Tap, events
from tests.simulation.world import World
from tools.harness.stack import USER_CODE, Stack, command, wait_for, write_config


def flip_a_byte(path):
    with path.open("r+b") as file:
        middle = path.stat().st_size // 2
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, middle)[0] ^ 1]), middle)


def flip_a_byte_and_keep_the_time(path):
    status = path.stat()
    flip_a_byte(path)
    while path.stat().st_ctime_ns == status.st_ctime_ns:  # the file system's clock is coarse
        path.touch()
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


CHANGES = {
    "rewritten": flip_a_byte,
    "rewritten with its old time": flip_a_byte_and_keep_the_time,
    "grown": lambda path: path.write_bytes(path.read_bytes() + b"more"),
    "shrunk": lambda path: os.truncate(path, 10),
    "removed": lambda path: path.unlink(),
}


def write_old(path, content):
    path.write_bytes(content)
    os.utime(path, ns=(0, 1_500_000_000_000_000_001))


@pytest.fixture
def folder(tmp_path):
    for name in "a_1.dat", "a_2.dat":
        write_old(tmp_path / name, name.encode() * 100)
    return tmp_path


def opened(folder):
    return closing(InputFiles(sorted(folder.glob("*.dat")), folder, 1))


def start(folder):
    with opened(folder):
        pass


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_file_is_refused_until_its_content_is_back(folder, change):
    start(folder)
    path = folder / "a_2.dat"
    content = path.read_bytes()
    CHANGES[change](path)
    for _ in range(2):
        with pytest.raises(RunError, match=f"{path}: this input file has"):
            start(folder)
    path.write_bytes(content)
    with opened(folder) as inputs:
        inputs.check(last=True)


def test_a_file_that_is_added_to_a_glob_is_refused(folder):
    start(folder)
    (folder / "a_3.dat").touch()
    with pytest.raises(RunError, match=r"a_3\.dat: .*added"):
        start(folder)


def test_a_reader_notices_a_change_but_not_a_new_link_or_a_removal(folder):
    with opened(folder) as inputs:
        (folder / "link").hardlink_to(folder / "a_2.dat")
        (folder / "a_1.dat").unlink()
        inputs.check(last=True)
        flip_a_byte(folder / "a_2.dat")
        with pytest.raises(RunError, match=r"a_2\.dat: .*written to"):
            inputs.check(last=True)


def test_large_files_are_checksummed_while_the_run_goes_on(folder, monkeypatch):
    monkeypatch.setattr(input_files, "_STEP_BYTES", 350)
    monkeypatch.setattr(input_files, "_TIME_SHARE", 1)
    with opened(folder):
        wait_for(lambda: "null" not in (folder / input_files.NAME).read_text())
    (folder / "a_2.dat").touch()
    start(folder)
    flip_a_byte(folder / "a_2.dat")
    with pytest.raises(RunError, match="other content"):
        start(folder)


def test_a_file_without_a_checksum_needs_its_old_time_and_the_message_gives_it(folder, monkeypatch):
    monkeypatch.setattr(input_files, "_STEP_BYTES", 10)
    monkeypatch.setattr(input_files, "_TIME_SHARE", 1e-9)
    start(folder)
    content = (folder / "a_2.dat").read_bytes()
    (folder / "a_2.dat").write_bytes(content)
    with pytest.raises(RunError, match=re.escape("touch -d @1500000000.000000001")):
        start(folder)
    write_old(folder / "a_2.dat", content)
    start(folder)


def test_podio_and_replayed_runs_name_their_files(tmp_path):
    paths = [test_podio.write(tmp_path / f"{name}.root") for name in "ab"]
    assert test_podio.source(tmp_path / "*.root").input_files() == paths

    outputs = {"events": {"format": "arrow"}, "events-all": {"format": "arrow"}}
    run = Tap(tmp_path / "run", [], **outputs).write(events(0, 5)).finish()
    for url in run, run / "events-0*":
        source = {"format": "run", "url": str(url), "output": "events"}
        config = load({"build": {"by": "number"}, "sources": {"a": source}})
        assert config.sources["a"].input_files() == [run / "events-0000.arrow"]


def test_fragments_that_change_in_their_mapped_file_are_never_committed(tmp_path):
    """The SEB has read the whole file by then."""
    path, count = tmp_path / "a.lmd", 2000
    write_old(path, lmd_bytes.packed(lmd_bytes.plain(lmd_bytes.simple(count, words=50))))
    tables = {
        "output": str(tmp_path / "out"),
        "build": {"by": "number", "slice_size": "10 kB"},
        "sources": {"a": {"format": "lmd", "url": str(path)}},
        "outputs": {"events": {"format": "arrow"}},
    }
    world = World(load(tables))

    def change():
        committed = last_record(tmp_path / "out/run-000001")
        if committed and committed["summary"]["events"]:
            with path.open("r+b") as file:
                file.write(bytes(path.stat().st_size))
        else:
            world.after(0.01, change)

    world.after(0, change)
    run = world.run()
    assert run.summary["status"] == "failed"
    assert f"{path}: this input file has been written to" in run.summary["failure"]
    assert 0 < len(run.events) < count
    assert run.events.fragments.words.tolist() == [[[n] * 50] for n in range(len(run.events))]


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("text", ["0,7\n", "0,5\n9000,7\n"])
def test_a_conditions_log_may_grow_but_not_change(tmp_path, text, restart):
    (path := tmp_path / "log.csv").write_text("number,hv\n0,5\n")
    tables = {
        "output": str(tmp_path / "out"),
        "build": {"by": "number", "slice_size": "10 kB"},
        "sources": {"a": {"format": "simulator", "events": 2000, "size": "64 B"}},
        "conditions": {"slow": {"url": str(path)}},
        "outputs": {"events": {"format": "arrow"}},
    }
    world = World(load(tables))

    def change():
        committed = last_record(tmp_path / "out/run-000001")
        if committed and committed["summary"]["events"]:
            path.write_text(f"number,hv\n{text}")
            for process in list(world.processes.values()) if restart else ():
                world.crash(process)
        else:
            world.after(0.01, change)

    world.after(0, change)
    run = world.run()
    assert set(run.events.slow.hv.tolist()) == {5}
    if text.startswith("0,5"):
        assert (run.summary["status"], len(run.events)) == ("complete", 2000)
    else:
        assert f"{path}: this input file has been given other content" in run.summary["failure"]


def test_a_killed_run_is_not_resumed_on_other_input_but_is_on_a_copy(tmp_path):
    rows = np.arange(20_000, dtype="<u4").repeat(2)
    rows.tofile(path := tmp_path / "a.dat")
    shutil.copy(path, tmp_path / "copy")
    source = {"format": "records", "url": "a.dat", "fields": {"number": "<u4", "adc": "<u4"}}
    tables = {
        "build": {"by": "number", "slice_size": "20 kB"},
        "sources": {"a": source},
        "factories": {"slow": {"use": f"{USER_CODE}:slow", "seconds": 5e-5}},
        "outputs": {"events": {"format": "arrow"}},
    }
    config = write_config(tmp_path, tables)
    with Stack(config) as stack:
        stack.wait_for_commits()
    (rows + 1).tofile(path)
    refused = command("run", config, "--resume")
    assert refused.returncode == 1
    assert f"{path}: this input file has been given other content" in refused.stderr

    (tmp_path / "copy").replace(path)
    run = daqmill.run(config, resume=True)
    assert run.summary["status"] == "complete"
    assert run.events.hits.adc.tolist() == [[n] for n in range(20_000)]
