import re
from typing import get_args

import pytest

from daqmill.config.alarms import ProblemKind
from daqmill.config.load import load
from daqmill.monitor import problems

SOURCE = {"health": "ok", "live": True, "optional": False, "data_age": 7.0}
SOURCE |= {"outage": False, "cause": "", "missing": None, "losing": None}
TABLES = {"build": {"by": "time"}, "sources": {"a": {"format": "simulator"}}}
GOOD = {
    "state": "running",
    "busy": True,
    "run": 3,
    "failure": "",
    "broker_connected": True,
    "absent": [],
    "conditions": {},
    "stalled_seconds": 0.1,
    "sources": {"a": SOURCE, "b": SOURCE},
    "modules": {},
    "just_started": False,
    "setting_aside": None,
    "summary": {"causes": {"failed": 3}, "components": {"fit": {"failed": 3}}},
    "disk": {"free": 10**11, "size": 10**12},
}


def of_b(**keys):
    return {"sources": {"a": SOURCE, "b": SOURCE | keys}}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({}, None),
        (of_b(health="quiet", optional=True), None),
        (of_b(health="ended", live=False), None),
        (of_b(health="ended"), "b has ended"),
        (of_b(health="quiet"), "Source b.*7.0 s.*front end"),
        ({"sources": {"a": SOURCE | {"health": "quiet"}}}, "beam"),
        (of_b(health="silent"), "b has been silent.*front end"),
        (of_b(outage=True, cause="tcp://b:1: refused"), "b is not connected: tcp://b:1: refused"),
        (of_b(outage=True), "keys of source b"),
        (of_b(missing={"count": 4, "of": 4000}), r"b is missing from 4 of .*4,000.*0\.1%"),
        ({"failure": "no disk"}, "failed: no disk"),
        ({"modules": {"hv": {"failure": "no reply"}}}, "module.*no reply"),
        (of_b(health="full"), "source b.*full"),
        (of_b(losing={"count": 2, "of": 9}), "Source b.*losing"),
        ({"unreachable": {"seb.b from atp.1": "atp.1 cannot reach seb.b"}}, "atp.1.*seb.b"),
        ({"absent": ["seb.b"]}, "SEB.*source b"),
        ({"absent": ["tap.1"]}, "tap.* 1\\."),
        ({"absent": ["tap", "atp"], "broker_connected": False}, "broker"),
        ({"stalled_seconds": 75}, "written.*1 min 15 s"),
        ({"setting_aside": {"count": 3, "of": 9}}, "3 failed.*fit"),
        ({"disk": {"free": 10**9, "size": 10**12}}, "disk.*1 GB"),
    ],
)
def test_each_fault_is_one_problem_in_plain_words(change, words):
    found = problems.find(GOOD | change, load(TABLES))
    assert [bool(re.search(words, text)) for text in found.values()] == ([True] if words else [])
    assert set(map(problems.kind_of, found)) <= set(get_args(ProblemKind))


@pytest.mark.parametrize(
    ("key", "change", "is_undecided"),
    [
        ("outage of source b", {}, False),
        ("outage of source b", {"state": "ready", "busy": False}, False),
        ("outage of source b", {"state": "idle"}, True),
        ("outage of source b", {"state": "paused"}, True),
        ("outage of source b", {"absent": ["seb.b"]}, True),
        ("outage of source b", of_b(health="waiting"), True),
        ("outage of source a", of_b(health="waiting"), False),
        ("disk", {}, False),
        ("disk", {"state": "ready", "busy": False, "disk": None}, True),
    ],
)
def test_a_problem_is_over_only_if_the_status_can_tell(key, change, is_undecided):
    assert problems.is_undecided(GOOD | change, key) == is_undecided


@pytest.mark.parametrize(
    ("values", "kind", "is_undecided"),
    [
        ({"current": 1}, None, False),
        ({"current": 2.5}, None, False),
        ({"current": 0.5}, "value", False),
        ({"current": 3}, "value", False),
        ({"current": None}, "unknown", True),
        ({"current": "tripped"}, "unknown", True),
        ({}, "unknown", True),
    ],
)
def test_a_value_must_be_a_number_in_its_range(values, kind, is_undecided):
    config = load(TABLES | {"alarms": {"ranges": {"hv": {"current": {"min": 1, "max": 2.5}}}}})
    status = GOOD | {"modules": {"hv": {"state": "running", "failure": "", "values": values}}}
    assert [*map(problems.kind_of, problems.find(status, config))] == [kind] * bool(kind)
    assert problems.is_undecided(status, "value hv.current") == is_undecided


def test_each_channel_of_a_live_condition_has_problems_of_its_own():
    ranges = {"beam": {"current": {"min": 1}, "hv": {"max": 5}}}
    conditions = {"beam": {"epics": dict.fromkeys(["current", "hv", "misspelt"], "PV")}}
    config = load(TABLES | {"conditions": conditions, "alarms": {"ranges": ranges}})
    lacking = dict.fromkeys(["hv", "misspelt"], "not connected")
    status = GOOD | {"conditions": {"beam": {"values": {"current": 0.5}, "lacking": lacking}}}
    found = problems.find(status, config)
    assert [*found] == [
        "unknown value beam.hv",
        "unknown value beam.misspelt",
        "value beam.current",
    ]
    assert "not connected" in found["unknown value beam.hv"]
    assert problems.is_undecided(status, "value beam.hv")
    assert not problems.is_undecided(status, "unknown value beam.current")
    assert not problems.is_undecided(GOOD | {"state": "ready", "busy": False}, "value beam.hv")
