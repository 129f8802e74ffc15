import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import daqmill
from daqmill.errors import ConfigError
from daqmill.rows import PHYSICS, Kind
from tests.components.chain import CUTS, GAP, LENGTHS, chain, fragments, hits, output, times
from tests.outputs.tapping import Tap

CODE = """
def seen(hv): return hv
def doubled(hv): return hv * 2
def word(fragments):
    assert not ak.any(fragments.words == 13)
    return fragments.words[:, 0, 0]
@daqmill.unfolder(inputs=("slow.hv",), reach="20 ps")
def nearest(parent, child, index):
    return daqmill.Next.CHILD if abs(parent.key - child.key) <= 20 else daqmill.Next.PARENT
"""
SEEN = {"seen": {"use": "seen", "inputs": ["slow.hv"]}}


def logged(folder, readings, **keys):
    (folder / "hv.csv").write_text("time,hv\n" + "".join(f"{at},{at}.5\n" for at in readings))
    return {"slow": {"url": "hv.csv", "tick": "1 ps"} | keys}


@settings(max_examples=25)
@given(times(), times(most=8), LENGTHS, CUTS)
def test_events_see_the_latest_reading_that_is_not_too_old(tmp_path, left, log, length, cuts):
    result = chain(
        tmp_path,
        CODE,
        timeslice=length,
        unfolders=GAP,
        conditions=logged(tmp_path, log, max_age="30 ps"),
        factories={
            "twice": {"use": "doubled", "level": "slow"},
            "seen": {"use": "seen", "inputs": ["slow.twice"]},
        },
        outputs=output("event") | output("slow"),
    )(hits(left), hits([]), cuts=cuts, sent=True)
    valid = [log[(log <= key) & (log >= key - 30)] for key in result.column("key")]
    assert result.column("seen") == [2 * float(f"{v[-1]}.5") if len(v) else None for v in valid]
    assert result.column("key", "slow") == log.tolist()
    assert result.column("entry", "slow") == list(range(len(log)))


@settings(max_examples=20)
@given(times(most=15), times(steps=(1, 30, 150), most=6), LENGTHS, CUTS)
def test_an_unfolder_joins_two_full_streams_however_the_run_is_cut(
    tmp_path, left, log, length, cuts
):
    result = chain(
        tmp_path,
        CODE,
        timeslice=length,
        unfolders=GAP | {"join": {"use": "nearest", "parent": "slow"}},
        conditions=logged(tmp_path, log),
        factories=SEEN,
    )(hits(left), hits([]), cuts=cuts)
    near = [log[abs(log - key) <= 20] for key in result.column("key")]
    assert result.column("seen") == [float(f"{v[0]}.5") if len(v) else None for v in near]


@settings(max_examples=15)
@given(st.lists(st.integers(0, 9), max_size=3))
def test_slow_events_in_the_data_are_conditions_and_a_failed_one_leaves_a_hole(tmp_path, cuts):
    slow = Kind.SLOW_CONTROL
    kinds = [PHYSICS, slow, PHYSICS, PHYSICS, slow, PHYSICS, slow, PHYSICS]
    result = chain(
        tmp_path,
        CODE,
        by="number",
        sources=["left"],
        conditions={"slow": {"kind": "Slow control"}},
        factories=SEEN | {"hv": {"use": "word", "level": "slow"}},
    )(fragments(range(8), [0, 7, 0, 0, 13, 0, 9, 0], kinds), cuts=cuts)
    assert result.column("seen") == [None, None, 7, 7, None, None, None, 9]
    assert [aside.data.key.to_list() for aside in result.asides] == [[4]]


def test_a_grid_gives_subruns_beside_the_timeslice(tmp_path):
    result = chain(
        tmp_path,
        "def both(subrun, timeslice): return subrun.key + timeslice.key",
        unfolders=GAP,
        conditions={"subrun": {"every": "30 ps"}},
        factories={"both": {"use": "both", "inputs": ["subrun.keys", "timeslice.keys"]}},
    )(hits([5, 95, 125, 199]), hits([]), cuts=[100])
    assert result.column("both") == [0, 90, 220, 280]


