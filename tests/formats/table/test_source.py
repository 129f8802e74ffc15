import gzip

import awkward as ak
import h5py
import numpy as np
import pyarrow as pa
import pytest
import uproot
from pyarrow import feather, parquet

import daqmill
from daqmill.errors import ConfigError
from daqmill.formats.recognise import recognise, survey
from tests.sources.reading import chunks, damage, keys, rows_of, source

COUNT = 300
# These times are beyond those that a float64 holds exactly.
HITS = {
    "Time": 2**55 + 1001 * np.arange(COUNT),
    "Channel": np.arange(COUNT, dtype="u2") % 4,
    "Energy": np.arange(COUNT) / 4,
    "Samples": np.arange(3 * COUNT, dtype="i2").reshape(-1, 3),
}
RIGHT = [
    {"key": 2 * time, "channel": channel, "energy": energy, "samples": samples}
    for time, channel, energy, samples in zip(*(v.tolist() for v in HITS.values()), strict=True)
]
TABLE = pa.table({name: values.tolist() for name, values in HITS.items()})


def write_stream(path):
    with pa.ipc.new_stream(path, TABLE.schema) as writer:
        writer.write_table(TABLE, 70)


def write_ttree(path):
    with uproot.recreate(path) as file:
        file.mktree("hits", HITS)


def write_rntuple(path):
    with uproot.recreate(path) as file:
        file.mkrntuple("hits", HITS | {"Samples": ak.Array(HITS["Samples"].tolist())})


def write_datasets(path):
    with h5py.File(path, "w") as file:
        file.create_group("raw").update(HITS)


def write_records(path):
    fields = [(name, v.dtype.newbyteorder(">"), v.shape[1:]) for name, v in HITS.items()]
    with h5py.File(path, "w") as file:
        file["hits"] = np.array(list(zip(*HITS.values(), strict=True)), fields)


WRITERS = {
    "parquet": lambda path: parquet.write_table(TABLE, path, 70),
    "feather": lambda path: feather.write_feather(TABLE, path, chunksize=70),
    "stream": write_stream,
    "ttree": write_ttree,
    "rntuple": write_rntuple,
    "datasets": write_datasets,
    "records": write_records,
}


def table(path, by="time", **keys):
    return source(by, format="table", url=str(path), **keys)


def check_resumes(reader, size):
    read = chunks(reader, size)
    assert len(read) > 2
    again = chunks(reader, size, read[1].position)
    assert [chunk.position for chunk in again] == [chunk.position for chunk in read[2:]]
    assert keys(again) == keys(read[2:])
    return read


@pytest.mark.parametrize("kind", WRITERS)
def test_every_format_gives_the_same_hits_from_any_position(tmp_path, kind):
    WRITERS[kind](path := tmp_path / "hits.dat")
    assert rows_of(check_resumes(table(path, tick="2 ps"), 1000)) == RIGHT
    # The file states no unit, and a guess must not get into a configuration.
    assert survey([str(path)]).sources == {"table": {"format": "table", "url": str(path)}}


def long_csv(lines=30_000):
    return "time_ps,channel,energy\n" + "".join(
        f"{2**55 + n},{n % 4},{n}.5\n" for n in range(lines)
    )


@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: (
            text.replace(",", ";").replace(".", ",").replace("\n", "\r").encode("utf-8-sig")
        ),
        lambda text: f"Run 7 at 20 °C\n\n{text[:-1]}".replace(",", ", ").encode("cp1252"),
        lambda text: text.replace(",3,", ',"3",').replace("9.5\n", "9.5\n# a pause\n\n").encode(),
    ],
    ids=["plain", "windows", "german", "titled", "edited"],
)
def test_a_long_csv_file_gives_the_same_hits_however_it_was_saved(tmp_path, save):
    (path := tmp_path / "hits.csv").write_bytes(save(long_csv(13_000)))
    read = check_resumes(table(path), 1)
    assert keys(read) == list(range(2**55, 2**55 + 13_000)) and not damage(read)
    assert sum(chunk.rows.data["energy"].sum() for chunk in read) == 13_000**2 / 2


