import os
import socket
import struct
import tty

import pytest

from daqmill.config.load import validate
from daqmill.errors import ConfigError, RunError
from daqmill.rows import END, START
from daqmill.services.seb.reader import SourceReader
from daqmill.services.seb.reads import DecisionsSinceRead
from daqmill.wire.messages_pb2 import Anchor
from tests.formats.lmd_bytes import classic, events_of, packed, simple
from tests.sources.reading import damage, free_port, keys, rows_of, source, until


def records(url, **more):
    return source(
        "time", format="records", url=str(url), tick="1 ps", fields={"time": ">u2"}, **more
    )


def gaps(read):
    return [gap for chunk in read for gap in chunk.gaps]


def count(number):
    return lambda read: len(keys(read)) >= number


def ended(read):
    return read[-1].last


def accept(server, reader):
    server.setblocking(False)
    for _ in range(1000):
        reader.read(100)
        try:
            connection = server.accept()[0]
        except BlockingIOError:
            continue
        connection.setblocking(True)
        return connection
    raise TimeoutError


def test_a_pipe_waits_for_its_writer_and_ends_with_it(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    front_end = source("number", tmp_path, format="lmd", url="pipe")
    assert front_end.live and len(front_end.template()) == 0
    reader = front_end.open()
    assert not reader.read(100).last
    (tmp_path / "pipe").write_bytes(packed(classic(simple(50)), ">"))
    read = until(reader, ended, 100)
    reader.close()
    assert (events_of(rows_of(read)), damage(read), gaps(read)) == (simple(50), [], [])


def test_a_pipe_can_be_told_to_wait_for_the_next_writer(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    reader = records(tmp_path / "pipe", reconnect=True).open()
    for key in 1, 2:
        (tmp_path / "pipe").write_bytes(struct.pack(">Hx", key))
        assert keys(until(reader, damage)) == [key]
    reader.close()


@pytest.mark.parametrize("aligned", [False, True])
def test_records_from_a_pipe_end_at_a_restart_unless_it_is_known_to_begin_afresh(tmp_path, aligned):
    os.mkfifo(tmp_path / "pipe")
    front_end, writer = (
        records(tmp_path / "pipe", aligned=aligned),
        os.open(tmp_path / "pipe", os.O_RDWR),
    )
    reader = front_end.open()
    os.write(writer, b"\0\1\0")
    position = until(reader, count(1))[-1].position
    reader.close()
    os.write(writer, b"\0\3" if aligned else b"\2\0\3")
    reader = front_end.open(position)
    read = until(reader, count(1) if aligned else ended)
    reader.close()
    os.close(writer)
    assert keys(read) == [3] * aligned
    assert ["aligned = true" in gap for gap in gaps(read)] == [not aligned]


def test_a_record_that_is_unfinished_when_the_run_stops_is_set_aside(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    writer = os.open(tmp_path / "pipe", os.O_RDWR)
    os.write(writer, b"\0\1\0\2\7")
    keys = {"format": "records", "url": "pipe", "tick": "1 ps", "fields": {"time": ">u2"}}
    config = validate({"build": {"by": "time"}, "sources": {"a": keys}}, tmp_path)
    reader, request, steps = (
        SourceReader(config, "a", 1, 0),
        DecisionsSinceRead(Anchor(source="a", key=1), START, finish=True),
        [],
    )
    while not (steps and steps[-1].watermark == END):
        steps += reader.read(request).steps
    reader.close(True)
    os.close(writer)
    assert steps[-1].report["read"] == 2
    assert [aside.data.raw.to_list() for step in steps for aside in step.asides] == [[b"\x07"]]


def test_an_seb_that_dies_before_it_has_spooled_anything_leaves_a_gap(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    writer = os.open(tmp_path / "pipe", os.O_RDWR)
    keys = {"format": "records", "url": "pipe", "tick": "1 ps", "fields": {"time": ">u2"}}
    config = validate({"build": {"by": "time"}, "sources": {"a": keys}}, tmp_path)
    for half_a_record in b"\0", b"\1\0\2":
        os.write(writer, half_a_record)
        reader = SourceReader(config, "a", 1, 0)
        request = DecisionsSinceRead(Anchor(source="a", key=1), START)
        while (reading := reader.read(request)).replayed:
            pass
        reader.close(False)
    os.close(writer)
    report = reading.steps[-1].report
    [outage] = report["outages"]
    assert (report["read"], outage["cause"]) == (0, "restarted")
    assert "aligned = true" in outage["detail"]


def test_a_character_device_is_read():
    board, device = os.openpty()
    tty.setraw(device)
    reader = records(os.ttyname(device)).open()
    os.write(board, b"\0\1\0\2")
    assert keys(until(reader, count(2))) == [1, 2]
    reader.close()
    os.close(board)
    os.close(device)


def test_a_client_waits_for_its_server_and_comes_back_at_a_record():
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        reader = records(f"tcp://127.0.0.1:{server.getsockname()[1]}").open()
        until(reader, lambda read: "refused" in read[-1].down)
        server.listen()
        with accept(server, reader) as connection:
            connection.sendall(b"\0\1\0")
        read = until(reader, damage)
        assert (keys(read), damage(read)[0].raw, gaps(read)) == ([1], b"\0", [])
        assert f"{server.getsockname()[1]}: the sender closed" in reader.read(100).down
        with accept(server, reader) as connection:
            connection.sendall(b"\0\2")
            read = until(reader, count(1))
    reader.close()
    assert keys(read) == [2] and read[-1].down.count("cannot be reached") == 0


@pytest.mark.parametrize("broken", [False, True])
def test_a_server_ends_with_its_sender_if_told_to(broken):
    port = free_port()
    reader = records(f"tcp://:{port}", listen=True, reconnect=False).open()
    with socket.create_connection(("127.0.0.1", port)) as sender:
        sender.sendall(struct.pack(">1000H", *range(1000)))
        read = until(reader, count(1000), 33)
        sender.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", broken, 0))
    read += until(reader, ended)
    reader.close()
    assert (keys(read), len(gaps(read))) == (list(range(1000)), broken)


def test_a_reopened_reader_reports_a_gap_and_a_taken_port_fails():
    front_end = records(f"tcp://:{free_port()}", listen=True)
    reader = front_end.open()
    position = reader.read(100).position
    with pytest.raises(RunError, match="in use"):
        front_end.open()
    reader.close()
    reader = front_end.open(position)
    assert [len(reader.read(100).gaps) for _ in range(2)] == [1, 0]
    reader.close()


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("tpc://host:1", "'tpc'"),
        ("mbs://host", "'mbs'"),
        ("tcp://host", "tcp://host:5000"),
        ("tcp://host:99999", "tcp://host:5000"),
    ],
)
def test_a_wrong_url_is_refused(url, message):
    with pytest.raises(ConfigError, match=message):
        records(url)
