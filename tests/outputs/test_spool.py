from concurrent.futures import ThreadPoolExecutor

import awkward as ak
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import daqmill
from daqmill.data.batch import Batch, Flag
from daqmill.data.fragments import Fragments
from daqmill.errors import ConfigError, RunError
from daqmill.formats.parquet.output import ParquetOutput
from daqmill.outputs import spool, spool_file
from daqmill.outputs.columns import bits_to_names, collection_to_arrow, names_to_bits
from daqmill.rows import FRAGMENT, Kind
from tests.outputs.tapping import Tap, events

OUTPUTS = {
    "parquet": ({"format": "parquet"}, pq.read_table),
    "arrow": ({"format": "arrow"}, lambda path: pa.ipc.open_file(path).read_all()),
    "ttree": ({"format": "root"}, lambda path: daqmill.open(path.parent).table()),
    "rntuple": (
        {"format": "root", "container": "RNTuple"},
        lambda path: daqmill.open(path.parent).table(),
    ),
}


@pytest.fixture(params=[*OUTPUTS, "parquet in groups", "ttree in groups"])
def written(request, tmp_path, monkeypatch):
    """Writes tables, and reads the file with pyarrow alone where that can."""
    if "groups" in request.param:
        monkeypatch.setattr(spool, "MIN_GROUP_BYTES", 0)

    def write(*tables, keys=None, **config):
        names = list({name: None for table in tables for name in table.collections})
        output, read = OUTPUTS[request.param.split()[0]]
        Tap(tmp_path, names, events=output | (keys or {}), **config).write(*tables).finish()
        return read(tmp_path / f"events-0000.{output['format']}")

    return write


def test_a_table_has_plain_columns(written):
    table = events(
        5,
        2,
        sources=10,
        index=np.array([0, 1]),
        kind=np.array([Kind.BEGIN_OF_RUN, Kind.PHYSICS], np.uint8),
        missing=np.array([[0, 0], [2, 2]], np.uint8),
        flags=np.array([0, Flag.REPEATED | Flag.CUT], np.uint8),
        fired=np.array([0, 2], np.uint64),
        tag=np.array([14, 1], np.uint32),
        parents={"spill": np.array([3, 3])},
        collections={"hits": ak.Array([[], [{"energy": 4}]]), "sum": ak.Array([0.0, 4.0])},
    )
    stored = written(table, sources=10, triggers=["single", "pair"])
    assert stored.to_pydict() == {
        "entry": [5, 6],
        "index": [0, 1],
        "key": [50, 60],
        "kind": ["begin of run", "physics"],
        "missing": [[], ["s1", "s9"]],
        "flags": [[], ["repeated", "cut"]],
        "triggers": [[], ["pair"]],
        "tag": [14, 1],
        "spill": [3, 3],
        "hits": [[], [{"energy": 4}]],
        "sum": [0.0, 4.0],
    }
    assert "extension" not in str(stored.schema)


def test_triggers_and_tags_appear_only_where_they_exist(written):
    names = written(events(0, 1), by="time").column_names
    assert names == ["entry", "index", "key", "kind", "missing", "flags"]


def test_fragments_are_written_without_their_framing(written):
    rows = np.zeros(3, FRAGMENT)
    rows["start"], rows["size"], rows["head"] = [0, 1, 3], [3, 3, 1], 1
    rows["block"] = rows["source"] = [0, 1, 0]
    blocks = np.array([[9, 1, 2, 9], [0, 9, 3, 2**32 - 1]], np.uint32)
    fragments = Fragments(np.array([0, 2, 2, 3]), rows, tuple(blocks))
    stored = written(events(0, 3, collections={"fragments": fragments}))["fragments"].to_pylist()
    assert [[(f["source"], f["words"]) for f in event] for event in stored] == [
        [(0, [1, 2]), (1, [3, 2**32 - 1])],
        [],
        [(0, [])],
    ]


VARYING = {
    "unknown, then records": [[[], []], [[{"a": 1, "b": [2.5]}]], [[]]],
    "unknown inside": [[[{"b": []}]], [[{"b": [1]}]]],
    "always unknown": [[[]], [[], []]],
    "int, then float": [[[1, 2]], [[2.5]]],
    "bool, then int": [[True], [3]],
    "large integers": [[2**63 - 1, -(2**63)], [0]],
    "optional later": [[[1]], [[None, 2], None]],
    "none at first": [[None], [{"a": 1.5}, None]],
    "deep": [[[[[1], []], []], []], [[[[2, 3]]]]],
    "a field more": [[[{"a": 1, "b": None}]], [[{"a": 2, "b": {"c": "d"}}]]],
    "unknown, none, number": [[[]], [[None]], [[1]]],
    "text": [[[]], [["é", ""]]],
}


