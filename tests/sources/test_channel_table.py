from fractions import Fraction

import awkward as ak
import numpy as np
import pytest

import daqmill
from daqmill.config.load import validate
from daqmill.errors import ConfigError
from daqmill.launch.check import preflight
from daqmill.modules.placement import own_module
from daqmill.rows import Rows
from daqmill.services.seb.reader import SourceReader
from daqmill.services.seb.reads import DecisionsSinceRead
from daqmill.services.seb.sorter import ChunkPipeline, ReceivedChunk
from daqmill.sources.channels.file import ChannelFile
from daqmill.sources.channels.table import UNLISTED, ChannelFinder
from daqmill.sources.source import Chunk
from daqmill.wire import codec
from daqmill.wire.messages_pb2 import Anchor

HIT = np.dtype([("time", "<u8"), ("board", "u1"), ("channel", "u1"), ("energy", "<u2")])
FIELDS = {"time": "u8", "board": "u1", "channel": "u1", "energy": "u2"}
TABLE = """\
board,channel,time_offset,enabled,detector,gain,kind,note
0,0,0,yes,7,0.5,Ge,
0,1,-12.5 ns,yes,7,1.25,Ge,new cable
1,0,30 us,yes,8,2,BGO,
1,1,,no,,,,noisy
"""
OFFSETS = np.array([0, -12_500, 30_000_000])


def tables(folder, text=TABLE, count=6000, **keys):
    """A configuration, and its hits. Each has its own number as its energy."""
    rng, hits = np.random.default_rng(1), np.zeros(count, HIT)
    hits["time"], hits["energy"] = np.cumsum(rng.integers(1, 30, count)), np.arange(count)
    hits["board"], hits["channel"] = divmod(rng.integers(0, 5, count), 2)
    hits.tofile(folder / "a.bin")
    (folder / "map.csv").write_text(text)
    source = {"format": "records", "url": str(folder / "a.bin"), "tick": "1 ns", "fields": FIELDS}
    source |= {"channels": str(folder / "map.csv")} | keys
    return {"output": str(folder), "build": {"by": "time"}, "sources": {"a": source}}, hits


def expected(hits):
    """The times and numbers of the hits that are built, in order; and each hit's cable."""
    cable = 2 * hits["board"] + hits["channel"]
    kept = np.flatnonzero(cable < 3)
    time = hits["time"][kept].astype(np.int64) * 1000 + OFFSETS[cable[kept]]
    order = np.argsort(time, kind="stable")
    return time[order], kept[order], cable


def test_more_unlisted_hits_than_the_buffer_holds_are_all_set_aside(tmp_path):
    config, hits = tables(tmp_path, count=60_000, buffer="200 kB")
    hits["board"] = np.where(np.arange(len(hits)) < 1000, 0, 9)
    hits.tofile(tmp_path / "a.bin")
    summary = daqmill.run(config | {"build": {"by": "time", "timeslice": "1 us"}}).summary
    assert (summary["status"], summary["sources"]["a"]["set_aside"]) == ("degraded", 59_000)


def test_a_run_shifts_switches_off_sets_aside_and_calibrates(tmp_path):
    config, hits = tables(tmp_path, buffer="400 kB")
    config["build"] |= {"timeslice": "1 us", "slice_size": "8 kB"}
    config["factories"] = {
        "calibrated": {"use": "linear", "gain": "gain", "offset": "detector", "level": "timeslice"}
    }
    config["outputs"] = {"all": {"format": "root", "level": "timeslice"}}
    run, (time, numbers, cable) = daqmill.run(config), expected(hits)
    built, source = ak.flatten(run.events.hits), run.summary["sources"]["a"]
    assert np.array_equal(built.time, time) and np.array_equal(built.energy, numbers)
    assert built.kind.tolist() == np.array(["Ge", "Ge", "BGO"])[cable[numbers]].tolist()
    assert built.fields[-3:] == ["detector", "gain", "kind"]
    gain, detector = np.array([[0.5, 1.25, 2], [7, 7, 8]])[:, cable[numbers]]
    assert np.array_equal(ak.flatten(run.events.calibrated.energy), numbers * gain + detector)
    assert (source["switched_off"], source["unlisted"]) == tuple(np.bincount(cable)[3:])
    assert np.array_equal(
        run.aside_arrays("unlisted_channel", "a").energy, np.flatnonzero(cable == 4)
    )
    [reason] = run.summary["reasons"]
    assert reason.endswith("board 2 channel 0")


