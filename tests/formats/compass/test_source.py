import json
import os
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import daqmill
from daqmill.errors import ConfigError
from tests.sources.reading import chunks, damage, decode_all, keys, mangled, rows_of, source

HEADER = "BOARD;CHANNEL;TIMETAG;ENERGY;ENERGYSHORT;FLAGS"
HITS = [
    {"key": 2**55 + 10**7 * i, "board": 0, "channel": 4, "energy": 700 + i}
    | {"energyshort": i, "flags": 0x4000}
    for i in range(12)
]
LINES = [f"0;4;{hit['key']};{hit['energy']};{hit['energyshort']};0x4000" for hit in HITS]
CLEAN = "\n".join([HEADER, *LINES, ""])
SAMPLED = [hit | {"probe_code": 1, "samples": [i, 9000, 7]} for i, hit in enumerate(HITS)]
WAVEFORMS = f"{HEADER};PROBE_CODE;SAMPLES\n" + "".join(
    f"{line};1;{i};9000;7\n" for i, line in enumerate(LINES)
)


def compass(folder, *contents, **more):
    for i, content in enumerate(contents):
        path = folder / (f"run_{i}.CSV" if i else "run.CSV")
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return source("time", folder, format="compass", url="run*", **more)


def binary(hits, code=True):
    content = b""
    for hit in hits:
        names = ("board", "channel", "key", "energy", "energyshort", "flags")
        content += struct.pack("<HHQHHI", *(hit[name] for name in names))
        if samples := hit.get("samples"):
            content += b"\1" * code + struct.pack(f"<I{len(samples)}H", len(samples), *samples)
    return content


def cells(change):
    return lambda text: "\n".join(";".join(change(ln.split(";"))) for ln in text.splitlines())


SAVED = {
    "clean": str,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "old mac": lambda text: text.replace("\n", "\r"),
    "no last newline": str.strip,
    "commas": lambda text: text.replace(";", ","),
    "tabs": lambda text: text.replace(";", "\t"),
    "spaces": lambda text: text.replace(";", " ; "),
    "lower case": str.lower,
    "upper case": str.upper,
    "empty rows": lambda text: text.replace("\n", "\n\n;;;;;\n"),
    "title": lambda text: "Na-22; run 3 \N{EM DASH} left\n2025;3\n\n" + text,
    "quotes": cells(lambda row: [f'"{cell}"' for cell in row]),
    "trailing separator": cells(lambda row: [*row, ""]),
    "index column": cells(lambda row: ["" if row[0] == "BOARD" else "1", *row]),
    "other order": cells(lambda row: [row[2], row[1], row[0], *row[3:]]),
    "repeated header": lambda text: text.replace("\n0", f"\n{text.split()[0]}\n0"),
}


@pytest.mark.parametrize("size", [30, 10**6])
@pytest.mark.parametrize(("text", "hits"), [(CLEAN, HITS), (WAVEFORMS, SAMPLED)], ids=["", "w"])
@pytest.mark.parametrize("how", SAVED)
def test_csv_gives_the_same_hits_however_it_was_saved(tmp_path, how, text, hits, size):
    read = chunks(compass(tmp_path, SAVED[how](text)), size)
    assert (rows_of(read), damage(read)) == (hits, [])


def test_calibrated_energies_may_have_a_decimal_comma(tmp_path):
    read = chunks(compass(tmp_path, "TIMETAG;CALIB_ENERGY\n1;2.5\n2;3,5\n3;-1e2\n"))
    assert [row["calib_energy"] for row in rows_of(read)] == [2.5, 3.5, -100]


def test_continuation_files_take_the_columns_of_the_first(tmp_path):
    parts = [f"{HEADER}\n{LINES[0]}", *LINES[1:]]
    assert rows_of(chunks(compass(tmp_path, *parts))) == HITS


def test_a_continuation_file_that_starts_with_zeros_is_still_text(tmp_path):
    read = chunks(compass(tmp_path, HEADER, "\0" * 50 + "\n" + "\n".join(LINES)))
    assert (rows_of(read), len(damage(read))) == (HITS, 1)


