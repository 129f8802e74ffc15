import numpy as np
import pytest

import daqmill
from daqmill.components import histograms, quantities
from daqmill.components.histograms import filling
from daqmill.errors import ConfigError
from daqmill.launch.check import preflight
from tests.components.chain import GAP, chain, configure, hits

MATRIX = {"bins": 3, "range": [0, 3]}


def counted(run, result, folder):
    sink = histograms.HistogramSink(run.config.histograms, folder, None)
    for batch in result.batches:
        sink.write(sink.prepare(batch))
    return sink.counts["h"][1:-1, 1:-1].tolist()


def skipped(result):
    return result.counts.histogram("h").skipped


@pytest.mark.parametrize("at_once", [1, 1000])
def test_the_hits_of_two_sources_are_counted_in_all_pairs(tmp_path, monkeypatch, at_once):
    monkeypatch.setattr(quantities, "_PAIRS_AT_ONCE", at_once)
    matrix = MATRIX | {"x": "left.energy", "y": "right.energy"}
    run = chain(tmp_path, unfolders=GAP, histograms={"h": matrix})
    result = run(hits([0, 1, 50], energy=[0, 1, 2]), hits([2, 3, 4, 90], energy=[2, 0, 2, 1]))
    assert counted(run, result, tmp_path) == [[1, 0, 2], [1, 0, 2], [0, 0, 0]]


@pytest.mark.parametrize("y", ["left.channel", "timeslice.hits.channel"])
def test_fields_of_the_sources_that_cannot_pair_up_are_refused_before_the_run(tmp_path, y):
    config = configure(
        tmp_path, unfolders=GAP, histograms={"h": MATRIX | {"x": "hits.energy", "y": y}}
    )
    with pytest.raises(ConfigError, match=r"histograms\.h: .*pair"):
        preflight.check(config)


@pytest.mark.parametrize("cuts", [[], [100, 200]])
def test_only_the_events_that_do_not_pair_up_are_skipped(tmp_path, cuts):
    run = chain(
        tmp_path,
        "def strong(hits): return hits[hits.energy > 0]",
        unfolders=GAP,
        factories={"strong": {"use": "strong"}},
        histograms={"h": MATRIX | {"x": "hits.energy", "y": "strong.energy"}},
    )
    result = run(hits([0, 1, 100, 101, 200], energy=[1, 2, 0, 1, 2]), hits([]), cuts=cuts)
    assert counted(run, result, tmp_path) == [[0, 0, 0], [0, 1, 0], [0, 0, 2]]
    assert skipped(result) == {filling.UNPAIRED: 1}


@pytest.mark.parametrize(
    ("values", "x", "reason"),
    [
        ("hits", "f.enrgy", "did you mean 'energy'"),
        ("hits", "f", "has several fields"),
        ('["a"] * len(hits)', "f", "is text"),
        ("np.ones(len(hits)) * 1j", "f", "not real numbers"),
        ('np.zeros(len(hits), "M8[s]")', "f", "not real numbers"),
    ],
)
def test_values_that_cannot_be_counted_are_skipped_with_the_reason(tmp_path, values, x, reason):
    run = chain(
        tmp_path,
        f"def f(hits): return {values}",
        unfolders=GAP,
        factories={"f": {"use": "f"}},
        histograms={"h": MATRIX | {"x": x}},
    )
    result = run(hits([0, 50]), hits([]))
    [(text, count)] = skipped(result).items()
    assert (reason in text, count, result.column("key")) == (True, 2, [0, 50])


@pytest.mark.parametrize(
    ("body", "lacking", "cause"),
    [
        ("keys.key[:] + (1 // (50 not in keys.key))", 1, "ZeroDivisionError, user.py, line 7"),
        ("keys.enrgy", 120, "AttributeError, user.py, line 7"),
        ("keys.key[:1]", 120, "it returned N rows for N events"),
    ],
)
def test_a_factory_that_only_a_plot_needs_costs_no_event(tmp_path, body, lacking, cause):
    result = chain(
        tmp_path,
        f"def f(keys): return {body}",
        unfolders=GAP,
        factories={"f": {"use": "f"}},
        histograms={"h": MATRIX | {"x": "f"}},
        outputs={"raw": {"format": "arrow", "collections": ["hits"]}},
    )(hits(np.arange(120) * 50), hits([]))
    assert (len(result.column("key")), result.asides) == (120, [])
    assert skipped(result) == {f"f failed ({cause})": lacking}


def test_no_histogram_ends_a_run(tmp_path):
    (tmp_path / "user.py").write_text("def first(fragments): return fragments.id[:, :0]")
    extremes = {"tiny": [0, 5e-324], "narrow": [1, np.nextafter(1, 2)], "wide": [0, 1.7e308]}
    plots = {name: {"x": "keys.key", "range": [*map(float, r)]} for name, r in extremes.items()}
    run = daqmill.run(
        {
            "output": tmp_path,
            "build": {"by": "number"},
            "sources": {"a": {"format": "simulator", "events": 20}},
            "factories": {"none": {"use": f"{tmp_path}/user.py:first"}},
            "histograms": plots | {"h": MATRIX | {"x": "fragments.id", "y": "none"}},
            "outputs": {"events": {"format": "arrow"}},
        }
    )
    assert (run.summary["status"], len(run.events)) == ("complete", 20)
    assert run.summary["warnings"] == [f"histograms.h lacks 20 events: {filling.UNPAIRED}"]
