"""The CPU time of each reader and writer, and the rate of UDP through a whole run.

Readers and writers are measured on a small and a large input. The payloads are counters, which
compress better than real data. The time for writing includes fsync.
"""

import json
import shutil
import socket
import time
from functools import partial

import awkward as ak
import numpy as np
import uproot

from benchmarks.inputs import HIT, SOURCES, Crates, mbs_events
from benchmarks.timing import Stopwatch, heading, measure_groups, row
from daqmill.building.events import build_events
from daqmill.config.load import validate
from daqmill.data.batch import Batch
from daqmill.engine.allocator import keep_memory
from daqmill.rows import START
from daqmill.runs.info import run_info
from daqmill.runs.journal import last_record
from daqmill.runs.raw_files import chunks, rows_to_arrow
from daqmill.services.seb.reader import SourceReader
from daqmill.services.seb.reads import DecisionsSinceRead
from daqmill.wire.messages_pb2 import Anchor
from tools.harness.stack import Stack, wait_for, write_config

# The small input fits the processor's cache, and the large one is far beyond it.
SMALL_BYTES, LARGE_BYTES = 4e6, 1e9
# An SEB reads about this much at once.
CHUNK_BYTES = 4 << 20
# Small fragments show the cost of a format's headers most clearly.
PAYLOAD_BYTES = 64
FIELDS = {"time": "<u8", "channel": "<u4", "energy": "<u4"}
# Each output gets a share of the large input, because the slowest would take minutes on all of it.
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
_UDP_SEGMENT = 103  # the socket option with which Linux cuts one send into datagrams


def configured(directory, by, sources, **tables):
    return validate({"build": {"by": by}, "sources": sources} | tables, directory)


def source(directory, by, **keys):
    return configured(directory, by, {"only": keys}).sources["only"]


