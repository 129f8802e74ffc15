"""Live counters that wrap, across time in which their SEB does not read."""

import numpy as np
import pytest
from daqmill.services.seb.sorter import Sorter
from daqmill.services.seb.turns import Timing

from daqmill.engine.service import seb_of
from daqmill.rows import END, Rows
from daqmill.sources.source import Chunk
from tests.simulation.scripted import Clock, Readout, configure
from tests.simulation.world import World

GAP = {"unfolders": {"events": {"use": "gap", "gap": "100 ns"}}}
RATE = 50  # readouts a second


def run(folder, by, bits, fault, until, heard, names=("wide", "narrow")):
    """The SEB of `narrow` does not read from 2 s `until` then. Its source sends at `heard` times.

    Each readout carries its index, which must suit its event. Returns the summary, and how many.
    """
    clock, step = Clock(), 1 if by == "number" else 10**9 // RATE
    scripts = {
        name: [
            Readout(n * step % 2**width, ((n,),), energy=n, at=n / RATE)
            for n in range(int((until + 1.2) * RATE))
            if name == "wide" or heard(n / RATE)
        ]
        for name, width in (("wide", 64), ("narrow", bits))
    }
    keys = {"clock": clock, "tick": "1 ns", "timeout": "1 h", "socket": True}
    sources = {name: keys | {"script": scripts[name]} for name in names}
    sources["narrow"]["bits"] = bits
    world = World(configure(folder, by, sources, **(GAP if by == "time" else {})), clock=clock)

    def strike():
        process = world.processes[seb_of("narrow")]
        if fault == "down":
            world.bury(process)
            world.at(until, world.start, process.role)
        elif fault:
            process.stalled_until, process.lag = until, until - 2

    world.at(2, strike)
    done = world.run()
    assert not world.exit.failure
    events = done.events
    indices = events.fragments.words[:, :, 0] if by == "number" else events.hits.energy
    assert all(len(set(each)) == 1 for each in indices.to_list())
    if len(names) > 1 or by == "time":
        assert (
            (events.key // (1 if by == "number" else 1000 * step) == indices[:, 0]).to_numpy().all()
        )
    return done.summary, len(scripts["narrow"])


@pytest.mark.parametrize(
    ("fault", "kept", "until"), [("stalled", 2, 5), ("down", 2.5, 7.4), ("stalled", 7, 7)]
)
def test_a_clock_is_followed_by_the_wall_clock(tmp_path, fault, kept, until):
    """It turns in 4.3 s. What is sent up to `kept` waits on the way, and the rest is lost."""
    summary, sent = run(tmp_path, "time", 32, fault, until, lambda at: not kept < at < until)
    assert summary["sources"]["narrow"]["built"] == sent


def test_a_pause_within_rows_that_were_held_up_is_no_loss(tmp_path):
    summary, sent = run(tmp_path, "time", 32, "stalled", 9, lambda at: not 3 < at < 6)
    assert (summary["sources"]["narrow"]["built"], summary["status"]) == (sent, "complete")


@pytest.mark.parametrize("fault", ["stalled", None])
def test_a_trigger_number_goes_on_where_only_one_turn_fits(tmp_path, fault):
    summary, sent = run(tmp_path, "number", 9, fault, 8.2, lambda at: not 2.5 < at < 8.2)
    assert summary["sources"]["narrow"]["built"] == sent


@pytest.mark.parametrize(("by", "bits", "until"), [("number", 8, 9.5), ("time", 27, 4)])
def test_a_source_ends_where_its_turn_cannot_be_told(tmp_path, by, bits, until):
    summary, _ = run(tmp_path, by, bits, "down", until, lambda at: not 2.5 < at < until)
    assert summary["status"] == "degraded"
    assert summary["sources"]["narrow"]["built"] <= 2.5 * RATE + 1
    assert any("is not read any further" in warning for warning in summary["warnings"])


def test_a_lone_source_goes_on_with_a_gap(tmp_path):
    heard = lambda at: not 2.5 < at < 11  # noqa: E731
    summary, sent = run(tmp_path, "number", 8, "stalled", 11, heard, ["narrow"])
    assert (summary["sources"]["narrow"]["built"], summary["status"]) == (sent, "degraded")


def sorted_keys(folder, bits, nanoseconds, arrivals, away):
    """The keys and gaps from a sorter that reads little at a time, and not at all while `away`."""
    live = {"clock": Clock(), "tick": "1 ns"}
    config = configure(folder, "time", {"wide": live, "narrow": live | {"bits": bits}}, **GAP)
    sorter, keys, read, now, quiet = Sorter(config, "narrow", None), [], 0, 0.0, 0.0
    sorter.counter.start_at(int(nanoseconds[0]) * 1000)
    while read < len(arrivals) and sorter.watermark < END:
        now = away[1] if away[0] < now + 0.05 < away[1] else now + 0.05
        raw = nanoseconds[read : min(arrivals.searchsorted(now), read + 200)] % 2**bits
        if len(raw):
            chunk = Chunk(Rows(raw, np.zeros(len(raw), [("energy", "u2")])), read)
            keys += [run.key for run in sorter.feed(chunk, timing=Timing(now, quiet)).runs]
        read, quiet = read + len(raw), 0.0 if len(raw) else quiet + 0.05
    return np.sort(np.concatenate(keys)) // 1000, sorter.report["gaps"]


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(("spill", "speed"), [(2, 1), (3.5, 1), (3.5, 0.5), (2, 3)])
def test_rows_that_were_only_held_up_keep_their_times(tmp_path, seed, spill, speed):
    """Whatever the beam's spills are, and also if the sender is not in real time."""
    rng = np.random.default_rng(seed)
    times = np.cumsum(rng.exponential(1 / 200, 9000))
    times = times[times % 3.5 < spill]
    sent, since = (times * 1e9).astype(np.int64), rng.uniform(4, 7)
    keys, gaps = sorted_keys(tmp_path, 32, sent, times / speed, (since, since + rng.uniform(1, 25)))
    assert (keys.tolist(), gaps) == (sent.tolist(), [])


def test_a_sender_that_batches_its_rows_is_read_on(tmp_path):
    times = np.arange(400) / 50
    sent = (times * 1e9).astype(np.int64)
    keys, _ = sorted_keys(tmp_path, 27, sent, np.ceil(times * 6) / 6, (0, 0))
    assert len(keys) == len(sent)


def test_a_spilled_source_that_drops_rows_unseen_gets_a_gap_and_its_turn_back(tmp_path):
    times = np.arange(5000) / 200
    times = times[(times % 3.5 < 2) & ((times < 8) | (times > 18))]
    sent = (times * 1e9).astype(np.int64)
    keys, gaps = sorted_keys(tmp_path, 32, sent, times, (8, 18))
    assert keys[-1] == sent[-1] and "set by the wall clock" in gaps[0]


def test_a_file_with_a_pause_of_over_half_a_turn_is_refused(tmp_path):
    script = [Readout(time % 2**16) for time in (*range(0, 60_000, 500), *range(100_000, 100_020))]
    world = World(configure(tmp_path, "time", {"a": {"script": script, "bits": 16}}, **GAP))
    world.run()
    assert "half a turn" in world.exit.failure
