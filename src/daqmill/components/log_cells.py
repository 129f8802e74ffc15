"""The numbers and dates in a log's cells. What is ambiguous is refused, with its line."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Any

import awkward as ak
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from daqmill.config.components import Condition
from daqmill.config.units import exact_picoseconds
from daqmill.kernel import I64
from daqmill.rows import END

NO_READING = re.compile(r"-*|ol|n/?a|nan|null|none|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,3})?|[-+]?inf", re.IGNORECASE)
_WITH_UNIT = re.compile(r"[-+]?\d[\d.,]*( ?[°%][A-Za-z]*| [^\W\d]\S*)")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,]\d{3})+")
_DAYS = ["%Y/%m/%d", "%Y-%m-%d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y"]
_DAYS += [
    f"{a}{mark}{b}{mark}{year}"
    for a, b in (("%d", "%m"), ("%m", "%d"))
    for mark in "/-"
    for year in ("%Y", "%y")
]
_DAYS += ["%d-%b-%Y", "%d-%b-%y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y"]
_ZONE = r"(?:UTC|GMT)?(?:[-+]\d\d?(?::?\d\d)?)|Z|UTC|GMT"
_MOMENT = (
    r"(?i)^(?P<day>.*?)(?:[ T_,]+(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)"
    rf"(?::(?P<second>[0-5]\d(?:[.,]\d+)?))? *(?P<half>[AP]M)? *(?P<zone>{_ZONE})?)?$"
)
_UNITS = {"sec": "s", "second": "s", "msec": "ms", "millisecond": "ms", "minute": "min"}
_UNITS |= {"min": "min", "hr": "h", "hour": "h", "unix": "s", "epoch": "s", "utc": "s"}
_NO_ROW = "if that row is no reading, delete it or begin it with #"
_UNIX = datetime(1970, 1, 1, tzinfo=UTC)
_DAY_ZERO = date(1899, 12, 30)  # of spreadsheets
_MICROSECOND = timedelta(microseconds=1)


@dataclass(frozen=True)
class Cells:
    """A column of a log."""

    text: pa.Array
    lines: I64

    def fault(self, row: Any, problem: str) -> ValueError:
        return ValueError(f"line {self.lines[row]}: {self.text[row].as_py()!r} {problem}")


def _number(text: str, mark: str) -> str | None:
    """In Python's spelling, or None if it is no number."""
    text = re.sub(r"(?<=\d)[\s'\N{RIGHT SINGLE QUOTATION MARK}](?=\d{3}\b)", "", text)
    whole, point, fraction = text.partition(mark)
    if _GROUPED.fullmatch(whole):
        whole = re.sub("[.,]", "", whole)
    text = whole + "." * bool(point) + fraction
    return text if "." not in whole and _NUMBER.fullmatch(text) else None


def _distinct(text: pa.Array) -> tuple[list[str], I64]:
    """The different texts, and the place of each cell's among them."""
    coded = text.dictionary_encode()
    return coded.dictionary.to_pylist(), np.asarray(coded.indices)


def _east(zone: str) -> int:
    """How many microseconds a zone such as "GMT-04:00" is ahead of UTC."""
    if not (match := re.search(r"([-+])(\d\d?):?(\d\d)?$", zone)):
        return 0
    return int(f"{match[1]}{int(match[2]) * 60 + int(match[3] or 0)}") * 60 * 10**6


