import awkward as ak
import numba
import numpy as np
import pytest

from daqmill.components.execution.per_event import views

HITS = ak.Array(
    [[{"e": 1, "t": 0.5, "w": [1, 2], "fields": 7}, {"e": 2, "t": 1.5, "w": [], "fields": 8}], []]
    * 2
)


def changed(hits):
    for hit in hits:
        hit["e"] = 9
        assert hit.e == 9
    hits["e"] = hits.e + 1
    del hits["t"]
    return [(hit.e, hit.fields) for hit in hits]


@pytest.mark.parametrize("array", [HITS, HITS[1:], HITS[[2, 0]], HITS[:, 1:], HITS.e], ids=repr)
def test_events_hold_what_awkward_gives(array):
    assert [event.to_list() for event in views.events(array)] == array.to_list()


@pytest.mark.parametrize(
    "use",
    [
        len,
        repr,
        changed,
        numba.njit(lambda hits: len(hits)),
        lambda hits: [(hit.e, type(hit.t), hit["t"], hit.w.to_list(), hit.fields) for hit in hits],
        lambda hits: [(repr(hit), hit.to_list(), isinstance(hit, ak.Record)) for hit in hits],
        lambda hits: (ak.sum(hits.e), np.sqrt(hits.t).to_list(), hits[hits.e > 1].to_list()),
        lambda hits: ak.from_iter([list(hits)]).to_list(),
        lambda hits: ak.combinations(hits, 2, axis=0).to_list(),
    ],
)
def test_an_event_behaves_as_awkwards_own(use):
    assert [use(event) for event in views.events(HITS)] == [use(event) for event in HITS]
