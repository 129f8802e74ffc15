"""Each run's events get the readings of their own time, or the run says that they cannot."""

import time
from datetime import UTC, datetime, timedelta

import pytest

import daqmill
from daqmill.config.clocks import check_clocks
from daqmill.config.load import load
from daqmill.errors import ConfigError
from tools.harness.shifts import Up

STEP_SECONDS = 0.01


def tables(directory, origin):
    """A simulator zeroes its clock for each run. Each reading of the log is its own Unix time."""
    times = (f"{time.time() - 60 + STEP_SECONDS * step:.2f}" for step in range(20_000))
    (directory / "hall.csv").write_text("time,clock\n" + "".join(f"{t},{t}\n" for t in times))
    return {
        "build": {"by": "time"},
        "sources": {"a": {"format": "simulator", "rate": 1000, "events": 50, "origin": origin}},
        "conditions": {"hall": {"url": str(directory / "hall.csv")}},
        "unfolders": {"events": {"use": "gap", "gap": "100 ns"}},
        "outputs": {"events": {"format": "arrow"}},
    }


def assert_readings_are_fresh(run):
    started = run.summary["started"]
    assert datetime.fromisoformat(run.summary["origin"]).timestamp() == pytest.approx(
        started, 0, 1e-5
    )
    ages = started + run.events.key.to_numpy() / 1e12 - run.events.hall.clock.to_numpy()
    assert len(ages) == 50
    assert -1e-5 < ages.min() <= ages.max() < 2.1 * STEP_SECONDS
    assert (run.summary["status"], run.summary["warnings"]) == ("complete", [])


def test_each_run_under_run_control_has_its_own_origin(tmp_path):
    with Up(tmp_path, tables(tmp_path, "start")) as up:
        for _ in range(2):
            assert_readings_are_fresh(up.opened(up.control.wait(up.start())["run"]))


def test_a_single_run_counts_from_its_start(tmp_path):
    assert_readings_are_fresh(daqmill.run(tables(tmp_path, "Start") | {"output": tmp_path}))


def test_a_fixed_origin_for_a_zeroed_clock_gives_no_old_readings_unnoticed(tmp_path):
    stale = tables(tmp_path, (datetime.now(UTC) - timedelta(seconds=50)).isoformat())
    with Up(tmp_path, stale) as up:
        result = up.command("start", "--wait")
    assert result.returncode == 1
    assert 'sources.a.origin = "start"' in result.stderr
    (warning,) = daqmill.run(stale | {"output": tmp_path / "single"}).summary["warnings"]
    assert 'sources.a.origin = "start"' in warning


def test_what_cannot_count_from_the_start_is_refused(tmp_path):
    given = tables(tmp_path, "start") | {"output": tmp_path}
    with pytest.raises(ConfigError, match=r"sources\.a: .*live"):
        load(given, {"sources.a.rate": None})
    with pytest.raises(ConfigError, match=r"conditions\.hall\.origin"):
        check_clocks(load(given, ["conditions.hall.origin=2025-03-18T12:00:00Z"]))
    (tmp_path / "hall.csv").write_text(f"time,hv\n{datetime.now():%Y-%m-%d %H:%M:%S},1\n")
    with pytest.raises(ConfigError, match=r"conditions\.hall\.url: .*`timezone`"):
        daqmill.run(given)
