"""A run is `complete` only if it is right, and a sound one always is: through all the services."""

import re
from dataclasses import replace
from functools import partial

import awkward as ak
import numpy as np
import pytest

from daqmill.rows import Kind
from daqmill.services.protocol import seb_of
from daqmill.units import SECOND
from tests.simulation.scripted import Clock, Readout, configure
from tests.simulation.world import World

GAP = {"unfolders": {"events": {"use": "gap", "gap": "100 ns"}}}
TICKS = 125 * 10**6  # a second


def particles(seconds, rate, start=0.0, seed=0):
    """Their times, which lie microseconds apart at the least."""
    steps = np.random.default_rng(seed).exponential(1 / rate, int(2 * seconds * rate) + 9) + 1e-5
    return start + (times := steps.cumsum())[times < seconds]


def clock(times, seen=None, bits=64, zero=0.0, **keys):
    """A source with a hit for each particle that it has `seen`, which carries the particle's index.

    `zero` is when its counter was zero, for each particle if that changes.
    """
    ticks = (
        (times * TICKS).astype(np.int64) - (np.asarray(zero) * TICKS).astype(np.int64)
    ).tolist()
    indices = np.flatnonzero(np.ones(len(times)) if seen is None else seen).tolist()
    start = min(times[0], 0) if "start" not in keys else keys.pop("start")
    script = [Readout(ticks[i] % 2**bits, energy=i, at=times[i] - start) for i in indices]
    return {"script": script, "tick": "125 MHz", "bits": bits} | keys


def counter(numbers, rate, bits=64, raw=None, **keys):
    """A source whose fragments carry their true trigger numbers."""
    pairs = zip(numbers, numbers if raw is None else raw, strict=True)
    script = [Readout(seen % 2**bits, ((number,),), at=number / rate) for number, seen in pairs]
    return {"script": script, "bits": bits} | keys


class SlowWorld(World):
    """A world whose tasks take longer, so that a minute of live data is fewer reads and slices."""

    def after(self, seconds, action, *arguments):
        super().after(seconds * (5 if action == self.work else 1), action, *arguments)


def take(
    folder, by, sources, live=False, faults=lambda world: None, world_type=SlowWorld, **tables
):
    """The run, once it is checked that no event mixes particles or triggers."""
    wall = Clock()
    if live:
        sources = {name: keys | {"clock": wall} for name, keys in sources.items()}
    config = configure(folder, by, sources, **(GAP if by == "time" else {}), **tables)
    world = world_type(config, clock=wall)
    faults(world)
    run = world.run(limit=300)
    assert not world.exit.failure
    run.mixed = int(ak.sum(ak.max(indices(run), axis=1) != ak.min(indices(run), axis=1)))
    return run


def indices(run):
    events = run.events
    return events.hits.energy if "hits" in events.fields else events.fragments.words[:, :, 0]


def causes(run, source):
    return [outage["cause"] for outage in run.summary["sources"][source]["outages"]]


def assert_right(run, count):
    assert (run.mixed, len(run.events), run.summary["set_aside"]) == (0, count, 0)
    assert indices(run)[:, 0].tolist() == list(range(count))


def assert_complete(run, count):
    assert (run.summary["status"], run.summary["reasons"]) == ("complete", [])
    assert_right(run, count)


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("first", [0, 30, 1000])
def test_a_narrow_clock_that_begins_late_is_right_or_names_its_offset(tmp_path, first, live):
    times = particles(45, 20, first)
    narrow = clock(times, times > first + 25, 32, start=first)
    sources = {"wide": clock(times, start=first), "narrow": narrow}
    run = take(tmp_path, "time", sources, live)
    if not live and first:
        [advice] = re.findall(r'sources.narrow.offset = "(.*?)"', " ".join(run.summary["reasons"]))
        run = take(tmp_path, "time", sources | {"narrow": narrow | {"offset": advice}})
    assert_right(run, len(times))
    assert (run.summary["status"], causes(run, "narrow")) == ("degraded", ["silent"])
    assert run.events.missing.tolist() == [[] if t > first + 25 else ["narrow"] for t in times]


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize(
    ("bits", "quiet", "rate"), [(16, 70_000, 20_000), (10, 3000, 300), (10, 1024, 900)]
)
def test_an_optional_counter_that_is_quiet_for_over_a_wrap(tmp_path, live, bits, quiet, rate):
    every = range(quiet + 3 * rate)
    some = [n for n in every if not 2 * rate <= n < 2 * rate + quiet]
    sources = {"all": counter(every, rate), "some": counter(some, rate, bits, role="optional")}
    run = take(tmp_path, "number", sources, live)
    if live:
        assert_complete(run, len(every))
    else:
        assert run.summary["status"] == "degraded"
        assert causes(run, "some") in (["key unknown"], ["reset"])


