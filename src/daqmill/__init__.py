"""Event building, triggering and reconstruction for physics data acquisition."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from daqmill.components.declare import Next as Next
    from daqmill.components.declare import factory as factory
    from daqmill.components.declare import folder as folder
    from daqmill.components.declare import processor as processor
    from daqmill.components.declare import trigger as trigger
    from daqmill.components.declare import unfolder as unfolder
    from daqmill.components.randomness import Random as Random
    from daqmill.components.testing import call as call
    from daqmill.config.units import Duration as Duration
    from daqmill.errors import ConfigError as ConfigError
    from daqmill.errors import RunError as RunError
    from daqmill.launch.run import run as run
    from daqmill.monitor.client import Control as Control
    from daqmill.outputs.reading import Run as Run
    from daqmill.outputs.reading import open as open

# Names load on first use, so that the command line starts without NumPy or Numba.
_HOMES = {
    "Next": "daqmill.components.declare",
    "factory": "daqmill.components.declare",
    "folder": "daqmill.components.declare",
    "processor": "daqmill.components.declare",
    "trigger": "daqmill.components.declare",
    "unfolder": "daqmill.components.declare",
    "call": "daqmill.components.testing",
    "Control": "daqmill.monitor.client",
    "Duration": "daqmill.config.units",
    "Random": "daqmill.components.randomness",
    "Run": "daqmill.outputs.reading",
    "open": "daqmill.outputs.reading",
    "ConfigError": "daqmill.errors",
    "RunError": "daqmill.errors",
    "run": "daqmill.launch.run",
}


def __dir__() -> list[str]:
    return [*_HOMES, "__version__"]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name not in _HOMES:
        raise AttributeError(f"module 'daqmill' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
