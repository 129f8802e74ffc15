import awkward as ak
import pytest

import daqmill
from daqmill.data.links import collection_id
from daqmill.errors import ConfigError
from tests.components.chain import GAP, chain, hits

CODE = """
@daqmill.factory(links={"hit": "hits"})
def last(hits):
    return ak.zip({"hit": ak.argmax(hits.time, axis=1, keepdims=True)}, depth_limit=2)

@daqmill.factory(outputs=("pairs", "first"), links={"first": "pairs", "hit": "hits"})
def both(hits):
    pairs = ak.zip({"hit": ak.local_index(hits) + (hits.time == 300)})
    return pairs, ak.local_index(pairs)[:, :1]

@daqmill.factory(compiled=True)
def charge(clusters, hits) -> Iterator[int]:
    for cluster in clusters:
        total = 0
        for link in cluster.hits:
            total += hits[link["index"]].energy
        yield total

@daqmill.trigger
def several(hits):
    return ak.num(hits) > 1
"""
LEFT, RIGHT = hits([0, 1, 2, 50, 99, 101, 300]), hits([1, 3, 100, 102, 200, 201])


def followed(result, name, field):
    items, links = (ak.Array(result.column(each)) for each in ("hits", name))
    return daqmill.linked(items, links[field])


@pytest.mark.parametrize("cuts", [(), (100, 200)])
def test_clusters_link_to_their_hits_in_the_events_that_a_trigger_keeps(tmp_path, cuts):
    factories = {"clusters": {"use": "clusters", "links": True}}
    factories |= {} if cuts else {"charge": {"use": "charge"}}
    tables = {"unfolders": GAP, "factories": factories, "triggers": {"t": {"use": "several"}}}
    result = chain(tmp_path, CODE, **tables)(LEFT, RIGHT, cuts=cuts, sent=True)
    members, clusters = followed(result, "clusters", "hits"), ak.Array(result.column("clusters"))
    assert members.time.to_list() == [
        [[0, 1, 2], [1], [3]],
        [[99], [101], [100], [102]],
        [[200, 201]],
    ]
    assert ak.all(clusters.hits.collectionID == collection_id("hits"))
    assert cuts or result.column("charge") == clusters.energy.to_list()


def test_links_into_one_source_lead_into_the_whole_collection(tmp_path):
    factories = {"last": {"use": "last", "inputs": "left"}}
    result = chain(tmp_path, CODE, unfolders=GAP, factories=factories)(LEFT, RIGHT)
    assert followed(result, "last", "hit").time.to_list() == [[2], [50], [101], [None], [300]]


def test_links_lead_into_outputs_too_and_an_index_past_the_end_fails_its_event(tmp_path):
    result = chain(tmp_path, CODE, unfolders=GAP, factories={"both": {"use": "both"}})(LEFT, RIGHT)
    assert result.column("first") == [[{"index": 0, "collectionID": collection_id("pairs")}]] * 4
    assert followed(result, "pairs", "hit").time.to_list() == result.times()
    (aside,) = result.asides
    assert (aside.data.key.to_list(), "the index 1" in aside.error) == ([300], True)


def test_links_that_would_leave_their_event_are_refused(tmp_path):
    with pytest.raises(ConfigError, match=r'ask for "own\.hits"'):
        chain(tmp_path, CODE, unfolders=GAP, factories={"last": {"use": "last", "reach": "1 ns"}})
    parts = {"use": "chunks", "parent": "event", "child": "part", "size": 1, "inputs": ["last"]}
    with pytest.raises(ConfigError, match="cannot be split"):
        chain(tmp_path, CODE, unfolders=GAP | {"parts": parts}, factories={"last": {"use": "last"}})


def test_links_into_several_collections_need_the_name_of_one():
    items = ak.Array([[1.5, 2.5], [3.5]])
    ids = [[collection_id("a"), collection_id("b")], [collection_id("a")]]
    links = ak.zip({"index": [[1, 5], [0]], "collectionID": ids})
    assert daqmill.linked(items, links, into="a").to_list() == [[2.5, None], [3.5]]
    with pytest.raises(ValueError, match="several collections"):
        daqmill.linked(items, links)


def test_pixel_clusters_link_to_their_hits_only_on_request():
    event = [{"time": t, "x": x, "y": 0, "tot": 1} for t, x in enumerate([0, 9, 1, 8])]
    pixels = ak.Array([event[:1], [], event])
    plain, linked = (
        daqmill.call("pixel_clusters", hits=pixels, window="9 ps", links=each)
        for each in (False, True)
    )
    assert linked.fields == [*plain.fields, "hits"]
    assert daqmill.linked(pixels, linked.hits).x.to_list() == [[[0]], [], [[0, 1], [9, 8]]]
