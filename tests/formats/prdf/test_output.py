import gzip
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import awkward as ak
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from daqmill.building.events import build_events
from daqmill.config.load import validate
from daqmill.data.batch import Batch, Table
from daqmill.errors import ConfigError, RunError
from daqmill.rows import END, START
from daqmill.runs.info import run_info
from daqmill.sources.decoder import Window
from tests.formats.prdf.test_source import PRDF, files, unpadded
from tests.formats.prdf_bytes import (
    ONCS,
    TIME,
    buffer,
    event,
    events_in,
    frame,
    frames_in,
    packet,
    subevent,
)
from tests.formats.raw_runs import build, fragments_of, payloads
from tests.sources.reading import decode_all, listed, mangled

PAIR = ("rcdaq_phenix.prdf", "rcdaq_phenix_src2.prdf")
ATP, TAP = 0x40000000, 0x90000000
needs_tools = pytest.mark.skipif(
    not (shutil.which("dlist") and shutil.which("ddump")),
    reason="sPHENIX's dlist and ddump are not on the PATH",
)


def real(samples, *names):
    return {
        f"s{i}": {"format": "prdf", "url": str(samples / "prdf" / name)}
        for i, name in enumerate(names)
    }


def made(folder, *contents):
    for i, content in enumerate(contents):
        (folder / f"{i}.prdf").write_bytes(content)
    return {
        f"s{i}": {"format": "prdf", "url": str(folder / f"{i}.prdf")} for i in range(len(contents))
    }


