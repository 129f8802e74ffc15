import io
import random

import awkward as ak
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from daqmill.data.batch import Table
from daqmill.data.fragments import Fragments
from daqmill.rows import FRAGMENT, Rows
from daqmill.wire import codec, records
from daqmill.wire.payloads import SourceRows


def sent(value):
    frames = [bytes(frame) for frame in codec.encode(value)]
    return codec.decode(frames), sum(map(len, frames))


def fragment_rows(count, size):
    rows = np.zeros(count, FRAGMENT)
    rows["start"], rows["size"], rows["head"] = np.arange(count) * size, size, 1
    return rows, np.arange(count * size, dtype=np.uint32)


def test_plain_values_keep_their_types():
    value = {"a": [1, -(2**63), 0.5, True, None], "b": ("", b"\0", {}, [], ())}
    assert repr(sent(value)[0]) == repr(value)


def test_arrays_of_any_layout_arrive_equal():
    fields = np.ones(5, [("time", "u8"), ("energy", ">u2"), ("samples", "i1", (3,))])
    for array in (fields, fields[["energy", "samples"]], fields["time"][::2], np.ones((0, 2))):
        arrived = sent(array)[0]
        assert arrived.dtype == array.dtype
        assert np.array_equal(arrived, array)
    nested = ak.Array([[{"x": [1.5], "name": "a"}, None], [], [{"x": [], "name": "bc"}]])[1:]
    assert sent(nested)[0].tolist() == nested.tolist()


def test_hits_that_have_nothing_but_their_key_arrive():
    arrived = sent(Rows(np.arange(5), np.zeros(5, [])))[0]
    assert (arrived.key.tolist(), arrived.data.shape) == ([0, 1, 2, 3, 4], (5,))


def test_only_the_words_that_are_pointed_to_are_sent():
    data, words = fragment_rows(1000, 100)
    arrived, size = sent(Rows(np.arange(1000), data, words)[500:502])
    assert arrived.words[arrived.data["start"]].tolist() == [50_000, 50_100]
    assert size < 2000
    picked = Fragments(np.arange(1001), data, (words,))[np.array([3, 900])]
    arrived, size = sent(Table.of(np.arange(2), 1, collections={"fragments": picked}))
    assert arrived.collections["fragments"].to_awkward().tolist() == picked.to_awkward().tolist()
    assert size < 3000


def test_a_fragment_that_points_outside_its_buffer_is_not_read():
    data, words = fragment_rows(2, 10)
    with pytest.raises(IndexError):
        Fragments(np.arange(3), data, (words[:15],)).compacted()


def test_other_classes_are_not_sent():
    with pytest.raises(TypeError, match="Random cannot be sent"):
        codec.encode([random.Random()])


def a_part():
    data, words = fragment_rows(3, 4)
    return SourceRows(
        (Rows(np.arange(3), data, words, ak.Array([{"a": [1]}] * 3)),), (), {"read": 3}
    )


@given(st.data())
def test_fuzz_a_changed_or_cut_record_is_refused(data):
    file = io.BytesIO()
    records.write(file, a_part())
    content = bytearray(file.getvalue())
    at = data.draw(st.integers(0, len(content) - 1))
    with pytest.raises(EOFError):
        records.read(io.BytesIO(content[:at]))
    content[at] ^= data.draw(st.integers(1, 255))
    try:
        part = records.read(io.BytesIO(content))
    except (codec.Corrupt, EOFError):
        return
    # Only padding may change unnoticed.
    assert list(map(bytes, codec.encode(part))) == list(map(bytes, codec.encode(a_part())))


@given(st.lists(st.tuples(st.integers(0), st.integers(0, 255)), min_size=1, max_size=3))
def test_fuzz_a_changed_description_decodes_or_is_refused(changes):
    tree, *buffers = map(bytearray, codec.encode(a_part()))
    for at, byte in changes:
        tree[at % len(tree)] = byte
    try:
        value = codec.decode([tree, *buffers])
    except codec.Corrupt:
        return
    plain = int | float | str | bytes | list | tuple | dict | np.ndarray | None
    assert isinstance(value, SourceRows | plain)
