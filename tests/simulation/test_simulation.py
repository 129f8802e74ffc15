"""Laws 1 to 5 under random faults. SEEDS sets how many seeds are run, and SEED picks one."""

import os
import random
import tempfile
from pathlib import Path

import pytest
from daqmill.services.controller.machine import Machine
from daqmill.services.tap.lead import Lead

from daqmill.engine import segments
from daqmill.outputs.durable import GrowingFile
from daqmill.rows import END
from tests.simulation.experiments import by_number, by_time
from tests.simulation.scripted import Clock
from tests.simulation.world import Faults, World

SEEDS = (
    [int(os.environ["SEED"])] if "SEED" in os.environ else range(int(os.environ.get("SEEDS", 300)))
)
GROUP = 50


def random_faults(rng):
    def some(*values):
        return rng.choice([0, *values])

    return Faults(
        until=rng.choice([1, 2, 4]),
        drop=some(0.02, 0.1),
        repeat=some(0.05, 0.3),
        delay=some(0.02, 0.1),
        crashes=some(1, 4),
        stalls=some(1),
        leaves=some(1),
        outages=some(0, 0.5),
        torn_commits=some(0.1),
    )


def simulate(seed):
    rng, clock = random.Random(seed), Clock()
    experiment = (by_number if seed % 3 else by_time)(rng, clock)
    with tempfile.TemporaryDirectory() as folder:
        config = experiment.config(Path(folder), rng)
        world = World(config, seed, random_faults(rng), clock, copy=rng.random() < 0.3)
        if stopped := rng.random() < 0.15:
            world.at(rng.uniform(0, 2), world.stop)
        run = world.run()
        assert not world.exit.failure, world.exit.failure
        assert not list(run.folder.glob("events*.part"))
        found, asides = experiment.found(run), run.set_aside
    assert found == (experiment.truth[: len(found)] if stopped else experiment.truth)
    sources = run.summary["sources"].values()
    if not stopped:
        assert [aside["cause"] for aside in asides] == ["wild"] * experiment.wild
        assert sum(source["unclaimed"] for source in sources) == experiment.unclaimed
    for source in sources:
        fates = source["built"] + source["set_aside"] + source["unclaimed"] + source["after_end"]
        assert source["read"] == fates
    for name, fullest in world.fullest.items():
        assert fullest <= 1.5 * config.buffer(name)


@pytest.mark.parametrize("start", range(0, len(SEEDS), GROUP))
def test_the_laws_hold_and_the_run_ends(start):
    for seed in SEEDS[start : start + GROUP]:
        try:
            simulate(seed)
        except Exception as error:
            error.add_note(f"repeat it with SEED={seed}")
            raise


def flush_before_commit(monkeypatch):
    monkeypatch.setattr(Machine, "_flushed", property(lambda self: self._cutter.key))


def flush_without_lag(monkeypatch):
    flushed = property(lambda self: -END if self._committed is None else self._committed)
    monkeypatch.setattr(Machine, "_flushed", flushed)


def keep_what_was_not_committed(monkeypatch):
    init = GrowingFile.__init__

    def careless(self, path, size):
        init(self, path, path.stat().st_size if size and path.suffix == ".part" else size)

    monkeypatch.setattr(GrowingFile, "__init__", careless)


def reuse_memory_that_is_still_read(monkeypatch):
    is_free = segments._Segment.is_free

    def wiped(segment):
        segment.memory[:] = 0  # another payload in its place could lead a kernel out of its arrays
        return is_free(segment)

    monkeypatch.setattr(segments._Segment, "is_free", wiped)


def trust_a_writer_that_has_died(monkeypatch):
    fence = Lead._fence
    monkeypatch.setattr(Lead, "_fence", lambda self: self._fences or fence(self))


@pytest.mark.parametrize(
    "break_a_rule",
    [
        flush_before_commit,
        flush_without_lag,
        keep_what_was_not_committed,
        reuse_memory_that_is_still_read,
        trust_a_writer_that_has_died,
    ],
)
def test_a_broken_rule_is_caught(break_a_rule, monkeypatch):
    break_a_rule(monkeypatch)
    with pytest.raises((AssertionError, KeyError)):
        for seed in range(100):
            simulate(seed)
