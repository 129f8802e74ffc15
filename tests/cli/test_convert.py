import gzip
import json
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
import typer

import daqmill
from daqmill.cli.convert import convert
from daqmill.errors import ConfigError
from tests.cli import test_dump
from tests.outputs.tapping import Tap, events


def command(folder, *arguments):
    line = [sys.executable, "-m", "daqmill", "convert", *map(str, arguments)]
    return subprocess.run(line, cwd=folder, capture_output=True, text=True)


def status(inputs, target, **options):
    with pytest.raises(typer.Exit) as ending:
        convert([str(path) for path in inputs], target, **options)
    return ending.value.exit_code


@pytest.fixture(scope="module")
def lmd(tmp_path_factory):
    source = {"format": "simulator", "events": 500, "size": "4 B", "max_size": "40 B"}
    config = {
        "output": str(tmp_path_factory.mktemp("lmd")),
        "build": {"by": "number"},
        "sources": {"a": source, "b": source | {"id": 1}},
        "outputs": {"events": {"format": "lmd"}},
    }
    return daqmill.run(config).folder / "events-0000.lmd"


def test_a_target_that_ends_in_gz_is_gzipped(lmd, tmp_path):
    assert status([lmd], tmp_path / "a.lmd.gz") == 0
    assert gzip.decompress((tmp_path / "a.lmd.gz").read_bytes()) == lmd.read_bytes()
    with pytest.raises(ConfigError, match=r"parquet.*\.gz"):
        convert([str(lmd)], tmp_path / "a.parquet.gz")


def test_lmd_comes_back_byte_for_byte_through_root(lmd, tmp_path):
    result = command(tmp_path, lmd, "a.root")
    assert (result.returncode, result.stdout) == (0, "a.root: 500 events from lmd\n")
    assert status([tmp_path / "a.root"], tmp_path / "b.lmd") == 0
    assert (tmp_path / "b.lmd").read_bytes() == lmd.read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.root", "b.lmd"]


def test_a_run_keeps_every_column(tmp_path):
    columns = {"fired": np.array([1, 3], np.uint64), "parents": {"timeslice": np.array([4, 9])}}
    tap = Tap(tmp_path / "run", [], by="time", triggers="ab", events={"format": "arrow"})
    run = daqmill.open(tap.write(events(70, 2, index=np.array([5, 0]), **columns)).finish())
    assert status([run.folder], tmp_path / "a.root") == 0
    assert status([tmp_path / "a.root"], tmp_path / "b.dat", format="parquet") == 0
    assert pq.read_table(tmp_path / "b.dat").to_pydict() == run.table().to_pydict()


def test_damage_is_set_aside_beside_the_target(lmd, tmp_path):
    (tmp_path / "cut.lmd").write_bytes(lmd.read_bytes()[:-8])
    assert status([tmp_path / "cut.lmd"], tmp_path / "a.parquet") == 3
    assert len(pq.read_table(tmp_path / "a.parquet")) == 499
    assert json.loads((tmp_path / "a.parquet.set-aside.jsonl").read_text())["cause"] == "damaged"


def test_much_damage_is_kept_beside_the_target_too_and_can_be_printed(lmd, tmp_path):
    (tmp_path / "bad.lmd").write_bytes(lmd.read_bytes() + b"\xee" * 1000)
    assert status([tmp_path / "bad.lmd"], tmp_path / "a.parquet") == 3
    assert (tmp_path / "a.parquet.set-aside.bin").read_bytes() == b"\xee" * 1000
    [record] = test_dump.records(tmp_path / "a.parquet.set-aside.jsonl")
    assert record["data"] == {"hex": "ee" * 1000}


def test_nothing_is_overwritten_or_left_behind(lmd, tmp_path):
    with pytest.raises(ConfigError, match=f"{lmd}: exists"):
        convert([str(lmd)], lmd)
    with pytest.raises(ConfigError, match=r"'parqet'.*'parquet'"):
        convert([str(lmd)], tmp_path / "a.parqet")
    with pytest.raises(ConfigError, match="--gap"):
        convert([str(lmd)], tmp_path / "a.parquet", gap="1 ns")
    with pytest.raises(ConfigError, match="compression"):
        convert([str(lmd)], tmp_path / "a.parquet", settings=["outputs.events.compression=x"])
    assert not list(tmp_path.iterdir())


def test_two_detectors_are_built_into_events(samples, tmp_path):
    files = sorted(samples.glob("compass/na22/*.CSV"))
    assert status(files, tmp_path / "a.parquet", gap="100 ns") == 3  # one ends early
    assert pq.read_metadata(tmp_path / "a.parquet").num_rows == 162_142
