import struct
from datetime import UTC, datetime
from pathlib import Path

import pytest

import daqmill
from daqmill.config.clocks import check_clocks, utc_origin
from daqmill.config.load import validate
from daqmill.errors import ConfigError
from daqmill.units import SECOND
from tests.sources.reading import chunks, keys

COMPASS = {"format": "compass", "url": "a.csv"}
RECORDS = {"format": "records", "url": "a.bin", "fields": {"time": "u8"}, "tick": "1 ps"}
RABBIT = {"format": "lmd", "url": "a.lmd"}
NOON = datetime(2025, 3, 18, 12, tzinfo=UTC)


def configured(*sources, folder=Path(), by="time"):
    tables = {f"s{i}": source for i, source in enumerate(sources)}
    return validate({"build": {"by": by}, "sources": tables}, folder)


def test_offsets_bring_counters_to_the_earliest_origin():
    late = {"Origin": "2025-03-18T13:00:02+01:00", "offset": "-5 ps"}
    config = configured(COMPASS | late, RECORDS | {"origin": NOON})
    assert [s.total_offset for s in config.sources.values()] == [2 * SECOND - 5, 0]
    assert utc_origin(config) == NOON
    assert config.model_dump(mode="json")["sources"]["s0"]["offset"] == "-5 ps"
    assert utc_origin(configured(COMPASS)) is None


def test_a_wall_clock_log_meets_a_counter_from_zero(tmp_path):
    (tmp_path / "a.bin").write_bytes(struct.pack("<Q", int(NOON.timestamp()) + 3))
    log = RECORDS | {"tick": "1 s", "epoch": "1970-01-01"}
    config = configured(log, COMPASS | {"origin": "2025-03-18 12:00:00.25Z"}, folder=tmp_path)
    check_clocks(config)
    source = config.sources["s0"]
    assert keys(chunks(source))[0] * source.tick + source.total_offset == 2.75 * SECOND


@pytest.mark.parametrize("sources", [(COMPASS, RABBIT), (RECORDS, COMPASS | {"origin": NOON})])
def test_different_origins_need_the_users_word(sources):
    with pytest.raises(ConfigError, match=r'sources\.s0\.origin: .* origin = "shared"'):
        check_clocks(configured(*sources))
    check_clocks(configured(sources[0] | {"origin": "shared"}, sources[1]))
    check_clocks(configured(COMPASS, COMPASS, RECORDS))


@pytest.mark.parametrize(
    ("origin", "by", "message"),
    [
        ("2025-03-18 12:00", "time", "with a zone"),
        ("03/04/2025", "time", "origin: 03/04/2025"),
        ("2026-01-01", "time", "100 days"),
        ("2025-03-18", "number", "origin.*by time"),
    ],
)
def test_an_unclear_origin_is_refused(origin, by, message):
    source = COMPASS if by == "time" else RABBIT
    with pytest.raises(ConfigError, match=message):
        configured(source | {"origin": origin}, source | {"origin": NOON}, by=by)


def test_a_run_shifts_each_hit_by_its_origin_and_its_offset(tmp_path):
    (tmp_path / "a.bin").write_bytes(struct.pack("<2Q", 100, 200))
    early = RECORDS | {"url": str(tmp_path / "a.bin"), "origin": NOON}
    late = early | {"origin": "2025-03-18T12:00:00.001Z", "offset": "-5 ps"}
    tables = {
        "output": str(tmp_path / "out"),
        "build": {"by": "time"},
        "sources": {"early": early, "late": late},
        "outputs": {"all": {"format": "arrow", "level": "timeslice"}},
    }
    (times,) = daqmill.run(tables).arrays().hits.time.to_list()
    assert times == [100, 200, 10**9 + 95, 10**9 + 195]


def test_a_clock_beside_one_that_starts_with_the_run_is_told_of_that_origin():
    unit = RECORDS | {"url": "tcp://unit:5000", "origin": "start"}
    with pytest.raises(ConfigError, match=r'^sources.s1.origin: .*origin = "start"'):
        check_clocks(configured(unit, COMPASS))


def test_records_with_only_trigger_numbers_are_told_to_follow():
    with pytest.raises(ConfigError, match=r"sources.s1.*`follows`"):
        configured(RECORDS, {"format": "records", "url": "b.bin", "fields": {"number": "u2"}})
