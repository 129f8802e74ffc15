import numpy as np
import pytest
from hypothesis import given, settings

import daqmill
from tests.components.chain import CUTS, GAP, LENGTHS, chain, hits, times
from tests.components.test_unfolding import FORMS

WINDOW = {"use": "window", "before": "0 ps", "after": "12 ps", "inputs": {"seed": "left"}}


def fates(result):
    """By source: built and unclaimed."""
    return [
        (result.counts.source(name).built, result.counts.source(name).unclaimed)
        for name in ("left", "right")
    ]


@pytest.mark.parametrize("form", ["window", "batch", "stepwise", "ranges"])
@settings(max_examples=15)
@given(left=times(most=10), right=times(most=20), length=LENGTHS, cuts=CUTS)
def test_hits_in_no_child_are_unclaimed_however_the_run_is_cut(
    tmp_path, form, left, right, length, cuts
):
    unfolder = WINDOW if form == "window" else {"use": form}
    run = chain(tmp_path, FORMS, timeslice=length, unfolders={"events": unfolder})
    result = run(hits(left, channel=0), hits(right, channel=1), cuts=cuts)
    claimed = ((right >= left[:, None]) & (right <= left[:, None] + 12)).any(axis=0).sum()
    assert fates(result) == [(len(left), 0), (claimed, len(right) - claimed)]


@pytest.mark.parametrize(
    ("children", "expected"),
    [
        ("strong[:, :, None]", [(1, 2), (1, 0)]),
        ("strong", [(1, 2), (1, 0)]),
        ('ak.with_field(strong, strong.time * 0 - 1, "time")', [(1, 2), (1, 0)]),
        ('ak.with_field(hits, hits.energy / 2, "energy")[hits.time > 5]', [(1, 2), (1, 0)]),
        ("strong.energy", [(3, 0), (1, 0)]),  # these are no hits, so nothing is known
    ],
)
def test_copies_are_told_apart_by_their_fields(tmp_path, children, expected):
    code = f"""
    def pick(hits):
        strong = hits[hits.energy > 5]
        children = {children}
        return {{"hits": children, "key": ak.zeros_like(ak.local_index(children, axis=1))}}
    """
    run = chain(tmp_path, code, unfolders={"events": {"use": "pick"}})
    assert fates(run(hits([5, 5, 9], energy=[1, 9, 2]), hits([9], energy=[9]))) == expected


def test_a_source_that_the_unfolder_is_not_given_is_unclaimed(tmp_path):
    run = chain(tmp_path, unfolders={"events": GAP["events"] | {"inputs": ["left"]}})
    assert fates(run(hits([1, 2]), hits([3, 400, 500]), cuts=[200])) == [(2, 0), (0, 3)]


def test_hits_count_through_factories_and_levels_above_the_events(tmp_path):
    inputs = {"seed": "left", "hits": "calibrated"}
    result = chain(
        tmp_path,
        factories={"calibrated": {"use": "linear", "level": "block", "gain": 2.0}},
        unfolders={
            "blocks": {"use": "gap", "gap": "50 ps", "child": "block"},
            "events": WINDOW | {"parent": "block", "inputs": inputs},
        },
    )(hits([10]), hits([5, 12, 40, 300]))
    assert fates(result) == [(1, 0), (1, 3)]


def test_a_run_that_leaves_hits_out_is_complete(tmp_path):
    run = daqmill.run(
        {
            "output": tmp_path,
            "build": {"by": "time"},
            "sources": {
                name: {"format": "simulator", "events": events, "id": at}
                for at, (name, events) in enumerate([("left", 100), ("right", 100)])
            },
            "unfolders": {"events": WINDOW},
            "outputs": {"events": {"format": "arrow"}},
        }
    )
    right, kept = run.summary["sources"]["right"], run.events.hits
    assert right["built"] == len(np.unique(np.ravel(kept.time[kept.source == 1]).to_numpy()))
    assert right["unclaimed"] == right["read"] - right["built"] > 0
    assert (run.summary["status"], run.summary["warnings"]) == ("complete", [])
