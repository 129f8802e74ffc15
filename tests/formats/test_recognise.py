from importlib.metadata import EntryPoint, EntryPoints
from pathlib import Path

import numpy as np
import pytest

from daqmill import plugins
from daqmill.errors import ConfigError
from daqmill.formats.recognise import recognise, survey
from daqmill.rows import Rows
from daqmill.sources.decoder import Decoded
from daqmill.sources.encoded import EncodedSource
from tests.sources.reading import source


def csv(path, start, header="BOARD;CHANNEL;TIMETAG;ENERGY;ENERGYSHORT;FLAGS\n"):
    times = range(start * 10**6, (start + 10) * 10**6, 10**6)
    path.write_text(header + "".join(f"0;1;{time};5;4;0x4000\n" for time in times))
    return path


def urls(*names):
    return [Path(table["url"]).name for table in survey(list(map(str, names))).sources.values()]


def test_content_tells_the_format_and_not_the_name(tmp_path):
    found = recognise(csv(tmp_path / "hits.lmd", 0))
    assert (found.source.format, found.by) == ("compass", "time")


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.txt", "of no format"), ("a.lmd", "not an LMD"), ("a.parquet", "cannot be read")],
)
@pytest.mark.parametrize(
    "content",
    [b"words\n" * 999, np.random.default_rng(0).bytes(9999), bytes(9999)],
    ids=["text", "noise", "zeros"],
)
def test_a_refusal_comes_from_the_format_that_the_name_suggests(tmp_path, name, message, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        recognise(tmp_path / name)


def test_a_file_without_good_rows_is_refused_with_the_cause(tmp_path):
    path = csv(tmp_path / "a.csv", 1)
    path.write_text(path.read_text().replace("000000;", "e6x;"))
    with pytest.raises(ConfigError, match="TIMETAG is '1e6x'"):
        recognise(path)
    path.write_text("BOARD;CHANNEL;TIMETAG;ENERGY\n")
    assert recognise(path).source.format == "compass"
    path.write_text("")
    with pytest.raises(ConfigError, match="is empty"):
        recognise(path)


class Ticks(EncodedSource):
    def recognise(self, head, state):
        if head.data[:4].tobytes() != b"TICK":
            raise ValueError("no ticks")

    def empty(self, state):
        return Rows(np.empty(0, np.int64), np.empty(0, [("width", "u1")]))

    def decode(self, window, state):
        keys = window.data.astype(np.int64)
        return Decoded(Rows(keys, np.zeros(len(keys), [("width", "u1")])), len(keys))


def test_any_installed_format_takes_part(tmp_path, monkeypatch):
    point = EntryPoint("ticks", f"{__name__}:Ticks", "daqmill.sources")
    points = EntryPoints([*plugins.installed("sources"), point])
    monkeypatch.setattr(plugins, "installed", lambda group: points)
    (tmp_path / "b.dat").write_bytes(b"TICK1234")
    sources = survey([str(csv(tmp_path / "a.csv", 0)), str(tmp_path / "b.dat")]).sources
    assert [source["format"] for source in sources.values()] == ["compass", "ticks"]
    assert sources["ticks_b"]["collection"] == "ticks_b_hits"


def test_numbered_files_with_the_same_keys_are_sources_of_their_own(tmp_path):
    assert urls(csv(tmp_path / "ch2.csv", 3), csv(tmp_path / "ch1.csv", 0)) == [
        "ch2.csv",
        "ch1.csv",
    ]


def test_numbered_files_that_follow_each_other_are_one_source(tmp_path):
    parts = [csv(tmp_path / "run3.csv", 0), csv(tmp_path / "run3_1.csv", 10, header="")]
    assert urls(*parts) == ["run3*.csv"]
    assert urls(tmp_path / "r*.csv") == ["r*.csv"]


def test_a_glob_goes_on_to_match_later_parts(tmp_path):
    assert urls(*(csv(tmp_path / f"a_000{n}.csv", 10 * n) for n in (0, 1))) == ["a_*.csv"]


def test_a_glob_never_takes_in_a_file_that_was_not_named(tmp_path):
    paths = [csv(tmp_path / f"run{n}.csv", 10 * n) for n in (1, 2, 3, 10)]
    assert urls(*paths[:2]) == ["run[12].csv"]
    with pytest.raises(ConfigError, match="no glob"):
        urls(*paths[2:])


def test_every_real_file_is_recognised(samples):
    formats = {".lmd": "lmd", ".hld": "hld", ".prdf": "prdf", ".evt": "prdf", ".tpx3": "tpx3"}
    formats |= {".root": "podio", ".CSV": "compass"}
    paths = [p for p in samples.rglob("*") if p.suffix in formats and not p.stem.endswith("_1")]
    assert len(paths) > 10
    assert {p: recognise(p).source.format for p in paths} == {p: formats[p.suffix] for p in paths}
    with pytest.raises(ConfigError, match=r"time stamps.*trigger numbers"):
        urls(samples / "mbs/go4_test.lmd", samples / "compass/na22/*CH4*")


def test_an_empty_file_among_others_is_left_out_with_a_warning(tmp_path):
    (tmp_path / "ch1.csv").touch()
    found = survey([str(csv(tmp_path / "ch0.csv", 0)), str(tmp_path / "ch1.csv")])
    assert len(found.sources) == 1 and "ch1.csv: is empty" in found.warnings[0]


@pytest.mark.parametrize("energies", [["energy"], ["energy", "energyshort"]])
def test_the_columns_of_compass_1_are_found(tmp_path, energies):
    fields = [("board", "u2"), ("channel", "u2"), ("timetag", "u8"), *((e, "u2") for e in energies)]
    records = np.zeros(50, [*fields, ("flags", "u4"), ("samples", "u4")])
    records["timetag"], records["energy"], records["flags"] = np.arange(1, 51) * 10**9, 500, 0x4000
    records.tofile(tmp_path / "CH0.bin")
    found = survey([str(tmp_path / "CH0.bin")])
    assert found.sources["compass"]["columns"] == list(records.dtype.names)
    assert "CoMPASS 1" in found.warnings[0]


def test_a_text_file_of_wavedump_is_not_taken_for_a_table(tmp_path):
    header = "Record Length: 3\nBoardID: 31\nChannel: 0\nEvent Number: 0\nTrigger Time Stamp: 7\n"
    (path := tmp_path / "wave0.txt").write_text(f"{header}8100\n8101\n8099\n" * 9)
    with pytest.raises(ConfigError, match="WaveDump"):
        recognise(path)


def test_a_file_of_nscldaq_is_named_as_such(tmp_path):
    (path := tmp_path / "run-0012-00.evt").write_bytes(
        np.array([16, 12, 0, 11, *[24, 30, 0, 4, 5, 6] * 20], "<u4").tobytes()
    )
    with pytest.raises(ConfigError, match="NSCLDAQ"):
        recognise(path)
    with pytest.raises(ConfigError, match="NSCLDAQ"):
        source("number", format="prdf", url=str(path)).template()