def write_events(crates, keys, count):
    """Write at least `count` events as the tap does, with a commit after each slice."""
    sources = {path.stem: {"format": "lmd", "url": path.name} for path in crates.files}
    outputs = {"events": keys | {"max_size": "10 GB"}}
    config, directory = (
        configured(crates.directory, "number", sources, outputs=outputs),
        crates.directory,
    )
    sink = config.outputs["events"].open("events", ["f"], run_info(config, 1, directory, 0), None)
    watch, written, roles = Stopwatch(), 0, np.zeros(SOURCES, np.uint8)
    for read in zip(
        *(chunks(s, CHUNK_BYTES // SOURCES) for s in config.sources.values()), strict=True
    ):
        blocks = {"f": list(enumerate(chunk.rows for chunk in read))}
        table, _ = build_events(blocks, roles, ["lmd"] * SOURCES, 0, 2**32)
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
    return next(directory.glob("events-0000.*")), written, watch.cpu


def read_events(path, format, count):
    raw = format in ("lmd", "hld", "prdf")
    reader = source(path.parent, "number", format=format if raw else "run", url=path.name)
    watch, seen = Stopwatch(), 0
    for chunk in watch.timed(chunks(reader, CHUNK_BYTES)):
        table = rows_to_arrow(reader, chunk.rows)
        numbers = np.arange(seen + 1, seen + 1 + len(table), dtype="u4")
        assert not chunk.damage and np.array_equal(table["key"], numbers)
        if len(table):
            events = mbs_events(numbers, range(SOURCES), PAYLOAD_BYTES)
            right = events[:, 4:].reshape(len(table), SOURCES, -1)[:, :, 3:]
            words = table.columns[-1].chunk(0).flatten().field("words").flatten()
            assert np.array_equal(words.to_numpy().reshape(right.shape), right)
        seen += len(table)
    assert seen == count
    return watch.cpu


def events(directory, scale):
    heading(
        f"events of {SOURCES} x {PAYLOAD_BYTES} B, in MB of LMD a CPU second",
        *("write 4 MB", "read 4 MB", "large input, MB", "write", "read", "size against LMD"),
    )
    size = Crates(directory, 0, PAYLOAD_BYTES).event_bytes
    large = max(LARGE_BYTES * scale, SMALL_BYTES)
    crates = Crates(directory, int(large / size), PAYLOAD_BYTES).write()

    def rates(keys, wanted):
        path, count, writing = write_events(crates, keys, wanted / size)
        reading, stored = read_events(path, keys["format"], count), path.stat().st_size
        path.unlink()
        megabytes = count * size / 1e6
        cells = (f"{value:,.0f}" for value in (megabytes, megabytes / writing, megabytes / reading))
        return *cells, f"{stored / count / size:.2f}"

    for name, (keys, share) in OUTPUTS.items():
        rates(keys, 1)  # This first pass loads the libraries and kernels.
        row(name, *rates(keys, 0.8 * SMALL_BYTES)[1:3], *rates(keys, large * share))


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


def read_hits(encode, keys, directory, size):
    """Time a reader. It does not sort, so the file may repeat one stretch of hits."""
    hits, path = some_hits(50_000), directory / "hits"
    header, block = encode(hits)
    repeats = max(round(size / len(block)), 1)
    with path.open("wb") as file:
        file.writelines([header, *[block] * repeats])
    watch, totals = Stopwatch(), np.zeros(3, np.int64)
    for chunk in watch.timed(chunks(source(directory, "time", url=path.name, **keys), CHUNK_BYTES)):
        rows = chunk.rows
        totals += len(rows), rows.key.sum(), int(rows.data["energy"].sum())
    right = np.array([len(hits), hits["time"].sum(), hits["energy"].sum()], np.int64) * repeats
    assert np.array_equal(totals, right)
    return path.stat().st_size, totals[0], watch.cpu


def write_tpx3(path, size):
    """Write four chips at 10 M hits a second in all. Each chip is out of order by up to 2 us."""
    random, shape = np.random.default_rng(1), (8, 4, 1024)
    wraps = 8  # The 14-bit coarse time wraps so often in one block.
    coarse = np.sort(random.integers(0, wraps * 2**14 - 80, (4, 8 * 1024)))
    coarse = coarse.reshape(4, 8, 1024).swapaxes(0, 1) + random.integers(0, 80, shape)
    address, tot = random.integers(0, 2**16, shape), random.integers(1, 1024, shape)
    block = np.empty((8, 4, 1025), np.int64)
    block[..., 0] = int.from_bytes(b"TPX3", "little") | np.arange(4) << 32 | 8 * 1024 << 48
    words = -5 << 60 | address << 44 | coarse % 2**14 << 30 | tot << 20
    repeats = max(round(size / block.nbytes), 1)
    with path.open("wb") as file:
        for repeat in range(repeats):
            block[..., 1:] = words | (coarse >> 14) + wraps * repeat & 0xFFFF
            file.write(block)
    return [tot.size * repeats, int(tot.sum()) * repeats]


def sort_tpx3(directory, size):
    """Time all that an SEB does before its buffer: decoding, unwrapping and sorting."""
    right = write_tpx3(directory / "hits", size)
    config = configured(directory, "time", {"quad": {"format": "tpx3", "url": "hits"}})
    reader, watch, found = SourceReader(config, "quad", run=1, reach=0), Stopwatch(), [0, 0]
    with watch:
        reading = reader.read(DecisionsSinceRead(None, START))
    request = DecisionsSinceRead(Anchor(source="quad", key=reading.first), START)
    while not (reading.ended and reading.steps):
        with watch:
            reading = reader.read(request)
        for rows in (rows for step in reading.steps for rows in step.blocks):
            assert (rows.key[1:] >= rows.key[:-1]).all()
            found = [found[0] + len(rows), found[1] + int(rows.data["tot"].sum())]
    reader.close(forget=True)
    assert found == right
    return (directory / "hits").stat().st_size, right[0], watch.cpu


def write_podio(path, clusters, events):
    """Write an RNTuple of 20 particles an event. Each has the event's number as its mass."""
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


def read_podio(directory, size):
    """Time the podio reader on clusters of up to 50 MB, with a quarter of the others' input."""
    wanted = max(int(size / 4 / 500), 1)
    clusters = 1 + wanted // 100_000
    write_podio(directory / "hits", clusters, wanted // clusters)
    watch, seen = Stopwatch(), 0
    for chunk in watch.timed(
        chunks(source(directory, "number", format="podio", url="hits"), CHUNK_BYTES)
    ):
        masses = chunk.rows.nested.particles.mass
        assert ak.all(masses == np.arange(seen, seen + len(masses)))
        seen += len(masses)
    assert seen == wanted // clusters * clusters
    return (directory / "hits").stat().st_size, seen, watch.cpu


def hits(directory, scale):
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
        for size in 1, SMALL_BYTES, LARGE_BYTES * scale:
            size, rows, seconds = read(directory, size)
            cells += [f"{size / 1e6:,.0f}", f"{size / 1e6 / seconds:,.0f}"]
        row(name, *cells[2:], f"{rows / seconds:,.0f}")


class Board:
    """A simulated board, which sends numbered datagrams of hits in bursts of fifty."""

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
        """Keep sending slowly, until all that was sent so far is committed or known to be lost."""
        wanted = self.sent * self.hits

        def committed():
            self.send()
            record = last_record(stack.folder)
            return record and record["summary"]["sources"]["board"].get("last", -1) >= wanted

        wait_for(committed)


def receive(directory, rate, seconds, hits):
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    keys = {"format": "records", "url": f"udp://127.0.0.1:{port}", "fields": FIELDS}
    keys |= {"header": {"sequence": "<u4"}, "tick": "1 ps", "disorder": "10 ns"}
    tables = {"build": {"by": "time", "timeslice": "1 ns"}, "sources": {"board": keys}}
    tables["outputs"] = {"hits": {"format": "arrow", "level": "timeslice"}}
    with Stack(write_config(directory, tables), quiet=True) as stack:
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


def udp(directory, scale):
    heading("UDP to Arrow, whole run", "datagrams a second", "sent", "built", "lost", "cores")
    seconds = max(scale, 0.2)
    row("132 B, paced", *receive(directory, 100_000, 5 * seconds, 8))
    row("1,284 B, paced", *receive(directory, 100_000, 5 * seconds, 80))
    row("1,284 B, flat out", *receive(directory, None, 2 * seconds, 80))


if __name__ == "__main__":
    keep_memory()  # Every service does the same when it starts.
    measure_groups(__doc__, events, hits, udp)
