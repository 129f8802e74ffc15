"""The CPU time of the readers of other programs' files, and the time of a replay of many runs."""

import shutil
import struct
import subprocess
import sys

import h5py
import numpy as np
import pyarrow as pa
import uproot
from pyarrow import csv, feather, parquet

import daqmill
from benchmarks.formats import CHUNK_BYTES, some_hits, source
from benchmarks.timing import Stopwatch, heading, measure_groups, row
from daqmill.engine.allocator import keep_memory
from daqmill.runs.raw_files import chunks
from tools.harness.stack import write_config

# This is far beyond the processor's cache.
INPUT_BYTES = 200e6
REPLAYED_RUNS = 30


def read_seconds(path, by, count, **keys):
    """The CPU time for the whole file, which must give `count` rows."""
    reader, watch = source(path.parent, by, url=path.name, **keys), Stopwatch()
    reader.template()
    found = 0
    for chunk in watch.timed(chunks(reader, CHUNK_BYTES)):
        assert not chunk.damage
        found += len(chunk.rows)
    assert found == count
    return watch.cpu


def midas_event(payload):
    banks = struct.pack("<4sII", b"ADC0", 4, payload) + bytes(range(8)) * (payload // 8)
    return struct.pack("<HH5I", 1, 1, 0, 0, len(banks) + 8, len(banks), 17) + banks


def raw(directory, scale):
    heading("reader", "MB a CPU second")
    waveform = struct.pack("<6I", 284, 0, 0, 1, 0, 0) + np.arange(130, dtype="<u2").tobytes()
    records = {
        "wavedump, 130 samples": ("wavedump", waveform, 1),
        "midas, banks of 16 B": ("midas", midas_event(16), 2),
        "midas, banks of 1 kB": ("midas", midas_event(1024), 2),
    }
    for name, (format, record, rows) in records.items():
        count = max(int(INPUT_BYTES * scale / len(record)), 1)
        (path := directory / "raw").write_bytes(record * count)
        seconds = read_seconds(path, "number", count * rows, format=format)
        row(name, f"{count * len(record) / 1e6 / seconds:,.0f}")


def write_root(table, path):
    columns = {name: table[name].to_numpy() for name in table.column_names}
    with uproot.recreate(path, compression=uproot.ZLIB(1)) as file:
        tree = file.mktree("hits", {name: values.dtype for name, values in columns.items()})
        for start in range(0, len(table), 100_000):
            tree.extend({name: values[start:][:100_000] for name, values in columns.items()})


def write_hdf5(table, path):
    with h5py.File(path, "w") as file:
        file.update({name: table[name].to_numpy() for name in table.column_names})


def read_hdf5(path):
    with h5py.File(path) as file:
        return [dataset[:] for dataset in file.values()]


def tables(directory, scale):
    """The rates are in MB of the file for CSV, and in MB of the columns for the other formats."""
    heading("table of 16 B hits, MB a CPU second", "daqmill", "its library alone")
    hits = some_hits(max(int(INPUT_BYTES * scale / 16), 1))
    table = pa.table({name: hits[name].copy() for name in hits.dtype.names})
    formats = {
        "CSV": (csv.write_csv, lambda p: csv.read_csv(p, csv.ReadOptions(use_threads=False))),
        "Parquet": (parquet.write_table, lambda p: parquet.read_table(p, use_threads=False)),
        "Arrow, lz4": (feather.write_feather, lambda p: feather.read_table(p, use_threads=False)),
        "ROOT, zlib": (write_root, lambda p: uproot.open(p)["hits"].arrays(library="np")),
        "HDF5": (write_hdf5, read_hdf5),
    }
    for name, (write, read) in formats.items():
        write(table, path := directory / name[:3])
        megabytes = (path.stat().st_size if name == "CSV" else hits.nbytes) / 1e6
        ours = read_seconds(path, "time", len(hits), format="table", tick="1 ps")
        with Stopwatch() as library:
            read(path)
        row(name, f"{megabytes / ours:,.0f}", f"{megabytes / library.cpu:,.0f}")
        path.unlink()


def replays(directory, scale):
    heading("`daqmill run` on stored runs of 1,000 events", "seconds", "CPU seconds")
    analysis = {
        "build": {"by": "time"},
        "unfolders": {"events": {"use": "gap", "gap": "100 ns"}},
        "factories": {"calibrated": {"use": "linear", "gain": 0.9}},
        "histograms": {"energy": {"x": "calibrated.energy", "bins": 1000, "range": [0, 1000]}},
        "outputs": {"events": {"format": "parquet", "collections": ["hits", "calibrated"]}},
    }
    count, simulator = max(round(REPLAYED_RUNS * scale), 2), {"format": "simulator", "events": 1000}
    first = daqmill.run(analysis | {"sources": {"a": simulator}, "output": directory / "stored"})
    for number in range(2, count + 1):
        shutil.copytree(first.folder, first.folder.with_name(f"run-{number:06}"))
    config = write_config(
        directory, analysis | {"sources": {"a": {"format": "run", "url": "stored/run-*"}}}
    )
    with Stopwatch() as watch:
        subprocess.run(
            [sys.executable, "-m", "daqmill", "run", config], check=True, stdout=subprocess.DEVNULL
        )
    with uproot.open(directory / "out/replay-000001/histograms.root") as file:
        assert file["energy"].values().sum() == count * first.histograms["energy"].sum()
    row(f"{count} runs", f"{watch.wall:.1f}", f"{watch.cpu:.1f}")


if __name__ == "__main__":
    keep_memory()  # Every service does the same when it starts.
    measure_groups(__doc__, raw, tables, replays)
