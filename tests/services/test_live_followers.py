"""Live followers and leaders that pause, die or fill their buffers, on the simulation's clock."""

import numpy as np
import pytest

from tests.simulation import laws
from tests.simulation.scripted import Clock, Readout, configure
from tests.simulation.world import World

RATE = 200  # triggers a second
NUMBERS = np.arange(1, 12 * RATE)


def during(since, until):
    return (since * RATE <= NUMBERS) & (until * RATE > NUMBERS)


def take(directory, triggers, readouts, stop=None, plane=False, **follower):
    """Each readout holds its true trigger number. `plane` adds a source with steady noise."""
    clock, wrap = Clock(), 2 ** follower.get("bits", 32)
    live = {"clock": clock, "timeout": "2 s", "endless": stop is not None}
    triggers = [Readout(n * 1000 // RATE, number=n, at=n / RATE) for n in triggers.tolist()]
    readouts = [Readout(n % wrap, ((n,),), at=n / RATE) for n in readouts.tolist()]
    leader = {"script": triggers, "tick": "1 ms", "numbered": True, "collection": "tlu"}
    sources = {"tlu": live | leader, "strips": live | {"script": readouts, "follows": "tlu"}}
    sources["strips"] |= follower
    if plane:
        noise = [Readout(500 * step, at=step / 2) for step in range(30)]
        sources["plane"] = live | {"script": noise, "tick": "1 ms"}
    window = {"use": "window", "before": "1 us", "after": "1 us", "inputs": {"seed": "tlu"}}
    world = World(configure(directory, "time", sources, unfolders={"events": window}), clock=clock)
    if stop is not None:
        world.at(stop, world.stop)
    laws.check_any_run(world, run := world.run())
    for event in run.table().to_pylist():
        words = [fragment["words"] for fragment in event["fragments"]]
        assert words == ([] if "strips" in event["missing"] else [[event["tlu"][0]["number"]]])
    return run.summary, run.summary["sources"]["strips"]


@pytest.mark.parametrize("since", [0, 3])
def test_building_goes_on_without_a_silent_follower_and_takes_it_back(tmp_path, since):
    silent = during(since, 9)
    summary, strips = take(tmp_path, NUMBERS, NUMBERS[~silent], bits=9)
    assert (summary["events"], strips["built"]) == (len(NUMBERS), (~silent).sum())
    (outage,) = strips["outages"]
    assert (outage["first"], outage["last"]) == (NUMBERS[silent][0], NUMBERS[silent][-1])
    assert (summary["status"], strips["missing"]) == ("degraded", silent.sum())


@pytest.mark.parametrize("plane", [False, True])
def test_a_pause_of_the_beam_is_no_fault(tmp_path, plane):
    numbers = NUMBERS[: 4 * RATE]
    summary, strips = take(tmp_path, numbers, numbers, stop=11, plane=plane)
    assert (summary["status"], strips["built"], strips["after_end"]) == ("complete", 4 * RATE, 0)


def test_a_follower_waits_for_a_leader_that_is_silent(tmp_path):
    silent = during(3, 9)
    summary, strips = take(tmp_path, NUMBERS[~silent], NUMBERS, plane=True, buffer="40 kB")
    assert (strips["built"], strips["without_trigger"]) == ((~silent).sum(), silent.sum())
    assert summary["status"] == "degraded"


@pytest.mark.parametrize("buffer", ["1 MB", "40 kB"])
@pytest.mark.parametrize("triggers", [0, 2 * RATE])
def test_a_run_can_be_stopped_while_its_leader_is_dead(tmp_path, triggers, buffer):
    summary, strips = take(tmp_path, NUMBERS[:triggers], NUMBERS[: 6 * RATE], stop=8, buffer=buffer)
    assert strips["built"] == triggers
    assert strips["read"] == 6 * RATE or buffer == "40 kB"
    assert summary["status"] == "degraded"


def test_a_run_can_be_stopped_before_any_row(tmp_path):
    summary, _ = take(tmp_path, NUMBERS[:0], NUMBERS[:0], stop=1)
    assert (summary["status"], summary["events"]) == ("complete", 0)


def test_a_stop_builds_every_trigger_that_was_sent_before_it(tmp_path):
    summary, strips = take(tmp_path, NUMBERS, NUMBERS, stop=5)
    assert summary["status"] == "complete"
    assert strips["built"] == summary["events"] >= 5 * RATE


def test_a_full_follower_does_not_wait_for_the_leaders_next_row(tmp_path):
    numbers = NUMBERS[: RATE // 2]
    summary, strips = take(tmp_path, numbers, numbers, stop=20, buffer="8 kB")
    assert (summary["status"], strips["built"]) == ("complete", len(numbers))
