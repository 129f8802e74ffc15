"""Event building, triggering and reconstruction for physics data acquisition."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from daqmill.components.model.declare import Next as Next
    from daqmill.components.model.declare import factory as factory
    from daqmill.components.model.declare import folder as folder
    from daqmill.components.model.declare import processor as processor
    from daqmill.components.model.declare import trigger as trigger
    from daqmill.components.model.declare import unfolder as unfolder
    from daqmill.components.model.randomness import Random as Random
    from daqmill.components.testing import call as call
    from daqmill.data.links import linked as linked
    from daqmill.errors import ConfigError as ConfigError
    from daqmill.errors import RunError as RunError
    from daqmill.launch.run import run as run
    from daqmill.launch.series import replay as replay
    from daqmill.monitor.client import Control as Control
    from daqmill.runs.following import follow as follow
    from daqmill.runs.reading import Run as Run
    from daqmill.runs.reading import open as open
    from daqmill.units import Duration as Duration

# Names load on first use, so that the command line starts without NumPy or Numba.
_HOMES = {
    "Next": "daqmill.components.model.declare",
    "factory": "daqmill.components.model.declare",
    "folder": "daqmill.components.model.declare",
    "processor": "daqmill.components.model.declare",
    "trigger": "daqmill.components.model.declare",
    "unfolder": "daqmill.components.model.declare",
    "call": "daqmill.components.testing",
    "linked": "daqmill.data.links",
    "Control": "daqmill.monitor.client",
    "Duration": "daqmill.units",
    "Random": "daqmill.components.model.randomness",
    "Run": "daqmill.runs.reading",
    "follow": "daqmill.runs.following",
    "open": "daqmill.runs.reading",
    "ConfigError": "daqmill.errors",
    "RunError": "daqmill.errors",
    "run": "daqmill.launch.run",
    "replay": "daqmill.launch.series",
}


def __dir__() -> list[str]:
    return [*_HOMES, "__version__"]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name not in _HOMES:
        raise AttributeError(f"module 'daqmill' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
