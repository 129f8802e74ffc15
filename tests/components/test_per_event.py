from collections.abc import Iterator
from typing import NamedTuple

import awkward as ak
import numpy as np
import pytest

import daqmill
from daqmill.errors import ConfigError, RunError
from tests.components.chain import GAP, chain, hits

EVENTS = ak.zip({"energy": ak.values_astype([[5, 30], [], list(range(20, 60))], np.uint16)})
STYLES = pytest.mark.parametrize("style", [{"per_event": True}, {"compiled": True}], ids=str)


class Hit(NamedTuple):
    place: np.int32
    excess: float


@STYLES
def test_a_generator_gives_a_list_of_records_for_each_event(style):
    @daqmill.factory(**style)
    def strong(hits, *, threshold: int = 10, gains: list[float]) -> Iterator[Hit]:
        for place, hit in enumerate(hits):
            if hit.energy - threshold > 0:
                yield Hit(place, (hit.energy - threshold) * gains[0])

    found = daqmill.call(strong, hits=EVENTS, gains=[0.5])
    assert str(found.type) == "3 * var * {place: int32, excess: float64}"
    assert found.excess.to_list() == [[10], [], [x / 2 for x in range(10, 50)]]
    assert daqmill.call(strong, hits=EVENTS[:0], gains=[1]).type.content == found.type.content


@STYLES
def test_a_tuple_gives_several_outputs_and_random_draws_what_a_batch_draws(style):
    @daqmill.factory(**style, outputs=("size", "noise"))
    def one(hits, random) -> tuple[int, float]:
        return len(hits), random.uniform() + random.normal(1.0, 2.0)

    found = daqmill.call(one, hits=EVENTS)
    batch = daqmill.call(lambda hits, random: random.uniform() + random.normal(1, 2), hits=EVENTS)
    assert found["size"].to_list() == [2, 0, 40]
    assert found["noise"].to_list() == pytest.approx(batch.to_list())


@STYLES
def test_a_float_is_not_cut_off_to_fit_an_integer(style):
    @daqmill.factory(**style)
    def scaled(hits) -> Iterator[Hit]:
        for hit in hits:
            yield Hit(hit.energy * 0.7, 0)

    with pytest.raises(RunError, match=r"place .*integer"):
        daqmill.call(scaled, hits=EVENTS)


@STYLES
def test_an_integer_is_not_wrapped_to_fit_its_type(style):
    @daqmill.factory(**style)
    def scaled(hits, *, gain: int) -> Iterator[np.uint8]:
        for hit in hits:
            yield np.int64(hit.energy) * gain

    assert ak.max(daqmill.call(scaled, hits=EVENTS, gain=4)) == 236
    with pytest.raises(OverflowError):
        daqmill.call(scaled, hits=EVENTS, gain=5)


def test_batch_random_numbers_have_the_right_moments():
    events = np.zeros(20_000)
    normal = daqmill.call(lambda x, random: random.normal(3, 2), x=events)
    uniform = daqmill.call(lambda x, random: random.uniform(1, 2), x=events)
    assert (np.mean(normal), np.std(normal)) == pytest.approx((3, 2), abs=0.05)
    assert (np.mean(uniform), np.var(uniform)) == pytest.approx((1.5, 1 / 12), abs=0.01)


def test_plain_python_needs_no_annotation():
    selected = daqmill.factory(per_event=True)(lambda hits: hits[hits.energy < 21])
    assert daqmill.call(selected, hits=EVENTS).energy.to_list() == [[5], [], [20]]
    summary = daqmill.factory(per_event=True)(lambda hits: {"n": len(hits)} if len(hits) else None)
    assert daqmill.call(summary, hits=EVENTS).to_list() == [{"n": 2}, None, {"n": 40}]


def test_compiled_unfolders_triggers_and_folders_run_and_a_bad_index_costs_one_event(tmp_path):
    code = """
    @daqmill.unfolder(compiled=True)
    def pairs(hits):
        for start in range(0, len(hits), 2):
            yield start, start + 2
    @daqmill.trigger(compiled=True)
    def close(hits): return hits[1].time - hits[0].time < 5
    @daqmill.folder(compiled=True)
    def last(hits) -> int: return hits[-1][0].time if len(hits) else -1
    """
    result = chain(
        tmp_path,
        code,
        unfolders={"events": {"use": "pairs"}},
        triggers={"close": {"use": "close"}},
        folders={"last": {"use": "last"}},
        outputs={"t": {"format": "arrow", "level": "timeslice", "select": "all"}},
    )(hits([0, 1, 7, 8, 20, 30, 40, 100, 150]), hits([]))
    assert result.column("last", "timeslice") == [7, -1]
    assert [aside.data.key.to_list() for aside in result.asides] == [[40]]


def test_what_numba_cannot_compile_fails_at_once(tmp_path):
    code = "@daqmill.factory(compiled=True)\ndef f(hits) -> int: return hits[0].enrgy"
    run = chain(tmp_path, code, unfolders=GAP, factories={"f": {"use": "f"}})
    with pytest.raises(RunError, match=r"factories.f: Numba[\s\S]*enrgy"):
        run(hits([0]), hits([]))


def test_a_result_that_another_component_reads_must_have_a_type_even_without_events(tmp_path):
    code = """
    @daqmill.factory(per_event=True)
    def vague(hits): return [{"channel": 1, "energy": 2} for hit in hits if hit.time]
    @daqmill.factory(per_event=True)
    def typed(hits) -> ak.Array: return hits[hits.time > 0]
    """

    def started(use):
        factories = {"f": {"use": use}, "c": {"use": "clusters", "inputs": ["f"]}}
        return chain(tmp_path, code, unfolders=GAP, factories=factories)

    with pytest.raises(ConfigError, match=r"factories.f.use: factories.c "):
        started("vague")
    result = started("typed")(hits([0, 500]), hits([]), cuts=[0, 100, 200])
    assert [len(clusters) for clusters in result.column("c")] == [0, 1]


def test_a_compiled_function_must_say_what_it_returns(tmp_path):
    code = "@daqmill.factory(compiled=True)\ndef f(hits): return 1"
    with pytest.raises(ConfigError, match=r"factories.f.use: .*NamedTuple"):
        chain(tmp_path, code, unfolders=GAP, factories={"f": {"use": "f"}})