class Spelling:
    """How one log spells its cells. What its first rows prove holds for those that follow."""

    def __init__(self, section: Condition, by: str, run_origin: datetime | None) -> None:
        self._section, self._by, self._origin = section, by, section.origin or run_origin
        self._mark: str | None = section.decimal
        self._days = _DAYS
        self._kinds: dict[str, type] = {}
        self._units: dict[str, str] = {}  # by column, what follows each of its numbers
        self._title = self._unit = self._zone = ""

    def heed(self, title: str, units: str) -> None:
        """The keys' heading may give a unit or a time zone, as in "Time (ms)" or "Date, GMT-4"."""
        words = re.split(r"[(\[]", title, maxsplit=1)[1:] or re.findall(r"[ _/,](\w+)$", title)
        unit = (units or "".join(words)).strip(" ()[]").lower()
        self._title, self._unit = title, "" if unit in ("time", "stamp", "timestamp") else unit
        if zone := re.search(r"(?i)(UTC|GMT) ?([-+]\d\d?(:?\d\d)?)?", f"{title} {units}"):
            self._zone = zone[0]

    def without_unit(self, name: str, cells: Cells) -> Cells:
        """For a column in which every reading is like "22.5 °C"."""
        if name not in self._units and name not in self._kinds:
            texts = (text for text in _distinct(cells.text)[0] if not NO_READING.fullmatch(text))
            found = (_WITH_UNIT.fullmatch(text) for text in texts)
            if (first := next(found, None)) and all(f and f[1] == first[1] for f in found):
                self._units[name] = first[1]
        if unit := self._units.get(name):
            return Cells(pc.replace_substring(cells.text, unit, ""), cells.lines)
        return cells

    def find_decimal_mark(self, columns: Iterable[Cells]) -> None:
        """The mark that some number proves. Without proof it is a point, but "1,234" is refused."""
        doubt = None
        for cells in () if self._mark else columns:
            marked = pc.match_substring_regex(cells.text, r"^[-+]?[\d '\x{2019}]*[.,][^:/]*$")
            for row in np.flatnonzero(marked):
                text = cells.text[row].as_py()
                marks = [mark for mark in ".," if _number(text, mark)]
                if len(marks) == 1:
                    self._mark = marks[0]
                    return
                if marks and "," in text and not doubt:
                    doubt = cells.fault(row, 'is ambiguous; set decimal = "," or decimal = "."')
        if doubt:
            raise doubt

    def readings(self, name: str, cells: Cells) -> Any:
        """Numbers, with NaN where there is no reading; or text."""
        if self._kinds.get(name) is not str:
            numbers = self._numbers(cells, absent="nan")
            counted = pc.sum(pc.not_equal(numbers, "nan")).as_py()
            if counted:
                self._kinds[name] = float
            if not numbers.null_count:
                return np.asarray(numbers.cast(pa.float64()))
            if name in self._kinds:
                row = np.asarray(numbers.is_null()).argmax()
                raise cells.fault(row, "is not a number, unlike others in its column; empty it")
            self._kinds[name] = str
        return ak.Array(cells.text.to_pylist())

    def keys(self, cells: Cells) -> I64:
        if not len(cells.text):
            return np.empty(0, np.int64)
        numbered = _number(cells.text[0].as_py(), self._mark or ".")
        if self._by == "time" and (self._section.date_format or not numbered):
            keys = [microseconds * 10**6 for microseconds in self._dated(cells).tolist()]
        else:
            keys = self._numbered(cells)
        if (farthest := max(keys, key=abs)) not in range(-END + 1, END):
            problem = "is over 100 days from key 0; check `origin` and `tick`"
            raise cells.fault(keys.index(farthest), problem)
        return np.array(keys, np.int64)

    def _numbers(self, cells: Cells, absent: str | None) -> pa.Array:
        """In Python's spelling, and null where a cell is no number."""
        mark = self._mark or "."
        plain = rf"^-?\d+([{mark}]\d+)?([eE][-+]?\d\d?)?$"
        odd = pc.invert(pc.match_substring_regex(cells.text, plain))
        texts, places = _distinct(cells.text.filter(odd))
        read = [absent if NO_READING.fullmatch(text) else _number(text, mark) for text in texts]
        usual = pc.replace_substring(cells.text, mark, ".")
        return pc.replace_with_mask(usual, odd, pa.array(read, pa.string()).take(places))

    def _numbered(self, cells: Cells) -> list[int]:
        texts = self._numbers(cells, absent=None).to_pylist()
        numbers = [Decimal(text or "nan") for text in texts]
        for row, number in enumerate(numbers):
            if not number.is_finite():
                raise cells.fault(row, f"is not a {self._by}; {_NO_ROW}")
        if self._by == "number":
            return [round(number) for number in numbers]
        if self._is_spreadsheet_date(float(numbers[0])):
            raise cells.fault(
                0, "looks like a spreadsheet's count of days; format it as a date, or set `tick`"
            )
        over, under = self._tick().as_integer_ratio()
        keys = [round(number * over / under) for number in numbers]
        if self._origin and (self._section.origin or keys[0] >= END):
            if not self._origin.tzinfo:
                raise ValueError("its times are Unix times, so give `origin` a time zone")
            zero = (self._origin - _UNIX) // _MICROSECOND * 10**6
            return [key - zero for key in keys]
        return keys

    def _is_spreadsheet_date(self, number: float) -> bool:
        if "tick" in self._section.model_fields_set or self._unit:
            return False
        if self._origin and abs(number - (self._origin.date() - _DAY_ZERO).days) < 100:
            return True
        return "date" in self._title.lower() and number < 10**5

    def _tick(self) -> Fraction:
        if "tick" in self._section.model_fields_set or not self._unit:
            return self._section.tick
        try:
            return exact_picoseconds(f"1 {_UNITS.get(self._unit.removesuffix('s'), self._unit)}")
        except ValueError:
            raise ValueError(
                f'its times are in {self._unit!r}; say what that is, as in tick = "24 h"'
            ) from None

    def _dated(self, cells: Cells) -> I64:
        """Microseconds from the origin. Times without a zone are in that of the origin."""
        clock, zones = self._formatted(cells) if self._section.date_format else self._found(cells)
        if not (origin := self._origin):
            raise ValueError(
                "its times are dates, so set `origin` of a source to when its clock was zero, "
                "as in 2025-03-18T14:30:00+01:00"
            )
        texts, places = _distinct(zones)
        texts = [text or self._zone for text in texts]
        if any(texts) and not origin.tzinfo:
            raise ValueError("its times have a time zone, so give `origin` one too")
        ours = (origin.utcoffset() or timedelta()) // _MICROSECOND
        ahead = np.array([_east(text) - ours if text else 0 for text in texts])
        return clock - ahead[places] - _on_the_wall(origin)  # type: ignore[no-any-return]

    def _formatted(self, cells: Cells) -> tuple[I64, pa.Array]:
        dates = []
        for row, text in enumerate(cells.text.to_pylist()):
            try:
                dates.append(datetime.strptime(text, self._section.date_format or ""))
            except (ValueError, re.error):
                raise cells.fault(row, "does not fit `date_format`") from None
        return np.array([*map(_on_the_wall, dates)]), pa.array(f"{moment:%z}" for moment in dates)

    def _found(self, cells: Cells) -> tuple[I64, pa.Array]:
        """What the clock showed, in microseconds from 1970, and its zone."""
        one_line = pc.replace_substring_regex(cells.text, r"\s\s+|\n", " ")
        day, *clock, half, zone = pc.extract_regex(one_line, _MOMENT).flatten()
        hour, minute, second = (
            np.asarray(pc.utf8_lpad(pc.replace_substring(part, ",", "."), 1, "0").cast("float64"))
            for part in clock
        )
        am, pm = (np.asarray(pc.equal(pc.ascii_upper(half), word)) for word in ("AM", "PM"))
        hour = np.where(am | pm, hour % 12 + 12 * pm, hour)
        within = np.round((hour * 3600 + minute * 60 + second) * 1e6)
        return self._midnights(cells, day) + within.astype(np.int64), zone

    def _midnights(self, cells: Cells, day: pa.Array) -> I64:
        texts, places = _distinct(day)
        readings: dict[str, list[int]] = {}
        for spelling in self._days:
            read = readings[spelling] = []
            with suppress(ValueError):
                for text in texts:
                    read.append(_on_the_wall(datetime.strptime(text, spelling)))
        most = max(map(len, readings.values()))
        if most < len(texts):
            alone = re.match(r"\d\d?:\d\d", texts[most])
            fix = 'add a column "date"' if alone else "say how it is spelt in `date_format`"
            fix = _NO_ROW if most else fix
            raise cells.fault((places == most).argmax(), f"is no date and time; {fix}")
        first, *others = fitting = [s for s, read in readings.items() if len(read) == most]
        if any(readings[other] != readings[first] for other in others):
            fix = 'set `date_format`, such as "%d/%m/%Y %H:%M:%S"'
            raise cells.fault(0, f"is a date whose day and month are ambiguous; {fix}")
        self._days = fitting
        return np.array(readings[first])[places]


def _on_the_wall(moment: datetime) -> int:
    """In microseconds from 1970, whatever its zone."""
    return (moment.replace(tzinfo=UTC) - _UNIX) // _MICROSECOND
