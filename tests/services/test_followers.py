"""Sources with trigger numbers alone get the times of their triggers."""

from itertools import pairwise

import awkward as ak
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import daqmill
from benchmarks.others import write_lmd
from daqmill.config.load import load
from daqmill.errors import ConfigError
from daqmill.launch.check import preflight
from daqmill.launch.check.offsets import offset_advice
from daqmill.rows import END, Rows
from daqmill.services.seb.numbering import AFTER_RESET, UNNUMBERED, TriggerNumbering, first_state
from daqmill.units import SECOND

NANOSECOND = 1000


def records(path, **columns):
    """A source of these columns, each given as its type and its values."""
    rows = np.zeros(len(next(iter(columns.values()))[1]), [(n, t) for n, (t, _) in columns.items()])
    for name, (_, values) in columns.items():
        rows[name] = np.asarray(values).astype(rows.dtype[name])
    rows.tofile(path)
    fields = {name: kind for name, (kind, _) in columns.items()}
    return {"format": "records", "url": str(path), "fields": fields}


def beam(directory, times, numbers, strips, number_type="<u4", **leader):
    tlu = records(directory / "tlu.bin", time=("<u8", times), number=(number_type, numbers))
    window = {"use": "window", "before": "1 us", "after": "1 us", "inputs": {"seed": "tlu"}}
    return {
        "output": directory / "out",
        "build": {"by": "time"},
        "sources": {
            "tlu": tlu | {"tick": "1 ns", "collection": "tlu"} | leader,
            "strips": strips | {"follows": "tlu", "collection": "strips"},
        },
        "unfolders": {"events": window},
        "outputs": {"events": {"format": "arrow"}},
    }


def strips_of(directory, numbers, number_type="<u4"):
    """Each row has its true trigger number as `adc`."""
    return records(directory / "strips.bin", number=(number_type, numbers), adc=("<u4", numbers))


@pytest.mark.parametrize(
    ("format", "output"), [("lmd", "arrow"), ("hld", "parquet"), ("prdf", "root")]
)
def test_a_raw_format_follows(tmp_path, format, output):
    simulator = {"format": "simulator", "events": 500, "size": "8 B", "max_size": "40 B"}
    taken = daqmill.run(
        {
            "output": tmp_path / "raw",
            "build": {"by": "number"},
            "sources": {"a": simulator, "b": simulator | {"id": 1}},
            "outputs": {"events": {"format": format}},
        }
    )
    strips, numbers = {"format": format, "url": f"{taken.folder}/*.{format}"}, np.arange(1, 501)
    tables = beam(tmp_path, numbers // 2 * 100, numbers, strips)
    run = daqmill.run(tables, settings={"outputs.events.format": output})
    assert (run.summary["status"], run.summary["warnings"]) == ("complete", [])
    assert run.events.strips.words.to_list() == taken.events.fragments.words.to_list()
    assert run.events.tlu.number.to_list() == numbers[:, None].tolist()
    assert ak.all(run.events.strips.time == run.events.key)


@pytest.mark.parametrize(("leader", "follower"), [("<u2", "<u4"), ("<u4", "<u2"), ("<u2", "<u2")])
def test_numbers_wrap_on_either_side(tmp_path, leader, follower):
    numbers = np.arange(200_000, 400_000)
    strips = strips_of(tmp_path, numbers.repeat(2), follower)
    run = daqmill.run(beam(tmp_path, numbers * 700, numbers, strips, leader))
    assert run.summary["status"] == "complete"
    assert np.array_equal(ak.to_numpy(run.events.strips.adc), numbers.repeat(2).reshape(-1, 2))


def test_a_follower_has_its_own_outages_in_trigger_numbers(tmp_path):
    numbers = np.arange(1, 1001)
    strips = strips_of(tmp_path, np.r_[1:7, 8:300, 400:901])
    run = daqmill.run(
        beam(tmp_path, numbers * 300, numbers, strips), settings=["build.timeslice=5us"]
    )
    source = run.summary["sources"]["strips"]
    outages = [(each["cause"], each["first"], each["last"]) for each in source["outages"]]
    assert outages == [("silent", 300, 399), ("ended early", 901, 1000)]
    assert (run.summary["status"], source["missing"], source["live_share"]) == (
        "degraded",
        201,
        0.8,
    )
    lacking = run.events[ak.num(run.events.missing) > 0]
    assert ak.flatten(lacking.tlu.number).to_list() == np.r_[7, 300:400, 901:1001].tolist()


def test_rows_without_a_trigger_are_kept_or_counted_however_many_they_are(tmp_path):
    numbers = np.r_[5:100, 101:200, 50_000:50_100]
    strips = strips_of(tmp_path, np.arange(1, 90_000))
    for buffer, kept in ("32 MB", True), ("64 kB", False):
        run = daqmill.run(beam(tmp_path, numbers * 300, numbers, strips | {"buffer": buffer}))
        source = run.summary["sources"]["strips"]
        assert run.events.strips.adc.to_list() == numbers[:, None].tolist()
        assert (run.summary["status"], source["built"]) == ("degraded", len(numbers))
        orphans = 89_999 - len(numbers)
        assert source["without_trigger"] == source["set_aside"] + source["unclaimed"] == orphans
        assert (len(run.aside_arrays("no_trigger", "strips")) == orphans) == kept


def test_a_trigger_with_a_wild_number_gets_nothing_and_harms_no_other(tmp_path):
    numbers = np.arange(1, 101)
    given = np.where(numbers == 40, 72, numbers)
    run = daqmill.run(beam(tmp_path, numbers * 300, given, strips_of(tmp_path, numbers)))
    assert run.events.strips.adc.to_list() == [[n] * (n != 40) for n in range(1, 101)]
    assert run.events.missing.to_list() == [["strips"] * (n == 40) for n in range(1, 101)]
    assert run.summary["sources"]["tlu"]["unnumbered"] == 1


def test_a_repeated_readout_is_kept_and_flagged(tmp_path):
    numbers = np.arange(1, 101)
    write_lmd(tmp_path / "a.lmd", 0, np.sort(np.append(numbers, 50)), 2)
    strips = {"format": "lmd", "url": str(tmp_path / "a.lmd")}
    run = daqmill.run(beam(tmp_path, numbers * 300, numbers, strips))
    assert run.events.flags.to_list() == [["repeated"] * (n == 50) for n in range(1, 101)]
    assert (len(run.events.strips[49]), run.summary["status"]) == (2, "degraded")


def test_any_unfolder_names_a_follower_that_its_trigger_lacks(tmp_path):
    numbers = np.arange(1, 11)
    tables = beam(tmp_path, numbers * 3000, numbers, strips_of(tmp_path, np.delete(numbers, 4)))
    plane = records(tmp_path / "plane.bin", time=("<u8", numbers * 3000 - 20))
    tables["sources"]["plane"] = plane | {"tick": "1 ns"}
    run = daqmill.run(tables | {"unfolders": {"events": {"use": "gap", "gap": "100 ns"}}})
    assert run.events.missing.to_list() == [["strips"] * (n == 5) for n in range(1, 11)]


def test_the_offset_of_a_follower_is_found(tmp_path):
    numbers = np.arange(1, 101)
    tables = beam(tmp_path, numbers * 300, numbers, strips_of(tmp_path, numbers - 1))
    assert "sources.strips.offset = 1" in offset_advice(load(tables))[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sources.strips.follows": "tlx"}, r"sources\.strips\.follows: .*tlu"),
        ({"sources.strips.follows": "strips"}, r"sources\.strips\.follows"),
        ({"sources.strips.role": "level1"}, r"sources\.strips\.role"),
        ({"sources.strips.collection": "tlu"}, r"sources\.tlu: .*`collection`|own `collection`"),
        ({"sources.tlu.fields": {"time": "<u8", "count": "<u4"}}, r"follows: .*`number`"),
        ({"build.by": "number"}, r"sources\.strips: `follows`"),
        ({"outputs.events.format": "lmd"}, "by number"),
    ],
)
def test_what_cannot_follow_is_refused(tmp_path, settings, message):
    tables = beam(tmp_path, [1], [1], strips_of(tmp_path, [1]))
    with pytest.raises(ConfigError, match=message):
        preflight.check(load(tables, settings))


