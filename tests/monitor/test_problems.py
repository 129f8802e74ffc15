import re

import pytest

from daqmill.monitor import problems
from daqmill.runs.formatting import main_counts

SOURCE = {"health": "ok", "live": True, "optional": False, "data_age": 7.0, "lost_rate": 0}
GOOD = {
    "state": "running",
    "failure": "",
    "broker_connected": True,
    "absent": [],
    "stalled_seconds": 0.1,
    "sources": {"a": SOURCE, "b": SOURCE},
    "rates": main_counts(None),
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
        (of_b(health="full"), "source b.*full"),
        (of_b(lost_rate=2), "Source b.*losing"),
        ({"absent": ["seb.b"]}, "SEB.*source b"),
        ({"absent": ["tap.1"]}, "tap.* 1 "),
        ({"absent": ["tap", "atp"], "broker_connected": False}, "broker"),
        ({"stalled_seconds": 75}, "written.*1 min 15 s"),
        ({"rates": GOOD["rates"] | {"set_aside": 1}}, "3 failed.*fit"),
        ({"disk": {"free": 10**9, "size": 10**12}}, "disk.*1 GB"),
    ],
)
def test_each_fault_is_one_problem_in_plain_words(change, words):
    found = problems.find(GOOD | change).values()
    assert [bool(re.search(words, text)) for text in found] == ([True] if words else [])


def test_a_problem_is_remembered_with_its_last_words():
    log = problems.ProblemLog()
    for now, found in enumerate([{"x": "one"}, {"x": "two"}, {"y": "other"}]):
        log.update(found, now)
    assert log.entries() == [
        {"since": 2, "until": None, "text": "other"},
        {"since": 0, "until": 2, "text": "two"},
    ]
