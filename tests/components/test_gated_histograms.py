"""Histograms with `each`, weights, gates and symmetry, against loops in plain Python."""

import json
from contextlib import nullcontext
from itertools import permutations, product

import numpy as np
import pytest
import uproot

from daqmill.components import histograms, quantities
from daqmill.components.gates import in_polygon
from daqmill.components.histograms import filling
from daqmill.components.planning.fields import check_fields
from daqmill.errors import ConfigError
from daqmill.launch.check import preflight
from daqmill.runs.histograms import committed_counts, committed_histograms
from tests.components.chain import GAP, chain, configure, hits

RANDOM = np.random.default_rng(1)
LEFT, RIGHT = (np.cumsum(RANDOM.integers(1, 30, 150)) for _ in "ab")
SOURCES = [
    hits(times, energy=RANDOM.integers(0, 8, 150), channel=RANDOM.integers(0, 4, 150))
    for times in (LEFT, RIGHT)
]
TRIANGLE = [[-0.25, -0.5], [7.25, -0.5], [-0.25, 7]]
GATES = {
    "low": {"x": "hits.energy", "range": [2, 5]},
    "corner": {"x": "hits.energy", "y": "hits.channel", "polygon": TRIANGLE},
    "both": {"x": "left.energy", "y": "right.energy", "polygon": TRIANGLE},
}
CODE = """
def scaled(hits): return 0.1 * hits.energy - 0.3
def label(hits): return ak.Array([["abcd"[at] for at in event] for event in hits.channel.tolist()])
def share(hits): return 1 / ak.num(hits)
"""
TABLES = {
    "each": {"each": "hits.channel", "values": [2, 0, 1]},
    "named": {"each": "label", "values": ["c", "a"]},
    "weighted": {"weight": "scaled", "y": "hits.channel"},
    "items": {"gate": ["low", "corner"]},
    "events": {"gate": "both"},
    "others": {"coincident": "low"},
    "matrix": {"symmetric": True, "weight": "scaled", "gate": "corner"},
    "triples": {"symmetric": True, "weight": "share", "coincident": "low"},
    "pairs": {"x": "left.energy", "y": "right.energy", "gate": "both", "symmetric": True},
}


def low(hit):
    return 2 <= hit["energy"] < 5


def corner(hit):
    return hit["energy"] + hit["channel"] < 7


def inside_both(event):
    left, right = ([hit["energy"] for hit in event if hit["source"] == at] for at in (0, 1))
    return [(a, b) for a, b in product(left, right) if a + b < 7]


def entries(event):
    """The name, the bin and the weight of every entry that an event should give."""
    for hit in event:
        energy = hit["energy"]
        yield f"each_{hit['channel']}", energy, 1
        yield f"named_{'abcd'[hit['channel']]}", energy, 1
        yield "weighted", (energy, hit["channel"]), 0.1 * energy - 0.3
        yield "items", energy, low(hit) and corner(hit)
        yield "events", energy, bool(inside_both(event))
        yield "others", energy, any(low(other) for other in event if other is not hit)
    for a, b in permutations(event, 2):
        place = a["energy"], b["energy"]
        weight = (0.1 * a["energy"] - 0.3) * (0.1 * b["energy"] - 0.3)
        yield "matrix", place, weight * (corner(a) and corner(b))
        yield "triples", place, any(low(c) for c in event if c is not a and c is not b) / len(event)
    for a, b in inside_both(event):
        yield from (("pairs", place, 1) for place in ((a, b), (b, a)))


def committed(sections, folder, batches, stop_after=None):
    """Commit each slice with a new sink, after one that died before its commit."""
    state = None
    for at, batch in enumerate(batches):
        for _ in "died", "committed":
            sink = histograms.HistogramSink(sections, folder, state)
            sink.write(sink.prepare(batch))
            fresh = json.loads(json.dumps(sink.sync()))
            sink.close()
        state = fresh
        if at == stop_after:
            sink.finish()
            state = sink.sync()
    return sink, state


