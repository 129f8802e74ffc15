"""A CSV log of slow readings, as people and spreadsheets save it."""

import csv
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any

import awkward as ak
import numpy as np

from daqmill.config.components import Condition
from daqmill.errors import ConfigError, suggest
from daqmill.kernel import I64
from daqmill.rows import END

MAX_LOG_BYTES = 64 << 20
_TITLE_ROWS = 100
_NO_READING = re.compile(r"|-|n/?a|nan|null|none|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,3})?|[-+]?inf", re.IGNORECASE)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,]\d{3})+")
_DAYS = ["%Y/%m/%d", "%Y-%m-%d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y"]
_DAYS += [
    f"{a}{mark}{b}{mark}{year}"
    for a, b in (("%d", "%m"), ("%m", "%d"))
    for mark in "/-"
    for year in ("%Y", "%y")
]
_DAYS += ["%d-%b-%Y", "%d-%b-%y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y"]
_CLOCKS = [" %H:%M:%S", " %H:%M:%S.%f", " %H:%M", " %I:%M:%S %p", " %I:%M %p", ""]

Cells = Sequence[tuple[int, str]]  # a column: each cell's line number and text


@dataclass(frozen=True)
class Log:
    key: I64  # rising
    columns: Mapping[str, Any]  # float64, NaN where there is no reading; or text


def _name(title: str) -> str:
    """ "HV (V)" is `hv`."""
    return re.sub(r"\W+", "_", re.sub(r"[(\[].*[)\]]", "", title).strip().lower()).strip("_")


def read_log(section: Condition, by: str, where: str, growing: bool = False) -> Log:
    """The last line of a `growing` log counts only once it has ended. Raises ConfigError."""
    assert section.url
    try:
        if section.url.stat().st_size > MAX_LOG_BYTES:
            raise ValueError("is over the limit of 64 MiB; keep only the rows around the run")
        lines = section.url.read_text(encoding="utf-8-sig").splitlines(keepends=True)
        if growing and lines and not lines[-1].endswith("\n"):
            lines.pop()
        wanted = _name(section.column or by)
        columns = _columns(lines, wanted)
        mark = section.decimal or _decimal_mark(columns)
        key = np.array(_keys(columns.pop(wanted), section, by, mark), np.int64)
        order = np.argsort(key, kind="stable")
        values = {name: _values(cells, mark)[order] for name, cells in columns.items()}
        return Log(key[order], values)
    except OSError as error:
        problem = str(error.strerror)
    except UnicodeDecodeError:
        problem = "not UTF-8 text; save it as UTF-8"
    except (ValueError, csv.Error) as error:
        problem = str(error)
    raise ConfigError(f"{where}.url: {section.url}: {problem}")


def _header(lines: list[str], wanted: str) -> tuple[int, str, list[str]]:
    seen: set[str] = set()
    for number, line in enumerate(lines[:_TITLE_ROWS]):
        for separator in "\t;,| ":
            titles = next(
                csv.reader([line.lstrip("# ")], delimiter=separator, skipinitialspace=True), []
            )
            names = [_name(title) for title in titles]
            below = next((other for other in lines[number + 1 :] if other.strip()), line)
            if separator == " " and (len(below.split()) != len(names) or set(line) & set("\t;,|")):
                continue
            if wanted in names and sum(map(bool, names)) > 1:
                return number, separator, names
            seen.update(names if len(names) > 1 else ())
    titles = [name for name in seen if name.isidentifier()]
    raise ValueError(
        f"no header names a column {wanted!r} and one more; "
        f"name the column of keys with `column`: {suggest(wanted, titles)}"
    )


def _columns(lines: list[str], wanted: str) -> dict[str, Cells]:
    header, separator, names = _header(lines, wanted)
    for name in filter(None, names):
        if names.count(name) > 1:
            raise ValueError(f"line {header + 1}: two columns are named {name!r}")
    columns: dict[str, list[tuple[int, str]]] = {name: [] for name in names if name}
    width = max(place for place, name in enumerate(names) if name) + 1
    reader = csv.reader(lines[header + 1 :], delimiter=separator, skipinitialspace=True)
    for row in reader:
        line, cells = header + 1 + reader.line_num, [" ".join(cell.split()) for cell in row]
        first = cells[0] if any(cells) else "#"
        comment = first.startswith("#") and not _NO_READING.fullmatch(first)
        units = not columns[wanted] and not any(re.match(r"[-+.]?\d", cell) for cell in cells)
        if comment or units or _name(first) == names[0] != "":
            continue
        if any(cells[width:]):
            raise ValueError(
                f"line {line} has more cells than the header; is {separator!r} in a value?"
            )
        for name, cell in zip(names, cells + [""] * width, strict=False):
            if name:
                columns[name].append((line, cell.replace("\N{MINUS SIGN}", "-")))
    return dict(columns)


