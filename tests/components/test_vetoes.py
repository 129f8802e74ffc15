import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import daqmill
from daqmill.errors import ConfigError
from daqmill.launch.check import preflight
from daqmill.runs.moments import RunMoments
from daqmill.services.tap.dead_time import describe_vetoes, veto_reasons
from tests.components.chain import CUTS, GAP, LENGTHS, chain, configure, hits, output, times

TABLES = {
    "sources": {"detector": {}, "busy": {"collection": "edges"}},
    "unfolders": {"events": GAP["events"] | {"gap": "0 ps", "inputs": ["hits"]}},
}
MOMENTS = RunMoments(0, 0, by_time=True)
VETO = {"use": "veto", "source": "busy"}


def summary_of(result):
    summary = result.counts.to_dict()
    describe_vetoes(summary)
    return summary


@settings(max_examples=25)
@given(times(), times(most=12), LENGTHS, CUTS, st.sampled_from([0, 7]))
def test_vetoes_reject_their_intervals_however_long_and_however_cut(
    tmp_path, time, edges, length, cuts, margin
):
    time, margins = np.append(time, 600), {"before": f"{margin} ps", "after": "3 ps"}
    time.sort()
    triggers = {
        "busy": VETO | {"state": "on"} | margins,
        "shield": VETO | {"source": "detector", "where": {"channel": 3}} | margins,
        "any": {"use": "multiplicity", "at_least": 1, "at_most": 1},
    }
    on = np.arange(len(edges)) % 2 == 0
    result = chain(tmp_path, timeslice=length, triggers=triggers, **TABLES)(
        hits(time), hits(edges, on=on), cuts=cuts, sent=True
    )
    span = np.arange(min([*time, *edges]), max([*time, *edges]) + 1)
    intervals = {
        "busy": zip(edges[on], [*edges[~on], 10**6], strict=False),
        "shield": ((at, at) for at in time[time % 7 == 3]),
    }
    dead = {name: np.zeros(len(span), bool) for name in intervals}
    for name, pairs in intervals.items():
        for start, stop in pairs:
            dead[name] |= (span >= start - margin) & (span < stop + 3)
    dead["all vetoes"] = dead["busy"] | dead["shield"]
    keys, sizes = np.unique(time, return_counts=True)
    kept = keys[~dead["all vetoes"][keys - span[0]] & (sizes == 1)]
    assert result.column("key") == kept.tolist()
    summary = summary_of(result)
    found = {name: round(each["dead_seconds"] * 1e12) for name, each in summary["vetoes"].items()}
    assert found == {name: covered[:-1].sum() for name, covered in dead.items()}
    assert summary["vetoes"]["busy"]["vetoed"] == dead["busy"][keys - span[0]].sum()
    assert not list(veto_reasons(summary, MOMENTS))


@pytest.mark.parametrize(
    ("keys", "values", "kept", "reason"),
    [
        ({"length": "on", "tick": "2 ps"}, [100, 0, 50], [0, 300, 400], None),
        ({"length": "on", "tick": "2 ps"}, [150, 0, 50], None, "1 rows"),
        ({"state": "on"}, [0, 1, 0], [0, 100, 200, 500], "first row"),
        ({"state": "on"}, [1, 0, 0], [0, 300, 400, 500], "1 rows"),
        ({"state": "on", "repeats": True}, [1, 0, 0], [0, 300, 400, 500], None),
    ],
)
def test_rows_that_do_not_fit_together_are_a_reason(tmp_path, keys, values, kept, reason):
    time, edges = np.array([0, 100, 200, 300, 400, 500]), np.array([100, 300, 450])
    run = chain(tmp_path, triggers={"busy": VETO | keys}, **TABLES)
    result = run(hits(time), hits(edges, on=values), cuts=[200, 500])
    assert kept is None or result.column("key") == kept
    assert [reason in text for text in veto_reasons(summary_of(result), MOMENTS)] == [True] * bool(
        reason
    )


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({}, "give `state`"),
        ({"state": "onn"}, "state: .*no field 'onn'"),
        ({"source": "bussy", "after": "1 us"}, "did you mean 'busy'"),
        ({"length": "energy"}, "`tick`"),
        ({"after": "1 us", "level": "timeslice"}, "unfolded"),
    ],
)
def test_a_veto_that_cannot_work_is_refused_before_the_run(tmp_path, keys, problem):
    with pytest.raises(ConfigError, match=problem):
        preflight.check(configure(tmp_path, triggers={"busy": VETO | keys}, **TABLES))


def test_a_signal_may_stay_on_or_off_for_many_slices_in_a_run_and_in_its_replay(tmp_path):
    layout = [("time", "<u8"), ("on", "<u2")]
    np.array([(at, 1) for at in range(0, 100_001, 10)], layout).tofile(tmp_path / "detector")
    # In between the signal changes every 50 us, so its long silences are unusual.
    edges = np.r_[10_005:15_006:50, 55_005:60_006:50, 80_005:84_990:50]
    np.array([(at, 1 - n % 2) for n, at in enumerate(edges)], layout).tofile(tmp_path / "busy")
    common = {"format": "records", "tick": "1 us", "fields": dict(layout)}
    config = TABLES | {
        "output": tmp_path / "out",
        "build": {"by": "time", "timeslice": "3 ms", "slice_size": "16 kB"},
        "sources": {
            name: common | keys | {"url": str(tmp_path / name)}
            for name, keys in TABLES["sources"].items()
        },
        "triggers": {"busy": VETO | {"state": "on"}},
        "outputs": {"events": {"format": "arrow", "select": "accepted"}} | output("timeslice"),
    }
    first = daqmill.run(config)
    stored = {"format": "run", "url": str(first.folder), "output": "timeslice"}
    replay = config | {"sources": {"stored": stored}}
    time = np.arange(0, 100_001, 10)
    kept = time[edges.searchsorted(time, "right") % 2 == 0]
    dead = np.diff(edges)[::2].sum()
    for run in first, daqmill.run(replay):
        assert (run.summary["status"], run.summary["warnings"]) == ("complete", [])
        assert (run.table("events")["key"].to_numpy() // 10**6).tolist() == kept.tolist()
        assert run.summary["vetoes"]["busy"] == {
            "dead_seconds": dead / 1e6,
            "live_seconds": (100_000 - dead) / 1e6,
            "dead_share": dead / 100_000,
            "vetoed": len(time) - len(kept),
            "faulty_rows": 0,
        }
    assert f"{dead / 1e6} s ({dead / 100_000:.2%})" in (first.folder / "report.html").read_text()
    with pytest.raises(ConfigError, match=r"state: .*no field 'onn'"):
        daqmill.run(replay, settings={"triggers.busy.state": "onn"})
    # A signal that is said to repeat its state has an outage when it does not.
    repeating = daqmill.run(config, settings={"triggers.busy.repeats": True})
    outages = repeating.summary["sources"]["busy"]["outages"]
    assert {15_005, 60_005} <= {each["first"] // 10**6 for each in outages}
