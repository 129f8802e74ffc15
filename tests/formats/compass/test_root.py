import awkward as ak
import numpy as np
import uproot

from daqmill.formats.recognise import survey
from tests.sources.reading import chunks, damage, rows_of, source


def test_a_tree_of_compass_is_read_with_its_flags_and_waveforms(tmp_path):
    branches = {
        "Channel": np.zeros(5, "u2"),
        "Timestamp": np.array([10, 20, 30, 40, 5], "u8"),
        "Energy": np.arange(5, dtype="u2"),
        "Flags": np.array([0x4000, 0x8, 0x80000, 0x4000, 0x4], "u4"),
        "Samples": np.arange(10, dtype="i2").reshape(5, 2),
    }
    with uproot.recreate(tmp_path / "DataR_run.root") as file:
        file.mktree("Data_R", branches)
    (table,) = survey([str(tmp_path / "DataR_run.root")]).sources.values()
    assert table["format"] == "compass"
    read = chunks(source("time", **table))
    assert [(row["key"], row["energy"], row["samples"]) for row in rows_of(read)] == [
        (10, 0, [0, 1]),
        (40, 3, [6, 7]),
        (5, 4, [8, 9]),
    ]
    assert read[0].resets == (2,) and "clock lock" in damage(read)[0].detail
    assert (
        ak.type(read[0].rows.nested).content
        == ak.type(source("time", **table).template().nested).content
    )
