import re
import shutil
import socket
import struct
import subprocess
from itertools import pairwise

import awkward as ak
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from daqmill.errors import ConfigError
from daqmill.rows import FOLLOWS
from daqmill.sources.decoder import Datagrams
from tests.formats.raw_runs import build, fragments_of, payloads
from tests.sources.reading import (
    chunks,
    damage,
    decode_all,
    free_port,
    keys,
    listed,
    mangled,
    rows_of,
    source,
    until,
)

JPET = "mbs/jpet_xx14099113231.hld"
HLD = source("number", format="hld", url="x")


def subevent(number, items=(1, 2, 3), id=0x8000, order=">", width=4, tag=0x5A, type=1):
    payload = np.array(items, f"{order}u{width}").tobytes()
    decoding = width.bit_length() - 1 << 16 | type << 4 | 1
    header = struct.pack(f"{order}4I", 16 + len(payload), decoding, id, number << 8 | tag)
    return header + payload + bytes(-len(payload) % 8)


def event(*subevents, id=0x2001, order="<"):
    body = b"".join(subevents)
    return struct.pack(f"{order}8I", 32 + len(body), 0x30001, id, 1, 0x720309, 0x9201F, 5, 0) + body


def file_of(events):
    return event(id=0x10002) + b"".join(events) + event(id=0x10003)


def unit(*subevents):
    data = struct.pack(">2I", 8 + sum(map(len, subevents)), 0x30062) + b"".join(subevents)
    return data + data[:32].ljust(32, b"\0")


def datagrams(units, state=None, hld=HLD):
    bounds = np.cumsum([0, *map(len, units)])
    return hld.decode_datagrams(Datagrams(np.frombuffer(b"".join(units), np.uint8), bounds), state)


def events_in(path):
    """The header and the body of each."""
    data, found, at = path.read_bytes(), [], 0
    while at < len(data):
        header = struct.unpack_from("<8I", data, at)
        start, at = at + 32, at + header[0] + -header[0] % 8
        found.append((header, data[start:at]))
    return found


def written(folder, name, events, **keys):
    (folder / name).write_bytes(file_of(events))
    return {"format": "hld", "url": str(folder / name)} | keys


orders = st.sampled_from("<>")
contents = st.fixed_dictionaries(
    {
        "items": st.lists(st.integers(0, 255), max_size=9),
        "id": st.integers(1, 0xFFFF),
        "order": orders,
        "width": st.sampled_from([1, 2, 4]),
    }
)
described = st.lists(st.tuples(orders, st.lists(contents, min_size=1, max_size=3)), max_size=6)


def events_of(events):
    return [
        event(*(subevent(number, **keys) for keys in some), order=order)
        for number, (order, some) in enumerate(events)
    ]


@given(described, st.integers(1, 400))
def test_each_header_has_its_own_byte_order_and_item_size(events, size):
    rows, flaws = decode_all(HLD, file_of(events_of(events)), size)
    given = [(n, i, keys) for n, (_, some) in enumerate(events) for i, keys in enumerate(some)]
    assert not flaws
    for row, words, (number, place, keys_) in zip(rows, payloads(rows), given, strict=True):
        assert (row["key"], row["id"], row["mark"]) == (number, keys_["id"], FOLLOWS * (place > 0))
        items = np.array(keys_["items"], f"u{keys_['width']}").tobytes()
        assert np.array(words, "u4").tobytes() == items + bytes(-len(items) % 4)


def test_the_real_file_gives_its_listed_values(samples):
    read = chunks(source("number", samples, format="hld", url=JPET), 300_000)
    rows = rows_of(read)
    assert len(rows) == 4115 and not damage(read)
    assert 4 * sum(map(len, payloads(rows))) == 3_570_876
    assert (rows[0]["key"], rows[0]["tag"], payloads(rows)[0][0]) == (0xC352, 0x5D0001, 0xABE000)
    assert sum(b - a != 1 for a, b in pairwise(keys(read))) == 2


