"""What several taps need beyond one."""

import json
from collections import Counter
from functools import partial

import pytest

from daqmill.data.batch import Batch
from daqmill.disk.directories import run_directory
from daqmill.engine.service import TAP
from daqmill.errors import RunError
from daqmill.launch.check import preflight
from daqmill.rows import END, START
from daqmill.runs import set_aside
from daqmill.runs.journal import last_record
from daqmill.runs.ledger import Cut
from daqmill.services.context import ServiceContext
from daqmill.services.controller.dispatcher import SliceDispatcher
from daqmill.services.controller.running_services import RunningServices
from daqmill.services.tap.commit import JournalCommitter
from daqmill.services.tap.sinks import SinkGroup
from daqmill.services.tap.writer_files import WriterFiles
from daqmill.wire import messages_pb2 as pb
from daqmill.wire.payloads import SliceContents
from tests.simulation.scripted import configure


def test_a_new_epoch_after_a_failed_commit_commits_none_of_it(tmp_path, monkeypatch):
    def full(_):
        monkeypatch.undo()
        raise OSError(28, "No space left on device")

    config = configure(tmp_path, "number", {"a": []}, replicas={"tap": 2})
    committer = JournalCommitter(ServiceContext(config, preflight.check(config)), pb.Run(number=1))
    committer.open()
    before = last_record(run_directory(tmp_path, 1))
    parcel = SliceContents(Batch(1, START, 5, {}), {})
    prepared = committer.prepare(pb.Slice(start=START, end=5), parcel, {})
    monkeypatch.setattr(set_aside.SetAsideSink, "sync", full)
    with pytest.raises(RunError, match="No space"):
        committer.commit([prepared], {"outputs/events.0": "not committed"})
    epoch, states, _ = committer.begin_epoch()
    committer.close()
    assert (epoch, states) == (1, {})
    assert last_record(run_directory(tmp_path, 1)) == before | {"epoch": 1}


def test_no_state_is_reported_for_files_to_which_a_slice_could_not_be_appended(
    tmp_path, monkeypatch
):
    def full(*_):
        monkeypatch.undo()
        raise OSError(28, "No space left on device")

    config = configure(tmp_path, "number", {"a": []})
    run_directory(tmp_path, 1).mkdir()
    files = WriterFiles(ServiceContext(config, preflight.check(config)), pb.Run(number=1))
    files.open("{}")
    monkeypatch.setattr(SinkGroup, "write", full)
    for call in partial(files.append, [{}]), files.sync, files.finish:
        with pytest.raises(RunError, match="No space"):
            call()
    files.open("{}")
    assert json.loads(files.sync())["outputs/events"]["part"]["size"] == 0
    files.close()


def test_idle_writers_take_turns_so_that_each_comes_to_its_max_time(tmp_path):
    config = configure(tmp_path, "number", {"a": []}, replicas={"tap": 3})
    plan = preflight.check(config)
    dispatch, turns = (
        SliceDispatcher(RunningServices(ServiceContext(config, plan)), plan),
        Counter(),
    )
    dispatch.heartbeat("atp.1", pb.Heartbeat(pool="atp"), 0)
    for writer in "tap.0", "tap.1", "tap.2":
        dispatch.heartbeat(writer, pb.Heartbeat(pool=TAP), 0)
    for start in range(6):
        dispatch.add(Cut(start, start + 1, False, 1), 0)
        turns.update(piece.route[-1] for piece in dispatch.assign(END, 0))
        dispatch.commit(start + 1, 0, 0)
    assert list(turns.values()) == [2, 2, 2]
