from datetime import UTC, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from daqmill.components.conditions.summer_time import clock_reading, to_utc

BERLIN = ZoneInfo("Europe/Berlin")
CHANGES = [
    (BERLIN, "2025-10-26T01:00Z"),
    (BERLIN, "2025-03-30T01:00Z"),
    (ZoneInfo("Europe/London"), "2025-03-30T01:00Z"),
    (ZoneInfo("America/Chicago"), "2025-11-02T07:00Z"),
    (ZoneInfo("Australia/Sydney"), "2025-04-05T16:00Z"),
]
each_change = pytest.mark.parametrize(("zone", "change"), CHANGES)


def log(zone, change, minutes):
    """What a clock in `zone` shows at these minutes from a change, and the true times."""
    moments = [datetime.fromisoformat(change) + timedelta(minutes=m) for m in minutes]
    clock = np.array([clock_reading(moment.astimezone(zone)) for moment in moments])
    return clock, [clock_reading(moment) for moment in moments]


def origin_at(zone, change, hours):
    """With a fixed offset, as a configuration gives it."""
    moment = (datetime.fromisoformat(change) + timedelta(hours=hours)).astimezone(zone)
    return moment.astimezone(timezone(moment.utcoffset()))


def converted(clock, origin, zone=None):
    return to_utc(clock, np.arange(len(clock)) + 2, origin, zone).tolist()


@each_change
def test_a_named_zone_gives_the_true_times(zone, change):
    for step in 1, 25, 60, -10:
        clock, true = log(zone, change, range(-300, 300)[::step])
        for hours in -48, -0.5, 0.5, 48:
            assert converted(clock, origin_at(zone, change, hours), zone) == true


@each_change
def test_without_a_zone_a_log_across_a_change_is_refused(zone, change):
    dense, daily, after = range(-300, 300, 10), range(-2000, 2000, 1440), range(600, 700)
    origin = origin_at(zone, change, -48)
    for minutes in dense, dense[::6], daily, after:
        clock = log(zone, change, minutes)[0]
        for rows in clock, clock[::-1], np.sort(clock):
            for given in origin, origin.replace(tzinfo=None):
                with pytest.raises(ValueError, match=r"line \d+: .*`timezone`"):
                    converted(rows, given)


@each_change
def test_a_clock_that_runs_steadily_through_a_change_needs_no_zone(zone, change):
    origin = origin_at(zone, change, -48)
    for step in 1, 30, -10:
        clock, true = log(origin.tzinfo, change, range(-600, 600)[::step])
        assert converted(clock, origin) == true


@pytest.mark.parametrize(
    "minutes",
    [
        range(-150, 400, 120),
        range(-220, 400, 90),
        [*range(-180, -30, 10), *range(45, 180, 10)],
    ],
)
def test_a_change_between_two_rows_is_not_taken_for_a_steady_clock(minutes):
    zone, change = CHANGES[0]
    with pytest.raises(ValueError, match=r"line \d+: .*`timezone`"):
        converted(log(zone, change, minutes)[0], origin_at(zone, change, -48))


def test_a_steady_clock_may_jitter():
    zone, change = CHANGES[0]
    origin = origin_at(zone, change, -48)
    clock, true = log(origin.tzinfo, change, [m + m % 7 / 20 for m in range(-200, 200)])
    assert converted(clock, origin) == true


def test_a_fixed_offset_settles_a_log_with_few_rows():
    clock, true = log(UTC, CHANGES[1][1], [-1000, 1000])
    assert converted(clock, origin_at(UTC, CHANGES[1][1], -48), UTC) == true


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["03-30 01:30", "03-30 02:30"], "line 3: .* skipped"),
        (["10-26 00:30", "10-26 02:30", "10-26 05:30"], "line 3: .* twice"),
        (["10-26 02:10", "10-26 02:10", "10-26 02:40", "10-26 02:40", "10-26 03:10"], "line 2"),
    ],
)
def test_a_time_that_a_zone_skips_or_may_mean_twice_is_refused(times, message):
    moments = [datetime.fromisoformat(f"2025-{time}") for time in times]
    with pytest.raises(ValueError, match=message):
        origin = moments[0].replace(hour=0, tzinfo=BERLIN)
        converted(np.array([*map(clock_reading, moments)]), origin, BERLIN)
