import gzip
from pathlib import Path

import numpy as np
import pytest

import daqmill
from daqmill.errors import ConfigError, RunError
from daqmill.sources.files import find
from tests.sources.reading import chunks, damage, keys, rows_of, source


def counting(start, stop):
    return np.arange(start, stop, dtype="<u4").repeat(2).tobytes()


def records(directory, url):
    return source(
        "time", directory, format="records", url=url, tick="1 ps", fields={"time": "u4", "x": "u4"}
    )


def test_a_glob_is_in_numeric_order_in_a_directory_of_any_name(tmp_path):
    directory = tmp_path / "beam [2025]*"
    directory.mkdir()
    names = ["run.CSV", "run_1.CSV", "run_2.CSV.gz", "run_10.CSV"]
    for name in names:
        (directory / name).touch()
    for found in find(directory, "run*"), find(tmp_path, f"{directory}/run*"):
        assert [path.name for path in found] == names


def test_a_name_that_exists_is_no_pattern(tmp_path):
    for name in "a[1].bin", "a1.bin":
        (tmp_path / name).touch()
    assert find(tmp_path, "a[1].bin") == [tmp_path / "a[1].bin"]


@pytest.mark.parametrize(
    ("url", "message"),
    [("no*.bin", "no such file"), (".", "directory"), ("a.gz", "a.gz: .*unpacked")],
)
def test_what_is_not_there_is_refused_before_the_run(tmp_path, url, message):
    (tmp_path / "a.gz").write_text("plain")
    with pytest.raises(ConfigError, match=message):
        records(tmp_path, url).template()


@pytest.mark.parametrize("size", [3, 100, 10**6])
def test_a_reader_opened_at_a_position_gives_the_same_chunks(tmp_path, size):
    (tmp_path / "a1").write_bytes(counting(0, 20) + b"cut")
    (tmp_path / "a2").touch()
    (tmp_path / "a3.gz").write_bytes(
        gzip.compress(counting(20, 30)) + gzip.compress(counting(30, 50))
    )
    reader = records(tmp_path, "a*")
    read = chunks(reader, size)
    assert keys(read) == list(range(50))
    assert [chunk.progress for chunk in read] == sorted(chunk.progress for chunk in read)
    for i, chunk in enumerate(read[:-1]):
        again = chunks(reader, size, chunk.position)
        assert [(rows_of([c]), c.position, c.damage) for c in again] == [
            (rows_of([c]), c.position, c.damage) for c in read[i + 1 :]
        ]
    assert keys(chunks(reader, size, read[-1].position)) == []


def test_a_cut_gzip_file_gives_what_it_holds(tmp_path):
    packed = gzip.compress(counting(0, 100_000), 1)
    (tmp_path / "a.gz").write_bytes(packed[: len(packed) // 2])
    reader = records(tmp_path, "a.gz")
    read = chunks(reader, 100_001)
    assert len(keys(read)) > 49_000 and keys(read) == list(range(len(keys(read))))
    assert "cannot be unpacked" in damage(read)[-1].detail
    assert keys(chunks(reader, 100_001, read[1].position)) == keys(read[2:])


def test_mappings_share_one_descriptor_and_go_with_their_rows(tmp_path):
    (tmp_path / "a").write_bytes(counting(0, 10**6))

    def mappings():
        return Path("/proc/self/maps").read_text().count(str(tmp_path))

    read = chunks(records(tmp_path, "a"), 400_008)

    def descriptors():
        return sum(fd.resolve() == tmp_path / "a" for fd in Path("/proc/self/fd").iterdir())

    assert mappings() > 1 == descriptors()
    assert np.array_equal(np.concatenate([c.rows.data["x"] for c in read]), np.arange(10**6))
    del read
    assert mappings() == descriptors() == 0


def test_a_file_that_shrank_or_went_fails_the_run(tmp_path):
    (tmp_path / "a1").write_bytes(counting(0, 20))
    reader = records(tmp_path, "a*")
    position = reader.open().read(80).position
    (tmp_path / "a1").write_bytes(b"")
    with pytest.raises(RunError, match=r"a1: .*shorter"):
        reader.open(position).read(80)
    (tmp_path / "a1").rename(tmp_path / "a2")
    with pytest.raises(RunError, match="a1"):
        reader.open(position)


@pytest.mark.parametrize(("by", "kind"), [("time", "<u8"), ("number", "<u4")])
def test_a_glob_with_two_acquisitions_is_refused_or_built_in_turn(tmp_path, by, kind):
    for name in "a_1", "a_2", "b_1", "b_2":
        rows = np.zeros(5000, [(by, kind), ("part", "u1")])
        rows[by], rows["part"] = np.arange(5000) * (1000 if by == "time" else 1), name[-1]
        rows.tofile(tmp_path / name)
    keys = {"format": "records", "fields": {by: kind, "part": "u1"}, "tick": "1 ns"}
    sources = {name: keys | {"url": f"{tmp_path}/{name}_*"} for name in "ab"}
    tables = {"output": tmp_path, "build": {"by": by}, "outputs": {"events": {"format": "arrow"}}}
    tables["unfolders"] = {"events": {"use": "gap", "gap": "100 ns"}} if by == "time" else {}
    with pytest.raises(ConfigError, match=r"a_2 .*a_1"):
        daqmill.run(tables | {"sources": sources})
    run = daqmill.run(tables | {"sources": {"a": sources["a"]}})
    assert run.events.hits.part.tolist() == [[1]] * 5000 + [[2]] * 5000
    assert [outage["cause"] for outage in run.summary["sources"]["a"]["outages"]] == ["reset"]
