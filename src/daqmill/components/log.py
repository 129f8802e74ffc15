"""A CSV log of slow readings, as people, loggers and spreadsheets save it."""

import csv
import io
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from itertools import islice, zip_longest
from typing import Any
from unicodedata import normalize

import awkward as ak
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from daqmill.components.log_cells import NO_READING, Cells, Spelling
from daqmill.config.components import Condition
from daqmill.errors import ConfigError, suggest
from daqmill.kernel import I64, Bool

MAX_LOG_BYTES = 64 << 20
_TITLE_ROWS = 100
_TIME = re.compile(
    r"((unix|epoch|utc|local|elapsed)_?)?(date|(date_?)?time(_?stamp)?|elapsed|epoch|utc)"
    r"(_([mμun]?s|sec|seconds|min|h|unix|epoch|local|(utc|gmt)[\d_]*))?"
)
_CLOCK_ALONE = re.compile(r"\d\d?:\d\d.*")
_CLOCKS = ("time", "hour", "clock", "time_of_day")
_DAY_ALONE = re.compile(r"\d{1,4}([-./ ])\w+\1\d\d(\d\d)?|\d{4}([-./])\d\d?\3\d")
_PLAIN = str.maketrans("\N{MINUS SIGN}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}", "-  ")


@dataclass(frozen=True)
class Log:
    key: I64  # rising
    columns: Mapping[str, Any]  # float64, NaN where there is no reading; or text


@dataclass(frozen=True)
class _Header:
    line: int
    separator: str
    titles: list[str]
    key: int  # the place of the column of keys


class LogFile:
    """Reads a log again and again. Where it has only grown, only the new lines are parsed."""

    def __init__(self, section: Condition, by: str, origin: datetime | None, where: str) -> None:
        self._section, self._by, self._origin, self._where = section, by, origin, where
        self._text, self._log = "", Log(np.empty(0, np.int64), {})

    def read(self, growing: bool = False) -> Log:
        """The last line of a `growing` log counts only once it has ended. Raises ConfigError."""
        path = self._section.url
        assert path
        try:
            if path.stat().st_size > MAX_LOG_BYTES:
                raise ValueError("is over the limit of 64 MiB; keep only the rows around the run")
            text = path.read_text(encoding="utf-8-sig")
            self._take(text[: text.rfind("\n") + 1] if growing else text)
            return self._log
        except OSError as error:
            problem = str(error.strerror)
        except UnicodeDecodeError:
            problem = "not UTF-8 text; save it as UTF-8"
        except (ValueError, csv.Error) as error:
            problem = str(error)
        raise ConfigError(f"{self._where}.url: {path}: {problem}")

    def _take(self, text: str) -> None:
        known, self._text = self._text, ""
        if len(self._log.key) and known.endswith("\n") and text.startswith(known):
            more = self._rows(text[len(known) :], known.count("\n"), first=False)
            self._log = _in_order(_joined(self._log, more))
        else:
            self._header = _header(text, self._section.column, self._by)
            self._spelling = Spelling(self._section, self._by, self._origin)
            body = "".join(text.split("\n", self._header.line)[self._header.line :])
            log = self._rows(body, self._header.line, first=True)
            if gone := self._log.columns.keys() - log.columns.keys():
                raise ValueError(f"no longer has the column {min(gone)!r}")
            self._log = _with_distinct_keys(_in_order(log), self._by)
        self._text = text

    def _rows(self, text: str, lines_before: int, first: bool) -> Log:
        header, spelling = self._header, self._spelling
        columns, units = _columns(text, lines_before, header, first)
        keys = columns.pop(_name(header.titles[header.key]))
        if first:
            spelling.heed(header.titles[header.key], units)
        keys = _with_other_half(keys, columns)
        columns = {name: spelling.without_unit(name, cells) for name, cells in columns.items()}
        spelling.find_decimal_mark([*columns.values(), keys])
        readings = {name: spelling.readings(name, cells) for name, cells in columns.items()}
        return Log(spelling.keys(keys), readings)


def _with_other_half(keys: Cells, columns: dict[str, Cells]) -> Cells:
    """A day and a time of day that stand in two columns are joined, and leave `columns`."""
    if not len(keys.text):
        columns.pop("date", None)
        return keys

    def is_like(pattern: re.Pattern[str], cells: Cells) -> bool:
        return bool(pattern.fullmatch(cells.text[0].as_py()))

    days = [n for n, cells in columns.items() if is_like(_DAY_ALONE, cells)]
    days = [name for name in columns if name in ("date", "day")][:1] or days
    clocks = [n for n in _CLOCKS if n in columns and is_like(_CLOCK_ALONE, columns[n])]
    if is_like(_CLOCK_ALONE, keys) and len(days) == 1:
        halves = columns.pop(days[0]).text, keys.text
    elif is_like(_DAY_ALONE, keys) and clocks:
        halves = keys.text, columns.pop(clocks[0]).text
    else:
        return keys
    return Cells(pc.binary_join_element_wise(*halves, " "), keys.lines)


