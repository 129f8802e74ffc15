import json
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from daqmill.errors import ConfigError, RunError
from daqmill.sources.decoder import Datagrams
from tests.sources.reading import chunks, damage, decode_all, listed, rows_of, source


def records(folder, content, fields, by="time", **more):
    (folder / "a.bin").write_bytes(content)
    return source(by, folder, format="records", url="a.bin", fields=fields, tick="1 ns", **more)


@pytest.mark.parametrize("order", "<>")
def test_fields_come_in_native_order_under_lower_case_names(tmp_path, order):
    content = b"".join(struct.pack(f"{order}hQ2xf", -i, 2**60 + i, i / 2) for i in range(9))
    fields = {"ADC": f"{order}i2", "Time": f"{order}u8", "x": "pad 2", "q": f"{order}F4"}
    read = chunks(records(tmp_path, content, fields), 7)
    assert rows_of(read) == [{"key": 2**60 + i, "adc": -i, "q": i / 2} for i in range(9)]
    assert read[0].rows.data["adc"].dtype.isnative


def test_native_fields_are_not_copied(tmp_path):
    reader = records(tmp_path, bytes(1_200_000), {"time": "u8", "energy": "u4"})
    data = chunks(reader)[0].rows.data
    assert (data.strides, data.flags.writeable) == ((12,), False)


def test_the_key_by_number_wraps_at_its_width(tmp_path):
    reader = records(tmp_path, b"\xff\xff\x00\x00", {"number": "u2"}, "number")
    assert (rows_of(chunks(reader)), reader.bits) == ([{"key": 65535}, {"key": 0}], 16)
    assert records(tmp_path, b"", {"number": "u2"}, "number", bits=15).bits == 15


def test_bit_fields_take_the_place_of_their_word(tmp_path):
    fields = {"w": ">u8", "time": "w[0:43]", "adc": "signed w[43:55]", "channel": "w[55:64]"}
    reader = records(tmp_path, struct.pack(">Q", 300 << 55 | 0xFFE << 43 | 2**43 - 1), fields)
    assert rows_of(chunks(reader)) == [{"key": 2**43 - 1, "adc": -2, "channel": 300}]
    assert reader.bits == 43


@pytest.mark.parametrize(("sign", "order"), [("<", "little"), (">", "big")])
def test_integers_may_have_any_number_of_bytes(tmp_path, sign, order):
    rows = [{"key": 2**48 - 1 - i, "adc": -70_000 * i, "low": i} for i in range(3)]
    content = b"".join(
        row["key"].to_bytes(6, order)
        + row["adc"].to_bytes(3, order, signed=True)
        + (0xABCD << 24 | row["low"]).to_bytes(5, order)
        for row in rows
    )
    fields = {"time": f"{sign}u6", "adc": f"{sign}i3", "w": f"{sign}u5", "low": "w[0:24]"}
    reader = records(tmp_path, content, fields)
    assert (rows_of(chunks(reader)), reader.bits) == (rows, 48)


def decoded_datagrams(datagrams, by="time", **layout):
    reader = source(by, format="records", url="udp://:9", tick="1 ns", **layout)
    data = np.frombuffer(b"".join(datagrams), np.uint8)
    decoded = reader.decode_datagrams(Datagrams(data, np.cumsum([0, *map(len, datagrams)])), None)
    assert decoded.rows.data.dtype == reader.template().data.dtype
    return decoded


def test_each_row_gets_the_fields_of_its_header_and_a_trailer_is_passed_over():
    datagrams = [b"\0\7\3" + b"\0\1\0\2" + b"END", b"\0\x08\3END", b"\0\x09\4\0\5END", b"\0\1\2"]
    layout = {"header": {"number": ">u2", "board": "u1"}, "fields": {"adc": ">u2"}}
    decoded = decoded_datagrams(datagrams, "number", trailer="3 B", **layout)
    assert [tuple(row.values()) for row in listed(decoded.rows)] == [
        (7, 3, 1),
        (7, 3, 2),
        (9, 4, 5),
    ]
    assert [flaw.reason for flaw in decoded.flaws] == [
        "a datagram of 3 bytes is not a `header` of 3, records of 2 and a `trailer` of 3"
    ]