def test_a_log_may_grow_during_the_run(tmp_path):
    run = chain(tmp_path, CODE, unfolders=GAP, conditions=logged(tmp_path, []), factories=SEEN)
    assert run(hits([50]), hits([])).column("seen") == [None]
    logged(tmp_path, [40])
    assert run(hits([50]), hits([])).column("seen") == [40.5]
    with (tmp_path / "hv.csv").open("a", buffering=1) as log:
        log.write("45,1")
        log.flush()
        assert run(hits([50]), hits([])).column("seen") == [40.5]
        log.write("x\n")
    result = run(hits([50]), hits([]))
    assert (result.column("seen"), result.counts.condition("slow").unreadable) == ([None], 1)


def test_dates_in_a_log_count_from_the_origin_of_the_sources_also_in_a_replay(tmp_path):
    (tmp_path / "log.csv").write_text("Date,Time,T\n2025-03-18,13:59,20\n2025-03-18,14:00:01,21\n")
    source = {"format": "simulator", "events": 20, "period": "100 ms"}
    config = {
        "output": tmp_path / "out",
        "build": {"by": "time"},
        "sources": {"a": source | {"origin": "2025-03-18T14:00:00+01:00"}},
        "unfolders": {"events": {"use": "gap", "gap": "100 ns"}},
        "conditions": {"hall": {"url": tmp_path / "log.csv"}},
        "outputs": {"events": {"format": "arrow"}},
    }
    run = daqmill.run(config)
    again = daqmill.run(config | {"sources": {"a": {"format": "run", "url": str(run.folder)}}})
    assert again.summary["origin"] == run.summary["origin"]
    for events in run.events, again.events:
        assert events.hall.t.to_list() == np.where(events.key < 10**12, 20, 21).tolist()


def test_a_column_whose_first_text_comes_during_the_run_can_still_be_written(tmp_path):
    run = chain(tmp_path, unfolders=GAP, conditions=logged(tmp_path, []))
    tap = Tap(tmp_path / "out", ["slow"], events={"format": "parquet"})
    for text in "0,\n", "0,\n40,ramping\n":
        (tmp_path / "hv.csv").write_text(f"time,hv\n{text}")
        tap.write(run(hits([50]), hits([])).batches[0].tables["event"])
    assert daqmill.open(tap.finish()).events.slow.hv.to_list() == [None, "ramping"]


def test_events_get_the_readings_of_a_log_without_any_code(tmp_path):
    run = chain(tmp_path, unfolders=GAP, conditions=logged(tmp_path, [40, 140]))
    result = run(hits([5, 50, 150]), hits([]), cuts=[100], sent=True)
    assert result.column("slow") == [{"hv": None}, {"hv": 40.5}, {"hv": 140.5}]


@pytest.mark.parametrize(
    ("log", "counts"), [([0, 150], [0, 0]), ([100, 900], [1, 0]), ([-90, -80], [0, 2])]
)
def test_timeslices_that_a_log_does_not_cover_are_counted(tmp_path, log, counts):
    run = chain(tmp_path, CODE, unfolders=GAP, conditions=logged(tmp_path, log), factories=SEEN)
    slow = run(hits([50, 250]), hits([]), cuts=[100]).counts.condition("slow")
    assert [slow.early, slow.late] == counts


def test_a_half_written_reading_never_reaches_an_event(tmp_path):
    tables = {"unfolders": GAP, "conditions": logged(tmp_path, []), "factories": SEEN}
    (tmp_path / "hv.csv").write_text("time,hv\n0,1500\n40,14")
    with pytest.raises(ConfigError, match="line 3"):
        chain(tmp_path, CODE, **tables)
    run = chain(tmp_path, CODE, sources={"left": {"rate": 1}, "right": {}}, **tables)
    result = run(hits([50]), hits([]))
    assert (result.column("seen"), result.counts.condition("slow").half_written) == ([1500], 1)
