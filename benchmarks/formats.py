"""Each reader and writer by CPU time, on a small and a large input; and UDP through a whole run.

Payloads are counters, which compress better than real data. Writing includes fsync.
"""

import json
import shutil
import socket
import tempfile
import time
from functools import partial
from pathlib import Path

import awkward as ak
import numpy as np
import uproot

from benchmarks.inputs import HIT, SOURCES, Crates, mbs_events
from benchmarks.timing import Stopwatch, arguments, heading, row
from daqmill.building.events import build_events
from daqmill.config.load import validate
from daqmill.data.batch import Batch
from daqmill.engine.allocator import keep_memory
from daqmill.runs.info import run_info
from daqmill.runs.journal import last_record
from daqmill.runs.raw_files import chunks, rows_to_arrow
from daqmill.services.seb.reader import ReadRequest, SourceReader
from daqmill.wire.messages_pb2 import Anchor
from tools.harness.stack import Stack, wait_for, write_config

SMALL, LARGE, CHUNK, PAYLOAD = 4e6, 1e9, 4 << 20, 64
FIELDS = {"time": "<u8", "channel": "<u4", "energy": "<u4"}
# Each with its share of the large input: the slowest would take minutes on all of it.
OUTPUTS = {
    "lmd": ({"format": "lmd"}, 1),
    "hld": ({"format": "hld"}, 1),
    "prdf": ({"format": "prdf"}, 1),
    "arrow": ({"format": "arrow"}, 1),
    "parquet": ({"format": "parquet"}, 1),
    "root, TTree": ({"format": "root"}, 1),
    "root, RNTuple": ({"format": "root", "container": "rntuple"}, 0.2),
    "lmd, gzip": ({"format": "lmd", "compression": "gzip"}, 0.1),
    "prdf, lzo": ({"format": "prdf", "compression": "lzo"}, 0.2),
    "prdf, zlib": ({"format": "prdf", "compression": "zlib"}, 0.1),
    "prdf, bzip2": ({"format": "prdf", "compression": "bzip2"}, 0.02),
}
_UDP_SEGMENT = 103  # Linux cuts one send into datagrams of this size


def configured(folder, by, sources, **tables):
    return validate({"build": {"by": by}, "sources": sources} | tables, folder)


def source(folder, by, **keys):
    return configured(folder, by, {"only": keys}).sources["only"]


