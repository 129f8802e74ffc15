import pytest

from daqmill.components.plan import compile_plan
from daqmill.engine.service import TAP
from daqmill.errors import RunError
from daqmill.rows import END
from daqmill.runs.ledger import Cut
from daqmill.services.context import ServiceContext
from daqmill.services.controller.dispatcher import SliceDispatcher
from daqmill.services.controller.running_services import RunningServices
from daqmill.services.protocol import PROGRESS_GAUGE
from daqmill.wire.messages_pb2 import Heartbeat
from tests.components.chain import configure


def hold(folder, holder, seconds, calls):
    """`holder` claims a slice in every heartbeat; `calls` gives its progress at each second."""
    factories = {"f": {"use": "f", "timeout": "2 s"}}
    config = configure(folder, "def f(keys): return keys.key", by="number", factories=factories)
    plan = compile_plan(config)
    dispatch = SliceDispatcher(RunningServices(ServiceContext(config, plan)), plan)
    pools = {"atp.1": "atp", "mapper.1": "mapper", TAP: ""}
    dispatch.add(Cut(0, 9, False, 1), 0)
    for now in range(seconds):
        for name, pool in pools.items():
            beat = Heartbeat(
                pool=pool, holds=[0] * (name == holder), gauges={PROGRESS_GAUGE: calls(now)}
            )
            dispatch.heartbeat(name, beat, now)
        dispatch.retry_lost_slices(now)
        assert len(list(dispatch.assign(END, now))) == (now == 0)


@pytest.mark.parametrize(
    ("holder", "limit", "named"), [("mapper.1", 120, r"mapper.1 \(f\)"), (TAP, 600, "the tap")]
)
def test_a_slice_is_claimed_only_for_as_long_as_it_makes_progress(tmp_path, holder, limit, named):
    hold(tmp_path, holder, 5 * limit, lambda now: now // limit)
    with pytest.raises(RunError, match=f"{named}.* no progress.* {limit} s"):
        hold(tmp_path, holder, limit + 5, lambda now: 0)


@pytest.mark.parametrize(
    ("holder", "dead", "retried"),
    [
        ("atp.1", "mapper.1", True),
        ("mapper.1", "mapper.1", True),
        ("mapper.1", TAP, True),
        ("mapper.1", "mapper.2", False),
        (TAP, "mapper.1", False),
    ],
)
def test_a_death_costs_at_once_the_slices_that_had_yet_to_pass_it(tmp_path, holder, dead, retried):
    factories = {"f": {"use": "f"}}
    config = configure(tmp_path, "def f(keys): return keys.key", by="number", factories=factories)
    plan = compile_plan(config)
    dispatch = SliceDispatcher(RunningServices(ServiceContext(config, plan)), plan)
    pools = {"atp.1": "atp", "mapper.0": "mapper", "mapper.1": "mapper", "mapper.2": "mapper"}
    for name, pool in pools.items():
        dispatch.heartbeat(name, Heartbeat(pool=pool), 0)
    dispatch.add(Cut(0, 9, False, 1), 0)
    [first] = dispatch.assign(END, 0)
    assert first.route == ["atp.1", "mapper.1"]  # the two share a process
    dispatch.heartbeat(holder, Heartbeat(pool=pools.get(holder, ""), holds=[0]), 0)
    dispatch.services_died([dead])
    again = [(each.attempt, dead in each.route) for each in dispatch.assign(END, 0)]
    assert again == [(1, False)] * retried


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [(0.001, ["own", "own", "own"]), (0.025, ["own", "own", "other"]), (0.3, ["other"] * 3)],
)
def test_only_quick_slices_stay_in_the_controllers_process(tmp_path, seconds, expected):
    config = configure(tmp_path, "", by="number")
    plan = compile_plan(config)
    context = ServiceContext(config, plan, in_other_processes=frozenset({"atp.other"}))
    dispatch = SliceDispatcher(RunningServices(context), plan)

    def workers(*starts):
        for start in starts:
            dispatch.add(Cut(start, start + 1, False, 1), 0)
        return [each.route[0].removeprefix("atp.") for each in dispatch.assign(END, 0)]

    dispatch.heartbeat("atp.own", Heartbeat(pool="atp"), 0)
    assert workers(0, 1) == ["own"]  # Until its speed is known, it gets one slice at a time.
    dispatch.heartbeat("atp.other", Heartbeat(pool="atp"), 0)
    assert workers() == ["other"]
    dispatch.commit(2, seconds, 0)
    assert workers(2, 3, 4) == expected
    dispatch.services_died(["atp.own", "atp.other"])
    for name in "atp.own", "atp.other":
        dispatch.heartbeat(name, Heartbeat(pool="atp"), 0)
    assert workers() == ["other"] * 3  # Any of them may have caused the deaths.


def test_slices_avoid_a_broken_link_and_a_failure_names_it(tmp_path):
    config = configure(tmp_path, "", by="number")
    plan = compile_plan(config)
    dispatch = SliceDispatcher(RunningServices(ServiceContext(config, plan)), plan)
    dispatch.add(Cut(0, 9, False, 1), 0)
    broken = [{"sender": "seb.a", "text": "atp.1 cannot reach seb.a"}]
    with pytest.raises(RunError, match=r"200 times; atp\.1 cannot reach seb\.a"):
        for now in range(0, 3000, 10):
            dispatch.heartbeat("seb.a", Heartbeat(), now)
            dispatch.heartbeat("atp.1", Heartbeat(pool="atp", unreachable=broken), now)
            dispatch.heartbeat("atp.2", Heartbeat(pool="atp"), now)
            dispatch.retry_lost_slices(now)
            assert [each.route for each in dispatch.assign(END, now)] == [["atp.2"]]


def test_what_one_worker_has_switched_off_goes_with_every_later_slice(tmp_path):
    config = configure(tmp_path, by="number")
    plan = compile_plan(config)
    dispatch = SliceDispatcher(RunningServices(ServiceContext(config, plan)), plan)
    dispatch.heartbeat("atp.1", Heartbeat(abandoned_components=["f"]), 0)
    dispatch.heartbeat("atp.2", Heartbeat(pool="atp"), 0)
    dispatch.add(Cut(0, 9, False, 1), 0)
    assert [each.abandoned_components for each in dispatch.assign(END, 0)] == [["f"]]
