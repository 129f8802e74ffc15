"""Which keys an SEB excuses as the devices' start and stop, also after it has been restarted."""

from daqmill.rows import END, START
from daqmill.services.seb.device_watch import DeviceStartStopTimes
from daqmill.units import SECOND
from daqmill.wire.messages_pb2 import State, Turn

QUARTER = SECOND // 4


def hear(watch, stage, now, top=None, heard_at=0.0, has_devices=True):
    watch.follow(State(turn=Turn(stage=stage), has_devices=has_devices), now, top, heard_at)


def started():
    """The devices take 2 s to start, and the source's key 0 comes after one of them."""
    watch = DeviceStartStopTimes(0.0)
    hear(watch, Turn.OPENING, 0.0)
    watch.rows_came(1.0)
    hear(watch, Turn.STARTED, 2.0)
    return watch


def successor(saved, stage):
    """Its clock is another one, and its controller has not yet heard of the devices."""
    watch = DeviceStartStopTimes(0.0)
    hear(watch, stage, 0.0, has_devices=False)
    watch.take_over(saved)
    watch.rows_came(0.0)
    return watch


def test_a_successor_excuses_the_same_keys():
    watch = started()
    hear(watch, Turn.STOP_ANNOUNCED, 11.0, top=5 * SECOND, heard_at=6.0)
    expected = [(-5 * QUARTER, 5 * QUARTER), (10 * SECOND - QUARTER, END)]
    assert watch.excused(0, 5 * SECOND) == expected
    assert successor(watch.to_save(0, 11.0), Turn.STOPPED).excused(0, 5 * SECOND) == expected


def test_a_restart_in_the_middle_excuses_nothing_more():
    watch = successor(started().to_save(0, 5.0), Turn.OPENING)
    assert watch.excused(0, 4 * SECOND) == [(-5 * QUARTER, 5 * QUARTER)]


def test_a_stop_that_no_seb_saw_begin_is_excused_from_the_last_row():
    watch = successor(started().to_save(0, 5.0), Turn.STOPPED)
    assert watch.excused(0, 4 * SECOND)[1:] == [(4 * SECOND, END)]


def test_a_start_that_was_not_over_at_the_restart_is_excused():
    watch = successor(started().to_save(0, 2.0), Turn.STARTED)
    assert watch.excused(0, SECOND) == [(START, QUARTER)]
