"""Compiled code gives what plain Python gives, although its sorts, yields and inputs differ."""

from collections.abc import Iterator
from typing import NamedTuple

import awkward as ak
import numba
import numpy as np
import pytest

import daqmill
from daqmill.components.execution.per_event.compiled_loop import CompiledLoop
from daqmill.components.execution.per_event.compiler import UserCodeCompiler
from daqmill.components.execution.per_event.results import ResultType
from daqmill.errors import RunError
from tests.components.chain import GAP, chain, hits

compiled = numba.njit(pipeline_class=UserCodeCompiler)


@compiled
def sorted_both_ways(values):
    copy = np.sort(values)
    values.sort()
    return copy


@pytest.mark.parametrize("dtype", ["i1", "u2", "i4", "i8", "u8", "f4", "f8"])
def test_sorts_keep_every_value_and_give_the_order_of_numpy(dtype):
    random, bits = np.random.default_rng(2), f"u{dtype[1]}"
    for count in 0, 1, 16, 17, 3000:
        # Random bits hold NaNs of both signs.
        both = np.frombuffer(random.bytes(16 * count), dtype)[: 2 * count].copy()
        if count > 16 and dtype[0] == "f":
            both[:12:2] = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0]
        before, values = both.copy(), both[::2]
        np.testing.assert_array_equal(sorted_both_ways(values), np.sort(before[::2]))
        np.testing.assert_array_equal(values, np.sort(before[::2]))
        assert sorted(values.view(bits)) == sorted(before[::2].view(bits))
        assert both[1::2].tobytes() == before[1::2].tobytes()
    assert all("quicksort" not in code for code in sorted_both_ways.inspect_llvm().values())


def test_other_things_are_sorted_by_numba():
    @compiled
    def others(table, flags):
        pairs = [(2, 1), (1, 5)]
        pairs.sort()
        falling = [1, 3, 2]
        falling.sort(reverse=True)
        return pairs, falling, np.sort(table), np.sort(flags)

    pairs, falling, table, flags = others(np.array([[2, 1], [4, 3]]), np.array([True, False]))
    assert (pairs, falling) == ([(1, 5), (2, 1)], [3, 2, 1])
    assert (table.tolist(), flags.tolist()) == ([[1, 2], [3, 4]], [False, True])


class Step(NamedTuple):
    size: int
    is_last: bool


def test_lists_of_any_lengths_reach_the_function_whole_and_widened():
    @daqmill.factory(compiled=True)
    def steps(left, right) -> Iterator[Step]:
        for hit in left:
            yield Step(hit.energy - hit.channel, False)
        if len(right) == 0:
            return
        left = right
        yield Step(np.asarray(left.energy).sum() - left[-1].channel, True)

    random, inputs = np.random.default_rng(3), {}
    for name in "left", "right":
        counts = random.poisson(6, 9000)
        counts[1000:4000], counts[random.integers(0, 9000, 4)] = 0, [2047, 2048, 2049, 20_000]
        fields = {f: random.integers(0, 999, counts.sum(), "u2") for f in ("energy", "channel")}
        inputs[name] = ak.unflatten(ak.zip(fields), counts)[5:]
    found = daqmill.call(steps, **inputs)
    left, right = (ak.values_astype(each, np.int64) for each in inputs.values())
    last = ak.sum(right.energy, axis=1) - right.channel[:, -1:]
    assert ak.array_equal(found["size"][~found.is_last], left.energy - left.channel)
    assert ak.array_equal(found["size"][found.is_last], last)


def test_inputs_of_one_type_may_take_turns_at_coming_in_blocks():
    def difference(left, right):
        return left[0].energy - right[0].energy

    loop = CompiledLoop(difference, ResultType(False, (np.dtype(int),)), widen=True)
    end_to_end = ak.zip({"energy": np.arange(5000)[:, None].tolist()})
    picked = end_to_end[np.arange(5000)[::-1]]
    right = 2 * np.arange(5000) - 4999
    assert np.array_equal(loop(5000, {"left": end_to_end, "right": picked}, {}), right)
    assert np.array_equal(loop(5000, {"left": picked, "right": end_to_end}, {}), -right)