@given(described.filter(len), st.data())
def test_a_cut_file_gives_its_whole_events_and_names_the_rest(events, data):
    pieces = events_of(events)
    whole = b"".join(pieces[:-1])
    cut = whole + pieces[-1][: data.draw(st.integers(1, len(pieces[-1]) - 1))]
    rows, flaws = decode_all(HLD, cut, len(cut))
    assert rows == decode_all(HLD, whole, 99)[0]
    assert [flaw[:2] for flaw in flaws] == [(len(whole), len(cut))]


@pytest.mark.parametrize(
    "middle",
    [
        b"odd",
        b"\xff\xff\xff\x7f" + event(subevent(2))[4:],
        event(b"\x7f" + subevent(2)[1:]),
        event(subevent(2))[:37],
        event(subevent(2))[:53],
    ],
)
def test_reading_goes_on_after_damage(tmp_path, middle):
    table = written(tmp_path, "a.hld", [event(subevent(1)), middle, event(subevent(3))])
    read = chunks(source("number", **table))
    assert keys(read) == [1, 3]
    assert [("byte 96:" in d.detail, d.raw) for d in damage(read)] == [(True, middle)]


def test_other_files_and_building_by_time_are_refused(tmp_path):
    (tmp_path / "a.hld").write_text("no events here, " * 9)
    with pytest.raises(ConfigError, match="not an HLD file"):
        source("number", tmp_path, format="hld", url="a.hld").template()
    with pytest.raises(ConfigError, match="no time stamps"):
        source("time", format="hld", url="a")


def test_a_unit_gives_a_readout_for_each_trigger_and_bad_datagrams_are_set_aside():
    good = unit(subevent(7), subevent(7, id=2), subevent(8, [9], id=0x80000003))
    bad = [good[:-1] + b"!", good[:-8], good + bytes(8), b"", unit(b"\1" + subevent(9)[1:])]
    decoded = datagrams([*bad, good, unit(), unit(subevent(9, []))])
    rows = listed(decoded.rows)
    assert [(row["key"], row["id"], row["status"], row["mark"]) for row in rows] == [
        (7, 0x8000, 0, 0),
        (7, 2, 0, FOLLOWS),
        (8, 3, 1, 0),
        (9, 0x8000, 0, 0),
    ]
    assert payloads(rows) == [[1, 2, 3], [1, 2, 3], [9], []]
    assert [flaw.stop - flaw.start for flaw in decoded.flaws] == list(map(len, bad))


@pytest.mark.parametrize("together", [1, 3, 20])
def test_skipped_triggers_count_as_lost_and_a_wild_one_does_not(together):
    numbers = [2**24 - 2, 2**24 - 1, 0, 3, 4, 70_000, 6, 7, 1008, 1009]
    state, lost = None, 0
    for at in range(0, len(numbers), together):
        decoded = datagrams([unit(subevent(n)) for n in numbers[at : at + together]], state)
        state, lost = decoded.state, lost + decoded.lost
    assert lost == 2 + 1000
    optional = source("number", format="hld", url="x", role="optional")
    assert datagrams([unit(subevent(n)) for n in numbers], hld=optional).lost == 0


def test_a_board_is_read_over_udp():
    port = free_port(socket.SOCK_DGRAM)
    reader = source("number", format="hld", url=f"udp://127.0.0.1:{port}").open()
    with socket.socket(type=socket.SOCK_DGRAM) as board:
        for number in 1, 2, 4:
            board.sendto(unit(subevent(number, [number])), ("127.0.0.1", port))
    read = until(reader, lambda read: len(keys(read)) == 3)
    reader.close()
    assert payloads(rows_of(read)) == [[1], [2], [4]]
    assert sum(chunk.lost for chunk in read) == 1


