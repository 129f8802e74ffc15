import json
import struct

import awkward as ak
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import daqmill
from daqmill.errors import ConfigError, RunError
from daqmill.sources.decoder import Window
from tests.sources.reading import chunks, damage, decode_all, mangled, rows_of, source

SECOND = 640_000_000  # ticks
TANTALUM, EXAMPLE = "Tantalum_IronPowder.tpx3", "Example_1kHz_5frames.tpx3"


def pixel(time, x=0, y=0, tot=1):
    coarse, fine = -(-time // 16) % 2**30, -time % 16
    address = x // 2 << 9 | y // 4 << 3 | x % 2 << 2 | y % 4
    return 0xB << 60 | address << 44 | coarse % 2**14 << 30 | tot << 20 | fine << 16 | coarse >> 14


def edge(time, kind=0x6F, fine=1, counter=0):
    return kind << 56 | counter << 44 | time // 2 % 2**35 << 9 | fine << 5


def global_time(time):
    return [0x44 << 56 | time // 16 % 2**32 << 16, 0x45 << 56 | time // 16 >> 32 << 16]


def chunk(*words, chip=0):
    return struct.pack(f"<4sBBH{len(words)}Q", b"TPX3", chip, 0, 8 * len(words), *words)


def decoded(data, size=64, signal="pixels", url="x", **keys):
    return decode_all(source("time", format="tpx3", url=url, signal=signal, **keys), data, size)


def times(data, **keys):
    rows, flaws = decoded(data, **keys)
    assert not flaws
    return [row["key"] for row in rows]


byte = st.integers(0, 255)
hits = st.tuples(st.integers(0, SECOND), byte, byte, st.integers(0, 1023))
chunked = st.lists(st.tuples(st.integers(0, 3), st.lists(hits, max_size=5)), min_size=1, max_size=8)


def file_of(listed):
    return b"".join(chunk(*(pixel(*hit) for hit in some), chip=chip) for chip, some in listed)


@given(chunked, st.integers(1, 300))
def test_pixel_words_give_their_fields_in_windows_of_any_size(listed, size):
    rows, flaws = decoded(file_of(listed), size)
    assert not flaws
    assert rows == [
        {"key": time, "chip": chip, "x": x, "y": y, "tot": tot}
        for chip, some in listed
        for time, x, y, tot in some
    ]


@pytest.mark.parametrize("name", [TANTALUM, EXAMPLE])
def test_real_files_give_their_listed_values(samples, name):
    expected = json.loads((samples / "tpx3/expected.json").read_text())[name]
    read = chunks(source("time", samples, format="tpx3", url=f"tpx3/{name}"), 100_000)
    key, data = (np.concatenate([getattr(c.rows, part) for c in read]) for part in ("key", "data"))
    assert len(key) == expected["all_chips"]["hits"] and not damage(read)
    for chip, values in expected["chips"].items():
        own = key[data["chip"] == int(chip)]
        assert (own.min(), own.max()) == (values["t_min"], values["t_max"])
        assert (own < np.maximum.accumulate(own)).sum() == values["late_hits"]
        assert data["tot"][data["chip"] == int(chip)].sum() == values["tot_sum"]


def test_each_chip_of_a_real_quad_repeats_the_edges(samples):
    keys = {"format": "tpx3", "url": f"tpx3/{EXAMPLE}", "signal": "TDC"}
    assert len(rows_of(chunks(source("time", samples, **keys)))) == 21_632
    rows = rows_of(chunks(source("time", samples, chips=[2], **keys)))
    rising = [row["key"] for row in rows if row["rising"]]
    assert len(rows) == 5_408 and np.allclose(np.diff(rising), 10**9, rtol=1e-4)


@pytest.mark.parametrize("timeslice", ["20 us", "10 ms", "10 s"])
def test_tantalum_gives_the_published_clusters_at_any_timeslice_length(
    samples, tmp_path, timeslice
):
    url = str(samples / "tpx3" / TANTALUM)
    run = daqmill.run(
        {
            "output": tmp_path,
            "build": {"by": "time", "timeslice": timeslice},
            "sources": {"camera": {"format": "tpx3", "url": url, "signal": "pixels"}},
            "unfolders": {"events": {"use": "gap", "gap": "200 ns"}},
            "factories": {"clusters": {"use": "pixel_clusters", "window": "200 ns"}},
            "outputs": {"events": {"format": "arrow"}},
        }
    )
    events, sizes = run.events, ak.flatten(run.events.clusters["size"])
    assert run.summary["status"] == "complete"
    assert (len(events), ak.count(events.hits.time)) == (81_390, 505_721)
    assert (len(sizes), ak.sum(sizes == 1)) == (108_990, 8_377)


def test_one_file_serves_as_a_source_of_pixels_and_one_of_edges(tmp_path):
    seconds = [1, 41, 42, 200, 1000]
    words = [[*global_time(s * SECOND), edge(s * SECOND), pixel(s * SECOND + 2)] for s in seconds]
    (tmp_path / "a.tpx3").write_bytes(b"".join(chunk(*some) for some in words))
    keys = {"format": "tpx3", "url": str(tmp_path / "a.tpx3")}
    run = daqmill.run(
        {
            "output": tmp_path,
            "build": {"by": "time"},
            "sources": {signal: keys | {"signal": signal} for signal in ("pixels", "tdc")},
            "unfolders": {"events": {"use": "gap", "gap": "200 ns"}},
            "outputs": {"events": {"format": "arrow"}},
        }
    )
    assert run.events.edges.time.to_list() == [[s * 10**12] for s in seconds]
    assert run.events.hits.time.to_list() == [[s * 10**12 + 3125] for s in seconds]


@pytest.mark.parametrize(("keys", "count"), [({}, 1), ({"signal": "pixels"}, 0)])
def test_edges_that_nobody_chose_to_leave_out_get_one_warning(tmp_path, keys, count):
    for part in 1, 2:
        (tmp_path / f"{part}.tpx3").write_bytes(chunk(edge(100 * part), pixel(100 * part)))
    sources = {"camera": {"format": "tpx3", "url": f"{tmp_path}/*.tpx3"} | keys}
    summary = daqmill.run({"output": tmp_path, "build": {"by": "time"}, "sources": sources}).summary
    assert summary["status"] == "complete"
    assert ['signal = "tdc"' in warning for warning in summary["warnings"]] == [True] * count


def test_edges_have_their_input_direction_and_fine_time():
    words = [edge(2, 0x6F, 1, 7), edge(4, 0x6A, 12), edge(6, 0x6E, 4), edge(8, 0x6B, 0)]
    rows, _ = decoded(chunk(*words, chip=3), signal="tdc")
    assert [tuple(row.values()) for row in rows] == [
        (3125, 3, 1, 1, 7, 0),
        (6250 + 2864, 3, 1, 0, 0, 0),
        (9375 + 781, 3, 2, 1, 0, 0),
        (12500, 3, 2, 0, 0, 1),
    ]


def test_time_goes_on_where_the_counters_wrap():
    ticks = [10 * SECOND * i + j for i in range(30) for j in (5000, 0)]
    assert times(b"".join(chunk(pixel(time)) for time in ticks)) == ticks
    ticks = [50 * SECOND * i for i in range(9)]
    data = b"".join(chunk(edge(time)) for time in ticks)
    assert times(data, signal="tdc") == [time * 3125 // 2 for time in ticks]


@pytest.mark.parametrize("mark", [global_time, lambda time: [edge(time)]])
def test_hits_of_a_sparse_run_follow_global_times_and_edges(mark):
    ticks = [3 * SECOND, 20 * SECOND, 65 * SECOND, 110 * SECOND]
    data = chunk(pixel(0)) + b"".join(chunk(*mark(time - 999), pixel(time)) for time in ticks)
    assert times(data) == [0, *ticks]


@pytest.mark.parametrize("mark", [global_time, lambda time: [edge(time)]])
@pytest.mark.parametrize("pause", [2**34, 2**34 + 3 * SECOND, 45 * SECOND])
def test_wider_times_put_the_clock_right_after_a_pause_of_a_whole_wrap(tmp_path, mark, pause):
    ticks = [SECOND + i * SECOND // 100 + pause * (i >= 25) for i in range(100)]
    # After the pause of 45 s, which is no whole wrap, the wider time comes first.
    marked = range(5 if pause == 45 * SECOND else 0, 100, 10)
    words = ([*mark(time)] * (i in marked) + [pixel(time)] for i, time in enumerate(ticks))
    (tmp_path / "a.tpx3").write_bytes(b"".join(chunk(*each) for each in words))
    read = chunks(source("time", tmp_path, format="tpx3", url="a.tpx3", signal="pixels"), 64)
    keys = np.concatenate([each.rows.key for each in read]).tolist()
    assert keys[:25] + keys[40:] == ticks[:25] + ticks[40:]
    assert sum(len(each.gaps) for each in read) == (keys != ticks) == (pause != 45 * SECOND)


def test_one_edge_that_is_a_wrap_of_the_pixels_off_moves_no_pixel():
    ticks = [SECOND + 1600 * i for i in range(9)]
    pairs = ((edge(time + 2**34 * (i == 4)), pixel(time)) for i, time in enumerate(ticks))
    assert times(b"".join(chunk(*pair) for pair in pairs)) == ticks


def test_a_file_that_begins_late_in_a_run_does_not_jump_at_its_first_global_time():
    start = 1000 * SECOND
    words = [pixel(start), edge(start + 16), *global_time(start + 32), pixel(start + 48)]
    first = start % 2**34
    assert times(chunk(*words)) == [first, first + 48]
    assert times(chunk(*words), signal="tdc") == [(first + 16) * 3125 // 2]


def test_a_garbled_chunk_does_not_turn_the_clock():
    garbled = chunk(pixel(12 * SECOND), 0xF << 60, pixel(23 * SECOND))
    rows, flaws = decoded(chunk(pixel(16)) + garbled + chunk(pixel(32)))
    assert rows[-1]["key"] == 32 and [flaw.reason for flaw in flaws] == ["not a Timepix3 word"]


@pytest.mark.parametrize(
    ("middle", "kept", "complaint"),
    [
        (b"rubbish", [], "byte 16: not part of a TPX3 chunk"),
        (chunk(pixel(2), pixel(3))[:-3], [2], "byte 32: a chunk is cut off"),
        (chunk(pixel(2), *[0] * 8000)[:16], [2], "byte 31: a chunk is cut off"),
        (chunk(pixel(2), 0xA << 60), [2], "byte 32: pixels in counting mode"),
    ],
)
@pytest.mark.parametrize("after", [[], [4]])
def test_damage_costs_only_the_words_that_it_touches(tmp_path, middle, kept, complaint, after):
    rest = b"".join(chunk(pixel(time)) for time in after)
    (tmp_path / "a.tpx3").write_bytes(chunk(pixel(1)) + middle + rest)
    read = chunks(source("time", tmp_path, format="tpx3", url="a.tpx3"))
    assert [row["key"] for row in rows_of(read)] == [1, *kept, *after]
    assert [complaint in found.detail for found in damage(read)] == [True]


def test_other_files_and_keys_that_cannot_apply_are_refused(tmp_path):
    (tmp_path / "a.t3pa").write_text("Index\tMatrix Index\tToA\n")
    with pytest.raises(ConfigError, match="not a Timepix3 raw file"):
        source("time", tmp_path, format="tpx3", url="a.t3pa").template()
    with pytest.raises(ConfigError, match="no trigger numbers"):
        source("number", format="tpx3", url="a")
    with pytest.raises(ConfigError, match="in picoseconds"):
        source("time", format="tpx3", url="a", signal="tdc", tick="1.5625 ns")


words = st.builds(lambda top, rest: top << 56 | rest, byte, st.integers(0, 2**56 - 1))
any_chunks = st.lists(st.lists(words, max_size=6).map(lambda some: chunk(*some)), max_size=6)


@given(
    mangled(chunked.map(file_of) | any_chunks.map(b"".join)),
    st.integers(1, 200),
    st.sampled_from(["pixels", "tdc"]),
)
def test_fuzz_what_follows_damage_is_still_read(data, size, signal):
    last = chunk(pixel(5, tot=777), edge(6, counter=777), chip=9)
    live = {"url": "tcp://127.0.0.1:1"}  # never opened; a file is refused where its time goes back
    rows, _ = decoded(data + bytes(65536) + last, size + 70_000, signal, **live)
    assert rows[-1]["chip"] == 9 and 777 in rows[-1].values()
    assert len(decoded(data, size, signal, **live)[0]) <= len(data) // 8


@pytest.mark.parametrize("word", [pixel, edge])
@pytest.mark.parametrize("size", [1, 9])
@pytest.mark.parametrize("shares", [(0, 0.01, 0.75, 0.76), (0, 0.75, 1.2, 2)])
def test_words_too_sparse_to_count_the_turns_are_refused_unless_the_user_vouches(
    word, size, shares
):
    turn, signal = (2**34, "pixels") if word is pixel else (2**36, "tdc")
    ticks = [int(share * turn) & -16 for share in shares]
    words = list(map(word, ticks))
    data = b"".join(chunk(*words[at : at + size]) for at in range(0, len(words), size))
    with pytest.raises(RunError, match="sparse = true"):
        times(data, signal=signal)
    expected = ticks if word is pixel else [time * 3125 // 2 for time in ticks]
    assert times(data, signal=signal, sparse=True) == expected


@pytest.mark.parametrize("bit", [30, 31, 32, 33])
@pytest.mark.parametrize("start", [SECOND, 20 * SECOND])
def test_one_wild_pixel_moves_no_other(bit, start):
    ticks = [start + 16 * i for i in range(9)]
    found = times(chunk(*(pixel(time ^ (i == 4) << bit) for i, time in enumerate(ticks))))
    assert found[:4] + found[5:] == ticks[:4] + ticks[5:]


@pytest.mark.parametrize(("seconds", "warned"), [(2, False), (8, True), (20, True)])
def test_a_live_source_goes_on_after_a_pause(seconds, warned):
    live = source("time", format="tpx3", url="tcp://127.0.0.1:1", signal="pixels")
    ticks = [16, 32, *(seconds * SECOND + 16 * i for i in range(3))]
    data = np.frombuffer(chunk(*map(pixel, ticks)), np.uint8)
    found = live.decode(Window(data, 0, True), None)
    assert (found.rows.key[-2:].tolist(), bool(found.notes)) == (ticks[-2:], warned)


def test_acquisitions_that_each_start_from_zero_are_refused():
    one = chunk(*global_time(0), pixel(16), *global_time(60 * SECOND), pixel(60 * SECOND))
    with pytest.raises(RunError, match="separate runs"):
        times(one + one)


def test_a_live_source_must_say_which_signal_it_keeps():
    with pytest.raises(ConfigError, match="signal"):
        source("time", format="tpx3", url="tcp://127.0.0.1:1")


def bare(*words):
    return struct.pack(f"<{len(words)}Q", *words)


@pytest.mark.parametrize("header", [b"", b"SPDR" + struct.pack("<I", 512) + b"\xbb" * 504])
@pytest.mark.parametrize("size", [1, 10**6])
def test_words_without_chunks_are_read_from_files_beside_others(tmp_path, header, size):
    ticks = [SECOND // 200 * i for i in range(20_000)]
    (tmp_path / "a1").write_bytes(header + bare(*global_time(0), *map(pixel, ticks)) + b"cut")
    (tmp_path / "a2").write_bytes(chunk(pixel(ticks[-1] + 1), chip=3))
    read = chunks(source("time", tmp_path, format="tpx3", url="a*"), size * 999)
    assert [(r["key"], r["chip"]) for r in rows_of(read)] == [
        *((t, 0) for t in ticks),
        (ticks[-1] + 1, 3),
    ]
    assert [found.raw for found in damage(read)] == [b"cut"]


def test_a_live_source_is_told_that_its_words_have_no_chunks():
    assert times(bare(pixel(5), pixel(9)), size=3, url="tcp://:1", bare_words=True) == [5, 9]


@pytest.mark.parametrize("frame", [chunk, bare])
@pytest.mark.parametrize("first", [edge, pixel])
@pytest.mark.parametrize("stale_pixels", [0, 2])
@pytest.mark.parametrize("stale_time", [5000 * SECOND, 10 * SECOND])
def test_stale_words_before_a_timer_reset_cost_nothing_else(
    tmp_path, frame, first, stale_pixels, stale_time
):
    stale = [edge(stale_time), *global_time(stale_time), *[pixel(stale_time)] * stale_pixels]
    words = [first(SECOND // 4), *global_time(SECOND), pixel(SECOND), *global_time(2 * SECOND)]
    (tmp_path / "a").write_bytes(frame(*stale, *words))
    read = chunks(source("time", tmp_path, format="tpx3", url="a", signal="pixels"), 16)
    assert [row["key"] for row in rows_of(read)] == [SECOND // 4] * (first is pixel) + [SECOND]
    assert [found.raw.endswith(bare(*stale)) for found in damage(read)] == [True] * bool(
        stale_pixels
    )
    assert any("timer was reset" in note for note in read[0].notes) == (not stale_pixels)


def test_a_pause_that_ends_at_a_wrap_is_no_timer_reset():
    ticks = [22 * SECOND, 2**34 + 16, 2**34 + 32]
    assert times(chunk(*map(pixel, ticks))) == ticks
