"""Takes one run, for `daqmill run` and `daqmill.run`."""

import logging
import math
from collections.abc import Callable, Mapping
from contextlib import closing
from os import PathLike
from pathlib import Path
from typing import Any

from daqmill.config.load import load
from daqmill.config.schema import Config
from daqmill.config.settings import Settings
from daqmill.disk.directories import remove_state, run_directory
from daqmill.errors import ConfigError, RunError
from daqmill.launch.stop_signal import RunAbandoned, stop_on_signal
from daqmill.launch.supervisor import supervise
from daqmill.monitor import problems
from daqmill.monitor.alarms import raise_without_controller
from daqmill.runs.journal import last_record
from daqmill.runs.ledger import Ledger, RunRecord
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


def take_run(
    config: Config, broker: str | None, resume: bool, progress: Callable[[dict[str, Any]], None]
) -> tuple[Path, str]:
    """Returns the run's directory, and why the run failed if it did. `progress` gets summaries."""
    return supervise_run(config, broker, Ledger.reopen if resume else Ledger.begin, progress)


def supervise_run(
    config: Config,
    broker: str | None,
    open_run: Callable[[Ledger, Config], RunRecord],
    progress: Callable[[dict[str, Any]], None],
    hook_seconds: float = math.inf,
) -> tuple[Path, str]:
    """Do what `take_run` does, with the run that `open_run` gives once `config` is checked."""
    with supervise(config, broker, hook_seconds) as supervisor, stop_on_signal() as stop:
        with closing(Ledger(config.output)) as ledger:
            number = open_run(ledger, config).number
        directory = run_directory(config.output, number)
        supervisor.take_one_run(number)
        try:
            while True:
                ending = supervisor.poll()
                if record := last_record(directory):
                    progress(record["summary"])
                # A controller that has left on SIGTERM gives no status, and is started again.
                if ending and ending.status:
                    failure = ending.failure
                    supervisor.wait_for_exits()
                    break
                if stop.is_set():
                    supervisor.stop_run()
        except (ConfigError, RunError) as error:
            failure = str(error)
            if not isinstance(error, RunAbandoned):
                raise_without_controller(config, problems.of_failure(number, failure))
    if not failure:
        remove_state(directory)
    return directory, failure
