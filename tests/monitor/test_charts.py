import re

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import daqmill
from daqmill.components.histograms import picture
from daqmill.config.components import Histogram
from daqmill.monitor import charts
from daqmill.runs.formatting import duration_text, quantity_text
from daqmill.services.tap.history import CountHistory


@pytest.mark.parametrize("bins", [[1], [512], [4096], [100_003], [3, 1000], [127, 64]])
def test_rebinning_keeps_every_count_where_it_was(bins):
    axes = {"x": "a", "y": "b"} if len(bins) == 2 else {"x": "a"}
    section = Histogram(**axes, bins=bins, range=[[-5, n - 5] for n in bins])
    counts = np.random.default_rng(1).integers(0, 9, [n + 2 for n in bins])
    found, inner = picture(section, counts), counts[(slice(1, -1),) * len(bins)]
    centres = np.indices(bins).reshape(len(bins), -1).T - 4.5
    ranges = [axis[1:] for axis in found["axes"]]
    expected, _ = np.histogramdd(centres, found["shape"], ranges, weights=inner.ravel())
    assert found["counts"].tolist() == expected.ravel().tolist()
    assert len(found["counts"]) <= 64 * 64
    for log in False, True:
        (figure,) = charts.histograms({"h": found}, log)
        assert f"{counts.sum():,} entries, {counts.sum() - inner.sum():,} out of range" in figure


@pytest.mark.parametrize(("log", "share"), [(False, 0.01), (True, np.log(20) / np.log(2000))])
def test_bars_are_as_high_as_their_counts(log, share):
    found = picture(Histogram(x="a", bins=3, range=[0, 3]), np.array([0, 10, 1000, 0, 0]))
    (figure,) = charts.histograms({"h": found}, log)
    path = re.search(r'd="([^"]*)" class="bars"', figure)[1]
    low, high, empty, base = map(float, re.findall(r"V([\d.]+)", path))
    assert empty == base
    assert (base - low) / (base - high) == pytest.approx(share, abs=0.002)


@pytest.mark.parametrize("history", [[], [[0, 0, 0]], [[0.001, 5, 0]], [[9e4, 1e12, 1e9]]])
def test_a_run_of_any_length_has_a_rate_chart(history):
    assert not re.search(r"\b(nan|inf)\b", charts.rates(history, "event"))


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=2, max_size=2))
@example([3.0, 3.0])
@example([0.0, 5e-324])
@example([-1e308, 1e308])
@example([1e18, 1e18 + 128])
def test_a_histogram_of_any_range_is_drawn(ends):
    low, high = sorted(ends)
    for shape in [4], [2, 2]:
        axes = [["a", low, high]] * len(shape)
        found = {"axes": axes, "shape": shape, "counts": np.arange(4), "entries": 6}
        (figure,) = charts.histograms({"h": found}, False)
        assert not re.search(r'(d|x|y)="[^"]*(nan|inf)', figure)
        assert 'text-anchor="middle"' in figure.partition(">a</text>")[0].rpartition("<text")[0]


def test_a_long_history_stays_small_and_true_across_restarts():
    history = CountHistory(None, live=True)
    for tick in range(1, 50_001):
        history.add(tick / 2, 50 * tick, 5 * tick)
        history = CountHistory(history.save(), live=True)
    points = np.array(history.points())
    assert 50 < len(points) <= 120
    assert points[-1].tolist() == [25_000, 2_500_000, 250_000]
    assert np.diff(points[:, 0]).max() < 25_000 / 30


def test_the_report_of_a_run_without_events_counts_its_timeslices(tmp_path):
    sources = {"a": {"format": "simulator", "events": 5000}}
    run = daqmill.run({"output": tmp_path, "build": {"by": "time"}, "sources": sources})
    built = run.summary["levels"]["timeslice"]["built"]
    assert f"timeslices built</span><b>{built}</b>" in (run.folder / "report.html").read_text()


def test_figures_are_short_and_keep_their_size():
    assert [quantity_text(v, "Hz") for v in (0, 0.5, 999.4, 999.6, 12_345_678)] == [
        "0 Hz",
        "0.5 Hz",
        "999 Hz",
        "1 kHz",
        "12.3 MHz",
    ]
    assert [duration_text(s) for s in (2.34, 61, 7300)] == ["2.3 s", "1 min 1 s", "2 h 1 min"]
