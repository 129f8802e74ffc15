import tracemalloc
from datetime import datetime

import numpy as np
import pytest

from daqmill.components.conditions.log import LogFile
from daqmill.config.components import Condition
from daqmill.errors import ConfigError

RUN_ORIGIN = datetime.fromisoformat("2025-03-18T13:00:00+01:00")


def opened(folder, run=None, live=False, **keys):
    section = Condition(url=folder / "log.csv", **keys)
    return LogFile(section, "time", run, "conditions.slow", live)


def contents(log):
    return (log.key / 10**12).tolist(), log.columns.to_pydict()


def read(folder, text, **keys):
    (folder / "log.csv").write_text(text)
    return contents(opened(folder, **keys).read())


ORIGIN = {"origin": datetime(2025, 3, 18, 13)}
RUN = {"run": RUN_ORIGIN}


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("time,hv\n0,1500.5\n60,1400\n", {}),
        ("time,hv\ns,V\n0,1500.5\n60,1400\n", {}),
        ("\ufeffHV log, hall A\n\nTime (s);HV [V];\r\n60;1400;\r\n;;\r\n0;1.500,5;\r\n", {}),
        ("# time hv\n0   1500.5\n# ramp\n60  1.4e3", {}),
        ('t\tHV\n0\t"1,500.5"\n1\t1400\n', {"column": "T", "tick": "1 min"}),
        ("time,hv\n2025-03-18T13:00:00,1500.5\n2025-03-18 13:01,1400\n", ORIGIN),
        ("time,hv\n3/18/2025 1:00 PM,1500.5\n3/18/2025 1:01:00 PM,1400\n", ORIGIN),
        ("time;hv\n18.03.2025 13:00:00;1500,5\n18.03.2025 13:01:00;1400\n", ORIGIN),
        ("time,hv\n1742302800,1500.5\n1742302860,1400\n", {"origin": "2025-03-18T13:00:00Z"}),
        ("Timestamp,hv\n1742299200,1500.5\n1742299260,1400\n", RUN),
        ("Time (ms),hv\n0,1500.5\n60000,1400\n", RUN),
        ("elapsed_ms,hv\n0,1500.5\n60000,1400\n", {}),
        ("time,hv\nminutes,V\n0,1500.5\n1,1400\n", {}),
        ("Time (cycles),hv\n0,1500.5\n2,1400\n", {"tick": "30 s"}),
        ("Date,18 March\nDate/Time,hv\n2025-03-18 13:00,1500.5\n2025-03-18 13:01,1400\n", RUN),
        ("Date;Time;hv\n18.03.2025;13:00:00,0;1500,5\n18.03.2025;13:01:00,0;1400\n", RUN),
        ("time,hv\n2025-03-18T12:00:00.000Z,1500.5\n2025-03-18T17:31+05:30,1400\n", RUN),
        ('"#","Date Time, GMT-04:00",hv\n1,3/18/25 8:00 AM,1500.5\n2,3/18/25 8:01 AM,1400', RUN),
        ("Time (UTC),hv\n18 Mar 2025 12:00 PM,1500.5\n18 Mar 2025 12:01 PM,1400\n", RUN),
        ("Tag;Uhr;hv\n18.03.25;13:00;1500,5\n18.03.25;13:01;1400\n", RUN | {"column": "Uhr"}),
        ("Date;Hour;hv\n18.03.2025;13:00;1500,5\n18.03.2025;13:01;1400\n", RUN),
        ("Day,Time,hv\n2025-03-18,13:00,1500.5\n2025-03-18,13:01,1400\n", RUN),
        ("time,hv\n-,V\n0,1500.5\n60,1400\n", {}),
        ("time,hv\n0,1500.5\n60,1400\nTotal,2900.5", {}),
        ("Date;Time;hv\n18.03.25;13:00;1500,5\n18.03.25;13:01;1400\nSumme;;2900,5\n", RUN),
        ("time;hv\n0;1500,5 V\n60;1400 V\n", {}),
        ("time,hv\n250318-1300,1500.5\n250318-1301,1400\n", RUN | {"date_format": "%y%m%d-%H%M"}),
    ],
)
def test_a_log_reads_the_same_however_it_was_saved(tmp_path, text, keys):
    assert read(tmp_path, text, **keys) == ([0, 60], {"hv": [1500.5, 1400]})


