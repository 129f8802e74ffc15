"""The examples of components, through the whole chain."""

import json
import runpy
import shutil
from pathlib import Path

import awkward as ak
import numpy as np
import pytest

import daqmill
from daqmill.config.load import load
from daqmill.launch.check import preflight
from daqmill.sources.decoder import Datagrams

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(params=["memory", "rabbitmq"])
def bus(request):
    return request.getfixturevalue("broker") if request.param == "rabbitmq" else None


@pytest.fixture
def example(tmp_path):
    def copy(name):
        shutil.copytree(EXAMPLES / name, tmp_path / name, ignore=shutil.ignore_patterns("out"))
        return tmp_path / name / "experiment.toml"

    return copy


def take(config, broker=None, settings=(), status="complete"):
    run = daqmill.run(config, settings=["build.slice_size=100kB", *settings], broker=broker)
    assert run.summary["status"] == status
    return run


def test_basic(example, bus):
    run = take(example("basic"), bus)
    highest = ak.max(run.events.amplitudes, axis=1)
    assert (len(highest), ak.max(highest)) == (10_000, 0xFFF - 100)
    record = json.loads((run.folder / "record.json").read_text())
    assert record == {"entry": ak.argmax(highest), "amplitude": 0xFFF - 100}
    assert run.summary["components"]["amplitudes"]["seconds"] > 0


def test_timeslice_splitting(example, bus):
    events = take(example("timeslices"), bus).events
    assert events.entry.to_list() == list(range(10_000))
    assert ak.all(events.timeslice == events.key // 10**9)
    assert ak.all(ak.sum(events.clusters.energy, axis=1) == ak.sum(events.hits.energy, axis=1))
    # The simulator's hits are on consecutive channels, which wrap from 63 to 0.
    wraps = ak.ptp(events.hits.channel, axis=1) == 63
    assert ak.all(ak.num(events.clusters) == 1 + wraps)


def test_slow_and_fast_merging(example, bus):
    events = take(example("slow_controls"), bus).events
    seconds = events.key.to_numpy() / 1e12
    hv = np.select(
        [seconds < 2, seconds < 4, seconds <= 7, seconds < 9], [1500, 1490, 1510, np.nan], 1500
    )
    expected = ak.sum(events.hits.energy, axis=1) / (hv / 1500) ** 7
    np.testing.assert_allclose(ak.fill_none(events.energy, np.nan), expected)
    assert ak.sum(ak.is_none(events.energy)) == 2000


def test_subevents_folded_back(example, bus):
    events = take(example("subevents"), bus).events
    assert len(events) == 2000
    assert ak.all(events.totals.events == np.ceil(ak.num(events.hits) / 8))
    np.testing.assert_allclose(events["mean"], ak.mean(events.hits.energy, axis=1))


def test_level2_unpacks_and_triggers_in_the_atp(example):
    config = example("level2")
    raw = take(config.with_name("record.toml")).events
    assert [stage.role for stage in preflight.check(load(config)).stages] == ["atp"]
    adc = ak.flatten(raw.fragments.words, axis=2) & 0xFFF
    adc = adc[adc > 100]
    scalers = raw.tag == 3
    wanted = (ak.sum(adc, axis=1) >= 50_000) & ~scalers
    run = take(config)
    events = run.events[ak.any(run.events.triggers == "level2", axis=1)]
    assert 1000 < len(events) < 4000
    assert events.key.to_list() == raw.key[wanted].to_list()
    assert events.hits.adc.to_list() == adc[wanted].to_list()
    assert 70 < run.summary["triggers"]["minimum_bias"]["prescaled"] < 130
    assert run.events.key[run.events.kind == "scaler"].to_list() == list(range(1000, 10_001, 1000))
    assert run.arrays("scalers").fragments.words.to_list() == raw.fragments.words[scalers].to_list()
    assert ak.array_equal(run.arrays("raw").fragments.words, raw.fragments.words)


@pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")
def test_epic_takes_timeslices_through_cpp_and_onnx_to_podio(example):
    config = example("epic")
    runpy.run_path(str(config.with_name("prepare.py")))
    run = take(config, settings=["run_number=43", "sources.calorimeter.events=2000"])
    events, gains = run.events, np.load(config.parent / "calibration/gains-43.npy")
    assert events.EventHeader.runNumber.to_list() == [[43]] * 2000
    hits = ak.flatten(events.CalorimeterHits)
    counts = hits.energy.to_numpy() / gains[hits.cellID.to_numpy()]
    np.testing.assert_allclose(counts, counts.round(), atol=0.001)
    members = ak.flatten(daqmill.linked(events.CalorimeterHits, events.Clusters.hits))
    clusters, widths = ak.flatten(events.Clusters), ak.std(members.cellID, members.energy, axis=1)
    np.testing.assert_allclose(clusters.energy, ak.sum(members.energy, axis=1), rtol=1e-5)
    np.testing.assert_allclose(clusters.shapeParameters[:, 0], np.nan_to_num(widths), atol=0.05)
    score = clusters.energy - 4 * clusters.shapeParameters[:, 0] + 2
    np.testing.assert_allclose(
        ak.flatten(events.Clusters_photon), 1 / (1 + np.exp(-score)), atol=1e-5
    )


def test_the_fpga_example_reads_what_its_board_sends():
    sent = list(runpy.run_path(str(EXAMPLES / "fpga/board.py"))["datagrams"](200))
    datagrams = Datagrams(np.frombuffer(b"".join(sent), np.uint8), np.cumsum([0, *map(len, sent)]))
    source = load(EXAMPLES / "fpga/experiment.toml").sources["board"]
    decoded, pulses = source.decode_datagrams(datagrams, None), np.arange(40_000) // 2
    assert (decoded.lost, decoded.flaws, source.bits, source.tick) == (0, (), 32, 8000)
    assert np.array_equal(decoded.rows.key, 1000 * (pulses - 5000) % 2**32)
    assert np.array_equal(decoded.rows.data["adc"], pulses % 4096)


def test_na22_shows_the_annihilation_line_in_under_forty_lines(example, samples):
    config = example("na22")
    assert sum(len(path.read_text().splitlines()) for path in config.parent.glob("*.*")) < 40
    for path in samples.glob("compass/na22/*.CSV"):
        (config.parent / path.name).symlink_to(path)
    run = take(config, status="degraded")  # one file ends before the other
    assert (run.summary["events"], run.summary["accepted"]) == (162_142, 37_858)
    for spectrum in run.histograms["left"], run.histograms["right"]:
        assert spectrum.sum(flow=True) == 37_858
        assert spectrum.axes[0].centers[spectrum.values().argmax()] == pytest.approx(511, abs=10)


def test_one_analysis_runs_on_timeslices_and_on_ready_made_events(example):
    config = example("subevents")
    first = take(config, settings=['outputs.events.collections=["hits", "mean"]'])
    tables = load(config).given
    tables["sources"] = {"stored": {"format": "run", "url": str(first.folder)}}
    tables["output"] = str(config.parent / "out")
    for factory in tables["factories"].values():
        factory["use"] = str(config.parent / factory["use"])
    again = take(tables)
    assert "events" in first.summary["components"].keys() - again.summary["components"].keys()
    assert again.events["mean"].to_list() == first.events["mean"].to_list()
