import json
import shutil
import subprocess
from functools import cache

import awkward as ak
import numpy as np
import pytest
import uproot

import daqmill
from daqmill.components.plan import compile_plan
from daqmill.config.load import load
from daqmill.data.batch import Batch, Table
from daqmill.data.links import collection_id
from daqmill.errors import ConfigError, RunError
from daqmill.formats.podio import collection_ids
from daqmill.formats.podio.edm4hep import EDM4HEP
from daqmill.formats.podio.model import DataModel
from daqmill.outputs import spool
from tests.outputs.tapping import Tap, events

TYPES = {"hits": "edm4hep::CalorimeterHit", "clusters": "edm4hep::Cluster"}
MODEL = """
schema_version: 3
components:
  my::Point: {Members: ["float x [mm] // across", "std::array<int16_t, 2> pad"]}
datatypes:
  my::Seed:
    Members: ["my::Point at", "int32_t quality{9} // unknown", "bool good"]
    OneToOneRelations: ["edm4hep::CalorimeterHit hit // the highest"]
    VectorMembers: ["my::Point path"]
"""


def links(indices, name="hits"):
    return ak.zip({"index": ak.Array(indices), "collectionID": collection_id(name)})


def frames(start, count, **more):
    """Event n has n % 3 hits, and a cluster of all of them in reverse order if there are any."""
    sizes = np.arange(start, start + count) % 3
    place = ak.local_index(ak.unflatten(np.zeros(sizes.sum()), sizes))
    key = 10 * np.arange(start, start + count)
    hits = ak.zip({"time": key + 500 * place, "channel": place + 7, "energy": key + place})
    clusters = ak.zip({"energy": ak.sum(hits.energy, axis=1), "size": sizes})
    clusters = ak.with_field(clusters, links(place[:, ::-1]), "hits")[sizes > 0]
    collections = {"hits": hits, "clusters": ak.unflatten(clusters, (sizes > 0).astype(int))}
    return events(start, count, collections=collections | more)


def tap(folder, collections=("hits", "clusters"), by="time", **keys):
    keys = {"format": "podio", "types": TYPES, "members": {"hits": {"cellID": "channel"}}} | keys
    return Tap(folder, list(collections), by=by, events=keys)


def configuration(url, **keys):
    return {
        "build": {"by": "number"},
        "sources": {"sim": {"format": "podio", "url": str(url)} | keys},
    }


def source(path, **keys):
    return load(configuration(path, **keys)).sources["sim"]


@cache
def read(path, **keys):
    return source(path, **keys).open().read(10**9).rows.nested