@pytest.mark.parametrize(
    ("pause", "names"),
    [(pause, ["narrow"]) for pause in (10, 20, 32, 34, 36, 100)]
    + [(pause, ["narrow", beside]) for pause in (20, 32, 36) for beside in ("wide", "other")],
)
def test_a_live_clock_is_followed_through_a_pause_of_any_length(tmp_path, pause, names):
    times = np.append(particles(3, 50), particles(3, 50, 3 + pause))
    sources = {name: clock(times, bits=64 if name == "wide" else 32) for name in names}
    assert_complete(take(tmp_path, "time", sources, live=True), len(times))


@pytest.mark.parametrize("pause", [20, 32, 34])
@pytest.mark.parametrize("names", [["narrow"], ["narrow", "wide"]])
def test_a_file_with_a_pause_of_over_half_a_wrap_is_right_only_with_max_gap(tmp_path, pause, names):
    times = np.concatenate([particles(5, 100, spill * (5 + pause)) for spill in range(3)])
    sources = {name: clock(times, bits=64 if name == "wide" else 32) for name in names}
    run = take(tmp_path, "time", sources)
    assert (run.summary["status"], run.mixed) == ("degraded", 0)
    assert ak.all(np.diff(indices(run)[:, 0]) > 0), "two spills are interleaved"
    assert "sources.narrow.max_gap" in run.summary["reasons"][0]
    sources["narrow"]["max_gap"] = "34.2 s"
    assert_complete(take(tmp_path, "time", sources), len(times))


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize(("bits", "at"), [(64, 3), (48, 3), (32, 3), (32, 25)])
@pytest.mark.parametrize("names", [["board"], ["board", "steady"], ["board", "other"]])
def test_rows_from_before_and_after_a_reboot_never_meet(tmp_path, live, bits, at, names):
    # They come regularly, so that each would meet another.
    times = np.arange(1, (at + 4) * 40) / 40
    rebooted = clock(times, bits=bits, zero=at * (times >= at))
    run = take(
        tmp_path, "time", {n: clock(times) if n == "steady" else rebooted for n in names}, live
    )
    assert (run.summary["status"], run.mixed, causes(run, "board")) == ("degraded", 0, ["reset"])
    board = run.summary["sources"]["board"]
    assert board["built"] == (len(times) if names == ["board"] else at * 40 - 1)
    assert board["built"] + len(run.aside_arrays("reset", "board")) == len(times)
    if "steady" in names:
        assert run.events.missing.tolist() == [["board"] * bool(time >= at) for time in times]


@pytest.mark.parametrize(("at", "back", "keys"), [(0.3, 0.3, {}), (2, 0.1, {"disorder": "1 ms"})])
def test_a_clock_that_goes_back_by_under_a_second(tmp_path, at, back, keys):
    times = np.arange(1, 600) / 200
    run = take(tmp_path, "time", {"board": clock(times, zero=back * (times >= at), **keys)})
    assert causes(run, "board") == ["reset"]
    assert_right(run, len(times))


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("bits", [12, 32, 64])
@pytest.mark.parametrize("alone", [False, True])
def test_trigger_numbers_from_before_and_after_a_reset_never_meet(tmp_path, live, bits, alone):
    board = counter(range(6000), 1000, bits, [*range(3000), *range(3000)], buffer="1 MB")
    run = take(
        tmp_path,
        "number",
        {"board": board} | ({} if alone else {"steady": counter(range(6000), 1000)}),
        live,
    )
    assert (run.summary["status"], run.mixed, causes(run, "board")) == ("degraded", 0, ["reset"])
    assert indices(run)[:, 0].tolist() == list(range(6000))


@pytest.mark.parametrize("reset", [True, False])
def test_a_silence_in_a_file_that_may_hide_a_reset_names_max_gap(tmp_path, reset):
    """The clock wraps at 34.4 s, so a reset at 30 s looks like a pause until then."""
    times = particles(20, 30, 20)
    board = clock(
        times, (times < 30) | (times > (30.5 if reset else 35)), 32, 30 * reset * (times > 30)
    )
    run = take(tmp_path, "time", {"board": board, "steady": clock(times)})
    assert causes(run, "board") == ["silent"] + ["key unknown"] * reset
    if reset:
        assert "sources.board.max_gap" in run.summary["reasons"][1]
        run = take(tmp_path, "time", {"board": board | {"max_gap": "2 s"}, "steady": clock(times)})
        assert causes(run, "board") == ["reset"]
    assert (run.mixed, len(run.events)) == (0, len(times))


