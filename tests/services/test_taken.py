"""Rows are plotted at the time at which they were taken, whenever they were read."""

from collections import Counter

import numpy as np
import pytest

from daqmill.services.seb.arrival import ChunkArrival
from daqmill.services.seb.taken import OWN_TIMES, AcquisitionClock
from daqmill.units import SECOND

START = 1_800_000_000


def by_second(reads, by_time=True):
    """Each read has its time, the seconds since the one before, its keys, and its backlog."""
    clock, found, top = AcquisitionClock(by_time, None), Counter(), None
    for at, away, keys, backlog in reads:
        top = int(keys[-1]) if len(keys) else top
        times = clock.times(ChunkArrival(at=START + at, away=away), backlog, top)
        clock = AcquisitionClock(by_time, clock.state)  # as after a restart
        found.update(dict(times.rows_by_second(keys).tolist()) if len(keys) else {})
    return [found[START + second] for second in range(1, max(found) - START)]


def hits(since, until):
    """A hundred hits a second, by a clock that was zeroed an hour earlier."""
    return (np.arange(round(100 * since), round(100 * until)) + 360_000) * SECOND // 100


def prompt(since, until, keys=hits):
    return [((n + 1) / 10, 0.1, keys(n / 10, (n + 1) / 10), False) for n in range(since, until)]


def test_hits_that_waited_in_a_socket_fill_the_time_in_which_nothing_was_read():
    late = [(35 + n / 1000, 0.001 if n else 30, hits(5 + n, 6 + n), True) for n in range(30)]
    found = by_second([*prompt(0, 50), *late, *prompt(351, 400)])
    assert found[:33] == pytest.approx([100] * 33, abs=4)


def test_a_clock_that_stood_still_leaves_a_gap_and_does_not_put_hits_in_the_past():
    resumed = prompt(150, 200, lambda since, until: hits(since - 10, until - 10))
    assert by_second([*prompt(0, 50), *resumed]) == pytest.approx(
        [100] * 4 + [0] * 10 + [100] * 5, abs=2
    )


def test_fragments_are_spread_over_the_time_since_the_last_read():
    def numbers(since, until):
        return np.arange(round(100 * since), round(100 * until))

    reads = [*prompt(0, 30, numbers), (8, 5, numbers(3, 8), False), *prompt(120, 140, numbers)]
    assert by_second(reads, False) == pytest.approx([100] * 7 + [0] * 4 + [100] * 2, abs=2)


@pytest.mark.parametrize("seconds", [0.5, 20, 10**6])
def test_hits_of_a_file_count_in_their_own_second(seconds):
    keys = np.sort(np.random.default_rng(2).integers(-SECOND, int(seconds * SECOND), 1000))
    assert dict(OWN_TIMES.rows_by_second(keys).tolist()) == Counter((keys // SECOND).tolist())
