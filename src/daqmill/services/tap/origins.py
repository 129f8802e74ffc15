"""The comparison of a live source's fixed `origin` with the time at which its run began.

A date in the configuration is the same for every run. If the front end zeroes its clock for each
run, all runs but one would be dated too early, and would get old readings from their logs.
"""

from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any, NamedTuple

from daqmill.config.clocks import run_origin
from daqmill.config.schema import Config
from daqmill.errors import RunError
from daqmill.sources.clocks import START_OF_RUN
from daqmill.units import SECOND

# A front end may hold its rows for about this long, so they can be that much older than the run.
_HELD_SECONDS = 2.0


class ClockOriginProblem(NamedTuple):
    """A live source whose first row is dated before its run began."""

    text: str  # names the key, and says what to set
    zeroed: bool  # its clock is nearer to zero than to what it should show


def early_dates(
    config: Config, started: float, sources: Mapping[str, Any]
) -> Iterator[ClockOriginProblem]:
    """`sources` has the sources' reports, and `started` is the Unix time of the run's start."""
    for name, source in config.sources.items():
        if not source.live or source.follows or "first" not in sources.get(name, ()):
            continue
        for key, origin in _fixed_origins(config, name):
            first = sources[name]["first"]
            early = started - origin.timestamp() - first / SECOND
            if early > _HELD_SECONDS:
                text = (
                    f"{key} dates the first row of {name} {early:,.0f} s before the run began; if "
                    f'its clock is zeroed for each run, set sources.{name}.origin = "start"'
                )
                yield ClockOriginProblem(text, (first - source.total_offset) / SECOND < early)


def check_origins(config: Config, started: float, sources: Mapping[str, Any]) -> None:
    """Raises RunError if a zeroed clock would join rows with those of another time."""
    logs = any(condition.url for condition in config.conditions.values())
    if logs or len({source.zero for source in config.sources.values()} - {None}) > 1:
        for each in early_dates(config, started, sources):
            if each.zeroed:
                raise RunError(each.text)


def _fixed_origins(config: Config, name: str) -> Iterator[tuple[str, datetime]]:
    """The keys of the configuration that date this source's rows, each with its date of key 0."""
    source, origin = config.sources[name], run_origin(config)
    if origin is None:
        for log, condition in config.conditions.items():
            if condition.origin:
                yield f"conditions.{log}.origin", condition.origin
    elif source.origin != START_OF_RUN and not getattr(source, "epoch", None):
        fixed = (n for n, s in config.sources.items() if isinstance(s.origin, datetime))
        if dated := (name if source.zero else next(fixed, None)):
            yield f"sources.{dated}.origin", origin