def test_what_is_set_aside_after_a_reset_may_be_larger_than_the_buffer(tmp_path):
    board = counter(range(9000), 1000, raw=[*range(500), *range(8500)], buffer="64 kB")
    run = take(tmp_path, "number", {"a": board, "b": board})
    assert (len(run.events), run.summary["causes"]) == (500, {"reset": 17_000})


@pytest.mark.parametrize("flag", ["repeated", "mismatch"])
def test_flagged_events_make_a_run_degraded_and_name_the_likely_cause(tmp_path, flag):
    numbers = [n for n in range(300) for _ in range(1 + (flag == "repeated"))]
    odd = [Readout(n, ((n,),), tag=1 + (flag == "mismatch")) for n in numbers]
    summary = take(tmp_path, "number", {"a": counter(range(300), 1), "b": odd}).summary
    [reason] = summary["reasons"]
    assert summary["status"] == "degraded"
    assert f"300 of 300 events are flagged {flag}" in reason and "`bits`" in reason


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("timeslice", ["1 ms", "3 s"])
@pytest.mark.parametrize(("since", "until"), [(8, 99), (3, 5), (1, 9), (-1, 7)])
def test_events_name_a_source_as_missing_throughout_its_outage(
    tmp_path, live, timeslice, since, until
):
    times = particles(12, 100)
    lacking = (times > since) & (times < until)
    sources = {"a": clock(times), "b": clock(times, ~lacking)}
    run = take(
        tmp_path, "time", sources, live, build={"timeslice": timeslice, "slice_size": "4 kB"}
    )
    assert_right(run, len(times))
    assert run.events.missing.tolist() == [["b"] * bool(each) for each in lacking]
    assert (run.summary["status"], run.summary["incomplete"]) == ("degraded", lacking.sum())
    b, length = run.summary["sources"]["b"], min(until, 12) - max(since, 0)
    [outage] = b["outages"]
    assert outage["cause"] == ("ended early" if until > 12 and not live else "silent")
    assert (outage["last"] - outage["first"]) / SECOND == pytest.approx(length, abs=0.1)
    assert run.summary["sources"]["a"]["live_share"] == 1
    if not live:
        assert b["live_seconds"] == pytest.approx(12 - length, abs=0.1)
    elif until < 12:
        assert (outage["began"], outage["ended"]) == pytest.approx((max(since, 0), until), abs=0.2)


def spills(count, rate, start=0):
    return np.concatenate([particles(1, rate, start + 9 * n, seed=n) for n in range(count)])


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("start", [0, 8])
@pytest.mark.parametrize("noise", [2, 25])
def test_spills_with_noise_in_one_detector_are_complete(tmp_path, live, start, noise):
    beam = spills(3, 500, start)
    times = np.union1d(beam, particles(start + 25, noise, seed=9))
    run = take(
        tmp_path, "time", {"clean": clock(times, np.isin(times, beam)), "noisy": clock(times)}, live
    )
    assert_complete(run, len(times))


