"""The keys of a log's rows, from its numbers or dates. What is ambiguous is refused."""

import re
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from daqmill.components.conditions import summer_time
from daqmill.components.conditions.summer_time import MICROSECOND, UNIX_ZERO, clock_reading
from daqmill.config.components import Condition
from daqmill.data.kernel import I64, Bool
from daqmill.rows import END
from daqmill.sources.clocks import UNSTATED_ZONE
from daqmill.spreadsheet.cells import Cells
from daqmill.spreadsheet.columns import ColumnTypes
from daqmill.units import exact_picoseconds, time_zone

# The spellings of a day that are tried, as formats of `strptime`.
_DAY_FORMATS = ["%Y/%m/%d", "%Y-%m-%d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y"]
_DAY_FORMATS += [
    f"{a}{mark}{b}{mark}{year}"
    for a, b in (("%d", "%m"), ("%m", "%d"))
    for mark in "/-"
    for year in ("%Y", "%y")
]
_DAY_FORMATS += [
    "%d-%b-%Y",
    "%d-%b-%y",
    "%d %b %Y",
    "%d %B %Y",
    "%b %d, %Y",
    "%B %d, %Y",
    "%b %d %Y",
]
_ZONE = r"(?:UTC|GMT)?(?:[-+]\d\d?(?::?\d\d)?)|Z|UTC|GMT"
_MOMENT = (
    r"(?i)^(?P<day>.*?)(?:[ T_,]+(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)"
    rf"(?::(?P<second>[0-5]\d(?:[.,]\d+)?))? *(?P<half>[AP]M)? *(?P<zone>{_ZONE})?)?$"
)
# The words for units in headings, with the symbols that daqmill uses for them.
_UNITS = {"sec": "s", "second": "s", "msec": "ms", "millisecond": "ms", "minute": "min"}
_UNITS |= {"min": "min", "hr": "h", "hour": "h", "unix": "s", "epoch": "s", "utc": "s"}
_NOT_A_READING = "if that row is no reading, delete it or begin it with #"
_TOO_FAR = "is over 100 days from key 0; check `origin` and `tick`"
# Spreadsheets count days from this one.
_SPREADSHEET_DAY_ZERO = date(1899, 12, 30)
# A float64 cannot hold a Unix time to the picosecond. This decimal can, and the product of two
# such numbers still fits in Arrow's widest decimal.
_EXACT_DECIMAL = pa.decimal256(37, 15)


