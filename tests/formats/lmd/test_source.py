import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from daqmill.config.load import load
from daqmill.errors import ConfigError
from daqmill.rows import EMPTY, FOLLOWS, Kind
from tests.formats.lmd_bytes import (
    EVENTS,
    LAYOUTS,
    buffers,
    classic,
    event,
    events_of,
    packed,
    plain,
    simple,
    subevent,
    variable_buffer,
)
from tests.sources.reading import chunks, damage, decode_all, keys, mangled, rows_of, source

SIZES = st.integers(1, 3000)
ORDERS = st.sampled_from("<>")
MIDNIGHT = (1_742_256_000 + 37) * 10**9  # 2025-03-18 in TAI


def lmd(folder, content, by="number", **more):
    (folder / "a.lmd").write_bytes(content)
    return source(by, folder, format="lmd", url="a.lmd", **more)


def stamp(time, first=0x100):
    return [first, *((0x03E1 + 0x100 * i) << 16 | time >> 16 * i & 0xFFFF for i in range(4))]


@given(EVENTS, LAYOUTS, ORDERS, SIZES)
def test_every_layout_and_byte_order_gives_the_events(events, layout, order, size):
    reader = source("number", format="lmd", url="unused")
    rows, flaws = decode_all(reader, packed(layout(events), order), size)
    assert (events_of(rows), flaws) == (events, [])


def test_large_buffers_keep_their_used_length_elsewhere(tmp_path):
    events = simple(40, 1000)
    read = chunks(lmd(tmp_path, packed(classic(events, 65536))))
    assert (events_of(rows_of(read)), damage(read)) == (events, [])


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("size", [100, 10**6])
@pytest.mark.parametrize("layout", ["classic", "variable", "plain"])
def test_sticky_events_are_passed_over_with_a_note(tmp_path, layout, order, size):
    events, revoked = simple(40), [0xFFFFFFFF, 0x0001000A, 7]
    sticky = [event(0, [subevent(7, [1] * words), revoked]) for words in (1, 300)]
    mixed = [*events[:3], sticky[0], *events[3:20], sticky[1], *events[20:]]
    for one in sticky:
        one[1] = 0x53544B59
    if layout == "classic":
        made = buffers(mixed)
        for buffer in made[:5]:
            buffer[1] = 0x53544B59
        words = [word for buffer in made for word in buffer]
    else:
        words = plain(mixed) if layout == "plain" else variable_buffer(mixed)
        words[1] = words[1] if layout == "plain" else 0x53544BB3
    read = chunks(lmd(tmp_path, packed(words, order)), size)
    assert (events_of(rows_of(read)), damage(read)) == (events, [])
    assert {"sticky" in note for chunk in read for note in chunk.notes} == {True}


