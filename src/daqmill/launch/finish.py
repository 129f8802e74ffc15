"""Finishes the runs that a crash has left open, each with the configuration that it was taken with.

Such a run is stopped at once: what it had read is written, and its files are closed.
"""

import json
import logging
import math
from contextlib import closing, suppress
from pathlib import Path

from daqmill.config.load import validate
from daqmill.config.schema import Config
from daqmill.disk.directories import run_directory, state_directory
from daqmill.errors import ConfigError, RunError
from daqmill.launch.hook_process import ENDING_WAIT_SECONDS
from daqmill.launch.run import supervise_run
from daqmill.launch.stop_signal import RunAbandoned
from daqmill.runs.ending import EndedBy
from daqmill.runs.journal import SETUP_NAME
from daqmill.runs.ledger import RUNNING, Ledger, RunRecord
from daqmill.runs.reading import is_run
from daqmill.runs.unfinished import is_unfinished
from daqmill.section import find_key, value_of

log = logging.getLogger(__name__)

# The ledger leaves these tables out, because they may be mended at any time.
_PRESENT_TABLES = ("hooks", "alarms")


def runs_to_finish(config: Config, number: int | None = None) -> list[RunRecord]:
    """All unfinished runs of the partition, or the run `number`, which may also have failed."""
    with closing(Ledger(config.output)) as ledger:
        entries = ledger.runs(config.partition)
    if number is None:
        return [entry for entry in entries if is_unfinished(config.output, entry)]
    entry = next((each for each in entries if each.number == number), None)
    if entry is None or not run_directory(config.output, number).is_dir():
        raise ConfigError(f"{config.output}: has no run {number} of partition {config.partition}")
    if entry.status != "failed" and not is_unfinished(config.output, entry):
        state = "being taken" if entry.status == RUNNING else entry.status
        raise ConfigError(f"run {number} is {state}; only an unfinished or failed run is finished")
    return [entry]


def finish_run(config: Config, entry: RunRecord, hook_seconds: float = math.inf) -> Path:
    """Finish a run in the output of `config`, and return its directory.

    Raises ConfigError if its own configuration no longer works, and RunError if it fails.
    """

    def reopen(ledger: Ledger, _: Config) -> RunRecord:
        cause = entry.ended_by or (EndedBy.STOP if entry.draining else EndedBy.CRASH)
        ledger.update(entry.number, status=RUNNING, failure="", draining=True, ended_by=cause)
        return entry

    own = _own_configuration(config, entry)
    _require_all_state_here(own, entry)
    directory, failure = supervise_run(own, None, reopen, lambda _: None, hook_seconds)
    if failure:
        raise RunError(f"{directory.name} failed: {failure}")
    return directory


def finish_before_up(config: Config) -> None:
    """Finish the runs of run control that the services of `config` will not take up."""
    with closing(Ledger(config.output)) as ledger:
        taken_up = ledger.latest(config)
    for entry in runs_to_finish(config):
        if entry.terms is None or entry == taken_up:
            continue
        log.warning("run %d was left open; finishing it with its own configuration", entry.number)
        try:
            finish_run(config, entry, ENDING_WAIT_SECONDS)
        except RunAbandoned:
            raise
        except (ConfigError, RunError) as error:
            log.warning("run %d could not be finished: %s", entry.number, error)


def _require_all_state_here(config: Config, entry: RunRecord) -> None:
    """A run that had begun on several hosts would otherwise be ended without its data."""
    directory, terms = run_directory(config.output, entry.number), json.loads(entry.terms or "{}")
    live = {name for name, source in config.sources.items() if source.live}
    sources = live.difference(terms.get("without", ()))
    spools = (state_directory(directory) / f"seb-{name}" for name in sources)
    if entry.anchor_source is not None and not (
        is_run(directory) and all(map(Path.is_dir, spools))
    ):
        raise ConfigError(
            f"{directory}: lacks the files of its tap or of an SEB. If those ran on other hosts, "
            "start the services with the run's configuration again, and then stop the run"
        )


def _own_configuration(config: Config, entry: RunRecord) -> Config:
    tables, directory = json.loads(entry.configuration), config.directory
    with suppress(FileNotFoundError):  # The run may have died before its tap began.
        setup = run_directory(config.output, entry.number) / SETUP_NAME
        directory = Path(json.loads(setup.read_bytes())["folder"])
    for name in _PRESENT_TABLES:
        if (table := value_of(config.given, name)) is not None:
            tables[name] = table
    tables[find_key(tables, "output")] = str(config.output)
    return validate(tables, directory)
