import re

import numpy as np
import pytest
from typer.testing import CliRunner

from daqmill.cli import app
from daqmill.config.load import load, validate
from daqmill.errors import ConfigError
from daqmill.formats.tpx3.columns import column_shifts
from daqmill.launch.check.alignment import align
from daqmill.launch.check.offsets import offset_advice
from tests.formats.tpx3.test_source import chunk, pixel

DELAYS_NS = np.array([0, 37, -412, 5, 90, -2500])


def array_hits(decays=4000):
    """Channels 0 to 3 coincide in pairs, 4 only with 3, and 5 only with 4. Channel 6 is noise."""
    rng = np.random.default_rng(1)
    partners = np.array([(0, 1), (0, 2), (1, 3), (2, 3), (3, 4), (4, 5)])
    channel = partners[rng.integers(0, len(partners), decays)].ravel()
    time = rng.uniform(10**4, 10**8, decays).repeat(2) + rng.normal(DELAYS_NS[channel], 4)
    hits = np.zeros(4 * decays, [("time", "<u8"), ("channel", "<u2")])
    hits["time"] = np.append(time, rng.uniform(0, 10**8, 2 * decays)) // 4
    hits["channel"] = np.append(channel, np.full(2 * decays, 6))
    return np.sort(hits, order="time")


def configured(folder, **parts):
    sources = {}
    for name, (hits, table) in parts.items():
        hits.tofile(folder / f"{name}.bin")
        sources[name] = {
            "format": "records",
            "url": f"{name}.bin",
            "tick": "4 ns",
            "channels": table,
        }
        sources[name]["fields"] = {"time": "u8", "channel": "u2"}
    return validate({"build": {"by": "time"}, "sources": sources}, folder)


def test_a_table_is_made_for_channels_that_coincide_only_through_others(tmp_path):
    hits = array_hits()
    even, odd = hits[hits["channel"] % 2 == 0], hits[hits["channel"] % 2 == 1]
    config = configured(tmp_path, a=(even, "map.csv"), b=(odd, "map.csv"))
    for _ in range(2):
        lines = offset_advice(config, write=True)
        offsets = config.sources["a"].read_channel_table().time_offset / 1000
        assert offsets == pytest.approx([*-DELAYS_NS, 0], abs=1.2)
        assert [line for line in lines if "no peak" in line and line.endswith("for channel 6")]
    with pytest.raises(ConfigError, match=r"several of the sources .* channel 0"):
        offset_advice(configured(tmp_path, a=(even, "map.csv"), b=(hits, "map.csv")))


def test_a_source_without_a_table_is_measured_as_one_more_channel(tmp_path):
    hits = array_hits()
    (tmp_path / "map.csv").write_text("channel,time_offset\n0,100 ns\n1,0\n2,0\n3,0\n9,0\n")
    parts = {"a": (hits[hits["channel"] != 4], "map.csv"), "b": (hits[hits["channel"] == 4], None)}
    text = "\n".join(offset_advice(configured(tmp_path, **parts)))
    assert float(re.search(r'sources.b.offset = "(\S+) ns"', text)[1]) == pytest.approx(10, abs=1)
    assert "no hits on channel 9" in text and "does not list channel 5, channel 6" in text
    with pytest.raises(ConfigError, match="--write needs a table"):
        offset_advice(configured(tmp_path, b=parts["b"]), write=True)


def test_large_events_that_overlap_by_chance_give_no_shift():
    rng = np.random.default_rng(1)
    events = rng.integers(0, 10**10, 300).repeat(12)
    times = [np.sort(events + rng.integers(0, 5000, len(events))) for _ in range(2)]
    shifts = align([*times, np.sort(rng.integers(0, 10**10, 300))], 1)
    assert list(shifts) == [0, 1] and abs(shifts[1].picoseconds) < 200


def clusters(late_ticks):
    """The times, in ticks, and the hits of clusters of two pixels, 12 at each border of columns."""
    rng = np.random.default_rng(1)
    left = rng.permutation(np.arange(255).repeat(12))
    hits = np.zeros(2 * len(left), [(name, "u2") for name in ("x", "y", "tot")])
    hits["x"], hits["y"], hits["tot"] = (left[:, None] + [0, 1]).ravel(), 7, 20
    time = 1000 * np.arange(1, len(left) + 1).repeat(2) + late_ticks[hits["x"]]
    order = np.argsort(time, kind="stable")
    return time[order], hits[order]


def test_a_rising_clock_phase_or_a_dead_column_moves_no_column_by_a_period():
    time, hits = clusters(np.arange(256) // 2 % 16)
    shifts = column_shifts((time * 1562.5).astype(int)[hits["x"] != 30], hits[hits["x"] != 30])
    assert np.isnan(shifts[:31]).all() and not shifts[31:].any()


def initialised(path, folder):
    """The offsets that `init` sets, and what `check --offsets` says without and with them."""
    config = folder / "camera.toml"
    (folder / "camera-tpx3.csv").write_text("A file of the user's is in the way.")
    CliRunner().invoke(app, ["init", str(path), "-o", str(config)], catch_exceptions=False)
    loaded = load(config)
    [(name, source)] = [each for each in loaded.sources.items() if each[1].signal == "pixels"]
    table = source.read_channel_table()
    offsets = {table.name_of(at): table.time_offset[at] for at in np.flatnonzero(table.time_offset)}
    bare = {"format": "tpx3", "url": str(path)}
    before = offset_advice(load({"build": {"by": "time"}, "sources": {name: bare}}))
    return offsets, "\n".join(before), "\n".join(offset_advice(loaded))


def test_init_corrects_the_late_columns_of_each_chip(tmp_path):
    chunks = []
    for chip, columns in (0, [0, 1]), (2, [100, 101, 102]):
        time, hits = clusters(16 * np.isin(np.arange(256), columns))
        words = [pixel(t, *hit) for t, hit in zip(time.tolist(), hits.tolist(), strict=True)]
        chunks.append(chunk(*words, chip=chip))
    (tmp_path / "quad.tpx3").write_bytes(b"".join(chunks))
    offsets, before, after = initialised(tmp_path / "quad.tpx3", tmp_path)
    late = ["chip 0 x 0", "chip 0 x 1", "chip 2 x 100", "chip 2 x 101", "chip 2 x 102"]
    assert offsets == dict.fromkeys(late, -25_000)
    assert "chip 2 x 100 to 102: 25 ns late" in before and "512 columns are in time" in after


def test_the_late_columns_of_a_real_chip_are_found(samples, tmp_path):
    offsets, _, after = initialised(samples / "tpx3/Tantalum_IronPowder.tpx3", tmp_path)
    assert offsets == {f"chip 0 x {x}": -25_000 for x in range(194, 204)}
    assert "256 columns are in time" in after
