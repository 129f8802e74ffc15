from datetime import datetime

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from daqmill.components.log import read_log
from daqmill.config.components import Condition
from daqmill.errors import ConfigError
from daqmill.rows import PHYSICS, Kind
from tests.components.chain import CUTS, GAP, LENGTHS, chain, fragments, hits, output, times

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
    assert (result.column("seen"), result.tally["conditions/slow/unreadable"]) == ([None], 1)


def read(folder, text, **keys):
    (folder / "log.csv").write_text(text)
    log = read_log(Condition(url=folder / "log.csv", **keys), "time", "conditions.slow")
    return (log.key / 10**12).tolist(), {name: list(c) for name, c in log.columns.items()}


ORIGIN = {"origin": datetime(2025, 3, 18, 13)}


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("time,hv\n0,1500.5\n60,1400\n", {}),
        ("time,hv\ns,V\n0,1500.5\n60,1400\n", {}),
        ("\ufeffHV log, hall A\n\nTime (s);HV [V];\r\n60;1400;\r\n;;\r\n0;1.500,5;\r\n", {}),
        ("# time hv\n0   1500.5\n# ramp\n60  1.4e3", {}),
        ('t\tHV\n0\t"1,500.5"\n1\t1400\n', {"column": "T", "tick": "1 min"}),
        ("time,hv\n2025-03-18T13:00:00,1500.5\n2025-03-18 13:01,1400\n", ORIGIN),
        ("time,hv\n3/18/2025 1:00 PM,1500.5\n3/18/2025 1:01:00 PM,1400\n", ORIGIN),
        ("time;hv\n18.03.2025 13:00:00;1500,5\n18.03.2025 13:01:00;1400\n", ORIGIN),
        ("time,hv\n1742302800,1500.5\n1742302860,1400\n", {"origin": "2025-03-18T13:00:00Z"}),
    ],
)
def test_a_log_reads_the_same_however_it_was_saved(tmp_path, text, keys):
    assert read(tmp_path, text, **keys) == ([0, 60], {"hv": [1500.5, 1400]})


def test_a_log_keeps_text_and_marks_empty_readings(tmp_path):
    columns = read(tmp_path, "time,hv,state\n0,,ramping\n1,2,on\n")[1]
    assert np.isnan(columns["hv"][0])
    assert columns["state"] == ["ramping", "on"]


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        ("time,hv\n01/02/2025 13:00,1\n", ORIGIN, "line 2: .* day and month are ambiguous"),
        ("time;hv\n0;1,500\n", {}, "line 2: '1,500' is ambiguous; set decimal"),
        ("time,hv\n0,1\n#REF!,2\n", {}, "line 3: '#REF!' is not a time"),
        ("time,hv\n0,1,5\n", {}, "line 2 has more cells than the header"),
        ("time,hv\n0,1\n1,trip\n", {}, "line 3: 'trip' is not a number"),
        ("time,hv\n2025-03-18 13:00,1\n", {}, "set `origin`"),
        ("time,hv\n1742302800,1\n", {}, "check `origin` and `tick`"),
        ("timestamp,hv\n0,1\n", {}, "`column`: did you mean 'timestamp'"),
    ],
)
def test_an_ambiguous_or_wrong_log_is_refused_with_the_cause(tmp_path, text, keys, message):
    with pytest.raises(ConfigError, match=f"conditions.slow.url: .*log.csv: .*{message}"):
        read(tmp_path, text, **keys)
