"""Whole runs, with real processes and a real broker."""

import importlib.util
import json
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import daqmill
from tools.harness.stack import (
    COMMAND,
    USER_CODE,
    Stack,
    command,
    experiment,
    wait_for,
    write_config,
)

EXAMPLE = Path(__file__).parents[2] / "examples/simulated/run.toml"


def outputs(run):
    return {name: run.table(name).combine_chunks() for name in run.outputs}


@pytest.mark.parametrize("by", ["number", "time"])
def test_the_events_are_the_same_on_every_bus_transport_and_replica_count(tmp_path, broker, by):
    tables = experiment(by, events=10_000, missing=0.01, shuffle=5, max_size="400 B")
    config = write_config(tmp_path, tables)
    reference = daqmill.run(config)
    assert reference.summary["events"] > 9_600 > reference.summary["accepted"] > 0
    pools = ["atp", "mapper", "tap"] + ["unfolder", "folder"] * (by == "time")
    for url, transport, replicas, size in [
        (None, "auto", 3, "100 kB"),
        (broker, "auto", 1, "16 MB"),
        (broker, "tcp", 2, "100 kB"),
        (broker, "broker", 2, "16 MB"),
    ]:
        settings = [f"replicas.{pool}={replicas}" for pool in pools]
        settings += [f"transport={transport}", f"build.slice_size={size}"]
        run = daqmill.run(config, settings=settings, broker=url)
        assert outputs(run) == outputs(reference), (url, settings)
        assert run.summary["levels"] == reference.summary["levels"]


def test_settings_may_be_a_dict_of_what_a_notebook_has(tmp_path):
    config = write_config(tmp_path, experiment("number", events=1000))
    sources = {name: {"events": np.int64(7)} for name in "ab"}
    settings = {"output": tmp_path / 'my "runs"', "build.slice_size": "1 MB", "sources": sources}
    run = daqmill.run(config, settings=settings)
    assert (run.summary["events"], run.folder.parent) == (7, settings["output"])


def test_a_table_in_settings_replaces_a_parameter_or_adds_a_component(tmp_path):
    tables = experiment("time", events=10)
    tables["factories"] |= {"old": {"use": "linear", "gain": {"7": 2.0}}}
    settings = {"factories": {"old": {"by": "source", "gain": {0: 3.0, 1: 4.0}}}}
    settings["factories.new"] = {"use": "linear", "inputs": ["old"]}
    settings["factories.old.gain"] = {0: 5.0, 1: 6.0}
    run = daqmill.run(write_config(tmp_path, tables), settings=settings)
    factories = run.summary["configuration"]["factories"]
    assert factories["old"]["gain"] == {"0": 5.0, "1": 6.0}
    assert (factories["old"]["by"], factories["new"]["inputs"]) == ("source", ["old"])


def test_several_taps_share_the_files_and_keep_one_order(tmp_path):
    tables = experiment("number", events=20_000)
    tables["build"]["slice_size"] = "100 kB"
    tables["outputs"] = {f: {"format": f, "select": "accepted"} for f in ("lmd", "parquet")}
    tables["processors"] = {"entries": {"use": f"{USER_CODE}:Entries", "select": "accepted"}}
    tables["histograms"] = {"sizes": {"x": "size", "bins": 40, "range": [0, 40]}}
    config = write_config(tmp_path, tables)
    one, three = (daqmill.run(config, settings=[f"replicas.tap={n}"]) for n in (1, 3))
    assert outputs(three) == outputs(one)
    assert three.histograms == one.histograms
    assert (
        json.loads((three.folder / "entries.json").read_text())
        == one.table("parquet")["entry"].to_pylist()
    )
    shares = [
        pq.read_metadata(three.folder / f"parquet.{n}-0000.parquet").num_rows for n in range(3)
    ]
    assert min(shares) > 0 and sum(shares) == one.summary["accepted"]


