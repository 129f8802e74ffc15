import gzip
import struct

import awkward as ak
import numpy as np
import pyarrow as pa
import pytest

import daqmill
from daqmill.errors import ConfigError
from daqmill.formats.midas.banks import bank
from daqmill.formats.recognise import survey
from daqmill.outputs.columns import to_events
from daqmill.runs.raw_files import rows_to_arrow
from tests.sources.reading import chunks, damage, decode_all, source, sources

BANK_HEADERS = {1: "<4sHH", 17: "<4sII", 49: "<4sII4x"}
TYPES = {"uint8": 1, "uint16": 4, "float32": 9}


def event(event_id, serial, flags=17, **banks):
    data = b""
    for name, values in banks.items():
        data += struct.pack(
            BANK_HEADERS[flags], name.encode(), TYPES[values.dtype.name], values.nbytes
        )
        data += values.tobytes() + b"\xff" * (-values.nbytes % 8)
    return struct.pack("<HH5I", event_id, 1, serial, 99, len(data) + 8, len(data), flags) + data


def text(event_id, run):
    return struct.pack("<HH3I", event_id, 0x494D, run, 99, 5) + b"<odb>"


def some_events(first=0):
    adc = [
        event(1, first + n, f, ADC=np.arange(n, dtype="u2")) for n, f in enumerate([1, 17, 49, 1])
    ]
    scalers = event(2, 0, RATE=np.array([1.5], "f4"), FLAG=np.array([7], "u1"))
    return [text(0x8000, 12), *adc[:2], scalers, *adc[2:], text(0x8001, 12)]


def events_of(midas):
    read = chunks(midas)
    assert not damage(read)
    return to_events(pa.concat_tables(rows_to_arrow(midas, chunk.rows) for chunk in read))


def test_the_real_file_gives_its_values(samples, tmp_path):
    found = survey([str(samples.parent / "more-data/midas/run00407sub0000.mid.lz4")])
    run = daqmill.run(
        {"build": found.build, "sources": found.sources, "output": tmp_path}
        | {"factories": {"pmt": {"use": "bank", "name": "PMT"}}}
        | {"outputs": {"events": {"format": "parquet", "collections": ["fragments", "pmt"]}}}
    )
    assert run.summary["status"] == "complete"
    assert found.found["midas"].source.run_numbers().keys() == {407}
    events = run.events[1:-1]
    assert run.events.kind[[0, -1]].tolist() == ["begin of run", "end of run"]
    ids = bank(events.fragments, name="header")[:, 0]
    assert np.bincount(ids.to_numpy()).tolist() == [0, 8192, 13, 13, 7]
    assert (ak.sum(ak.num(events.pmt) > 0), 2 * ak.count(events.pmt)) == (8172, 130_752)
    words = ak.ravel(events.fragments[:, 1:].words).to_numpy()
    assert words.view("u1").sum() == 7_180_329


@pytest.mark.parametrize(
    ("suffix", "pack"),
    [("", bytes), (".gz", gzip.compress), (".lz4", lambda data: pa.compress(data, "lz4"))],
)
def test_banks_keep_their_type_and_length_through_the_files_of_a_run(tmp_path, suffix, pack):
    paths = [tmp_path / f"run12sub{n}.mid{suffix}" for n in range(2)]
    for n, path in enumerate(paths):
        path.write_bytes(pack(b"".join(some_events(4 * n))))
    (table,) = survey(list(map(str, paths))).sources.values()
    events = events_of(source("number", **table, kinds={2: "scaler"}))
    assert events.key.tolist() == list(range(14))
    assert events.kind[:4].tolist() == ["begin of run", "physics", "physics", "scaler"]
    assert (
        bank(events.fragments, name="ADC").tolist() == [[], [], [0], [], [0, 1], [0, 1, 2], []] * 2
    )
    assert bank(events.fragments, name="RATE")[3].tolist() == [1.5]
    assert bank(events.fragments, name="FLAG")[3].tolist() == [7]
    assert bank(events.fragments, name="header")[12].tolist() == [1, 1, 7, 99]
    assert bytes(bank(events.fragments, name="content")[0].tolist()) == b"<odb>"


@pytest.mark.parametrize("size", [1, 70, 10_000])
def test_damage_costs_only_the_event_that_it_touches(size):
    events = some_events()
    events[2] = events[2][:32] + b"\x77" + events[2][33:]
    midas = source("number", format="midas", url="a", numbered_by=1)
    rows, flaws = decode_all(midas, b"".join(events) + events[1][:20], size)
    assert [row["key"] for row in rows if row["id"] == 0] == [0, 0, 0, 2, 3, 3]
    assert sum(flaw.stop - flaw.start for flaw in flaws) == len(events[2]) + 20


def test_a_compressed_file_that_is_cut_short_is_damaged(tmp_path):
    packed = pa.compress(b"".join(some_events()) * 2000, "lz4", asbytes=True)
    (tmp_path / "a.mid.lz4").write_bytes(packed[:-100])
    read = chunks(source("number", tmp_path, format="midas", url="a.mid.lz4"))
    assert len(read[0].rows) and "cannot be unpacked" in damage(read)[-1].detail


def test_only_serial_numbers_are_built_with_other_sources():
    tables = {name: {"format": "midas", "url": name} for name in "ab"}
    with pytest.raises(ConfigError, match="numbered_by"):
        sources("number", **tables)
