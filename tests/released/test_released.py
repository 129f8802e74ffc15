"""Runs that 0.1.0 made open whole, and those that were killed can be finished."""

import json
import os
import socket
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import daqmill
from tests.released import inputs
from tests.released.inputs import EVENTS, FAILING, SOURCES, WILD, adc
from tools.harness.stack import Stack, command, wait_for

CONFIG = Path(inputs.HERE, "run.toml")


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    """Unpacks one experiment, makes it the working directory, and gives its output folder."""

    def unpack(name, rebooted=False):
        with tarfile.open(Path(__file__).with_name("0.1.0.tar.xz")) as archive:
            members = [member for member in archive if member.name.startswith(f"{name}/")]
            archive.extractall(tmp_path, members, filter="data")
        monkeypatch.chdir(tmp_path / name)
        for boot_id in () if rebooted else Path().glob("out/*/.state/seb-*/opened"):
            boot_id.write_text(Path("/proc/sys/kernel/random/boot_id").read_text())
        return tmp_path / name / "out"

    return unpack


def assert_fragments(events, count):
    assert events.key.tolist() == list(range(count))
    expected = [[inputs.words(name, row) for name in SOURCES] for row in range(count)]
    assert events.fragments.words.tolist() == expected
    assert events.fragments.id.tolist() == [[1, 2]] * count


def assert_hits(events, by, rows, lacking=None):
    """`lacking` gives the source that has no part in an event, by row."""
    lacking = lacking or {}
    keys = [row if by == "number" else inputs.ticks("a", row) * inputs.TICK_PS for row in rows]
    assert events.key.tolist() == keys
    assert events.entry.tolist() == rows
    hits = [[adc(name, row) for name in SOURCES if lacking.get(row) != name] for row in rows]
    assert events.hits.adc.tolist() == hits
    assert events.missing.tolist() == [[lacking[row]] if row in lacking else [] for row in rows]


def assert_histogram(run):
    values = np.concatenate(run.events.hits.adc.tolist())
    expected = np.histogram(values, 40, (0, 40_000))[0]
    assert run.histograms["adc"].values().tolist() == expected.tolist()


def counts(run, *names):
    return [[run.summary["sources"][source][name] for name in names] for source in SOURCES]


def but_for_the_failing(count):
    return [row for row in range(count) if row != FAILING]


@pytest.mark.parametrize("name", ["arrow", "parquet", "ttree", "rntuple", "lmd", "hld", "prdf"])
def test_each_output_format_opens_whole(unpack, name):
    run = daqmill.open(unpack("formats") / "run-000001")
    assert (run.summary["status"], run.summary["events"]) == ("complete", EVENTS["formats"])
    assert_fragments(run.arrays(name), EVENTS["formats"])


@pytest.mark.parametrize("name", ["parquet", "lmd"])
def test_the_files_of_several_taps_are_merged(unpack, name):
    run = daqmill.open(unpack("formats") / "run-000002")
    assert all(sum(map(len, run.part(series, 0))) for series in (f"{name}.0", f"{name}.1"))
    assert_fragments(run.arrays(name), EVENTS["taps"])


def test_the_ledger_lists_its_runs_and_numbers_the_next(unpack):
    unpack("formats")
    assert command("run", CONFIG, "--set", "replicas.tap=1").returncode == 0
    runs = json.loads(command("runs", CONFIG, "--json").stdout)
    assert [(run["run"], run["status"], run["events"]) for run in runs] == [
        (1, "complete", EVENTS["formats"]),
        (2, "complete", EVENTS["taps"]),
        (3, "complete", EVENTS["taps"]),
    ]