def test_a_log_keeps_text_and_marks_empty_readings(tmp_path):
    columns = read(tmp_path, "time,hv,state\n0,,ramping\n1,2,on\n")[1]
    assert np.isnan(columns["hv"][0])
    assert columns["state"] == ["ramping", "on"]


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        ("time,hv\n01/02/2025 13:00,1\n", ORIGIN, "line 2: .* day and month are ambiguous"),
        ("time;hv\n0;1,500\n", {}, "line 2: '1,500' is ambiguous; set decimal"),
        ("time,hv\n0,1\n#REF!,2\n", {}, "line 3: '#REF!' is not a time"),
        ("time,hv\n0,1,5\n", {}, "line 2 has more cells than the header"),
        ("time,hv\n0,1\n1,trip\n", {}, "line 3: 'trip' is not a number"),
        ("time,hv\n2025-03-18 13:00,1\n", {}, "set `origin`"),
        ("time,hv\n1742302800,1\n", {}, "check `origin` and `tick`"),
        ("dead_time,hv\n0,1\n", {}, "name the column of keys with `column`"),
        ("Time (months),hv\n0,1\n", {}, "its times are in 'months'"),
        ("Date,hv\n45734.5,1\n", {}, "line 2: .* a spreadsheet's count of days"),
        ("Timestamp,hv\n45734.5,1\n", RUN, "line 2: .* a spreadsheet's count of days"),
        ("time,id,hv\n0,A,1\n0,B,2\n1,A,1\n1,B,2\n", {}, "2 of its 4 rows share their time"),
        ("time,hv\n2025-03-18 13:00,1\nlater,1\n", RUN, "line 3: 'later' .* delete it"),
        ("time,hv\n0,1\n1,2\n,3\n", {}, "line 4: '' is not a time"),
        ("Date,Time,hv\n45734,13:00,1\n", RUN, "line 2: .* count of days"),
        ("time,hv\n2025-03-18 13:00,1\n2026-03-18 13:00Z,1\n", RUN, "line 3 .* 100 days"),
        ("time,hv\n13:00:00,1\n", RUN, 'line 2: .* add a column "date"'),
        ("time,hv\n2025-03-18 13:00,1\n2025-02-30 13:00,1\n", RUN, "line 3: .* is no date"),
    ],
)
def test_an_ambiguous_or_wrong_log_is_refused_with_the_cause(tmp_path, text, keys, message):
    with pytest.raises(ConfigError, match=f"conditions.slow.url: .*log.csv: .*{message}"):
        read(tmp_path, text, **keys)


@pytest.mark.parametrize("cell", ["OL", "---"])
def test_a_meter_out_of_range_gives_no_reading(tmp_path, cell):
    assert np.isnan(read(tmp_path, f"time,hv\n0,1\n1,{cell}\n")[1]["hv"]).tolist() == [False, True]


def test_a_log_may_begin_empty_and_may_not_change_its_unit(tmp_path):
    growing, text = opened(tmp_path, RUN_ORIGIN), ""
    for line in "Date;Time;hv\n", "18.03.2025;13:00;2 V\n":
        (tmp_path / "log.csv").write_text(text := text + line)
        log = growing.read(growing=True)
    assert contents(log) == ([0], {"hv": [2]})
    (tmp_path / "log.csv").write_text(text + "18.03.2025;13:01;900 mV\n")
    with pytest.raises(ConfigError, match="'900 mV' is not a number"):
        growing.read(growing=True)


def test_a_log_that_grows_reads_as_it_would_whole(tmp_path):
    lines = [
        "time;hv;note",
        "31/01/2025 13:00;1;",
        "01/02/2025 13:00;2,5;",
        "#",
        "1/2/2025;1,500;on",
    ]
    growing = opened(tmp_path, RUN_ORIGIN)
    for count in range(1, len(lines) + 1):
        (tmp_path / "log.csv").write_text("\n".join(lines[:count]) + "\n02/02/2025 1")
        log = growing.read(growing=True)
    assert contents(log) == read(tmp_path, "\n".join(lines), **RUN)
    assert contents(log)[1] == {"hv": [1, 1.5, 2.5], "note": ["", "on", ""]}
    (tmp_path / "log.csv").write_text("\n".join([*lines, "2/2/2025;high;\n"]))
    with pytest.raises(ConfigError, match="line 6: 'high' is not a number"):
        growing.read(growing=True)


