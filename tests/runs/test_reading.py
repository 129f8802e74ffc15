import awkward as ak
import numpy as np
import pyarrow.parquet as pq
import pytest

import daqmill
from daqmill.data.batch import Aside
from daqmill.data.fragments import Fragments
from daqmill.errors import ConfigError, RunError
from daqmill.outputs import spool, spool_file
from daqmill.rows import FRAGMENT
from tests.outputs.tapping import Tap, events

PARQUET = {"format": "parquet"}


def hits(start, count=100):
    values = np.arange(start, start + count)
    records = ak.zip({"energy": values.astype("u2"), "words": values.astype("u4")})
    return events(start, count, collections={"hits": ak.unflatten(records, np.ones(count, int))})


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(params=["parquet", "arrow", "root", "parquet in groups", "root in groups"])
def tap(request, tmp_path, monkeypatch):
    if "groups" in request.param:
        monkeypatch.setattr(spool, "MIN_GROUP_BYTES", 0)
    return Tap(tmp_path, ["hits"], events={"format": request.param.split()[0], "max_size": "17 kB"})


def test_awkward_reads_a_parquet_file_by_itself(tmp_path):
    folder = Tap(tmp_path, ["hits"], events=PARQUET).write(hits(0)).finish()
    found = ak.from_parquet(folder / "events-0000.parquet")
    assert found.kind.to_list() == ["physics"] * 100
    assert ak.flatten(found.hits.energy).to_list() == list(range(100))


def test_parts_are_read_as_one_table(tap):
    run = daqmill.open(tap.write(*map(hits, range(0, 500, 100))).finish())
    assert len(run.parts("events")) > 1
    assert run.summary["status"] == "complete"
    assert run.table()["entry"].to_pylist() == list(range(500))
    assert ak.flatten(run.events.hits.energy).to_list() == list(range(500))
    assert ak.all(run.events.kind == "physics")
    assert run.arrays(columns=["hits", "key"]).fields == ["hits", "key"]
    assert run.set_aside == []
    assert run.histograms == {}


def test_measurements_cannot_wrap_but_words_stay(tap):
    run = daqmill.open(tap.write(hits(0)).finish())
    assert str(run.events.hits.type) == "100 * var * {energy: int64, words: uint32}"
    assert "energy: uint16" in str(run.table()["hits"].type)


def test_a_crashed_run_gives_what_it_committed_and_stays_as_it_is(tap):
    late = (Aside("late", "s0", "why", ak.Array([{"key": 1, "raw": b"\x00\xff"}])),)
    tap.write(hits(0), hits(100)).write(hits(200), asides=late).commit()
    tap.sinks["outputs/events"].close()
    for path in *tap.folder.glob("*-0001.*.part"), tap.folder / "set-aside.jsonl":
        path.write_bytes(path.read_bytes() + b"never committed\n")
    before = contents(tap.folder)
    run = daqmill.open(tap.folder)
    assert run.summary["status"] == "running"
    assert run.events.entry.to_list() == list(range(300))
    data = {"key": 1, "raw": "00ff"}
    assert run.set_aside == [{"cause": "late", "origin": "s0", "detail": "why", "data": data}]
    assert contents(tap.folder) == before


def test_a_run_that_goes_on_stays_as_it_was_opened(tap):
    run = daqmill.open(tap.write(hits(0)).commit().folder)
    tap.write(hits(100), hits(200)).commit()
    assert len(run.table()) == 100
    tap.finish()
    assert len(run.table()) == 100


def test_batches_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(spool_file, "TABLE_BYTES", 10_000)
    tap = Tap(tmp_path, ["hits"], events=PARQUET).write(*map(hits, range(0, 1000, 100)))
    batches = list(daqmill.open(tap.finish()).batches(columns=["entry"]))
    assert max(map(len, batches)) <= 200
    assert ak.concatenate(batches).entry.to_list() == list(range(1000))


def test_files_are_read_without_the_journal_and_a_lost_one_is_named(tap):
    folder = tap.write(*map(hits, range(0, 500, 100))).finish()
    next(folder.glob("events-0000.*")).unlink()
    with pytest.raises(RunError, match="events-0000"):
        daqmill.open(folder).table()
    (folder / "journal.jsonl").unlink()
    assert daqmill.open(folder).events.entry.to_list() == list(range(200, 500))


