"""What a channel table costs: `python -m benchmarks.channel_table`.

Hits of 2 boards with 16 channels are split into events and written to Parquet. Each run with a
table is compared with one on a file whose hits have the right times already.
"""

import shutil

import numpy as np

import daqmill
from benchmarks.timing import Stopwatch, heading, measure_groups, row

# The input is a stretch of events that is repeated.
STRETCHES, STRETCH_EVENTS, HITS_AN_EVENT, CHANNELS = 48, 250_000, 4, 32
# Single runs differ by as much as a table costs, so each figure is the median of this many.
TURNS = 11
FIELDS = {"time": "<u8", "board": "<u2", "channel": "<u2", "energy": "<u4"}
CONSTANTS = {"detector": "<i8", "gain": "<f8"}
# Each input has its fields, and the number of columns of its table.
INPUTS = {
    "aligned": (FIELDS, 0),
    "offsets": (FIELDS, 3),
    "complete": (FIELDS | CONSTANTS, 0),
    "constants": (FIELDS, 5),
}
COMPARISONS = {
    "time offsets": ("aligned", "offsets"),
    "offsets and two fields, against a file that has those fields": ("complete", "constants"),
    "offsets and two fields, against a run that writes neither": ("aligned", "constants"),
}


def write_inputs(directory, stretches):
    rng, count = np.random.default_rng(1), STRETCH_EVENTS * HITS_AN_EVENT
    starts = np.cumsum(1000 + rng.exponential(10_000, STRETCH_EVENTS).astype(np.int64))
    time = starts.repeat(HITS_AN_EVENT) + rng.integers(0, 20, count)
    cable, energy = rng.integers(0, CHANNELS, count), rng.integers(0, 8192, count)
    delays, gains = rng.integers(-200, 200, CHANNELS), rng.random(CHANNELS)
    lines = [["board", "channel", "time_offset", *CONSTANTS]]
    lines += [[*divmod(at, 16), f"{-delays[at]} ns", at // 4, gains[at]] for at in range(CHANNELS)]
    for name, (fields, width) in INPUTS.items():
        raw = time + delays[cable] * bool(width)
        hits = np.empty(count, list(fields.items()))
        columns = raw, *divmod(cable, 16), energy, cable // 4, gains[cable]
        for field, values in zip(fields, columns, strict=False):
            hits[field] = values
        hits = hits.take(np.argsort(raw, kind="stable"))
        with (directory / f"{name}.bin").open("wb") as file:
            for _ in range(stretches):
                file.write(hits)
                hits["time"] += int(starts[-1])
        text = "".join(",".join(map(str, line[:width])) + "\n" for line in lines)
        (directory / f"{name}.csv").write_text(text)


def cpu_seconds(directory, events, name):
    fields, has_table = INPUTS[name]
    source = {"format": "records", "url": f"{directory / name}.bin", "tick": "1 ns"}
    source |= {"fields": fields, "channels": f"{directory / name}.csv" if has_table else None}
    config = {
        "output": str(directory / "out"),
        "build": {"by": "time"},
        "sources": {"boards": source},
        "unfolders": {"events": {"use": "gap", "gap": "50 ns"}},
        "outputs": {"events": {"format": "parquet"}},
    }
    with Stopwatch() as watch:
        summary = daqmill.run(config).summary
    assert (summary["status"], summary["events"]) == ("complete", events)
    shutil.rmtree(directory / "out")
    return watch.cpu


def tables(directory, scale):
    stretches = max(round(STRETCHES * scale), 1)
    events = stretches * STRETCH_EVENTS
    write_inputs(directory, stretches)
    turns = [[cpu_seconds(directory, events, name) for name in INPUTS] for _ in range(TURNS)]
    medians = np.median(turns, axis=0) / events / HITS_AN_EVENT * 1e9
    ns_a_hit = dict(zip(INPUTS, medians, strict=True))
    heading("the table has", "CPU ns a hit without it", "with it", "its share of the run")
    for title, names in COMPARISONS.items():
        without, with_table = map(ns_a_hit.get, names)
        row(title, f"{without:.0f}", f"{with_table:.0f}", f"{1 - without / with_table:.0%}")


if __name__ == "__main__":
    measure_groups(__doc__, tables)