@pytest.mark.parametrize("group", [1, spool_file.TABLE_BYTES])
@pytest.mark.parametrize("slices", VARYING.values(), ids=VARYING)
def test_types_that_vary_between_slices_are_unified(written, tmp_path, monkeypatch, slices, group):
    monkeypatch.setattr(spool_file, "TABLE_BYTES", group)
    tables = [events(0, len(rows), collections={"x": ak.Array(rows)}) for rows in slices]
    expected = [row for rows in slices for row in rows]
    assert written(events(0, 0), *tables)["x"].to_pylist() == expected
    assert daqmill.open(tmp_path).events.x.to_list() == expected


@pytest.mark.parametrize("output", [keys for keys, _ in OUTPUTS.values()], ids=OUTPUTS)
def test_slices_may_be_prepared_at_once_and_out_of_order(tmp_path, output):
    values = [[], [1], [], [2], [2.5], [3], [None], [4]]
    tables = [events(at, len(x), collections={"x": ak.Array(x)}) for at, x in enumerate(values)]
    tap = Tap(tmp_path, ["x"], events=output)
    sink = tap.sinks["outputs/events"]
    with ThreadPoolExecutor(4) as pool:
        prepared = list(
            pool.map(sink.prepare, [Batch(7, 0, 0, {"event": t}) for t in tables[::-1]])
        )
    for each in reversed(prepared):
        sink.write(each)
    assert daqmill.open(tap.finish()).events.x.to_list() == [1, 2, 2.5, 3, None, 4]


def test_empty_lists_do_not_make_values_optional(written):
    slices = [[[]], [[{"a": 1}]], [[]]]
    stored = written(*(events(0, 1, collections={"x": ak.Array(rows)}) for rows in slices))
    assert str(stored["x"].type.value_type) == "struct<a: int64 not null>"
    assert not stored["x"].type.value_field.nullable


def test_the_type_of_an_empty_slice_does_not_count(written):
    empty = events(0, 0, collections={"x": ak.Array(np.empty(0))})
    assert written(empty, events(0, 1, collections={"x": ak.Array([1])}))["x"].type == pa.int64()


@pytest.mark.parametrize("later", [["text"], [1, [2]], [1j]])
def test_a_type_that_cannot_be_stored_fails_at_its_slice(tmp_path, later):
    tap = Tap(tmp_path, ["odd"], events={"format": "parquet"})
    tap.write(events(0, 1, collections={"odd": ak.Array([1])}))
    with pytest.raises(RunError, match="'odd'"):
        tap.write(events(1, len(later), collections={"odd": ak.Array(later)}))
    assert daqmill.open(tap.finish()).events.odd.to_list() == [1]


def test_a_run_without_slices_gives_a_file_that_opens(written, tmp_path):
    assert written()["key"].to_pylist() == []
    assert len(daqmill.open(tmp_path).events) == 0


def test_a_run_without_events_keeps_its_columns(written, tmp_path):
    hits = ak.Array([[{"energy": 1}]])[:0]
    assert len(written(events(0, 0, collections={"hits": hits}))["hits"]) == 0
    assert daqmill.open(tmp_path).events.hits.fields == ["energy"]


def test_compression_is_a_key(written, tmp_path):
    table = events(0, 10_000, collections={"x": ak.Array(np.ones((10_000, 9)))})
    assert written(table, keys={"compression": "ZSTD"})["x"][9_999].as_py() == [1] * 9
    assert next(tmp_path.glob("events*")).stat().st_size < 100_000


def test_an_arrow_part_is_written_once_and_is_a_file_and_a_stream(tmp_path):
    tap = Tap(tmp_path, ["x"], events={"format": "arrow"})
    tap.write(*(events(at, 2, collections={"x": ak.Array([[at], []])}) for at in (0, 2))).commit()
    with (tmp_path / "events-0000.arrow.part").open("rb") as part:
        content = (tap.finish() / "events-0000.arrow").read_bytes()
        assert part.read() == content
    for reader in pa.ipc.open_file(content), pa.ipc.open_stream(content[8:]):
        assert reader.read_all()["x"].to_pylist() == [[0], [], [2], []]