def passed_through(url, folder, **keys):
    """Return the file that the output makes of a podio file's events, without any service."""
    plan = compile_plan(
        load(configuration(url) | {"outputs": {"events": {"format": "podio"} | keys}})
    )
    folder.mkdir()
    (sink,), stored = plan.outputs(plan.run_info(1, folder, 0, False), {}).values(), read(url)
    table = Table.of(np.arange(len(stored)), 1, collections={n: stored[n] for n in stored.fields})
    sink.write(sink.prepare(Batch(1, 0, 0, {"event": table})))
    for step in sink.finish, sink.sync, sink.settle, sink.close:
        step()
    return folder / "events-0000.root"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A file with hits, clusters, a subset, a collection without a type, and parameters."""
    more = {
        "best": links([[], [0], [1, 0], []]),
        "raw": ak.Array([[], [{"ok": True, "samples": [1, 2]}], [], []]),
        "GPStringKeys": ak.Array([["a", "b" * 300], [], [], ["c"]]),
        "GPStringValues": ak.Array([[["x", ""], []], [], [], [["é"]]]),
    }
    folder, names = tmp_path_factory.mktemp("podio"), ["hits", "clusters", *more]
    tap(folder, names, subsets={"best": "hits"}).write(frames(0, 4, **more)).finish()
    return folder / "events-0000.root"


def test_collections_get_their_types_ids_relations_and_headers(written):
    stored, given = read(written), frames(0, 4).collections
    assert stored.hits.cellID.to_list() == given["hits"].channel.to_list()
    assert stored.hits.time.to_list() == [[], [0], [0, 0.5], []]
    assert stored.hits_time.to_list() == given["hits"].time.to_list()
    assert daqmill.linked(stored.hits, stored.clusters.hits).energy.to_list() == [
        [],
        [[10]],
        [[21, 20]],
        [],
    ]
    assert stored.clusters_size.to_list() == [[], [1], [2], []]
    assert stored.best["index"].to_list() == [[], [0], [1, 0], []]
    assert (stored.raw_samples[1].to_list(), stored.raw_ok[1].to_list()) == ([1, 2], [1])
    assert stored.GPStringKeys[0].to_list() == ["a", "b" * 300]
    assert stored.GPStringValues.to_list() == [[["x", ""], []], [], [], [["é"]]]
    header = stored.EventHeader[:, 0]
    assert (header.runNumber.to_list(), header.eventNumber.to_list()) == ([7] * 4, [0, 1, 2, 3])
    assert source(written).collection_ids()["hits"] == collection_id("hits")
    assert collection_id("EventHeader") == 3616779153  # as in the files that podio writes
    with uproot.open(written) as file:
        assert file["events/clusters"].typename == "vector<edm4hep::ClusterData>"
        info = file["podio_metadata/events___CollectionTypeInfo"]
        names, kinds, subsets = (
            info[f"{info.name}.{member}"].array()[0].to_list()
            for member in ("name", "dataType", "isSubset")
        )
    assert dict(zip(names, kinds, strict=True))["best"] == "edm4hep::CalorimeterHitCollection"
    assert [name for name, subset in zip(names, subsets, strict=True) if subset] == ["best"]
    opened = daqmill.open(written.parent).arrays(columns=["clusters", "raw"])
    assert opened.clusters.to_list() == stored.clusters.to_list()
    assert opened.raw.to_list() == [[], [{"ok": True, "samples": [1, 2]}], [], []]


def test_our_own_file_passes_through_unchanged(written, tmp_path):
    again = passed_through(written, tmp_path / "again")
    assert read(again).to_list() == read(written).to_list()
    assert source(again).collection_ids() == source(written).collection_ids()


@pytest.mark.skipif(not shutil.which("podio-dump"), reason="podio and EDM4hep are not installed")
def test_podio_itself_follows_a_relation_from_a_cluster_to_its_hits(written):
    command = ["podio-dump", "--detailed", "--entries", "2", str(written)]
    printed = subprocess.run(command, capture_output=True, text=True, check=True)
    hits = f"{collection_id('hits'):x}"
    assert f"hits : {hits}|+1 {hits}|+0" in " ".join(printed.stdout.split())


@pytest.mark.parametrize("group_bytes", [0, 1 << 30])
def test_a_restart_repeats_nothing_and_parts_and_open_files_read_the_same(
    tmp_path, monkeypatch, group_bytes
):
    monkeypatch.setattr(spool, "MIN_GROUP_BYTES", group_bytes)
    writer = tap(tmp_path, max_size="16 kB").write(frames(0, 30)).commit().write(frames(30, 5))
    writer.reopen("events")
    # One slice lacks the collections, and one does not know the fields of its clusters.
    unknown = frames(63, 1, clusters=ak.Array([[]]))
    writer.write(frames(30, 30), events(60, 1), frames(61, 2), unknown, frames(64, 56)).commit()
    while_open = daqmill.open(tmp_path).arrays(columns=["clusters"])
    parts = sorted(writer.finish().glob("events-*"))
    assert len(parts) > 1
    names = "EventHeader", "hits", "clusters", "clusters_size"
    stored = ak.concatenate([read(part, collections=names) for part in parts])
    assert stored.clusters.to_list() == while_open.clusters.to_list()
    assert stored.EventHeader.eventNumber[:, 0].to_list() == list(range(120))
    sums = ak.sum(daqmill.linked(stored.hits, stored.clusters.hits).energy, axis=2)
    assert sums.to_list() == stored.clusters.energy.to_list()
    assert ak.num(stored.hits).to_list() == [n % 3 for n in range(120)]
    assert stored.clusters_size.to_list() == [[n % 3] * (n % 3 > 0) for n in range(120)]
    for part in parts:
        assert source(part).collection_ids().keys() == {*names, "hits_time"}


def test_a_run_without_events_has_a_file_with_all_types(tmp_path):
    path = tap(tmp_path).finish() / "events-0000.root"
    assert collection_ids(path).keys() == {"hits", "clusters", "EventHeader"}


def test_a_data_model_adds_types(tmp_path):
    (tmp_path / "my.yaml").write_text(MODEL)
    seed = {"x": 1.5, "good": True, "path": [{"x": 2.0, "pad": [3, 4]}]}
    seeds = ak.Array([[seed | {"hit": links([1]).to_list()[0]}, seed | {"hit": None}]])
    keys = {"types": TYPES | {"seeds": "my::Seed"}, "members": {"seeds": {"at": {"x": "x"}}}}
    writer = tap(tmp_path, ["hits", "clusters", "seeds"], "number", model="my.yaml", **keys)
    path = writer.write(frames(2, 1, seeds=seeds)).finish() / "events-0000.root"
    stored = read(path, collections=("seeds", "EventHeader"))
    first, second = stored.seeds[0].to_list()
    assert (first["at"], first["quality"], first["good"]) == ({"x": 1.5, "pad": [0, 0]}, 9, True)
    assert (first["path"], first["hit"]["index"], second["hit"]["index"]) == (seed["path"], 1, -2)
    assert stored.EventHeader.eventNumber.to_list() == [[20]]
    assert uproot.open(path)["podio_metadata/EDMDefinitions._0"].array().to_list() == [["my"]]


@pytest.mark.parametrize(
    ("collections", "types", "message"),
    [
        ({"hits": [[{"type": 1 << 40}]]}, {}, "hits.type is a C[+]+ int, and cannot hold"),
        ({"hits": [[{"type": 0.5}]]}, {}, "cannot hold 0.5"),
        ({"hits": [[{"type": 1}, {"type": None}]]}, {}, "cannot hold None"),
        ({"hits": [[{"energy": [1]}]]}, {}, "one number for each item"),
        ({"hits": [[1.5]]}, {}, "has no fields"),
        ({"hits": [[{"energy": 1}]]}, {}, "past the end of 'hits'"),
        ({"clusters": [[{"hits": [0]}]]}, {}, "must hold links"),
        ({}, {"hits": "edm4hep::TrackerHit3D"}, "must be edm4hep::CalorimeterHit"),
        ({}, {"hits": None}, "name that in `types`"),
    ],
)
def test_what_podio_would_misread_fails_the_run(tmp_path, collections, types, message):
    types = {name: kind for name, kind in (TYPES | types).items() if kind}
    table = frames(2, 1, **{name: ak.Array(rows) for name, rows in collections.items()})
    with pytest.raises(RunError, match=message):
        tap(tmp_path, types=types, members={}).write(table)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"types": {"hits": "edm4hep::CalorimeterHits"}}, "did you mean 'edm4hep::CalorimeterHit'"),
        ({"types": {"hit": "edm4hep::Cluster"}}, "did you mean 'hits'"),
        ({"members": {"hits": {"cellId": "channel"}}}, "did you mean 'cellID'"),
        ({"subsets": {"best": "raw"}}, "'raw' needs a type"),
        ({"model": "absent.yaml"}, "cannot be read"),
    ],
)
def test_wrong_keys_are_refused_before_the_run(written, keys, message):
    with pytest.raises(ConfigError, match=message):
        compile_plan(load(configuration(written) | {"outputs": {"o": {"format": "podio"} | keys}}))


def test_the_built_in_types_are_those_of_edm4hep(samples):
    metadata = uproot.open(samples / "edm4hep/edm4hep_example.root")["podio_metadata"]
    theirs = DataModel([json.loads(metadata["EDMDefinitions._1"].array()[0][0])])
    for name in EDM4HEP["datatypes"]:
        ours, real = (model.collection_type(name) for model in (DataModel([EDM4HEP]), theirs))
        assert (ours.data, ours.lists) == (real.data, real.lists)
        assert ours.data.checksum == metadata.file.streamer_named(f"{name}Data").member("fCheckSum")


def test_an_edm4hep_sample_survives_a_round_trip(samples, tmp_path):
    path = samples / "edm4hep" / "edm4hep_example_rntuple.root"
    tree = uproot.open(str(path).replace("_rntuple", ""))["events"]
    ours = uproot.open(passed_through(path, tmp_path / "out"))["events"]
    theirs, stored = ({each.name: each for each in t.itervalues()} for t in (tree, ours))
    assert len(theirs) > 350
    for branch in theirs.values():
        own = stored[branch.name]
        assert own.member("fCheckSum") == branch.member("fCheckSum")
        if branch.member("fType"):
            assert bytes(own.basket(0).data) == bytes(branch.basket(0).data)
        else:  # A whole vector has the version of the ROOT that wrote it among its bytes.
            assert own.array().to_list() == branch.array().to_list()
    assert collection_ids(ours.file.file_path) == source(path).collection_ids()


def test_links_into_a_collection_that_has_been_split_are_not_passed_through(written, tmp_path):
    split = {"use": "chunks", "parent": "event", "child": "part", "size": 1}
    tables = configuration(written) | {
        "unfolders": {"parts": split | {"inputs": ["hits", "clusters"]}},
        "outputs": {"parts": {"format": "podio", "level": "part"}},
    }
    plan, stored = compile_plan(load(tables)), read(written)
    (sink,) = plan.outputs(plan.run_info(1, tmp_path, 0, False), {}).values()
    table = Table.of(np.arange(4), 1, collections={n: stored[n] for n in ("hits", "clusters")})
    with pytest.raises(RunError, match="'hits' as it was read"):
        sink.prepare(Batch(1, 0, 0, {"part": table}))
