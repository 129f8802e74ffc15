"""The kernels of sorting and building, against plain Python."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from daqmill.building.order import BlockMerger, cells, merge, stable_order
from daqmill.data.fields import copy_fields

keys = st.one_of(st.integers(-20, 20), st.integers(-(10**18), 10**18))


@given(st.lists(st.lists(keys).map(sorted), min_size=1, max_size=5))
def test_merging_is_a_stable_sort(runs):
    key, order = merge([np.array(run, np.int64) for run in runs])
    flat = [value for run in runs for value in run]
    assert key.tolist() == sorted(flat)
    found = list(range(len(flat))) if order is None else order.tolist()
    assert found == sorted(range(len(flat)), key=flat.__getitem__)


@pytest.mark.parametrize("count", [2, 3, 17, 64, 65])
@pytest.mark.parametrize("distinct", [5, 10**18])
def test_long_blocks_of_very_unequal_lengths_are_merged_stably(count, distinct):
    random = np.random.default_rng(count)
    sizes = random.choice([1, 2, 30, 3000], count)
    blocks = [np.sort(random.integers(-distinct, distinct, 2 * size))[::2] for size in sizes]
    key, order = merge(blocks)
    flat = np.concatenate(blocks)
    assert np.array_equal(order, np.argsort(flat, kind="stable"))
    assert np.array_equal(key, flat[order])


@given(st.lists(st.lists(st.integers(0, 6)).map(sorted), min_size=1, max_size=5), st.integers(0, 7))
def test_blocks_that_overlap_in_any_way_are_merged_as_by_a_stable_sort(runs, step):
    blocks = [np.array(run, np.int64) + step * at for at, run in enumerate(runs)]
    flat, merger = np.concatenate(blocks), BlockMerger(blocks)
    right = np.argsort(flat, kind="stable")
    pairs = np.arange(2 * len(flat), dtype=np.uint8).reshape(-1, 2)
    parts = np.split(pairs, np.cumsum([len(run) for run in runs])[:-1])
    order = merger.order()
    assert merger.keys().tolist() == flat[right].tolist()
    assert merger.column(parts, np.int32).tolist() == pairs[right].tolist()
    stored = [("a", "u1"), ("b", "i2"), ("unused", "u1"), ("c", "f4"), ("d", "u8"), ("e", "u2", 2)]
    records = np.zeros(2 * len(flat), [*stored, ("wider", "u2")])[::2]
    for name in "a", "b", "c", "d", "wider":
        records[name] = np.arange(len(flat)) * 2**33 + np.arange(len(flat)) * 7
    records["e"] = pairs
    types = {name: records.dtype[name].base for name in "abcde"} | {"wider": np.int64}
    merged = merger.fields(np.split(records, np.cumsum([len(b) for b in blocks])[:-1]), types)
    assert {n: (c.dtype, c.tolist()) for n, c in merged.items()} == {
        n: (types[n], records[n][right].tolist()) for n in types
    }
    assert (np.arange(len(flat)) if order is None else order).tolist() == right.tolist()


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


def test_fields_are_copied_across_the_groups_of_records_and_no_further():
    records = np.frombuffer(np.random.default_rng(1).bytes(15 * 1000), "u1,u2,u4,u8")
    columns = {name: np.zeros(1004, records.dtype[name]) for name in records.dtype.names}
    copy_fields(records, columns, 2)
    for name, column in columns.items():
        assert column.tolist() == [0, 0, *records[name].tolist(), 0, 0]
