import json

import awkward as ak
import numpy as np
import pyarrow as pa
import pytest

import daqmill
from daqmill.data.batch import Aside
from daqmill.errors import RunError
from daqmill.runs.journal import last_record
from daqmill.runs.set_aside import SINK, SetAsideSink
from tests.outputs.tapping import Tap, events


def hits(start, count):
    key = np.arange(start, start + count)
    return ak.zip({"key": key, "adc": (key % 4096).astype("u2")})


def written(folder, *asides):
    return Tap(folder, [], events={"format": "arrow"}).write(events(0, 1), asides=asides)


def test_a_million_rows_take_less_room_than_their_input_and_come_back_as_an_array(tmp_path):
    count = 1_000_000
    run = daqmill.open(written(tmp_path, Aside("late", "s0", "why", hits(0, count))).finish())
    assert sum(path.stat().st_size for path in tmp_path.glob("set-aside.*")) < 6 * count
    late = run.aside_arrays("late", "s0")
    assert str(late.type) == f"{count} * {{key: int64, adc: int64}}"
    assert ak.all((late.key == np.arange(count)) & (late.adc == np.arange(count) % 4096))


def test_few_and_many_rows_are_read_alike_and_in_order(tmp_path):
    spans = [(0, 2), (2, 5000), (5002, 1), (5003, 100)]
    asides = [Aside("late", "s0", f"from {start}", hits(start, count)) for start, count in spans]
    others = Aside("late", "s1", "", hits(9, 1)), Aside("wild", "s0", "", hits(9, 100))
    run = daqmill.open(written(tmp_path, *asides, *others).finish())
    assert run.aside_arrays("late", "s0").tolist() == hits(0, 5103).tolist()
    assert len(run.aside_arrays("wild", "s1")) == 0
    assert run.set_aside == [
        {"cause": each.cause, "origin": each.origin, "detail": each.detail, "data": data}
        for each in (*asides, *others)
        for data in each.data.tolist()
    ]


def test_nested_events_keep_their_values(tmp_path):
    event = {"key": 1, "hits": [{"words": [1, 2], "sum": None}, {"words": [], "sum": 2.5}]}
    data = ak.Array([event | {"name": "é", "none": []}] * 50)
    run = daqmill.open(written(tmp_path, Aside("failed", "fit", "", data)).finish())
    assert [record["data"] for record in run.set_aside] == data.tolist()
    assert run.aside_arrays("failed", "fit").tolist() == data.tolist()


def test_damaged_bytes_are_stored_as_they_are(tmp_path):
    stretches = [b"", b"\x00\xff", bytes(range(256)) * 40]
    asides = (Aside("damaged", "s0", "", ak.Array([{"raw": raw}])) for raw in stretches)
    run = daqmill.open(written(tmp_path, *asides).finish())
    assert (tmp_path / "set-aside.bin").read_bytes() == stretches[2]
    assert [record["data"] for record in run.set_aside] == [{"hex": s.hex()} for s in stretches]
    assert run.aside_arrays("damaged", "s0").raw.tolist() == stretches


def test_the_files_are_read_without_daqmill_as_the_manual_says(tmp_path):
    written(tmp_path, *(Aside("late", "s0", "", hits(7, n)) for n in (1, 50, 60))).finish()
    few, _, many = map(json.loads, (tmp_path / "set-aside.jsonl").read_text().splitlines())
    assert (few["version"], few["data"], many["count"]) == (2, {"key": 7, "adc": 7}, 60)
    stream = (tmp_path / "set-aside.bin").read_bytes()[many["offset"] :][: many["size"]]
    assert pa.ipc.open_stream(stream).read_all().to_pylist() == hits(7, 60).tolist()


def test_a_restart_drops_what_was_not_committed(tmp_path):
    first, second = ((Aside("late", "s0", "", hits(start, 100)),) for start in (0, 100))
    tap = written(tmp_path, *first).commit().write(events(1, 1), asides=second)
    assert daqmill.open(tmp_path).aside_arrays("late", "s0").key.tolist() == list(range(100))
    tap.sinks[SINK].close()
    tap.sinks[SINK] = SetAsideSink(tap.run, last_record(tmp_path)["sinks"][SINK])
    run = daqmill.open(tap.write(events(2, 1), asides=second).finish())
    assert run.aside_arrays("late", "s0").key.tolist() == list(range(200))


def test_a_lost_binary_file_is_named_by_the_writer_and_the_reader(tmp_path):
    tap = written(tmp_path, Aside("late", "s0", "", hits(0, 100))).commit()
    (tmp_path / "set-aside.bin").unlink()
    for action in tap.commit, lambda: daqmill.open(tmp_path).set_aside:
        with pytest.raises(RunError, match=r"set-aside\.bin: "):
            action()
