"""Services, formats and components are found through entry points, daqmill's own included."""

from functools import cache
from importlib.metadata import EntryPoints, entry_points
from typing import Any

from daqmill.errors import suggest


@cache
def installed(group: str) -> EntryPoints:
    return entry_points(group=f"daqmill.{group}")


def load(group: str, name: str) -> Any:
    """The object registered as `name` in `daqmill.<group>`. Raises ValueError if there is none."""
    points = installed(group)
    if name not in points.names:
        raise ValueError(f"{name!r} is unknown; {suggest(name, points.names)}")
    return points[name].load()
