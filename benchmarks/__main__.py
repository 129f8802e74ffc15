"""The comparison of daqmill with DABC, JANA2, ROOT, `dd` and a plain copy, for `make bench`."""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import hosts, peers, plot, runs
from benchmarks.inputs import Crates, write_hits
from daqmill.config.schema import MAX_SOURCES
from daqmill.launch.broker import LocalBroker

# The bytes of a fragment, and the number of events. Each input is then 1.5 to 4.8 GB, which is
# enough for a run to last for seconds.
PAYLOADS = {"64 B": (64, 8_000_000), "1 kB": (1024, 1_000_000), "50 kB": (50_000, 24_000)}
# The number of events for each mean number of hits in an event, chosen for the same reason.
EVENTS_BY_HITS = {8: 12_000_000, 200: 800_000}
WRITTEN_EVENTS = 3_000_000


class Comparison:
    """The table of results, which is printed row by row as the workloads are measured."""

    def __init__(self, options, broker):
        self.options, self.broker, self.ratios = options, broker, {}
        print("| workload | peer | one process | x peer | x copy | services | x peer | x copy |")
        print("|---|--:|--:|--:|--:|--:|--:|--:|")

    def median(self, rate):
        return statistics.median(rate() for _ in range(self.options.repeats))

    def row(self, name, ours, peer, copy, one_process=True):
        """Print rates in events a second. `ours` takes a broker's URL, or None for one process."""
        cells = [name, f"{peer:,.0f}" if peer else ""]
        for broker in (None, self.broker):
            rate = self.median(partial(ours, broker)) if broker or one_process else 0
            ratio = f"{rate / peer:.1f}" if peer else ""
            if peer:
                self.ratios.setdefault(name, []).append(rate / peer)
            cells += [f"{rate:,.0f}", ratio, f"{rate / copy:.2f}"] if rate else [""] * 3
        print(f"| {' | '.join(cells)} |", flush=True)

    def limit(self, name, bare_loop, peer, copy):
        """Print the rate that the machine allows."""
        rate = self.median(bare_loop)
        ratio, peer = (f"{rate / peer:.1f}", f"{peer:,.0f}") if peer else ("", "")
        print(f"| {name} | {peer} | {rate:,.0f} | {ratio} | {rate / copy:.2f} | | | |", flush=True)

    def building(self, directory, size):
        payload, events = PAYLOADS[size]
        crates = Crates(directory, int(events * self.options.scale), payload).write()
        copy = self.median(partial(runs.copy_rate, crates.files, crates.events))
        peer = peers.DABC and self.median(partial(peers.dabc_rate, crates))
        name, rate = f"4 x {size}", partial(runs.build_rate, crates)
        self.row(name, rate, peer, copy)
        self.limit(f"{name}, a loop that only writes", partial(runs.write_rate, crates), peer, copy)
        if size == "50 kB":
            self.row(f"{name}, two taps", partial(rate, taps=2), peer, copy)
            self.row(f"{name}, 10% kept", partial(rate, every=10), peer, copy)
        if peers.DABC and not self.options.files_only:
            peer = self.median(partial(served, crates, partial(peers.dabc_rate, crates)))

            def live(broker):
                return served(crates, partial(runs.live_rate, crates, broker))

            self.row(f"{name}, from TCP servers", live, peer, copy)
        if size == "50 kB" and not self.options.files_only:
            small = Crates(directory, crates.events // 12, payload).write()
            rate = partial(runs.build_rate, small, transport="broker")
            self.row(f"{name}, through the broker", rate, None, copy, one_process=False)
            kept = partial(rate, every=10)
            self.row(f"{name}, through the broker, 10% kept", kept, None, copy, one_process=False)

    def clustering(self, directory, hits):
        path = directory / "hits.bin"
        totals = write_hits(path, EVENTS_BY_HITS[hits] * self.options.scale, hits)
        copy = self.median(partial(runs.copy_rate, [path], totals["events"]))
        peer = None
        if peers.JANA2:
            first, best = max(
                ((r(), r) for r in peers.jana2_rates(path, totals)), key=lambda p: p[0]
            )
            peer = statistics.median([first, *(best() for _ in range(self.options.repeats - 1))])
        for way in runs.CLUSTERING:
            rate = partial(runs.cluster_rate, path, totals, way=way)
            self.row(f"{hits} hits an event, {way}", rate, peer, copy)

    def writing(self, directory):
        path = directory / "hits.bin"
        totals = write_hits(path, WRITTEN_EVENTS * self.options.scale, 8)
        copy = self.median(partial(runs.copy_rate, [path], totals["events"]))
        peer = peers.ROOT and self.median(partial(peers.root_rate, path, totals))
        for format, name in ("root", "ROOT"), ("parquet", "Parquet"):
            rate = partial(runs.writing_rate, path, totals, format)
            self.row(f"8 hits an event, to {name}", rate, peer if format == "root" else None, copy)

    def disk(self, directory):
        payload, events = PAYLOADS["50 kB"]
        crates = Crates(directory, int(events * self.options.scale), payload).write()
        copy = self.median(partial(runs.copy_rate, crates.files, crates.events))
        with tempfile.TemporaryDirectory(dir=self.options.disk) as name:
            disk = Path(name).absolute()
            peer = self.median(partial(runs.direct_write_rate, crates, disk))
            self.row("4 x 50 kB, to a disk", partial(runs.disk_rate, crates, disk), peer, copy)

    def most_sources(self, directory):
        seconds, memory = runs.seconds_and_memory(Crates(directory, 2000, 64, MAX_SOURCES).write())
        print(f"\n{MAX_SOURCES:,} sources of 2,000 rows: {seconds:.1f} s, {memory / 1e6:,.0f} MB")


def served(crates, rate):
    """Measure `rate` while DABC's servers send the files over TCP."""
    with peers.servers(crates) as urls:
        return rate(urls)


def main():
    workloads = {size.replace(" ", ""): (Comparison.building, size) for size in PAYLOADS}
    workloads |= {f"{hits}hits": (Comparison.clustering, hits) for hits in EVENTS_BY_HITS}
    workloads |= {
        "writing": (Comparison.writing,),
        "disk": (Comparison.disk,),
        "sources": (Comparison.most_sources,),
        "hosts": (lambda report, _: hosts.scaling(report.options.scale),),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=workloads, default=workloads)
    parser.add_argument("--files-only", action="store_true", help="leave out TCP and the broker")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the inputs' size")
    parser.add_argument("--directory", default="/dev/shm", help="needs 12 GB of free space")
    parser.add_argument("--disk", default=".", help="a directory on a real disk")
    parser.add_argument("--plot", metavar="FILE", help="draw the ratios to the peers")
    options = parser.parse_args()
    with LocalBroker() as broker:
        report = Comparison(options, broker.url)
        for name in options.only:
            with tempfile.TemporaryDirectory(dir=options.directory) as directory:
                measure, *arguments = workloads[name]
                measure(report, Path(directory), *arguments)
    if options.plot and report.ratios:
        plot.draw(report.ratios, options.plot)


if __name__ == "__main__":
    main()
