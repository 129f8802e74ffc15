"""Parquet and TTree files whose slices are encoded as they come, as row groups."""

import awkward as ak
import numpy as np
import pyarrow.parquet as pq
import pytest
import uproot

import daqmill
from daqmill.errors import RunError
from daqmill.outputs import spool
from tests.outputs.tapping import Tap, events

LARGE, SMALL = 20_000, 3  # events in a slice that becomes a row group, and in one that does not


@pytest.fixture(params=["parquet", "root"])
def format(request):
    return request.param


@pytest.fixture
def tap(format, tmp_path):
    return Tap(tmp_path, ["hits"], events={"format": format})


def adc(start, count):
    """Three values for each event, which hardly compress."""
    return np.arange(3 * start, 3 * (start + count)) ** 3 % 1_000_000_007


def hits(start, count, dtype=np.int64):
    records = ak.zip({"adc": adc(start, count).astype(dtype)})
    return events(start, count, collections={"hits": ak.unflatten(records, np.full(count, 3))})


def slices(*counts):
    return [hits(sum(counts[:number]), count) for number, count in enumerate(counts)]


def group_sizes(path, count):
    """Check the events as the format's own library reads them, and return those of each group."""
    if path.suffix == ".parquet":
        file = pq.ParquetFile(path, page_checksum_verification=True)
        table = file.read()
        entry, values = table["entry"], table["hits"].combine_chunks().flatten().field("adc")
        sizes = [file.metadata.row_group(n).num_rows for n in range(file.num_row_groups)]
    else:
        with uproot.open(path) as file:
            tree = file["events"]
            entry, values = tree["entry"].array(), ak.flatten(tree["hits_adc"].array())
            sizes = np.diff(tree["hits_adc"].entry_offsets).tolist()
    assert np.array_equal(entry, np.arange(count))
    assert np.array_equal(values, adc(0, count))
    return sizes


def assert_opens(directory, count):
    run = daqmill.open(directory)
    assert np.array_equal(ak.flatten(run.events.hits.adc), adc(0, count))
    assert run.arrays(columns=["key"]).key.to_list() == list(range(0, 10 * count, 10))


def test_the_spool_becomes_the_file_and_a_few_small_slices_keep_their_place(tap, format):
    counts = [SMALL, SMALL, 4 * LARGE, SMALL, 4 * LARGE, SMALL]
    tap.write(*slices(*counts)).commit()
    assert_opens(tap.folder, sum(counts))
    [part] = tap.folder.glob("*.part")
    inode = part.stat().st_ino
    path = tap.finish() / f"events-0000.{format}"
    assert path.stat().st_ino == inode
    assert group_sizes(path, sum(counts)) == [2 * SMALL, *counts[2:]]


def test_many_small_slices_give_the_file_of_one_large_slice(tmp_path, format):
    paths = [
        Tap(tmp_path / name, ["hits"], events={"format": format}).write(*slices(*counts)).finish()
        / f"events-0000.{format}"
        for name, counts in {"many": [LARGE, *[SMALL] * 200], "one": [LARGE, SMALL * 200]}.items()
    ]
    assert group_sizes(paths[0], LARGE + SMALL * 200) == [LARGE, SMALL * 200]
    assert paths[0].stat().st_size < 1.01 * paths[1].stat().st_size


def test_groups_of_a_narrower_type_are_encoded_again(tap, format):
    tap.write(hits(0, LARGE, np.int32), hits(LARGE, LARGE, np.int32), hits(2 * LARGE, LARGE))
    assert_opens(tap.commit().folder, 3 * LARGE)
    assert group_sizes(tap.finish() / f"events-0000.{format}", 3 * LARGE) == [2 * LARGE, LARGE]
    assert "adc: int64" in str(daqmill.open(tap.folder).table()["hits"].type)


