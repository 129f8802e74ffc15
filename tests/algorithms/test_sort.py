import awkward as ak
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import daqmill
from daqmill.errors import ConfigError, RunError
from daqmill.launch.check import preflight
from tests.components.chain import GAP, chain, configure, hits

FLOATS = [-np.inf, -1e300, -1.5, -5e-324, -0.0, 0.0, 5e-324, 2.5, np.inf, np.nan, -np.nan]
COLUMNS = {
    "constant": lambda random, count: np.full(count, 7, np.uint16),
    "narrow": lambda random, count: random.integers(0, 300, count, np.uint16),
    "signed": lambda random, count: random.integers(-3, 3, count),
    "wide": lambda random, count: random.integers(-(2**63), 2**63, count),
    "unsigned": lambda random, count: random.choice(np.array([0, 2**63, 2**64 - 1], "u8"), count),
    "real": lambda random, count: random.choice(FLOATS, count),
    "flag": lambda random, count: random.random(count) < 0.5,
}


@settings(max_examples=80)
@given(
    st.lists(st.sampled_from([0, 1, 2, 8, 8, 127, 128, 900, 1024, 2500]), max_size=12)
    | st.just([0] * 1100 + [1, 0, 3] * 500),
    st.lists(st.sampled_from(list(COLUMNS)), min_size=1, max_size=3),
    st.integers(0, 99),
)
def test_each_event_is_sorted_as_numpy_sorts_it(sizes, by, seed):
    random, sizes = np.random.default_rng(seed), np.array(sizes, np.int64)
    columns = {name: make(random, sizes.sum()) for name, make in COLUMNS.items()}
    events = ak.unflatten(ak.zip(columns | {"place": np.arange(sizes.sum())}), sizes)
    found = daqmill.call("sort", hits=events, by=by)
    event = np.repeat(np.arange(len(sizes)), sizes)
    order = np.lexsort([*(columns[name] for name in reversed(by)), event])
    assert np.array_equal(ak.num(found), sizes)
    assert np.array_equal(ak.flatten(found.place), order)
    for name, values in columns.items():
        assert ak.to_numpy(ak.flatten(found[name])).tobytes() == values[order].tobytes()


def test_nested_fields_move_with_their_items_and_events_may_share_items():
    items = [{"channel": 5, "samples": [1, 2], "at": {"x": 1}, "name": "a", "q": None}]
    items += [{"channel": 3, "samples": [], "at": {"x": 2}, "name": "b", "q": 1.5}]
    events = ak.Array([items[:1], items])[[1, 1, 0]]
    found = daqmill.call("sort", hits=events, by="channel")
    assert found.to_list() == [items[::-1], items[::-1], items[:1]]
    for field in "samples", "name":
        with pytest.raises(RunError, match=field):
            daqmill.call("sort", hits=events, by=field)


def test_sorted_hits_are_a_collection_like_any_other(tmp_path):
    factories = {"ordered": {"use": "sort", "by": ["source", "channel"]}}
    run = chain(tmp_path, unfolders=GAP, factories=factories)
    result = run(hits([0, 1, 2, 150], channel=[9, 4, 9, 1]), hits([1], channel=[0]), cuts=[0, 100])
    assert result.times("ordered") == [[1, 0, 2, 1], [150]]


@pytest.mark.parametrize(("by", "named"), [(["channel", "enrgy"], "'enrgy'.*'energy'"), ([], "")])
def test_a_wrong_field_is_refused_before_the_run(tmp_path, by, named):
    config = configure(tmp_path, unfolders=GAP, factories={"ordered": {"use": "sort", "by": by}})
    with pytest.raises(ConfigError, match=rf"factories.ordered.by: .*{named}"):
        preflight.check(config)
