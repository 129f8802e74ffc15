"""examples/test_beam, against the true events of its simulation.

The scan has two runs. With `WHOLE_SCAN=1` it has ten, and is also taken without kills and over
RabbitMQ.
"""

import os
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
from bisect import bisect_left, bisect_right
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from daqmill.launch.broker import free_ports
from tools.harness.shifts import Up
from tools.harness.stack import wait_for

EXAMPLE = Path(__file__).parents[2] / "examples/test_beam"
BEAM = runpy.run_path(EXAMPLE / "simulation/beam.py")
WHOLE = "WHOLE_SCAN" in os.environ
THRESHOLDS = range(20, 120, 10) if WHOLE else (20, 100)
MASKED = (128, 128)
TICK_PICOSECONDS = 25_000


@pytest.fixture
def example(tmp_path):
    """A copy of the example on free ports, whose three programs are running."""
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("out"))
    ports = dict(zip(map(str, range(8771, 8777)), map(str, free_ports(6)), strict=True))
    for path in tmp_path / "experiment.toml", tmp_path / "simulation/instrument.py":
        path.write_text(re.sub(r"877\d", lambda port: ports[port[0]], path.read_text()))
    with ExitStack() as programs:
        logs = [tmp_path / f"{name}.log" for name in ("tlu", "strips", "plane")]
        for log in logs:
            arguments = [sys.executable, tmp_path / f"simulation/{log.stem}.py"]
            program = subprocess.Popen(arguments, stdout=programs.enter_context(log.open("w")))
            programs.callback(programs.enter_context(program).kill)
        wait_for(lambda: all("ready" in log.read_text() for log in logs))
        yield tmp_path


def true_events(run, frames, threshold):
    """Each trigger's time and amplitude, its strips, and the pixels in its window."""
    particles = [each for frame in range(frames) for each in BEAM["particles"](run, frame).tolist()]
    pixels = sorted(
        (fine * TICK_PICOSECONDS // 16, x, y, tot)
        for frame in range(frames + 1)
        for fine, x, y, tot in BEAM["pixels"](run, frame)
        if (x, y) != MASKED
    )
    times = [pixel[0] for pixel in pixels]
    for tick, x, _, amplitude in particles:
        if amplitude >= threshold:
            time = tick * TICK_PICOSECONDS
            near = pixels[bisect_left(times, time - 25_000) : bisect_right(times, time + 100_000)]
            yield [(time, amplitude)], BEAM["strips"](x, amplitude), near


def written_events(run):
    def items(collection, *fields):
        columns = (run.events[collection][field].tolist() for field in fields)
        return [sorted(zip(*event, strict=True)) for event in zip(*columns, strict=True)]

    return zip(
        items("tlu", "time", "amplitude"),
        items("strips", "strip", "adc"),
        items("pixels", "time", "x", "y", "tot"),
        strict=True,
    )


def kill_twice(up):
    """Kill the SEBs and the modules while one run takes data, and again while the next stops."""
    middle = len(THRESHOLDS) // 2
    moments = [
        lambda status: status["run"] >= middle and (status["summary"] or {}).get("events"),
        lambda status: status["run"] > middle and status["state"] not in ("starting", "running"),
    ]
    for is_due in moments:
        up.when(lambda status, is_due=is_due: status["run"] and is_due(status))
        victims = {*up.services("seb"), *up.services("device")}
        assert len(victims) >= 4
        for process in victims:
            process.kill()


def assert_true_events(up, rows):
    log = (up.config.parent / "tlu.log").read_text()
    taken = re.findall(r"run (\d+): (\d+) triggers in (\d+) frames at (\d+) mV", log)
    for threshold, row, line in zip(THRESHOLDS, rows, taken, strict=True):
        number, triggers, frames, applied = map(int, line)
        run = up.opened(number)
        assert (run.summary["status"], run.summary["warnings"]) == ("complete", [])
        assert [source["after_end"] for source in run.summary["sources"].values()] == [0, 0, 0]
        assert (row["run"], row["events"], applied) == (number, triggers, threshold)
        assert list(written_events(run)) == list(true_events(number, frames, threshold))


@pytest.mark.parametrize("fate", ["undisturbed", "killed"] if WHOLE else ["killed"])
@pytest.mark.parametrize("bus", ["local", "rabbitmq"] if WHOLE else ["local"])
def test_a_threshold_scan_gives_the_true_events(example, request, bus, fate):
    tables = tomllib.loads((example / "experiment.toml").read_text())
    tables["partition"] = f"test-{os.urandom(4).hex()}"
    options = ["--broker", request.getfixturevalue("broker")] if bus == "rabbitmq" else []
    with ThreadPoolExecutor() as pool, Up(example, tables, *options) as up:
        up.idle()
        assert up.control.call("plane", "mask", x=MASKED[0], y=MASKED[1]) == 1
        kills = pool.submit(kill_twice, up) if fate == "killed" else None
        rows = up.control.scan({"modules.tlu.threshold": THRESHOLDS}, duration="1.5 s")
        if kills:
            kills.result()
        up.when(
            lambda status: status["modules"]["tlu"]["values"] == {"triggers": rows[-1]["events"]}
        )
    assert_true_events(up, rows)
