"""A night's work, with each service a process on a real broker."""

import json
import os
from contextlib import ExitStack

import pytest

import daqmill
from tools.harness.shifts import Up, crates, fetch
from tools.harness.stack import wait_for


def balanced(run):
    summary = run.summary
    for source in summary["sources"].values():
        assert source["read"] == source["built"] + source["after_end"] + source["set_aside"]
        assert source["built"] + source["missing"] == summary["events"] > 0
    assert len(run.arrays("events")) == summary["accepted"]
    return summary


def test_a_shift_with_a_dying_source_and_a_second_partition(tmp_path, broker):
    # Sources are claimed by name, on a broker that other tests use too.
    good, dying, lent = (f"{name}_{os.urandom(3).hex()}" for name in ("good", "dying", "lent"))
    tables = crates((good, dying, lent), timeout="2 s", rate=100, disorder=0)
    tables["replicas"] = {"mapper": 1}
    tables["sources"][dying]["silent_after"] = 20_000
    calibration = crates((lent,), disorder=0) | {"replicas": {"mapper": 1}}
    with ExitStack() as stack:
        main = stack.enter_context(Up(tmp_path / "main", tables, "--broker", broker))
        other = stack.enter_context(Up(tmp_path / "other", calibration, "--broker", broker))
        processes = [service.pid for service in main.services()]

        assert main.start(type="physics") == 1
        wait_for(main.events)
        with pytest.raises(daqmill.ConfigError, match=f"partition {tables['partition']}"):
            other.start()
        assert "run 1 " in main.command("pause").stdout
        paused = main.when(lambda s: not any(source["rate"] for source in s["sources"].values()))
        assert paused["state"] == paused["sources"][good]["health"] == "paused"
        assert "run 1 " in main.command("resume").stdout
        main.when(lambda status: status["summary"]["events"] > paused["summary"]["events"])
        assert main.command("stop", "--wait").returncode == 0
        assert balanced(main.opened(1))["status"] == "complete"

        fast = [f"sources.{name}.rate=10000" for name in (good, dying)]
        assert main.start(without=lent, settings=fast) == 2
        assert other.start(type="pedestal") == 1
        status = main.when(lambda status: status["sources"][dying]["health"] == "silent")
        assert status["sources"][lent]["health"] == "left out"
        named = f"Source {dying} has been silent"
        assert named in main.command("status").stdout
        assert named in json.loads(fetch(main.url, "/api/page")[1])["parts"]["banner"]
        assert [service.pid for service in main.services()] == processes

        # The other partition stalls, and then loses its tap and its controller.
        (tap,) = other.services("tap")
        tap.suspend()
        before = other.when(lambda status: "tap" in status["absent"]) and main.events()
        wait_for(lambda: main.events() > before)
        tap.kill()
        other.services("controller")[0].kill()
        for replicas in 3, 1:
            assert main.command("scale", "mapper", replicas).returncode == 0
            main.when(lambda status, n=replicas: status["pools"]["mapper"]["workers"] == n)
            wait_for(lambda n=replicas: len(main.services("mapper")) == n)
        other.when(lambda status: status["summary"] and status["rates"]["events"])

        pedestal, second = balanced(other.finish()), balanced(main.finish())
        assert (pedestal["status"], pedestal["terms"]) == ("complete", {"type": "pedestal"})
        assert (second["status"], list(second["sources"])) == ("degraded", [good, dying])
        assert second["incomplete"] == second["events"] - 20_000
        assert [entry["status"] for entry in main.control.runs()] == ["complete", "degraded"]

        assert main.start() == 3  # with the lent source back
        wait_for(main.events)
        assert main.end() == other.end() == 0
        assert len(balanced(main.opened(3))["sources"]) == 3
