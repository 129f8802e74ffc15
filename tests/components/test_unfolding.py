import gc
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings

from daqmill.errors import RunError
from tests.components.chain import CUTS, GAP, LENGTHS, chain, hits, output, times

# Each makes a child of every hit on channel 0, with the hits of the 12 ps from it on.
FORMS = """
@daqmill.unfolder(reach="13 ps")
def batch(hits):
    seeds = hits[hits.channel == 0]
    seed, hit = ak.unzip(ak.cartesian([seeds, hits], nested=True))
    return {"hits": hit[(hit.time >= seed.time) & (hit.time <= seed.time + 12)], "key": seeds.time}

@daqmill.unfolder(reach="13 ps")
def stepwise(parent, child, index):
    if index == 0:
        parent.time = np.asarray(parent.hits.time)
        parent.seeds = parent.time[np.asarray(parent.hits.channel) == 0]
    if index == len(parent.seeds):
        return daqmill.Next.PARENT
    child.key = parent.seeds[index]
    child.hits = parent.hits[slice(*parent.time.searchsorted([child.key, child.key + 13]))]
    return daqmill.Next.CHILD

@daqmill.unfolder(per_event=True, reach="13 ps")
def ranges(hits):
    time = np.asarray(hits.time)
    for seed in time[np.asarray(hits.channel) == 0]:
        yield time.searchsorted([seed, seed + 13])
"""


@pytest.mark.parametrize("form", ["batch", "stepwise", "ranges"])
@settings(max_examples=20)
@given(left=times(steps=(0, 1, 6, 7, 7, 14, 70), most=20), length=LENGTHS, cuts=CUTS)
def test_overlapping_children_are_the_same_however_the_run_is_cut(
    tmp_path, form, left, length, cuts
):
    run = chain(tmp_path, FORMS, timeslice=length, unfolders={"events": {"use": form}})
    result = run(hits(left), hits([]), cuts=cuts)
    seeds = left[left % 7 == 0]
    assert result.times() == [left[(left >= at) & (left <= at + 12)].tolist() for at in seeds]
    assert result.column("key") == seeds.tolist()
    assert not result.asides


def test_the_last_child_can_end_its_parent_and_carry_new_collections(tmp_path):
    code = """
    @daqmill.unfolder(outputs=("energy", "width"))
    def each(parent, child, index):
        child.energy, child.width = parent.hits[index].energy, parent.end - parent.key
        return daqmill.Next.CHILD if index + 1 < len(parent.hits) else daqmill.Next.CHILD_AND_PARENT
    """
    result = chain(tmp_path, code, unfolders={"events": {"use": "each"}})(
        hits([1, 2, 130]), hits([])
    )
    assert (result.column("energy"), result.column("index")) == ([2, 3, 31], [0, 1, 0])
    assert (result.column("key"), result.column("width")) == ([0, 0, 100], [100] * 3)


def test_folders_see_children_in_order_and_none_or_over_ten_thousand_of_them(tmp_path):
    code = """
    def order(keys): return keys.index
    @daqmill.folder(per_event=True)
    def most(hits) -> int: return max(ak.num(hits), default=-1)
    """
    window = {"use": "window", "before": "0 ps", "after": "0 ps", "inputs": {"seed": "left"}}
    result = chain(
        tmp_path,
        code,
        timeslice=10**6,
        unfolders={"events": window},
        folders={"order": {"use": "order"}, "most": {"use": "most"}, "all": {"use": "sum"}},
        outputs=output("timeslice") | output("event"),
    )(hits(np.arange(12_000)), hits([10**6]))
    assert result.column("order", "timeslice") == [list(range(12_000)), []]
    assert result.column("most", "timeslice") == [1, -1]
    assert result.column("all", "timeslice") == [{"events": 12_000}, {"events": 0}]
    assert result.column("entry") == list(range(12_000))


def test_a_folder_sees_accepted_children_unless_it_selects_all(tmp_path):
    result = chain(
        tmp_path,
        unfolders=GAP,
        triggers={"two": {"use": "multiplicity"}},
        folders={"after": {"use": "sum"}, "before": {"use": "sum", "select": "all"}},
        outputs=output("timeslice"),
    )(hits([0, 1, 50]), hits([]))
    assert result.column("after", "timeslice") == [{"events": 1}]
    assert result.column("before", "timeslice") == [{"events": 2}]
    assert list(result.batches[0].tables) == ["timeslice"]


@settings(max_examples=20)
@given(times(), LENGTHS, CUTS)
def test_a_folder_with_reach_is_the_same_however_the_run_is_sliced(tmp_path, left, length, cuts):
    run = chain(
        tmp_path,
        "def near(hits): return ak.num(hits)",
        timeslice=length,
        unfolders={"events": GAP["events"] | {"reach": "0 ps"}},
        factories={"near": {"use": "near", "reach": "40 ps"}},
        folders={"totals": {"use": "sum", "inputs": ["near"], "reach": "1 ps"}},
        outputs=output("timeslice"),
    )
    whole, cut = (run(hits(left), hits([]), cuts=at) for at in ([], cuts))
    assert cut.column("totals", "timeslice") == whole.column("totals", "timeslice")


def test_a_key_outside_its_timeslice_is_a_failure_and_no_silent_loss(tmp_path):
    code = 'def counted(hits): return {"hits": hits[:, :, None], "key": ak.local_index(hits)}'
    result = chain(tmp_path, code, unfolders={"events": {"use": "counted"}})(
        hits([5, 105]), hits([])
    )
    assert result.times() == [[5]]
    assert "must be a time within its timeslice" in result.asides[0].detail


def test_a_child_is_not_left_to_a_timeslice_that_may_not_exist(tmp_path):
    code = 'def early(hits): return {"hits": hits[:, :, None], "key": hits.time - 10}'
    run = chain(tmp_path, code, unfolders={"events": {"use": "early", "reach": "20 ps"}})
    with pytest.raises(RunError, match=r"unfolders.*`reach`.*key"):
        run(hits([105]), hits([]))


def test_an_unfolder_that_returns_nothing_is_told_what_to_return(tmp_path):
    run = chain(tmp_path, "def f(parent, child, index): ...", unfolders={"events": {"use": "f"}})
    with pytest.raises(RunError, match=r"unfolders.events: .*daqmill.Next"):
        run(hits([5]), hits([]))


def test_a_long_run_with_an_unfolder_keeps_its_memory_flat(tmp_path):
    run = chain(tmp_path, unfolders=GAP, factories={"c": {"use": "clusters"}})
    rows = hits(np.arange(5000) * 8), hits([])

    def held_after(slices):
        for _ in range(slices):
            run(*rows)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    held_after(1)
    tracemalloc.start()
    try:
        early, late = held_after(3), held_after(30)
    finally:
        tracemalloc.stop()
    assert late - early < rows[0].nbytes