def _number(text: str, mark: str) -> str | None:
    """In Python's spelling, or None if it is no number."""
    text = re.sub(r"(?<=\d)[\s'\N{RIGHT SINGLE QUOTATION MARK}](?=\d{3}\b)", "", text)
    whole, point, fraction = text.partition(mark)
    if _GROUPED.fullmatch(whole):
        whole = re.sub("[.,]", "", whole)
    text = whole + "." * bool(point) + fraction
    return text if "." not in whole and _NUMBER.fullmatch(text) else None


def _decimal_mark(columns: Mapping[str, Cells]) -> str:
    """The mark that some number proves. Without proof a point is one, but "1,234" is refused."""
    doubt = None
    for line, text in (cell for cells in columns.values() for cell in cells):
        if "," in text or "." in text:
            marks = [mark for mark in ".," if _number(text, mark)]
            if len(marks) == 1:
                return marks[0]
            if marks and "," in text:
                doubt = doubt or f"line {line}: {text!r} is ambiguous"
    if doubt:
        raise ValueError(f'{doubt}; set decimal = "," or decimal = "."')
    return "."


def _values(cells: Cells, mark: str) -> Any:
    numbers = ["nan" if _NO_READING.fullmatch(text) else _number(text, mark) for _, text in cells]
    if None not in numbers:
        return np.array(numbers, np.float64)
    if set(numbers) <= {None, "nan"}:
        return ak.Array([text for _, text in cells])
    line, text = cells[numbers.index(None)]
    raise ValueError(f"line {line}: {text!r} is not a number, unlike others in its column")


def _keys(cells: Cells, section: Condition, by: str, mark: str) -> list[int]:
    numbers = [_number(text, mark) for _, text in cells]
    if by == "time" and cells and (section.date_format or not numbers[0]):
        keys = _moments(cells, section)
    else:
        for (line, text), number in zip(cells, numbers, strict=True):
            if not (number and Decimal(number).is_finite()):
                raise ValueError(f"line {line}: {text!r} is not a {by}")
        over, under = section.tick.as_integer_ratio() if by == "time" else (1, 1)
        zero = round(section.origin.timestamp() * 10**6) * 10**6 if section.origin else 0
        keys = [round(Decimal(str(number)) * over / under) - zero for number in numbers]
    for (line, text), key in zip(cells, keys, strict=True):
        if abs(key) >= END:
            raise ValueError(
                f"line {line}: {text!r} is over 100 days from key 0; check `origin` and `tick`"
            )
    return keys


def _moments(cells: Cells, section: Condition) -> list[int]:
    line, first = cells[0]
    spellings = [section.date_format] if section.date_format else ["ISO", *_DAYS]
    readings, fault = [], (line, first)
    for spelling in spellings:
        dates: list[datetime] = []
        clocks = [""] if section.date_format else list(_CLOCKS)
        for cell in cells:
            if not (date := _date(cell[1], spelling, clocks)):
                fault = max(fault, cell)
                break
            dates.append(date)
        else:
            readings.append(dates)
            if spelling == "ISO":
                break
    if not readings:
        raise ValueError(f"line {fault[0]}: {fault[1]!r} is no time; for dates, set `date_format`")
    if any(dates != readings[0] for dates in readings):
        raise ValueError(
            f"line {line}: in {first!r} day and month are ambiguous; "
            'set `date_format`, such as "%d/%m/%Y %H:%M:%S"'
        )
    if not (origin := section.origin):
        raise ValueError("its times are dates, so set `origin` to the date and time of key 0")
    if not origin.tzinfo and any(date.tzinfo for date in readings[0]):
        raise ValueError("its times have a time zone, so give `origin` one too")
    zoned = (date if date.tzinfo else date.replace(tzinfo=origin.tzinfo) for date in readings[0])
    return [(date - origin) // timedelta(microseconds=1) * 10**6 for date in zoned]


def _date(text: str, day: str, clocks: list[str]) -> datetime | None:
    """The spelling of the clock that fits moves to the front of `clocks`."""
    for clock in clocks:
        try:
            date = (
                datetime.fromisoformat(text)
                if day == "ISO"
                else datetime.strptime(text, day + clock)
            )
        except ValueError:
            continue
        clocks.sort(key=clock.__ne__)
        return date
    return None
