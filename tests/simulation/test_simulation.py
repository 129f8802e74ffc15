"""The laws under random faults. SEEDS sets how many seeds are run, and SEED picks one."""

import math
import os
import random
import tempfile
from pathlib import Path

import pytest

from daqmill.building import silences
from daqmill.disk.durable import GrowingFile
from daqmill.engine import segments
from daqmill.rows import END
from daqmill.services.controller.coordinator import RunCoordinator
from daqmill.services.seb.arrival import ExpectedCounterClock
from daqmill.services.seb.service import Seb
from daqmill.services.seb.stop import BacklogAtStop
from daqmill.services.tap import summary
from daqmill.services.tap.coordinator import CommitCoordinator
from tests.simulation import laws
from tests.simulation.beam import at_the_beam
from tests.simulation.experiments import by_number, by_time
from tests.simulation.followers import followed_beam
from tests.simulation.scripted import Clock
from tests.simulation.world import Faults, World

SEEDS = (
    [int(os.environ["SEED"])] if "SEED" in os.environ else range(int(os.environ.get("SEEDS", 50)))
)
FOLLOWER_SEEDS = SEEDS[: len(SEEDS) // 6 + (len(SEEDS) < 6)]
GROUP = 50
# On a disk, the ledger's syncs would take a fifth of the time. No fault here is a power cut.
MEMORY = "/dev/shm"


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
    with tempfile.TemporaryDirectory(dir=MEMORY) as folder:
        (simulate_beam if seed % 4 == 3 else simulate_script)(seed, rng, clock, Path(folder))


def simulate_script(seed, rng, clock, folder):
    experiment = (by_number if seed % 3 else by_time)(rng, clock)
    world = World(
        experiment.config(folder, rng), seed, random_faults(rng), clock, rng.random() < 0.3
    )
    if stopped := rng.random() < 0.15:
        world.at(rng.uniform(0, 2), world.stop)
    laws.check_any_run(world, run := world.run())
    laws.check_scripted(experiment, run, stopped)


def simulate_beam(seed, rng, clock, folder):
    faults = random_faults(rng) if rng.random() < 0.5 else Faults()
    stopped, paused, stopped_at = rng.random() < 0.4, rng.random() < 0.7, math.inf
    beam = at_the_beam(rng, clock, undisturbed=faults == Faults() and not (stopped and paused))
    world = World(beam.config(folder, rng), seed, faults, clock, rng.random() < 0.3)
    if beam.live and stopped:
        stopped_at = rng.uniform(0.5, beam.times[-1] + 1)
        world.at(stopped_at, world.stop)
        if paused:  # rows pile up before the stop
            world.at(max(stopped_at - rng.uniform(0, 3), 0), world.pause)
    laws.check_any_run(world, run := world.run())
    laws.check_beam(beam, run, stopped_at)


def simulate_followers(seed):
    rng, clock = random.Random(seed), Clock()
    beam = followed_beam(rng, clock)
    with tempfile.TemporaryDirectory(dir=MEMORY) as folder:
        config = beam.config(Path(folder), rng)
        world = World(config, seed, random_faults(rng), clock, rng.random() < 0.3)
        if stopped := rng.random() < 0.2:
            world.at(rng.uniform(0, 2), world.stop)
        laws.check_any_run(world, run := world.run())
        beam.check(run, stopped)


def each_seed(simulation, seeds):
    for seed in seeds:
        try:
            simulation(seed)
        except Exception as error:
            error.add_note(f"repeat it with SEED={seed}")
            raise


@pytest.mark.parametrize("start", range(0, len(SEEDS), GROUP))
def test_the_laws_hold_and_the_run_ends(start):
    each_seed(simulate, SEEDS[start : start + GROUP])


def test_a_late_start_is_an_outage_although_the_beam_pauses_soon_after():
    simulate(2043)


def test_a_narrow_counter_that_starts_late_is_right_although_news_of_the_others_was_held_up():
    simulate(8359)


def test_a_source_whose_only_hit_comes_after_the_stop_has_an_outage():
    simulate(2227)


def test_a_short_pause_that_ends_just_after_a_wrap_is_no_reset():
    simulate(1569)


def test_a_tap_that_restarts_after_the_end_leaves_the_run_concluded():
    simulate(3866)


def test_a_last_row_that_is_a_little_out_of_order_is_no_reset():
    simulate_followers(555)


@pytest.mark.parametrize("start", range(0, len(FOLLOWER_SEEDS), GROUP))
def test_followers_meet_their_true_triggers(start):
    each_seed(simulate_followers, FOLLOWER_SEEDS[start : start + GROUP])


def flush_before_commit(monkeypatch):
    monkeypatch.setattr(RunCoordinator, "_flushed", property(lambda self: self._cutter.key))


def flush_without_lag(monkeypatch):
    flushed = property(lambda self: -END if self._committed is None else self._committed)
    monkeypatch.setattr(RunCoordinator, "_flushed", flushed)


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
    begin = CommitCoordinator._begin_epoch
    monkeypatch.setattr(
        CommitCoordinator, "_begin_epoch", lambda self: self._epochs_begun or begin(self)
    )


def stop_without_reading_what_waits(monkeypatch):
    monkeypatch.setattr(BacklogAtStop, "has_keys", lambda self, step: True)
    monkeypatch.setattr(Seb, "_after_end", lambda self, end, step: ([], len_after(self, end, step)))


def len_after(seb, end, step):
    return sum(map(len, [*seb._buffer.rows_from(end), *step.undecided]))


def read_past_the_buffer(monkeypatch):
    monkeypatch.setattr(Seb, "_full", property(lambda self: False))


def take_no_silence_for_an_outage(monkeypatch):
    monkeypatch.setattr(silences, "_outages", lambda *_: [])


def take_every_silence_for_an_outage(monkeypatch):
    monkeypatch.setattr(silences, "_MISSED_HITS", 1)


def ignore_the_time_of_arrival(monkeypatch):
    monkeypatch.setattr(ExpectedCounterClock, "interval", lambda *_: None)


def give_no_reason(monkeypatch):
    monkeypatch.setattr(summary, "reasons", lambda *_: [])


@pytest.mark.parametrize(
    ("break_a_rule", "law", "first_seed"),
    [
        (flush_before_commit, laws.NotExactlyOnce, 0),
        (flush_without_lag, laws.NotExactlyOnce, 0),
        (keep_what_was_not_committed, laws.NotExactlyOnce, 4),
        (reuse_memory_that_is_still_read, laws.NotExactlyOnce, 0),
        (trust_a_writer_that_has_died, laws.NotExactlyOnce, 0),
        (read_past_the_buffer, laws.MemoryUnbounded, 79),
        (stop_without_reading_what_waits, laws.LostSilently, 83),
        (take_no_silence_for_an_outage, laws.AbsenceHidden, 247),
        (take_every_silence_for_an_outage, laws.StatusUntrue, 19),
        (ignore_the_time_of_arrival, laws.StatusUntrue, 35),
        (give_no_reason, laws.StatusUntrue, 3),
    ],
)
def test_a_broken_rule_is_caught_by_its_law(break_a_rule, law, first_seed, monkeypatch):
    """The search begins at a seed that has caught the rule, and keeps to its kind of run."""
    break_a_rule(monkeypatch)
    for seed in range(first_seed, first_seed + 800, 4):
        try:
            simulate(seed)
        except law:
            return
        except Exception:  # only that law counts
            continue
    pytest.fail(f"no seed breaks {law.__name__}")
