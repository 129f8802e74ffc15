"""Where a run keeps things, and who may write there."""

import fcntl
import json
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

from daqmill.errors import RunError


def run_directory(output: Path, number: int) -> Path:
    return output / f"run-{number:06}"


def state_directory(run: Path) -> Path:
    """What only an unfinished run needs."""
    return run / ".state"


def remove_state(run: Path) -> None:
    """After a run's end. One that was stopped part of the way through its files may go on."""
    with suppress(OSError, ValueError):
        if json.loads((run / "summary.json").read_bytes()).get("stopped_at") is None:
            shutil.rmtree(state_directory(run), ignore_errors=True)


def lock(path: Path, complaint: str, wait_seconds: float = 5) -> IO[bytes]:
    """Own `path` until the result is closed. An owner that is dying gets `wait_seconds` seconds."""
    file = path.open("ab")
    deadline = time.monotonic() + wait_seconds
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                file.close()
                raise RunError(f"{path.parent}: {complaint}") from None
            time.sleep(0.02)
        else:
            return file
