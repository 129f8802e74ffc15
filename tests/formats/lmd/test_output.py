import re
import shutil
import socket
import struct
import subprocess
from contextlib import closing
from dataclasses import replace
from select import select

import numpy as np
import pytest
from hypothesis import given

from daqmill.config.load import validate
from daqmill.data.batch import Batch, Table
from daqmill.data.fragments import Fragments
from daqmill.errors import ConfigError
from daqmill.formats.lmd.output import LmdEncoder
from daqmill.formats.simulator import truth
from daqmill.rows import EMPTY, FOLLOWS, Kind
from daqmill.runs.info import run_info
from daqmill.sources.decoder import Window
from tests.formats.lmd_bytes import EVENTS, event, events_of, packed, plain, simple, subevent
from tests.sources.reading import chunks, free_port, keys, rows_of, source, until

needs_mbsprint = pytest.mark.skipif(not shutil.which("mbsprint"), reason="DABC is not on the PATH")
LMD = {"format": "lmd", "url": "unused"}


def configured(folder, sources=(LMD,), by="number", **output):
    tables = {"build": {"by": by}, "sources": {f"s{i}": s for i, s in enumerate(sources)}}
    return validate(tables | {"outputs": {"events": {"format": "lmd"} | output}}, folder)


def table_of(rows, place=0):
    opens = rows.data["mark"] & FOLLOWS == 0
    data = rows.data.copy()
    data["source"] = place
    fragments = Fragments(np.append(np.flatnonzero(opens), len(rows)), data, (rows.words,))
    collections = {"fragments": fragments.where(data["mark"] & EMPTY == 0)}
    columns = {"tag": data["tag"][opens], "kind": data["kind"][opens]}
    return Table.of(rows.key[opens], 1, collections=collections, **columns)


def parsed(events):
    data = np.frombuffer(packed(plain(events)[12:]) + bytes(4), np.uint8)
    return table_of(source("number", **LMD).decode(Window(data, 48, True), None).rows)


def opened(folder, **output):
    config = configured(folder, **output)
    return config.outputs["events"].open(
        "events", ["fragments"], run_info(config, 1, folder, 0), None
    )


def offer(sink, events):
    sink.write(sink.prepare(Batch(1, 0, 0, {"event": parsed(events)})))


def written(folder, *slices, **output):
    sink = opened(folder, **output)
    for events in slices:
        offer(sink, events)
    sink.finish()
    sink.sync()
    sink.settle()
    sink.close()
    return folder / "events-0000.lmd"


@given(EVENTS)
def test_events_come_out_byte_for_byte(events):
    assert b"".join(LmdEncoder(configured(".")).encode(parsed(events))) == packed(
        plain(events)[12:]
    )


@pytest.fixture(params=[1, 2], ids=["one thread", "two threads"])
def small_buffers(request, monkeypatch):
    monkeypatch.setattr("daqmill.outputs.parts.usable_cores", lambda: request.param)
    for name in "_OWN_BUFFER_BYTES", "_HANDED_BUFFER_BYTES":
        monkeypatch.setattr(f"daqmill.outputs.parts.{name}", 200)


def test_events_are_whole_across_the_encoders_buffers(tmp_path, small_buffers):
    events = [event(n, [subevent(s, [n] * (n % 70)) for s in range(n % 4)]) for n in range(1, 200)]
    assert len(list(LmdEncoder(configured(".")).encode(parsed(events)))) > 100
    assert written(tmp_path, events, dabc_header=True).read_bytes() == packed(plain(events))


def test_an_event_may_be_larger_than_the_encoders_buffers(tmp_path, small_buffers):
    words = np.arange(9000).tolist()
    events = [event(n, [subevent(s, words[n:]) for s in range(n % 5)]) for n in range(1, 40)]
    assert written(tmp_path, events).read_bytes() == packed(plain(events))