def test_the_items_of_sort_come_in_order_and_a_bad_index_costs_one_event(tmp_path):
    code = """
    @daqmill.factory(compiled=True)
    def times(ordered) -> Iterator[int]:
        for hit in ordered:
            yield hit.time
        yield ordered[1].energy - 100
    """
    given = hits([0, 1, 2, 50, 70, 71], energy=[9, 7, 8, 1, 5, 4])
    result = chain(
        tmp_path,
        code,
        unfolders=GAP,
        factories={"ordered": {"use": "sort", "by": "energy"}, "times": {"use": "times"}},
    )(given, hits([]))
    assert result.column("times") == [[1, 2, 0, -92], [71, 70, -95]]


def test_a_try_around_a_yield_does_not_hide_that_the_value_does_not_fit():
    @daqmill.factory(compiled=True)
    def shares(hits) -> Iterator[np.uint8]:
        for hit in hits:
            try:
                yield 600 // hit.energy
            except Exception:
                continue

    assert daqmill.call(shares, hits=[[{"energy": 0}, {"energy": 3}]]).to_list() == [[200]]
    with pytest.raises(OverflowError, match="does not fit"):
        daqmill.call(shares, hits=[[{"energy": 2}]])


def test_a_native_function_gets_unsigned_fields_as_they_are():
    @daqmill.factory(compiled=True, native=True)
    def top_bits(hits) -> Iterator[int]:
        for hit in hits:
            yield hit.pattern >> np.uint64(60)

    given = ak.unflatten(ak.zip({"pattern": np.array([2**64 - 1, 2**60], np.uint64)}), [2])
    assert daqmill.call(top_bits, hits=given).to_list() == [[15, 1]]


def test_a_function_needs_no_arguments():
    @daqmill.factory(compiled=True)
    def one() -> int:
        return 1

    @daqmill.factory(compiled=True)
    def two() -> Iterator[int]:
        yield 1
        yield 2

    assert daqmill.call(one).to_list() == [1]
    assert daqmill.call(two).to_list() == [[1, 2]]


FIELD = "energy"


@numba.njit
def channel_of(hit):
    return hit.channel


def test_fields_are_found_however_they_are_named_and_print_shows_all(capsys):
    @daqmill.factory(compiled=True)
    def named(hits) -> Iterator[int]:
        for hit in hits:
            yield 100 * hit[FIELD] + 10 * channel_of(hit) + hit["gain"]

    @daqmill.factory(compiled=True)
    def counted(hits) -> int:
        return len(hits)

    @daqmill.factory(compiled=True)
    def printed(hits) -> int:
        print(hits[0])
        return hits[0].gain

    given = [[{"unused": 9, "gain": 3, "channel": 2, "energy": 1}]]
    assert daqmill.call(named, hits=given).to_list() == [[123]]
    assert daqmill.call(counted, hits=given).to_list() == [1]
    assert daqmill.call(printed, hits=given).to_list() == [3]
    assert "unused: 9" in capsys.readouterr().out


def test_an_input_cannot_be_sorted_in_place_and_the_message_says_what_to_do():
    @daqmill.factory(compiled=True)
    def lowest(hits, *, table=np.frombuffer(bytes(16), np.int64)) -> int:  # noqa: B008
        table.sort()
        return table[0]

    with pytest.raises(RunError, match=r"read-only.*use np\.sort"):
        daqmill.call(lowest, hits=[[{"energy": 1}]])


def test_the_message_about_a_misspelt_field_lists_all_fields():
    @daqmill.factory(compiled=True)
    def misspelt(hits) -> int:
        return hits[0].enrgy + hits[0].gain

    with pytest.raises(RunError, match=r"no field 'enrgy'.*\['energy', 'gain'\]"):
        daqmill.call(misspelt, hits=[[{"energy": 1, "gain": 2}]])