def test_a_detector_that_misses_one_spill_has_an_outage(tmp_path):
    times = spills(4, 300)
    run = take(
        tmp_path, "time", {"a": clock(times), "b": clock(times, (times < 18) | (times > 20))}
    )
    assert causes(run, "b") == ["silent"]
    assert run.summary["incomplete"] == pytest.approx(((times > 18) & (times < 20)).sum(), rel=0.1)


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("bits", [32, 64])
def test_a_detector_with_a_hit_every_seven_seconds_is_complete(tmp_path, live, bits):
    times = particles(80, 20)
    seen = np.diff(times // 7, prepend=0) > 0
    run = take(tmp_path, "time", {"fast": clock(times), "slow": clock(times, seen, bits)}, live)
    assert_complete(run, len(times))


def test_clusters_of_hits_beside_a_steady_pulser_are_complete(tmp_path):
    tracks = (particles(2, 50) * TICKS).astype(int).tolist()
    pixels = [Readout(tick + pixel // 10) for tick in tracks for pixel in range(100)]
    sources = {
        "pixels": {"script": pixels, "tick": "125 MHz"},
        "pulser": clock(np.arange(1, 4000) / 2000),
    }
    assert take(tmp_path, "time", sources).summary["status"] == "complete"


def away(fault, until):
    """The SEB of `narrow` does not read from 2 s on."""

    def strike(world):
        process = world.processes[seb_of("narrow")]
        if fault == "down":
            world.bury(process)
            world.at(until, world.start, process.role)
        else:
            process.stalled_until, process.lag = until, until - 2

    return lambda world: world.at(2, strike, world)


@pytest.mark.parametrize("fault", ["stalled", "down"])
@pytest.mark.parametrize(("kept", "until"), [(2, 5), (2.5, 7.4), (7, 7), (3, 14), (14, 14)])
def test_a_clock_is_followed_through_time_in_which_it_is_not_read(tmp_path, fault, kept, until):
    """It wraps in 4.3 s. What is sent up to `kept` waits on the way, and the rest is lost."""
    times = particles(until + 4, 100)  # a new SEB first replays its spool
    narrow = clock(times, (times <= kept) | (times >= until), 29, buffer="200 kB")
    run = take(tmp_path, "time", {"wide": clock(times), "narrow": narrow}, True, away(fault, until))
    assert_right(run, len(times))
    assert run.summary["status"] == ("complete" if kept == until else "degraded")


def test_pauses_among_rows_that_were_held_up_are_no_loss(tmp_path):
    times = particles(16, 100)
    times = times[times % 4 < 1.5]
    sources = {"wide": clock(times), "narrow": clock(times, bits=29)}
    assert_complete(take(tmp_path, "time", sources, True, away("stalled", 12.5)), len(times))


def test_rows_between_two_gaps_of_which_one_hides_a_wrap_are_set_aside(tmp_path):
    times = particles(16, 100)
    between = (times > 4) & (times < 5)
    narrow = clock(times, (times < 3) | between | (times > 14), 29)
    run = take(
        tmp_path, "time", {"wide": clock(times), "narrow": narrow}, True, away("stalled", 14)
    )
    assert (run.mixed, len(run.events)) == (0, len(times))
    assert (
        run.aside_arrays("unknown_key", "narrow").energy.tolist()
        == np.flatnonzero(between).tolist()
    )
    assert "key unknown" in causes(run, "narrow")


@pytest.mark.parametrize("until", [8.2, 30])
def test_a_trigger_number_is_followed_by_the_other_sources(tmp_path, until):
    every = range(int(50 * (until + 3)))
    narrow = counter([n for n in every if not 2.5 < n / 50 < until], 50, 9)
    sources = {"wide": counter(every, 50), "narrow": narrow}
    assert_right(take(tmp_path, "number", sources, True, away("stalled", until)), len(every))


@pytest.mark.parametrize("quiet", [512, 600, 950])
def test_an_optional_counter_that_is_quiet_for_a_wrap_while_the_run_is_paused(tmp_path, quiet):
    def pause(world):
        world.at(2.5, world.pause)
        world.at(8, world.pause, "resume")

    every = range(2000)
    some = counter([n for n in every if not 600 <= n < 600 + quiet], 200, 9, role="optional")
    run = take(tmp_path, "number", {"all": counter(every, 200), "some": some}, True, pause)
    if quiet == 512:  # Nothing shows where among the rows of the pause the wrap is missing.
        assert (run.mixed, causes(run, "some")) == (0, ["key unknown"])
    else:
        assert_complete(run, len(every))


def test_rows_whose_wraps_cannot_be_counted_meet_no_others(tmp_path):
    times = particles(8, 1000)
    narrow = clock(times, (times < 2.5) | (times > 4), 24)
    run = take(tmp_path, "time", {"wide": clock(times), "narrow": narrow}, True, away("down", 4))
    assert (run.summary["status"], run.mixed, len(run.events)) == ("degraded", 0, len(times))
    assert run.summary["sources"]["narrow"]["built"] == (times < 2.5).sum()


@pytest.mark.parametrize(("speed", "seed"), [(0.5, 3), (0.65, 4), (1.3, 18), (3, 0), (100, 0)])
def test_a_sender_that_is_not_in_real_time_is_followed_from_row_to_row(tmp_path, speed, seed):
    times = particles(20, 200)
    times = times[times % 3.5 < 2]
    source = clock(times, bits=29)
    source["script"] = [Readout(r.key, energy=r.energy, at=r.at / speed) for r in source["script"]]
    sources, world = {"a": source, "b": source}, partial(SlowWorld, seed=seed)
    assert_complete(take(tmp_path, "time", sources, live=True, world_type=world), len(times))


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("others", [1, 6])
@pytest.mark.parametrize(("hits", "back"), [(15, 99), (10, 4), (500, 99)])
def test_sources_that_die_early_or_together_have_outages(tmp_path, live, others, hits, back):
    times = particles(6, 200)
    dying = clock(times, (np.arange(len(times)) < hits) | (times > back))
    sources = {f"s{n}": dying for n in range(others)}
    run = take(
        tmp_path, "time", sources | {"slow": clock(times, np.arange(len(times)) % 2 == 0)}, live
    )
    assert all(len(causes(run, name)) == 1 for name in sources)
    assert run.summary["incomplete"] > 100


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize(("hits", "apart"), [(30, 90), (8, 300), (300, 1000)])
def test_bursts_beside_a_steady_source_are_complete(tmp_path, live, hits, apart):
    bursts = (particles(8, 5) * TICKS).astype(int).tolist()
    ticks = sorted(tick + apart * n for tick in bursts for n in range(hits))
    script = [Readout(tick, at=tick / TICKS) for tick in ticks]
    sources = {"bursts": {"script": script, "tick": "125 MHz"}, "steady": clock(particles(8, 1000))}
    assert take(tmp_path, "time", sources, live).summary["reasons"] == []


@pytest.mark.parametrize("start", [3, 4.5])
def test_a_narrow_clock_that_begins_within_its_timeout_is_placed_by_the_others(tmp_path, start):
    times = particles(9, 20)
    sources = {"wide": clock(times), "narrow": clock(times, times > start, 29)}
    assert_right(take(tmp_path, "time", sources, live=True), len(times))


def test_an_optional_counter_that_begins_over_a_wrap_late_is_placed_by_the_others(tmp_path):
    late = counter(range(3001, 5000), 1000, 11, role="optional")
    sources = {"all": counter(range(5000), 1000), "late": late}
    # It wraps in 2 s, so the news of the others must be prompt.
    assert_complete(take(tmp_path, "number", sources, live=True, world_type=World), 5000)


@pytest.mark.parametrize("parts", [[range(40), range(1400, 1500)], [range(700, 740)]])
def test_an_optional_counter_that_sends_only_briefly_is_confirmed_by_the_others(tmp_path, parts):
    some = counter([n for part in parts for n in part], 500, 9, role="optional")
    sources = {"all": counter(range(1500), 500), "some": some}
    for keys in sources.values():  # the beam comes after the start of the run
        keys["script"] = [replace(each, at=each.at + 0.6) for each in keys["script"]]
    assert_complete(take(tmp_path, "number", sources, live=True), 1500)


def test_a_missed_wrap_shows_beside_an_optional_source_that_ends_a_little_earlier(tmp_path):
    narrow = counter([*range(500), *range(1600, 5000)], 1, 10, role="optional")
    run = take(
        tmp_path, "number", {"wide": counter(range(4700), 1, role="optional"), "narrow": narrow}
    )
    assert causes(run, "narrow") == ["key unknown"]


@pytest.mark.parametrize("count", [1, 5])
def test_wild_time_stamps_at_the_end_of_a_file_are_set_aside(tmp_path, count):
    times = particles(3, 100)
    times[-count:] += 10**5
    assert take(tmp_path, "time", {"a": clock(times)}).summary["causes"] == {"wild": count}


def test_a_stop_ends_although_scalers_go_on_and_these_are_no_repeats(tmp_path):
    source = counter(range(100), 100, endless=True)
    source["script"] += [Readout(9000 + n, ((99,),), Kind.SCALER, at=1 + n / 2) for n in range(999)]
    run = take(tmp_path, "number", {"a": source}, True, lambda world: world.at(5, world.stop))
    assert run.summary["status"] == "complete" and run.summary["sources"]["a"]["read"] < 120


def test_a_stop_ends_although_one_clock_lags_far_behind(tmp_path):
    times = particles(60, 20)
    sources = {"a": clock(times, zero=-3600, endless=True), "b": clock(times, endless=True)}
    run = take(tmp_path, "time", sources, True, lambda world: world.at(3, world.stop))
    assert run.summary["sources"]["b"]["read"] < 300


def test_a_row_that_waits_for_others_fills_no_spool(tmp_path):
    source = clock(particles(1, 100), endless=True)
    source["script"].append(Readout(2**45, at=1))
    sizes = []

    def watch(world):
        for at in 10, 40:
            world.at(
                at, lambda: sizes.append(sum(p.stat().st_size for p in tmp_path.rglob("spool-*")))
            )
        world.at(41, world.stop)

    assert take(tmp_path, "time", {"a": source}, True, watch).summary["causes"] == {"wild": 1}
    assert sizes[0] == sizes[1] > 0