def _with_distinct_keys(log: Log, by: str) -> Log:
    """Of rows with one key the last holds. That is no way to read a log that is full of them."""
    repeated = log.key[1:] == log.key[:-1]
    if not repeated.any():
        return log
    hidden = np.zeros_like(repeated)
    for values in log.columns.values():
        earlier = values[:-1]
        hidden |= np.asarray((earlier != values[1:]) & (earlier == earlier))  # NaN is no reading
    count = np.count_nonzero(hidden & repeated)
    if count > 1 and 2 * count >= len(log.key):
        raise ValueError(
            f"{count} of its {len(log.key)} rows share their {by} with a different row; give each "
            "sensor a column or a log of its own, save finer times, or name their `column`"
        )
    return log


def _joined(log: Log, more: Log) -> Log:
    if not len(more.key):
        return log
    columns = {}
    for name, values in log.columns.items():
        added = more.columns[name]
        if isinstance(added, np.ndarray):
            columns[name] = np.concatenate([values, added])
        else:  # a column may be empty up to its first text
            before = ak.Array([""] * len(values)) if isinstance(values, np.ndarray) else values
            columns[name] = ak.concatenate([before, added])
    return Log(np.concatenate([log.key, more.key]), columns)


def _in_order(log: Log) -> Log:
    if (log.key[1:] >= log.key[:-1]).all():
        return log
    order = np.argsort(log.key, kind="stable")
    return Log(log.key[order], {name: values[order] for name, values in log.columns.items()})


def _name(title: str) -> str:
    """The title "HV (V)" gives `hv`."""
    return re.sub(
        r"\W+", "_", re.sub(r"[(\[].*[)\]]", "", normalize("NFKC", title)).strip().lower()
    ).strip("_")


def _key_place(names: list[str], column: str | None, by: str) -> int | None:
    if column or by == "number":
        fitting = [name for name in names if name == _name(column or by)]
    else:
        fitting = [name for name in names if _TIME.fullmatch(name)]
        fitting.sort(key=lambda name: (name != "time", "elapsed" in name, name == "date"))
    return names.index(fitting[0]) if fitting and sum(map(bool, names)) > 1 else None


def _header(text: str, column: str | None, by: str) -> _Header:
    """The last line above the readings that names the keys: a title may read "Date, 18 March"."""

    def split(line: str, separator: str) -> list[str]:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])

    lines = list(islice(io.StringIO(text), _TITLE_ROWS))
    found, seen = None, list[str]()
    for number, line in enumerate(lines):
        if found and "".join(split(line, found.separator)[found.key :])[:1].isdigit():
            break
        below = next((other for other in lines[number + 1 :] if other.strip()), line)
        for separator in "\t;,| ":
            titles = split(re.sub(r"^[# ]+(?=\w)", "", line), separator)
            names = [_name(title) for title in titles]
            if separator == " " and (len(below.split()) != len(names) or set(line) & set("\t;,|")):
                continue
            if (key := _key_place(names, column, by)) is not None:
                found = _Header(number + 1, separator, titles, key)
                break
            seen = max(seen, [n for n in names if n.isidentifier() and len(names) > 1], key=len)
    if not found:
        raise ValueError(
            f"no header names a column {column or by!r} and one more; "
            f"name the column of keys with `column`: {suggest(column or by, seen)}"
        )
    names = [_name(title) for title in found.titles]
    for name in filter(None, names):
        if names.count(name) > 1:
            raise ValueError(f"line {found.line}: two columns are named {name!r}; rename one")
    return found


def _columns(
    text: str, lines_before: int, header: _Header, first: bool
) -> tuple[dict[str, Cells], str]:
    """The cells of the readings, and what a row of units says of the keys."""
    names = [_name(title) for title in header.titles]
    width = max(place for place, name in enumerate(names) if name) + 1
    stream = io.StringIO(text.translate(_PLAIN))
    reader = csv.reader(stream, delimiter=header.separator, skipinitialspace=True)
    rows, lines = [], []
    for row in reader:
        if row and not (row[0].startswith("#") and not NO_READING.fullmatch(row[0])):
            lines.append(lines_before + reader.line_num)
            rows.append(row[:width])
            if len(row) > width and "".join(row[width:]).strip():
                raise ValueError(
                    f"line {lines[-1]} has more cells than the header; "
                    f"is {header.separator!r} in a value?"
                )
    cells = [
        pc.utf8_trim_whitespace(pa.array(column[1:], pa.string()))
        for column in zip_longest([""] * width, *rows, fillvalue="")
    ]

    def anywhere(pattern: str) -> Bool:
        found: Bool = np.any([pc.match_substring_regex(column, pattern) for column in cells], 0)
        return found

    keys = cells[header.key]
    again = np.asarray(pc.equal(keys, header.titles[header.key].strip()))
    kept = np.flatnonzero(anywhere(".") & ~again)
    units = ""
    while first and len(kept) and not any(re.match(r"[-+.]?\d|\w+ \d", c) for c in rows[kept[0]]):
        units, kept = keys[kept[0]].as_py(), kept[1:]
    at = np.array(lines, np.int64)[kept]
    return {n: Cells(c.take(kept), at) for n, c in zip(names, cells, strict=False) if n}, units