@pytest.mark.parametrize("size", [16384, 65536])
@pytest.mark.parametrize("inside", [0, 5])
def test_older_ucesb_fills_a_buffer_with_the_file_header_and_perhaps_events(tmp_path, size, inside):
    events = simple(20)
    body = plain(events[:inside])[12:]
    used = 2 * len(body)
    header = [size // 2 - 24, 0x107D0, used * (size < 32768), 6, inside, 0, 0, 0, 1, 0, used, 0]
    first = (packed(header).ljust(2764, b"\0") + packed(body)).ljust(size, b"\0")
    content = first + packed(classic(events[inside:], size, header=False))
    read = chunks(lmd(tmp_path, content * 2), 10_000)
    assert (events_of(rows_of(read)), damage(read)) == (events * 2, [])


def test_rows_describe_subevents(tmp_path):
    events = [event(5, [], 14), event(6, [subevent(0x01020003, [9]), subevent(4, [])], 3)]
    reader = lmd(tmp_path, packed(plain(events)), kinds={"3": "Slow_Control"})
    wanted = ["key", "size", "head", "id", "tag", "kind", "mark"]
    assert [[row[name] for name in wanted] for row in rows_of(chunks(reader))] == [
        [5, 0, 0, 0, 14, Kind.BEGIN_OF_RUN, EMPTY],
        [6, 4, 3, 0x01020003, 3, Kind.SLOW_CONTROL, 0],
        [6, 3, 3, 4, 3, Kind.SLOW_CONTROL, FOLLOWS],
    ]
    assert reader.bits == 32


def test_rows_keep_only_their_own_bytes_however_sizes_change(tmp_path):
    events = simple(300, 400) + simple(3000, 0) + simple(300, 400)
    read = chunks(lmd(tmp_path, packed(plain(events))), 600_000)
    assert events_of(rows_of(read)) == events
    assert sum(len(chunk.rows.words) for chunk in read) == sum(map(len, events))


@pytest.mark.parametrize(
    ("name", "events", "payload", "total"),
    [("go4_test", 9596, 383_840, 0x05DCEAE9), ("ucesb_is446_083_cut", 50, 1960, 0x2E8D224B)],
)
def test_real_files_give_what_gsis_reader_does(samples, name, events, payload, total):
    read = chunks(source("number", samples, format="lmd", url=f"mbs/{name}.lmd"), 30_000)
    words = [word for row in rows_of(read) for word in row["words"][3:]]
    assert (len(set(keys(read))), 4 * len(words), sum(words) % 2**32) == (events, payload, total)
    assert not damage(read)


@pytest.mark.parametrize("junk", [b"\xff" * 8, b"abc", bytes(1000)])
@pytest.mark.parametrize("size", [100, 10**6])
def test_junk_between_events_costs_only_itself(tmp_path, junk, size):
    events = simple(20)
    before, after = packed(plain(events[:7])), packed(plain(events[7:])[12:])
    read = chunks(lmd(tmp_path, before + junk + after), size)
    assert events_of(rows_of(read)) == events
    assert b"".join(piece.raw for piece in damage(read)) == junk
    assert f"a.lmd, byte {len(before)}:" in damage(read)[0].detail


def test_a_length_of_four_gigabytes_is_refused_without_reading_on(tmp_path):
    events = simple(3000, 500)
    events[1][0] = 2**31
    reader = lmd(tmp_path, packed(plain(events))).open()
    tracemalloc.start()
    read = [reader.read(10_000) for _ in range(3)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert keys(read)[:3] == [0, 2, 3]
    assert damage(read)[0].raw == packed(events[1])
    assert peak < 10**6


@pytest.mark.parametrize("layout", [plain, classic])
def test_a_cut_file_gives_its_whole_events(tmp_path, layout):
    events = simple(30)
    content = packed(layout(events))
    cut = content.index(packed([25] * 5)) + 6
    read = chunks(lmd(tmp_path, content[:cut]), 200)
    assert events_of(rows_of(read)) == events[:25]
    assert damage(read)[-1].raw.endswith(content[cut - 30 : cut])


def test_a_missing_buffer_is_counted_and_no_event_is_joined_across_it(tmp_path):
    events = simple(40)
    made = buffers(events)
    read = chunks(lmd(tmp_path, b"".join(map(packed, made[:1] + made[2:]))), 300)
    assert events_of(rows_of(read)) == events[:9] + events[19:]
    assert sum(chunk.lost for chunk in read) == 1
    assert [piece.raw[8:] for piece in damage(read)] == [packed(events[9][2:8])]


def test_a_broken_buffer_header_costs_that_buffer(tmp_path):
    events = simple(40)
    made = buffers(events)
    made[1][1] = 0
    read = chunks(lmd(tmp_path, b"".join(map(packed, made))))
    assert events_of(rows_of(read)) == events[:9] + events[19:]
    assert packed(made[1]) in damage(read)[0].raw


@pytest.mark.parametrize("content", [b"hello", b"BOARD;CHANNEL\n" * 20, bytes(4096)])
def test_another_format_is_refused_before_the_run(tmp_path, content):
    with pytest.raises(ConfigError, match=r"a\.lmd: not an LMD file"):
        lmd(tmp_path, content).template()


def test_a_misspelt_kind_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="did you mean 'scaler'"):
        lmd(tmp_path, b"", kinds={"3": "scalar"})


@pytest.mark.parametrize("layout", [plain, classic])
def test_white_rabbit_stamps_make_hits(tmp_path, layout):
    first, second = [*stamp(MIDNIGHT + 500), 77], stamp(MIDNIGHT + 900, 0x10100)
    unstamped = event(3, [subevent(1, [1, 2, 3, 4, 5])])
    events = [
        event(1, [], 14),
        event(2, [subevent(1, [8]), subevent(2, first), subevent(3, second)]),
        unstamped,
    ]
    reader = lmd(tmp_path, packed(layout(events)), "time", origin="2025-03-18")
    read = chunks(reader)
    assert [(r["key"], r["id"], r["stamp_error"], r["words"]) for r in rows_of(read)] == [
        (500, 1, 0, [8]),
        (500, 2, 0, first),
        (900, 3, 1, second),
    ]
    assert [piece.raw for piece in damage(read)] == [packed(unstamped)]
    assert (reader.tick, reader.total_offset, reader.bits) == (1000, 0, 64)


@pytest.mark.parametrize("more", [{}, {"origin": "2020-01-01"}])
def test_white_rabbit_data_say_which_origin_to_set(tmp_path, more):
    content = packed(plain([event(1, [subevent(1, stamp(MIDNIGHT + 10**12))])]))
    with pytest.raises(ConfigError, match="set origin = 2025-03-18"):
        lmd(tmp_path, content, "time", **more).template()


_FILES = st.builds(lambda e, layout, order: packed(layout(e), order), EVENTS, LAYOUTS, ORDERS)


@given(mangled(_FILES), SIZES, st.sampled_from(["number", "time"]))
def test_fuzz_lmd_gives_the_same_rows_at_any_size(content, size, by):
    reader = source(by, format="lmd", url="unused")
    assert decode_all(reader, content, size)[0] == decode_all(reader, content, 10**6)[0]


@given(st.integers(12, 12 + 20 * 12 - 1), st.integers(0, 2**32 - 1), SIZES)
def test_fuzz_one_wrong_word_never_costs_other_events_unnoticed(at, word, size):
    events = simple(20)
    words = plain(events)
    words[at] = word
    rows, flaws = decode_all(source("number", format="lmd", url="unused"), packed(words), size)
    assert 4 * sum(map(len, events_of(rows))) + sum(f.stop - f.start for f in flaws) == 20 * 48


def test_crates_that_disagree_on_kinds_are_refused():
    sources = {name: {"format": "lmd", "url": f"{name}.lmd"} for name in "ab"}
    sources["a"]["kinds"] = {"3": "scaler"}
    with pytest.raises(ConfigError, match=r"sources\.b\.kinds"):
        load({"build": {"by": "number"}, "sources": sources})
