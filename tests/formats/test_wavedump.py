import struct

import awkward as ak
import numpy as np
import pytest

import daqmill
from daqmill.errors import ConfigError
from daqmill.formats.recognise import survey
from tests.sources.reading import chunks, damage, decode_all, keys, rows_of, source


def record(number, samples, channel=3, more=()):
    data = np.asarray(samples).tobytes()
    header = (24 + 4 * len(more) + len(data), 1, 0, channel, number, 2**31 + 1000 * number, *more)
    return struct.pack(f"<{len(header)}I", *header) + data


def pulse(number):
    return np.arange(number, number + 10, dtype="<u2") + 8000


def test_the_real_file_gives_its_values(samples):
    path = samples.parent / "more-data/wavedump/one_channel_WD1.dat"
    assert survey([str(path)]).sources == {"wavedump": {"format": "wavedump", "url": str(path)}}
    read = chunks(source("time", format="wavedump", url=str(path), digitizer="x730"), 100_000)
    waveforms = ak.concatenate([chunk.rows.nested.samples for chunk in read])
    assert ak.num(waveforms).tolist() == [130] * 10_002
    assert ak.sum(waveforms) == 10_017_715_033
    assert (keys(read)[0], keys(read)[-1], damage(read)) == (44_253, 1_250_174_265, [])


def test_the_files_of_two_channels_are_built_by_number(tmp_path):
    paths = [tmp_path / f"wave{channel}.dat" for channel in range(2)]
    for channel, path in enumerate(paths):
        path.write_bytes(b"".join(record(n, pulse(n + channel), channel) for n in range(20)))
    found = survey(list(map(str, paths)))
    tables = {"build": found.build, "sources": found.sources, "output": tmp_path}
    run = daqmill.run(tables | {"outputs": {"events": {"format": "arrow"}}})
    assert run.summary["status"] == "complete"
    assert run.events.hits.samples[:, :, 0].tolist() == [[8000 + n, 8001 + n] for n in range(20)]
    assert run.events.hits.time_tag[7].tolist() == [7000, 7000]


@pytest.mark.parametrize("size", [1, 50, 10_000])
def test_damage_costs_only_the_records_that_it_touches(size):
    records = [record(n, pulse(n)) for n in range(8)]
    records[3], records[7] = records[3][:-6], records[7][:30]
    rows, flaws = decode_all(source("number", format="wavedump", url="a"), b"".join(records), size)
    assert {row["key"]: row["samples"] for row in rows} == {
        n: pulse(n).tolist() for n in (0, 1, 2, 4, 5, 6)
    }
    assert sum(flaw.stop - flaw.start for flaw in flaws) == len(records[3]) + 30


@pytest.mark.parametrize(("more", "cell"), [((), -1), ((0x7FFF, 513), 513)])
def test_the_samples_of_an_x742_are_never_read_as_integers(tmp_path, more, cell):
    samples = np.linspace(2000, 2100, 136, dtype="<f4")
    (path := tmp_path / "wave_0.dat").write_bytes(record(0, samples, more=more) * 2)
    with pytest.raises(ConfigError, match="digitizer"):
        source("number", format="wavedump", url=str(path)).template()
    (table,) = survey([str(path)]).sources.values()
    row = rows_of(chunks(source("number", **table)))[1]
    assert (row["samples"], row["start_cell"]) == (samples.tolist(), cell)


def test_building_by_time_never_guesses_the_tick():
    assert source("time", format="wavedump", url="a", digitizer="x724").tick == 10_000
    with pytest.raises(ConfigError, match="tick: is missing"):
        source("time", format="wavedump", url="a")


def test_a_file_without_headers_is_refused(tmp_path):
    (tmp_path / "wave0.dat").write_bytes(pulse(0).tobytes() * 9)
    with pytest.raises(ConfigError, match="OUTPUT_FILE_HEADER"):
        source("number", tmp_path, format="wavedump", url="wave0.dat").template()