def test_a_file_without_header_needs_its_columns(tmp_path):
    with pytest.raises(ConfigError, match="no header"):
        compass(tmp_path, LINES[0]).template()
    assert rows_of(chunks(compass(tmp_path, columns=HEADER.split(";")))) == HITS[:1]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (["time.start=2025\n"], "not a CoMPASS file"),
        ([CLEAN.encode("utf-16")], "UTF-8"),
        ([CLEAN, WAVEFORMS], "run_1.CSV: .*columns"),
        (["TIMETAG;ENERGY\n60.508.999;5\n"], "TIMETAG is '60.508.999'"),
        (["TIMETAG;ENERGY;energy\n"], "ENERGY.*twice"),
        ([binary(HITS)], "`columns`"),
    ],
)
def test_what_cannot_be_read_is_refused_before_the_run(tmp_path, contents, message):
    with pytest.raises(ConfigError, match=message):
        compass(tmp_path, *contents).template()


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("0;4;1.43E+13;1;1;0x0", "TIMETAG is '1.43E+13'"),
        ("0;4;5;;1;0x0", "ENERGY is ''"),
        ("0;4;5;70000;1;0x0", "out of range"),
        ("0;4;5", "3 of 6 columns"),
        ("0;4;5;0;0;0x80000", "the board reports"),
    ],
)
def test_a_bad_line_alone_is_set_aside(tmp_path, line, reason):
    before = "\n".join([HEADER, *LINES[:3], ""])
    read = chunks(compass(tmp_path, before + "\n".join([line, *LINES[3:]])))
    (found,) = damage(read)
    assert (rows_of(read), found.raw) == (HITS, f"{line}\n".encode())
    assert f"byte {len(before)}: " in found.detail and reason in found.detail


def test_the_boards_own_marks_are_no_hits(tmp_path):
    read = chunks(compass(tmp_path, CLEAN + "0;4;5;0;0;0xa\n"))
    assert (rows_of(read), damage(read)) == (HITS, [])


@pytest.mark.parametrize("size", [5, 10**6])
@pytest.mark.parametrize(("header", "hits"), [(b"\xe5\xca", HITS), (b"\xed\xca", SAMPLED)])
def test_binary_files_give_the_same_hits_as_csv(tmp_path, header, hits, size):
    parts = header + binary(hits[:4]), binary(hits[4:8]), header + binary(hits[8:])
    read = chunks(compass(tmp_path, *parts), size)
    assert (rows_of(read), damage(read)) == (hits, [])


def test_binary_marks_are_passed_over_and_faults_set_aside(tmp_path):
    mark, fault = (SAMPLED[0] | {"flags": flags} for flags in (0x8, 0x100000))
    read = chunks(compass(tmp_path, b"\xed\xca" + binary([mark, fault, *SAMPLED])))
    assert (rows_of(read), [piece.raw for piece in damage(read)]) == (SAMPLED, [binary([fault])])


def test_binary_files_of_version_1_are_read_by_their_columns(tmp_path):
    reader = compass(tmp_path, binary(SAMPLED, code=False), columns=[*HEADER.split(";"), "samples"])
    assert [row | {"probe_code": 1} for row in rows_of(chunks(reader))] == SAMPLED


@pytest.mark.parametrize("junk", [b"\xff" * 7, bytes(100)])
@pytest.mark.parametrize(("header", "hits"), [(b"\xe5\xca", HITS), (b"\xed\xca", SAMPLED)])
def test_binary_records_are_found_again_after_damage(tmp_path, header, hits, junk):
    read = chunks(compass(tmp_path, header + binary(hits[:5]) + junk + binary(hits[5:])[:-3]), 64)
    assert rows_of(read)[:5] == hits[:5] and rows_of(read)[5:] == hits[5:-1]
    assert b"".join(piece.raw for piece in damage(read)) == junk + binary(hits[-1:])[:-3]


def test_real_files_give_their_values(samples):
    for name, values in json.loads((samples / "compass/expected.json").read_text())[
        "files"
    ].items():
        read = chunks(source("time", samples, format="compass", url=f"compass/na22/{name}"), 10**6)
        times, energy = keys(read), sum(chunk.rows.data["energy"].sum() for chunk in read)
        assert (len(times), times[0], times[-1], energy) == tuple(
            values[key] for key in ("hits", "first_ps", "last_ps", "energy_sum")
        )


def test_real_waveforms_are_read_across_files(samples):
    paths = sorted((samples / "compass/waveforms").iterdir(), key=lambda path: len(path.name))
    lines = [line.split(";") for path in paths for line in path.read_text().split()][1:]
    rows = rows_of(chunks(source("time", samples, format="compass", url="compass/waveforms/*")))
    assert [(row["key"], row["samples"]) for row in rows] == [
        (int(line[2]), list(map(int, line[7:]))) for line in lines
    ]


