"""The origin of a run's keys, and whether the clocks of its sources can be compared."""

from datetime import UTC, datetime

from daqmill.config.schema import Config, earliest_origin
from daqmill.errors import ConfigError
from daqmill.sources.clocks import SHARED, START_OF_RUN, instant_of


def run_origin(config: Config) -> datetime | None:
    """The instant that key 0 stands for, in the zone that its source gives. None if unknown."""
    if recording := config.recording:
        return instant_of(recording.origin) if recording.origin else None
    return earliest_origin(config.sources)


def utc_origin(config: Config) -> datetime | None:
    """The run's origin in UTC."""
    origin = run_origin(config)
    return origin and origin.astimezone(UTC)


def check_clocks(config: Config) -> None:
    """Raises ConfigError if times would be compared that count from different origins."""
    if config.build.by != "time":
        return
    for name, condition in config.conditions.items():
        if condition.origin and config.counts_from_start:
            raise ConfigError(
                f'conditions.{name}.origin: with a source\'s origin = "start", key 0 has another '
                "date in each run; remove it, and give the log's `timezone`"
            )
    dated = any(source.zero for source in config.sources.values())
    clocks: dict[str, str] = {}  # for each kind of zero, the first source that counts from it
    for name, source in config.sources.items():
        if source.zero:
            clocks.setdefault("a date", name)
        elif source.origin != SHARED and source.by_time and (source.counts_from or dated):
            clocks.setdefault(source.counts_from or "an unknown time", name)
    if len(clocks) > 1:
        (one, first), (other, second) = sorted(clocks.items(), key=lambda c: c[0] != "a date")[:2]
        if config.sources[first].origin == START_OF_RUN:
            raise ConfigError(
                f"sources.{second}.origin: {second} counts from {other}, but {first} from the "
                'start of the run; set origin = "start" if its clock is zeroed then too, or else '
                "the date and time of its zero"
            )
        raise ConfigError(
            f"sources.{second}.origin: {second} counts from {other}, but {first} from {one}; "
            'give the date and time of each zero, or origin = "shared" if they share a clock'
        )
