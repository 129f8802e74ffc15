"""Slips of trigger numbers, and changes of the offsets between clocks."""

import json
from itertools import pairwise

import numpy as np
import pytest

import daqmill
from daqmill.building import comparisons
from daqmill.rows import END, START, Rows
from daqmill.services.tap.drifts import OffsetTrack
from daqmill.services.tap.slips import TimeComparison
from tests.services.test_followers import beam, records

TRIGGERS = 3000


def trigger_times(pulser=False, count=TRIGGERS, seed=1):
    """In nanoseconds, with a pause of the beam."""
    steps = np.random.default_rng(seed).exponential(10**5, count) + 1000
    steps = np.full(count, 10**5) if pulser else steps
    steps[count // 3] += 3 * 10**9
    return steps.cumsum().astype(np.int64)


def slipped(times, at, by):
    """The times of a source that misses `by` triggers at the place `at`, or sees false ones."""
    if by >= 0:
        return np.delete(times, range(at, at + by))
    return np.insert(times, at, np.linspace(times[at - 1], times[at], 2 - by)[1:-1])


def compared(own, other, piece, bits=64):
    """The slip that is found in slices of `piece` triggers, if the tap restarts after each."""
    count, saved = min(len(own), len(other)), {}
    columns = np.arange(1, count + 1), own[:count] % 2 ** min(bits, 62), other[:count]
    for start in range(0, count, piece):
        comparison, part = TimeComparison(saved), slice(start, start + piece)
        comparison.add("a", (bits, 64), [each[part] for each in columns], part.stop >= count)
        saved = json.loads(json.dumps(comparison.save()))
    return comparison.slip and (comparison.slip["trigger"], comparison.slip["by"])


@pytest.mark.parametrize("pulser", [False, True])
@pytest.mark.parametrize(
    ("at", "by"), [(5, 1), (20, -1), (700, 1), (1500, 3), (2000, -2), (2985, 1)]
)
def test_the_first_trigger_that_is_out_of_step_is_named(pulser, at, by):
    times = trigger_times(pulser)
    own = slipped(times, at, by) // 25 + 12345  # it has another tick, and another zero
    assert {compared(own, times, piece, 24) for piece in (7, 100, TRIGGERS)} == {(at + 1, by)}


def test_a_source_that_is_off_from_the_start_is_named_at_its_first_trigger():
    times = trigger_times()
    assert compared(times[1:] // 8, times, 100) == (1, 1)
    assert compared(times // 8, times[2:], 100) == (1, -2)


def test_a_large_slip_is_named_without_its_size():
    times = trigger_times()
    assert compared(slipped(times, 500, 100), times, 100) == (501, None)


@pytest.mark.parametrize("pulser", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_sources_in_step_have_no_slip(pulser, seed):
    times, random = trigger_times(pulser, seed=seed), np.random.default_rng(seed)
    own = (times * (1 + 3e-5) + random.normal(0, 20, TRIGGERS)).astype(np.int64) // 25
    own[[400, 1800]] += 10**6  # wild time stamps
    assert compared(own, times, 100, 24) is None
    assert compared(random.integers(0, 4096, TRIGGERS), times, 100, 16) is None  # it is no clock


def numbered(path, times, first=1):
    return records(path, time=("<u8", times), number=("<u2", np.arange(len(times)) + first))


def test_a_slip_degrades_a_run_that_joins_by_number(tmp_path):
    times, own = trigger_times()[:-1], slipped(trigger_times(), 1200, 1) // 25
    sources = {"a": numbered(tmp_path / "a.bin", times), "b": numbered(tmp_path / "b.bin", own)}
    build = {"by": "number", "slice_size": "4 kB"}
    by_number = daqmill.run({"output": tmp_path, "build": build, "sources": sources})
    followed = daqmill.run(beam(tmp_path, times, np.arange(1, TRIGGERS), sources["b"]))
    for run, name, other in (by_number, "b", "a"), (followed, "strips", "tlu"):
        assert run.summary["sources"][name]["slip"] == {"against": other, "trigger": 1201, "by": 1}
        (reason,) = run.summary["reasons"]
        assert "trigger 1201" in reason
    assert followed.events.strips.own_time.to_list() == own[:, None].tolist()


def by_time(directory, **sources):
    sources = {name: source | {"tick": "1 ns"} for name, source in sources.items()}
    build = {"by": "time", "slice_size": "64 kB"}
    return daqmill.run({"output": directory, "build": build, "sources": sources}).summary


def test_by_time_a_slip_is_a_warning(tmp_path):
    times = trigger_times()
    own = numbered(tmp_path / "b.bin", slipped(times, 1200, 1) + 40, first=65_000)
    summary = by_time(tmp_path, a=numbered(tmp_path / "a.bin", times), b=own)
    assert summary["sources"]["b"]["slip"] == {"against": "a", "trigger": 1201 + 1, "by": 1}
    assert (summary["status"], len(summary["warnings"])) == ("complete", 1)


def hits_at(times, offsets, seed=2):
    random = np.random.default_rng(seed)
    noise = random.integers(times[0], times[-1], len(times) // 2)
    return np.sort(np.r_[times + offsets + random.normal(0, 5, len(times)), noise].astype(np.int64))


def test_a_step_of_a_clock_is_reported_with_its_place(tmp_path):
    times = steady_beam()
    step_at = times[20_000]
    a = records(tmp_path / "a.bin", time=("<u8", times))
    b = records(tmp_path / "b.bin", time=("<u8", hits_at(times, 30 + 200 * (times > step_at))))
    summary = by_time(tmp_path, a=a, b=b)
    found = summary["sources"]["b"]["time_offset"]
    assert (found["first"], found["last"]) == pytest.approx((30_000, 230_000), abs=3000)
    assert found["change"]["kind"] == "step"
    assert found["change"]["after"] - 10**10 < 1000 * step_at < found["change"]["before"]
    assert (summary["status"], len(summary["warnings"])) == ("complete", 1)


def tracked(own, other, slices=20):
    """The summary of the offset between two sources' times, which are in nanoseconds."""
    saved, edges = {}, np.quantile(other, np.linspace(0, 1, slices + 1))
    for edge in pairwise(edges):
        times = {"a": other, "b": own}
        times = {name: 1000 * each[slice(*each.searchsorted(edge))] for name, each in times.items()}
        blocks = {name: [Rows(each, np.empty(len(each), []))] for name, each in times.items()}
        reports = {"a": {}, "b": {}}
        comparisons.by_time(blocks, reports, (START, END), None)
        track = OffsetTrack(1000, saved)
        track.add(*reports["b"]["paired_hits"])
        saved = json.loads(json.dumps(track.save()))
    return track.summary()


def steady_beam(seed=1):
    return np.random.default_rng(seed).exponential(10**5, 50_000).cumsum().astype(np.int64)


@pytest.mark.parametrize("ppm", [0.02, -0.5, 5])
def test_a_drift_is_reported_with_its_rate(ppm):
    times = steady_beam()
    change = tracked(hits_at(times, times * ppm / 1e6), times)["change"]
    assert (change["kind"], change["ppm"]) == ("drift", pytest.approx(ppm, rel=0.1))


def test_a_step_beyond_the_time_between_hits_loses_the_peak():
    times = steady_beam()
    change = tracked(hits_at(times, 10**7 * (times > times[25_000])), times)["change"]
    assert change["kind"] == "lost"
    assert change["after"] == pytest.approx(1000 * times[25_000], rel=0.05)


@pytest.mark.parametrize("seed", range(5))
def test_a_steady_offset_has_no_change_and_chance_has_no_offset(seed):
    times = steady_beam(seed)
    two_peaks = 300 * np.random.default_rng(seed).integers(0, 2, len(times))
    assert tracked(hits_at(times, 30, seed), times)["change"] is None
    assert tracked(hits_at(times, two_peaks, seed), times)["change"] is None
    bursts = (steady_beam(seed + 10)[:, None] + np.arange(40)).ravel()
    assert tracked(np.sort(bursts), times) is None


@pytest.mark.parametrize("milliseconds", [1, 10, 100])
@pytest.mark.parametrize("at", [0, 10_000, 25_000, 33_300, 49_800])
def test_a_burst_of_noise_in_both_sources_is_no_change_of_the_offset(at, milliseconds):
    times, random = steady_beam(), np.random.default_rng(5)
    noise = random.integers(times[at], times[at] + milliseconds * 10**6, (2, 30_000))
    own, other = np.sort(np.r_[times[::2] + 30, noise[0]]), np.sort(np.r_[times, noise[1]])
    assert tracked(own, other, slices=1)["change"] is None
