"""What a stop keeps, and what the status says of front ends that are not there: real processes."""

import os
import signal
import socket
import threading
import time

import numpy as np
import pytest

import daqmill
from tests.sources.reading import free_port
from tools.harness.shifts import Up
from tools.harness.stack import Stack, experiment, wait_for, write_config

FIELDS = {"number": "<u4", "adc": "<u4"}
OUTPUTS = {"events": {"format": "arrow"}}


def records(start, stop):
    return np.arange(start, stop, dtype="<u4").repeat(2).tobytes()


def boards(urls, **keys):
    sources = {
        name: {"format": "records", "url": url, "fields": FIELDS} | keys
        for name, url in urls.items()
    }
    return {"build": {"by": "number"}, "sources": sources, "outputs": OUTPUTS}


def tcp_servers(names):
    servers = {name: socket.create_server(("127.0.0.1", 0)) for name in names}
    return servers, {name: f"tcp://127.0.0.1:{s.getsockname()[1]}" for name, s in servers.items()}


def test_all_that_was_sent_during_a_pause_is_written_at_the_stop(tmp_path):
    servers, urls = tcp_servers("ab")
    with Up(tmp_path, boards(urls)) as up:
        up.start()
        links = [server.accept()[0] for server in servers.values()]
        for link in links:
            link.sendall(records(0, 1000))
        wait_for(lambda: up.events() == 1000)
        up.control.pause()
        up.when(
            lambda status: status["state"] == "paused" and status["sources"]["a"]["data_age"] > 1
        )
        senders = [
            threading.Thread(
                target=lambda link=link: (link.sendall(records(1000, 10**6)), link.close())
            )
            for link in links
        ]
        for sender in senders:
            sender.start()
        run = up.finish()
    assert run.events.key.tolist() == list(range(10**6))
    assert (run.summary["status"], run.summary["reasons"]) == ("complete", [])


def test_a_backlog_of_datagrams_behind_slow_code_is_written_at_ctrl_c(tmp_path):
    port, count = free_port(socket.SOCK_DGRAM), 3000
    sent = tmp_path / "sent"  # The code waits for this, so there is a backlog at any pace.
    tables = boards(
        {"a": f"udp://127.0.0.1:{port}"}, header={"sequence": "<u4"}, buffer="2 MB", disorder=0
    )
    (tmp_path / "slow.py").write_text(
        "import os, time, daqmill, awkward as ak\n"
        "@daqmill.factory\n"
        "def slow(hits):\n"
        f"    while len(hits) > 1 and not os.path.exists({str(sent)!r}):\n"
        "        time.sleep(0.05)\n"
        "    time.sleep(len(hits) * 2e-5)\n"
        "    return ak.num(hits)\n"
    )
    tables["factories"] = {"slow": {"use": "slow.py:slow", "timeout": "1 h"}}
    with (
        Stack(write_config(tmp_path, tables)) as stack,
        socket.socket(type=socket.SOCK_DGRAM) as board,
    ):
        wait_for(lambda: "listening on" in stack.log)
        for n in range(count):
            board.sendto(
                n.to_bytes(4, "little") + records(100 * n, 100 * n + 100), ("127.0.0.1", port)
            )
            time.sleep(0.001 * (n % 20 == 0))
        assert stack.events() < 50 * count, "there is no backlog"
        sent.touch()
        stack.stop()
    source = daqmill.open(tmp_path / "out").summary["sources"]["a"]
    assert source["built"] + 100 * source["lost"] == 100 * count


def test_rows_past_the_end_of_a_live_run_are_kept(tmp_path):
    tables = experiment("time", events="endless", rate=2000)
    with Stack(write_config(tmp_path, tables)) as stack:
        stack.wait_for_commits()
        assert stack.stop() == 0
    run = daqmill.open(tmp_path / "out")
    for name, source in run.summary["sources"].items():
        kept = run.aside_arrays("after_end", name)
        assert len(kept) == source["after_end"] > 0 and min(kept.key) > source["last"]
    assert run.summary["set_aside"] == 0


@pytest.mark.parametrize(
    ("by", "taps", "sign"), [("number", 1, signal.SIGTERM), ("time", 2, signal.SIGINT)]
)
def test_a_run_that_is_stopped_in_its_input_is_degraded_and_can_be_finished(
    tmp_path, by, taps, sign
):
    tables = experiment(by, events=400_000, buffer="1 MB") | {"replicas": {"tap": taps}}
    tables["histograms"] = {
        "keys": {"x": "size" if by == "number" else "hits.energy", "bins": 9, "range": [0, 900]}
    }
    config = write_config(tmp_path, tables)
    with Stack(config) as stack:
        stack.wait_for_commits()
        os.killpg(stack.process.pid, sign) if sign == signal.SIGINT else stack.process.send_signal(
            sign
        )
        assert stack.process.wait(90) == 3
    part = daqmill.open(tmp_path / "out").summary
    [reason] = part["reasons"]
    assert 0 < part["events"] < 400_000 and "% of the way" in reason and "--resume" in reason

    resumed = daqmill.run(config, resume=True)
    with pytest.raises(daqmill.ConfigError, match="no unfinished run"):
        daqmill.run(config, resume=True)
    whole = daqmill.run(config, settings=[f"sources.{name}.buffer=64 MB" for name in "ab"])
    assert (resumed.summary["run"], resumed.summary["status"]) == (1, "complete")
    assert resumed.table("events").equals(whole.table("events"))
    assert resumed.histograms["keys"] == whole.histograms["keys"]
    assert not (resumed.folder / ".state").exists()


def test_a_source_that_cannot_be_reached_has_an_outage_with_its_address(tmp_path):
    urls = {name: f"tcp://127.0.0.1:{free_port(socket.SOCK_STREAM)}" for name in "ab"}
    with Stack(write_config(tmp_path, boards(urls))) as stack:
        wait_for(lambda: stack.log.count("refused") == 2)
        assert stack.stop() == 3
    run = daqmill.open(tmp_path / "out")
    for name, source in run.summary["sources"].items():
        [outage] = source["outages"]
        assert outage["cause"] == "not connected" and source["live_share"] < 0.5
        assert urls[name] in outage["detail"] and "refused" in outage["detail"]
        assert urls[name] in (run.folder / "report.html").read_text()


@pytest.mark.parametrize("reconnect", [True, False])
def test_a_source_that_closes_has_an_outage_unless_that_ends_the_run(tmp_path, reconnect):
    servers, urls = tcp_servers("ab")
    with Stack(write_config(tmp_path, boards(urls, reconnect=reconnect))) as stack:
        for server in servers.values():
            with server, server.accept()[0] as link:
                link.sendall(records(0, 1000))
        closed_at = time.time()
        if reconnect:
            wait_for(lambda: stack.events() == 1000)
        assert (stack.stop() if reconnect else stack.process.wait(90)) == 3 * reconnect
    summary = daqmill.open(tmp_path / "out").summary
    assert (summary["events"], summary["incomplete"]) == (1000, 0)
    for name, source in summary["sources"].items() if reconnect else ():
        [outage] = source["outages"]
        assert f"{urls[name]}: the sender closed" in outage["detail"]
        assert (
            summary["started"] < outage["began"] < outage["ended"] and closed_at < outage["ended"]
        )
