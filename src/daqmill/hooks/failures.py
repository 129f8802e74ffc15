"""The file in which the hook process tells the tap beside it which hooks are failing."""

import json
from contextlib import suppress
from pathlib import Path

from daqmill.config.schema import Config
from daqmill.disk.durable import write_whole


def record_failures(config: Config, failures: dict[str, str]) -> None:
    """Record the latest failure of each hook that fails. A full disk must not stop the hooks."""
    with suppress(OSError):
        if failures:
            write_whole(_path(config), json.dumps(failures).encode())
        else:
            _path(config).unlink(missing_ok=True)


def recorded_failures(config: Config) -> dict[str, str]:
    """The latest failure of each hook of this configuration that fails."""
    with suppress(OSError, ValueError):
        recorded = json.loads(_path(config).read_bytes()) if config.hooks else {}
        return {name: recorded[name] for name in config.hooks if name in recorded}
    return {}


def _path(config: Config) -> Path:
    return config.output / f".{config.partition}.hook-failures-v1.json"
