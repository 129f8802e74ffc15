"""The example `gamma_array`, against the truth of its simulation."""

import csv
import runpy
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import awkward as ak
import numpy as np
import pytest
from typer.testing import CliRunner

import daqmill
from daqmill.cli import app

EXAMPLE = Path(__file__).parents[1] / "examples/gamma_array"
# With bins of 4 keV, the matrix is quick to write and read.
SETTINGS = {"histograms.gamma_gamma.bins": 1024, "build.slice_size": "1 MB"}


def test_waveforms_with_unknown_offsets_and_gains_give_the_true_matrix(tmp_path):
    folder = shutil.copytree(EXAMPLE, tmp_path / "lab", ignore=shutil.ignore_patterns("out"))
    assert len((folder / "calibrate.py").read_text().splitlines()) < 20
    simulation = runpy.run_path(str(folder / "simulate.py"))
    truth, data = simulation["simulate"]()
    for name, content in data.items():
        (folder / f"{name}.dat").write_bytes(content)
    config = folder / "experiment.toml"
    assert CliRunner().invoke(app, ["check", str(config), "--offsets", "--write"]).exit_code == 0
    daqmill.run(config, settings=SETTINGS)
    runpy.run_path(str(folder / "calibrate.py"))

    rows = list(csv.DictReader((folder / "map.csv").read_text().splitlines()))
    assert [float(row["gain"]) for row in rows] == pytest.approx(truth.gains, rel=2e-4)
    offsets = [float(row["time_offset_ns"]) for row in rows]
    assert offsets == pytest.approx(truth.delays[0] - truth.delays, abs=1)

    # A timeslice of 130 ns often cuts an event, and a busy interval lasts for thousands of them.
    run = daqmill.run(config, settings=SETTINGS | {"build.timeslice": "130 ns"})
    live = np.searchsorted(truth.busy.ravel(), truth.times) % 2 == 0
    assert run.events.key.to_numpy() / 1000 == pytest.approx(
        truth.times[live] + truth.delays[0], abs=6
    )
    veto = run.summary["vetoes"]["not_busy"]
    assert (veto["vetoed"], veto["dead_seconds"]) == (sum(~live), np.diff(truth.busy).sum() / 1e9)
    order = np.argsort(truth.clovers[live])
    clovers, energies, is_slow = (
        np.take_along_axis(values[live], order, axis=1)
        for values in (truth.clovers, truth.energies, truth.is_slow)
    )
    found = run.events.clovers[ak.argsort(run.events.clovers.clover)]
    assert found.clover.to_list() == clovers.tolist()
    measured = found.energy.to_numpy()
    assert abs(measured - energies)[~is_slow].max() < 2.5
    # The gate lets through exactly the decays that have no slow pulse.
    half = np.histogram2d(*measured[~is_slow.any(axis=1)].T, 1024, [[0, 4096]] * 2)[0]
    assert np.array_equal(run.histograms["gamma_gamma"].values(), half + half.T)
    cascades = (energies == simulation["LINES_KEV"]) | (
        energies[:, ::-1] == simulation["LINES_KEV"]
    )
    cascades = cascades.all(axis=1) & ~is_slow.any(axis=1)
    assert run.histograms["gamma_gamma"][1168j:1180j, 1328j:1336j].sum() == cascades.sum() > 3000

    servers = {name: socket.create_server(("127.0.0.1", 0)) for name in data}
    urls = {f"sources.{n}.url": f"tcp://127.0.0.1:{s.getsockname()[1]}" for n, s in servers.items()}
    with ThreadPoolExecutor(len(data)) as threads:
        threads.map(simulation["send"], servers.values(), data.values())
        settings = SETTINGS | urls | {"build.timeslice": "70 ms"}
        taken_live = daqmill.run(folder / "live.toml", settings=settings)
    for each in run, taken_live:
        assert (each.summary["status"], each.summary["warnings"]) == ("complete", [])
    assert taken_live.summary["vetoes"] == run.summary["vetoes"]
    assert ak.array_equal(taken_live.events.clovers, run.events.clovers)
    assert taken_live.histograms == run.histograms