class KeyColumn:
    """The keys of one log. The spelling that its first rows show holds for rows added later."""

    def __init__(
        self, section: Condition, by: str, run_origin: datetime | None, title: str, units: str
    ) -> None:
        """The `title` or `units` may give a unit or a zone, as in "Time (ms)" or "Date, GMT-4"."""
        self._section, self._by, self._origin = section, by, section.origin or run_origin
        self._timezone = time_zone(section.timezone) if section.timezone else None
        if self._origin and not self._origin.tzinfo:
            self._origin = self._origin.replace(tzinfo=self._timezone)
        words = re.split(r"[(\[]", title, maxsplit=1)[1:] or re.findall(r"[ _/,](\w+)$", title)
        unit = (units.strip("-()[]") or "".join(words)).strip(" ()[]").lower()
        self._title, self._unit = title, "" if unit in ("time", "stamp", "timestamp") else unit
        zone = re.search(r"(?i)(UTC|GMT) ?([-+]\d\d?(:?\d\d)?)?", f"{title} {units}")
        self._zone, self._day_formats, self._dated = zone[0] if zone else "", _DAY_FORMATS, False
        # For each row, its key or microseconds from 1970, and whether those are in local time.
        self._values, self._local = np.empty(0, np.int64), np.empty(0, bool)
        self._lines = np.empty(0, np.int64)

    def add(self, cells: Cells, types: ColumnTypes) -> None:
        if not len(cells.text):
            return
        if not len(self._lines) and self._by == "time":
            is_text = types.numbers(cells.text[:1]).null_count
            self._dated = bool(self._section.date_format or is_text)
        if self._dated:
            values, local = self._dates(cells)
            self._local = np.append(self._local, local)
        else:
            values = self._numbers(cells, types.numbers(cells.text))
        self._values = np.append(self._values, values)
        self._lines = np.append(self._lines, cells.lines)

    def keys(self) -> I64:
        """The keys of all rows so far.

        They are worked out anew, since a later row can show on which side of a clock change an
        earlier one lies.
        """
        if not self._dated:
            return self._values
        assert self._origin
        utc, local = self._values.copy(), self._local
        if local.any() and not self._timezone and self._origin.tzinfo is UNSTATED_ZONE:
            raise ValueError('its dates have no zone, so set `timezone`, such as "Europe/Berlin"')
        utc[local] = summer_time.to_utc(
            utc[local], self._lines[local], self._origin, self._timezone
        )
        utc -= clock_reading(self._origin) - summer_time.utc_offset(self._origin)
        if (far := abs(utc) >= END // 10**6).any():
            raise ValueError(f"line {self._lines[far.argmax()]} {_TOO_FAR}")
        return utc * 10**6

    def _numbers(self, cells: Cells, numbers: pa.ChunkedArray) -> I64:
        rough = np.asarray(numbers.cast(pa.float64()))
        if not (finite := np.isfinite(rough)).all():
            raise cells.fault(finite.argmin(), f"is not a {self._by}; {_NOT_A_READING}")
        tick, zero = Fraction(1), 0
        if self._by == "time":
            if self._is_spreadsheet_date(rough[0]):
                fix = "format it as a date, or set `tick`"
                raise cells.fault(0, f"looks like a spreadsheet's count of days; {fix}")
            tick = self._tick()
            if self._origin and (self._section.origin or rough[0] * tick >= END):
                if not self._origin.tzinfo:
                    raise ValueError("its times are Unix times, so give `origin` a time zone")
                zero = (self._origin - UNIX_ZERO) // MICROSECOND * 10**6
        if (far := abs(rough * float(tick) - float(zero)) >= END).any():
            raise cells.fault(far.argmax(), _TOO_FAR)
        factor = pa.scalar(f"{Decimal(tick.numerator) / tick.denominator:.15f}").cast(
            _EXACT_DECIMAL
        )
        keys = []
        for chunk in numbers.chunks:
            exact = pc.multiply(chunk.cast(_EXACT_DECIMAL, safe=False), factor)
            from_zero = pc.subtract(exact, pa.scalar(Decimal(zero)))
            keys.append(pc.round(from_zero).cast(pa.int64()))
        return np.concatenate(keys)

    def _is_spreadsheet_date(self, number: float) -> bool:
        if "tick" in self._section.model_fields_set or self._unit:
            return False
        if self._origin and abs(number - (self._origin.date() - _SPREADSHEET_DAY_ZERO).days) < 100:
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

    def _dates(self, cells: Cells) -> tuple[I64, Bool]:
        """Microseconds from 1970, in UTC unless the row is marked as one in local time."""
        clock, zones = (
            self._formatted(cells) if self._section.date_format else self._recognised(cells)
        )
        if not self._origin:
            raise ValueError(
                "its times are dates, so set `origin` of a source to when its clock was zero, "
                "as in 2025-03-18T14:30:00+01:00"
            )
        texts, places = _distinct(zones)
        texts = [text or self._zone for text in texts]
        if any(texts) and not self._origin.tzinfo:
            raise ValueError("its times have a time zone, so give `origin` one too")
        offsets, local = np.array([*map(_offset, texts)]), np.array(texts) == ""
        return clock - offsets[places], local[places]

    def _formatted(self, cells: Cells) -> tuple[I64, pa.ChunkedArray]:
        clock, zones = np.empty(len(cells.text), np.int64), []
        for row, text in enumerate(cells.text):
            try:
                moment = datetime.strptime(text.as_py(), self._section.date_format or "")
            except (ValueError, re.error):
                raise cells.fault(row, "does not fit `date_format`") from None
            clock[row] = clock_reading(moment) - summer_time.utc_offset(moment)
            zones.append("UTC" if moment.tzinfo else "")
        return clock, pa.chunked_array([zones])

    def _recognised(self, cells: Cells) -> tuple[I64, pa.ChunkedArray]:
        """Read dates of any usual spelling: the clock's microseconds from 1970, and its zone."""
        days, within, zones = zip(*map(_split_date, cells.text.chunks), strict=True)
        clock = self._midnights(cells, pa.chunked_array(days)) + np.concatenate(within)
        return clock, pa.chunked_array(zones)

    def _midnights(self, cells: Cells, day: pa.ChunkedArray) -> I64:
        texts, places = _distinct(day)
        readings: dict[str, list[int]] = {}
        for spelling in self._day_formats:
            read = readings[spelling] = []
            with suppress(ValueError):
                for text in texts:
                    read.append(clock_reading(datetime.strptime(text, spelling)))
        most = max(map(len, readings.values()))
        if most < len(texts):
            alone = re.match(r"\d\d?:\d\d", texts[most])
            fix = 'add a column "date"' if alone else "say how it is spelt in `date_format`"
            if re.fullmatch(r"\d{5}", texts[most]):
                fix = "format a spreadsheet's count of days as a date"
            fix = _NOT_A_READING if most else fix
            raise cells.fault((places == most).argmax(), f"is no date and time; {fix}")
        first, *others = fitting = [s for s, read in readings.items() if len(read) == most]
        if any(readings[other] != readings[first] for other in others):
            fix = 'set `date_format`, such as "%d/%m/%Y %H:%M:%S"'
            raise cells.fault(0, f"is a date whose day and month are ambiguous; {fix}")
        self._day_formats = fitting
        return np.array(readings[first])[places]


def _split_date(text: pa.Array) -> tuple[pa.Array, I64, pa.Array]:
    """The day, the microseconds from its midnight, and the zone."""
    one_line = pc.replace_substring_regex(text, r"\s\s+|\n", " ")
    day, *clock, half, zone = pc.extract_regex(one_line, _MOMENT).flatten()
    hour, minute, second = (
        np.asarray(pc.utf8_lpad(pc.replace_substring(part, ",", "."), 1, "0").cast("float64"))
        for part in clock
    )
    am, pm = (np.asarray(pc.equal(pc.ascii_upper(half), word)) for word in ("AM", "PM"))
    hour = np.where(am | pm, hour % 12 + 12 * pm, hour)
    return day, np.round((hour * 3600 + minute * 60 + second) * 1e6).astype(np.int64), zone


def _distinct(text: pa.ChunkedArray) -> tuple[list[str], I64]:
    """The different texts, and the place of each cell's among them."""
    distinct = text.unique()
    return distinct.to_pylist(), np.asarray(pc.index_in(text, distinct))


def _offset(zone: str) -> int:
    """How many microseconds a zone such as "GMT-04:00" is ahead of UTC."""
    if not (match := re.search(r"([-+])(\d\d?):?(\d\d)?$", zone)):
        return 0
    return int(f"{match[1]}{int(match[2]) * 60 + int(match[3] or 0)}") * 60 * 10**6
