"""Quantities as users type them: "100 ns", "1/512 ns", "4 MB"."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime, tzinfo
from fractions import Fraction
from typing import Annotated, Any, TypeAlias
from zoneinfo import ZoneInfo, available_timezones

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, PlainValidator

SECOND = 10**12  # in picoseconds, the unit of all times
# Keys are 64-bit picoseconds, which reach 104 days either way.
MAX_TIME_PICOSECONDS = 100 * 86400 * SECOND

_TIMES = {"ps": 1, "ns": 10**3, "us": 10**6, "ms": 10**9, "s": SECOND}
_TIMES |= {"min": 60 * SECOND, "h": 3600 * SECOND}
# People also write times in these words, with or without a final s.
_TIME_WORDS = {"second": SECOND, "sec": SECOND, "minute": 60 * SECOND, "min": 60 * SECOND}
_TIME_WORDS |= {"hour": 3600 * SECOND, "hr": 3600 * SECOND, "day": 86400 * SECOND}
_FREQUENCIES = {"Hz": 1, "kHz": 10**3, "MHz": 10**6, "GHz": 10**9}
_SIZES = {"B": 1, "kB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
_SIZES |= {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_QUANTITY = re.compile(r"\s*([-+]?(?:\d+/[1-9]\d*|(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d\d?)?))\s*(\S+)\s*")


def _quantity(
    text: Any, units: Mapping[str, int], what: str, example: str, words: Mapping[str, int] = {}
) -> Fraction:
    factors = {unit.casefold(): factor for unit, factor in units.items()}
    factors |= {word + plural: factor for word, factor in words.items() for plural in ("", "s")}
    match = _QUANTITY.fullmatch(str(text).casefold().replace("\N{GREEK SMALL LETTER MU}", "u"))
    if not match or match[2] not in factors:
        raise ValueError(
            f'{text!r} is not {what}; write it like "{example}", in {", ".join(units)}'
        )
    return Fraction(match[1]) * factors[match[2]]


def exact_picoseconds(text: Any) -> Fraction:
    """Read a time such as "1/512 ns". Raises ValueError."""
    value = _quantity(text, _TIMES, "a time", "100 ns", _TIME_WORDS)
    if abs(value) > MAX_TIME_PICOSECONDS:
        raise ValueError(f"{text!r} is more than the limit of 100 days")
    return value


def picoseconds(text: Any) -> int:
    return round(exact_picoseconds(text))


def _tick(text: Any) -> Fraction:
    """The period of a clock in picoseconds, from a time or from a frequency."""
    if str(text).strip().lower().endswith("hz"):
        frequency = _quantity(text, _FREQUENCIES, "a frequency", "125 MHz")
        tick = SECOND / frequency if frequency else frequency
    else:
        tick = exact_picoseconds(text)
    if tick <= 0:
        raise ValueError("must be above 0")
    return tick


def time_zone(text: str) -> tzinfo:
    """The zone for a name such as "Europe/Berlin", or an offset such as "+01:00"."""
    with suppress(ValueError):
        return datetime.strptime(text, "%z").tzinfo or UTC
    names = {name.lower(): name for name in available_timezones()}
    if name := names.get(text.strip().lower().replace(" ", "_")):
        return ZoneInfo(name)
    raise ValueError(f'{text!r} is not a time zone; write it like "Europe/Berlin" or "+01:00"')


def size_in_bytes(text: Any) -> int:
    return round(_quantity(text, _SIZES, "a size", "4 MB"))


def time_text(picoseconds: int | Fraction) -> str:
    """A time in the largest unit that gives it exactly."""
    unit = next((u for u in reversed(_TIMES) if picoseconds % _TIMES[u] == 0), "ps")
    return f"{Fraction(picoseconds) / _TIMES[unit]} {unit if picoseconds else 's'}"


def size_text(size: int) -> str:
    """The shortest text that gives a size exactly."""
    return min((f"{size // n} {unit}" for unit, n in _SIZES.items() if size % n == 0), key=len)


# A time is held as integer picoseconds, and a size as bytes.
Time: TypeAlias = Annotated[int, BeforeValidator(picoseconds), PlainSerializer(time_text)]
Duration: TypeAlias = Annotated[Time, Field(gt=0)]
Tick: TypeAlias = Annotated[Fraction, PlainValidator(_tick), PlainSerializer(time_text)]
TimeZone: TypeAlias = Annotated[str, AfterValidator(lambda text: time_zone(text) and text)]
Size: TypeAlias = Annotated[
    int, BeforeValidator(size_in_bytes), Field(gt=0), PlainSerializer(size_text)
]
