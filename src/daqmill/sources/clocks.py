"""When each source's clock stood at zero, and whether the clocks of a run can be compared."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import PlainSerializer, PlainValidator

SHARED = "shared"


def instant_of(value: Any) -> datetime:
    """In the zone that it is written in. A day stands for its midnight in UTC."""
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
    raise ValueError(f"{value} is no date and time with a zone; write it like 2025-03-18T14:30:00Z")


def _origin(value: Any) -> datetime | str:
    return SHARED if str(value).lower() == SHARED else instant_of(value)


_AS_TEXT = PlainSerializer(lambda value: value if value == SHARED else value.isoformat())
Instant: TypeAlias = Annotated[datetime, PlainValidator(instant_of), _AS_TEXT]
Origin: TypeAlias = Annotated[datetime | Literal["shared"], PlainValidator(_origin), _AS_TEXT]


def picoseconds_between(earlier: datetime, later: datetime) -> int:
    return (later - earlier) // timedelta(microseconds=1) * 10**6


def earliest_origin(given: Mapping[str, Any]) -> datetime | None:
    """The run's origin, from a configuration that is still being validated."""

    def inside(tables: Iterable[Any], key: str) -> list[Any]:
        items = (item for table in tables if isinstance(table, dict) for item in table.items())
        return [value for name, value in items if key in ("*", name.lower())]

    origins = []
    for value in inside(inside(inside([given], "sources"), "*"), "origin"):
        with suppress(ValueError):
            origins.append(instant_of(value))
    return min(origins, default=None)
