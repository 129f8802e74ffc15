import awkward as ak
import numpy as np
import pytest

import daqmill

RANDOM = np.random.default_rng(0)
SIZES = RANDOM.integers(0, 7, 200)
DETECTORS = RANDOM.integers(-1, 2, SIZES.sum())
FIELDS = {
    "time": np.arange(SIZES.sum()),
    "detector": DETECTORS.astype(np.int8),
    "name": np.array(["a", "b", "c"])[DETECTORS],
    "board": RANDOM.integers(0, 2, SIZES.sum()) * 10**12,
    "energy": RANDOM.integers(65_530, 65_536, SIZES.sum()).astype(np.uint16),
    "shield": RANDOM.random(SIZES.sum()) < 0.2,
}
HITS = ak.unflatten(ak.Array(FIELDS), SIZES)[1:]


@pytest.mark.parametrize("by", [["detector"], ["name", "board"]])
def test_each_group_gives_its_largest_hit_with_the_sum(by):
    expected = []
    for event in HITS.to_list():
        groups = {}
        for hit in event:
            groups.setdefault(tuple(hit[name] for name in by), []).append(hit)
        expected.append(
            [
                max(group, key=lambda hit: hit["energy"])
                | {"energy": sum(hit["energy"] for hit in group), "size": len(group)}
                for group in groups.values()
            ]
        )
    assert daqmill.call("sum_by", hits=HITS, by=by).to_list() == expected
    assert daqmill.call("sum_by", hits=HITS[:, :0], by=by).to_list() == [[]] * len(HITS)


def test_a_shield_suppresses_only_its_own_detector():
    expected = [
        [a for a in event if not any(b["shield"] and b["name"] == a["name"] for b in event)]
        for event in HITS.to_list()
    ]
    assert daqmill.call("suppress", hits=HITS, by="detector").to_list() == expected