def test_all_kinds_of_histogram_are_exact_at_any_cuts_and_after_restarts(tmp_path, monkeypatch):
    monkeypatch.setattr(quantities, "_PAIRS_AT_ONCE", 50)
    monkeypatch.setattr(histograms.sink, "_LEAST_LOG_BYTES", 100)
    common = {"x": "hits.energy", "bins": 8, "range": [0, 8], "select": "all"}
    run = chain(
        tmp_path,
        CODE,
        unfolders=GAP,
        gates=GATES,
        factories={name: {"use": name} for name in ("scaled", "label", "share")},
        triggers={"both": {"use": "gate", "gate": "both"}},
        histograms={name: common | table for name, table in TABLES.items()},
        outputs={"events": {"format": "arrow", "select": "all"}},
    )
    sections, whole = run.config.histograms, run(*SOURCES)
    events = whole.column("hits")
    assert whole.column("accepted") == [bool(inside_both(event)) for event in events]
    unlisted = sum(any(hit["channel"] == 3 for hit in event) for event in events)
    skipped = {name: counts.skipped for name, counts in whole.counts.histograms.items()}
    assert skipped.pop("named")[filling.UNLISTED] > unlisted
    assert skipped == {"each": {filling.UNLISTED: unlisted}}

    (tmp_path / "whole").mkdir()
    at_once, _ = committed(sections, tmp_path / "whole", whole.batches)
    batches = run(*SOURCES, cuts=range(0, 2000, 400), sent=True).batches
    sink, state = committed(sections, tmp_path, batches, stop_after=1)
    logged = committed_histograms(sections, tmp_path, state)
    sink.finish()
    saved = committed_histograms(sections, tmp_path, sink.sync())
    assert saved.keys() == {"each_0", "each_1", "each_2", "named_a", "named_c", *TABLES} - {
        "each",
        "named",
    }
    for name, counts in committed_counts(sections, tmp_path, sink.sync()).items():
        sums, squares = np.zeros((2, *saved[name].shape))
        for _, place, weight in (e for event in events for e in entries(event) if e[0] == name):
            sums[place] += weight
            squares[place] += weight**2
        assert sums.any() and np.array_equal(counts, at_once.counts[name]), name
        for found in logged[name], saved[name]:
            assert np.allclose(found.values(), sums), name
            assert np.allclose(found.variances(), squares), name
        bins, contents = sink.filled()[name]
        assert np.array_equal(bins[contents != 0], np.flatnonzero(counts))
    with uproot.open(tmp_path / "histograms.root") as file:
        items = file["items"]
        mean = np.average(np.arange(8) + 0.5, weights=items.values())
        assert items.member("fTsumwx") / items.member("fTsumw") == pytest.approx(mean)


def test_the_log_of_a_large_matrix_grows_with_its_entries_alone(tmp_path):
    matrix = {"x": "hits.energy", "symmetric": True, "bins": 8192, "range": [0, 8192]}
    run = chain(tmp_path, unfolders=GAP, histograms={"h": matrix})
    batches = run(hits([0, 1, 500, 501], energy=[5, 8191, 5, 8191]), hits([]), cuts=[200]).batches
    sink, state = committed(run.config.histograms, tmp_path, batches)
    assert state["bytes"] == 4 * 16
    bins, contents = sink.filled()["h"]
    assert (bins.tolist(), contents.tolist()) == ([6 * 8194 + 8192, 8192 * 8194 + 6], [2, 2])


def test_a_concave_polygon_holds_the_points_that_it_winds_around():
    corners = np.array([0, 10, 10 + 10j, 5 + 2j, 10j])
    points = RANDOM.uniform(-1, 11, 2000) + 1j * RANDOM.uniform(-1, 11, 2000)
    rays = corners - points[:, None]
    winding = np.angle(np.roll(rays, 1, axis=1) / rays).sum(axis=1)
    found = in_polygon(points.real, points.imag, corners.real, corners.imag)
    assert np.array_equal(found, abs(winding) > np.pi)
    x, y = np.array([[0, 1], [1, 0], [2, 1], [1, 2], [np.nan, 1], [1, np.nan]]).T
    square = np.array([[0, 2, 2, 0], [0, 0, 2, 2]], float)
    assert in_polygon(x, y, *square).tolist() == [True, True, False, False, False, False]


@pytest.mark.parametrize(
    ("table", "problem"),
    [
        ({"gate": "lov"}, "no gate 'lov'.*'low'"),
        ({"gate": "typo"}, "gates.typo.x: .*'enrgy'"),
        ({"each": "hits.channel"}, "`values`"),
        ({"weight": "left.energy"}, "pair up"),
        ({"coincident": "both"}, "coincident: .*`gate`"),
        ({"symmetric": True, "bins": [4, 8]}, "same `bins`"),
        ({"symmetric": True, "bins": 8192, "weight": "hits.energy"}, "35,000,000 bins"),
    ],
)
def test_a_table_that_cannot_work_is_refused_before_the_run(tmp_path, table, problem):
    gates = GATES | {"typo": {"x": "hits.enrgy", "range": [0, 1]}}
    tables = {"h": {"x": "hits.energy", "range": [0, 8]} | table}
    with pytest.raises(ConfigError, match=problem):
        preflight.check(configure(tmp_path, unfolders=GAP, gates=gates, histograms=tables))


@pytest.mark.parametrize(
    ("x", "by", "problem"),
    [
        ("added.sise", "channel", "histograms.h.x: .*'sise'.*'size'"),
        ("added.size", "chanel", "factories.added.by: .*'chanel'.*'channel'"),
        ("added.cfd", "channel", "no field 'cfd'"),
        ("added.short", "baseline", None),
    ],
)
def test_fields_are_checked_through_the_built_in_factories(tmp_path, x, by, problem):
    factories = {
        "shaped": {"use": "pulses", "field": "energy", "baseline": 1, "rise": 1}
        | {"charges": {"short": [0, 1]}},
        "calibrated": {"use": "linear", "inputs": "shaped"},
        "added": {"use": "sum_by", "inputs": "calibrated", "by": by},
    }
    tables = {"h": {"x": x, "range": [0, 8]}}
    run = chain(tmp_path, unfolders=GAP, factories=factories, histograms=tables)
    with pytest.raises(ConfigError, match=problem) if problem else nullcontext():
        check_fields(run.plan.graph)
