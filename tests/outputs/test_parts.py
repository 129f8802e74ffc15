import itertools
import os
import sys
import threading
from types import SimpleNamespace

import awkward as ak
import numpy as np
import pytest

from daqmill.data.batch import Aside, Batch, Table
from daqmill.disk import durable
from daqmill.errors import RunError
from daqmill.outputs import closed, parts
from daqmill.outputs.parts import Encoder, FileOutput
from daqmill.outputs.sink import RunInfo
from daqmill.runs import journal, set_aside
from daqmill.runs.journal import Journal
from daqmill.runs.set_aside import SetAsideSink


class Text(Encoder):
    suffix = "txt"

    def header(self, part):
        return f"<{part.number}@{part.first_key}|".encode()

    def encode(self, table):
        return [np.frombuffer(f"{key} ".encode(), np.uint8) for key in table.key]

    def trailer(self, part):
        return f"|{part.events}>".encode()


class Converted(Text):
    def convert(self, spool, target):
        with target.open("wb") as file:
            file.write(b"converted")
            file.write(spool.read_bytes())


class TextOutput(FileOutput):
    def encoder(self, collections, run):
        return Text() if self.format == "text" else Converted()


def batch(*keys, **columns):
    asides = (Aside("late", "left", "", ak.Array([{"key": k} for k in keys[:1]])),)
    return Batch(1, 0, 0, {"event": Table.of(np.array(keys, int), 1, **columns)}, asides=asides)


BATCHES = [batch(), batch(1, 2), batch(3), batch(4, 5, 6), batch(), batch(7, 8)]
FILES = {
    "events-0000.txt": "<0@1|1 2 3 |3>",
    "events-0001.txt": "<1@4|4 5 6 |3>",
    "events-0002.txt": "<2@7|7 8 |2>",
}


def tap(folder, batches=BATCHES, **keys):
    """Write what is not yet committed, committing after every other slice."""
    folder.mkdir(exist_ok=True)
    output = TextOutput.model_validate({"format": "text", "max_size": "12 B"} | keys)
    run = RunInfo(1, folder, 0, {}, ["a", "b"], "number", 1)
    log = Journal(folder)
    last = log.last or {"slice": 0, "sinks": [None, None]}
    sinks = [output.open("events", [], run, last["sinks"][0]), SetAsideSink(run, last["sinks"][1])]

    def commit(done):
        log.append({"slice": done, "sinks": [sink.sync() for sink in sinks]})
        for sink in sinks:
            sink.settle()

    try:
        for number in range(last["slice"], len(batches)):
            for sink in sinks:
                sink.write(sink.prepare(batches[number]))
            if number % 2:
                commit(number + 1)
        for sink in sinks:
            sink.finish()
        commit(len(batches))
    finally:
        for closable in *sinks, log:
            closable.close()


def files(folder, pattern="events*"):
    return {path.name: path.read_text() for path in folder.glob(pattern)}


def test_parts_rotate_by_size(tmp_path):
    tap(tmp_path)
    assert files(tmp_path) == FILES


def test_parts_rotate_by_time_and_none_is_empty(tmp_path):
    tap(tmp_path, [*BATCHES, batch(), batch()], max_size="1 GB", max_time="1 ns")
    assert sorted(files(tmp_path).values()) == ["<0@1|1 2 |2>", "<1@3|3 4 5 6 |4>", "<2@7|7 8 |2>"]


def test_a_run_without_events_gives_one_file_and_none_of_asides(tmp_path):
    tap(tmp_path, [])
    assert files(tmp_path) == {"events-0000.txt": "<0@0||0>"}
    assert not (tmp_path / set_aside.NAME).exists()


def test_an_encoder_that_is_not_parallel_gets_its_slices_in_order(tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(Text, "encode", lambda _, table: seen.append(table.key[0]) or [b"."])
    run = RunInfo(1, tmp_path, 0, {}, [], "number", 1)
    sink = TextOutput(format="text").open("events", [], run, None)
    for prepared in reversed([sink.prepare(batch(key)) for key in (3, 2, 1)]):
        sink.write(prepared)
    sink.close()
    assert seen == [1, 2, 3]


def test_only_selected_events_are_written(tmp_path):
    tap(tmp_path, [batch(1, 2, 3, fired=np.array([1, 2, 3], np.uint64))], select="b")
    assert files(tmp_path) == {"events-0000.txt": "<0@2|2 3 |2>"}


def photographs(folder, action):
    """The folder's content before each line that `action` runs: what a kill there would leave."""
    watched = {module.__file__ for module in (set_aside, closed, durable, journal, parts)} | {
        __file__
    }
    seen, lock = [], threading.Lock()

    def trace(frame, event, argument):
        if frame.f_code.co_filename not in watched:
            return None
        with lock:
            content = {
                path.relative_to(folder): path.read_bytes()
                for path in folder.rglob("*")
                if path.is_file()
            }
            if content not in seen:
                seen.append(content)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(before)
    return seen


class Inline:
    """Runs conversions on the caller's thread, where each of their lines is seen."""

    def __init__(self, *arguments):
        pass

    def submit(self, function, *arguments):
        function(*arguments)
        return SimpleNamespace(done=lambda: True, result=lambda: None)

    def shutdown(self, cancel_futures):
        pass


@pytest.mark.parametrize("format", ["text", "converted"])
def test_a_kill_between_any_two_lines_changes_nothing(tmp_path, monkeypatch, format):
    whole = tmp_path / "whole"
    whole.mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(parts, "ThreadPoolExecutor", Inline)
        states = photographs(whole, lambda: tap(whole, format=format))
    expected = files(whole, "[es]*")
    assert len(states) > 20
    assert len(expected) == 4
    for number, state in enumerate(states):
        folder = tmp_path / str(number)
        folder.mkdir()
        for name, content in state.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
        assert files(folder, "*.txt").items() <= expected.items()
        tap(folder, format=format)
        assert files(folder, "[es]*") == expected


@pytest.mark.parametrize("format", ["text", "converted"])
def test_a_full_disk_raises_and_the_run_can_be_finished_later(tmp_path, full_disk, format):
    batches = [batch(*range(start, start + 500)) for start in range(0, 3000, 500)]
    keys = {"format": format, "max_size": "1 GB"}
    tap(tmp_path / "whole", batches, **keys)
    expected = files(tmp_path / "whole")
    size = len(expected["events-0000.txt"])
    for room in itertools.chain(range(1000, size, 3000), [size - 1]):
        with pytest.raises(OSError), full_disk(room):
            tap(tmp_path / str(room), batches, **keys)
        assert not files(tmp_path / str(room), "*.txt")
        tap(tmp_path / str(room), batches, **keys)
        assert files(tmp_path / str(room)) == expected


def test_committed_bytes_that_are_gone_are_not_made_up(tmp_path):
    run = RunInfo(1, tmp_path, 0, {}, [], "number", 1)
    output = TextOutput(format="text")
    sink = output.open("events", [], run, None)
    sink.write(sink.prepare(batch(1, 2)))
    state = sink.sync()
    sink.close()
    os.truncate(tmp_path / "events-0000.txt.part", 3)
    with pytest.raises(RunError, match=r"events-0000\.txt\.part"):
        output.open("events", [], run, state)
