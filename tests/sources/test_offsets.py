import re

import numpy as np
import pytest

from daqmill.config.load import load
from daqmill.launch.check.offsets import offset_advice
from daqmill.launch.check.peaks import PeakSearch, peak


def advice(by, **sources):
    return offset_advice(load({"build": {"by": by}, "sources": sources}))


@pytest.mark.parametrize("shift", [0, -58_000, 700_000_000])
def test_a_peak_is_found_among_chance_coincidences(shift):
    rng = np.random.default_rng(1)
    first, noise = np.sort(rng.integers(0, 10**12, (2, 30_000)))
    partners = first[::20] + shift + rng.normal(0, 3000, 1500).astype(int)
    centre, spread, _ = peak(first, np.sort(np.concatenate([noise, partners])), PeakSearch())
    assert abs(centre - shift) < 400
    assert 2500 < spread < 3500


def test_chance_alone_gives_no_peak():
    assert (
        peak(*np.sort(np.random.default_rng(1).integers(0, 10**12, (2, 1000))), PeakSearch())
        is None
    )


def test_chance_differences_on_a_coarse_clock_are_no_peak():
    times = np.sort(np.random.default_rng(1).integers(0, 10**6, (2, 5000))) * 16_000
    assert peak(*times, PeakSearch(16_000, (50,))) is None


def test_a_peak_is_found_where_clocks_started_a_tenth_of_a_second_apart():
    first = np.sort(np.random.default_rng(1).integers(0, 10**12, 5000))
    assert peak(first, first[::3] + 10**11, PeakSearch())[0] == 10**11


def test_the_advised_offset_replaces_the_one_that_is_set():
    source = {"format": "simulator", "events": 5000}
    [line] = advice("time", a=source, b=source | {"id": 1, "offset": "300 ns"})
    found = re.fullmatch(r'b - a: peak at (\S+) ns, .*; set sources.b.offset = "(\S+) ns"', line)
    assert [float(value) for value in found.groups()] == pytest.approx([300, 0], abs=0.5)
    [line] = advice("number", a=source, b=source | {"first": 8, "offset": 2})
    assert line.endswith("set sources.b.offset = -7")


def test_the_na22_detectors_are_in_time(samples):
    files = {n: f"{samples}/compass/na22/Data_{n}*.CSV" for n in ("CH4", "CH5")}
    [line] = advice("time", **{n: {"format": "compass", "url": url} for n, url in files.items()})
    assert float(re.search(r"peak at (\S+) ns", line)[1]) == pytest.approx(-0.4, abs=0.3)
