import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from daqmill.errors import ConfigError
from daqmill.rows import EMPTY, FOLLOWS, Kind
from tests.formats.prdf_bytes import ONCS, PACKERS, PHENIX, buffer, event, frame, packet, subevent
from tests.formats.raw_runs import payloads
from tests.sources.reading import chunks, damage, decode_all, keys, mangled, rows_of, source

PRDF = source("number", format="prdf", url="x")

words = st.lists(st.integers(0, 2**32 - 1), max_size=5)
ids = st.integers(1, 0x7FFF)
packets = st.fixed_dictionaries({"id": ids, "values": words, "debug": words, "error": words})
frames = st.lists(st.tuples(st.lists(packets, max_size=3), words), min_size=1, max_size=3)
widths = st.sampled_from([1, 2, 4])
subevents = st.lists(st.tuples(ids, st.lists(st.integers(0, 255), max_size=7), widths), max_size=3)
orders, compressions = st.sampled_from("<>"), st.sampled_from([None, *PACKERS])


@st.composite
def files(draw, compressions=compressions):
    """The bytes, and for each event the id and the words of each packet."""
    data, expected = b"", []
    for _ in range(draw(st.integers(1, 3))):
        order, oncs, events = draw(orders), draw(st.booleans()), []
        for _ in range(draw(st.integers(0, 3))):
            if oncs:
                found = draw(subevents)
                parts = [subevent(*each, order) for each in found]
                expected.append([(each[0], subevent(*each)[4:]) for each in found])
            else:
                found = draw(frames)
                parts = [frame(*(packet(**p) for p in some), history=h) for some, h in found]
                expected.append([(p["id"], p["values"]) for some, _ in found for p in some])
            events.append(event(len(expected), *parts))
        marker = draw(st.sampled_from([ONCS, PHENIX])) if oncs else PHENIX
        data += buffer(*events, marker=marker, order=order, compression=draw(compressions))
    return data, expected


def plain(*numbers, **keys):
    return buffer(*(event(n, frame(packet(1, range(n, n + 9)))) for n in numbers), **keys)


def read(folder, data, size=4_000_000):
    (folder / "a.prdf").write_bytes(data)
    return chunks(source("number", folder, format="prdf", url="a.prdf"), size)


def sample(samples, name):
    found = chunks(source("number", samples / "prdf", format="prdf", url=name), 10_000)
    assert not damage(found)
    return rows_of(found)


@given(files(), st.integers(1, 20_000))
def test_every_variant_byte_order_and_compression_gives_the_packets(file, size):
    rows, flaws = decode_all(PRDF, file[0], size)
    events = []
    for row, payload in zip(rows, payloads(rows), strict=True):
        events += [] if row["mark"] == FOLLOWS else [[]]
        events[-1] += [] if row["mark"] == EMPTY else [(row["id"], payload)]
        assert row["key"] == len(events)
    assert events == file[1] and not flaws


@pytest.mark.parametrize(
    ("name", "ids"),
    [
        ("rcdaq_phenix.prdf", [1001, 1002]),
        ("rcdaq_phenix_src2.prdf", [2001, 2002]),
        ("eventcombiner_phenix.prdf", [1001, 1002, 2001, 2002]),
        ("dpipe_phenix_plain.prdf", [1001, 1002]),
        ("dpipe_phenix_gz.prdf", [1001, 1002]),
        ("dpipe_phenix_lzo.prdf", [1001, 1002]),
        ("rcdaq_oncs.evt", [1001, 1002]),
        ("rcdaq_oncs_lzo.evt", [1001, 1002]),
    ],
)
def test_real_files_give_their_listed_values(samples, name, ids):
    rows = sample(samples, name)
    first, data = rows[0], [row for row in rows if row["kind"] == Kind.PHYSICS]
    assert (first["key"], first["kind"], first["words"][3]) == (1, Kind.BEGIN_OF_RUN, 42)
    assert np.array(payloads(rows)[0], "u4").tobytes().startswith(b"begin run setup text")
    assert (rows[-1]["key"], rows[-1]["kind"], rows[-1]["mark"]) == (202, Kind.END_OF_RUN, EMPTY)
    assert [(row["key"], row["id"]) for row in data] == [(n, i) for n in range(2, 202) for i in ids]
    assert list(map(len, payloads(data))) == [31, 8] * (100 * len(ids))
    if name.startswith("dpipe"):
        assert rows == sample(samples, "rcdaq_phenix.prdf")


def test_event_types_become_kinds(tmp_path):
    types = {9: "begin of run", 8: "spill on", 3: "physics", 14: "scaler", 13: "other"}
    rows = rows_of(read(tmp_path, buffer(*(event(1, type=type) for type in types))))
    assert {row["tag"]: Kind(row["kind"]).label for row in rows} == types


