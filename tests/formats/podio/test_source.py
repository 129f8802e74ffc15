import shutil

import awkward as ak
import numpy as np
import pytest
import uproot

import daqmill
from benchmarks.formats import write_podio
from daqmill.components.plan import compile_plan
from daqmill.config.load import load
from daqmill.data.links import collection_id
from daqmill.errors import ConfigError
from daqmill.formats.podio import collection_ids


def refs(*events):
    return ak.Array([[{"index": i, "collectionID": 11} for i in event] for event in events])


def write(path, end=3):
    """Three events: particles with daughters, hits with one particle each, and a subset."""
    spans = [[(0, 2), (2, end), (3, 3)], [], [(0, 1)]]
    particles = [
        [{"mass": 1.5 + i, "daughters_begin": a, "daughters_end": b} for i, (a, b) in enumerate(e)]
        for e in spans
    ]
    names = {"MC": 11, "MC_hits": 12, "Best": 13}
    with uproot.create(path) as file:
        file["events"] = {
            "MC": ak.Array(particles),
            "_MC_daughters": refs([1, 2, 2], [], [0]),
            "MC_hits": ak.Array([[{"energy": 2.0}], [], []]),
            "_MC_hits_particle": refs([1], [], []),
            "Best_objIdx": refs([2], [], [0]),
        }
        info = [[{"name": name, "collectionID": number} for name, number in names.items()]]
        file["podio_metadata"] = {"events___CollectionTypeInfo": ak.Array(info)}
    return path


def config(url, **keys):
    source = {"format": "podio", "url": str(url)} | keys
    return {"build": {"by": "number"}, "sources": {"sim": source}}


def source(url, **keys):
    return load(config(url, **keys)).sources["sim"]


def test_relations_become_fields_of_their_objects(tmp_path):
    events = source(write(tmp_path / "a.root")).open().read(10**6).rows.nested
    assert events.MC.fields == ["mass", "daughters"]
    assert events.MC.daughters["index"].to_list() == [[[1, 2], [2], []], [], [[0]]]
    assert events.MC[events.MC_hits.particle["index"]].mass.to_list() == [[2.5], [], []]
    assert events.Best["index"].to_list() == [[2], [], [0]]
    assert collection_ids(tmp_path / "a.root")["MC"] == 11


def test_keys_count_the_entries_of_all_files_from_any_position(tmp_path):
    for name in "a1.root", "a2.root":
        write(tmp_path / name)
    files, position, keys = source(tmp_path / "a*.root", collections=["MC"]), None, []
    for _ in range(6):
        chunk = files.open(position).read(1)
        position, keys = chunk.position, [*keys, *chunk.rows.key]
    assert (keys, chunk.last, chunk.rows.nested.fields) == (list(range(6)), True, ["MC"])


def test_a_file_of_several_clusters_is_read_in_order_from_any_position(tmp_path):
    write_podio(tmp_path / "a.root", clusters=3, events=5)
    file, position, masses = source(tmp_path / "a.root"), None, []
    size = (tmp_path / "a.root").stat().st_size // 5 + 1
    for _ in range(6):
        chunk = file.open(position).read(size)
        position, masses = chunk.position, [*masses, *chunk.rows.nested.particles.mass[:, 0]]
    assert (masses, chunk.last) == (list(range(15)), True)


def test_an_event_whose_relation_points_outside_it_is_damage(tmp_path):
    reader = source(write(tmp_path / "a.root", end=4)).open()
    bad, good = reader.read(1), reader.read(1)
    assert "outside its event (entries 0 to 0)" in bad.damage[0].detail
    assert (len(bad.rows), good.rows.key.tolist()) == (0, [1])


def test_wrong_files_and_names_are_refused(tmp_path):
    path = write(tmp_path / "a.root")
    with pytest.raises(ConfigError, match="did you mean 'events'"):
        source(path, category="event").template()
    with pytest.raises(ConfigError, match="no collection 'MC_hit'"):
        source(path, collections=["MC_hit"]).template()
    with pytest.raises(ConfigError, match=r'build\.by = "number"'):
        load(config(path), ["build.by=time"])
    for content, message in (b"text", "not a ROOT"), (path.read_bytes()[:1000], "cut off"):
        path.write_bytes(content)
        with pytest.raises(ConfigError, match=message):
            source(path).template()


def test_a_ttree_and_an_rntuple_of_the_same_events_agree(samples):
    tree, rntuple = (
        source(samples / "edm4hep" / name).open().read(10**7).rows.nested
        for name in ("edm4hep_example.root", "edm4hep_example_rntuple.root")
    )
    assert len(tree.fields) > 28
    assert tree.to_list() == rntuple.to_list()


