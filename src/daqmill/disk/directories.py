"""The directories of a run, and the locks that give each of its files one writer."""

import fcntl
import json
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

from daqmill.errors import RunError

# A lock is tried again this often. The wait is short beside the restart of a process.
_LOCK_RETRY_SECONDS = 0.02


def run_directory(output: Path, number: int) -> Path:
    return output / f"run-{number:06}"


def state_directory(run: Path) -> Path:
    """Return the directory for the files that only an unfinished run needs."""
    return run / ".state"


def remove_state(run: Path) -> None:
    """Remove the state of a run that has ended.

    A run that was stopped before the end of its files keeps its state, so that it can be resumed.
    """
    with suppress(OSError, ValueError):
        if json.loads((run / "summary.json").read_bytes()).get("stopped_at") is None:
            shutil.rmtree(state_directory(run), ignore_errors=True)


def lock(path: Path, complaint: str, wait_seconds: float = 5) -> IO[bytes]:
    """Lock `path` until the result is closed.

    An earlier owner may still be dying, so this waits. Then it raises RunError with `complaint`.
    """
    file = path.open("ab")
    deadline = time.monotonic() + wait_seconds
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                file.close()
                raise RunError(f"{path.parent}: {complaint}") from None
            time.sleep(_LOCK_RETRY_SECONDS)
        else:
            return file
