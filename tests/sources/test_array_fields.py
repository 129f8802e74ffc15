import awkward as ak
import numpy as np
import pytest

import daqmill
from daqmill.data.number_lists import joined_records, packed
from daqmill.errors import ConfigError
from daqmill.modules.buffers import read_only
from daqmill.sources.decoder import Datagrams, Window
from daqmill.wire import codec
from tests.sources.reading import listed, source

HITS = 3000
OUTPUTS = {
    "parquet": {"format": "parquet"},
    "arrow": {"format": "arrow"},
    "tree": {"format": "root"},
    "rntuple": {"format": "root", "container": "rntuple"},
}


def waveform(hit, length):
    return np.arange(length) + hit


def varying():
    """A module whose hits come in pairs that are out of order."""
    for first in range(0, HITS, 100):
        hits = np.arange(first, first + 100) ^ 1
        lists = [waveform(hit, hit % 7) for hit in hits]
        yield {"time": 1000 * hits + 5, "samples": ak.Array(lists) if first % 200 else lists}


@daqmill.factory
def area(hits):
    return ak.sum(hits.samples - 10_000, axis=-1)


@daqmill.trigger
def odd(keys):
    return keys.key // 1_000_000 % 2 == 1


def test_arrays_pass_through_sorting_components_outputs_and_a_replay(tmp_path):
    records = np.zeros(HITS, [("time", "<u8"), ("samples", "<u2", 8)])
    hits = np.arange(HITS) ^ 2
    records["time"], records["samples"] = 1000 * hits, waveform(hits[:, None], 8)
    wild = np.array([(2**50, range(8))], records.dtype)
    np.insert(records, 1500, wild).tofile(tmp_path / "a.bin")
    fixed = {"format": "records", "url": str(tmp_path / "a.bin"), "buffer": "100 kB"}
    module = {"format": "module", "use": f"{__name__}:varying"}
    config = {
        "output": str(tmp_path),
        "build": {"by": "time", "timeslice": "50 us", "slice_size": "20 kB"},
        "sources": {
            "a": fixed | {"tick": "1 ns", "fields": {"time": "<u8", "samples": "<u2[8]"}},
            "b": module | {"tick": "1 ns", "fields": {"time": "u8", "samples": "u2[]"}},
        },
        "unfolders": {"events": {"use": "gap", "gap": "100 ns"}},
        "factories": {"area": {"use": f"{__name__}:area"}},
        "triggers": {"odd": {"use": f"{__name__}:odd"}},
        "outputs": {name: table | {"select": "accepted"} for name, table in OUTPUTS.items()},
    }
    run = daqmill.run(config)
    expected = [[waveform(n, 8).tolist(), waveform(n, n % 7).tolist()] for n in range(1, HITS, 2)]
    again = daqmill.run(
        config | {"sources": {"old": {"format": "run", "url": str(run.folder), "output": "tree"}}}
    )
    for events in (*map(run.arrays, OUTPUTS), again.arrays("parquet")):
        assert events.hits.samples.tolist() == expected
        assert events.area.tolist() == [[sum(w) - 10_000 * len(w) for w in e] for e in expected]
    assert run.aside_arrays("wild", "a").samples.tolist() == [list(range(8))]


@pytest.mark.parametrize(
    ("before", "dtype", "after", "in_place"),
    [(4, "<u2", 2, True), (3, "<i2", 1, False), (2, "<u2", 1, False), (4, ">f4", 4, False)],
)
def test_arrays_are_copied_only_to_be_aligned_or_swapped(before, dtype, after, in_place):
    records = np.zeros(5, [("a", f"V{before}"), ("samples", dtype, 3), ("b", f"V{after}")])
    records["samples"] = np.arange(15).reshape(5, 3)
    fields = {"number": f"<u{before}", "samples": f"{dtype}[3]", "b": f"<u{after}"}
    data, url = records.view(np.uint8), "udp://:5000"
    reader = source("number", format="records", url=url, fields=fields)
    rows = reader.decode(Window(data, 0, True), None).rows
    assert rows.nested.samples.tolist() == records["samples"].tolist()
    assert np.shares_memory(rows.nested.samples.layout.content.data, data) == in_place
    datagrams = Datagrams(data, np.array([0, 2, 5]) * records.itemsize)
    assert listed(reader.decode_datagrams(datagrams, None).rows) == listed(rows)
    picked = rows[np.array([3, 1])]
    assert listed(codec.decode(codec.encode(picked))) == listed(picked)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"number": "u4[2]"}, "not an array"),
        ({"number": "u4", "w": "u2[]"}, "array of one length"),
        ({"number": "u4", "w": "u2[4]", "low": "w[0:4]"}, "not a stored integer"),
        ({"number": ">u4", "w": "u2[4]"}, r'">u2\[4\]"'),
        ({"number": "u4", "w": "u8[9000000]"}, "64 MiB"),
    ],
)
def test_records_with_an_impossible_array_are_refused(fields, cause):
    with pytest.raises(ConfigError, match=cause):
        source("number", format="records", url="a.bin", fields=fields)


def module(kind):
    return source("number", format="module", use="m.py:m", fields={"number": "u4", "w": kind})


def test_a_module_may_refill_its_arrays_also_between_two_modules():
    records = np.array([(0, [1, 2]), (1, [3, 4])], [("number", "u4"), ("w", "u2", 2)])
    block = np.array([[1, 2], [3, 4]], np.uint16)
    lists = {"number": [0, 1], "w": ak.unflatten(block.ravel(), [1, 3])}
    fixed = module("u2[2]").rows_from([records, {"number": [0, 1], "w": block}, records[1]])
    passed_on, direct = read_only(lists), module("u2[]").rows_from(lists)
    records["w"] = block[:] = 0
    assert [row["w"] for row in listed(*fixed)] == [[1, 2], [3, 4]] * 2 + [[3, 4]]
    for [rows] in (direct, module("u2[]").rows_from(passed_on)):
        assert rows.nested.w.tolist() == [[1], [2, 3, 4]]


@pytest.mark.parametrize(
    ("column", "cause"),
    [
        ([[1, 2], [3]], r'1 numbers in a row.*"u2\[\]"'),
        ([[1, 2]], "1 rows, but number has 2"),
        ([1, 2], "one list of numbers"),
        (ak.Array([[1, 2], None]), "one list of numbers"),
        ([[1, 2], [3, -4]], "-4 does not fit"),
    ],
)
def test_a_module_that_sends_a_wrong_array_is_told_why(column, cause):
    with pytest.raises(ValueError, match=cause):
        module("u2[2]").rows_from({"number": [0, 1], "w": column})


def test_lists_are_joined_and_packed_as_awkward_does_it():
    rng = np.random.default_rng(1)
    counts = rng.integers(0, 5, 40)
    lists = ak.unflatten(rng.integers(0, 99, counts.sum()).astype(np.uint16), counts)
    whole = ak.zip({"w": lists, "name": list(map(str, counts))}, depth_limit=1)
    pieces, order = [whole[:0], whole[5:15], whole[rng.permutation(40)]], rng.permutation(50)
    assert joined_records(pieces, order).tolist() == ak.concatenate(pieces)[order].tolist()
    events = ak.unflatten(pieces[2], 4)[[7, 2, 3]]
    assert packed(events).layout.is_equal_to(ak.to_packed(events).layout)
    in_order = packed(whole[np.arange(5, 15)]).w.layout.content.data
    assert np.shares_memory(in_order, lists.layout.content.data)
