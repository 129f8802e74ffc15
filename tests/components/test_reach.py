import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from daqmill.errors import RunError
from tests.components.chain import CUTS, GAP, LENGTHS, chain, hits, output, times

BUSY = {"left": {}, "right": {"collection": "edges"}}
EVENTS = {"events": GAP["events"] | {"inputs": ["hits"]}}
SHIFT = """
def shift(hits, keys, *, by: int):
    hits = ak.with_field(hits, hits.time + by * (hits.source == 1), "time")
    hits = hits[ak.argsort(hits.time)]
    return hits[(hits.time >= keys.start) & (hits.time < keys.end)]
"""


def shifting(by):
    return {"use": "shift", "level": "timeslice", "reach": f"{abs(by)} ps", "by": by}


@pytest.mark.parametrize("length", [7, 100, 1000, 10_000, 100_000])
def test_a_busy_veto_is_the_same_for_any_timeslice(tmp_path, length):
    code = """
    def vetoed(hits, edges):
        before = edges[edges.time <= ak.min(hits.time, axis=1)]
        return ak.fill_none(ak.firsts(before.on[:, ::-1]), 0) > 0
    """
    inputs = {"hits": "own.hits", "edges": "timeslice.edges"}
    factories = {"vetoed": {"use": "vetoed", "inputs": inputs, "reach": "40 ns"}}
    run = chain(
        tmp_path, code, timeslice=length, sources=BUSY, unfolders=EVENTS, factories=factories
    )
    result = run(hits(np.arange(60) * 1000), hits([8500, 38_500], on=[1, 0]), cuts=[20_000])
    assert result.column("vetoed") == [9 <= at <= 38 for at in range(60)]


@settings(max_examples=25)
@given(times(), times(most=15), LENGTHS, CUTS)
def test_an_event_sees_exactly_the_parents_hits_within_its_reach(
    tmp_path, left, right, length, cuts
):
    code = """
    def backwards(edges): return edges[:, ::-1]
    def total(edges): return ak.num(edges)
    @daqmill.factory(outputs=("raw", "made", "own_total"), reach="25 ps")
    def near(raw, made, alone, total): return raw.time, made.time, ak.num(alone) == total
    """
    inputs = ["timeslice.right", "timeslice.backwards", "own.timeslice.edges", "timeslice.total"]
    factories = {name: {"use": name, "level": "timeslice"} for name in ("backwards", "total")}
    factories["near"] = {"use": "near", "inputs": inputs}
    run = chain(
        tmp_path, code, timeslice=length, sources=BUSY, unfolders=EVENTS, factories=factories
    )
    result = run(hits(left), hits(right), cuts=cuts)
    expected = [right[abs(right - key) <= 25].tolist() for key in result.column("key")]
    assert result.column("raw") == result.column("made") == expected
    assert all(result.column("own_total"))


@settings(max_examples=40)
@given(times(most=15), times(most=15), st.sampled_from([-120, -7, 30]), LENGTHS, CUTS)
def test_shifted_hits_arrive_in_timeslices_that_were_empty(tmp_path, left, right, by, length, cuts):
    result = chain(
        tmp_path,
        SHIFT + "def subrun(keys): return keys.start",
        timeslice=length,
        conditions={"part": {"every": "20 ps"}},
        factories={"moved": shifting(by), "subrun": {"use": "subrun", "inputs": ["part.keys"]}},
        unfolders={"events": GAP["events"] | {"inputs": ["moved"]}},
        outputs=output("event") | output("timeslice"),
    )(hits(left), hits(right), cuts=cuts, sent=True)
    time = np.sort(np.concatenate([left, right + by]))
    events = np.split(time, np.flatnonzero(np.diff(time) > 10) + 1) if len(time) else []
    assert result.times("moved") == [event.tolist() for event in events]
    assert result.column("subrun") == [event[0] // 20 * 20 for event in events]
    starts = np.unique(np.concatenate([time, right]) // length * length).tolist()
    assert result.column("key", "timeslice") == starts
    assert result.column("entry", "timeslice") == list(range(len(starts)))
    parents = [starts[entry] for entry in result.column("timeslice")]
    assert parents == [event[0] // length * length for event in events]


def test_timeslices_that_come_late_renumber_the_parents_of_earlier_events(tmp_path):
    stages = [{"pool": "unfolder", "run": ["events"]}, {"pool": "mapper", "run": ["moved"]}]
    result = chain(
        tmp_path,
        SHIFT,
        factories={"moved": shifting(-30)},
        unfolders=GAP,
        stages=stages,
        outputs=output("event") | output("timeslice"),
    )(hits([50]), hits([210]))
    assert result.times("moved", "timeslice") == [[50], [180], []]
    assert result.column("timeslice") == [0, 2]


def test_a_factory_that_makes_no_hits_adds_no_timeslice(tmp_path):
    code = "def first(own, hits): return own.time[:, 0] + ak.num(hits)"
    first = {"use": "first", "level": "timeslice", "reach": "50 ps", "inputs": {"own": "own.hits"}}
    run = chain(tmp_path, code, factories={"first": first}, outputs=output("timeslice"))
    result = run(hits([10, 590]), hits([]))
    assert (result.column("first", "timeslice"), result.asides) == ([11, 591], [])


def test_a_failure_on_an_empty_timeslice_is_no_silent_loss(tmp_path):
    code = "def fussy(own, hits):\n    assert ak.all(ak.num(own) > 0)\n    return own"
    fussy = {"use": "fussy", "level": "timeslice", "reach": "20 ps", "inputs": {"own": "own.hits"}}
    run = chain(tmp_path, code, factories={"fussy": fussy}, outputs=output("timeslice"))
    assert [aside.data.key.to_list() for aside in run(hits([50, 190]), hits([])).asides] == [[200]]


def test_hits_that_are_left_outside_their_timeslice_are_refused_with_the_remedy(tmp_path):
    code = 'def late(hits): return ak.with_field(hits, hits.time + 30, "time")'
    run = chain(
        tmp_path,
        code,
        factories={"late": {"use": "late", "level": "timeslice"}},
        unfolders={"events": GAP["events"] | {"inputs": ["late"]}},
    )
    with pytest.raises(RunError, match=r"`offset`.*`reach`"):
        run(hits([90]), hits([]))
