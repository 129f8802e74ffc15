"""Rates and problems over a simulated run, sample by sample."""

import numpy as np
import pytest

from daqmill.components.plan import compile_plan
from daqmill.config.load import load
from daqmill.monitor import problem_log, problems
from daqmill.monitor.live_status import LiveStatus
from daqmill.services.context import ServiceContext

SOURCE = {"format": "simulator", "rate": 1}
CONFIG = load({"build": {"by": "number"}, "sources": {"a": SOURCE, "b": SOURCE}})
CONTEXT = ServiceContext(CONFIG, compile_plan(CONFIG))


def raw(seconds, events, missing=0, **more):
    gauges = {"rows_total": events, "lost_total": 0, "data_age_seconds": 0}
    summary = {"levels": {"event": {"built": events}}, "incomplete": missing, "set_aside": 0}
    return {
        **{"partition": "main", "state": "running", "busy": True, "run": 8, "failure": ""},
        **{"absent": [], "hindrances": {}, "modules": {}, "terms": {}, "taken_up": None},
        "seconds": seconds,
        "gauges": {"commit_age_seconds": 0, "slices_in_flight": 0},
        "services": {"seb.a": gauges, "seb.b": gauges},
        "summary": summary | {"sources": {"a": {"missing": 0}, "b": {"missing": missing}}},
    } | more


def found(status):
    return problems.find(status | {"broker_connected": True}, CONFIG)


@pytest.mark.parametrize("rate", [20, 5000])
def test_a_rare_miss_is_one_steady_notice_that_ends_after_its_cause(rate):
    live, log = LiveStatus(CONTEXT, 0), problem_log.ProblemLog()
    random, missing, shown = np.random.default_rng(1), 0, []
    for now in range(5, 4000, 5):
        missing += random.binomial(5 * rate, 0.001) * (now < 3000)
        now_found = found(live.sample(raw(now, now * rate, missing), now))
        log.update(now_found, 8, now)
        shown += [bool(now_found)] * bool(missing and now < 3000)
    [entry] = log.entries()
    assert all(shown) and entry["times"] == 1 and entry["until"] is not None
    assert entry["text"].startswith(f"Source b is missing from {missing:,} of")
    assert float(entry["text"].split("(")[1].split("%")[0]) == pytest.approx(0.1, rel=0.4)


def test_a_restarted_controller_gives_true_rates_and_blames_nobody():
    live, hour = LiveStatus(CONTEXT, 0), 3600 * 470
    reopened = {"seb.a": {"rows_total": 0, "data_age_seconds": 0}}
    replaying = {"seb.a": {"rows_total": hour - 9000, "data_age_seconds": 0, "replaying": 1}}
    early = [{"absent": ["seb.b", "tap"], "services": each} for each in ({}, reopened, replaying)]
    for step in range(20):
        more = early[step] | {"summary": {}} if step < len(early) else {}
        sample = raw(3600 + step / 2, hour + 235 * step, missing=5, taken_up=8, **more)
        status = live.sample(sample, step / 2)
        assert not found(status)
        assert {status["rates"]["events"], status["sources"]["a"]["rate"]} == {470 * (step > 3)}
        assert status["sources"]["b"]["health"] != "down"
    status = live.sample(raw(3610, hour, absent=["seb.b"], services=reopened), 10)
    assert [*found(status)] == ["absent seb.b"]


def test_the_log_goes_on_from_its_file_and_joins_a_problem_that_comes_back(tmp_path):
    log = problem_log.ProblemLog()
    for now, each in enumerate([{"x": "one"}, {}, {"x": "two"}, {"y": "other"}, {"y": "other"}]):
        log.update(each, 8, now)
    problem_log.store(tmp_path, log.of_run(8))
    log = problem_log.ProblemLog(problem_log.stored(tmp_path, run_has_ended=False))
    log.update({}, 8, 100, keep_others=True)
    assert log.entries()[0]["until"] is None
    log.update({"x": "later"}, 8, 105)
    assert [(e["text"], e["since"], e["until"], e["times"]) for e in log.entries()] == [
        ("later", 105, None, 1),
        ("other", 3, 4, 1),
        ("two", 0, 2, 2),
    ]
