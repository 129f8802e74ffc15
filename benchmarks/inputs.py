"""The inputs of the benchmarks, and the results that each must give."""

import mmap
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

# The comparison with DABC builds events from this many crates.
SOURCES = 4
HIT = np.dtype([("time", "<u8"), ("channel", "<u4"), ("energy", "<u4")])
# These are daqmill's default timeslice, the gap that ends an event, and the length of an event.
TIMESLICE_NS, GAP_NS, SPREAD_NS = 10_000_000, 100, 50
# The type and subtype of an ordinary MBS event or subevent.
TYPE_10_1 = 0x0001000A
LMD_HEADER = np.array([0x7FFFFFF4, 0x00010065, 0, 0, 0xFFFFFFFF, 8, 0, 0, 1, 0, 0, 0], "<u4")


@contextmanager
def warm_memory(directory, size):
    """Keep `size` bytes of free memory ready, for a timed run of any program.

    A virtual machine hands large free blocks back to its host within seconds, and getting them
    again can take longer than the run. A page that is held in each megabyte keeps them small.
    """
    with tempfile.TemporaryFile(dir=directory) as file:
        for _ in range(size >> 20):
            file.write(bytes(1 << 20))
        with mmap.mmap(file.fileno(), 0) as memory:
            for at in range(0, len(memory), 1 << 20):
                memory.madvise(mmap.MADV_REMOVE, at + mmap.PAGESIZE, (1 << 20) - mmap.PAGESIZE)
        yield


def mbs_events(numbers, sources, payload):
    """Make a row of words for each event, with a subevent of `payload` bytes from each source."""
    width = 3 + payload // 4
    events = np.empty((len(numbers), 4 + len(sources) * width), "<u4")
    events[:, :3], events[:, 3] = (2 * events.shape[1] - 4, TYPE_10_1, 1 << 16), numbers
    for place, source in enumerate(sources):
        subevents = events[:, 4 + place * width :][:, :width]
        subevents[:, :3] = (2 * width - 4, TYPE_10_1, source + 1)
        np.add(numbers[:, None] * 7919 + source, np.arange(width - 3, dtype="u4"), subevents[:, 3:])
    return events


@dataclass(frozen=True)
class Crates:
    """A set of LMD files, one for each source, whose every byte follows from the event number."""

    directory: Path
    events: int
    payload: int
    sources: int = SOURCES

    @property
    def files(self):
        return [self.directory / f"src{source}.lmd" for source in range(self.sources)]

    @property
    def event_bytes(self):
        return 16 + self.sources * (12 + self.payload)

    def write(self):
        for source, path in enumerate(self.files):
            with path.open("wb") as file:
                file.write(LMD_HEADER)
                for numbers in self._pieces(np.arange(1, self.events + 1, dtype="u4")):
                    file.write(mbs_events(numbers, [source], self.payload))
        return self

    def warm_memory(self):
        return warm_memory(self.directory, self.events * self.event_bytes * 5 // 4 + 2**30)

    def verify(self, *series, count=None, every=1):
        """Check that the files hold every `every`th event, or the first `count` of those.

        Each series of files must be in order, and each event must be in exactly one of them.
        """
        wanted, found = np.arange(every, self.events + 1, every, dtype="u4")[:count], []
        for paths in series:
            numbers = np.concatenate([self._checked(path, cut=bool(count)) for path in paths])
            assert (np.diff(numbers.astype(int)) > 0).all(), f"{paths[0]} is out of order"
            found.append(numbers)
        assert np.array_equal(np.sort(np.concatenate(found))[:count], wanted), "wrong events"

    def _checked(self, path, cut):
        """Check every byte of a file's events, and return their numbers."""
        header = np.fromfile(path, "<u4", len(LMD_HEADER))
        start = LMD_HEADER.nbytes + 2 * int(header[10:11].sum())  # Word 10 counts a longer header.
        held, rest = divmod(path.stat().st_size - start, self.event_bytes)
        assert cut or not rest, f"{path} ends inside an event"
        if held < 1:
            return np.empty(0, "u4")
        events = np.memmap(path, "<u4", "r", start, (held, self.event_bytes // 4))
        for some in self._pieces(events):
            right = mbs_events(some[:, 3], range(self.sources), self.payload)
            assert np.array_equal(some, right), f"{path} has wrong bytes"
        return np.array(events[:, 3])

    def _pieces(self, numbers):
        step = max(1, 2**20 // self.event_bytes)
        return (numbers[at : at + step] for at in range(0, len(numbers), step))


def write_hits(path, events, mean_hits):
    """Write events about 2 us apart, of clumps on adjacent channels, and return their totals.

    A stretch of about two million hits is repeated. No event crosses a timeslice edge, since the
    peer's program does not follow one there.
    """
    rng = np.random.default_rng(mean_hits)
    timeslices = max(1, round(2e6 / mean_hits / (TIMESLICE_NS / 2000)))
    starts = np.cumsum(1000 + rng.exponential(1000, timeslices * TIMESLICE_NS // 1500).astype(int))
    inside = starts % TIMESLICE_NS < TIMESLICE_NS - 2 * (SPREAD_NS + GAP_NS)
    starts = starts[inside & (starts < timeslices * TIMESLICE_NS)]
    event = np.repeat(np.arange(len(starts)), 1 + rng.poisson(mean_hits - 1, len(starts)))
    clump = np.repeat(np.arange(len(event)), rng.integers(1, 5, len(event)))[: len(event)]
    clump = clump + event  # A clump ends with its event.
    place = np.arange(len(event)) - np.searchsorted(clump, clump)
    hits = np.empty(len(event), HIT)
    hits["time"] = starts[event] + rng.integers(0, SPREAD_NS + 1, len(event))
    hits["channel"] = rng.integers(0, 2**16 - 3, clump[-1] + 1)[clump] + place
    hits["energy"] = rng.integers(1, 4096, len(event))
    clusters = 1 + np.count_nonzero(np.diff(np.sort(event * 2**17 + hits["channel"])) > 1)
    hits = hits[np.argsort(hits["time"], kind="stable")]
    repeats = max(1, round(events / len(starts)))
    with path.open("wb") as file:
        for _ in range(repeats):
            file.write(hits)
            hits["time"] += timeslices * TIMESLICE_NS
    totals = {"events": len(starts), "clusters": clusters, "energy": hits["energy"].sum()}
    return {name: int(value) * repeats for name, value in totals.items()}
