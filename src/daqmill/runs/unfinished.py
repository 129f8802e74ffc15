"""Unfinished runs: those that the ledger has as open, although no controller has them."""

import fcntl
from pathlib import Path
from typing import IO, Any

from daqmill.disk.directories import lock, run_directory, state_directory
from daqmill.runs.ledger import RUNNING, RunRecord

_LOCK_NAME = "controller.lock"


def lock_run(directory: Path) -> IO[bytes]:
    """Take a run as its controller, until the result is closed. Raises RunError if it has one."""
    state_directory(directory).mkdir(exist_ok=True)
    return lock(state_directory(directory) / _LOCK_NAME, "another controller has this run")


def is_unfinished(output: Path, entry: RunRecord) -> bool:
    """Whether all processes of an open run are gone. One whose directory is gone is past help."""
    directory = run_directory(output, entry.number)
    if entry.status != RUNNING or not directory.is_dir():
        return False
    try:
        with (state_directory(directory) / _LOCK_NAME).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except FileNotFoundError:
        pass
    return True


def listed(output: Path, entry: RunRecord) -> dict[str, Any]:
    """The run as `daqmill runs --json` prints it."""
    return entry.listed() | {"unfinished": is_unfinished(output, entry)}
