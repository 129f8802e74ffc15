"""Timed, verified runs of daqmill on the benchmarks' inputs, with default settings."""

import json
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import daqmill
from benchmarks import peers
from benchmarks.inputs import warm_memory
from tools.harness.stack import Stack, write_config

USER_FACTORIES = Path(__file__).with_name("user_factories.py")
# The ways to cluster hits: with a user's own compiled loop, and with the built-in.
CLUSTERING = {
    "own loop": {"clusters": {"use": f"{USER_FACTORIES}:clusters"}},
    "own loop after `sort`": {
        "ordered": {"use": "sort", "by": "channel"},
        "clusters": {"use": f"{USER_FACTORIES}:clusters_of_sorted"},
    },
    "built-in": {"clusters": {"use": "clusters"}},
}


def building(crates, urls=None, every=1, transport="auto", taps=1):
    urls = urls or [file.name for file in crates.files]
    tables = {
        "transport": transport,
        "replicas": {"tap": taps},
        "build": {"by": "number"},
        "sources": {f"crate{i}": {"format": "lmd", "url": url} for i, url in enumerate(urls)},
        "outputs": {"events": {"format": "lmd", "select": "accepted"}},
    }
    if every > 1:
        tables["triggers"] = {"tenth": {"use": f"{Path(__file__).with_name('tenth.py')}:tenth"}}
    return write_config(crates.directory, tables)


def splitting(path, **tables):
    fields = {"time": "<u8", "channel": "<u4", "energy": "<u4"}
    source = {"format": "records", "url": path.name, "fields": fields, "tick": "1 ns"}
    tables["unfolders"] = {"events": {"use": "gap", "gap": "100 ns"}}
    return write_config(
        path.parent, {"build": {"by": "time"}, "sources": {"detector": source}} | tables
    )


def clustering(path, way="built-in"):
    return splitting(
        path,
        factories=CLUSTERING[way],
        folders={"totals": {"use": "sum", "inputs": ["clusters"]}},
        outputs={"sums": {"format": "parquet", "level": "timeslice", "collections": ["totals"]}},
    )


@contextmanager
def started(config, broker):
    """Start a run, with memory in huge pages ready for it.

    NumPy asks for huge pages, which `warm_memory` cannot keep from the host. So some are in use
    here until the run's directory appears.
    """
    huge_pages = np.ones(2**30, np.uint8)
    with Stack(config, *["--broker", broker] * bool(broker), quiet=True) as stack:
        while stack.process.poll() is None and not any(config.parent.glob("out/run-*")):
            time.sleep(0.01)
        del huge_pages
        yield stack


def run(config, broker, verify):
    """Take a run, and return its events a second from the first read to the last commit."""
    with started(config, broker) as stack:
        if stack.process.wait():
            sys.exit(stack.log)
    summary = json.loads((stack.folder / "summary.json").read_text())
    verify(stack.folder)
    shutil.rmtree(stack.folder.parent)
    return summary["events"] / summary["seconds"]


def build_rate(crates, broker, every=1, transport="auto", taps=1):
    config = building(crates, every=every, transport=transport, taps=taps)

    def verify(directory):
        series = [sorted(directory.glob(f"events.{tap}-*.lmd")) for tap in range(taps)]
        crates.verify(*series if taps > 1 else [sorted(directory.glob("*.lmd"))], every=every)

    with crates.warm_memory():
        return run(config, broker, verify)


def live_rate(crates, broker, urls):
    """A live run does not end by itself, so it is timed as DABC is."""
    share = peers.LAST_SHARE_FROM_TCP
    with crates.warm_memory(), started(building(crates, urls), broker) as stack:
        rate = peers.growth_rate(crates, lambda: stack.folder.glob("events-*"), share)
        stack.stop()
    crates.verify(sorted(stack.folder.glob("*.lmd")), count=int((share - 0.01) * crates.events))
    shutil.rmtree(stack.folder.parent)
    return rate


def cluster_rate(path, totals, broker, way="built-in"):
    def verify(directory):
        sums = daqmill.open(directory).arrays().totals
        found = [int(np.sum(sums[name])) for name in ("events", "clusters", "clusters_energy")]
        assert found == list(totals.values())

    with warm_memory(path.parent, 2**30):
        return run(clustering(path, way), broker, verify)


def writing_rate(path, totals, format, broker):
    """The rate at which hits are split into events, which are all written with their hits."""

    def verify(directory):
        events = energy = 0
        for table in daqmill.open(directory).tables(columns=["hits"]):
            hits = table["hits"].combine_chunks().flatten()
            events, energy = events + len(table), energy + hits.field("energy").to_numpy().sum()
        assert (events, energy) == (totals["events"], totals["energy"])

    with warm_memory(path.parent, 2**30):
        return run(splitting(path, outputs={"events": {"format": format}}), broker, verify)


def disk_rate(crates, disk, broker):
    """The rate of building if the output goes to the directory `disk`."""
    (crates.directory / "out").symlink_to(disk, target_is_directory=True)
    with crates.warm_memory(), started(building(crates), broker) as stack:
        if stack.process.wait():
            sys.exit(stack.log)
    summary = json.loads((stack.folder / "summary.json").read_text())
    crates.verify(sorted(stack.folder.glob("*.lmd")))
    (crates.directory / "out").unlink()
    shutil.rmtree(disk)
    disk.mkdir()
    return summary["events"] / summary["seconds"]


def direct_write_rate(crates, disk):
    """The events a second at which `dd oflag=direct` writes as many bytes to `disk`."""
    target, blocks = disk / "dd", crates.events * crates.event_bytes // 2**24
    options = [f"of={target}", "bs=16M", f"count={blocks}", "oflag=direct", "conv=fsync"]
    began = time.perf_counter()
    subprocess.run(["dd", "if=/dev/zero", *options], check=True, capture_output=True)
    seconds = time.perf_counter() - began
    target.unlink()
    return blocks * 2**24 / crates.event_bytes / seconds


def seconds_and_memory(crates):
    """The seconds from command to exit, and the peak memory in bytes, of a run in one process."""
    began = time.perf_counter()
    with started(building(crates), None) as stack:
        memory = stack.peak_memory()
    seconds = time.perf_counter() - began
    crates.verify(sorted(stack.folder.glob("*.lmd")))
    return seconds, memory


def write_rate(crates):
    """The events a second of a loop that only writes as many bytes to a file, from one buffer.

    No program that writes one file can be quicker.
    """
    target, buffer = crates.directory / "written", np.ones(2**20, np.uint8)
    count = crates.events * crates.event_bytes // len(buffer) + 1
    with crates.warm_memory(), target.open("wb", buffering=0) as file:
        began = time.perf_counter()
        for _ in range(count):
            file.write(buffer)
        seconds = time.perf_counter() - began
    target.unlink()
    return count * len(buffer) / crates.event_bytes / seconds


def copy_rate(files, events):
    """Return the events a second at which the input can be copied to one new file."""
    target = files[0].with_name("copy")
    with (
        warm_memory(target.parent, sum(p.stat().st_size for p in files)),
        target.open("wb") as copy,
    ):
        began = time.perf_counter()
        for path in files:
            with path.open("rb") as file:
                shutil.copyfileobj(file, copy, 1 << 20)
        seconds = time.perf_counter() - began
    target.unlink()
    return events / seconds