def test_a_sequence_in_the_other_byte_order_is_refused():
    datagrams = [struct.pack(">HB", number, 0) for number in (1, 2, 3, 4, 5, 6, 300, 301)]
    assert decoded_datagrams(datagrams, header={"sequence": ">u2"}, fields={"time": "u1"}).lost
    with pytest.raises(RunError, match="other byte order"):
        decoded_datagrams(datagrams, header={"sequence": "<u2"}, fields={"time": "u1"})


@pytest.mark.parametrize(
    "name", ["seq", "SeqNo", "seq_num", "sequnce", "sequence_number", "pkt_seq"]
)
def test_a_near_miss_of_sequence_is_refused(name):
    with pytest.raises(ConfigError, match="did you mean 'sequence'"):
        decoded_datagrams([], header={name: "u2"}, fields={"time": "u1"})


@pytest.mark.parametrize(("name", "noted"), [("board", True), ("sequence", False)])
def test_without_sequence_numbers_a_note_says_that_losses_are_unseen(name, noted):
    decoded = decoded_datagrams([b"\1\2"], header={name: "u1"}, fields={"time": "u1"})
    assert ["cannot be seen" in note for note in decoded.notes] == [True] * noted


def test_a_header_is_skipped_and_a_cut_record_set_aside(tmp_path):
    read = chunks(records(tmp_path, b"HEAD!\1\0\2\0\3", {"time": "u2"}, skip="5 B"), 2)
    assert rows_of(read) == [{"key": 1}, {"key": 2}]
    assert [(d.detail.split("/")[-1], d.raw) for d in damage(read)] == [
        ("a.bin, byte 9: cut off before its end", b"\3")
    ]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"t": "u8"}, "'time'"),
        ({"time": "f8"}, "must be an integer"),
        ({"time": "O"}, "not a type"),
        ({"time": "u8", "TIME": "u8"}, "letter case"),
        ({"time": "u8", "source": "u1"}, "'source'"),
        ({"time": "w[0:8]"}, "cut from 'w'"),
        ({"w": "u1", "time": "w[4:9]"}, "within w"),
        ({"time": ">u4", "channel": "u1", "adc": "u2"}, 'adc has no byte order.*">u2"'),
    ],
)
def test_wrong_fields_are_refused(tmp_path, fields, message):
    with pytest.raises(ConfigError, match=message):
        records(tmp_path, b"", fields)


def test_the_unit_of_time_is_never_guessed():
    with pytest.raises(ConfigError, match="tick: is missing"):
        source("time", format="records", url="a.bin", fields={"time": "u4"})


def test_a_real_abcd_file_gives_its_values(samples):
    fields = {"time": "u8", "qshort": "u2", "qlong": "u2", "baseline": "u2", "channel": "u1"}
    fields |= {"group": "u1"}
    reader = source("time", samples, format="records", url="abcd/*.ade", fields=fields, tick="2 ps")
    (expected,) = json.loads((samples / "abcd/expected.json").read_text()).values()
    rows = chunks(reader)[0].rows
    for channel, values in expected["channels"].items():
        own = rows[np.flatnonzero(rows.data["channel"] == int(channel))]
        found = (len(own), own.key.max(), own.data["qlong"].sum())
        assert found == (values["hits"], values["t_max"], values["qlong_sum"])


@given(st.binary(max_size=200), st.integers(1, 50))
def test_fuzz_records_account_for_every_byte(content, size):
    fields = {"w": ">u2", "time": "w[3:16]", "x": "i1"}
    rows, flaws = decode_all(
        source("time", format="records", url="a", fields=fields, tick="1 ns"), content, size
    )
    assert [row["key"] for row in rows] == [
        word >> 3 for word, _ in struct.iter_unpack(">Hb", content[: len(content) // 3 * 3])
    ]
    assert sum(flaw.stop - flaw.start for flaw in flaws) == len(content) % 3


@given(st.lists(st.binary(max_size=12), min_size=1, unique=True))
def test_fuzz_datagrams_are_read_whole_or_set_aside(datagrams):
    layout = {"fields": {"time": "<u2"}, "header": {"sequence": ">u2", "x": "pad 1"}}
    decoded, data = decoded_datagrams(datagrams, **layout), b"".join(datagrams)
    good = [one for one in datagrams if len(one) >= 3 and len(one) % 2]
    assert listed(decoded.rows) == [
        {"key": key} for one in good for (key,) in struct.iter_unpack("<H", one[3:])
    ]
    assert [data[f.start : f.stop] for f in decoded.flaws] == [
        one for one in datagrams if one not in good
    ]