_FILES = [CLEAN.encode(), WAVEFORMS.encode(), b"TIMETAG,CALIB_ENERGY\n" + b"1,2.5\n" * 9]
_FILES += [b"\xe5\xca" + binary(HITS), b"\xed\xca" + binary(SAMPLED)]


@pytest.mark.timeout(1200)
@given(mangled(st.sampled_from(_FILES)), st.integers(1, 4).map(lambda n: 5**n))
def test_fuzz_compass_gives_the_same_rows_at_any_size(content, size):
    reader = source("time", format="compass", url="unused")
    assert str(decode_all(reader, content, size)[0]) == str(decode_all(reader, content, 10**6)[0])


@given(st.lists(st.text('0123456789xXe.,;+-" \tnaif', max_size=22), min_size=3, max_size=3))
def test_fuzz_a_line_reads_the_same_beside_a_bad_one(values):
    reader = source("time", format="compass", url="unused")
    text = f"TIMETAG;ENERGY;CALIB_ENERGY\n{';'.join(values)}\n".encode()
    assert str(decode_all(reader, text, 999)[0]) == str(decode_all(reader, text + b"?\n", 999)[0])


def test_a_pipe_is_not_read_on_from_an_unknown_place(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    chunk = source("time", tmp_path, format="compass", url="pipe").open({"state": None}).read(100)
    assert chunk.last and "middle of a record" in chunk.gaps[0]


def flagged_run(folder, *files, **tables):
    """Each file is a list of channel, time and flags, and is a source. ENERGY counts the lines."""
    for i, lines in enumerate(files):
        text = (
            f"0;{channel};{time};{n};0;{flags:#x}" for n, (channel, time, flags) in enumerate(lines)
        )
        (folder / f"{i}.csv").write_text("\n".join([HEADER, *text, ""]))
    sources = {
        f"s{i}": {"format": "compass", "url": f"{folder}/{i}.csv"} for i in range(len(files))
    }
    events = {
        "unfolders": {"events": {"use": "gap", "gap": "100 ns"}},
        "outputs": {"events": {"format": "arrow"}},
    }
    return daqmill.run({"output": folder, "build": {"by": "time"}, "sources": sources} | events)


@pytest.mark.parametrize("count", [3, 1000])
def test_hits_before_and_after_a_marked_reset_never_share_an_event(tmp_path, count):
    hits = [
        (channel, 10**9 * n + channel, 0x4000) for n in range(1, count + 1) for channel in (0, 1)
    ]
    marks = [(0, 0, 0xC), (1, 0, 0xC)]
    run = flagged_run(tmp_path, [*marks, *hits, *marks, *hits])
    lines = [*range(2, 2 + 2 * count, 2), *range(4 + 2 * count, 4 + 4 * count, 2)]
    assert run.events.hits.energy.tolist() == [[line, line + 1] for line in lines]
    [outage] = run.summary["sources"]["s0"]["outages"]
    assert (run.summary["status"], outage["cause"]) == ("degraded", "reset")


def test_a_reset_that_each_channel_marks_before_its_first_hit_is_no_outage(tmp_path):
    lines = [
        line for ch in (0, 1) for line in [(ch, 0, 0xC), (ch, 10**6, 0x4000), (ch, 10**7, 0x4000)]
    ]
    run = flagged_run(tmp_path, lines)
    assert (run.summary["status"], run.events.hits.channel.tolist()) == ("complete", [[0, 1]] * 2)


@pytest.mark.parametrize("size", [1, 60, 10**6])
def test_binary_records_mark_a_reset_wherever_reads_end(tmp_path, size):
    mark = HITS[0] | {"key": 0, "flags": 0xC}
    read = chunks(compass(tmp_path, b"\xe5\xca" + binary([*HITS, mark, *HITS])), size)
    before = np.cumsum([0, *(len(chunk.rows) for chunk in read)])
    assert [at + row for at, chunk in zip(before, read, strict=False) for row in chunk.resets] == [
        12
    ]
    assert rows_of(read) == HITS * 2


@pytest.mark.parametrize("flag", [0x10, 0x20, 0x40])
def test_flags_for_lost_triggers_are_an_outage(tmp_path, flag):
    run = flagged_run(
        tmp_path, [(0, 10**7 * n, 0x4000 | flag * (n % 10 == 0)) for n in range(1, 101)]
    )
    [outage] = run.summary["sources"]["s0"]["outages"]
    assert (outage["cause"], outage["count"], outage["first"], outage["last"]) == (
        "rows lost",
        10,
        10**8,
        10**9,
    )
    assert (run.summary["status"], run.summary["events"]) == ("degraded", 100)
