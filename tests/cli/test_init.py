import tomllib

import awkward as ak
import pytest

import daqmill
from daqmill.cli.init import init
from daqmill.errors import ConfigError
from tests.formats.test_recognise import csv


def test_without_files_it_writes_a_simulation_that_runs(tmp_path):
    init(None, tmp_path / "a.toml")
    run = daqmill.run(tmp_path / "a.toml")
    assert run.summary["status"] == "complete"
    assert 0 < len(run.table()) == run.summary["accepted"] < run.summary["events"]
    assert run.histograms["energy"].sum() > 0


def test_files_become_sources_that_run_whatever_their_names(tmp_path):
    names = ['CH0 "é" [a]\\.csv', 'CH1 "é" [a]\\.csv']
    init([str(csv(tmp_path / name, 0)) for name in names], tmp_path / "a.toml")
    sources = tomllib.loads((tmp_path / "a.toml").read_text())["sources"]
    assert {name: source["url"] for name, source in sources.items()} == {
        "ch0": names[0],
        "ch1": names[1],
    }
    assert daqmill.run(tmp_path / "a.toml").summary["events"] == 10


def test_the_trigger_in_the_comments_works(tmp_path):
    path = tmp_path / "a.toml"
    init([str(csv(tmp_path / name, 0)) for name in ("a.csv", "b.csv")], path)
    before, _, after = path.read_text().partition("# [triggers.pair]")
    path.write_text(before + "[triggers.pair]" + after.replace("\n# ", "\n", 3))
    assert daqmill.run(path).summary["triggers"]["pair"]["fired"] == 10


def test_pixels_are_clustered_as_hermes_does(tmp_path, samples):
    init([str(samples / "tpx3/Tantalum_IronPowder.tpx3")], tmp_path / "a.toml")
    # HERMES finds 108,990, because it leaves the late columns as they are.
    assert ak.count(daqmill.run(tmp_path / "a.toml").events.clusters.size) == 108_987


def test_a_configuration_is_never_overwritten(tmp_path):
    (tmp_path / "a.toml").write_text("mine")
    with pytest.raises(ConfigError, match="exists"):
        init(None, tmp_path / "a.toml")
    assert (tmp_path / "a.toml").read_text() == "mine"