def test_numbers_give_keys_to_the_picosecond(tmp_path):
    (tmp_path / "log.csv").write_text("time,hv\n1742299200.000000000001,1\n1.7422992015e9,2\n")
    assert opened(tmp_path, RUN_ORIGIN).read().key.tolist() == [1, 1_500_000_000_000]


@pytest.mark.parametrize(
    ("time", "keys"),
    [
        ("-{}", {}),
        (".{}", {}),
        ("Mar 18 2025 13:0{}", RUN),
        ("Tue Mar 18 13:0{}:00 2025", RUN | {"date_format": "%a %b %d %H:%M:%S %Y"}),
        ("Tue 18.03.2025 13:0{}", RUN | {"date_format": "%a %d.%m.%Y %H:%M"}),
    ],
)
def test_rows_are_checked_also_if_their_times_begin_with_no_digit(tmp_path, time, keys):
    times = [*map(time.format, (1, 2, 3))]
    whole = "time,hv\n{},1500\n{},1500\n{},1400".format(*times)
    assert len(read(tmp_path, whole, **keys)[0]) == 3
    with pytest.raises(ConfigError, match=r"line 4 .*half written"):
        read(tmp_path, whole[:-2], **keys)
    with pytest.raises(ConfigError, match=r"line 2: .*quote"):
        read(tmp_path, 'time,hv,note\n{},1,"up\n{},2,\n{},3,down"\n'.format(*times), **keys)


def test_a_half_written_line_is_refused_or_in_a_live_run_awaited(tmp_path):
    with pytest.raises(ConfigError, match=r"line 3 .*half written"):
        read(tmp_path, "time,hv\n0,1500\n60,14")
    live = opened(tmp_path, live=True)
    assert contents(log := live.read()) == ([0], {"hv": [1500]})
    assert log.half_written
    (tmp_path / "log.csv").write_text("time,hv\n0,1500\n60,1400\n120,1300")
    assert contents(live.read(growing=True)) == ([0, 60], {"hv": [1500, 1400]})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_a_growing_log_may_be_read_after_any_byte(tmp_path, encoding):
    header, rows = "time;T\r\n", "0;21,5 °C\r\n60;22,25 °C\r\n"
    data, growing = (header + rows).encode(encoding), opened(tmp_path)
    for size in range(len(header.encode(encoding)), len(data) + 1):
        (tmp_path / "log.csv").write_bytes(data[:size])
        values = contents(growing.read(growing=True))[1]["t"]
        assert values == [21.5, 22.25][: len(values)]
    assert len(values) == 2


def test_a_log_that_grows_through_the_end_of_summer_time_is_right_at_every_row(tmp_path):
    origin = datetime(2025, 10, 26, 1, 40)
    growing, text = opened(tmp_path, origin=origin, timezone="europe/berlin"), "time,hv\n"
    for row, clock in enumerate(["1:40", "2:10", "2:40", "2:10", "2:40", "3:10"]):
        (tmp_path / "log.csv").write_text(text := f"{text}2025-10-26 {clock},{row}\n")
        assert contents(growing.read(growing=True))[0] == [1800 * n for n in range(row + 1)]


def test_an_unknown_time_zone_is_refused(tmp_path):
    with pytest.raises(ValueError, match="'Berlin' is not a time zone"):
        opened(tmp_path, timezone="Berlin")


def test_a_long_log_makes_no_python_object_for_each_cell(tmp_path):
    read(tmp_path, "time,hv\n0,1\n")  # The first read imports modules.
    text = "time,hv,t\n" + "".join(f"{n},1500.25,21.5\n" for n in range(100_000))
    (tmp_path / "log.csv").write_text(text)
    tracemalloc.start()
    try:
        rows, peak = len(opened(tmp_path).read().key), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (rows, peak < 10 * len(text)) == (100_000, True)