def numbered(raw, bits=16, cuts=(), apart=NANOSECOND):
    numbering, found = TriggerNumbering(bits, first_state()), []
    rows = Rows(np.arange(len(raw)) * apart, np.array([(n,) for n in raw], [("number", "u8")]))
    edges = [0, *sorted(cuts), len(raw)]
    for start, stop in pairwise(edges):
        found += numbering.feed([rows[start:stop]], stop * apart).rows.number.tolist()
    return found + numbering.feed([], END).rows.number.tolist()


@pytest.mark.parametrize(
    ("raw", "right"),
    [
        ([65534, 65535, 0, 2], [65534, 65535, 65536, 65538]),
        ([9999, 1, 2], [UNNUMBERED, 1, 2]),
        ([1, 2, 2, 3], [1, 2, UNNUMBERED, 3]),
        ([1, 2, 9999, 4], [1, 2, UNNUMBERED, 4]),
        ([1, 2, 9999], [1, 2, UNNUMBERED]),
        ([1, 2, 9999, 10000], [1, 2, 9999, 10000]),
        ([500, 501, 0, 1, 502], [500, 501, *[AFTER_RESET] * 3]),
        ([60000, 60001, 0, 1], [60000, 60001, AFTER_RESET, AFTER_RESET]),
    ],
)
def test_a_leaders_numbers_are_believed_only_if_they_fit(raw, right):
    assert numbered(raw) == right


def test_a_jump_between_rare_triggers_is_believed_from_the_next_one():
    assert numbered([1, 2, 999, 1000], apart=5 * SECOND) == [1, 2, UNNUMBERED, 1000]


@given(st.lists(st.sampled_from([1, 1, 1, 0, 2, -1, 70, -70]), max_size=30), st.data())
def test_numbers_do_not_depend_on_where_reads_end(steps, data):
    raw = (np.cumsum([250, *steps]) % 256).tolist()
    cuts = data.draw(st.lists(st.integers(0, len(raw)), max_size=5))
    found = numbered(raw, 8, cuts)
    assert found == numbered(raw, 8)
    believed = [number for number in found if number >= 0]
    assert believed == sorted(set(believed))
