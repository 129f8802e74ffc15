"""`daqmill.run`."""

import logging
from collections.abc import Mapping
from os import PathLike
from typing import Any

from daqmill.config.load import load
from daqmill.config.settings import Settings
from daqmill.errors import RunError
from daqmill.launch.supervisor import take_run
from daqmill.runs.reading import Run

log = logging.getLogger(__name__)


def run(
    config: str | PathLike[str] | Mapping[str, Any],
    *,
    settings: Settings = (),
    broker: str | None = None,
    resume: bool = False,
) -> Run:
    """Take one run, to the end of its input or to Ctrl-C, and open it.

    `config` is a TOML file or the same tables as a dict; the other arguments are the options of
    `daqmill run`. `settings` is `{"build.timeslice": "1 ms"}` or `["build.timeslice=1ms"]`.
    Raises ConfigError before a run is made, and RunError if it fails.
    """
    directory, failure = take_run(load(config, settings), broker, resume, lambda _: None)
    if failure:
        raise RunError(f"{directory.name} failed: {failure}")
    taken = Run(directory)
    if taken.summary["status"] == "degraded":
        log.warning("%s is degraded; its `summary` has the counts", directory.name)
    for warning in taken.summary["warnings"]:
        log.warning("%s: %s", directory.name, warning)
    return taken
