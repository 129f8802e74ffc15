"""Parameters that are changed during a run with random faults, against the true values."""

import os
import random
import tempfile
from bisect import bisect_right
from functools import partial
from pathlib import Path

import awkward as ak
import numpy as np
import pytest

import daqmill
from daqmill.engine.service import CONTROLLER, Command
from daqmill.services.controller.coordinator import RunCoordinator
from daqmill.wire.messages_pb2 import Terms
from tests.simulation import laws
from tests.simulation.scripted import Clock, Readout, configure
from tests.simulation.test_simulation import random_faults
from tests.simulation.world import World

SEEDS = range(int(os.environ.get("SEEDS", 300)) // 10)
EVENTS, SECONDS, REACH_EVENTS, SPACING_NS = 200, 3, 8, 1000


@daqmill.factory
def mark(keys, *, value: int = 0):
    return np.full(len(keys), value)


@daqmill.factory
def marks_around(mark):
    return ak.sum(mark, axis=1)


def configuration(folder, rng, clock, by):
    step = SPACING_NS if by == "time" else 1
    script = [Readout(step * (n + 1), at=SECONDS * n / EVENTS) for n in range(EVENTS)]
    source = {"script": script, "bits": 40} | ({"tick": "1 ns"} if by == "time" else {})
    if rng.random() < 0.7:
        source |= {"clock": clock, "timeout": "1 h", "disorder": "1 us" if by == "time" else 1}
    reach = f"{REACH_EVENTS * step} ns" if by == "time" else REACH_EVENTS
    tables = {
        "build": {"slice_size": f"{rng.choice([100, 300, 100_000])} B"},
        "replicas": {pool: rng.choice([1, 2]) for pool in ("atp", "mapper", "tap")},
        "factories": {
            "mark": {"use": "tests.simulation.test_changes:mark"},
            "around": {"use": "tests.simulation.test_changes:marks_around", "reach": reach},
        },
    }
    if by == "time":
        tables["build"]["timeslice"] = f"{rng.choice([700, 5000])} ns"
        tables["unfolders"] = {"events": {"use": "gap", "gap": "10 ns"}}
    return configure(folder, by, {"only": source}, **tables)


def simulate(seed):
    """Returns how many different values the events got."""
    rng, clock, answered = random.Random(seed), Clock(), {}

    def answer(value, key, refusal):
        assert not isinstance(refusal, daqmill.ConfigError), refusal
        answered.update({} if refusal else {value: key})

    def change(value):
        if CONTROLLER in world.processes:
            terms = Terms(settings=[f"factories.mark.value={value}"])
            command = Command("change", partial(answer, value), terms)
            world.deliver(world.processes[CONTROLLER], command)

    with tempfile.TemporaryDirectory() as folder:
        config = configuration(Path(folder), rng, clock, rng.choice(["number", "time"]))
        world = World(config, seed, random_faults(rng), clock, rng.random() < 0.3)
        for value in range(1, 9):
            world.at(rng.uniform(0, SECONDS), change, value)
        laws.check_any_run(world, run := world.run())
        events, changes = run.table("events").to_pydict(), run.summary["changes"]
    made = {int(each["settings"][0].partition("=")[2]): each["key"] for each in changes}
    laws.require(laws.NotExactlyOnce, answered.items() <= made.items(), "a change was lost")
    marks = [[0, *made][bisect_right([*made.values()], key)] for key in events["key"]]
    around = [sum(marks[max(n - REACH_EVENTS, 0) : n + REACH_EVENTS + 1]) for n in range(EVENTS)]
    laws.require(laws.DistributionShows, (events["mark"], events["around"]) == (marks, around))
    return len(set(marks))


def test_every_event_has_the_values_of_its_key_and_of_its_neighbours_keys():
    values = []
    for seed in SEEDS:
        try:
            values.append(simulate(seed))
        except Exception as error:
            error.add_note(f"the seed is {seed}")
            raise
    assert sum(count > 2 for count in values) > len(values) / 3


def test_a_change_within_the_reach_of_a_cut_is_caught(monkeypatch):
    monkeypatch.setattr(RunCoordinator, "_free_key", property(lambda self: self._cutter.key))
    with pytest.raises(laws.DistributionShows):
        for seed in range(100):
            simulate(seed)
