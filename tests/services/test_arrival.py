"""Whether the times of arrival show a live sender to be in real time."""

import numpy as np
import pytest

from daqmill.services.seb.arrival import ChunkArrival, ExpectedCounterClock
from daqmill.sources.counter.keys import Counter
from tests.simulation.scripted import configure


@pytest.mark.parametrize(
    ("sent", "on_time"),
    [
        pytest.param(lambda at: 1.001 * at, True, id="a poor oscillator"),
        pytest.param(lambda at: min(at, 11 * at - 2), True, id="a backlog at the start"),
        pytest.param(lambda at: at - 1.2 * (at > 0.5), True, id="a step in the delay"),
        pytest.param(lambda at: 0.6 * at, False, id="slow"),
        pytest.param(lambda at: 1.3 * at, False, id="fast"),
    ],
)
def test_only_a_lasting_pace_makes_a_sender_one_that_replays(tmp_path, sent, on_time):
    config = configure(tmp_path, "time", {"a": {"script": [], "tick": "1 ns", "bits": 32}})
    counter, clock, verdicts = Counter(config.sources["a"], "a"), ExpectedCounterClock(), []
    for at in np.arange(0, 20, 0.1).tolist():
        clock.check(counter, ChunkArrival(at), int((10 + sent(at)) * 1e9))
        verdicts.append(clock.on_time)
    assert set(verdicts[45:]) == {on_time}
