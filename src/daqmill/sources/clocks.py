"""The dates in a source's table, which say when its clock stood at zero."""

from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import PlainSerializer, PlainValidator

from daqmill.section import fold_case

# With this `origin`, the user vouches that a source counts from the same zero as the others.
SHARED = "shared"


def instant_of(value: Any) -> datetime:
    """A date and time, in the zone that it is written in. A day alone means its midnight in UTC."""
    if isinstance(value, str):
        for kind in (date, datetime):
            with suppress(ValueError):
                return instant_of(kind.fromisoformat(value.strip().upper()))
    elif isinstance(value, datetime):
        if value.tzinfo:
            with suppress(OverflowError):
                return value.astimezone(UTC).astimezone(value.tzinfo)
    elif isinstance(value, date):
        return datetime(value.year, value.month, value.day, tzinfo=UTC)
    raise ValueError(
        f"{value} is not a date and time with a zone; write it like 2025-03-18T14:30:00Z"
    )


def _origin(value: Any) -> datetime | str:
    return SHARED if fold_case(value) == SHARED else instant_of(value)


_AS_TEXT = PlainSerializer(lambda value: value if value == SHARED else value.isoformat())
Instant: TypeAlias = Annotated[datetime, PlainValidator(instant_of), _AS_TEXT]
Origin: TypeAlias = Annotated[datetime | Literal["shared"], PlainValidator(_origin), _AS_TEXT]


def picoseconds_between(earlier: datetime, later: datetime) -> int:
    return (later - earlier) // timedelta(microseconds=1) * 10**6
