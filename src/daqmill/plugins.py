"""The look-up of services, formats and components by entry point, daqmill's own included."""

from functools import cache
from importlib.metadata import EntryPoints, entry_points
from typing import Any

from daqmill.errors import one_line, suggest


@cache
def installed(group: str) -> EntryPoints:
    """The entry points in `daqmill.<group>`."""
    return entry_points(group=f"daqmill.{group}")


def load(group: str, name: str) -> Any:
    """The object registered as `name` in `daqmill.<group>`.

    Raises ValueError if there is none, or if it cannot be imported.
    """
    points = installed(group)
    if name not in points.names:
        raise ValueError(f"{name!r} is unknown; {suggest(name, points.names)}")
    try:
        return points[name].load()
    except KeyboardInterrupt:  # Ctrl-C during an import is no fault of the plug-in.
        raise
    except BaseException as error:
        raise ValueError(f"{name!r} cannot be imported: {one_line(error)}") from error
