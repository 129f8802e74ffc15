import numba
import numpy as np
import pytest

from daqmill.data.sorting_network import LANES, sort_range


@numba.njit
def sort(keys, out, first, count):
    sort_range(keys, out, first, count)


@pytest.mark.parametrize("dtype", [np.uint32, np.uint64])
def test_any_number_of_keys_comes_out_as_numpy_sorts_them(dtype):
    random, highest = np.random.default_rng(1), np.iinfo(dtype).max
    for count in [*range(300), 1023, 1025, 70_001]:
        first = count % 5
        keys = random.integers(0, highest, first + count + LANES, dtype)
        keys[random.random(len(keys)) < 0.1] = random.choice(np.array([0, highest], dtype))
        out, right = np.ones_like(keys), np.sort(keys[first:][:count])
        sort(keys, out, first, count)
        assert np.array_equal(out[: first + count], np.append(np.ones(first, dtype), right))
        sort(keys, keys, first, count)
        assert np.array_equal(keys[first:][:count], right)
