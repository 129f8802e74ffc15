import os
import shutil
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from daqmill.errors import ConfigError, RunError
from tests.formats.lmd_bytes import buffers, events_of, packed, plain, simple, variable_buffer
from tests.sources.reading import damage, free_port, rows_of, source, until
from tests.sources.test_stream import accept, count, ended

DABC = """<?xml version="1.0"?>
<dabc version="2"><Context name="Source" host="localhost">
  <Run><lib value="libDabcMbs.so"/><control value="false"/><runtime value="60"/></Run>
  <MemoryPool name="Pool"><BufferSize value="65536"/><NumBuffers value="100"/></MemoryPool>
  <Module name="Repeater" class="dabc::RepeaterModule"><autostop value="false"/>
    <InputPort name="Input0" url="lmd://a.lmd"/><OutputPort name="Output0" url="{url}"/>
  </Module>
</Context></dabc>
"""


@pytest.fixture
def connect():
    """Gives a reader, and the server's end of its connection."""
    opened = []

    def connect(scheme):
        server = socket.create_server(("127.0.0.1", 0))
        url = f"{scheme}://127.0.0.1:{server.getsockname()[1]}"
        reader = source("number", format="lmd", url=url, sampled=True, reconnect=False).open()
        opened.extend([server, reader, accept(server, reader)])
        return opened[-2:]

    yield connect
    for closable in opened:
        closable.close()


@pytest.mark.parametrize("order", "<>")
def test_a_transport_server_sends_variable_buffers_unasked(connect, order):
    reader, server = connect("mbs")
    events = simple(30)
    words = variable_buffer(events[:10]) + variable_buffer([]) + variable_buffer(events[10:])
    server.sendall(packed([1, 2**20, 1, 0, *words], order))
    server.close()
    read = until(reader, ended, 70)
    assert (events_of(rows_of(read)), damage(read)) == (events, [])


def test_a_classic_server_can_dismiss_its_client(connect):
    reader, server = connect("mbs")
    (farewell,) = buffers([])
    farewell[4] = 0xFFFFFFFF
    server.sendall(
        b"".join(packed(w, ">") for w in [[1, 512, 4, 2], *buffers(simple(30)), farewell])
        + packed(buffers([])[0], ">")[:100]  # ucesb goes on with empty buffers
    )
    read = until(reader, ended)
    assert (events_of(rows_of(read)), damage(read)) == (simple(30), [])


@pytest.mark.parametrize("order", "<>")
def test_the_padding_of_dabcs_legacy_server_is_not_read_even_if_it_holds_events(connect, order):
    reader, server = connect("mbs")
    events, size = simple(12), 1024 + 48
    stale = plain(simple(40))[12:]
    for words in [1, size, 1, 1], variable_buffer(events[:9]), variable_buffer(events[9:]):
        server.sendall(packed(words if len(words) == 4 else (words + stale)[: size // 4], order))
    server.close()
    read = until(reader, ended, 700)
    assert (events_of(rows_of(read)), damage(read)) == (events, [])
    assert not any(chunk.lost for chunk in read)


def test_ucesbs_port_map_is_not_needed_where_it_also_sends_data(connect):
    reader, server = connect("mbs")
    server.sendall(packed([1, 512, 8, 0x50540001]))
    server.sendall(b"".join(packed(words, ">") for words in buffers(simple(30))))
    server.close()
    read = until(reader, ended)
    assert (events_of(rows_of(read)), damage(read)) == (simple(30), [])


def test_a_port_map_without_data_is_followed_each_time_that_the_server_starts():
    with socket.create_server(("127.0.0.1", 0)) as port_map:
        url = f"mbs://127.0.0.1:{port_map.getsockname()[1]}"
        reader = source("number", format="lmd", url=url).open()
        for _ in range(2):
            with socket.create_server(("127.0.0.1", 0)) as data:
                with accept(port_map, reader) as asked:
                    asked.sendall(packed([1, 0xFFFFFFFF, 0, 0x50540000 | data.getsockname()[1]]))
                with accept(data, reader) as accepted:
                    accepted.sendall(packed([1, 512, 1, 1, *buffers(simple(5))[0]]))
                    read = until(reader, count(5))
            assert (events_of(rows_of(read)), damage(read)) == (simple(5), [])
    reader.close()


def test_a_stream_server_is_asked_once_for_each_stream(connect):
    reader, server = connect("mbss")
    server.setblocking(False)
    read, requests = [], b""
    for words in [1, 512, 2, 8], *buffers(simple(36)):
        server.sendall(packed(words))
        read += until(reader, lambda read: len(read) == 2)
        with suppress(BlockingIOError):
            requests += server.recv(1000)
        requests += b"|"
    reader.close()
    ask = b"GETEVT".ljust(12, b"\0")
    assert requests.split(b"|") == [ask, b"", ask, b"", ask, b""]
    assert (server.recv(1000), len(rows_of(read))) == (b"CLOSE".ljust(12, b"\0"), 36)


def test_a_server_that_has_no_data_yet_is_tried_again():
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"mbs://127.0.0.1:{server.getsockname()[1]}"
        reader = source("number", format="lmd", url=url, reconnect=False).open()
        with accept(server, reader) as refused:
            refused.sendall(packed([1, 0xFFFFFFFF, 0, 0]))
            until(reader, lambda read: "takes no client" in read[-1].down)
        with accept(server, reader) as accepted:
            accepted.sendall(packed([1, 2**20, 1, 0, *variable_buffer(simple(5))]))
        read = until(reader, ended)
    reader.close()
    assert (events_of(rows_of(read)), damage(read)) == (simple(5), [])


def test_another_kind_of_server_fails_the_run(connect):
    reader, server = connect("mbs")
    server.sendall(b"HTTP/1.1 400 Bad Request")
    with pytest.raises(RunError, match="tcp://"):
        until(reader, ended)


@pytest.mark.parametrize("url", ["mbss://r4l-1", "mbs://r4l-1:6002"])
def test_a_stream_server_is_refused_unless_the_user_says_so(url):
    with pytest.raises(ConfigError, match="sampled = true"):
        source("number", format="lmd", url=url)


@pytest.mark.skipif(not shutil.which("dabc_exe"), reason="DABC is not on the PATH")
@pytest.mark.parametrize(
    ("scheme", "options"), [("mbst", ""), ("mbst", "?legacy"), ("mbss", "?deliverall&amp;blocking")]
)
def test_dabcs_servers_are_read(tmp_path, scheme, options):
    events, url = simple(5000), f"{scheme}://127.0.0.1:{free_port()}"
    (tmp_path / "a.lmd").write_bytes(packed(plain(events)))
    (tmp_path / "a.xml").write_text(DABC.format(url=url + options))
    reader = source("number", format="lmd", url=url, sampled=True).open()
    libraries = {"LD_LIBRARY_PATH": str(Path(shutil.which("dabc_exe")).parent.parent / "lib")}
    with subprocess.Popen(
        ["dabc_exe", "a.xml"], cwd=tmp_path, env=libraries | dict(os.environ)
    ) as peer:
        try:
            read = until(reader, count(5000))
        finally:
            peer.kill()
            reader.close()
    assert (events_of(rows_of(read)), damage(read)) == (events, [])
