import numpy as np
import pytest
from hypothesis import given, settings

from daqmill.errors import ConfigError, RunError
from daqmill.rows import PHYSICS, Kind
from tests.components.chain import CUTS, GAP, LENGTHS, chain, fragments, hits, output, times

PAIR = "def pair(left, right): return (ak.num(left) > 0) & (ak.num(right) > 0)\n"
NUMBERED = {"by": "number", "sources": ["left"]}


def test_inputs_are_collections_or_sources_with_unsigned_numbers_widened(tmp_path):
    code = PAIR + "def above(hits, *, pedestal: int = 0): return hits.energy - pedestal"
    result = chain(
        tmp_path,
        code,
        unfolders=GAP,
        factories={"above": {"use": "above", "pedestal": 50}},
        triggers={"pair": {"use": "pair"}},
    )(hits([0, 60, 200]), hits([62, 300]))
    assert (result.column("above"), result.column("entry")) == ([[11, 13]], [1])
    assert result.counts.trigger("pair").fired == result.counts.component("above").events == 1
    assert result.counts.level("event").rejected == 3
    assert result.counts.component("above").seconds > 0


def test_words_stay_uint32_and_other_kinds_bypass_components(tmp_path):
    code = """
    def word(fragments):
        assert str(fragments.words.type).endswith("uint32")
        return fragments.words[:, 0, 0]
    def odd(word): return word % 2 == 1
    def ids(left): return left.id
    """
    run = chain(
        tmp_path,
        code,
        **NUMBERED,
        factories={"word": {"use": "word"}, "ids": {"use": "ids"}},
        triggers={"odd": {"use": "odd"}},
    )
    result = run(fragments([1, 2, 3, 4], [8, 5, 6, 8], [Kind.BEGIN_OF_RUN, PHYSICS, PHYSICS, 3]))
    assert result.column("key") == [1, 2, 4]
    assert (result.column("word"), result.column("ids")) == ([None, 5, None], [[], [0], []])
    assert [stage.description for stage in run.plan.stages] == ["build events, word, odd", "ids"]


def test_a_factory_runs_only_on_the_events_that_something_needs_it_for(tmp_path):
    outputs = {
        "raw": {"format": "arrow", "select": "all", "collections": ["hits"]},
        "pairs": {"format": "arrow", "select": "pair", "collections": ["second"]},
    }
    result = chain(
        tmp_path,
        PAIR + "def second(hits): return hits.time[:, 1]\ndef unused(hits): raise ValueError",
        unfolders=GAP,
        factories={"second": {"use": "second"}, "unused": {"use": "unused"}},
        triggers={"pair": {"use": "pair"}},
        outputs=outputs,
    )(hits([0, 60]), hits([62]))
    assert result.column("second") == [None, 62]
    assert not result.asides


def test_prescales_keep_their_share_independently(tmp_path):
    always = {"use": "multiplicity", "at_least": 0, "prescale": 4}
    run = chain(tmp_path, unfolders=GAP, triggers={"a": always, "b": always})
    counts = run(hits(np.arange(8000) * 64), hits([])).counts
    assert counts.trigger("a").fired == 8000
    assert counts.trigger("a").prescaled == pytest.approx(2000, rel=0.08)
    assert counts.level("event").accepted == pytest.approx(3500, rel=0.05)


def test_children_of_a_rejected_parent_are_rejected_and_keep_their_entries(tmp_path):
    triggers = {"busy": {"use": "multiplicity", "level": "timeslice"}}
    result = chain(tmp_path, unfolders=GAP, triggers=triggers)(hits([0, 120, 150]), hits([290]))
    assert (result.column("entry"), result.counts.level("event").rejected) == ([1, 2], 2)


def test_a_trigger_on_a_fold_rejects_the_children_too(tmp_path):
    result = chain(
        tmp_path,
        "def busy(totals): return totals.events > 1",
        unfolders=GAP,
        folders={"totals": {"use": "sum"}},
        triggers={"busy": {"use": "busy", "level": "timeslice"}},
    )(hits([0, 1, 120, 150]), hits([]))
    assert result.column("key") == [120, 150]