def write_events(crates, keys, count):
    """At least the first `count` events, a slice and a commit at a time, as the tap writes them."""
    sources = {path.stem: {"format": "lmd", "url": path.name} for path in crates.files}
    outputs = {"events": keys | {"max_size": "10 GB"}}
    config, folder = configured(crates.folder, "number", sources, outputs=outputs), crates.folder
    sink = config.outputs["events"].open("events", ["f"], run_info(config, 1, folder, 0), None)
    watch, written, roles = Stopwatch(), 0, np.zeros(SOURCES, np.uint8)
    for read in zip(*(chunks(s, CHUNK // SOURCES) for s in config.sources.values()), strict=True):
        runs = {"f": list(enumerate(chunk.rows for chunk in read))}
        table, _ = build_events(runs, roles, ["lmd"] * SOURCES, 0, 2**32)
        with watch:
            sink.write(sink.prepare(Batch(1, 0, 0, {"event": table})))
            sink.sync()
        if (written := written + len(table)) >= count:
            break
    with watch:
        sink.finish()
        sink.sync()
        sink.settle()
        sink.close()
    return next(folder.glob("events-0000.*")), written, watch.cpu


def read_events(path, format, count):
    raw = format in ("lmd", "hld", "prdf")
    reader = source(path.parent, "number", format=format if raw else "run", url=path.name)
    watch, seen = Stopwatch(), 0
    for chunk in watch.timed(chunks(reader, CHUNK)):
        table = rows_to_arrow(reader, chunk.rows)
        numbers = np.arange(seen + 1, seen + 1 + len(table), dtype="u4")
        assert not chunk.damage and np.array_equal(table["key"], numbers)
        if len(table):
            events = mbs_events(numbers, range(SOURCES), PAYLOAD)
            right = events[:, 4:].reshape(len(table), SOURCES, -1)[:, :, 3:]
            words = table.columns[-1].chunk(0).flatten().field("words").flatten()
            assert np.array_equal(words.to_numpy().reshape(right.shape), right)
        seen += len(table)
    assert seen == count
    return watch.cpu


def events(folder, options):
    heading(
        f"events of {SOURCES} x {PAYLOAD} B, in MB of LMD a CPU second",
        *("write 4 MB", "read 4 MB", "large input, MB", "write", "read", "size against LMD"),
    )
    size = Crates(folder, 0, PAYLOAD).event_bytes
    large = max(LARGE * options.scale, SMALL)
    crates = Crates(folder, int(large / size), PAYLOAD).write()

    def rates(keys, wanted):
        path, count, writing = write_events(crates, keys, wanted / size)
        reading, stored = read_events(path, keys["format"], count), path.stat().st_size
        path.unlink()
        megabytes = count * size / 1e6
        cells = (f"{value:,.0f}" for value in (megabytes, megabytes / writing, megabytes / reading))
        return *cells, f"{stored / count / size:.2f}"

    for name, (keys, share) in OUTPUTS.items():
        rates(keys, 1)  # loads its libraries and kernels
        row(name, *rates(keys, 0.8 * SMALL)[1:3], *rates(keys, large * share))


def some_hits(count):
    random, hits = np.random.default_rng(1), np.empty(count, HIT)
    hits["time"] = 10**12 + random.integers(1, 2_000_000, count).cumsum()
    hits["channel"], hits["energy"] = random.integers(0, [[16], [4096]], (2, count))
    return hits


def compass_csv(hits):
    lines = (f"0;{c};{t};{e};{e // 2};0x4000\n" for t, c, e in hits.tolist())
    return b"BOARD;CHANNEL;TIMETAG;ENERGY;ENERGYSHORT;FLAGS\n", "".join(lines).encode()


def compass_binary(hits):
    records = np.zeros(len(hits), "<u2,<u2,<u8,<u2,<u2,<u4")
    records["f1"], records["f2"], records["f3"] = hits["channel"], hits["time"], hits["energy"]
    return b"\xe5\xca", records.tobytes()


def read_hits(encode, keys, folder, size):
    """The reader does not sort, so one stretch of hits is repeated."""
    hits, path = some_hits(50_000), folder / "hits"
    header, block = encode(hits)
    repeats = max(round(size / len(block)), 1)
    with path.open("wb") as file:
        file.writelines([header, *[block] * repeats])
    watch, totals = Stopwatch(), np.zeros(3, np.int64)
    for chunk in watch.timed(chunks(source(folder, "time", url=path.name, **keys), CHUNK)):
        rows = chunk.rows
        totals += len(rows), rows.key.sum(), int(rows.data["energy"].sum())
    right = np.array([len(hits), hits["time"].sum(), hits["energy"].sum()], np.int64) * repeats
    assert np.array_equal(totals, right)
    return path.stat().st_size, totals[0], watch.cpu


def write_tpx3(path, size):
    """A quad at 10 M hits a second. Its chips take turns, and each is out of order by 2 us."""
    random, shape, turns = np.random.default_rng(1), (8, 4, 1024), 8  # of the 14-bit coarse time
    coarse = np.sort(random.integers(0, turns * 2**14 - 80, (4, 8 * 1024)))
    coarse = coarse.reshape(4, 8, 1024).swapaxes(0, 1) + random.integers(0, 80, shape)
    address, tot = random.integers(0, 2**16, shape), random.integers(1, 1024, shape)
    block = np.empty((8, 4, 1025), np.int64)
    block[..., 0] = int.from_bytes(b"TPX3", "little") | np.arange(4) << 32 | 8 * 1024 << 48
    words = -5 << 60 | address << 44 | coarse % 2**14 << 30 | tot << 20
    repeats = max(round(size / block.nbytes), 1)
    with path.open("wb") as file:
        for repeat in range(repeats):
            block[..., 1:] = words | (coarse >> 14) + turns * repeat & 0xFFFF
            file.write(block)
    return [tot.size * repeats, int(tot.sum()) * repeats]


def sort_tpx3(folder, size):
    """All that an SEB does before its buffer."""
    right = write_tpx3(folder / "hits", size)
    config = configured(folder, "time", {"quad": {"format": "tpx3", "url": "hits"}})
    intake, watch, found = SourceReader(config, "quad", 1), Stopwatch(), [0, 0]
    with watch:
        reading = intake.read(ReadRequest(None))
    order = ReadRequest(Anchor(source="quad", key=reading.first))
    while not (reading.ended and reading.steps):
        with watch:
            reading = intake.read(order)
        for rows in (rows for step, _ in reading.steps for rows in step.blocks):
            assert (rows.key[1:] >= rows.key[:-1]).all()
            found = [found[0] + len(rows), found[1] + int(rows.data["tot"].sum())]
    intake.close(forget=True)
    assert found == right
    return (folder / "hits").stat().st_size, right[0], watch.cpu


def write_podio(path, clusters, events):
    """An RNTuple of 20 particles an event, with two daughters each. Masses number the events."""
    random, count = np.random.default_rng(1), 20 * events
    spans = np.tile(np.arange(0, 40, 2, dtype="u4"), events)
    particles = {name: random.normal(size=count) for name in ("px", "py", "pz")}
    particles |= {"daughters_begin": spans, "daughters_end": spans + 2}
    daughters = ak.zip({"index": random.integers(0, 20, 2 * count, "i4"), "collectionID": 1})
    with uproot.recreate(path, compression=uproot.ZSTD(1)) as file:
        for cluster in range(clusters):
            mass = np.repeat(np.arange(events) + cluster * events, 20)
            branches = {
                "particles": ak.unflatten(ak.zip(particles | {"mass": mass}), np.full(events, 20)),
                "_particles_daughters": ak.unflatten(daughters, np.full(events, 40)),
            }
            if cluster:
                file["events"].extend(branches)
            else:
                file["events"] = branches
        info = ak.Array([[{"name": "particles", "collectionID": 1}]])
        file["podio_metadata"] = {"events___CollectionTypeInfo": info}


def read_podio(folder, size):
    """Clusters of up to 50 MB, on a quarter of the other readers' input."""
    wanted = max(int(size / 4 / 500), 1)
    clusters = 1 + wanted // 100_000
    write_podio(folder / "hits", clusters, wanted // clusters)
    watch, seen = Stopwatch(), 0
    for chunk in watch.timed(chunks(source(folder, "number", format="podio", url="hits"), CHUNK)):
        masses = chunk.rows.nested.particles.mass
        assert ak.all(masses == np.arange(seen, seen + len(masses)))
        seen += len(masses)
    assert seen == wanted // clusters * clusters
    return (folder / "hits").stat().st_size, seen, watch.cpu


def hits(folder, options):
    heading("reader, a CPU second", "small input, MB", "MB", "large input, MB", "MB", "rows")
    records = {"format": "records", "fields": FIELDS, "tick": "1 ps"}
    readers = {
        "records": (partial(read_hits, lambda hits: (b"", hits.tobytes()), records)),
        "compass, binary": (partial(read_hits, compass_binary, {"format": "compass"})),
        "compass, CSV": (partial(read_hits, compass_csv, {"format": "compass"})),
        "tpx3, with sorting": sort_tpx3,
        "podio, RNTuple": read_podio,
    }
    for name, read in readers.items():
        cells = []
        for size in 1, SMALL, LARGE * options.scale:
            size, rows, seconds = read(folder, size)
            cells += [f"{size / 1e6:,.0f}", f"{size / 1e6 / seconds:,.0f}"]
        row(name, *cells[2:], f"{rows / seconds:,.0f}")


class Board:
    """Sends numbered datagrams of hits that are 1 ns apart, several for each call."""

    def __init__(self, port, hits):
        self.socket, self.sent, self.hits = socket.socket(type=socket.SOCK_DGRAM), 0, hits
        self._burst = np.zeros(50, [("sequence", "<u4"), ("hits", HIT, hits)])
        self._times = np.arange(50 * hits).reshape(50, hits)
        self.socket.setsockopt(socket.SOL_UDP, _UDP_SEGMENT, self._burst.itemsize)
        self.socket.connect(("127.0.0.1", port))

    def send(self):
        self._burst["sequence"] = np.arange(self.sent, self.sent + len(self._burst))
        self._burst["hits"]["time"] = self._times + self.sent * self.hits
        self.socket.send(self._burst)
        self.sent += len(self._burst)

    def catch_up(self, stack):
        """Go on slowly, until all that was sent so far is committed or known to be lost."""
        wanted = self.sent * self.hits

        def committed():
            self.send()
            record = last_record(stack.folder)
            return record and record["summary"]["sources"]["board"].get("last", -1) >= wanted

        wait_for(committed)


def receive(folder, rate, seconds, hits):
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    keys = {"format": "records", "url": f"udp://127.0.0.1:{port}", "fields": FIELDS}
    keys |= {"header": {"sequence": "<u4"}, "tick": "1 ps", "disorder": "10 ns"}
    tables = {"build": {"by": "time", "timeslice": "1 ns"}, "sources": {"board": keys}}
    tables["outputs"] = {"hits": {"format": "arrow", "level": "timeslice"}}
    with Stack(write_config(folder, tables), quiet=True) as stack:
        server = wait_for(lambda: [s for s in stack.services() if s.net_connections("udp")])[0]
        board = Board(port, hits)
        board.catch_up(stack)
        before, cpu, began = board.sent, sum(server.cpu_times()[:2]), time.perf_counter()
        while (elapsed := time.perf_counter() - began) < seconds:
            if rate and board.sent - before > rate * elapsed:
                time.sleep(0.0002)
            else:
                board.send()
        offered, cpu = board.sent - before, sum(server.cpu_times()[:2]) - cpu
        board.catch_up(stack)
        time.sleep(0.2)
        stack.stop()
        board.socket.close()
    counts = json.loads((stack.folder / "summary.json").read_text())["sources"]["board"]
    assert counts["built"] + counts["lost"] * hits == board.sent * hits, (counts, board.sent)
    shutil.rmtree(stack.folder.parent)
    cells = (offered / elapsed, board.sent, counts["built"] // hits, counts["lost"])
    return *(f"{cell:,.0f}" for cell in cells), f"{cpu / elapsed:.2f}"


def udp(folder, options):
    heading("UDP to Arrow, whole run", "datagrams a second", "sent", "built", "lost", "cores")
    seconds = max(options.scale, 0.2)
    row("132 B, paced", *receive(folder, 100_000, 5 * seconds, 8))
    row("1,284 B, paced", *receive(folder, 100_000, 5 * seconds, 80))
    row("1,284 B, flat out", *receive(folder, None, 2 * seconds, 80))


def main():
    groups = {group.__name__: group for group in (events, hits, udp)}
    options = arguments(__doc__, groups).parse_args()
    keep_memory()  # as every service does
    for name in options.only:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            groups[name](Path(folder), options)


if __name__ == "__main__":
    main()