def test_sources_of_a_collection_each_get_the_columns_of_their_own_table(tmp_path):
    sources = {}
    for name, gain in ("a", "2"), ("b", "0.5"):
        rows = "".join(f"{channel},{gain},{channel != 5}\n" for channel in range(64))
        (tmp_path / f"{name}.csv").write_text(f"channel,gain,enabled\n{rows}")
        sources[name] = {"format": "simulator", "events": 500, "channels": f"{tmp_path}/{name}.csv"}
    config = {"output": str(tmp_path), "build": {"by": "time"}, "sources": sources}
    run = daqmill.run(config | {"outputs": {"all": {"format": "arrow", "level": "timeslice"}}})
    hits = ak.flatten(run.events.hits)
    assert run.summary["status"] == "complete" and 5 not in hits.channel.tolist()
    assert np.array_equal(hits.gain, np.where(hits.source == 0, 2, 0.5))
    sources["b"]["channels"] = 64
    with pytest.raises(ConfigError, match="gain from a channel table"):
        preflight.check(validate(config, tmp_path))


@pytest.mark.parametrize("size", [7, 500])
def test_offsets_make_no_row_late_however_the_source_is_read_and_restarted(tmp_path, size):
    config, hits = tables(tmp_path, count=3000, disorder="0 ns")
    config, (time, numbers, _) = validate(config, tmp_path), expected(hits)
    table, saved, blocks, watermark = config.sources["a"].read_channel_table(), None, [], -(10**19)
    for first in range(0, len(hits), size):
        sorter, part = ChunkPipeline(config, "a", 0, saved, table), hits[first : first + size]
        if not saved:
            sorter.start(None, 0, Fraction(1))
        rows = Rows(part["time"].astype(np.int64), part[["board", "channel", "energy"]])
        step = sorter.feed(ReceivedChunk(Chunk(rows, first, first + size >= len(hits))))
        assert all(block.key[0] >= watermark for block in step.blocks)
        saved, watermark = codec.decode(codec.encode(step.checkpoint)), step.watermark
        blocks += step.blocks
    key = np.concatenate([block.key for block in blocks])
    order = np.argsort(key, kind="stable")
    assert np.array_equal(key[order], time)
    assert np.array_equal(
        np.concatenate([block.data["energy"] for block in blocks])[order], numbers
    )


def test_a_restarted_seb_keeps_the_table_with_which_its_run_began(tmp_path):
    config, gains = validate(tables(tmp_path)[0], tmp_path), []
    for run in (1, 1, 2):
        reader = SourceReader(config, "a", run, 0)
        reader.read(DecisionsSinceRead(Anchor(source="a", key=0), 0))
        gains.append(reader.template.channel_columns.gain[0])
        reader.close(False)
        (tmp_path / "map.csv").write_text(TABLE.replace("0.5", "0.75"))
    assert gains == [0.5, 0.5, 0.75]


@pytest.mark.parametrize("spread", [1, 10**11])
def test_each_hit_finds_its_channel(spread):
    rng = np.random.default_rng(1)
    listed = rng.permutation(np.unique(rng.integers(-4, 5, (60, 3)), axis=0)) * spread
    asked = rng.integers(-6, 7, (3000, 3)) * spread
    found = ChannelFinder(dict(zip("abc", listed.T, strict=True))).find(
        asked.view([(n, "i8") for n in "abc"])[:, 0]
    )
    places = {tuple(each): at for at, each in enumerate(listed.tolist())}
    assert found.tolist() == [places.get(tuple(each), UNLISTED) for each in asked.tolist()]


def opened(folder, text, by_time=True, encoding="utf-8"):
    (folder / "map.csv").write_bytes(text.encode(encoding))
    template = Rows(np.empty(0, np.int64), np.empty(0, [("channel", "u1"), ("height", "f4")]))
    return ChannelFile(folder / "map.csv", template, by_time)