@pytest.mark.parametrize("compression", [None, "lzo"])
@pytest.mark.parametrize(
    ("word", "value"),
    [
        (0, 2**31),  # the event's length
        (1, 0x401),  # marked as corrupt by its writer
        (8, 9),  # the frame's length
        (9, 0),  # its mark
        (10, 0x2080000),  # its version
        (13, 0xFFFF0200),  # its history
        (16, 0),  # the packet's length
        (19, 0xFFFF),  # its error block
    ],
)
def test_an_event_that_fails_a_check_is_set_aside_alone(tmp_path, compression, word, value):
    events = [event(number, frame(packet(1))) for number in (1, 2, 3)]
    events[1][word] = value
    found = read(tmp_path, buffer(*events, compression=compression))
    [flaw] = damage(found)
    assert keys(found) == [1, 3] and flaw.raw == np.array(events[1], "<u4").tobytes()
    assert f"byte {16 + 4 * len(events[0])}" in flaw.detail


@pytest.mark.parametrize("size", [100, 4_000_000])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(
    ("harm", "kept"),
    [
        (lambda data: bytes(8) + data[8:], [3, 4, 5]),
        (lambda data: b"\x7f\xff\xff\x7f" + data[4:], [3, 4, 5]),
        (lambda data: data[:150] + data[171:], [3, 5]),
        (lambda data: data[:240] + data[251:], [3, 5]),
        (lambda data: data[:144] + b"odd" + data[144:], [3, 4, 5]),
        (lambda data: data[:160], [3]),
    ],
)
def test_a_damaged_buffer_gives_its_good_events_and_no_stale_ones(
    tmp_path, size, order, harm, kept
):
    first = plain(1, 2, order=order)
    middle = harm(plain(3, 4, 5, order=order, padding=first[16:272]))
    found = read(tmp_path, first + middle + plain(6, order=order), size)
    assert keys(found) == [1, 2, *kept, 6]
    assert 8192 <= int(damage(found)[0].detail.split("byte ")[1].split(":")[0]) < 8192 + 500


@pytest.mark.parametrize("compression", [None, "zlib", "lzo"])
def test_a_cut_file_gives_the_events_before_the_cut(tmp_path, compression):
    last = plain(*range(2, 202), compression=compression)
    found = read(tmp_path, plain(1) + last[: struct.unpack_from("<I", last)[0] // 2])
    assert 80 < len(keys(found)) < 120 and keys(found) == list(range(1, len(keys(found)) + 1))
    assert payloads(rows_of(found)) == [list(range(n, n + 9)) for n in keys(found)]
    assert ["cut off" in flaw.detail for flaw in damage(found)] == [True]


@pytest.mark.parametrize("size", [152, 4_000_000])
def test_a_cut_in_the_padding_is_reported(tmp_path, size):
    found = read(tmp_path, plain(1)[:5000], size)
    assert keys(found) == [1] and "byte 4999" in damage(found)[0].detail


def test_a_stream_need_not_pad_its_buffers(tmp_path):
    found = read(tmp_path, plain(1)[:152] + plain(2)[:152] + plain(3))
    assert keys(found) == [1, 2, 3] and not damage(found)


@pytest.mark.parametrize("compression", PACKERS)
@pytest.mark.parametrize(("claim", "complaint"), [(2**32 - 1, "limit"), (100, "be unpacked")])
def test_no_more_is_unpacked_than_is_claimed_and_allowed(tmp_path, compression, claim, complaint):
    bomb = bytearray(buffer([0] * 2**20, compression=compression))
    bomb[12:16] = struct.pack("<I", claim)
    read(tmp_path, plain(1, compression=compression))
    tracemalloc.start()
    found = read(tmp_path, plain(1) + bomb + plain(2))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert keys(found) == [1, 2] and peak < 4 * 2**20
    assert [complaint in flaw.detail for flaw in damage(found)] == [True]


def test_a_chunk_holds_only_so_many_unpacked_buffers(tmp_path):
    data = buffer(event(1, subevent(1, [0] * 100_000)), compression="zlib") * 20
    found = read(tmp_path, data)
    assert len(keys(found)) == 20 and max(chunk.rows.nbytes for chunk in found) < 500_000


def test_other_files_and_building_by_time_are_refused(tmp_path):
    with pytest.raises(ConfigError, match="not a PRDF file"):
        source("number", tmp_path, format="prdf", url=__file__).template()
    with pytest.raises(ConfigError, match="no time stamps"):
        source("time", format="prdf", url="a")


def unpadded(file):
    """Mangling would otherwise mostly hit padding."""
    data = file[0]
    return b"".join(
        data[at : at + 8192].rstrip(b"\0") + bytes(8) for at in range(0, len(data), 8192)
    )


@given(mangled(files().map(unpadded)), st.integers(1, 2000))
def test_fuzz_what_follows_damage_is_still_read(data, size):
    decode_all(PRDF, data, size)
    rows, _ = decode_all(PRDF, data + bytes(8192) + plain(77), size)
    assert payloads(rows)[-1] == list(range(77, 86))
    assert all(row["head"] + row["tail"] <= row["size"] for row in rows)