def test_building_goes_across_the_wrap_and_marks_what_disagrees_or_is_missing(tmp_path):
    numbers = [2**24 - 2, 2**24 - 1, 0, 1, 2, 3]
    left = [event(subevent(number, id=1)) for number in numbers]
    right = [
        event(subevent(numbers[0], id=2, order="<")),
        event(subevent(numbers[1], id=2, tag=0x5B)),
        event(subevent(0, id=2, type=9)),
        event(subevent(1, id=2), subevent(77, id=3)),
        event(subevent(3, id=2, width=2)),
    ]
    tables = {"left": written(tmp_path, "l", left), "right": written(tmp_path, "r", right)}
    run, [path] = build(tmp_path, tables, "hld")
    assert run.summary["levels"]["event"]["flags"]["mismatch"] == 3
    begin, *events, end = events_in(path)
    assert (begin[0][2], end[0][2]) == (0x10002, 0x10003)
    assert [header[2] >> 31 for header, _ in events] == [0, 1, 1, 1, 1, 0]
    assert [header[3] for header, _ in events] == [1, 2, 3, 4, 5, 6]
    right.insert(4, event())
    assert [body for _, body in events] == [
        a[32:] + b[32:] for a, b in zip(left, right, strict=True)
    ]


def test_the_real_file_is_written_back_as_it_was_but_for_the_run_number(samples, tmp_path):
    tables = {"trb": {"format": "hld", "url": str(samples / JPET)}}
    _, paths = build(tmp_path, tables, "hld", "200 kB", max_size="1 MB")
    parts = [events_in(path) for path in paths]
    assert len(parts) > 1
    assert {(part[0][0][2], part[-1][0][2]) for part in parts} == {(0x10002, 0x10003)}
    ours = [(header[:6], body) for part in parts for header, body in part[1:-1]]
    assert ours == [(header[:6], body) for header, body in events_in(samples / JPET)[1:]]


def test_fragments_of_other_formats_and_events_without_any_can_be_read_back(samples, tmp_path):
    tables = {"rcdaq": {"format": "prdf", "url": str(samples / "prdf/rcdaq_phenix.prdf")}}
    run, _ = build(tmp_path, tables, "hld")
    back = run.arrays("raw")
    assert fragments_of(back) == fragments_of(run.arrays("table"))
    assert back.key.to_list() == list(range(1, 203)) and len(back.fragments[-1]) == 0
    assert (back.tag[0], back.tag[1]) == (14, 1)
    assert back.kind[:2].to_list() == ["other", "physics"]


def repaired(numbers, size=200):
    rows, _ = decode_all(HLD, file_of([event(subevent(number)) for number in numbers]), size)
    return [row["key"] for row in rows]


@pytest.mark.parametrize("size", [1, 10**6])
def test_a_counter_of_16_bits_is_followed_through_losses_disorder_and_wild_numbers(size):
    true = [65_534, 65_535, 65_536, 65_537, 100_000, 131_000, 131_080, 131_070, 131_081, 131_082]
    read = [number & 0xFFFF for number in true]
    assert repaired(read, size) == true
    assert repaired([*read[:4], 0x770000, *read[4:]], size) == [*true[:4], 0x770000, *true[4:]]


@pytest.mark.parametrize("top", [0, 0x2B, 0xFF])
def test_a_late_carry_is_repaired_in_files_and_datagrams(top):
    true = [((top << 16) + n) % 2**24 for n in (0xFFFE, 0xFFFF, 0x10000, 0x10001, 0x10002)]
    read = [*true[:2], top << 16, *true[3:]]
    assert repaired([*read, read[0]]) == [*true, true[0]]
    decoded = datagrams([unit(subevent(number)) for number in read])
    assert (decoded.rows.key.tolist(), decoded.lost, decoded.notes) == (true, 0, ())
    rows, _ = decode_all(HLD, event(subevent(true[2]), subevent(read[2], id=0x1100)), 999)
    assert rows[0]["tag"] == rows[1]["tag"]  # no mismatch


@pytest.mark.parametrize("numbers", [[40_000, 0, 1], [5, 65_000, 65_001], [0x2BFFFF, 0, 1]])
def test_resets_and_gaps_of_a_24_bit_counter_are_left_alone(numbers):
    assert repaired(numbers) == numbers


