import re
import shutil
import subprocess

import awkward as ak
import numpy as np
import pytest
import uproot

from daqmill.errors import RunError
from tests.outputs.tapping import Tap, events

FRAGMENTS = [[{"id": 1, "words": [5, 6]}, {"id": 2, "words": [7]}], [], [{"id": 3, "words": []}]]


def write(folder, **keys):
    columns = {
        "missing": np.array([[0], [3], [2]], np.uint8),
        "fired": np.array([1, 0, 3], np.uint64),
        "collections": {"fragments": ak.Array(FRAGMENTS), "sum": ak.Array([1.5, None, 3])},
    }
    tap = Tap(folder, ["fragments", "sum"], triggers="ab", events={"format": "root"} | keys)
    return tap.write(events(0, 3, **columns)).finish() / "events-0000.root"


def test_a_ttree_has_flat_branches(tmp_path):
    tree = uproot.open(write(tmp_path))["events"]
    assert tree.classname == "TTree"
    assert {name: tree[name].array().to_list() for name in tree.keys()} == {  # noqa: SIM118
        "entry": [0, 1, 2],
        "index": [0, 1, 2],
        "key": [0, 10, 20],
        "kind": [2, 2, 2],
        "nmissing": [0, 2, 1],
        "missing": [[], [0, 1], [1]],
        "flags": [0, 0, 0],
        "triggers_a": [True, False, True],
        "triggers_b": [False, False, True],
        "tag": [0, 0, 0],
        "nfragments": [2, 0, 1],
        "fragments_id": [[1, 2], [], [3]],
        "fragments_words_count": [[2, 1], [], [0]],
        "nfragments_words": [3, 0, 0],
        "fragments_words": [[5, 6, 7], [], []],
        "sum_valid": [True, False, True],
        "sum": [1.5, 0, 3],
    }


def test_a_ttree_has_the_branches_and_leaves_that_uproot_would_write(tmp_path):
    numbers = {f"n{kind}_": np.arange(3).astype(kind) for kind in "bBhHiIqQfd"} | {
        "on": np.arange(3) > 0
    }
    hits = ak.unflatten(ak.zip(numbers), [2, 0, 1])
    tap = Tap(tmp_path, ["x"], events={"format": "root"})
    path = tap.write(events(0, 3, collections={"x": hits})).finish() / "events-0000.root"
    with uproot.recreate(tmp_path / "theirs.root") as file:
        file.mktree("events", {"x": hits.type.content}).extend({"x": hits})
    ours = uproot.open(path)["events"]
    for theirs in uproot.open(tmp_path / "theirs.root")["events"].branches:
        branch = ours[theirs.name]
        assert (branch.title, branch.typename) == (theirs.title, theirs.typename)
        assert branch.array().to_list() == theirs.array().to_list()
        [leaf], [right] = branch.member("fLeaves"), theirs.member("fLeaves")
        for name in "fTitle", "fLen", "fLenType", "fIsRange", "fIsUnsigned", "fMaximum":
            assert leaf.member(name) == right.member(name)


def test_an_rntuple_keeps_the_nesting(tmp_path):
    stored = uproot.open(write(tmp_path, container="rntuple"))["events"].arrays()
    assert stored.fragments.to_list() == FRAGMENTS
    assert stored.missing.to_list() == [[], ["s0", "s1"], ["s1"]]


def test_branches_of_one_name_are_refused(tmp_path):
    collections = {"hits": ak.Array([[1]]), "nhits": ak.Array([2.5])}
    tap = Tap(tmp_path, list(collections), events={"format": "root"})
    with pytest.raises(RunError, match="'nhits'"):
        tap.write(events(0, 1, collections=collections))


@pytest.mark.parametrize(
    ("container", "name", "value", "words"),
    [
        ("ttree", "adc[2]", 1, r"'x_adc\[2\]'"),
        *(("rntuple", name, 1, f"'x.{name}'") for name in ["a b", "a.b", "a/b", ""]),
        ("rntuple", "raw", b"ab", "'x.raw'.*large_binary"),
        ("rntuple", "at", np.datetime64(1, "ns"), "'x.at'.*timestamp"),
    ],
)
def test_what_would_not_be_read_again_is_refused_at_once(tmp_path, container, name, value, words):
    tap = Tap(tmp_path, ["x"], events={"format": "root", "container": container})
    with pytest.raises(RunError, match=words):
        tap.write(events(0, 1, collections={"x": ak.Array([[{name: value}]])}))


