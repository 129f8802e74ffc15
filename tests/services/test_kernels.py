"""The kernels of sorting and building, against plain Python."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from daqmill.building.order import cells, merge, stable_order

keys = st.one_of(st.integers(-20, 20), st.integers(-(10**18), 10**18))


@given(st.lists(st.lists(keys).map(sorted), min_size=1, max_size=5))
def test_merging_is_a_stable_sort(runs):
    key, order = merge([np.array(run, np.int64) for run in runs])
    flat = [value for run in runs for value in run]
    assert key.tolist() == flat
    found = list(range(len(flat))) if order is None else order.tolist()
    assert found == sorted(range(len(flat)), key=flat.__getitem__)


@given(st.lists(keys))
def test_the_order_of_any_keys_is_stable(values):
    order = stable_order(np.array(values, np.int64))
    assert order.tolist() == sorted(range(len(values)), key=values.__getitem__)


@given(st.lists(keys).map(sorted), st.sampled_from([1, 7, 10**17]))
def test_cells_are_those_that_hold_a_key(values, grid):
    starts, offsets = cells(np.array(values, np.int64), grid)
    expected = [value // grid * grid for value in values]
    assert np.repeat(starts, np.diff(offsets)).tolist() == expected
    assert starts.tolist() == sorted(set(expected))
