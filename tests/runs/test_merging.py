import numpy as np
import pytest

import daqmill
from daqmill.config.load import load
from daqmill.data.batch import Table
from daqmill.data.fragments import Fragments
from daqmill.rows import FRAGMENT
from daqmill.runs.raw_files import chunks
from tests.outputs.tapping import Tap

TAPS = [2, 0, 0, 2, 1, 2]  # of each slice; the fourth tap gets none


def fragments(number):
    """A slice. The keys of all pass 2**32, where raw formats wrap."""
    entry, rows = np.arange(5 * number, 5 * number + 5), np.zeros(5, FRAGMENT)
    rows["start"], rows["size"] = np.arange(5), 1
    made = {"f": Fragments(np.arange(6), rows, (entry.astype(np.uint32),))}
    return Table.of(entry + 2**32 - 3, 2, entry=entry, collections=made)


def several(folder, **output):
    tap = Tap(folder, ["f"], taps=4, events=output)
    for number, which in enumerate(TAPS):
        tap.write(fragments(number), tap=which)
    return tap.commit()


@pytest.mark.parametrize("format", ["parquet", "arrow", "root", "lmd", "hld", "prdf"])
def test_several_taps_give_the_table_of_one(tmp_path, format):
    one = Tap(tmp_path / "one", ["f"], events={"format": format})
    one.write(*map(fragments, range(len(TAPS)))).commit()
    many = several(tmp_path / "many", format=format)
    for _ in "running", "ended":
        for columns in None, ["key"]:
            ours, right = (daqmill.open(tap.folder).table(None, columns) for tap in (many, one))
            assert ours.to_pylist() == right.to_pylist()
            assert len(ours) >= 30
        for tap in many, one:
            if not (tap.folder / "summary.json").exists():
                tap.finish()


@pytest.mark.parametrize("url", [".", "*.arrow"])
def test_a_replay_merges_the_taps_from_any_position(tmp_path, url):
    several(tmp_path, format="arrow", max_size="1 B").finish()
    sources = {"old": {"format": "run", "url": str(tmp_path / url)}}
    source = load({"build": {"by": "number"}, "sources": sources}).sources["old"]
    read = list(chunks(source, 200))
    assert np.diff(np.concatenate([chunk.rows.key for chunk in read])).tolist() == [1] * 29
    assert source.open(read[3].position).read(200).rows.key.tolist() == read[4].rows.key.tolist()
