"""A log of slow readings: a CSV file with a time or an event number in each row."""

import csv
import re
from dataclasses import dataclass
from datetime import datetime

import awkward as ak
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from daqmill.components.conditions.log_times import KeyColumn
from daqmill.config.components import Condition
from daqmill.data.kernel import I64
from daqmill.errors import ConfigError
from daqmill.spreadsheet.cells import Cells, read_cells
from daqmill.spreadsheet.columns import ColumnTypes
from daqmill.spreadsheet.header import column_name, find_header
from daqmill.spreadsheet.last_line import ends_half_written
from daqmill.spreadsheet.text import read_text

MAX_LOG_MIB = 64  # Every process that builds events holds the whole log.
# The names of columns that hold times.
_TIME_NAME = re.compile(
    r"((unix|epoch|utc|local|elapsed)_?)?(date|(date_?)?time(_?stamp)?|elapsed|epoch|utc)"
    r"(_([mμun]?s|sec|seconds|min|h|unix|epoch|local|(utc|gmt)[\d_]*))?"
)
# A day and a time of day may stand in two columns, which these patterns and names find.
_CLOCK_ALONE = re.compile(r"\d\d?:\d\d.*")
_CLOCK_NAMES = ("time", "hour", "clock", "time_of_day")
_DAY_ALONE = re.compile(r"\d{1,4}([-./ ])\w+\1\d\d(\d\d)?|\d{4}([-./])\d\d?\3\d")


@dataclass(frozen=True)
class ConditionsLog:
    """The readings of a log, in the order of their keys."""

    key: I64
    columns: pa.Table  # float64, NaN where there is no reading; or text
    half_written: bool  # whether the last line was left out, because it was not yet whole

    def readings(self, rows: slice) -> dict[str, ak.Array]:
        columns = zip(self.columns.column_names, self.columns[rows].columns, strict=True)
        return {name: ak.drop_none(ak.from_arrow(values), axis=0) for name, values in columns}


class LogFile:
    """The file of a log, which is read repeatedly. If it has grown, only new lines are parsed."""

    def __init__(
        self, section: Condition, by: str, origin: datetime | None, where: str, live: bool = False
    ) -> None:
        self._section, self._by, self._origin, self._where = section, by, origin, where
        self._live, self._text, self._columns = live, "", pa.table({})

    def read(self, growing: bool = False) -> ConditionsLog:
        """The last line of a `growing` log counts only once it has ended. Raises ConfigError."""
        path = self._section.url
        assert path
        try:
            text = read_text(path, MAX_LOG_MIB)
            return self._parse(text[: text.rfind("\n") + 1] if growing else text)
        except OSError as error:
            problem = str(error.strerror)
        except (ValueError, csv.Error) as error:
            problem = str(error)
        finally:
            pa.default_memory_pool().release_unused()
        raise ConfigError(f"{self._where}.url: {path}: {problem}")

    def _parse(self, text: str) -> ConditionsLog:
        known, self._text = self._text, ""
        grown = bool(len(self._columns)) and known.endswith("\n") and text.startswith(known)
        if not grown:
            self._header = find_header(text, self._section.column or self._by, self._choose_key)
            self._types = ColumnTypes(self._section.decimal)
        if half_written := ends_half_written(text, self._header):
            text = text[: text.rfind("\n") + 1]
            if not self._live:
                line = text.count("\n") + 1
                raise ValueError(f"line {line} looks half written; end it with Enter, or delete it")
        if grown:
            columns = self._rows(text[len(known) :], known.count("\n"), first=False)
            if columns.schema != self._columns.schema:
                return self._parse(text)  # A column that was empty has its first text.
            columns = pa.concat_tables([self._columns, columns])
        else:
            above = self._header.lines
            columns = self._rows("".join(text.split("\n", above)[above:]), above, first=True)
        if gone := set(self._columns.column_names) - set(columns.column_names):
            raise ValueError(f"it no longer has the column {min(gone)!r}")
        self._columns = columns = columns.combine_chunks()
        key = self._keys.keys()
        if (key[1:] < key[:-1]).any():
            order = np.argsort(key, kind="stable")
            key, columns = key[order], columns.take(order)
        if not grown:
            _check_distinct_keys(key, columns, self._by)
        self._text = text
        return ConditionsLog(key, columns, half_written)

    def _choose_key(self, names: list[str]) -> str | None:
        if self._section.column or self._by == "number":
            name = column_name(self._section.column or self._by)
            return name if name in names else None
        times = filter(_TIME_NAME.fullmatch, names)
        return min(times, key=lambda n: (n != "time", "elapsed" in n, n == "date"), default=None)

    def _rows(self, text: str, lines_above: int, first: bool) -> pa.Table:
        """The readings in these lines. Their keys are added to those of the lines above."""
        table, lines = read_cells(text, self._header, lines_above + 1)
        title = self._header.titles[self._header.key]
        key, units = column_name(title), ""
        if first:
            while len(table) and not any(
                re.match(r"[-+.]?\d|\w+ \d", column[0].as_py()) for column in table.columns
            ):
                units, table, lines = table[key][0].as_py(), table[1:], lines[1:]
            self._keys = KeyColumn(self._section, self._by, self._origin, title, units)
        elif not len(table):
            return self._columns[:0]
        table = self._types.convert(_join_day_and_time(table, key), lines, text_column=key)
        self._keys.add(Cells(table[key], lines), self._types)
        return table.drop_columns(key)


def _join_day_and_time(table: pa.Table, key: str) -> pa.Table:
    """Join a day and a time of day that stand in two columns into the column `key`."""
    names = table.column_names
    if not len(table):
        return table.select([name for name in names if name == key or name != "date"])
    first = table[:1].to_pylist()[0]
    days = [name for name in names if name in ("date", "day")][:1]
    days = days or [name for name in names if _DAY_ALONE.fullmatch(first[name])]
    clocks = [name for name in _CLOCK_NAMES if _CLOCK_ALONE.fullmatch(first.get(name, ""))]
    if _CLOCK_ALONE.fullmatch(first[key]) and len(days) == 1 and days != [key]:
        halves = [days[0], key]
    elif _DAY_ALONE.fullmatch(first[key]) and clocks:
        halves = [key, clocks[0]]
    else:
        return table
    joined = pc.binary_join_element_wise(*table.select(halves).columns, " ")
    return table.drop_columns(halves).append_column(key, joined)


def _check_distinct_keys(key: I64, columns: pa.Table, by: str) -> None:
    """Of rows with the same key, the last holds. Refuse a log in which that hides half of them."""
    repeated = np.flatnonzero(key[1:] == key[:-1])
    hidden = np.zeros(len(repeated), bool)
    for earlier, later in zip(columns.take(repeated), columns.take(repeated + 1), strict=True):
        is_reading = pc.equal(earlier, earlier)  # NaN is no reading.
        hidden |= np.asarray(pc.and_(is_reading, pc.not_equal(earlier, later)))
    count = np.count_nonzero(hidden)
    if count > 1 and 2 * count >= len(key):
        raise ValueError(
            f"{count} of its {len(key)} rows share their {by} with a different row; give each "
            "sensor a column or a log of its own, save finer times, or name their `column`"
        )
