"""When each source's clock stood at zero, and whether the clocks of a run can be compared."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

from pydantic import PlainSerializer, PlainValidator

from daqmill.errors import ConfigError

if TYPE_CHECKING:
    from daqmill.config.schema import Config

SHARED = "shared"


def _instant(value: Any) -> datetime:
    """In the zone that it is written in. A day stands for its midnight in UTC."""
    if isinstance(value, str):
        for kind in (date, datetime):
            with suppress(ValueError):
                return _instant(kind.fromisoformat(value.strip().upper()))
    elif isinstance(value, datetime):
        if value.tzinfo:
            with suppress(OverflowError):
                return value.astimezone(UTC).astimezone(value.tzinfo)
    elif isinstance(value, date):
        return datetime(value.year, value.month, value.day, tzinfo=UTC)
    raise ValueError(f"{value} is no date and time with a zone; write it like 2025-03-18T14:30:00Z")


def _origin(value: Any) -> datetime | str:
    return SHARED if str(value).lower() == SHARED else _instant(value)


_AS_TEXT = PlainSerializer(lambda value: value if value == SHARED else value.isoformat())
Instant: TypeAlias = Annotated[datetime, PlainValidator(_instant), _AS_TEXT]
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
            origins.append(_instant(value))
    return min(origins, default=None)


def run_origin(config: "Config") -> datetime | None:
    """The instant that key 0 stands for, if any source says, in the zone that it says it in."""
    if recording := getattr(next(iter(config.sources.values())), "recording", None):
        return _instant(recording.origin) if recording.origin else None
    return earliest_origin(config.given) if config.build.by == "time" else None


def utc_origin(config: "Config") -> datetime | None:
    origin = run_origin(config)
    return origin and origin.astimezone(UTC)


def check_clocks(config: "Config") -> None:
    """Raises ConfigError if times would be compared that count from different origins."""
    if config.build.by != "time":
        return
    dated = any(source.zero for source in config.sources.values())
    clocks: dict[str, str] = {}
    for name, source in config.sources.items():
        if source.zero:
            clocks.setdefault("a date", name)
        elif source.origin != SHARED and (source.counts_from or dated):
            clocks.setdefault(source.counts_from or "an unknown time", name)
    if len(clocks) > 1:
        (one, first), (other, second) = sorted(clocks.items(), key=lambda c: c[0] != "a date")[:2]
        raise ConfigError(
            f"sources.{second}.origin: {second} counts from {other}, but {first} from {one}; "
            'give the date and time of each zero, or origin = "shared" if they share a clock'
        )