def test_max_size_counts_the_bytes_before_compression(tmp_path, format):
    tap = Tap(tmp_path, ["hits"], events={"format": format, "max_size": "4 MB"})
    run = daqmill.open(tap.write(*slices(*[LARGE] * 5)).finish())
    parts = [sum(map(len, run.part("events", number))) for number in run.parts("events")]
    assert parts == [2 * LARGE, 2 * LARGE, LARGE]


def test_a_resumed_part_goes_on_after_its_last_commit(tap, format):
    tap.write(hits(0, LARGE)).commit().write(hits(7, LARGE)).reopen("events")
    assert_opens(tap.write(hits(LARGE, LARGE)).commit().folder, 2 * LARGE)
    assert group_sizes(tap.finish() / f"events-0000.{format}", 2 * LARGE) == [LARGE, LARGE]


def test_a_spool_of_arrow_alone_is_resumed_with_groups(tap, format, monkeypatch):
    """Release 0.1.0 left such spools."""
    with monkeypatch.context() as patch:
        patch.setattr(type(tap.config.outputs["events"]), "group_encoder", lambda _: None)
        tap.commit().reopen("events")
        tap.write(hits(0, LARGE)).commit()
    tap.reopen("events")
    assert_opens(tap.write(hits(LARGE, LARGE)).commit().folder, 2 * LARGE)
    assert group_sizes(tap.finish() / f"events-0000.{format}", 2 * LARGE) == [LARGE, LARGE]


@pytest.mark.parametrize("crash", ["in the footer", "before the rename", "after the rename"])
def test_a_part_survives_a_crash_while_it_becomes_the_file(tap, format, monkeypatch, crash):
    count, path = 8 * LARGE + SMALL, tap.folder / f"events-0000.{format}"
    part = path.with_name(f"{path.name}.part")
    tap.write(*slices(8 * LARGE, SMALL))
    part.with_name("spool").hardlink_to(part)
    whole = (tap.finish() / path.name).read_bytes()
    part.with_name("spool").rename(part)
    if crash != "after the rename":
        path.rename(path.with_name(f"{path.name}.tmp"))
        part.write_bytes(whole[:-100] if crash == "in the footer" else whole)
    assert_opens(tap.folder, count)
    tap.reopen("events").finish()
    tap.sinks["outputs/events"].settle()
    assert list(tap.folder.glob("events*")) == [path]
    assert group_sizes(path, count) == [8 * LARGE, SMALL]


def test_a_disk_that_fills_at_the_footer_leaves_the_events_readable(tap, format, full_disk):
    sink = tap.write(*slices(8 * LARGE)).sinks["outputs/events"]
    sink.finish()
    tap.journal.append({"summary": tap.summary, "sinks": {"outputs/events": sink.sync()}})
    [part] = tap.folder.glob("events*")
    with pytest.raises(OSError), full_disk(part.stat().st_size + 100):
        sink.settle()
    assert_opens(tap.folder, 8 * LARGE)
    tap.reopen("events")
    assert group_sizes(tap.finish() / f"events-0000.{format}", 8 * LARGE) == [8 * LARGE]


def test_a_file_system_without_links_gets_a_copy(tap, format, monkeypatch):
    monkeypatch.setattr(spool, "try_to_link", lambda *_: False)
    path = tap.write(*slices(4 * LARGE, 4 * LARGE)).finish() / f"events-0000.{format}"
    assert group_sizes(path, 8 * LARGE) == [4 * LARGE, 4 * LARGE]


def test_a_damaged_spool_is_refused_and_kept(tap):
    tap.write(hits(0, LARGE)).commit()
    [part] = tap.folder.glob("*.part")
    second = part.stat().st_size
    tap.write(hits(LARGE, LARGE)).commit()
    with part.open("r+b") as file:
        file.seek(second)
        file.write(bytes(16))
    for action in daqmill.open(tap.folder).table, tap.finish:
        with pytest.raises(RunError, match=f"{part.name}.* {second:,}"):
            action()
    assert list(tap.folder.glob("events*")) == [part]
