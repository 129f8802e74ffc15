import re
from fractions import Fraction

import pytest

from daqmill.components.plan import compile_plan
from daqmill.config.load import load
from daqmill.errors import ConfigError

TABLES = {
    "build": {"by": "time"},
    "sources": {"a": {"format": "records", "url": "a", "fields": {"time": "<u8"}, "tick": "1 ns"}},
    "factories": {"f": {"use": "linear", "level": "timeslice"}},
}


@pytest.mark.parametrize(("cores", "megabytes"), [(1, 64), (4, 64), (7, 50), (64, 32)])
def test_default_slices_shrink_with_more_cores_but_the_sort_window_stays(
    monkeypatch, cores, megabytes
):
    monkeypatch.setattr("daqmill.config.schema.usable_cores", lambda: cores)
    config = load(TABLES)
    assert (config.slice_size, config.sort_window("a")) == (megabytes * 10**6, 128 * 10**6)


@pytest.mark.parametrize(
    ("text", "picoseconds"),
    [("125 MHz", 8000), ("62.4mhz", Fraction(10**7, 624)), ("1/512 ns", Fraction(1000, 512))],
)
def test_a_tick_is_a_time_or_a_frequency(text, picoseconds):
    assert load(TABLES, [f"sources.a.tick={text}"]).sources["a"].tick == picoseconds


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("sources.a.tick=0 Hz", "sources.a.tick:"),
        ("sources.a.offset=0.2", "sources.a.offset: 0.2"),
        ("sources.a.format=root", 'format = "run"'),
        ("factories.f.gain={left=1}", "factories.f.gain.left:"),
        ("partition=-x", "partition: '-x'"),
    ],
)
def test_a_wrong_value_is_refused_by_its_key(setting, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        compile_plan(load(TABLES, [setting]))


@pytest.mark.parametrize("content", [b"BOARD;CHANNEL", b"\xff\xfe\x80"])
def test_a_data_file_in_place_of_a_configuration_is_sent_to_init(tmp_path, content):
    (tmp_path / "data.csv").write_bytes(content)
    with pytest.raises(ConfigError, match="daqmill init"):
        load(tmp_path / "data.csv")
