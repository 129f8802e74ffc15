"""Parameters that change at a key give the same events however the run is cut."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import daqmill
from daqmill.components.execution.per_event.compiled_loop import CompiledLoop
from daqmill.errors import ConfigError
from tests.components.chain import CUTS, GAP, LENGTHS, chain, fragments, hits, output, times
from tools.harness.stack import USER_CODE, experiment

CODE = """
@daqmill.factory
def scaled(keys, *, gain: int = 1, offset: int = 0):
    return keys.key * gain + offset

@daqmill.factory(reach="40 ps")
def around(scaled):
    return ak.sum(scaled, axis=1)

@daqmill.factory(compiled=True)
def quick(keys, *, gain: float = 1.0) -> float:
    return keys.key * gain

@daqmill.factory
class Built:
    def __init__(self, gain: int = 1):
        self.square = gain * gain
    def __call__(self, keys):
        return keys.key * self.square

@daqmill.factory
def picky(keys, *, hates: int = -1):
    if ak.any(keys.key == hates):
        raise ValueError
    return keys.key

@daqmill.trigger
def always(keys):
    return keys.key == keys.key

@daqmill.trigger(reach=lambda window, least: window)
def lonely(keys, *, window: int = 5, least: int = 0):
    return keys.key >= least

@daqmill.unfolder(outputs="part")
def halves(keys):
    both = ak.Array([[0, 1]] * len(keys))
    return {"part": both, "key": both}

@daqmill.factory
def label(part, *, text: int = 0):
    return part * 0 + text

@daqmill.processor
class Counting:
    def __init__(self, step: int = 1): ...
    def parallel(self, keys): return keys.key
    def ordered(self, results, keys): ...
"""
NUMBERS = fragments(range(10), range(10))


def at(key, *settings):
    return {"key": key, "settings": list(settings)}


def by_number(folder, *changes, **tables):
    return chain(folder, CODE, by="number", sources=["a"], changes=list(changes), **tables)


@settings(max_examples=25, deadline=None)
@given(times(), LENGTHS, CUTS, st.integers(-50, 400), st.integers(-50, 400))
def test_each_event_and_each_neighbour_has_the_values_of_its_own_key(
    tmp_path_factory, found, length, cuts, one, other
):
    changes = [at(one, "factories.scaled.gain=3"), at(other, "factories.scaled.offset=7")]
    factories = {"scaled": {"use": "scaled"}, "around": {"use": "around"}}
    tables = {"unfolders": GAP, "factories": factories, "changes": changes}
    folder = tmp_path_factory.getbasetemp()
    result = chain(folder, CODE, timeslice=length, sources=["a"], **tables)(hits(found), cuts=cuts)
    true = {
        key: key * (3 if key >= one else 1) + 7 * (key >= other) for key in result.column("key")
    }
    assert result.column("scaled") == list(true.values())
    sums = [sum(value for near, value in true.items() if abs(near - key) <= 40) for key in true]
    assert result.column("around") == sums


def test_a_class_is_constructed_again_and_compiled_code_is_not_compiled_again(
    tmp_path, monkeypatch
):
    compilations, compile_ = [], CompiledLoop._compile
    monkeypatch.setattr(CompiledLoop, "_compile", lambda *a: compilations.append(1) or compile_(*a))
    changes = [
        at(n, f"factories.quick.gain={n}", f"factories.built.gain={n}") for n in range(2, 10)
    ]
    factories = {"quick": {"use": "quick"}, "built": {"use": "Built"}}
    result = by_number(tmp_path, *changes, factories=factories)(NUMBERS, cuts=[5], sent=True)
    assert result.column("quick") == [n**2 for n in range(10)]
    assert result.column("built") == [n**3 for n in range(10)]
    assert len(compilations) == 1


def test_the_event_that_fails_after_a_change_is_the_one_set_aside(tmp_path):
    change = at(4, "factories.picky.hates=7")
    result = by_number(tmp_path, change, factories={"picky": {"use": "picky"}})(NUMBERS)
    assert result.column("picky") == [0, 1, 2, 3, 4, 5, 6, 8, 9]
    assert [aside.data.key.tolist() for aside in result.asides] == [[7]]


def test_a_prescale_keeps_the_events_that_it_would_keep_in_a_whole_run(tmp_path):
    many, trigger = fragments(range(200), range(200)), {"use": "always"}
    changed = by_number(tmp_path, at(100, "triggers.t.prescale=4"), triggers={"t": trigger})(many)
    whole = by_number(tmp_path, triggers={"t": trigger | {"prescale": 4}})(many).column("key")
    assert changed.column("key") == [*range(100), *(key for key in whole if key >= 100)]


def test_a_subevent_goes_by_the_key_of_its_event(tmp_path):
    result = by_number(
        tmp_path,
        at(6, "factories.label.text=1"),
        unfolders={"halves": {"use": "halves", "parent": "event", "child": "half"}},
        factories={"label": {"use": "label", "level": "half"}},
        outputs=output("half"),
    )(NUMBERS)
    assert result.column("label", "half") == [0] * 12 + [1] * 8


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("unfolders.events.gap=20ps", "reach"),
        ("triggers.lonely.window=6", "reach"),
        ("triggers.lonely.reach=6ps", "planned"),
        ("triggers.lonely.use=os:system", "planned"),
        ("triggers.lonely.prescale=0", "greater"),
        ("triggers.lonely.least=many", "integer"),
        ("processors.counting.step=2", "processor"),
        ("factories.per_run.gain=2", "intervals"),
        ("factories.per_slice.gain=2", "build.timeslice"),
        ("factories.per_slise.gain=2", "'factories.per_slice'"),
        ("sources.left.offset=1ns", "only the parameters"),
    ],
)
def test_what_cannot_change_is_refused_with_its_key_and_the_reason(tmp_path, setting, cause):
    levels = {"per_run": "run", "per_slice": "timeslice"}
    with pytest.raises(ConfigError, match=f"{setting.partition('=')[0]}: .*{cause}"):
        chain(
            tmp_path,
            CODE,
            unfolders=GAP,
            factories={name: {"use": "scaled", "level": level} for name, level in levels.items()},
            triggers={"lonely": {"use": "lonely"}},
            processors={"counting": {"use": "Counting"}},
            changes=[at("150 ps", setting)],
        )


def test_a_sandbox_applies_the_changes_that_its_slice_carries(tmp_path):
    """The value that arrives with the change makes one event end its process."""
    tables = experiment("number", events=40)
    tables["factories"]["marked"] = {"use": f"{USER_CODE}:marked"}
    tables["factories"]["faulty"] = {"use": f"{USER_CODE}:faulty", "how": "none", "at": 30}
    tables["outputs"]["events"]["select"] = "all"
    tables["changes"] = [at(20, "factories.faulty.how=exit", "factories.marked.mark=1")]
    run = daqmill.run(tables | {"output": tmp_path})
    assert [aside["data"]["key"] for aside in run.set_aside] == [30]
    assert run.events.marked.tolist() == (run.events.key >= 20).tolist()
