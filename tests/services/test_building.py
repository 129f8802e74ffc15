"""Faults seen in the field, and what must be built from them, through all the services."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from daqmill.rows import Kind
from tests.simulation.experiments import by_number, by_time
from tests.simulation.scripted import Clock, Readout, configure
from tests.simulation.world import World

GAP = {"unfolders": {"events": {"use": "gap", "gap": "100 ns"}}}


def numbered(numbers, **fields):
    return [Readout(number, ((number % 2**32,),), **fields) for number in numbers]


def timed(times, **keys):
    return {"script": [Readout(time) for time in times], "tick": "1 ns"} | keys


def build(folder, by, sources, **tables):
    run = World(configure(folder, by, sources, **tables)).run()
    return run.table().to_pylist(), run


def outages(summary, source):
    found = summary["sources"][source]["outages"]
    return [(each["cause"], each["first"], each["last"]) for each in found]


def column(events, name):
    return {event["key"]: event[name] for event in events if event[name]}


@settings(max_examples=15)
@given(st.sampled_from([by_number, by_time]), st.integers(0, 2**32), st.integers(0, 2**32))
def test_every_row_has_a_fate_and_distribution_is_invisible(tmp_path_factory, make, data, layout):
    """Laws 1, 3 and 4: the truth names every fragment and every missing source."""
    experiment, tables = make(random.Random(data)), []
    for seed in (layout, layout + 1):
        config = experiment.config(tmp_path_factory.mktemp("out"), random.Random(seed))
        run = World(config, seed, copy=seed % 2).run()
        assert experiment.found(run) == experiment.truth
        assert len(run.set_aside) == run.summary["set_aside"] == experiment.wild
        read = sum(source["read"] for source in run.summary["sources"].values())
        built = sum(source["built"] for source in run.summary["sources"].values())
        assert read == built + experiment.wild + experiment.unclaimed
        tables.append(run.table(columns=["entry", "key", "kind", "missing", "flags"]).to_pylist())
    assert tables[0] == tables[1]


def test_inputs_that_end_at_different_moments_are_built_to_the_last(tmp_path):
    events, run = build(tmp_path, "number", {"a": numbered(range(500)), "b": numbered(range(200))})
    assert [event["key"] for event in events] == list(range(500))
    assert column(events, "missing") == {number: ["b"] for number in range(200, 500)}
    assert (run.summary["status"], run.summary["incomplete"]) == ("degraded", 300)
    assert outages(run.summary, "b") == [("ended early", 200, 499)]


@pytest.mark.parametrize("first", [1, 2**24 - 100, 2**32 - 100])
def test_counters_of_different_widths_wrap_and_still_match(tmp_path, first):
    numbers = range(first, first + 200_000, 40)
    sources = {
        f"bits{bits}": {"script": numbered(n % 2**bits for n in numbers), "bits": bits}
        for bits in (15, 16, 24, 32)
    }
    events, run = build(tmp_path, "number", sources)
    assert [event["key"] for event in events] == list(numbers)
    assert run.summary["status"] == "complete"


def test_a_source_that_misses_the_last_numbers_before_a_wrap_still_matches(tmp_path):
    a = {"script": numbered(n % 2**16 for n in range(65533, 65600)), "bits": 16}
    events, run = build(tmp_path, "number", {"b": a | {"script": a["script"][4:]}, "a": a})
    assert column(events, "missing") == {number: ["b"] for number in range(65533, 65537)}
    [reason] = run.summary["reasons"]
    assert reason.startswith("b: it is missing from 4 events")


@pytest.mark.parametrize("first", [0x2BFF00, 0x2AFF00])
@pytest.mark.parametrize("disorder", [None, 0])
def test_a_late_carry_costs_one_fragment(tmp_path, first, disorder):
    numbers = range(first, 0x2C0100)
    carried = numbered(0x2B0000 if number == 0x2C0000 else number for number in numbers)
    sources = {"a": numbered(numbers), "b": {"script": carried, "disorder": disorder}}
    run = World(configure(tmp_path, "number", sources)).run()
    events = run.table(columns=["key", "missing", "flags"]).to_pylist()
    assert (column(events, "missing"), column(events, "flags")) == ({0x2C0000: ["b"]}, {})
    [aside] = run.set_aside
    assert (aside["origin"], aside["data"]["key"]) == ("b", 0x2B0000)
    assert aside["data"]["words"] == [0x2B0000]


def test_a_repeated_number_keeps_both_fragments_and_is_flagged(tmp_path):
    events, _ = build(tmp_path, "number", {"a": numbered([1, 2, 3]), "b": numbered([1, 2, 2, 3])})
    assert [fragment["source"] for fragment in events[1]["fragments"]] == [0, 1, 1]
    assert column(events, "flags") == {2: ["repeated"]}


def test_a_source_that_is_off_by_one_is_flagged_where_the_trigger_types_differ(tmp_path):
    def script(shift):
        return [Readout(n + shift, tag=2 if n == 5 else 1) for n in range(1, 10)]

    events, run = build(tmp_path, "number", {"a": script(0), "b": script(1)})
    assert column(events, "flags") == {5: ["mismatch"], 6: ["mismatch"]}
    assert "2 of 10 events are flagged mismatch" in run.summary["reasons"][-1]
    _, run = build(tmp_path, "number", {"a": script(0), "b": {"script": script(1), "offset": -1}})
    assert (run.summary["status"], run.summary["warnings"]) == ("complete", [])


def test_a_source_that_takes_part_in_some_scaler_events_only_is_named(tmp_path):
    def script(*scalers):
        return numbered([1, 3, 5]) + numbered(scalers, kind=Kind.SCALER)

    sources = {"every": script(2, 4), "some": script(2), "none": script()}
    _, run = build(tmp_path, "number", sources)
    [warning] = run.summary["warnings"]
    assert warning.startswith("some has a part in only 1 of 2 scaler events")


@pytest.mark.parametrize("apart", [5000, 10**7])
def test_sources_that_never_match_stop_the_run_and_name_the_offset(tmp_path, apart):
    sources = {"a": numbered(range(1, 2000)), "b": numbered(range(apart + 1, apart + 2000))}
    world = World(configure(tmp_path, "number", sources))
    assert world.run().summary["status"] == "failed"
    assert f"sources.b.offset = {-apart}" in world.exit.failure


def test_disorder_is_sorted_and_its_worst_is_reported(tmp_path):
    numbers = [*range(10), *range(11, 300), 10, *range(300, 310)]
    events, run = build(tmp_path, "number", {"a": numbered(numbers)})
    assert [event["key"] for event in events] == list(range(310))
    assert run.summary["status"] == "complete"
    _, run = build(tmp_path, "time", {"a": timed([0, 5000, 9000, 2000, 9500])}, **GAP)
    assert run.summary["sources"]["a"]["worst_lateness"] == 7_000_000


def test_rows_behind_the_stated_disorder_are_set_aside_as_late(tmp_path):
    numbers = [*range(10), *range(11, 60), 10, *range(60, 70)]
    source = {"script": numbered(numbers), "disorder": 2, "buffer": "16 kB"}
    events, run = build(tmp_path, "number", {"a": source})
    assert len(events) == 69
    assert [(aside["cause"], aside["data"]["key"]) for aside in run.set_aside] == [("late", 10)]
    assert "a: the keys of 1 of 70 rows were late or wild" in run.summary["warnings"][0]


@pytest.mark.parametrize("at", [0, 50, 98])
@pytest.mark.parametrize("flip", [2**41, 2**42 + 2**40])
def test_a_wrapping_time_stamp_is_unwrapped_and_a_wild_one_set_aside(tmp_path, at, flip):
    times = [2**43 - 50_000 + 1000 * index for index in range(100)]
    raw = [(time ^ flip * (index == at)) % 2**43 for index, time in enumerate(times)]
    events, run = build(tmp_path, "time", {"a": timed(raw, bits=43)}, **GAP)
    assert [event["key"] // 1000 for event in events] == times[:at] + times[at + 1 :]
    assert [aside["cause"] for aside in run.set_aside] == ["wild"]


def test_long_pauses_and_whole_channels_one_after_another_need_only_their_disorder(tmp_path):
    slow = [index * 7 * 10**9 for index in range(1, 30)]
    times = [*slow, *range(0, 10**6, 1000), 9000 * 10**9]
    events, run = build(tmp_path, "time", {"a": timed(times, disorder="5 min")}, **GAP)
    assert [event["key"] // 1000 for event in events] == sorted(times)
    assert run.summary["status"] == "complete"


def test_no_payload_no_fragment_and_no_source_can_be_told_apart(tmp_path):
    b = [Readout(1, ((),)), Readout(2, ()), Readout(4)]
    events, _ = build(tmp_path, "number", {"a": numbered([1, 2, 3, 4]), "b": b})
    of_b = [[f["words"] for f in event["fragments"] if f["source"]] for event in events]
    assert of_b == [[[]], [], [], [[1]]]
    assert column(events, "missing") == {3: ["b"]}


def test_events_that_are_not_physics_stand_apart_and_are_never_incomplete(tmp_path):
    begin, end = Readout(0, kind=Kind.BEGIN_OF_RUN), Readout(0, kind=Kind.END_OF_RUN)
    numbers = numbered(range(7000, 7003))
    events, run = build(tmp_path, "number", {"a": [begin, *numbers, end], "b": numbers})
    assert [event["kind"] for event in events] == ["begin of run", *["physics"] * 3, "end of run"]
    assert run.summary["status"] == "complete"
    assert run.summary["levels"]["event"]["kinds"] == {"begin of run": 1, "end of run": 1}


def test_a_source_without_data_is_missing_from_every_event(tmp_path):
    events, run = build(tmp_path, "number", {"a": [], "b": numbered([5, 6])})
    assert column(events, "missing") == {5: ["a"], 6: ["a"]}
    assert (run.summary["status"], run.summary["warnings"][-1]) == ("degraded", "a gave no data")
    assert build(tmp_path, "time", {"a": timed([])}, **GAP)[1].summary["status"] == "complete"


def live(clock, by, moments, **keys):
    """A readout at each moment, in hundredths of a second."""
    scale, tick = (1, {}) if by == "number" else (10, {"tick": "1 ms"})
    script = [Readout(moment * scale, at=moment / 100) for moment in moments]
    return {"script": script, "clock": clock, "timeout": "2 s"} | tick | keys


def run_live(folder, by, clock, sources, stop=None):
    world = World(configure(folder, by, sources, **(GAP if by == "time" else {})), clock=clock)
    if stop:
        world.at(stop, world.stop)
    run = world.run()
    assert not world.exit.failure
    return run.table().to_pylist(), run.summary


@pytest.mark.parametrize("by", ["number", "time"])
@pytest.mark.parametrize("falls_silent", [0, 100])
def test_building_goes_on_without_a_silent_source_and_takes_it_back(tmp_path, by, falls_silent):
    clock, moments = Clock(), range(0, 1200, 4)
    heard = [moment for moment in moments if not falls_silent <= moment < 900]
    sources = {"a": live(clock, by, moments), "b": live(clock, by, heard)}
    events, summary = run_live(tmp_path, by, clock, sources)
    flagged = [moment for moment, event in zip(moments, events, strict=True) if event["missing"]]
    assert set(range(falls_silent, 700, 4)) <= set(flagged) <= set(range(falls_silent - 4, 900))
    assert (summary["status"], summary["set_aside"]) == ("degraded", 0)
    assert [cause for cause, _, _ in outages(summary, "b")] == ["silent"]


@pytest.mark.parametrize("by", ["number", "time"])
def test_a_pause_of_all_sources_is_no_silence(tmp_path, by):
    clock, moments = Clock(), [*range(0, 100, 4), *range(1100, 1200, 4)]
    b = moments if by == "number" else [moment + 1 for moment in moments]
    sources = {"a": live(clock, by, moments), "b": live(clock, by, b)}
    _, summary = run_live(tmp_path, by, clock, sources)
    assert (summary["status"], summary["warnings"]) == ("complete", [])


@pytest.mark.parametrize("by", ["number", "time"])
def test_a_stop_builds_all_that_live_sources_have_sent(tmp_path, by):
    clock, moments = Clock(), [0, 3, 5, 150, 300]
    sources = {name: live(clock, by, moments, endless=True) for name in "ab"}
    events, summary = run_live(tmp_path, by, clock, sources, stop=3.1)
    assert (len(events), summary["status"]) == (5, "complete")


def test_a_stop_before_any_data_ends_the_run(tmp_path):
    clock = Clock()
    events, summary = run_live(
        tmp_path, "number", clock, {"a": live(clock, "number", [], endless=True)}, stop=0.5
    )
    assert (events, summary["status"]) == ([], "complete")


@pytest.mark.parametrize("seed", range(3))
def test_the_outermost_numbers_of_a_shuffled_file_are_not_taken_for_wild(tmp_path, seed):
    numbers = random.Random(seed).sample(range(2000), 2000)
    events, run = build(tmp_path, "number", {"a": numbered([*numbers[:-9], 9000, *numbers[-9:]])})
    assert [event["key"] for event in events] == list(range(2000))
    assert [aside["data"]["key"] for aside in run.set_aside] == [9000]


@pytest.mark.parametrize(("bits", "status"), [(30, "complete"), (27, "degraded")])
def test_a_live_counter_is_followed_through_pauses_of_several_turns(tmp_path, bits, status):
    clock, spills = Clock(), [0.0, 0.8, 4.1, 9.0]
    times = [int(spill * 1e9) + 1000 * hit for spill in spills for hit in range(1, 20)]
    script = [Readout(time % 2**bits, at=0.5 + time / 1e9) for time in times]
    source = {"script": script, "clock": clock, "tick": "1 ns", "bits": bits}
    run = World(configure(tmp_path, "time", {"a": source}, **GAP), clock=clock).run()
    assert run.summary["status"] == status
    if status == "complete":
        assert run.table()["key"].to_pylist() == [1000 * time for time in times]
    else:
        assert {cause for cause, _, _ in outages(run.summary, "a")} <= {"key unknown", "reset"}


@pytest.mark.parametrize("reach", [100, 1000])
def test_heavy_disorder_does_not_fill_the_buffer(tmp_path, reach):
    rng = random.Random(1)
    numbers = sorted(range(8000), key=lambda number: number + reach * rng.random())
    script = [Readout(number, ((0,) * 40,)) for number in numbers]
    events, _ = build(tmp_path, "number", {"a": {"script": script, "buffer": "800 kB"}})
    assert [event["key"] for event in events] == list(range(8000))


def test_rows_that_are_only_held_up_on_their_way_are_not_taken_for_a_pause(tmp_path):
    clock, times = Clock(), [10**7 * hit for hit in range(1, 500)]
    script = [Readout(t % 2**32, at=4.0 if 1e9 < t < 4e9 else t / 1e9) for t in times]
    source = {"script": script, "clock": clock, "tick": "1 ns", "bits": 32}
    run = World(configure(tmp_path, "time", {"a": source}, **GAP), clock=clock).run()
    assert run.table()["key"].to_pylist() == [1000 * time for time in times]


@pytest.mark.parametrize("rebooted", [True, False])
def test_a_spool_with_holes_is_accepted_only_after_a_power_cut(tmp_path, rebooted):
    clock = Clock()
    source = live(clock, "number", range(400), disorder=0) | {"buffer": "1 MB"}
    world = World(configure(tmp_path, "number", {"a": source}), clock=clock)

    def cut_the_power():
        for process in list(world.processes.values()):
            world.crash(process)
        [opened] = tmp_path.rglob("opened")
        if rebooted:
            opened.write_text("an earlier boot")
        for path in opened.parent.glob("spool-*"):
            path.write_bytes(b"?" * path.stat().st_size)

    world.at(2, cut_the_power)
    run = world.run()
    if rebooted:
        assert run.table()["key"].to_pylist() == list(range(400))  # this source can say it again
        assert run.summary["status"] == "degraded"
        assert "a: its host was restarted" in run.summary["warnings"][0]
    else:
        assert "spool-" in world.exit.failure
