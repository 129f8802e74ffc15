import awkward as ak
import numpy as np
import pytest

import daqmill
from daqmill.errors import ConfigError

RANDOM = np.random.default_rng(0)
DECAY, RISE, FLAT = 80.0, 20, 12
SETTINGS = {"baseline": 30, "rise": RISE, "flat": FLAT, "decay": DECAY, "fraction": 0.3}


def waveform(length, height, onset, noise):
    """A falling pulse, whose charge is collected in eight samples."""
    current = np.diff(np.clip((np.arange(length + 1) - 1 - onset) / 8, 0, 1))
    pulse = height * np.convolve(current, np.exp(-np.arange(length) / DECAY))[:length]
    return np.rint(40_000 - pulse + RANDOM.normal(0, noise, length)).astype(np.uint16)


def processed(waveforms, **settings):
    samples = ak.unflatten(np.concatenate(waveforms), [*map(len, waveforms)])
    hits = ak.unflatten(ak.Array({"samples": samples}), [0, len(waveforms)])
    return daqmill.call("pulses", hits=hits, polarity="negative", **SETTINGS | settings)[1]


@pytest.mark.parametrize(("delay", "pick_off"), [(None, None), (4, 70)])
def test_the_results_are_those_of_plain_numpy(delay, pick_off):
    waveforms = [waveform(n, 100 * n, 40 + n / 77, noise=5) for n in range(200, 70, -9)]
    charges = {"short": [38, 50], "long": [38, 72]}
    found = processed(waveforms, delay=delay, pick_off=pick_off, charges=charges)
    assert found.fields == ["baseline", "amplitude", "energy", "cfd", "short", "long"]
    for samples, hit in zip(waveforms, found.to_list(), strict=True):
        baseline = samples[:30].mean()
        pulse = baseline - samples
        step = np.cumsum(pulse - np.exp(-1 / DECAY) * np.append(0, pulse[:-1]))
        weights = np.repeat([1, 0, -1], [RISE, FLAT, RISE]) / RISE
        trapezoid = np.convolve(step, weights)[: len(pulse)]
        signal = np.roll(pulse, delay) - 0.3 * pulse if delay else pulse - 0.3 * pulse.max()
        below = np.flatnonzero(signal[:60] < 0)[-1]
        assert hit == pytest.approx(
            {
                "baseline": baseline,
                "amplitude": pulse.max(),
                "energy": trapezoid[pick_off] if pick_off else trapezoid.max(),
                "cfd": np.interp(0, signal[below : below + 2], [below, below + 1]),
                "short": pulse[38:50].sum(),
                "long": pulse[38:72].sum(),
            }
        )


@pytest.mark.parametrize("delay", [None, 4])
def test_the_energy_is_the_true_height_and_the_time_does_not_walk_with_it(delay):
    heights, onsets = np.array([2000, 9000, 30_000]), np.array([40, 43.5, 51.25])
    found = processed([*map(waveform, [200] * 3, heights, onsets, [0] * 3)], delay=delay)
    assert found.energy.to_list() == pytest.approx(heights, abs=0.5)
    assert np.ptp(found.cfd.to_numpy() - onsets) < 0.05


def test_no_waveform_gives_nan_and_a_short_one_is_an_error():
    found = processed([np.empty(0, np.uint16), np.full(100, 7, np.uint16)])
    assert np.isnan(found.cfd).to_list() == [True, True]
    assert np.isnan(found.energy).to_list() == [True, False]
    with pytest.raises(ValueError, match=r"61 samples.*trapezoid needs 62"):
        processed([np.zeros(61, np.uint16)])


def test_a_setting_that_would_have_no_effect_is_refused_with_the_configuration():
    with pytest.raises(ConfigError, match="give `rise`"):
        processed([np.zeros(100, np.uint16)], rise=None)
