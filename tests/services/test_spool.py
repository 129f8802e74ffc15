"""The spool of a live source gives back what was appended, whatever its files held before."""

import os

import pytest

from daqmill.errors import RunError
from daqmill.services.seb import checkpoint, spool
from daqmill.services.seb.reader import SourceReader
from daqmill.services.seb.reads import DecisionsSinceRead
from daqmill.services.seb.spool import LiveChunkSpool
from daqmill.wire.messages_pb2 import Anchor
from tests.simulation.scripted import Clock, Readout, configure


def replayed(directory, position):
    again = LiveChunkSpool(directory, 500, position)
    return again, list(iter(again.replay, None))


@pytest.mark.parametrize("size", [lambda n: 100, lambda n: n * 37 % 300])
def test_files_are_used_again_and_nothing_old_comes_back(tmp_path, size):
    writer, start, held = LiveChunkSpool(tmp_path, 500, None), [0, 0], []
    for number in range(60):
        held.append(bytes([number]) * size(number))
        writer.append(held[-1])
        if number % 7 == 6:
            start, held = writer.position, []
            writer.trim(start)
        reader, found = replayed(tmp_path, start)
        reader.close()
        assert found == held
    writer.close()
    assert len(list(tmp_path.iterdir())) < 6 < writer.position[0]


def test_a_record_without_its_head_is_not_there_and_is_written_over(tmp_path, monkeypatch):
    writer, write_at = LiveChunkSpool(tmp_path, 500, None), spool.write_at
    writer.append("whole")
    with monkeypatch.context() as patch:
        patch.setattr(spool, "write_at", lambda *a: write_at(*a) if len(a[1]) > 1 else 0)
        writer.append("the process dies before this has its head" * 3)
    writer.close()
    successor, found = replayed(tmp_path, None)
    successor.append("next")
    successor.close()
    reader, later = replayed(tmp_path, None)
    reader.close()
    assert (found, later) == (["whole"], ["whole", "next"])


def test_a_trim_during_the_replay_loses_nothing(tmp_path):
    writer, sent = (
        LiveChunkSpool(tmp_path, 500, None),
        [bytes([number]) * 200 for number in range(20)],
    )
    for record in sent:
        writer.append(record)
    writer.close()
    successor, found = LiveChunkSpool(tmp_path, 500, None), []
    for record in iter(successor.replay, None):
        found.append(record)
        successor.trim(successor.position)
    successor.close()
    assert found == sent


def test_after_a_torn_checkpoint_a_file_is_read_afresh_and_a_live_source_says_so(tmp_path):
    sources = {"file": [Readout(7)], "live": {"script": [Readout(7)], "clock": Clock()}}
    config = configure(tmp_path, "number", sources)
    for name in sources:
        (directory := tmp_path / f"run-000001/.state/seb-{name}").mkdir(parents=True)
        (directory / "checkpoint").touch()
    reader = SourceReader(config, "file", 1, 0)
    [step] = reader.read(DecisionsSinceRead(Anchor(source="file", key=7), 0)).steps
    reader.close(False)
    assert step.blocks[0].key.tolist() == [7]
    with pytest.raises(RunError, match="seb-live/checkpoint"):
        SourceReader(config, "live", 1, 0)


def test_a_live_checkpoint_is_synced_before_and_after_it_gets_its_name(tmp_path, monkeypatch):
    path, synced = tmp_path / "checkpoint", []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, path.exists())))
    checkpoint.save(path, {}, live=True)
    assert synced == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]