def test_a_payload_larger_than_the_brokers_limit_goes_through_it(tmp_path, broker):
    tables = experiment("number", events=3, size="20 MB") | {"transport": "broker"}
    tables["outputs"]["events"]["select"] = "all"
    run = daqmill.run(write_config(tmp_path, tables), broker=broker)
    assert run.arrays(columns=["size"]).size.tolist() == [[5_000_000] * 2] * 3


def test_the_example_runs_on_a_private_broker_that_ends_with_it(tmp_path):
    settings = [f"output={tmp_path}", "sources.left.events=5000", "sources.right.events=5000"]
    config = Path(shutil.copytree(EXAMPLE.parent, tmp_path / "example")) / "run.toml"
    with Stack(
        config, "--broker=local", *(f"--set={s}" for s in settings), output=tmp_path
    ) as stack:
        wait_for(lambda: stack.services("tap"))
        processes = stack.process.children(recursive=True)
        assert stack.process.wait() == 0
    assert re.search(r"run 1 is complete: [\d,]+ events", stack.log)
    wait_for(lambda: not any(p.is_running() and p.status() != "zombie" for p in processes))


def test_services_started_one_by_one_take_a_run_and_exit(tmp_path, broker):
    config = write_config(tmp_path, experiment("time", events=5000))
    groups = [["seb", "tap"], ["atp", "unfolder", "mapper", "folder"], ["controller"]]
    services = [
        subprocess.Popen([COMMAND, "serve", *g, config, "--broker", broker]) for g in groups
    ]
    try:
        assert [service.wait(120) for service in services] == [0, 0, 0]
    finally:
        for service in services:
            service.kill()
    assert outputs(daqmill.open(tmp_path / "out")) == outputs(daqmill.run(config))


def test_the_na22_files_give_their_events_and_pairs(tmp_path, samples):
    files = {"left": "Data_CH4*.CSV", "right": "Data_CH5*.CSV"}
    folder = samples / "compass/na22"
    (tmp_path / "pair.py").write_text((EXAMPLE.parent / "analysis.py").read_text())
    run = daqmill.run(
        {
            "output": tmp_path,
            "build": {"by": "time"},
            "sources": {n: {"format": "compass", "url": f"{folder}/{f}"} for n, f in files.items()},
            "unfolders": {"events": {"use": "gap", "gap": "100 ns"}},
            "triggers": {"pair": {"use": f"{tmp_path}/pair.py:pair"}},
            "outputs": {"events": {"format": "parquet", "select": "accepted"}},
        }
    )
    summary = run.summary
    assert (summary["events"], summary["accepted"], len(run.events)) == (162_142, 37_858, 37_858)
    left, right = summary["sources"].values()
    assert (summary["status"], left["last"], right["outages"]) == ("degraded", 3009482756809, [])
    [outage] = left["outages"]
    assert (outage["cause"], outage["first"]) == ("ended early", left["last"] + 1)
    assert outage["last"] == right["last"] == 3668093109811
    assert left["missing"] > 0 and left["live_seconds"] == pytest.approx(3.0094, abs=1e-4)


def lmd_run(folder, files, format):
    sources = {f"s{index}": {"format": "lmd", "url": str(file)} for index, file in enumerate(files)}
    tables = {
        "build": {"by": "number"},
        "sources": sources,
        "outputs": {"events": {"format": format}},
    }
    return write_config(folder, tables)


def test_the_go4_file_gives_its_events(tmp_path, samples):
    run = daqmill.run(lmd_run(tmp_path, [samples / "mbs/go4_test.lmd"], "parquet"))
    assert run.events.key.tolist() == list(range(1143644608, 1143654204))
    assert run.summary["levels"]["event"]["kinds"] == {"begin of run": 1}
    assert np.sum(run.events.fragments.words) % 2**32 == 0x05DCEAE9


def test_four_lmd_files_are_built_byte_for_byte(tmp_path, samples):
    spec = importlib.util.spec_from_file_location("make_lmd", samples.parent / "peers/make_lmd.py")
    make_lmd = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(make_lmd)
    make_lmd.write(tmp_path, 4, 100_000, 64)
    run = daqmill.run(lmd_run(tmp_path, sorted(tmp_path.glob("src*.lmd")), "lmd"))
    events = make_lmd.events(np.arange(1, 100_001, dtype="<u4"), range(4), 64)
    assert (run.folder / "events-0000.lmd").read_bytes()[32768:] == events.tobytes()


