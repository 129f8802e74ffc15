"""The kernels of sorting and building, against plain Python."""

from math import floor

import numpy as np
from daqmill.services.seb.sorter import Sorter
from hypothesis import given
from hypothesis import strategies as st

from daqmill.building.order import cells, merge, stable_order
from daqmill.errors import RunError
from daqmill.rows import END, Kind
from daqmill.sources.counter import Counter
from daqmill.sources.source import Chunk
from tests.simulation.scripted import Readout, configure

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


@given(
    st.integers(0, 2**40),
    st.lists(st.lists(st.integers(0, 100), max_size=9), max_size=9),
    st.sampled_from([8, 16, 64]),
    st.sampled_from(["3 ps", "125/64 ps", "25/96 ps"]),
)
def test_rising_counters_are_unwrapped_and_scaled_exactly(
    tmp_path_factory, first, steps, bits, tick
):
    config = configure(tmp_path_factory.getbasetemp(), "time", {"a": {"bits": bits, "tick": tick}})
    source, counter, value = config.sources["a"], Counter(config, "a"), first
    counter.start(first, floor(first * source.tick), 2**99)
    for chunk in steps:
        values = [value := value + step for step in chunk]
        key, verdict, ordered = counter.keys(source.rows([Readout(v % 2**bits) for v in values]), 0)
        assert key.tolist() == [floor(v * source.tick) for v in values]
        assert (verdict, ordered, counter.top) == (None, True, floor(value * source.tick))


@given(st.lists(keys).map(sorted), st.sampled_from([1, 7, 10**17]))
def test_cells_are_those_that_hold_a_key(values, grid):
    starts, offsets = cells(np.array(values, np.int64), grid)
    expected = [value // grid * grid for value in values]
    assert np.repeat(starts, np.diff(offsets)).tolist() == expected
    assert starts.tolist() == sorted(set(expected))


readouts = st.builds(
    Readout,
    st.one_of(st.integers(0, 300), st.integers(-(2**63), 2**63 - 1)),
    st.sampled_from([(), ((1,),), ((1,), (2, 3))]),
    st.sampled_from([Kind.PHYSICS] * 4 + [Kind.SCALER]),
)


@given(
    st.sampled_from(["number", "time"]),
    st.sampled_from([8, 32, 64]),
    st.sampled_from([None, 0]),
    st.lists(st.lists(readouts, max_size=12), max_size=12),
)
def test_fuzz_whatever_the_keys_each_row_is_sorted_or_set_aside(
    tmp_path_factory, by, bits, disorder, chunks
):
    keys = {"bits": bits, "disorder": disorder, "buffer": "8 kB", "tick": "125/64 ps"}
    config = configure(tmp_path_factory.getbasetemp(), by, {"a": keys})
    sorter, watermark, placed = Sorter(config, "a", None), -END, 0
    sorter.counter.start_at(0)
    for index, chunk in enumerate([*chunks, []]):
        try:
            step = sorter.feed(Chunk(config.sources["a"].rows(chunk), index, index == len(chunks)))
        except RunError:
            assert disorder is None and 8 * sorter.counter.worst > sorter.counter.turn
            return
        for run in step.runs:
            assert watermark <= run.key[0] <= run.key[-1] < END
            assert run.key.tolist() == sorted(run.key.tolist())
        placed += sum(map(len, step.runs)) + sum(len(aside.data) for aside in step.asides)
        assert placed + step.undecided == step.report["read"]
        assert step.watermark >= watermark
        watermark = step.watermark
    assert (step.undecided, watermark) == (0, END)
