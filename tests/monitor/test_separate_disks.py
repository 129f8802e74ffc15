"""A controller that does not see the tap's output directory, as on Kubernetes."""

import json
import re
import subprocess
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest

import daqmill
from daqmill.config.load import load
from daqmill.launch.broker import free_ports
from daqmill.launch.finish import finish_run
from daqmill.runs.ledger import Ledger
from tools.harness.shifts import environment, fetch
from tools.harness.stack import COMMAND, wait_for, write_config

LOGBOOK = f"{Path(__file__).parents[1]}/hooks/user_hooks.py:Logbook"


def test_reports_and_failing_hooks_come_from_the_tap(tmp_path, broker):
    tables = {
        "partition": "separate-disks",
        "build": {"by": "number"},
        "sources": {"apart": {"format": "simulator", "events": 100}},
        "outputs": {"events": {"format": "arrow"}},
        "hooks": {"logbook": {"use": LOGBOOK, "path": "logbook"}},
    }
    here, there = (write_config(tmp_path / name, tables) for name in ("controller", "tap"))
    (there.parent / "trouble").write_text("raise")
    address = f"127.0.0.1:{free_ports(1)[0]}"
    env = environment(tmp_path, DAQMILL_TOKEN="token", DAQMILL_SECRET="secret")
    control = daqmill.Control(address, "token")

    def is_ready():
        with suppress(daqmill.RunError):
            return control.status()["state"] == "ready"

    with ExitStack() as stack:
        for words in ["controller", "seb", "atp", here, "--http", address], ["tap", there]:
            arguments = [COMMAND, "serve", *words, "--broker", broker, "--wait"]
            stack.callback(stack.enter_context(subprocess.Popen(arguments, env=env)).kill)
        wait_for(is_ready)
        assert control.wait(control.start())["ended_by"] == "input"
        listed = json.loads(fetch(address, "/api/page/runs?count=1")[1])["html"]
        link = re.search('href="(.*?)"', listed)[1]
        report = (there.parent / "out/run-000001/report.html").read_text()
        assert fetch(address, f"/{link}", Host="daq.example") == (200, report)
        assert "has no report" in fetch(address, "/api/runs/2/report")[1]
        wait_for(lambda: "the logbook is down" in str(control.status()["problems"]))

    config = load(here)
    with (
        closing(Ledger(config.output)) as ledger,
        pytest.raises(daqmill.ConfigError, match="hosts"),
    ):
        finish_run(config, ledger.entry(1))
