"""The workloads that are compared with no other program, through the interfaces that users call.

A run's seconds count from its first read to its last commit. Its CPU seconds include its start.
"""

import json
import shutil
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import awkward as ak
import numpy as np
import pyarrow.parquet as pq

import daqmill
from benchmarks.formats import FIELDS
from benchmarks.inputs import HIT, LMD_HEADER, TYPE_10_1, write_hits
from benchmarks.timing import Stopwatch, arguments, heading, row
from tools.harness.stack import COMMAND

# So many events of 4 x 64 B take about a second. The other inputs are about as large.
EVENTS = 1_000_000
GAP = {"unfolders": {"events": {"use": "gap", "gap": "100 ns"}}}


@daqmill.factory
def whole_batch(hits):
    return ak.sum(hits.energy, axis=1)


@daqmill.factory(per_event=True)
def per_event(hits) -> int:
    return sum(hit.energy for hit in hits)


@daqmill.factory(compiled=True)
def compiled(hits) -> int:
    total = 0
    for hit in hits:
        total += hit.energy
    return total


def write_lmd(path, source, numbers, sizes):
    """Write a fragment of `sizes` words for each of `numbers`, and return the payloads' sum."""
    lengths = np.broadcast_to(sizes, numbers.shape) + 7
    starts = lengths.cumsum() - lengths
    words = np.random.default_rng(source).integers(0, 4096, lengths.sum(), "u4")
    header = (2 * lengths - 4, TYPE_10_1, 1 << 16, numbers, 2 * lengths - 12, TYPE_10_1, source + 1)
    total = int(words.sum())
    for place, values in enumerate(header):
        total -= int(words[starts + place].sum())
        words[starts + place] = values
    with path.open("wb") as file:
        file.writelines([LMD_HEADER, words])
    return total


class TriggeredFiles:
    """A set of LMD files with given trigger numbers and sizes, and what must be built of them."""

    def __init__(self, directory, sources, **keys):
        self.right, self.sources, self.bytes = Counter(), {}, 0
        for source, (numbers, sizes) in enumerate(sources):
            path = directory / f"crate{source}.lmd"
            self.right["sum"] += write_lmd(path, source, numbers, sizes)
            self.right["fragments"] += len(numbers)
            self.sources[path.stem] = {"format": "lmd", "url": str(path)} | keys
            self.bytes += path.stat().st_size
        counts = np.bincount(np.concatenate([numbers for numbers, _ in sources]))
        self.events = self.right["events"] = np.count_nonzero(counts)

    def tables(self, **output):
        outputs = {"events": {"format": "lmd"} | output}
        return {"build": {"by": "number"}, "sources": self.sources, "outputs": outputs}

    def verify(self, tables):
        found, last = Counter(), -1
        for table in filter(len, tables):
            keys, fragments = table["key"].to_numpy(), table["fragments"].combine_chunks().flatten()
            assert (np.diff(keys, prepend=last) > 0).all()
            total, last = int(fragments.field("words").flatten().to_numpy().sum()), keys[-1]
            found.update(events=len(keys), fragments=len(fragments), sum=total)
        assert found == self.right, (found, self.right)


