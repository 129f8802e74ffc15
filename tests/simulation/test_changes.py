"""Changed parameters and live conditions in runs with random faults, against the true values."""

import json
import os
import random
import tempfile
from bisect import bisect_right
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import awkward as ak
import numpy as np
import pytest

import daqmill
from daqmill.components.conditions import live
from daqmill.engine.service import CONTROLLER, Command
from daqmill.services.controller.coordinator import RunCoordinator
from daqmill.wire.messages_pb2 import Terms
from tests.simulation import laws
from tests.simulation.scripted import Clock, Readout, configure
from tests.simulation.test_simulation import random_faults
from tests.simulation.world import World

SEEDS = range(int(os.environ.get("SEEDS", 200)) // 25)
EVENTS, SECONDS, REACH_EVENTS, SPACING_NS = 200, 3, 8, 1000


@daqmill.factory
def mark(keys, *, value: int = 0):
    return np.full(len(keys), value)


@daqmill.factory
def marks_around(mark):
    return ak.sum(mark, axis=1)


@daqmill.factory
def reading(value):
    return np.nan_to_num(ak.to_numpy(value), nan=-1)


def configuration(folder, rng, clock, by, conditions=None):
    step = SPACING_NS if by == "time" else 1
    script = [Readout(step * (n + 1), at=SECONDS * n / EVENTS) for n in range(EVENTS)]
    source = {"script": script, "bits": 40} | ({"tick": "1 ns"} if by == "time" else {})
    if conditions or rng.random() < 0.7:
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
    if conditions:
        tables["conditions"] = conditions
        tables["factories"]["mark"] = {
            "use": "tests.simulation.test_changes:reading",
            "inputs": ["slow.value"],
        }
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
    return check_marks(events, marks)


def check_marks(events, marks):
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


def test_every_event_has_the_live_reading_that_the_run_has_stored_for_its_key(
    tmp_path, monkeypatch
):
    """The channel's value is the simulated time in tenths of a second."""
    values = []
    for seed in SEEDS[::2]:
        rng, clock = random.Random(seed), Clock()
        receiver = SimpleNamespace(sample=lambda at=clock: {"value": at.now // 0.1}, close=int)
        monkeypatch.setattr(live, "_connect", lambda *_, receiver=receiver: receiver)
        conditions, by = {"slow": {"epics": {"value": "TIME"}}}, rng.choice(["number", "time"])
        config = configuration(tmp_path / str(seed), rng, clock, by, conditions)
        world = World(config, seed, random_faults(rng), clock, rng.random() < 0.3)
        laws.check_any_run(world, run := world.run())
        lines = map(json.loads, (run.folder / "conditions.jsonl").read_text().splitlines())
        stored = {each["key"]: each["values"].get("value", -1) for each in lines}
        events = run.table("events").to_pydict()
        marks = [[*stored.values()][bisect_right([*stored], key) - 1] for key in events["key"]]
        values.append(check_marks(events, marks))
        known = [mark for mark in marks if mark >= 0]
        assert known == sorted(known), seed
    assert sum(count > 5 for count in values) > len(values) / 3