def test_an_output_directory_stands_for_its_latest_run(tmp_path):
    with pytest.raises(ConfigError, match=tmp_path.name):
        daqmill.open(tmp_path)
    for name in "run-999999", "run-1000000":
        Tap(tmp_path / name, [], events=PARQUET).finish()
    assert daqmill.open(tmp_path).folder.name == "run-1000000"


def test_wrong_names_get_the_nearest_right_one(tmp_path):
    run = daqmill.open(Tap(tmp_path, ["hits"], first=PARQUET, last=PARQUET).write(hits(0)).finish())
    with pytest.raises(ConfigError, match="first, last"):
        run.table()
    with pytest.raises(ConfigError, match="'first'"):
        run.table("frist")
    with pytest.raises(ConfigError, match="'hits'"):
        run.arrays("first", ["key", "hist"])


def test_a_newer_table_is_refused(tmp_path):
    path = Tap(tmp_path, [], events=PARQUET).write(hits(0)).finish() / "events-0000.parquet"
    table = pq.read_table(path)
    pq.write_table(table.replace_schema_metadata({"daqmill": '{"version": 3}'}), path)
    with pytest.raises(RunError, match="version 3"):
        daqmill.open(tmp_path).table()


def test_histograms_come_as_hist_objects(tmp_path):
    import uproot

    Tap(tmp_path, []).finish()
    with uproot.create(tmp_path / "histograms.root") as file:
        file["energy"] = np.histogram([1, 1, 3], bins=2)
    assert daqmill.open(tmp_path).histograms["energy"].values().tolist() == [2, 1]


@pytest.mark.parametrize(
    ("format", "keys"), [("lmd", {}), ("hld", {}), ("prdf", {}), ("hld", {"compression": "gzip"})]
)
def test_a_raw_part_is_read_as_far_as_it_was_committed(tmp_path, format, keys):
    def fragments(start):
        rows = np.zeros(50, FRAGMENT)
        rows["start"], rows["size"] = np.arange(50), 1
        words = np.arange(start, start + 50, dtype=np.uint32)
        return events(start, 50, collections={"f": Fragments(np.arange(51), rows, (words,))})

    def words(run):
        events = run.arrays()
        return ak.ravel(events[events.kind == "physics"].fragments.words).to_list()

    tap = Tap(tmp_path, ["f"], events={"format": format} | keys).write(fragments(0)).commit()
    run = daqmill.open(tap.write(fragments(50)).folder)
    [part] = tmp_path.glob("*.part")
    whole = part.read_bytes()
    for content in whole[:-20], whole:
        part.write_bytes(content)
        assert words(run) == list(range(50))
    tap.finish()
    assert words(run) == list(range(50))
    assert words(daqmill.open(tmp_path)) == list(range(100))


@pytest.mark.parametrize("format", ["parquet", "arrow", "root"])
def test_a_disk_that_fills_during_conversion_leaves_the_events_readable(
    tmp_path, full_disk, format
):
    tap = Tap(tmp_path, ["hits"], events={"format": format}).write(hits(0)).commit()
    sink = tap.sinks["outputs/events"]
    sink.finish()
    tap.journal.append({"summary": tap.summary, "sinks": {"outputs/events": sink.sync()}})
    with pytest.raises(OSError), full_disk(1500):
        sink.settle()
    assert [path.suffix for path in tmp_path.glob("events*")] == [".part"]
    assert len(daqmill.open(tmp_path).table()) == 100


def test_a_run_that_failed_before_its_first_event_has_no_events(tmp_path):
    (tmp_path / "broken.py").write_text("def broken(keys): raise ValueError")
    tables = {
        "output": tmp_path,
        "build": {"by": "number"},
        "sources": {"a": {"format": "simulator", "events": 10}},
        "triggers": {"broken": {"use": f"{tmp_path}/broken.py:broken"}},
        "outputs": {name: {"format": name, "select": "all"} for name in ("parquet", "lmd")},
    }
    with pytest.raises(RunError, match="broken"):
        daqmill.run(tables)
    run = daqmill.open(tmp_path)
    for name in run.outputs:
        assert run.arrays(name).key.to_list() == []
        assert run.arrays(name, ["key", "fragments"]).fields == ["key", "fragments"]
        assert len(run.table(name, "fragments")) == 0