@pytest.mark.parametrize("footer", [0, 5, None])
def test_an_arrow_part_survives_a_crash_while_it_gets_its_footer(tmp_path, footer):
    tap = Tap(tmp_path, ["x"], events={"format": "arrow"})
    part, path = tmp_path / "events-0000.arrow.part", tmp_path / "events-0000.arrow"
    tap.write(events(0, 2, collections={"x": ak.Array([[7], []])})).commit()
    ended = part.stat().st_size + 8
    whole = (tap.finish() / path.name).read_bytes()
    path.rename(part).write_bytes(whole[: ended + (len(whole) if footer is None else footer)])
    path.with_suffix(".arrow.tmp").hardlink_to(part)
    assert daqmill.open(tmp_path).events.x.to_list() == [[7], []]
    tap.reopen("events").close()
    assert [(file, file.read_bytes()) for file in tmp_path.glob("events*")] == [(path, whole)]


def test_a_resumed_part_goes_on_after_its_last_commit(tmp_path):
    tap = Tap(tmp_path, ["x"], events={"format": "arrow"})
    tap.write(events(0, 1, collections={"x": ak.Array([1])})).commit()
    tap.write(events(1, 1, collections={"x": ak.Array([0])})).reopen("events")
    tap.write(events(1, 1, collections={"x": ak.Array([2.5])})).commit()
    assert daqmill.open(tmp_path).events.x.to_list() == [1, 2.5]
    assert daqmill.open(tap.finish()).events.x.to_list() == [1, 2.5]


@pytest.mark.parametrize("format", ["arrow", "parquet", "root"])
def test_a_resumed_part_still_refuses_types_that_do_not_fit_it(tmp_path, format):
    tap = Tap(tmp_path, ["x"], events={"format": format})
    tap.write(events(0, 1, collections={"x": ak.Array([1])})).commit()
    tap.reopen("events")
    with pytest.raises(daqmill.RunError, match="'x'"):
        tap.write(events(1, 1, collections={"x": ak.Array([[1, 2]])}))


@pytest.mark.parametrize(
    ("select", "entries"), [("pair", [0, 2, 3]), ("scaler", [2]), (["pair", "scaler"], [0, 2])]
)
def test_an_output_selects_by_trigger_and_by_kind(written, select, entries):
    kind = np.array([Kind.PHYSICS, Kind.PHYSICS, Kind.SCALER, Kind.END_OF_RUN], np.uint8)
    table = events(0, 4, kind=kind, fired=np.array([1, 0, 0, 0], np.uint64))
    stored = written(table, keys={"select": select}, triggers=["pair"])
    assert stored["entry"].to_pylist() == entries


class FeatherOutput(spool.TableOutput):
    """A plug-in, with only what the manual asks for."""

    suffix = "feather"

    def write_file(self, path, schema, tables):
        with pa.ipc.new_file(path, schema) as writer:
            for table in tables:
                writer.write_table(table)

    @classmethod
    def read_file(cls, path, columns):
        yield pa.ipc.open_file(path).read_all()


def test_a_plug_in_needs_only_write_file_and_read_file(tmp_path):
    sink = FeatherOutput(format="feather").open("events", ["x"], Tap(tmp_path, []).run, None)
    for values in np.arange(50_000), np.array([0.5]):
        table = events(0, len(values), collections={"x": ak.Array(values)})
        sink.write(sink.prepare(Batch(7, 0, 0, {"event": table})))
    for step in sink.finish, sink.sync, sink.settle, sink.close:
        step()
    [table] = FeatherOutput.read_file(tmp_path / "events-0000.feather", None)
    assert table["x"].to_pylist() == [*range(50_000), 0.5]


def test_a_collection_cannot_take_the_name_of_a_column():
    with pytest.raises(ConfigError, match="'key'"):
        ParquetOutput(format="parquet").wanted(["hits", "key"], None)


@given(st.lists(st.sets(st.integers(0, 18)), max_size=6))
def test_bits_and_names_are_each_others_inverse(rows):
    names = [f"n{i}" for i in range(19)]
    bits = np.array([list(sum(1 << i for i in row).to_bytes(3, "little")) for row in rows], "u1")
    lists = bits_to_names(bits.reshape(-1, 3), names)
    assert lists.to_pylist() == [[names[i] for i in sorted(row)] for row in rows]
    assert names_to_bits(pa.chunked_array([lists[:2], lists[2:]]), names).tolist() == bits.tolist()


@pytest.mark.parametrize("where", [slice(None), slice(1, 3), slice(0, 0), (slice(None), slice(1))])
def test_plain_collections_get_the_arrow_types_and_values_that_awkward_gives(where):
    hit = {"on": True, "at": {"x": 0.5}, "samples": [1, 2]}
    array = ak.Array([[hit], [], [hit | {"samples": [3]}, hit | {"on": False}], [hit]])[where]
    assert collection_to_arrow(array).equals(ak.to_arrow(ak.to_packed(array), extensionarray=False))