@pytest.mark.parametrize("lines", [5, 6000])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    ("end", "cut"),
    [("\x1a", 0), ("\r\n\x1a\r\n", 0), ("\n" + "\0" * 200_000, 0), ("\0" * 9, 1)],
    ids=["Ctrl-Z", "a line with Ctrl-Z", "reserved room", "NULs within a line"],
)
def test_padding_at_the_end_of_a_csv_file_is_left_out(tmp_path, lines, encoding, end, cut):
    text = long_csv(lines)[:-1]
    (path := tmp_path / "hits.csv").write_bytes((text + end).encode(encoding))
    read = chunks(table(path), 1)
    assert keys(read) == list(range(2**55, 2**55 + lines - cut))
    assert [flaw.raw.decode() for flaw in damage(read)] == text.splitlines()[-1:] * cut


def test_padding_among_the_first_lines_is_refused_with_its_line(tmp_path):
    (path := tmp_path / "hits.csv").write_text(long_csv(5).replace("2.5\n", "2.5\n\0\0"))
    with pytest.raises(ConfigError, match="line 5 has NUL or Ctrl-Z"):
        chunks(table(path))


def test_bad_lines_far_down_are_set_aside_with_their_numbers(tmp_path):
    lines = long_csv(12_000).splitlines()
    lines[11_000], lines[-1] = f"{2**55},2.5,1", lines[-1][:9]
    (path := tmp_path / "hits.csv.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    read = chunks(table(path), 1)
    assert [flaw.raw.decode() for flaw in damage(read)] == [lines[11_000], lines[-1]]
    assert "line 11001: '2.5'" in damage(read)[0].detail and len(keys(read)) == 11_998
    assert len(keys(chunks(table(path, floats="channel")))) == 11_999


def test_a_whole_run_keeps_the_fractions_of_a_tick_and_its_channel_table(tmp_path):
    (tmp_path / "a.csv").write_text("Time (µs),Detector,source\n1.5,Ge,7\n1.500002,Ge,8\n9,Si,9\n")
    (tmp_path / "map.csv").write_text(channels := "table_source,gain\n7,1\n8,2\n9,3\n")
    keys = {"url": str(tmp_path / "a.csv"), "tick": "1 us", "channels": str(tmp_path / "map.csv")}
    run = daqmill.run(
        {
            "output": tmp_path,
            "build": {"by": "time"},
            "sources": {"a": {"format": "table"} | keys},
            "unfolders": {"events": {"use": "gap", "gap": "1 ns"}},
            "outputs": {"events": {"format": "arrow"}},
        }
    )
    assert run.events.hits.time.tolist() == [[1_500_000, 1_500_002], [9_000_000]]
    assert run.events.hits.table_source.tolist() == [[7, 8], [9]]
    assert run.events.hits.gain.tolist() == [[1, 2], [3]]
    assert (run.folder / "named-files/sources.a.channels/map.csv").read_text() == channels
    assert run.summary["status"] == "complete" and "Detector" in run.summary["warnings"][0]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("time,e\n1,2\n", {}, "tick: is missing"),
        ("time_ns,e\n1,2\n", {"tick": "1 us"}, "units of 1 ns"),
        ("t_ns,timestamp\n1,2\n", {}, "more than one column"),
        ("time_s,e\n1742300000.5,2\n", {}, "100 days.*epoch = 1970-01-01"),
        ("time_s,e\n1742300000.5,2\n", {"tick": "1 s", "epoch": "1970-01-01"}, "= 2025-03-18"),
        ("when,e\n1,2\n", {}, "`column`"),
        ("time_ps,e\n1.43E+13,2\n", {}, "line 2.*rounded by a spreadsheet"),
        ("time_ns,energy\n1,2\n", {"fields": "energie"}, "did you mean 'energy'"),
    ],
)
def test_what_is_unclear_is_refused_before_the_run(tmp_path, text, options, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(ConfigError, match=message):
        table(tmp_path / "a.csv", **options).template()


@pytest.mark.parametrize(
    ("kind", "tick", "times"),
    [
        (pa.float64(), "1 s", [1742255999.75, 1742256002.5]),
        (pa.uint64(), "1 ns", [1742255999_750_000_000, 1742256002_500_000_000]),
        (pa.timestamp("ms"), "1 ms", [1742255999_750, 1742256002_500]),
    ],
)
def test_unix_times_count_from_the_origin(tmp_path, kind, tick, times):
    parquet.write_table(pa.table({"time": pa.array(times, kind), "e": [1, 2]}), tmp_path / "a.pq")
    dated = table(tmp_path / "a.pq", tick=tick, epoch="1970-01-01", origin="2025-03-18")
    dated = dated.with_run_origin(dated.origin)
    assert [key + dated.total_offset for key in keys(chunks(dated))] == [-25e10, 25e11]


def test_the_files_of_a_glob_share_their_types_and_may_be_empty(tmp_path):
    texts = ["", "event,e,note\n", "event,e,note\n1,2,a\n", "note,e,event\nb,2.5,2\n"]
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.csv").write_text(text)
    assert rows_of(chunks(table(tmp_path / "*.csv", "number"))) == [
        {"key": 1, "e": 2.0},
        {"key": 2, "e": 2.5},
    ]


def test_absent_values_are_never_read_as_zero(tmp_path):
    columns = {"event": [1, None, 3, 4], "adc": [5, 6, None, 8], "energy": [1.0, 2.0, 3.0, None]}
    parquet.write_table(pa.table(columns), path := tmp_path / "a.parquet")
    assert recognise(path).by == "number"
    read = chunks(table(path, "number"))
    assert keys(read) == [1, 4] and np.isnan(rows_of(read)[1]["energy"])
    aside = [pa.ipc.open_stream(flaw.raw).read_all()["energy"].to_pylist() for flaw in damage(read)]
    assert aside == [[2.0], [3.0]]


def test_damage_costs_only_its_row_group(tmp_path):
    WRITERS["parquet"](path := tmp_path / "a.parquet")
    at, data = (
        parquet.read_metadata(path).row_group(1).column(0).data_page_offset,
        path.read_bytes(),
    )
    path.write_bytes(data[:at] + b"\xff" * 20 + data[at + 20 :])
    read = chunks(table(path, tick="2 ps"))
    assert rows_of(read) == RIGHT[:70] + RIGHT[140:] and len(damage(read)) == 1


def test_a_foreign_root_file_is_described(tmp_path):
    with uproot.recreate(path := tmp_path / "a.root") as file:
        file["spectrum"] = np.histogram([1, 2])
    with pytest.raises(ConfigError, match="no ROOT tree, but 1 TH1D"):
        recognise(path)
    with uproot.recreate(path) as file:
        file.mktree("events", {"px": np.zeros(3), "py": np.zeros(3)})
    with pytest.raises(ConfigError, match=r"`column`.*px, py"):
        recognise(path)
    with pytest.raises(ConfigError, match=r'px, py.*format = "table"'):
        source("number", format="run", url=str(path)).template()


def test_a_multiple_of_a_unit_in_a_title_is_not_taken_for_that_unit(tmp_path):
    (path := tmp_path / "hits.csv").write_text("time [10 ns],e\n1,5\n2,6\n")
    with pytest.raises(ConfigError, match="tick"):
        table(path).template()
    assert keys(chunks(table(path, tick="10 ns"))) == [10_000, 20_000]


@pytest.mark.parametrize(
    ("title", "unit", "last"), [("time_ns", "", "40000;1,234"), ("time", " ns", "41 us;1")]
)
def test_a_line_far_down_is_not_read_with_another_mark_or_unit(tmp_path, title, unit, last):
    lines = [f"{title};e", *(f"{n}{unit};7" for n in range(30_000)), *[last] * 30_000]
    (path := tmp_path / "hits.csv").write_text("\n".join(lines) + "\n")
    read = chunks(table(path, tick="1 ns"), 50_000)
    assert keys(read) == list(range(0, 30_000_000, 1000)) and damage(read)