needs_root = pytest.mark.skipif(not shutil.which("root"), reason="ROOT is not on the PATH")


@needs_root
def test_root_walks_merges_and_extends_a_file_that_was_a_spool(tmp_path):
    energy = np.random.default_rng(1).integers(0, 2**31, 900_012)
    counts, tap = [2, 100_000, 2, 200_000], Tap(tmp_path, ["hits"], events={"format": "root"})
    hits = ak.unflatten(ak.zip({"energy": energy}), np.arange(sum(counts)) % 2 * 6)
    for start, count in zip(np.cumsum([0, *counts]), counts, strict=False):
        tap.write(events(start, count, collections={"hits": hits[start : start + count]}))
    inode = (tmp_path / "events-0000.root.part").stat().st_ino
    assert (tap.finish() / "events-0000.root").stat().st_ino == inode
    (tmp_path / "use.C").write_text("""
        void sum(const char *path) {
          TFile file(path);
          TTreeReader reader("events", &file);
          TTreeReaderArray<Long64_t> energy(reader, "hits_energy");
          long total = 0;
          while (reader.Next()) for (auto each : energy) total += each;
          std::cout << "sum " << total << "\\n";
        }
        void use() {
          TFile("events-0000.root").Map();
          sum("events-0000.root");
          {
            TFile file("events-0000.root", "update");
            TH1F("added", "", 1, 0, 1).Write();
          }
          TFileMerger merger(false);
          merger.OutputFile("twice.root");
          for (int i : {1, 2}) merger.AddFile("events-0000.root");
          merger.Merge();
          sum("twice.root");
        }""")
    root = subprocess.run(
        ["root", "-l", "-b", "-q", "use.C"], cwd=tmp_path, capture_output=True, text=True
    )
    sums = [int(line[4:]) for line in root.stdout.splitlines() if line.startswith("sum ")]
    assert sums == [energy.sum(), 2 * energy.sum()], root.stderr
    assert not re.search("(Error|Warning) in <T", root.stderr)
    tree = uproot.open(tmp_path / "events-0000.root")["events"]
    assert root.stdout.count("TBasket") == len(counts) * len(tree.branches)


@needs_root
def test_root_reads_both_containers_in_every_compression(tmp_path):
    codecs = ["none", "lz4", "zstd", "zlib", "lzma"]
    for codec in codecs:
        for container in "ttree", "rntuple":
            output = {"format": "root", "container": container, "compression": codec}
            hits = ak.unflatten(ak.zip({"energy": np.arange(3000) % 7}), np.arange(1000) % 2 * 6)
            tap = Tap(tmp_path / f"{container}-{codec}", ["hits"], events=output)
            tap.write(events(0, 1000, collections={"hits": hits})).finish()
    (tmp_path / "sums.C").write_text("""
        void sums() {
          for (std::string codec : {"none", "lz4", "zstd", "zlib", "lzma"}) {
            TFile file(("ttree-" + codec + "/events-0000.root").c_str());
            auto tree = file.Get<TTree>("events");
            long sum = 0, rows = tree->Draw("hits_energy", "kind == 2 && nmissing == 0", "goff");
            for (long i = 0; i < rows; ++i) sum += tree->GetV1()[i];
            std::cout << "sum " << sum << "\\n";
            auto path = "rntuple-" + codec + "/events-0000.root";
            auto tuple = ROOT::RNTupleReader::Open("events", path);
            auto hits = tuple->GetCollectionView("hits");
            auto energy = hits.GetView<std::int64_t>("_0.energy");
            auto kind = tuple->GetView<std::string>("kind");
            sum = 0;
            for (auto i : tuple->GetEntryRange())
              for (auto j : hits.GetCollectionRange(i)) sum += energy(j) * (kind(i) == "physics");
            std::cout << "sum " << sum << "\\n";
          }
        }""")
    root = subprocess.run(
        ["root", "-l", "-b", "-q", "sums.C"], cwd=tmp_path, capture_output=True, text=True
    )
    sums = [line for line in root.stdout.splitlines() if line.startswith("sum ")]
    assert sums == [f"sum {ak.sum(hits.energy)}"] * 2 * len(codecs), root.stderr
