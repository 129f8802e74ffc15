"""A live source's connection outlasts its SEB, under `daqmill run` and under `daqmill serve`."""

import os
import signal
from contextlib import ExitStack
from urllib.request import urlopen

import psutil

import daqmill
from daqmill.launch.broker import free_ports
from daqmill.runs.journal import last_record
from tools.harness.senders import Senders
from tools.harness.stack import COMMAND, Stack, wait_for, write_config


def configure(directory, senders):
    tables = {
        "partition": f"test-{os.urandom(4).hex()}",
        "build": {"by": "number"},
        "sources": {name: keys | {"timeout": "1 h"} for name, keys in senders.sources.items()},
        "outputs": {"events": {"format": "arrow"}},
    }
    return write_config(directory, tables)


def test_a_run_without_a_broker_is_complete_although_its_sebs_were_killed(tmp_path):
    with Senders(tmp_path, 1000) as senders, Stack(configure(tmp_path, senders)) as stack:
        for how in signal.SIGKILL, signal.SIGTERM:
            stack.wait_for_commits(2)
            for process in (ended := stack.services()):
                process.send_signal(how)
            wait_for(lambda ended=ended: not any(each.is_running() for each in ended))
        stack.wait_for_commits()
        count = senders.finish()
        assert stack.stop() == 0
    senders.check(daqmill.open(stack.folder), count)


def test_serve_holds_the_sockets_of_its_sebs_and_passes_signals_on(tmp_path, broker):
    directory, [port] = tmp_path / "out/run-000001", free_ports(1)

    def wait_for_a_commit():
        before = last_record(directory)
        wait_for(lambda: last_record(directory) != before)

    def serve(*arguments):
        process = psutil.Popen([COMMAND, "serve", *arguments, config, "--broker", broker])
        stack.callback(lambda: process.poll() is None and (process.kill(), process.wait()))
        return process

    with Senders(tmp_path, 1000) as senders, ExitStack() as stack:
        config = configure(tmp_path, senders)
        parent = serve("--wait", "--http", f"127.0.0.1:{port}", "seb")
        others = serve("controller", "atp", "tap")
        wait_for(lambda: (record := last_record(directory)) and record["summary"]["events"])
        [child] = parent.children()
        child.kill()
        wait_for(lambda: not child.is_running())
        with urlopen(f"http://127.0.0.1:{port}/healthz", timeout=60) as probe:
            assert probe.status == 200
        wait_for_a_commit()
        count = senders.finish()
        others.send_signal(signal.SIGINT)
        assert others.wait(90) == 0
        [successor] = parent.children()
        parent.terminate()
        assert (parent.wait(90), successor.is_running()) == (0, False)
    senders.check(daqmill.open(directory), count)
