"""Scans, on real services."""

import csv
import json
import signal
import subprocess

import numpy as np
import pytest

import daqmill
from daqmill.monitor.scan import parse_values, steps_of
from tools.harness.stack import COMMAND

PRESCALE = "triggers.odd.prescale"


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("50,100, 1.5,true,a b", [50, 100, 1.5, True, "a b"]),
        ("10:35:10", [10, 20, 30]),
        ("0.3:0.1:-0.1", [0.3, 0.2, 0.1]),
        ("100:200:100ns", ["100 ns", "200 ns"]),
        ('["a,b", [1, 2]]', ["a,b", [1, 2]]),
    ],
)
def test_values_are_read_as_lists_and_ranges(text, values):
    assert parse_values(f"a.b.c={text}") == ("a.b.c", values)


@pytest.mark.parametrize("text", ["a.b.c", "a.b.c=1,,2", "a.b.c=1:5:0", "a.b.c=5:1:1", "a.b.c=[x"])
def test_wrong_values_are_refused_with_their_key(text):
    with pytest.raises(daqmill.ConfigError, match=r"a\.b\.c"):
        parse_values(text)


def test_several_keys_are_combined_or_change_together():
    values = {"a": np.array([1, 2]), "b": "xy"}
    with pytest.raises(daqmill.ConfigError, match="b: "):
        steps_of(values, together=False)
    values["b"] = ["x", "y"]
    combined = [tuple(step.values()) for step in steps_of(values, together=False)]
    assert combined == [(1, "x"), (1, "y"), (2, "x"), (2, "y")]
    assert steps_of(values, together=True) == [{"a": 1, "b": "x"}, {"a": 2, "b": "y"}]
    with pytest.raises(daqmill.ConfigError, match="b has 1"):
        steps_of(values | {"b": ["x"]}, together=True)
    for many in {"a": range(10**12)}, dict([parse_values("a=0:999999999999:1")]):
        with pytest.raises(daqmill.ConfigError, match="500"):
            steps_of(many, together=False)


def test_the_table_has_the_counts_of_each_value(up, tmp_path):
    table = tmp_path / "table.csv"
    result = up.command("scan", f"{PRESCALE}=1,5", "--events", 50, "--csv", table)
    assert result.returncode == 0, result.stderr
    rows = list(csv.DictReader(table.open()))
    assert [line.split() for line in result.stdout.splitlines()] == [
        list(rows[0]),
        *(list(row.values()) for row in rows),
    ]
    for row, prescale in zip(rows, (1, 5), strict=True):
        run = up.opened(int(row["run"]))
        assert run.summary["configuration"]["triggers"]["odd"]["prescale"] == prescale
        assert int(row[PRESCALE]) == prescale
        assert int(row["accepted"]) == len(run.arrays("events"))
        assert int(row["events"]) == run.summary["events"] >= 50
        assert int(row["triggers.odd.fired"]) == run.summary["triggers"]["odd"]["fired"]
        assert int(row["sources.a.read"]) == run.summary["sources"]["a"]["read"]


def test_a_wrong_last_value_is_refused_before_the_first_run(up):
    before = up.control.runs()
    with pytest.raises(daqmill.ConfigError, match=PRESCALE):
        up.control.scan({PRESCALE: [1, 2, -1]}, events=1)
    with pytest.raises(daqmill.ConfigError, match="resume"):
        up.control.scan({PRESCALE: [77]}, events=1, resume=True)
    assert up.control.runs() == before


def test_a_failed_run_ends_the_scan_and_is_taken_again(up):
    rows, values = [], {"factories.faulty.how": ["none", "raise"]}
    for resume in False, True:
        with pytest.raises(daqmill.RunError, match=r"(?s)step 2 of 2.*no good"):
            up.control.scan(values, events=1, resume=resume, on_row=rows.append)
    assert rows[0] == rows[1]
    assert [entry["status"] for entry in up.control.runs()[-3:]] == ["complete", "failed", "failed"]


def test_a_scan_goes_on_after_ctrl_c_a_stop_and_a_kill(up):
    """Each time, the second run is paused long before its limit. Only a kill leaves it open."""
    rates = [f"sources.{name}.rate=2000,100" for name in "ab"]
    options = ["scan", *rates, "--together", "--events", "250", "--json"]
    first = 1 + max([0, *(entry["run"] for entry in up.control.runs())])
    for attempt, (ending, status) in enumerate(
        [(signal.SIGINT, 130), (None, 1), (signal.SIGKILL, -9)]
    ):
        arguments = [COMMAND, *options, "--url", up.url, *["--resume"] * (attempt > 0)]
        with subprocess.Popen(arguments, env=up.environment, stdout=subprocess.PIPE) as process:
            up.when(lambda now, run=first + 1 + attempt: now["run"] == run)
            up.control.pause()
            if ending:
                process.send_signal(ending)
            else:
                up.control.stop()
            printed = process.communicate()[0]
        assert process.returncode == status
        assert ending == signal.SIGKILL or [row["run"] for row in json.loads(printed)] == [first]
    up.control.resume()
    rows = json.loads(up.command(*options, "--resume").stdout)
    assert [row["run"] for row in rows] == [first, first + 3]
    assert all(row["events"] >= 250 for row in rows)
