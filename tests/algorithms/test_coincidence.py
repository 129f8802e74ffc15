import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.components.chain import CUTS, LENGTHS, chain, hits, times


def expected(time, window):
    events = []
    while len(time):
        event, time = np.split(time, [np.searchsorted(time, time[0] + window, "right")])
        events.append(event.tolist())
    return events


@settings(max_examples=50)
@given(times(), times(), LENGTHS, CUTS, st.sampled_from([0, 12, 10_000]), st.booleans())
def test_the_first_free_hit_opens_a_window_however_the_run_is_cut(
    tmp_path, a, b, length, cuts, reach, apart
):
    result = chain(
        tmp_path,
        timeslice=length,
        sources={"left": {}, "right": {"collection": "pulses"} if apart else {}},
        unfolders={"events": {"use": "coincidence", "window": "10 ps", "reach": f"{reach} ps"}},
    )(hits(a), hits(b), cuts=cuts)
    found, time = result.times(), np.sort(np.concatenate([a, b]))
    if apart:
        found = [sorted(a + b) for a, b in zip(found, result.times("pulses"), strict=True)]
    assert [hit for event in found for hit in event] == time.tolist()
    assert result.column("key") == [event[0] for event in found]
    # With too short a reach some events may be wrong, and all of those are flagged.
    right, flags = expected(time, 10), result.column("flags")
    assert all(event in right or flag for event, flag in zip(found, flags, strict=True))
    assert reach < 10_000 or (found == right and not any(flags))