def test_one_file_is_not_read_by_two_sources(tmp_path):
    tables = experiment("number", ["a"], events=10) | {"triggers": {}, "factories": {}}
    folder = daqmill.run(
        write_config(tmp_path, tables | {"outputs": {"e": {"format": "lmd"}}})
    ).folder
    with pytest.raises(daqmill.ConfigError, match=r"sources.s1.url.*s0.*e-0000.lmd"):
        daqmill.run(lmd_run(tmp_path, [folder / "e-0000.lmd", folder / "*.lmd"], "arrow"))


def test_a_truncated_file_gives_its_good_events_and_the_offset(tmp_path):
    tables = experiment("number", ["a"], events=1000) | {"triggers": {}, "factories": {}}
    tables["outputs"] = {"events": {"format": "lmd"}}
    whole = (daqmill.run(write_config(tmp_path, tables)).folder / "events-0000.lmd").read_bytes()
    (tmp_path / "cut.lmd").write_bytes(whole[: 32768 + 700 * 92 + 30])
    result = command("run", lmd_run(tmp_path, ["cut.lmd"], "parquet"))
    assert (result.returncode, result.stderr) == (3, "")
    assert "degraded: 700 events" in result.stdout
    assert f"byte {32768 + 700 * 92}" in result.stdout


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"bild": {}}, "'bild'.*'build'"),
        ({"build": {"by": "time", "timeslice": "10 m"}}, "build.timeslice.*'10 m'"),
        ({"sources": {"a": {"format": "lmb"}}}, "sources.a.*'lmb'.*'lmd'"),
        ({"sources": {"a": {"format": "compass", "url": "no.csv"}}}, "no.csv"),
        ({"sources": {"a": {"format": "compass", "url": "run.toml"}}}, "sources.a: "),
        ({"sources": {"a": {"format": "simulator", "events": "abc"}}}, "sources.a.events"),
        ({"output": "run.toml/out"}, "output.*run.toml"),
    ],
)
def test_a_wrong_configuration_is_one_line_and_makes_no_run(tmp_path, change, named):
    with pytest.raises(daqmill.ConfigError, match=named) as refusal:
        daqmill.run(write_config(tmp_path, experiment("time") | change))
    assert len(str(refusal.value).splitlines()) == 1
    assert not (tmp_path / "out").exists()


def test_the_command_gives_a_wrong_configuration_one_line_and_status_2(tmp_path):
    result = command("run", write_config(tmp_path, experiment("time") | {"output": "run.toml/out"}))
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)


def test_runs_that_start_together_get_a_folder_each(tmp_path):
    config = write_config(tmp_path, experiment("number", events=1000))
    (tmp_path / "out/run-000002").mkdir(parents=True)
    with ThreadPoolExecutor() as pool:
        assert [r.returncode for r in pool.map(command, ["run"] * 3, [config] * 3)] == [0] * 3
    summaries = [json.loads(p.read_text()) for p in sorted(tmp_path.glob("out/*/summary.json"))]
    assert [(summary["run"], summary["events"]) for summary in summaries] == [
        (number, 1000) for number in (3, 4, 5)
    ]


def test_ctrl_c_drains_and_closes_although_every_buffer_is_full(tmp_path):
    tables = experiment("number", events="endless", buffer="1 MB")
    tables["factories"] = {"slow": {"use": f"{USER_CODE}:slow", "seconds": 1e-4}}
    with Stack(write_config(tmp_path, tables)) as stack:
        stack.wait_for_commits(3)
        assert stack.stop() == 0
    run = daqmill.open(stack.folder)
    assert (run.summary["status"], len(run.events)) == ("complete", run.summary["accepted"])
    assert [path.name for path in stack.folder.glob("events-*")] == ["events-0000.arrow"]
    assert all(source["after_end"] > 0 for source in run.summary["sources"].values())
