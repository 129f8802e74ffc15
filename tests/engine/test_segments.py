"""Shared memory is used again, but never while anybody can still read it."""

import os
import signal
from multiprocessing import get_context

import numpy as np

from daqmill.disk.mapped import mapped, place_of
from daqmill.engine.segments import MAX_DESCRIPTORS, Segments, borrowed
from tools.harness.descriptors import descriptors


def passed(segments, *frames):
    with segments.lend(frames) as lent:
        return borrowed(*lent, populate=False)


def block(value):
    return bytes([value]) * 100_000


def inode(frame):
    return os.fstat(place_of(frame)[0]).st_ino


def test_a_segment_is_used_again_only_when_its_reader_is_done():
    segments = Segments()
    [first], [second] = passed(segments, block(1)), passed(segments, block(2))
    assert (first, second) == (block(1), block(2))
    used = inode(first)
    del first
    [third] = passed(segments, block(3))
    assert (inode(third), second, third) == (used, block(2), block(3))


def test_a_frame_that_is_passed_on_is_not_copied_and_outlives_its_first_reader():
    sender, forwarder = Segments(), Segments()
    [frame] = passed(sender, block(1))
    used = inode(frame)
    _, onward = passed(forwarder, b"new", frame[10:])
    del frame
    passed(sender, block(2))
    assert (inode(onward), onward) == (used, block(1)[10:])


def test_a_stopped_reader_keeps_its_segment_and_a_killed_one_does_not():
    segments = Segments()
    [frame] = passed(segments, block(1))
    used, reader = inode(frame), get_context("fork").Process(target=signal.pause)
    reader.start()
    os.kill(reader.pid, signal.SIGSTOP)
    del frame
    meanwhile = inode(passed(segments, block(2))[0])
    reader.kill()
    reader.join()
    assert meanwhile != used == inode(passed(segments, block(3))[0])


def test_a_small_frame_keeps_no_segment_and_unused_segments_go(monkeypatch):
    before, segments = descriptors(), Segments()
    small = passed(segments, b"small", block(1))[0]
    monkeypatch.setattr("daqmill.engine.segments._KEEP_UNUSED_SECONDS", 0)
    segments.trim()
    assert small == b"small"
    assert descriptors() <= before


def test_more_places_than_one_message_has_descriptors_for_are_copied(tmp_path):
    np.arange(100_000, dtype="u4").tofile(tmp_path / "input")
    with (tmp_path / "input").open() as file:
        memory = mapped(file.fileno(), 0, 400_000)
    frames = [memory[at : at + 70_000].data for at in range(MAX_DESCRIPTORS + 9)]
    with Segments().lend(frames) as (payload, descriptors):
        assert len(descriptors) == MAX_DESCRIPTORS
        assert list(map(bytes, borrowed(payload, descriptors, False))) == list(map(bytes, frames))
