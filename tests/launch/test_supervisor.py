"""The one rule for restarts, under `daqmill run` and `daqmill up`."""

import os
import signal
from contextlib import suppress

import pytest

import daqmill
from tools.harness.shifts import Up, crates
from tools.harness.stack import experiment, wait_for, write_config

DYING = """
import os
import daqmill

@daqmill.processor
class Dying:
    def __init__(self, *, dies: int = 1):
        self.dies = dies

    def begin(self, run):
        if self.dies:
            os._exit(7)

    def parallel(self, keys):
        return keys.key

    def ordered(self, results, keys):
        pass
"""


def with_a_dying_processor(directory):
    (directory / "dying.py").write_text(DYING)
    tables = experiment("number", events=10) | {"triggers": {}, "factories": {}}
    return tables | {"processors": {"dying": {"use": "dying.py:Dying"}}}


def test_a_process_that_keeps_dying_fails_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr("daqmill.launch.restart_rule.MAX_DEATHS_WITHOUT_COMMIT", 3)
    with pytest.raises(daqmill.RunError, match=r"3 times.*exit status 7"):
        daqmill.run(write_config(tmp_path, with_a_dying_processor(tmp_path)))


def test_up_fails_such_a_run_too_and_takes_the_next(tmp_path):
    with Up(tmp_path, with_a_dying_processor(tmp_path)) as up:
        with suppress(daqmill.RunError):  # the process may die before it has answered
            up.start()
        wait_for(lambda: "20 times" in up.log)
        up.idle()
        up.control.wait(up.start(settings=["processors.dying.dies=0"]))
        failed, complete = up.control.runs()
    assert (failed["status"], complete["status"]) == ("failed", "complete")
    assert "exit status 7" in failed["failure"]


def test_up_ends_its_run_when_all_its_processes_get_sigterm(tmp_path):
    with Up(tmp_path, crates(disorder=0)) as up:
        number = up.start()
        wait_for(up.events)
        os.killpg(up.process.pid, signal.SIGTERM)
        assert up.process.wait(90) == 0
    assert up.opened(number).summary["status"] in ("complete", "degraded")