class Workloads:
    """The groups of workloads. Each workload prints one row of the table."""

    def __init__(self, directory, scale, silent=False):
        self.directory, self.events, self.silent = directory, max(int(EVENTS * scale), 2000), silent
        self.random = np.random.default_rng(1)

    def row(self, name, watch, size, events):
        rates = (
            f"{r:,.0f}"
            for r in (events / watch.wall, size / 1e6 / watch.wall, size / 1e6 / watch.cpu)
        )
        if not self.silent:
            row(name, f"{size / 1e6:,.0f}", f"{watch.wall:.2f}", *rates)

    def run(self, name, tables, size):
        shutil.rmtree(self.directory / "out", ignore_errors=True)
        with Stopwatch() as watch:
            run = daqmill.run(tables | {"output": self.directory / "out"})
        assert not run.set_aside, [(a["cause"], a["data"]["key"]) for a in run.set_aside[:10]]
        watch.wall = run.summary["seconds"]
        self.row(name, watch, size, run.summary["events"])
        return run

    def build(self, name, crates, **output):
        run = self.run(name, crates.tables(**output), crates.bytes)
        crates.verify(run.tables())
        return run

    def command(self, name, size, events, *arguments):
        """Time a daqmill command, including the start of its process."""
        with Stopwatch() as watch:
            result = subprocess.run(
                [COMMAND, *map(str, arguments)], capture_output=True, check=True
            )
        self.row(name, watch, size, events)
        return result.stdout

    def plain(self, share=1):
        return TriggeredFiles(
            self.directory, [(np.arange(1, self.events * share + 1, dtype=int), 16)] * 4
        )

    def building(self):
        numbers, random = np.arange(1, self.events + 1), self.random
        few = numbers[: len(numbers) // 16]

        def case(name, sources, **keys):
            return self.build(name, TriggeredFiles(self.directory, sources, **keys))

        def shuffled(reach):
            return numbers[np.argsort(numbers + reach * random.random(len(numbers)))]

        self.build("4 x 64 B, LMD to LMD", self.plain())
        case("64 x 64 B", [(few, 16)] * 64)
        case("4 x 1 kB", [(few, 256)] * 4)
        case("64 x 1 kB", [(few[: len(few) // 16], 256)] * 64)
        case(
            "random sizes, 0 to 128 B",
            [(numbers, random.integers(0, 33, len(numbers))) for _ in range(4)],
        )
        sizes = np.exp(random.uniform(0, np.log(25_000), (4, len(numbers) // 160))).astype(int)
        case("random sizes, 4 B to 100 kB", [(numbers[: len(each)], each) for each in sizes])
        case("one source of 4 kB, three of 16 B", [(few, 1024)] + [(few, 4)] * 3)
        case(
            "three sources on every 1,000th trigger",
            [(numbers, 80)] + [(numbers[::1000], 16)] * 3,
            role="optional",
        )
        case("out of order by 100 events", [(shuffled(100), 16) for _ in range(4)])
        case("out of order by 100,000 events", [(shuffled(100_000), 16) for _ in range(4)])
        case(
            "30% of fragments missing",
            [(numbers[random.random(len(numbers)) > 0.3], 16) for _ in range(4)],
        )

    def outputs(self):
        crates = self.plain()
        for format in "lmd", "hld", "prdf", "arrow", "parquet", "root":
            run = self.build(f"4 x 64 B to {format}", crates, format=format)
            with Stopwatch() as watch:
                events = daqmill.open(run.folder).events
            assert ak.sum(events.fragments.words) == crates.right["sum"]
            self.row(f"`daqmill.open` of that {format}", watch, crates.bytes, len(events))
        crates = self.plain(0.2)
        self.build("4 x 64 B to root, RNTuple", crates, format="root", container="rntuple")
        self.build("4 x 64 B to lmd, gzip", crates, compression="gzip")

    def commands(self):
        crates, target = self.plain(), self.directory / "converted.parquet"
        files = [source["url"] for source in crates.sources.values()]
        self.command(
            "`convert`, LMD to Parquet", crates.bytes, crates.events, "convert", *files, target
        )
        crates.verify([pq.read_table(target)])
        size, count = crates.bytes / crates.events, max(crates.events // 20, 10)
        text = self.command("`dump`, the first 10", 10 * size, 10, "dump", target)
        assert text.count(b"entry=") == 10
        text = self.command("`dump`", count * size, count, "dump", target, "-n", count)
        assert text.count(b"entry=") == count
        text = self.command(
            "`dump --json`", count * size, count, "dump", target, "-n", count, "--json"
        )
        assert [json.loads(line)["key"] for line in text.splitlines()] == [*range(1, count + 1)]

    def hits(self):
        path = self.directory / "hits.bin"
        right = write_hits(path, 3 * self.events, 8)
        hits = np.fromfile(path, HIT)

        def run(name, *sources, **tables):
            urls = [self.directory / f"hits{place}.bin" for place in range(len(sources))]
            for url, some in zip(urls, sources, strict=True):
                some.tofile(url)
            keys = {"format": "records", "fields": FIELDS, "tick": "1 ns"}
            tables["sources"] = {url.stem: keys | {"url": str(url)} for url in urls}
            return self.run(
                name, {"build": {"by": "time"}} | GAP | tables, sum(s.nbytes for s in sources)
            )

        def split(name, *sources, format="arrow"):
            events = run(name, *sources, outputs={"events": {"format": format}}).events
            assert (len(events), ak.sum(events.hits.energy)) == (right["events"], right["energy"])

        def energies(name, use, some):
            factories = {"energy": {"use": f"{__file__}:{use}"}}
            outputs = {"events": {"format": "arrow", "collections": ["energy"]}}
            events = run(name, some, factories=factories, outputs=outputs).events
            assert ak.sum(events.energy) == some["energy"].sum()

        for format in "arrow", "parquet", "root":
            split(f"8 hits an event, split, to {format}", hits, format=format)
        hot = hits["channel"] % 1024
        split(
            "hits of one hot source and three quiet",
            hits[hot > 2],
            *(hits[hot == i] for i in range(3)),
        )
        split("hits of 4 sources", *(hits[hits["channel"] % 4 == i].copy() for i in range(4)))
        late = hits["time"] + self.random.integers(0, 10**7, len(hits), "u8")
        split("hits out of order by 10 ms", hits[np.argsort(late)])
        spectrum = {"x": "hits.energy", "bins": 4096, "range": [0, 4096]}
        map_ = {
            "x": "hits.energy",
            "y": "hits.channel",
            "bins": [256, 256],
            "range": [[0, 4096], [0, 65536]],
        }
        found = run(
            "a 1D and a 2D histogram of hits", hits, histograms={"spectrum": spectrum, "map": map_}
        ).histograms
        assert np.array_equal(
            found["spectrum"].values(), np.bincount(hits["energy"], minlength=4096)
        )
        assert found["map"].sum() == len(hits)
        energies("a factory in Awkward", "whole_batch", hits)
        energies("a factory per event, compiled", "compiled", hits)
        energies("a factory per event, in Python", "per_event", hits[: 2 * self.events])

    def followers(self):
        """The same triggers and strips, with the strips built by their times and by numbers."""
        numbers = np.arange(1, 2 * self.events + 1)
        times = self.random.integers(500, 1500, len(numbers)).cumsum()
        adc = self.random.integers(0, 4096, 8 * len(numbers))

        def source(name, **columns):
            layout = {field: "<u8" if field in ("time", "number") else "<u2" for field in columns}
            rows = np.empty(len(next(iter(columns.values()))), list(layout.items()))
            for field, values in columns.items():
                rows[field] = values
            rows.tofile(path := self.directory / f"{name}.bin")
            keys = {"format": "records", "url": str(path), "fields": layout, "collection": name}
            return keys | ({"tick": "1 ns"} if "time" in columns else {"follows": "tlu"})

        tlu = source("tlu", time=times, number=numbers)
        window = {"use": "window", "before": "0 ns", "after": "100 ns", "inputs": {"seed": "tlu"}}
        for name, key in {
            "triggers with 8 strips each, by their times": {"time": times.repeat(8)},
            "the same strips as a follower": {"number": numbers.repeat(8)},
        }.items():
            strips = source("strips", **key, strip=adc % 128, adc=adc)
            tables = {
                "build": {"by": "time"},
                "sources": {"tlu": tlu, "strips": strips},
                "unfolders": {"events": window},
                "outputs": {"events": {"format": "arrow"}},
            }
            size = sum(Path(each["url"]).stat().st_size for each in (tlu, strips))
            events = self.run(name, tables, size).events
            assert np.array_equal(events.key, 1000 * times)
            assert np.array_equal(ak.to_numpy(events.strips.adc), adc.reshape(-1, 8))


def main():
    groups = {
        g.__name__: g
        for g in (
            Workloads.building,
            Workloads.outputs,
            Workloads.hits,
            Workloads.followers,
            Workloads.commands,
        )
    }
    options = arguments(__doc__, groups).parse_args()
    heading("workload", "input, MB", "seconds", "events a second", "MB a second", "MB a CPU second")
    for name in options.only:
        # A small pass first loads the libraries and kernels. A command has to load its own.
        for scale in [0] * (name != "commands") + [options.scale]:
            with tempfile.TemporaryDirectory(dir=options.directory) as directory:
                groups[name](Workloads(Path(directory), scale, silent=not scale))


if __name__ == "__main__":
    main()