def test_a_file_has_a_header_for_both_dabc_and_gsis_api_until_an_event_is_too_large(tmp_path):
    fits, too_large = simple(2, 32760 // 4 - 7), simple(2, 32760 // 4 - 6)
    small = written(tmp_path, simple(9), fits, too_large, simple(3)).read_bytes()
    length, *_, extra_length, _ = struct.unpack_from("12I", small)
    assert 8 + 2 * length == 48 + 2 * extra_length == 32768  # where each of them reads on
    assert small[32768:] == packed(plain(simple(9) + fits)[12:])
    assert (tmp_path / "events-0001.lmd").read_bytes() == packed(plain(too_large + simple(3)))
    read = chunks(source("number", tmp_path, format="lmd", url="events-*.lmd"))
    assert events_of(rows_of(read)) == simple(9) + fits + too_large + simple(3)


def test_dabcs_own_header_can_be_asked_for(tmp_path):
    assert written(tmp_path, simple(9), dabc_header=True).read_bytes() == packed(plain(simple(9)))


def test_fragments_of_other_formats_get_a_subevent_header():
    config = configured(".", [LMD, {"format": "simulator", "id": 9, "events": 2, "size": "8 B"}])
    own, other = parsed(simple(2)), truth(config.sources["s1"]).rows
    collections = {**own.collections, "more": table_of(other, 1).collections["fragments"]}
    kinds = np.array([Kind.BEGIN_OF_RUN, Kind.PHYSICS], np.uint8)
    table = replace(own, key=own.key + 2**32, kind=kinds, collections=collections)
    words = other.words.tolist()
    assert np.concatenate([*LmdEncoder(config).encode(table)]).tolist() == [
        *event(0, [subevent(1, [0] * 5), subevent(9, words[:2])], 14),
        *event(1, [subevent(1, [1] * 5), subevent(9, words[2:])]),
    ]


def test_only_fragments_can_be_written():
    config = configured(".")
    assert config.outputs["events"].wanted(["fragments", "tracks"], config.sources) == ["fragments"]
    for config in configured(".", collections=["tracks"]), configured(".", by="time"):
        with pytest.raises(ConfigError, match="holds only"):
            config.outputs["events"].wanted(["hits", "tracks"], config.sources)


@needs_mbsprint
def test_mbsprint_reads_our_file(tmp_path):
    command = ["mbsprint", written(tmp_path, simple(30)), "-num", "30"]
    printed = subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
    assert re.findall(r"Event +(\d+)", printed) == [str(n) for n in range(30)]


def test_a_client_of_the_stream_server_gets_whole_events_beside_a_stalled_one(tmp_path):
    port = free_port()
    sink = opened(tmp_path, format="mbs", url=f"mbs://:{port}", buffer="100 kB")
    socket.create_connection(("127.0.0.1", port)).close()
    stalled = socket.create_connection(("127.0.0.1", port))
    assert struct.unpack("4I", stalled.recv(16)) == (1, 98 * 1024, 1, 0)
    stalled.sendall(b"GETEVT".ljust(12, b"\0") * 1000)
    events = [*simple(1, 30_000), *simple(30, 1000)]
    batch = Batch(1, 0, 0, {"event": parsed(events)})
    for _ in range(300):
        sink.write(sink.prepare(batch))
    reader = source("number", format="lmd", url=f"mbss://:{port}", sampled=True).open()
    read = until(reader, lambda read: sink.write(sink.prepare(batch)) or len(keys(read)) >= 48)
    assert events_of(rows_of(read))[:48] == events[1:25] * 2
    for closable in reader, sink, stalled:
        closable.close()
    opened(tmp_path, format="mbs", url=f"mbs://:{port}").close()


def test_a_pause_brings_no_empty_buffer_and_repeated_requests_get_one_answer(tmp_path):
    port, body = free_port(), packed(plain(simple(3))[12:])
    sink = opened(tmp_path, format="mbs", url=f"mbs://:{port}")
    with closing(sink), socket.create_connection(("127.0.0.1", port), 30) as client:
        assert len(client.recv(16)) == 16
        client.sendall(b"GETEVT".ljust(12, b"\0") * 3)
        assert not select([client], [], [], 1.2)[0]
        for number in 1, 2:
            offer(sink, simple(3))
            offer(sink, simple(3))
            buffer = client.recv(1000)
            length, kind, _, counted, elements, *_, used, _ = struct.unpack_from("12I", buffer)
            assert (kind, counted, elements, buffer[48:]) == (0x10064, number, 3, body)
            assert 2 * length == 2 * used == len(body)
            assert not select([client], [], [], 0.1)[0]
            client.sendall(b"GETEVT".ljust(12, b"\0"))


@needs_mbsprint
def test_mbsprint_reads_our_stream_server(tmp_path):
    port = free_port()
    sink = opened(tmp_path, format="mbs", url=f"mbs://127.0.0.1:{port}")
    command = ["mbsprint", f"mbss://127.0.0.1:{port}", "-num", "20"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as peer:
        for _ in range(600):
            offer(sink, simple(10))
            try:
                peer.wait(0.05)
                break
            except subprocess.TimeoutExpired:
                continue
        peer.kill()
        printed = peer.stdout.read()
    sink.close()
    assert re.findall(r"Event +(\d+)", printed) == [str(n) for n in range(10)] * 2
