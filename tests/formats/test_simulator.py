import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from daqmill.errors import ConfigError
from daqmill.formats.simulator import PEAK_KEV, truth
from daqmill.rows import Kind
from tests.sources.reading import chunks, listed, source


def simulator(by, **keys):
    return source(by, format="simulator", **keys)


@given(st.sampled_from(["time", "number"]), st.integers(1, 3000), st.integers(0, 2**40))
def test_rows_are_the_truth_whatever_the_chunk_size(by, size, seed):
    front_end = simulator(
        by, seed=seed, events=40, missing=0.2, shuffle=7, noise=0.5, max_size="200 B"
    )
    assert listed(*(c.rows for c in chunks(front_end, size))) == listed(truth(front_end).rows)


def test_fragments_vary_go_missing_wrap_and_include_scalers():
    front_end = simulator(
        "number", events=1000, bits=8, missing=0.1, size="8 B", max_size="16 B", scaler_every=10
    )
    rows = truth(front_end).rows
    assert 850 < len(rows) < 950
    assert set(rows.data["size"]) == {2, 3, 4}
    assert np.array_equal(rows.data["kind"] == Kind.SCALER, rows.key % 10 == 0)
    assert np.array_equal(chunks(front_end)[0].rows.key, rows.key % 256)


def test_shuffled_events_all_come_and_stay_within_their_group():
    keys = truth(simulator("number", events=103, shuffle=10, first=0)).rows.key
    assert sorted(keys) == list(range(103)) != list(keys)
    assert np.array_equal(keys // 10, np.arange(103) // 10)


def test_sources_share_events_but_not_hits():
    left, right = (truth(simulator("time", id=i, events=2000, noise=0.3)) for i in range(2))
    assert 500 < (left.event < 0).sum() < 700
    firsts = [t.rows.key[np.unique(t.event, return_index=True)[1][1:]] for t in (left, right)]
    assert 0 < np.abs(firsts[0] - firsts[1]).max() <= 20_000
    spectrum = np.bincount(left.rows.data["energy"][left.event >= 0] // 20)
    assert abs(spectrum.argmax() * 20 + 10 - PEAK_KEV) <= 20


def test_a_live_simulator_goes_on_without_a_gap_and_can_fall_silent():
    front_end = simulator("number", rate=5000, events="endless", silent_after=300)
    assert front_end.live
    keys, position = [], None
    while not position or position["sent"] < 400:
        chunk = front_end.open(position).read(4000)
        keys, position = keys + list(chunk.rows.key), chunk.position
        assert not chunk.last
    assert keys == list(range(1, 301))


def test_a_live_simulator_sends_nothing_before_its_time():
    assert len(simulator("number", rate=0.01).open().read(4000).rows) == 0


def test_only_a_live_simulator_can_fall_silent():
    with pytest.raises(ConfigError, match="needs a rate"):
        simulator("number", silent_after=3)