SPELLINGS = [
    "channel,time_offset,gain\n3,-12.5 ns,0.25\n4,1 us,2",
    'Lab 2\r\n\r\nChannel;"Time offset [µs]";Gain (keV/ch);Note\r\n'
    '3;-0,0125;0,25;"a\r\nb"\r\n;;\r\n4,0;1;2\r\n',
    "gain\ttime_offset_ps\tchannel\n# Ge\n.25\t-12500\t3\n2\t1e6\t4\n",
    "channel;time_offset (ns);gain\n;-;-\n3;-12.5 ns;0,25\n4;1000;2\n",
    "channel,time_offset,gain,spare\n,ns,keV/ch,\n3,-12.5,0.25,\n4,1000,2,\n",
]


@pytest.mark.parametrize("text", SPELLINGS)
def test_a_table_is_read_and_rewritten_as_a_spreadsheet_saves_it(tmp_path, text):
    file = opened(tmp_path, text, encoding="cp1252")
    assert file.table.time_offset.tolist() == [-12_500, 10**6]
    file.write_offsets({0: 1230})
    assert (tmp_path / "map.csv.old").read_bytes() == text.encode("cp1252")
    table = opened(tmp_path, (tmp_path / "map.csv").read_text()).table
    assert (table.channels["channel"].tolist(), table.time_offset.tolist()) == (
        [3, 4],
        [1230, 10**6],
    )
    assert table.columns.tolist() == [{"gain": 0.25}, {"gain": 2}]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("ch,gain\n1,2\n", "no header names a column 'channel'"),
        ("channel,gain\n", "lists no channel"),
        ("channel,gain\n1,2\n2,2\n1,3\n", "lines 2 and 4 both list channel 1"),
        ("channel,gain\n1,2\n256,2\n", "line 3: '256'.*0 to 255"),
        ("channel,gain\n1,2\n,2\n", "line 3: '' in column channel"),
        ("channel,gain\n1,2\n2,\n", "line 3: '' in column gain"),
        ("channel,gain\n1,2\n2,0.5l\n", "line 3: '0.5l' is not a number"),
        ("channel;gain\n1;1,250\n", "line 2: '1,250' is ambiguous; write"),
        ("channel,height\n1,2\n", "field 'height' already"),
        ("channel,time_offset\n1,2\n", "line 2: '2'.*no unit"),
        ("channel,time_offset\n1,2 ticks\n", "line 2: '2 ticks'.*not a time"),
        ("channel,time_offset (ticks)\n1,2\n", "ticks.*not a time"),
        ("channel,time_offset\n1,2 s\n", "limit of 1 s"),
        ("channel,time_ofset\n1,2 ns\n", "did you mean 'time_offset'"),
        ("channel,disabled\n1,yes\n", "did you mean 'enabled'"),
        ("channel,enabled\n1,yes\n2,\n", "line 3.*neither yes nor no"),
    ],
)
def test_a_table_that_would_need_a_guess_is_refused(tmp_path, text, cause):
    with pytest.raises(ConfigError, match=cause):
        opened(tmp_path, text)


def test_what_cannot_use_a_table_is_refused_before_the_run(tmp_path):
    with pytest.raises(ConfigError, match="time_offset applies only"):
        opened(tmp_path, SPELLINGS[0], by_time=False)
    config = tables(tmp_path)[0] | {"outputs": {"all": {"format": "arrow", "level": "timeslice"}}}
    config["factories"] = {"c": {"use": "linear", "gain": "gian", "level": "timeslice"}}
    with pytest.raises(ConfigError, match=r"factories.c.gain: .*'gian'.*'gain'"):
        preflight.check(validate(config, tmp_path))
    fragments = {"format": "simulator", "channels": "map.csv"}
    with pytest.raises(ConfigError, match="needs hits"):
        preflight.check(
            validate({"build": {"by": "number"}, "sources": {"a": fragments}}, tmp_path)
        )


@pytest.mark.parametrize(("value", "is_table"), [("Map.CSV", True), (16, False), ("0-15", False)])
def test_a_module_keeps_a_parameter_that_is_called_channels(tmp_path, value, is_table):
    source = {"format": "module", "use": "m.py:m", "fields": FIELDS, "channels": value}
    config = validate({"build": {"by": "time"}, "sources": {"a": source}}, tmp_path)
    assert config.sources["a"].channel_table == (tmp_path / value if is_table else None)
    assert own_module(config, "a")[1].model_extra == ({} if is_table else {"channels": value})
