import zlib
from base64 import b64decode

import numpy as np
import pytest

from daqmill.config.components import Histogram
from daqmill.runs.plots.packing import compact
from daqmill.runs.plots.pictures import picture
from daqmill.runs.plots.queries import HistogramQuery


@pytest.mark.parametrize("bins", [[1], [512], [100_003], [3, 1000], [127, 64]])
@pytest.mark.parametrize("exact", [False, True])
def test_any_range_keeps_every_count_where_it_was(bins, exact):
    random = np.random.default_rng(1)
    quantities = dict(zip("xy", "ab"[: len(bins)], strict=False))
    section = Histogram(**quantities, bins=bins, range=[[-5, n - 5] for n in bins])
    counts, less = (random.integers(0, 900, [n + 2 for n in bins]) for _ in range(2))
    inner = counts[(slice(1, -1),) * len(bins)]
    centres = np.indices(bins).reshape(len(bins), -1).T + 0.5
    for most in 1, 7, 64, 1000:
        ends = [np.sort(random.choice(n + 1, 2, replace=False)) for n in bins]
        query = HistogramQuery(name="h", axes=[(list(e - 5.0), most) for e in ends], exact=exact)
        found = picture(section, counts + less, query, less)
        edges = [[*range(a["first"], a["stop"], a["merged"]), a["stop"]] for a in found["axes"]]
        expected, _ = np.histogramdd(centres, edges, weights=inner.ravel())
        data = zlib.decompress(b64decode(found["counts"]["deflated"]))
        assert np.frombuffer(data, found["counts"]["type"]).tolist() == expected.ravel().tolist()
        assert found["outside"] == counts.sum() - inner.sum()
        for axis, (first, stop) in zip(found["axes"], ends, strict=True):
            assert axis["first"] <= first < stop <= axis["stop"]
            assert axis["merged"] == 1 or stop - first > most
            assert not exact or (axis["first"], axis["stop"]) == (first, stop)


@pytest.mark.parametrize("values", [[0, 255], [256.0], [2**32], [0.5, 3], [-1, 1], [2**53 - 1]])
def test_a_small_type_changes_no_count(values):
    assert compact(np.array(values)).tolist() == values