def test_edm4hep_goes_through_the_whole_chain_and_is_opened_once(samples, tmp_path, monkeypatch):
    def noting(*arguments, opener=uproot.open, **options):
        with (tmp_path / "opened").open("a") as log:  # All processes of the run write to it.
            log.write("x")
        return opener(*arguments, **options)

    monkeypatch.setattr(uproot, "open", noting)
    path = shutil.copy(samples / "edm4hep" / "edm4hep.root", tmp_path)
    outputs = {"outputs": {"events": {"format": "parquet"}}, "output": str(tmp_path)}
    run = daqmill.run(config(path) | outputs)
    assert (run.summary["status"], run.summary["events"]) == ("complete", 3)
    assert (tmp_path / "opened").read_text() == "x"
    events = run.arrays(columns=["MCParticleCollection"]).MCParticleCollection
    tree = uproot.open(path)["events"]
    assert events.vertex.x.to_list() == tree["MCParticleCollection.vertex.x"].array().to_list()
    parents = tree["_MCParticleCollection_parents.index"].array()
    assert ak.flatten(events.parents["index"], axis=2).to_list() == parents.to_list()
    target = collection_ids(path)["MCParticleCollection"]
    assert np.unique(ak.ravel(events.parents.collectionID)).to_list() == [target]


def stripped(path, **branches):
    with uproot.create(path) as file:
        file["events"] = branches
    return path


def test_collections_are_found_from_their_branches_if_the_metadata_were_stripped(tmp_path):
    with uproot.open(write(tmp_path / "whole.root")) as whole:
        branches = {
            name: whole["events"][name].array() for name in whole["events"].keys(recursive=False)
        }
    path = stripped(tmp_path / "a.root", **branches)
    events, expected = (
        source(p).open().read(10**6).rows.nested for p in (path, tmp_path / "whole.root")
    )
    assert events.to_list() == expected.to_list()
    assert collection_ids(path)["MC"] == collection_id("MC")


def test_the_older_layout_numbers_its_relations_and_vector_members(tmp_path):
    track = {"chi2": 1.0, "states_begin": 0, "states_end": 2, "hits_begin": 1, "hits_end": 3}
    branches = {
        "Track": ak.Array([[track], []]),
        "Track_0": ak.Array([[0.5, 1.5], []]),
        "Track#0": refs([7, 8, 9], []),
        "Track#1": refs([4], []),
        "Track_L": ak.Array([[2.5], []]),
        "Muon#0": refs([], [3]),
    }
    path = stripped(tmp_path / "a.root", **branches)
    events = source(path).open().read(10**6).rows.nested
    assert events.fields == ["Muon", "Track", "Track_L"]
    assert events.Track.states.to_list() == [[[0.5, 1.5]], []]
    assert events.Track.hits["index"].to_list() == [[[8, 9]], []]
    assert events.Track.relation1["index"].to_list() == [[4], []]
    assert events.Muon["index"].to_list() == [[], [3]]
    with pytest.raises(ConfigError, match="ids are lost"):
        collection_ids(path)


def test_a_tree_needs_objects_to_count_as_podio(tmp_path):
    hits = ak.Array([[{"cellID": 1, "energy": 2.0}] * count for count in (2, 0, 1)])
    with uproot.create(tmp_path / "a.root") as file:
        file.mktree("events", {"Hits": hits.type.content}, field_name=lambda a, b: f"{a}.{b}")
        file["events"].extend({"Hits": hits})
        file.mktree("plain", {"time": "int64", "samples": "var * int32"})
    events = source(tmp_path / "a.root").open().read(10**6).rows.nested
    assert (events.fields, events.Hits.to_list()) == (["Hits"], hits.to_list())
    with pytest.raises(ConfigError, match="no podio collections"):
        source(tmp_path / "a.root", category="plain").template()


def test_collections_that_nothing_uses_are_not_read(tmp_path):
    tables = config(write(tmp_path / "a.root", end=4))  # Reading `MC` would show damage.
    tables["histograms"] = {"energy": {"x": "MC_hits.energy", "range": [0, 4]}}
    tables["outputs"] = {"events": {"format": "arrow", "collections": ["Best"]}}
    whole = load(tables)
    chunk = compile_plan(whole).for_reading(whole, "sim").sources["sim"].open().read(10**6)
    assert (chunk.rows.nested.fields, chunk.damage) == (["Best", "MC_hits"], ())
    listed = source(tmp_path / "a.root", collections=["MC", "Best"]).reading_only({"Best"})
    assert listed.template().nested.fields == ["MC", "Best"]