def test_set_aside_records_and_histograms_open_whole(unpack):
    run = daqmill.open(unpack("aside"))
    assert (run.summary["status"], run.summary["set_aside"]) == ("degraded", 3)
    assert_hits(run.events, "number", but_for_the_failing(EVENTS["aside"]), {WILD: "a"})
    assert_histogram(run)
    found = {record["cause"]: (record["origin"], record["data"]) for record in run.set_aside}
    assert found.pop("damaged") == ("a", {"hex": inputs.CUT_RECORD.hex()})
    assert found.pop("wild") == ("a", {"key": inputs.WILD_KEY, "adc": WILD})
    assert run.aside_arrays("damaged", "a").raw.tolist() == [inputs.CUT_RECORD]
    assert run.aside_arrays("wild", "a").key.tolist() == [inputs.WILD_KEY]
    [(origin, event)] = found.values()
    assert (origin, event["key"]) == ("total", FAILING)
    assert [hit["adc"] for hit in event["hits"]] == [adc(name, FAILING) for name in SOURCES]


@pytest.mark.parametrize("by", ["number", "time"])
def test_a_killed_run_of_files_is_finished(unpack, by):
    out = unpack(f"file-{by}", rebooted=True)
    killed = daqmill.open(out)
    assert killed.summary["status"] == "running"
    assert FAILING < killed.summary["events"] < EVENTS["file"]
    assert_hits(killed.events, by, but_for_the_failing(killed.summary["events"]))

    result = command("run", CONFIG, "--resume")
    assert result.returncode == 3, result.stderr  # for the event on which user code raises
    run, rows = daqmill.open(out), but_for_the_failing(EVENTS["file"])
    assert_hits(run.events, by, rows)
    assert run.events.total.tolist() == [adc("a", row) + adc("b", row) for row in rows]
    assert_histogram(run)
    assert counts(run, "read", "built", "set_aside") == [[EVENTS["file"], EVENTS["file"], 0]] * 2
    assert [(each["cause"], each["origin"]) for each in run.set_aside] == [("failed", "total")]


@pytest.mark.parametrize(
    ("name", "absent", "rebooted"),
    [("live-number", (), False), ("live-number", (), True), ("live-absent", inputs.ABSENT, False)],
)
def test_a_killed_run_of_pipes_is_finished_from_its_spools(unpack, name, absent, rebooted):
    """Pipes of records are not read on after a restart, so the run ends by itself."""
    out, lacking, sent = unpack(name, rebooted), dict.fromkeys(absent, "b"), EVENTS["live"]
    killed = daqmill.open(out)
    assert max(absent, default=0) < killed.summary["events"] < sent
    assert_hits(killed.events, "number", list(range(killed.summary["events"])), lacking)

    for source in SOURCES:
        os.mkfifo(f"{source}.pipe")
    result = command("run", CONFIG, "--resume")
    assert result.returncode == 3, result.stderr
    run = daqmill.open(out)
    assert_hits(run.events, "number", list(range(sent)), lacking)
    assert counts(run, "read", "built", "missing") == [
        [sent, sent, 0],
        [sent - len(absent), sent - len(absent), len(absent)],
    ]


def move_to_free_ports(out):
    with socket.socket(type=socket.SOCK_DGRAM) as a, socket.socket(type=socket.SOCK_DGRAM) as b:
        for stored, probe in (":47101", a), (":47102", b):
            probe.bind(("127.0.0.1", 0))
            free = f":{probe.getsockname()[1]}"
            CONFIG.write_text(CONFIG.read_text().replace(f'{stored}"', f'{free}"'))
            with closing(sqlite3.connect(out / "ledger.sqlite")) as ledger, ledger:
                change = "UPDATE runs SET configuration = replace(configuration, ?, ?)"
                ledger.execute(change, (f'{stored}"', f'{free}"'))


def test_a_killed_run_of_datagrams_is_finished_from_its_spools(unpack):
    out, sent = unpack("live-time"), EVENTS["live"]
    killed = daqmill.open(out)
    assert 0 < killed.summary["events"] < sent
    assert_hits(killed.events, "time", list(range(killed.summary["events"])))

    move_to_free_ports(out)
    with Stack(CONFIG, "--resume") as stack:
        wait_for(lambda: stack.log.count("listening on") == 2 or stack.process.poll() is not None)
        assert stack.stop() == 3
    run = daqmill.open(out)
    assert_hits(run.events, "time", list(range(sent)))
    assert counts(run, "read", "built", "lost") == [[sent, sent, 0]] * 2
