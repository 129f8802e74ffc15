"""What the component model costs: `python benchmarks/components.py`. Times are of one core."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import awkward as ak
import numba
import numpy as np

import daqmill
from daqmill.components.execution.guard import Guard
from daqmill.components.plan import compile_plan
from daqmill.config.load import validate
from daqmill.data.batch import Batch, Table
from daqmill.data.counts import Counts, LevelCounts

EVENTS, HITS_AN_EVENT = 125_000, 8


class Hit(NamedTuple):
    channel: int
    energy: float


@daqmill.factory(compiled=True)
def total(hits, *, threshold: int = 1000) -> float:
    energy = 0.0
    for hit in hits:
        if hit.energy > threshold:
            energy += 0.5 * hit.energy
    return energy


@numba.njit
def total_by_hand(events, threshold):
    totals = np.empty(len(events))
    for at in range(len(events)):
        energy = 0.0
        for hit in events[at]:
            if hit.energy > threshold:
                energy += 0.5 * hit.energy
        totals[at] = energy
    return totals


@daqmill.factory(compiled=True)
def strong(hits, *, threshold: int = 1000) -> Iterator[Hit]:
    for hit in hits:
        if hit.energy > threshold:
            yield Hit(hit.channel, 0.5 * hit.energy)


@numba.njit
def strong_by_hand(events, threshold, room):
    offsets, made = np.zeros(len(events) + 1, np.int64), 0
    channel, energy = np.empty(room, np.int64), np.empty(room)
    for at in range(len(events)):
        for hit in events[at]:
            if hit.energy > threshold:
                channel[made], energy[made] = hit.channel, 0.5 * hit.energy
                made += 1
        offsets[at + 1] = made
    return offsets, channel[:made], energy[:made]


@daqmill.factory
def trivial(hits):
    return hits.energy


def best(*calls):
    """The least time of each of `calls`, which take turns so that all meet the same machine."""
    times = np.empty((30, len(calls)))
    for turn, place in np.ndindex(times.shape):
        began = time.process_time()
        calls[place]()
        times[turn, place] = time.process_time() - began
    return times.min(axis=0)


def mapper(uses, hits):
    """A call that takes one slice through a mapper with these factories."""
    tables = {
        "build": {"by": "number"},
        "sources": {"crate": {"format": "simulator", "collection": "hits"}},
        "factories": {f"f{at}": {"use": f"{__file__}:{use}"} for at, use in enumerate(uses)},
        "outputs": {"events": {"format": "arrow"}},
    }
    run, guard = compile_plan(validate(tables, Path.cwd())).start("mapper"), Guard()
    table = Table.of(np.arange(EVENTS), 1, collections={"hits": hits})
    batch = Batch(1, 0, EVENTS, {"event": table}, Counts(levels={"event": LevelCounts(EVENTS)}))
    return lambda: run(1, batch, guard).tables["event"].collections["f0"]


def main():
    random = np.random.default_rng(1)
    sizes = 1 + random.poisson(HITS_AN_EVENT - 1, EVENTS)
    room = int(sizes.sum())
    fields = {name: random.integers(0, 4096, room) for name in ("channel", "energy")}
    hits = ak.unflatten(ak.zip(fields), sizes)
    print(f"a slice of {EVENTS:,} events and {room:,} hits")

    totals, lists = mapper(["total"], hits), mapper(["strong"], hits)
    assert np.array_equal(totals(), total_by_hand(hits, 1000))
    assert np.array_equal(ak.flatten(lists().energy), strong_by_hand(hits, 1000, room)[2])
    for name, ours, by_hand in (
        ("a number", totals, lambda: total_by_hand(hits, 1000)),
        ("a list", lists, lambda: strong_by_hand(hits, 1000, room)),
    ):
        ours, by_hand = best(ours, by_hand)
        print(
            f"compiled per-event factory of {name}: {ours * 1e3:.2f} ms; "
            f"by hand {by_hand * 1e3:.2f} ms; ratio {ours / by_hand:.2f} (aim: 1.5 at most)"
        )

    narrow = ak.values_astype(hits, np.uint16)
    (seconds,) = best(mapper(["trivial"] * 20, narrow))
    print(f"twenty trivial factories: {seconds * 1e3:.2f} ms (aim: under 10)")


if __name__ == "__main__":
    main()
