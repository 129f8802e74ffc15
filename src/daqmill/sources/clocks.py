"""The dates in a source's table, which say when its clock stood at zero."""

from contextlib import suppress
from datetime import UTC, date, datetime, timedelta, timezone
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import PlainSerializer, PlainValidator

from daqmill.section import fold_case

# With this `origin`, the user vouches that a source counts from the same zero as the others.
SHARED = "shared"
# With this `origin`, a live source's clock is zeroed when each run starts.
START_OF_RUN = "start"
# The zone of a run's start. It is UTC, but nobody has said that a log's local times are in it.
UNSTATED_ZONE = timezone(timedelta(0), "UTC")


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
    word: str = fold_case(value)
    return word if word in (SHARED, START_OF_RUN) else instant_of(value)


_AS_TEXT = PlainSerializer(lambda value: value if isinstance(value, str) else value.isoformat())
Instant: TypeAlias = Annotated[datetime, PlainValidator(instant_of), _AS_TEXT]
Origin: TypeAlias = Annotated[
    datetime | Literal["start", "shared"], PlainValidator(_origin), _AS_TEXT
]


def picoseconds_between(earlier: datetime, later: datetime) -> int:
    return (later - earlier) // timedelta(microseconds=1) * 10**6