def test_an_event_that_breaks_a_factory_is_set_aside_once_with_its_children(tmp_path):
    code = """
    def fussy(hits, parts):
        assert not ak.any(hits.time == 60), "no sixty"
        return ak.num(hits)
    """
    result = chain(
        tmp_path,
        code,
        unfolders=GAP | {"cut": {"use": "chunks", "parent": "event", "child": "task", "size": 1}},
        folders={"parts": {"use": "sum", "child": "task"}},
        factories={"fussy": {"use": "fussy", "reach": "1 ps"}},
    )(hits([0, 60, 62, 110]), hits([]), cuts=[100], sent=True)
    assert result.column("entry") == [0, 2]
    (aside,) = result.asides
    assert (aside.cause, aside.origin, aside.data.key.to_list()) == ("failed", "fussy", [60])
    assert aside.data.hits.time.to_list() == [[60, 62]]
    assert "AssertionError: no sixty" in aside.detail
    assert (result.counts.level("event").failed, result.counts.level("task").failed) == (1, 2)


def test_a_failed_timeslice_saves_the_hits_that_its_events_took_from_the_next(tmp_path):
    result = chain(
        tmp_path,
        "def fussy(keys):\n    assert not ak.any(keys.key == 98)\n    return ak.num(keys)",
        unfolders=GAP,
        folders={"fussy": {"use": "fussy"}},
        outputs=output("timeslice") | output("event"),
    )(hits([98, 102, 150]), hits([]))
    assert result.times() == [[150]]
    assert [aside.data.hits.time.to_list() for aside in result.asides] == [[[98]], [[98, 102]]]


@pytest.mark.parametrize(
    ("table", "body", "message"),
    [
        ("factories", "ak.flatten(hits)", "factories.f: .*3 rows for 2 events"),
        ("factories", "len(hits)", "per_event=True"),
        ("factories", "hits.enrgy", "^f failed on 100 "),
        ("triggers", "hits.energy > 3", "triggers.f: .*True or False"),
    ],
)
def test_code_that_is_wrong_for_all_events_fails_the_run(tmp_path, table, body, message):
    run = chain(
        tmp_path, f"def f(hits): return {body}", unfolders=GAP, **{table: {"f": {"use": "f"}}}
    )
    with pytest.raises(RunError, match=message):
        run(hits(np.arange(120) * 50 if "100" in message else [0, 1, 50]), hits([]))


def test_one_factory_serves_two_levels_and_parent_data_is_read_only(tmp_path):
    code = """
    def total(hits, *, scale: float = 1): return ak.sum(hits.energy, axis=1) * scale
    @daqmill.factory(outputs=("share", "writable"))
    def share(total, whole, near, absent=None):
        writable = near.layout.content["energy"].data.flags.writeable
        return total / whole, np.full(len(total), writable or absent is not None)
    """
    result = chain(
        tmp_path,
        code,
        unfolders=GAP,
        factories={
            "total": {"use": "total"},
            "half": {"use": "total", "level": "timeslice", "scale": 0.5, "outputs": ["total"]},
            "both": {
                "use": "share",
                "inputs": {"whole": "timeslice.total", "near": "timeslice.hits"},
            },
        },
    )(hits([0, 50, 200], energy=[1, 3, 5]), hits([]), sent=True)
    assert result.column("share") == [0.5, 1.5, 2]
    assert result.column("writable") == [False] * 3


def test_resources_are_shared_and_those_that_take_the_run_follow_it(tmp_path):
    code = """
    made = []
    def geometry(*, length: float): return made.append("geometry") or length
    def gain(run): return made.append(run) or 10 * run
    @daqmill.factory(per_event=True)
    def offset(gain) -> int: return gain + 1
    class Scaled:
        def __init__(self, shift: int): self.shift = shift
        def __call__(self, keys, geometry, gain, offset):
            return [[geometry + gain + self.shift + o, len(made)] for o in offset]
    """
    run = chain(
        tmp_path,
        code,
        unfolders=GAP,
        resources={"geometry": {"use": "geometry", "length": 0.5}, "gain": {"use": "gain"}},
        factories={
            "offset": {"use": "offset", "level": "run"},
            "scaled": {"use": "Scaled", "shift": 100, "inputs": {"offset": "run.offset"}},
        },
    )
    rows = hits([0, 500]), hits([])
    assert run(*rows, cuts=[200]).column("scaled") == [[121.5, 2]] * 2
    assert run(*rows, run=2).column("scaled") == [[141.5, 3]] * 2


