"""The example plug-in, against its simulated board."""

import importlib
import json
import signal
import subprocess
import sys
import threading
import time
import tomllib
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pytest

import daqmill
from daqmill import plugins
from daqmill.config.load import load
from daqmill.modules.readers import open_source
from tests.sources.reading import damage, decode_all, keys, source, until

EXAMPLE = Path(__file__).parents[2] / "examples/roc"
HITS = 242


@pytest.fixture
def roc(tmp_path, monkeypatch):
    """Makes the package visible as an editable install does, but only to this test."""
    groups = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]["entry-points"]
    info = tmp_path / "site/daqmill_roc-0.1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: daqmill-roc\nVersion: 0.1.0\n")
    lines = [f"[{g}]\n{n} = {v}\n" for g, points in groups.items() for n, v in points.items()]
    (info / "entry_points.txt").write_text("".join(lines))
    for path in (info.parent, EXAMPLE / "src"):
        monkeypatch.syspath_prepend(path)
        monkeypatch.setenv("PYTHONPATH", str(path), prepend=":")
    plugins.installed.cache_clear()
    importlib.import_module("daqmill_roc.simulation")
    yield importlib.import_module("daqmill_roc")
    plugins.installed.cache_clear()


@contextmanager
def serving(board):
    thread = threading.Thread(target=board.serve)
    thread.start()
    try:
        yield [
            f"modules.board.control_port={board.ports[0]}",
            f"modules.board.data_port={board.ports[1]}",
            "modules.board.retry=30ms",
        ]
    finally:
        board.off.set()
        thread.join()


def opened(settings):
    return closing(open_source(load(EXAMPLE / "experiment.toml", settings), "roc"))


def times(packets):
    return [(packet << 14) + 60 * hit for packet in packets for hit in range(HITS)]


def test_resends_make_up_for_dropped_repeated_and_reordered_packets(roc):
    board, p = roc.simulation.Board(300, trouble=0.1), roc.protocol
    with serving(board) as settings, opened(settings) as reader:
        chunks = until(reader, lambda chunks: sum(len(c.rows) for c in chunks) >= 300 * HITS)
    assert keys(chunks) == times(range(300))
    assert board.resent > 15
    assert not damage(chunks) and not any(chunk.lost for chunk in chunks)
    assert board.written == [p.LOG_IN, p.HOST_PORT, p.START, p.STOP, p.LOG_OUT]


def test_a_whole_window_that_is_dropped_is_asked_for_again(roc):
    never = set(range(40))
    board = roc.simulation.Board(40, trouble=0, never=never)
    with serving(board) as settings, opened(settings) as reader:
        until(reader, lambda _: board.resent)
        never.clear()
        assert keys(until(reader, lambda c: len(keys(c)) >= 40 * HITS)) == times(range(40))


def test_a_missing_packet_is_asked_for_seven_times_and_then_marked(roc):
    window = importlib.import_module("daqmill_roc.window").Window(40, retry=1)
    assert window.request(0).hex(" ", -4) == "319ac3a3 00000001 00000028 00000000 00000000 0000"
    window.add(1, b"second")
    requests = [window.request(second / 2) for second in range(1, 15)]
    assert [request[16:].hex() for request in requests if request] == ["00000001000000000000"] * 7
    assert window.take() == []
    window.request(7.5)
    window.add(0, b"too late")
    assert window.take() == [bytes.fromhex("e005 0000 0000"), b"second"]


def test_a_run_counts_the_packets_that_never_came(roc, tmp_path):
    never = {0, 57, 58}
    board = roc.simulation.Board(100, never=never)
    with serving(board) as settings:
        options = [f"--set={setting}" for setting in (*settings, f"output={tmp_path}/out")]
        command = [sys.executable, "-m", "daqmill", "run", EXAMPLE / "experiment.toml", *options]
        with subprocess.Popen(command) as process:
            while board.tail < 100 and process.poll() is None:
                time.sleep(0.02)
            process.send_signal(signal.SIGINT)
    assert process.returncode == 3
    run = daqmill.open(tmp_path / "out/run-000001")
    written = np.ravel(run.events.hits.time).to_list()
    assert written == [1000 * time for time in times(sorted(set(range(100)) - never))]
    assert run.summary["sources"]["roc"]["lost"] == 3, json.dumps(run.summary["sources"])


def test_a_board_that_does_not_answer_fails_the_run(roc):
    with (
        serving(roc.simulation.Board(0, trouble=1)) as settings,
        opened(settings) as reader,
        pytest.raises(daqmill.RunError, match=r"module board.*`address`"),
    ):
        until(reader, keys)


@pytest.mark.parametrize("size", [7, 1000])
def test_hits_get_their_epoch_and_those_after_a_loss_are_set_aside(roc, size):
    hit = "2e 1f ff 85 7f fc"  # board 3, chip 2, the last nanosecond, channel 5, full scale
    late = "20 00 00 80 00 0b"  # 1 ns into the epoch before
    messages = ["40 00 00 00 02 00", hit, late, "e0 05 00 00 00 00", hit, "40 00 00 00 09 00", late]
    data = bytes.fromhex("".join(messages))
    rows, flaws = decode_all(source("time", format="roc", url="any"), data, size)
    fields = {"board": 3, "chip": 2, "channel": 5, "amplitude": 4095, "pileup": 1, "overflow": 0}
    assert rows[0] == {"key": 3 * 2**14 - 1, **fields}
    assert [(row["key"], row["overflow"]) for row in rows[1:]] == [(2**14 + 1, 1), (2**17 + 1, 1)]
    assert [(flaw.stop - flaw.start, flaw.reason) for flaw in flaws] == [
        (6, "hits whose epoch is unknown")
    ]
