import csv
import hashlib
import json
import shutil

import numpy as np
import pytest
import uproot

import daqmill
from daqmill.config.load import load
from daqmill.launch.series import runs_to_replay
from daqmill.services.tap.named_files import MAX_COPY_BYTES

CODE = """
from pathlib import Path

def gain(run, *, directory: Path, model="model.bin"):
    return float((directory / f"{run}.txt").read_text())

def scaled(keys, gain):
    return gain + 0 * keys.key
"""


def test_each_stored_run_is_replayed_once_with_its_own_number_and_the_files_are_kept(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    common = {"build": {"by": "number"}, "outputs": {"events": {"format": "arrow"}}}
    for events in 10, 20:
        daqmill.run(common | {"sources": {"a": {"format": "simulator", "events": events}}})
    shutil.copytree("out/run-000001", "out/run-000003")
    (tmp_path / "out/run-000003/events-0000.arrow").write_bytes(b"broken")
    (tmp_path / "gains").mkdir()
    for name, text in {"code.py": CODE, "gains/1.txt": "1.5", "gains/2.txt": "2.5"}.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "model.bin").write_bytes(model := bytes(MAX_COPY_BYTES + 1))
    config = common | {
        "sources": {"stored": {"format": "run", "url": "out/run-*"}},
        "resources": {"gain": {"use": "code.py:gain", "directory": "gains"}},
        "factories": {"scaled": {"use": "code.py:scaled"}},
        "histograms": {"gains": {"x": "scaled", "bins": 3, "range": [0, 3]}},
    }
    with pytest.raises(daqmill.RunError, match="run-000003"):
        daqmill.replay(config)
    rows = list(csv.DictReader((tmp_path / "out/replay-000004/runs.csv").read_text().splitlines()))
    assert [(r["run"], r["status"], r["events"], r["histograms.gains.mean"]) for r in rows] == [
        ("1", "complete", "10", "1.5"),
        ("2", "complete", "20", "2.5"),
        ("", "failed", "", ""),
    ]

    shutil.rmtree("out/run-000003")
    series = daqmill.replay(config, resume=True)
    assert [run.folder.name for run in series.runs] == ["run-000004", "run-000005"]
    with uproot.open(series.folder / "histograms.root") as file:
        assert np.array_equal(file["gains"].values(), [0, 10, 20])
    assert series.runs[0].histograms["gains"].sum() == 10
    copied = shutil.copytree("out", tmp_path / "copy")
    glob = {"sources": {"stored": {"format": "run", "url": "copy/run-*"}}}
    assert runs_to_replay(load(config | glob)) == [copied / "run-000001", copied / "run-000002"]

    kept = series.runs[1].folder / "named-files"
    *tables, large = json.loads((kept / "index.json").read_text())
    assert [(kept / entry["copy"]).read_text() for entry in tables] == ["1.5", "2.5"]
    assert (large["key"], large["copy"]) == ("resources.gain.model", None)
    assert large["sha256"] == hashlib.sha256(model).hexdigest()
    with pytest.raises(daqmill.ConfigError, match=r"^resources\.gain: unknown key 'modle'.*\?$"):
        daqmill.replay(config, settings={"resources.gain.modle": 1})
    with pytest.raises(daqmill.ConfigError, match=r"daqmill\.replay"):
        daqmill.run(config)
