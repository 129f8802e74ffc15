"""The ring is the spool of a stream: it is used over and over, but never under anybody's rows."""

import os
import socket
import threading

import numpy as np
import pytest

from daqmill.config.load import validate
from daqmill.disk.mapped import mapped, place_of
from daqmill.errors import RunError
from daqmill.rows import START
from daqmill.services.seb.reader import SourceReader
from daqmill.services.seb.reads import DecisionsSinceRead
from daqmill.sources.ring import DATA_START_BYTES, Ring
from daqmill.wire.messages_pb2 import Anchor
from tests.formats.lmd_bytes import packed, plain, simple, variable_buffer
from tests.sources.reading import listed

REQUEST = DecisionsSinceRead(Anchor(source="a", key=1), START)
LARGE = 1 << 20


def piped(directory, data, buffer):
    """A configuration whose pipe gives `data`, and the directory of its SEB."""
    os.mkfifo(directory / "pipe")
    threading.Thread(target=(directory / "pipe").write_bytes, args=[data], daemon=True).start()
    keys = {"format": "lmd", "url": "pipe", "buffer": buffer}
    config = validate({"build": {"by": "number"}, "sources": {"a": keys}}, directory)
    return config, directory / "out/run-000001/.state/seb-a"


def read_all(config, each_step=lambda reader, step: None):
    reader, steps = SourceReader(config, "a", 1, 0), []
    try:
        while not (steps and steps[-1].report["ended"]):
            for step in reader.read(REQUEST).steps:
                steps.append(step)
                each_step(reader, step)
    finally:
        reader.close(forget=False)
    return steps


def rows_in(steps):
    return listed(*(rows for step in steps for rows in step.blocks))


def test_a_file_is_not_used_again_while_another_process_could_read_it(tmp_path):
    ring = Ring(tmp_path)
    first = ring.next_file(0, LARGE)
    first.memory[DATA_START_BYTES:] = 7
    lent = first.lend(DATA_START_BYTES, LARGE)
    descriptor, offset = place_of(lent.data)
    sender, receiver = socket.socketpair()
    socket.send_fds(sender, [b"."], [descriptor])
    del lent
    assert first not in (ring.next_file(1, LARGE), ring.next_file(2, LARGE))
    [passed] = socket.recv_fds(receiver, 1, 1)[1]
    borrowed = mapped(passed, offset, 1000)
    os.close(passed)
    ring.file(2).memory[DATA_START_BYTES:] = 8
    assert ring.next_file(3, LARGE) is not first
    assert np.all(borrowed == 7)
    del borrowed
    assert not first.is_lent
    for each in ring, sender, receiver:
        each.close()


def test_a_replay_gives_the_same_chunks_from_the_ring_alone(tmp_path):
    data = packed(plain(simple(3000)))
    config, state = piped(tmp_path, data[:5001] + data[5003:], "200 kB")
    first, again = read_all(config), read_all(config)
    assert len(rows_in(first)) > 2990 and first[-1].report["damage"]
    assert [(rows_in([s]), s.at, s.watermark, s.report) for s in again] == [
        (rows_in([s]), s.at, s.watermark, s.report) for s in first
    ]
    assert data[-32:] not in b"".join(path.read_bytes() for path in state.glob("spool-*"))


def test_the_ring_stays_small_once_rows_are_committed(tmp_path):
    def commit(reader, step):
        step.blocks.clear()
        reader.trim(step.checkpoint)

    config, state = piped(tmp_path, packed(plain(simple(40_000))), "200 kB")
    assert read_all(config, commit)[-1].report["read"] == 40_000
    numbers = [int(path.name.removeprefix("ring-")) for path in state.glob("ring-*")]
    assert len(numbers) <= 3 and max(numbers) > 10


def test_files_have_one_size_whatever_is_left_of_a_record_so_that_all_can_be_used_again(tmp_path):
    config, state = piped(tmp_path, packed(plain(simple(300, 12_500))), "4 MB")
    assert read_all(config)[-1].report["read"] == 300
    sizes = [path.stat().st_size for path in state.glob("ring-*")]
    assert len(sizes) > 10 and len(set(sizes)) == 1


def test_bytes_that_give_no_rows_do_not_fill_the_disk(tmp_path):
    config, state = piped(tmp_path, packed(variable_buffer([])) * 50_000, "200 kB")
    assert read_all(config)[-1].report["read"] == 0
    assert len(list(state.glob("ring-*"))) == 2


@pytest.mark.parametrize("rebooted", [False, True])
def test_changed_bytes_are_never_built(tmp_path, rebooted):
    config, state = piped(tmp_path, packed(plain(simple(10_000))), "200 kB")
    whole = rows_in(read_all(config))
    with (state / "ring-000002").open("r+b") as file:
        file.seek(1000)
        file.write(b"\xff")
    if not rebooted:
        with pytest.raises(RunError, match="file 2 of the ring"):
            read_all(config)
        return
    (state / "opened").write_text("an earlier boot")
    steps = read_all(config)
    found, sound = rows_in(steps), {row["key"]: row for row in whole}
    assert steps[-1].report["rebooted"] and 0 < len(found) < len(whole)
    assert all(row == sound[row["key"]] for row in found)
