"""What a channel table costs: `python -m benchmarks.channel_table`.

Hits of 2 boards with 16 channels are split into events and written. Without a table, the file has
the same hits with the right times, so all runs give the same events.
"""

import shutil

import numpy as np

import daqmill
from benchmarks.timing import Stopwatch, heading, measure_groups, row

HITS, HITS_AN_EVENT, CHANNELS, REPEATS = 8_000_000, 4, 32, 3
HIT = np.dtype([("time", "<u8"), ("board", "<u2"), ("channel", "<u2"), ("energy", "<u4")])
FIELDS = {"time": "<u8", "board": "<u2", "channel": "<u2", "energy": "<u4"}


def write_inputs(directory, count):
    """Write the files and the tables, and return the number of events."""
    rng, events = np.random.default_rng(1), count // HITS_AN_EVENT
    starts = np.cumsum(1000 + rng.exponential(10_000, events).astype(np.int64))
    cable, delays = rng.integers(0, CHANNELS, count), rng.integers(-200, 200, CHANNELS)
    hits = np.empty(count, HIT)
    hits["time"] = starts.repeat(HITS_AN_EVENT) + rng.integers(0, 20, count)
    hits["board"], hits["channel"] = divmod(cable, 16)
    hits["energy"] = rng.integers(0, 8192, count)
    for name in ("aligned.bin", "delayed.bin"):
        hits.take(np.argsort(hits["time"], kind="stable")).tofile(directory / name)
        hits["time"] = hits["time"].astype(np.int64) + delays[cable]
    lines = [["board", "channel", "time_offset", "detector", "gain"]]
    lines += [
        [*divmod(at, 16), f"{-delays[at]} ns", at // 4, rng.random()] for at in range(CHANNELS)
    ]
    for name, width in ("offsets.csv", 3), ("constants.csv", 5):
        text = "".join(",".join(map(str, line[:width])) + "\n" for line in lines)
        (directory / name).write_text(text)
    return events


def cpu_seconds(directory, events, table, gain):
    source = {"format": "records", "tick": "1 ns", "fields": FIELDS}
    source["url"] = str(directory / ("delayed.bin" if table else "aligned.bin"))
    config = {
        "output": str(directory / "out"),
        "build": {"by": "time"},
        "replicas": {"atp": 1, "unfolder": 1},
        "sources": {"boards": source | ({"channels": str(directory / table)} if table else {})},
        "unfolders": {"events": {"use": "gap", "gap": "50 ns"}},
        "outputs": {"events": {"format": "parquet"}},
    }
    if gain:
        config["factories"] = {"calibrated": {"use": "linear", "by": "channel", "gain": gain}}
        config["outputs"]["events"]["collections"] = ["calibrated"]
    with Stopwatch() as watch:
        summary = daqmill.run(config).summary
    assert (summary["status"], summary["events"]) == ("complete", events)
    shutil.rmtree(directory / "out")
    return watch.cpu


def tables(directory, scale):
    count = int(HITS * scale) // HITS_AN_EVENT * HITS_AN_EVENT
    events, gains = write_inputs(directory, count), dict.fromkeys(range(16), 0.5)
    cases = {
        "time offsets": ((None, None), ("offsets.csv", None)),
        "offsets, and two more fields that are written": ((None, None), ("constants.csv", None)),
        "the same, with `linear` by the table or by its own constants": (
            (None, gains),
            ("constants.csv", "gain"),
        ),
    }
    heading("the table has", "without, CPU ns a hit", "with", "its share of the run")
    for name, pair in cases.items():
        seconds = [[cpu_seconds(directory, events, *each) for each in pair] for _ in range(REPEATS)]
        without, with_table = np.min(seconds, axis=0) / count * 1e9
        row(name, f"{without:.0f}", f"{with_table:.0f}", f"{1 - without / with_table:.0%}")


if __name__ == "__main__":
    measure_groups(__doc__, tables)
