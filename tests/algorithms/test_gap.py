import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from daqmill.data.batch import Flag
from tests.components.chain import CUTS, GAP, LENGTHS, chain, hits, output, times


def expected(time, gap, reach, length):
    """The rule, over the whole run at once: each event's times, and whether it was cut."""
    events = []
    for whole in np.split(time, np.flatnonzero(np.diff(time) > gap) + 1) if len(time) else ():
        next_edges = (whole[:-1] // length + 1) * length
        cuts = np.flatnonzero((next_edges <= whole[1:]) & (whole[-1] >= next_edges + reach)) + 1
        events += [(piece.tolist(), len(cuts) > 0) for piece in np.split(whole, cuts)]
    return events


@settings(max_examples=80)
@given(times(), times(), LENGTHS, CUTS, st.sampled_from([0, 7, 25, 10_000]), st.booleans())
def test_events_follow_the_rule_however_the_run_is_cut(tmp_path, a, b, length, cuts, reach, apart):
    result = chain(
        tmp_path,
        timeslice=length,
        sources={"left": {}, "right": {"collection": "pulses"} if apart else {}},
        unfolders={"events": GAP["events"] | {"reach": f"{reach} ps"}},
    )(hits(a), hits(b), cuts=cuts)
    found = result.times()
    if apart:
        found = [sorted(a + b) for a, b in zip(found, result.times("pulses"), strict=True)]
    flagged = [flags == Flag.CUT for flags in result.column("flags")]
    events = expected(np.sort(np.concatenate([a, b])), 10, reach, length)
    assert list(zip(found, flagged, strict=True)) == events
    assert result.column("entry") == list(range(len(events)))
    assert result.column("key") == [event[0] for event in found]
    assert result.counts.level("event").flags.get("cut", 0) == sum(flagged)


def test_an_event_across_an_edge_belongs_to_the_timeslice_of_its_first_hit(tmp_path):
    result = chain(tmp_path, unfolders=GAP)(hits([10, 98, 150]), hits([103]), cuts=[100])
    assert result.times() == [[10], [98, 103], [150]]
    assert (result.column("timeslice"), result.column("index")) == ([0, 0, 1], [0, 1, 0])


def test_events_refer_to_the_hits_of_their_timeslice(tmp_path):
    outputs = output("event") | output("timeslice")
    result = chain(tmp_path, unfolders=GAP, outputs=outputs)(hits([0, 50]), hits([3, 100]))
    parents, children = (
        table.collections["hits"].layout.content["energy"].data
        for table in result.batches[0].tables.values()
    )
    assert np.shares_memory(parents, children)


def test_hits_that_a_factory_put_out_of_order_fail_the_run(tmp_path):
    code = "def backwards(hits): return hits[:, ::-1]"
    run = chain(
        tmp_path,
        code,
        factories={"backwards": {"use": "backwards", "level": "timeslice"}},
        unfolders={"events": GAP["events"] | {"inputs": ["backwards"]}},
    )
    with pytest.raises(Exception, match=r"'backwards' .*order"):
        run(hits([1, 50]), hits([]))
