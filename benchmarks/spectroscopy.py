"""What the built-ins and a large matrix cost on one core: `python -m benchmarks.spectroscopy`."""

import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import awkward as ak
import numpy as np

import daqmill
from daqmill.components.histograms import HistogramSink
from daqmill.config.components import Histogram
from daqmill.data.batch import Batch

RANDOM = np.random.default_rng(0)
SAMPLES, HITS = 20_000_000, 2_000_000
COMMITS, ENTRIES_A_COMMIT = 200, 10_000


def seconds(work):
    began = time.process_time()
    work()
    return time.process_time() - began


def rate(count, use, **arguments):
    """Millions of items a second. The first call compiles, so the median leaves it out."""
    call = partial(daqmill.call, use, **arguments)
    return count / statistics.median(seconds(call) for _ in range(5)) / 1e6


def pulses(length):
    shape = np.exp(-np.arange(length) / length) * (np.arange(length) >= length // 4)
    noise = RANDOM.integers(0, 8, (SAMPLES // length, length), np.uint16)
    samples = ak.from_regular(noise + (5000 * shape).astype(np.uint16))
    hits = ak.unflatten(ak.Array({"samples": samples}), 1)
    part = length // 8
    trapezoid = {"hits": hits, "baseline": part, "rise": 2 * part, "flat": part, "decay": length}
    gates = {"short": [2 * part, 3 * part], "long": [2 * part, 6 * part]}
    alone = rate(SAMPLES, "pulses", **trapezoid)
    everything = rate(SAMPLES, "pulses", **trapezoid, fraction=0.3, charges=gates)
    print(f"trapezoid on {length} samples: {alone:.0f} M/s; with all else: {everything:.0f}")


def building():
    fields = {
        "time": np.cumsum(RANDOM.integers(0, 100_000, HITS)),
        "detector": RANDOM.integers(0, 8, HITS),
        "energy": RANDOM.random(HITS),
    }
    timeslices, events = (ak.unflatten(ak.Array(fields), size) for size in (HITS, 4))
    print(f"coincidence: {rate(HITS, 'coincidence', hits=timeslices, window='1 us'):.0f} M hits/s")
    print(f"sum_by: {rate(HITS, 'sum_by', hits=events, by='detector'):.0f} M hits/s")


def matrix(bins):
    """The entries fill the same number of cells at every size, so only the size differs."""
    section = Histogram(x="hits.energy", symmetric=True, bins=bins, range=[0, bins])
    with tempfile.TemporaryDirectory() as directory:
        sink = HistogramSink({"matrix": section}, Path(directory), None)

        def commit(batch):
            sink.write(sink.prepare(batch))
            sink.sync()
            sink.settle()

        random, times = np.random.default_rng(0), []
        for _ in range(COMMITS):
            cells = np.unique(random.integers(0, 1024**2, ENTRIES_A_COMMIT)) * (bins // 1024) ** 2
            pairs = np.stack([cells, np.ones_like(cells)], axis=1)
            batch = Batch(1, 0, 1, {}, histogram_entries={"matrix": pairs})
            times.append(seconds(partial(commit, batch)))
        commit_ms, end = 1000 * statistics.median(times), seconds(sink.finish)
    print(f"{bins} x {bins}: {commit_ms:.2f} ms for each commit, and {end:.2f} s at the end")


if __name__ == "__main__":
    for length in 128, 2000:
        pulses(length)
    building()
    for bins in 1024, 4096, 8192:
        matrix(bins)
