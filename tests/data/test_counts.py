import json

import numpy as np

from daqmill.data.counts import Counts, LevelCounts
from daqmill.wire import codec

PATHS = {
    "retries": 1,
    "causes/late": 2,
    "sources/left/built": 5,
    "sources/left/kinds/scaler": 1,
    "levels/event/built": 3,
    "levels/event/incomplete": 0,
    "levels/event/flags/cut": 1,
    "components/sum/seconds": 0.5,
    "triggers/pair/fired": 2,
    "histograms/h/skipped/no numbers": 4,
    "conditions/slow/late": 1,
}


def test_counts_add_up_without_changing_either_term():
    first = Counts.from_paths(PATHS)
    second = Counts(levels={"event": LevelCounts(built=4, flags={"cut": 1, "repeated": 2})})
    total = first + second
    assert total.level("event") == LevelCounts(7, incomplete=0, flags={"cut": 2, "repeated": 2})
    assert total.histogram("h").skipped == {"no numbers": 4}
    total.source("left").kinds["scaler"] += 1
    assert first == Counts.from_paths(PATHS)


def test_counts_survive_the_journal_and_the_wire():
    counts = Counts.from_paths(PATHS)
    counts.level("event").accepted += np.int64(2)
    assert Counts.from_dict(json.loads(json.dumps(counts.to_dict()))) == counts
    assert codec.decode(codec.encode(counts)) == counts


def test_the_summary_leaves_out_what_does_not_apply():
    assert Counts(levels={"slow": LevelCounts(1)}).to_dict() == {
        "levels": {"slow": {"built": 1, "accepted": 0, "rejected": 0, "failed": 0}},
        "retries": 0,
    }