def test_a_class_that_cannot_start_is_named(tmp_path):
    code = "class Model:\n    def __init__(self): 1 / 0\n    def __call__(self, hits): ..."
    with pytest.raises(RunError, match=r"factories.m failed to start:[\s\S]*ZeroDivision"):
        chain(tmp_path, code, unfolders=GAP, factories={"m": {"use": "Model"}})


UNUSUAL = ["asyncio.CancelledError", "KeyboardInterrupt", "GeneratorExit", "SystemExit"]


@pytest.mark.parametrize("error", UNUSUAL)
def test_any_exception_costs_only_its_event(tmp_path, error):
    code = f"import asyncio\ndef f(keys):\n    if 2 in keys.key: raise {error}\n    return keys.key"
    run = chain(tmp_path, code, **NUMBERED, factories={"f": {"use": "f"}})
    result = run(fragments([1, 2, 3], [0, 0, 0]))
    assert result.column("f") == [1, 3]
    assert error.rpartition(".")[2] in result.asides[0].detail


@pytest.mark.parametrize("error", UNUSUAL)
def test_any_exception_at_import_or_in_a_resource_is_reported(tmp_path, error):
    name, code = error.rpartition(".")[2], "import asyncio\ndef f(gain): ...\n"
    tables = {"factories": {"f": {"use": "f"}}, "resources": {"gain": {"use": "gain"}}}
    code += f"def gain(run): raise {error}\n"
    with pytest.raises(RunError, match=rf"(?s)resources.gain failed to start.*{name}"):
        chain(tmp_path, code, **NUMBERED, **tables)(fragments([1], [0]))
    with pytest.raises(ConfigError, match=rf"user.py, line \d+: {name}$"):
        chain(tmp_path, code + f"raise {error}", **NUMBERED, **tables)


def test_missing_sources_can_be_told_from_empty_ones(tmp_path):
    run = chain(
        tmp_path, "def f(missing): return missing.right", by="number", factories={"f": {"use": "f"}}
    )
    assert run(fragments([1, 2], [0, 0]), fragments([2], [0])).column("f") == [True, False]


@settings(max_examples=40)
@given(times(), LENGTHS, CUTS)
def test_reach_shows_the_siblings_however_the_run_is_cut(tmp_path, left, length, cuts):
    code = """
    def near(hits): return hits.time
    def crowd(size, mine): return ak.sum(size, axis=1) - mine
    def size(hits): return ak.num(hits)
    """
    result = chain(
        tmp_path,
        code,
        timeslice=length,
        unfolders=GAP,
        factories={
            "near": {"use": "near", "level": "timeslice", "reach": "25 ps"},
            "size": {"use": "size"},
            "crowd": {"use": "crowd", "reach": "45 ps", "inputs": {"mine": "own.size"}},
        },
        outputs=output("event") | output("timeslice"),
    )(hits(left), hits([]), cuts=cuts)
    assert result.column("near", "timeslice") == [
        left[(left >= key - 25) & (left < key + length + 25)].tolist()
        for key in result.column("key", "timeslice")
    ]
    key, size = (np.array(result.column(name), np.int64) for name in ("key", "size"))
    assert result.column("crowd") == ((abs(key[:, None] - key) <= 45) @ size - size).tolist()


@settings(max_examples=15)
@given(times(), LENGTHS, CUTS)
def test_random_numbers_follow_the_event_however_the_run_is_cut(tmp_path, left, length, cuts):
    code = "def noise(hits, random): return random.uniform() + random.normal(like=hits)"

    def drawn(length, cuts):
        unfolders = GAP | {"cut": {"use": "chunks", "parent": "event", "child": "task", "size": 2}}
        factories = {"noise": {"use": "noise", "level": "task"}}
        run = chain(
            tmp_path,
            code,
            timeslice=length,
            unfolders=unfolders,
            factories=factories,
            outputs=output("task"),
        )
        return [
            x for task in run(hits(left), hits([]), cuts=cuts).column("noise", "task") for x in task
        ]

    numbers = drawn(length, cuts)
    assert numbers == drawn(10_000, [])
    assert len(set(numbers)) == len(left)
