"""Timed, verified runs of daqmill on the benchmarks' inputs, with default settings."""

import json
import shutil
import sys
import time
from pathlib import Path

import numpy as np

import daqmill
from benchmarks import peers
from benchmarks.inputs import warm_memory
from tools.harness.stack import Stack, write_config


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


def clustering(path):
    fields = {"time": "<u8", "channel": "<u4", "energy": "<u4"}
    source = {"format": "records", "url": path.name, "fields": fields, "tick": "1 ns"}
    return write_config(
        path.parent,
        {
            "build": {"by": "time"},
            "sources": {"detector": source},
            "unfolders": {"events": {"use": "gap", "gap": "100 ns"}},
            "factories": {"clusters": {"use": "clusters"}},
            "folders": {"totals": {"use": "sum", "inputs": ["clusters"]}},
            "outputs": {
                "sums": {"format": "parquet", "level": "timeslice", "collections": ["totals"]}
            },
        },
    )


def started(config, broker):
    return Stack(config, *["--broker", broker] * bool(broker), quiet=True)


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
    with crates.warm_memory(), started(building(crates, urls), broker) as stack:
        rate = peers.growth_rate(crates, lambda: stack.folder.glob("events-*"))
        stack.stop()
    crates.verify(sorted(stack.folder.glob("*.lmd")), count=int(0.89 * crates.events))
    shutil.rmtree(stack.folder.parent)
    return rate


def cluster_rate(path, totals, broker):
    def verify(directory):
        sums = daqmill.open(directory).arrays().totals
        found = [int(np.sum(sums[name])) for name in ("events", "clusters", "clusters_energy")]
        assert found == list(totals.values())

    with warm_memory(path.parent, 2**30):
        return run(clustering(path), broker, verify)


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
