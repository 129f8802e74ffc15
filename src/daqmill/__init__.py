"""Event building, triggering and reconstruction for physics data acquisition."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from daqmill.errors import ConfigError as ConfigError
    from daqmill.outputs.reading import Run as Run
    from daqmill.outputs.reading import open as open

# Names load on first use, so that the command line starts without NumPy or Numba.
_HOMES = {
    "Run": "daqmill.outputs.reading",
    "open": "daqmill.outputs.reading",
    "ConfigError": "daqmill.errors",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'daqmill' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