def test_boards_of_16_bits_keep_all_events_and_their_error_words_and_endpoints_show(tmp_path):
    def payload(n):
        hub = [0x10000 | 0xE002, 7, 0xE003]
        return [0x20000 | 0xE001, n, 5, 0x30000 | 0x8100, *hub, 0x15555, 0x4001 if n % 9 else 1]

    numbers = range(65_500, 65_600)
    events = [
        event(subevent(n & 0xFFFF, payload(n)), subevent(n & 0xFFFF, [2**31, 9], id=3))
        for n in numbers
    ]
    split = {"factories": {"endpoints": {"use": "subsubevents", "hubs": [0x8100]}}}
    run, _ = build(tmp_path, {"a": written(tmp_path, "a", events)}, "hld", tables=split)
    found, errors = run.arrays("table"), [n % 9 != 0 for n in numbers]
    assert (run.summary["status"], found.key.to_list()) == ("complete", list(numbers))
    assert found.fragments.status.to_list() == [[4 * error, 0] for error in errors]
    assert run.summary["sources"]["a"]["error_words"] == sum(errors)
    assert [
        any(cause in text for text in run.summary["warnings"])
        for cause in ("bits = 16", "error word")
    ] == [True, True]
    assert [tuple(item.values()) for item in found.endpoints[-1].to_list()] == [
        (0, 0x8000, 0xE001, False, [65_599, 5]),
        (0, 0x8000, 0xE002, False, [7]),
        (0, 0x8000, 0xE003, False, []),
        (0, 0x8000, 0x5555, False, [0x4001]),
        (0, 3, 3, True, [2**31, 9]),
    ]


def test_status_events_are_no_physics_and_keep_their_numbers(tmp_path):
    types = {1: 1, 2: 14, 500: 14, 900: 9, 901: 1, 902: 1}
    events = [event(subevent(n, type=t), subevent(n, id=2, type=t)) for n, t in types.items()]
    run, _ = build(tmp_path, {"a": written(tmp_path, "a", events, kinds={"9": "scaler"})}, "hld")
    found = run.arrays("table")
    assert found.key.to_list() == list(types)
    assert found.kind.to_list() == ["physics", "other", "other", "scaler", "physics", "physics"]


@pytest.mark.skipif(not shutil.which("hldprint"), reason="DABC's hldprint is not on the PATH")
@pytest.mark.parametrize(("format", "name"), [("hld", JPET), ("lmd", "mbs/go4_test.lmd")])
def test_hldprint_reads_what_we_write(samples, tmp_path, format, name):
    run, [path] = build(tmp_path, {"a": {"format": format, "url": str(samples / name)}}, "hld")
    command = ["hldprint", path, "-all", "-raw"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    events = run.arrays("table")
    assert text.count("*** Event #") == len(events)
    words = bytes.fromhex("".join(re.findall(r"\] ([0-9a-f]{8})", text)))
    assert words == ak.ravel(events.fragments.words).to_numpy().astype(">u4").tobytes()


@given(mangled(described.map(events_of).map(file_of)), st.integers(1, 400))
def test_fuzz_what_follows_damage_is_still_read(data, size):
    decode_all(HLD, data, size)
    rows, _ = decode_all(HLD, data + bytes(1000) + event(subevent(77, [42])), size)
    assert (rows[-1]["key"], payloads(rows)[-1]) == (77, [42])
    assert all(row["head"] + row["tail"] <= row["size"] for row in rows)


units = st.lists(contents, max_size=3).map(lambda some: unit(*(subevent(5, **k) for k in some)))


@given(st.lists(mangled(units) | units, max_size=4))
def test_fuzz_a_bad_datagram_does_not_harm_the_next(some):
    rows = listed(datagrams([*some, unit(subevent(6, [42]))]).rows)
    assert (rows[-1]["key"], rows[-1]["mark"], payloads(rows)[-1]) == (6, 0, [42])