def tool(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def faulty_sources(folder):
    first = frame(packet(1, debug=[11, 12], error=[13] * 4), history=[0x10050000], error=[21] * 4)
    second = frame(packet(2, status=3), packet(3), source=9, status=4)
    left = buffer(event(1, first, second), event(2, frame(packet(1))))
    return made(folder, left, buffer(event(1, frame(error=[22] * 4, status=1)), order=">"))


def test_two_real_sources_give_the_packets_of_the_real_builder_in_one_frame(samples, tmp_path):
    _, paths = build(tmp_path, real(samples, *PAIR), "prdf")
    theirs = events_in(samples / "prdf/eventcombiner_phenix.prdf")
    for ours, other in zip(events_in(*paths), theirs, strict=True):
        [(header, packets, _, _)] = frames_in(ours)
        assert ours[1:8] == other[1:8] and header[6] == ours[2]
        assert packets == [word for each in frames_in(other) for word in each[1]]


def test_events_do_not_depend_on_slices_replicas_or_collections(samples, tmp_path):
    (tmp_path / "again.prdf").symlink_to(samples / "prdf" / PAIR[0])
    sources = real(samples, *PAIR, tmp_path / "again.prdf")
    _, whole = build(tmp_path, sources, "prdf")
    sources["s1"]["collection"] = "others"
    _, parts = build(tmp_path, sources, "prdf", "4 kB", {"replicas": {"atp": 2}}, max_size="50 kB")
    assert len(parts) > 1 and events_in(*parts) == events_in(*whole)


@pytest.mark.parametrize("slice_size", ["4 MB", "1 kB"])
def test_an_event_without_packets_keeps_its_own_header_and_variant(tmp_path, slice_size):
    events = [event(n, *[subevent(1, range(200))] * (n % 3 == 2), run=n) for n in range(1, 40)]
    events[0][1], events[-1][1] = 9, 12
    events[9][4:6] = TIME + 9, 0xFFFFFFFF
    _, [path] = build(tmp_path, made(tmp_path, buffer(*events)), "prdf", slice_size)
    written = events_in(path)
    assert written[9][1:8] == events[9][1:8] and len(frames_in(written[9])) == 1
    assert written[:9] + written[10:] == events[:9] + events[10:]


def test_an_event_of_other_formats_alone_has_the_run_number_of_the_data(tmp_path):
    _, [lmd] = build(tmp_path, made(tmp_path, buffer(event(2, subevent(1)))), "lmd")
    sources = made(tmp_path, buffer(event(1, subevent(1)), event(3, subevent(1))))
    _, [path] = build(tmp_path, sources | {"b": {"format": "lmd", "url": str(lmd)}}, "prdf")
    assert [each[3] for each in events_in(path)] == [42, 42, 42]


def test_tags_are_compared_only_within_a_format(tmp_path):
    def sources(*types):
        events = ([event(n, subevent(1), type=t) for n, t in enumerate(ts, 1)] for ts in types)
        return made(tmp_path, *(buffer(*each) for each in events))

    _, [lmd] = build(tmp_path, sources([1, 1, 1]), "lmd")
    mixed = {"first": {"format": "lmd", "url": str(lmd)}} | sources([2, 3, 4], [2, 5, 4])
    events = build(tmp_path, mixed, "lmd")[0].arrays("table")
    assert (events.flags.to_list(), events.tag.to_list()) == ([[], ["mismatch"], []], [1, 1, 1])


@pytest.mark.parametrize("format", ["lmd", "hld"])
def test_gzipped_parts_hold_the_same_events(samples, tmp_path, format):
    run, _ = build(tmp_path, real(samples, *PAIR), format, "4 kB", compression="gzip")
    [path] = run.folder.glob(f"raw-*.{format}.gz")
    _, [plain] = build(tmp_path, real(samples, *PAIR), format)
    assert path.stat().st_size < len(gzip.decompress(path.read_bytes())) == plain.stat().st_size
    assert fragments_of(run.arrays("raw")) == fragments_of(run.arrays("table"))


def test_blocks_survive_and_the_history_has_each_stage_and_missing_source(tmp_path):
    _, paths = build(tmp_path, faulty_sources(tmp_path), "prdf")
    [(header, packets, history, errors)], [incomplete] = map(frames_in, events_in(*paths))
    assert packets == packet(1, debug=[11, 12], error=[13] * 4) + packet(2, status=3) + packet(3)
    assert errors == [21] * 4 + [22] * 4 and header[2] & 0xFFFF == 5
    assert history == [0x10050000, 0x10090004, 0x30000000, 0x10070001, 0x30010000, ATP, TAP]
    assert incomplete[2] == [0x10070000, 0x30000000, 0x30010001, ATP, TAP]


def test_the_history_has_a_mapper_if_events_pass_one_and_flags_a_repeat(tmp_path):
    (tmp_path / "a.py").write_text(
        "import daqmill\n@daqmill.factory\ndef ids(fragments):\n    return fragments.id\n"
    )
    tables = {"factories": {"ids": {"use": f"{tmp_path}/a.py:ids"}}}
    sources = made(tmp_path, buffer(*[event(1, subevent(1))] * 2))
    _, paths = build(tmp_path, sources, "prdf", tables=tables, variant="phenix")
    assert frames_in(events_in(*paths)[0])[0][2] == [0x30000000, ATP | 1, 0x70000000, TAP]


def test_error_blocks_too_long_for_one_frame_go_on_in_another(tmp_path):
    content = buffer(event(1, frame(packet(1), error=range(40_000))))
    _, paths = build(tmp_path, made(tmp_path, content, content), "prdf")
    frames = frames_in(events_in(*paths)[0])
    assert [word for each in frames for word in each[3]] == [*range(40_000)] * 2


def test_oncs_events_stay_as_they_are(samples, tmp_path):
    _, [path] = build(tmp_path, real(samples, "rcdaq_oncs.evt"), "prdf")
    assert events_in(path) == events_in(samples / "prdf/rcdaq_oncs.evt")
    assert np.fromfile(path, "<u4", 2)[1] == ONCS


def test_a_change_of_variant_and_back_keeps_items_formats_and_times(tmp_path):
    parts = [subevent(5 * n + width, range(n), width) for width in (1, 2, 4) for n in range(9)]
    original = event(1, *parts)
    _, [there] = build(tmp_path, made(tmp_path, buffer(original)), "prdf", variant="phenix")
    assert events_in(there)[0][3:6] == [42, TIME, 0xFFFFFFFF]
    _, [back] = build(tmp_path, made(tmp_path, there.read_bytes()), "prdf", variant="oncs")
    assert events_in(back) == [original]


@pytest.mark.parametrize("compression", [None, "zlib", "lzo", "bzip2"])
def test_fragments_of_other_formats_can_be_read_back(samples, tmp_path, compression):
    sources = {"go4": {"format": "lmd", "url": str(samples / "mbs/go4_test.lmd")}}
    run, _ = build(tmp_path, sources, "prdf", compression=compression)
    back, table = run.arrays("raw"), run.arrays("table")
    for column in "key", "kind", ("fragments", "id"), ("fragments", "words"):
        assert ak.array_equal(ak.ravel(back[column]), ak.ravel(table[column]), dtype_exact=False)


@pytest.mark.parametrize("format", ["prdf", "hld", "lmd"])
def test_sources_of_three_formats_go_to_each_of_them(samples, tmp_path, format):
    sources = real(samples, PAIR[0], "rcdaq_oncs.evt")
    for other in "hld", "lmd":
        _, [path] = build(tmp_path, real(samples, PAIR[1]), other)
        sources[other] = {"format": other, "url": str(path)}
    run, _ = build(tmp_path, sources, format)
    assert fragments_of(run.arrays("raw")) == fragments_of(run.arrays("table"))


def test_what_oncs_cannot_hold_is_refused(tmp_path):
    sources = made(tmp_path, buffer(event(1, frame(packet(70_000)))))
    with pytest.raises(RunError, match="id 70000"):
        build(tmp_path, sources, "prdf", variant="oncs")
    with pytest.raises(ConfigError, match=r"ONCS.*zlib"):
        build(tmp_path, sources, "prdf", variant="oncs", compression="zlib")


@needs_tools
@pytest.mark.parametrize(
    ("variant", "compression"),
    [("phenix", c) for c in (None, "zlib", "lzo", "bzip2")]
    + [("oncs", c) for c in (None, "lzo", "bzip2")],
)
def test_dlist_and_ddump_see_what_they_see_in_the_real_builders_file(
    samples, tmp_path, variant, compression
):
    def seen(path):
        listing = tool("dlist", "-i", "-t", "A", "-n", "0", path)
        events = re.findall(r"Event +(\d+) Run: +(\d+) .* type: +(\d+) .* (\d+)$", listing, re.M)
        values = tool("ddump", "-g", "-d", "-n", "0", "-p", "2001", path)
        values = [line.split() for line in values.splitlines() if "|" in line]
        return events, re.findall(r"^Packet +(\d{4})", listing, re.M), values

    _, [path] = build(
        tmp_path, real(samples, *PAIR), "prdf", variant=variant, compression=compression
    )
    ours, theirs = seen(path), seen(samples / "prdf/eventcombiner_phenix.prdf")
    assert ours == theirs and [len(part) for part in ours] == [202, 800, 1200]


@needs_tools
def test_ddump_shows_the_history_and_the_errors(tmp_path):
    _, [path] = build(tmp_path, faulty_sources(tmp_path), "prdf")
    text = tool("ddump", "-F", "-H", "-E", "-p", "2", path)
    history, errors = re.search("History Block:(.*)Error Block:(.*?)\n\n", text, re.S).groups()
    expected = frames_in(events_in(path)[0])[0]
    for block, words in (history, expected[2]), (errors, expected[3]):
        lines = re.findall(r"\|(.*)", block)
        assert [int(word, 16) for word in " ".join(lines).split()] == words


@given(mangled(files(st.none()).map(unpadded)), st.sampled_from([None, "phenix"]))
def test_fuzz_whatever_was_read_can_be_written_and_read_again(data, variant):
    tables = {"build": {"by": "number"}, "sources": {"a": {"format": "prdf", "url": "x"}}}
    config = validate(tables | {"outputs": {"b": {"format": "prdf", "variant": variant}}}, Path())
    rows = PRDF.decode(Window(np.frombuffer(data + b"\0", np.uint8), 0, True), None).rows
    rows = rows[np.lexsort((rows.data["kind"], rows.key))]
    table, _ = build_events({"fragments": [(0, rows)]}, np.zeros(1, np.uint8), ["prdf"], 0, 2**32)
    encoder = config.outputs["b"].encoder(["fragments"], run_info(config, 1, Path(), TIME))
    back, flaws = decode_all(PRDF, b"".join(encoder.encode(table)), 10**6)
    assert not flaws
    assert list(filter(None, payloads(back))) == list(filter(None, payloads(listed(rows))))


@pytest.mark.parametrize("slices", [[[5, 6], [7], [8, 9]], [[], [5, 6], [7, 8, 9], []]])
def test_several_taps_write_one_begin_and_one_end_around_the_events_of_all(tmp_path, slices):
    tables = {"sources": {"a": {"format": "simulator"}}, "outputs": {"raw": {"format": "prdf"}}}
    config = validate(tables | {"build": {"by": "number"}}, tmp_path)
    run = replace(run_info(config, 1, tmp_path, 0), controlled=True, taps=2)
    sinks = [config.outputs["raw"].open(f"raw.{tap}", [], run, None) for tap in range(2)]
    start = START
    for place, numbers in enumerate(slices, 1):
        last = place == len(slices)
        end = END if last else numbers[-1] + 1 if numbers else 5
        table = Table.of(np.array(numbers, np.int64), 1)
        sink = sinks[place % 2]
        sink.write(sink.prepare(Batch(1, start, end, {"event": table}, last=last)))
        start = end
    for sink in sinks:
        sink.finish()
        sink.sync()
        sink.settle()
        sink.close()
    found = [(words[2], words[1]) for words in events_in(*tmp_path.glob("raw.*.prdf"))]
    assert sorted(found) == [(4, 9), *((number, 1) for number in range(5, 10)), (10, 12)]


def test_a_rejected_event_is_no_physics_and_keeps_its_type_beside_another_format(tmp_path):
    types = [1, *[7] * 200, 1]
    events = [event(n, frame(packet(1)), type=type) for n, type in enumerate(types, 1)]
    (tmp_path / "a.prdf").write_bytes(buffer(*events))
    other = {"format": "simulator", "events": 1, "role": "optional"}
    sources = {"a": {"format": "prdf", "url": str(tmp_path / "a.prdf")}, "b": other}
    run, paths = build(tmp_path, sources, "prdf")
    assert run.arrays("table").kind.to_list() == ["physics", *["other"] * 200, "physics"]
    assert [(words[2], words[1]) for words in events_in(*paths)] == list(enumerate(types, 1))
    assert run.summary["status"] == "complete"
