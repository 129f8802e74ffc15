"""The speed of the podio output, and of the source on what that wrote, on one core."""

import awkward as ak
import numpy as np

from benchmarks.formats import CHUNK_BYTES, chunks, source
from benchmarks.timing import Stopwatch, heading, measure_groups, row
from daqmill.config.load import validate
from daqmill.data.batch import Batch, Table
from daqmill.data.links import collection_id
from daqmill.runs.info import run_info

HITS_PER_CLUSTER, CLUSTERS_PER_EVENT, EVENTS_PER_SLICE = 4, 5, 20_000
TYPES = {"hits": "edm4hep::CalorimeterHit", "clusters": "edm4hep::Cluster"}


def linked_clusters(events):
    random, per_event = np.random.default_rng(1), HITS_PER_CLUSTER * CLUSTERS_PER_EVENT
    count = events * per_event
    hits = ak.zip({"cellID": random.integers(0, 1 << 16, count), "energy": random.random(count)})
    links = ak.zip({"index": np.arange(count) % per_event, "collectionID": collection_id("hits")})
    members = ak.unflatten(links, np.full(count // HITS_PER_CLUSTER, HITS_PER_CLUSTER))
    clusters = ak.zip({"energy": random.random(len(members)), "hits": members}, depth_limit=1)
    return {
        "hits": ak.unflatten(hits, np.full(events, per_event)),
        "clusters": ak.unflatten(clusters, np.full(events, CLUSTERS_PER_EVENT)),
    }


def write_and_read(directory, slices, events):
    """Return the bytes of the file, and the CPU seconds to write it and to read it."""
    tables = {"build": {"by": "number"}, "sources": {"s": {"format": "simulator"}}}
    config = validate(tables | {"outputs": {"o": {"format": "podio", "types": TYPES}}}, directory)
    sink = config.outputs["o"].open("o", list(TYPES), run_info(config, 1, directory, 0), None)
    collections = linked_clusters(events)
    writing, reading, path = Stopwatch(), Stopwatch(), directory / "o-0000.root"
    with writing:
        for number in range(slices):
            table = Table.of(np.arange(events) + number * events, 1, collections=collections)
            sink.write(sink.prepare(Batch(1, 0, 0, {"event": table})))
        for step in sink.finish, sink.sync, sink.settle, sink.close:
            step()
    stored = chunks(source(directory, "number", format="podio", url=path.name), CHUNK_BYTES)
    hits = sum(ak.count(chunk.rows.nested.hits.energy) for chunk in reading.timed(stored))
    assert hits == slices * events * HITS_PER_CLUSTER * CLUSTERS_PER_EVENT
    size = path.stat().st_size
    path.unlink()
    return size, writing.cpu, reading.cpu


def clusters(directory, scale):
    heading("podio, 20 hits in 5 clusters", "file, MB", "written, CPU s", "read, CPU s")
    write_and_read(directory, 1, 10)  # The first use imports the libraries.
    for slices, events in (1, 100), (max(int(10 * scale), 1), EVENTS_PER_SLICE):
        size, *seconds = write_and_read(directory, slices, events)
        row(f"{slices * events:,} events", f"{size / 1e6:.2f}", *(f"{s:.2f}" for s in seconds))


if __name__ == "__main__":
    measure_groups(__doc__, clusters)
