import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import daqmill
from tests.components.chain import CUTS, GAP, LENGTHS, chain, hits, output, times

SIDES = st.sampled_from([0, 4, 40])


@settings(max_examples=50)
@given(times(), times(most=10), SIDES, SIDES, LENGTHS, CUTS)
def test_windows_hold_the_hits_around_each_seed_however_the_run_is_cut(
    tmp_path, left, seeds, before, after, length, cuts
):
    window = {"use": "window", "before": f"{before} ps", "after": f"{after} ps"}
    unfolders = {"events": window | {"inputs": {"seed": "right"}}}
    run = chain(tmp_path, timeslice=length, unfolders=unfolders)
    result = run(hits(left), hits(seeds), cuts=cuts)
    time = np.sort(np.concatenate([left, seeds]))
    inside = (time >= seeds[:, None] - before) & (time <= seeds[:, None] + after)
    assert result.times() == [time[row].tolist() for row in inside]
    assert result.column("key") == seeds.tolist()
    assert result.counts.level("event").unclaimed == np.count_nonzero(~inside.any(axis=0))


@settings(max_examples=25)
@given(times(), st.integers(1, 4), LENGTHS, CUTS)
def test_chunks_split_each_event_however_the_run_is_cut(tmp_path, left, size, length, cuts):
    chunks = {"use": "chunks", "parent": "event", "child": "subevent", "size": size}
    result = chain(
        tmp_path,
        timeslice=length,
        unfolders=GAP | {"parts": chunks},
        outputs=output("event") | output("subevent"),
    )(hits(left), hits([]), cuts=cuts)
    found = zip(*(result.column(name, "subevent") for name in ("event", "index")), strict=True)
    assert dict(zip(found, result.times(level="subevent"), strict=True)) == {
        (entry, at // size): event[at : at + size]
        for entry, event in enumerate(result.times())
        for at in range(0, len(event), size)
    }


def test_chunks_last_as_long_as_the_longest_collection():
    made = daqmill.call("chunks", size=2, a=[[1, 2, 3], []], b=[[4], []])
    assert made["a"].to_list() == [[[1, 2], [3]], []]
    assert made["b"].to_list() == [[[4], []], []]
