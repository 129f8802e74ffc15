"""User code that crashes or hangs costs no live row, under default settings."""

import socket
from contextlib import ExitStack

import numpy as np
import pytest

import daqmill
from tests.sources.reading import free_port
from tools.harness.stack import Stack, wait_for, write_config

# Each component fails once, when it sees the event 1000, and leaves a mark to say so.
CODE = """
import ctypes
from pathlib import Path
import numpy as np
import daqmill

MARK = Path(__file__).with_name("failed")
MARK_NAME = np.frombuffer(bytes(MARK) + bytes(1), np.uint8)
mkdir, strlen = ctypes.CDLL(None).mkdir, ctypes.CDLL(None).strlen
mkdir.argtypes, strlen.argtypes = [ctypes.c_size_t, ctypes.c_int], [ctypes.c_size_t]

def fail_once(keys, how):
    if 1000 in keys and not MARK.exists():
        MARK.mkdir()
        ctypes.string_at(0) if how == "crash" else ctypes.PyDLL(None).sleep(4)  # with the GIL

@daqmill.factory
def plain(keys, *, how: str):
    fail_once(keys.key, how)
    return keys.key

@daqmill.factory(compiled=True)
def compiled(keys, *, how: str) -> int:
    if keys.key == 1000 and mkdir(MARK_NAME.ctypes.data, 0o700) == 0:
        return strlen(0)
    return keys.key

@daqmill.processor
class Processor:
    def __init__(self, *, how: str):
        self.how = how

    def parallel(self, keys):
        return keys.key

    def ordered(self, results, keys):
        fail_once(results, self.how)
"""
ROWS_A_SEND = 20


def records(start):
    return np.arange(start, start + ROWS_A_SEND, dtype="<u4").repeat(2).tobytes()


@pytest.mark.parametrize(
    ("table", "use", "how"),
    [
        ("factories", "plain", "crash"),
        ("factories", "plain", "hang"),
        ("factories", "compiled", "crash"),
        ("processors", "Processor", "crash"),
        ("processors", "Processor", "hang"),
    ],
)
def test_all_that_tcp_and_udp_senders_sent_is_written(tmp_path, table, use, how):
    (tmp_path / "code.py").write_text(CODE)
    with ExitStack() as stack:
        server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        board = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        port = free_port(socket.SOCK_DGRAM)
        source = {"format": "records", "fields": {"number": "<u4", "adc": "<u4"}}
        tables = {
            "build": {"by": "number"},
            "sources": {
                "tcp": source | {"url": f"tcp://127.0.0.1:{server.getsockname()[1]}"},
                "udp": source | {"url": f"udp://127.0.0.1:{port}", "header": {"sequence": "<u4"}},
            },
            table: {"it": {"use": f"code.py:{use}", "how": how, "timeout": "1 s"}},
            "outputs": {"events": {"format": "arrow"}},
        }
        run = stack.enter_context(Stack(write_config(tmp_path, tables)))
        wait_for(lambda: "listening on" in run.log)
        link, [readers], sent = stack.enter_context(server.accept()[0]), run.services("seb"), 0

        def send_and_see_the_recovery():
            nonlocal sent
            link.sendall(records(sent))
            board.sendto((sent // ROWS_A_SEND).to_bytes(4, "little") + records(sent), udp)
            sent += ROWS_A_SEND
            return run.events() > 2000

        udp = ("127.0.0.1", port)
        wait_for(send_and_see_the_recovery)
        wait_for(lambda: run.events() == sent)
        assert (tmp_path / "failed").exists()
        assert run.services("seb") == [readers]
        # A processor's timeout only warns at first, so that one goes on when its hang is over.
        assert ("died" in run.log) == ((use, how) != ("Processor", "hang"))
        assert run.stop() == 0
    written = daqmill.open(tmp_path / "out")
    assert written.events.key.tolist() == list(range(sent))
    assert [source["built"] for source in written.summary["sources"].values()] == [sent, sent]
