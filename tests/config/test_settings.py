from pathlib import Path

import numpy as np
import pytest

from daqmill.config.load import load
from daqmill.config.settings import as_text

TABLES = {
    "Build": {"BY": "Time"},
    "sources": {"a": {"Format": "Compass", "url": "a.csv"}},
    "factories": {"f": {"Use": "linear", "gain": {"9": 9.0}}},
}


@pytest.mark.parametrize(
    "settings",
    [
        {"build.timeslice": "1 ms", "run_number": np.int64(7)},
        {"sources": {"a": {"url": Path("b.csv"), "columns": ("TIMETAG", "ENERGY")}}},
        {"factories": {"f": {"gain": {4: np.float32(0.5)}, "offset": np.arange(2)}}},
    ],
)
def test_python_values_give_the_identity_of_their_text(settings):
    assert load(TABLES, settings).identity == load(TABLES, as_text(settings)).identity


def test_the_identity_keeps_the_spelling_that_earlier_ledgers_stored():
    config = load(TABLES, {"build.by": "TIME", "Transport": "tcp"})
    assert config.identity == TABLES | {"Build": {"BY": "TIME"}}
    assert (config.build.by, config.sources["a"].format) == ("time", "compass")
    assert config.uses == {"linear"}


def test_times_are_held_as_picoseconds_and_reported_with_their_unit():
    keys = {"offset": "-1.5 us", "disorder": "2ms", "max_gap": "1 min"}
    config = load(TABLES, {"sources": {"a": keys}})
    source = config.sources["a"]
    assert (source.offset, source.disorder, source.max_gap) == (-1_500_000, 2 * 10**9, 6 * 10**13)
    reported = config.model_dump(mode="json")
    assert [reported["sources"]["a"][key] for key in keys] == ["-1500 ns", "2 ms", "1 min"]
    assert load(reported).model_dump(mode="json") == reported
