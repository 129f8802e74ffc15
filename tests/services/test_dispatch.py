import pytest

from daqmill.components.plan import compile_plan
from daqmill.engine.service import TAP
from daqmill.errors import RunError
from daqmill.rows import END
from daqmill.runs.ledger import Cut
from daqmill.services.context import ServiceContext
from daqmill.services.controller.dispatcher import SliceDispatcher
from daqmill.services.controller.live_services import LiveServices
from daqmill.services.protocol import PROGRESS_GAUGE
from daqmill.wire.messages_pb2 import Heartbeat
from tests.components.chain import configure


def hold(folder, holder, seconds, calls):
    """`holder` claims a slice in every heartbeat; `calls` gives its progress at each second."""
    factories = {"f": {"use": "f", "timeout": "2 s"}}
    config = configure(folder, "def f(keys): return keys.key", by="number", factories=factories)
    plan = compile_plan(config)
    dispatch = SliceDispatcher(LiveServices(ServiceContext(config, plan)), plan)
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
    with pytest.raises(RunError, match=f"{named}.* no progress on a slice for {limit} s"):
        hold(tmp_path, holder, limit + 5, lambda now: 0)
