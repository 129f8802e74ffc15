import json
import os
import signal
import time
from pathlib import Path


class Logbook:
    """Writes a line for each call. While the file `trouble` exists, it does what that says."""

    def __init__(self, path: Path):
        self.path = path

    def closed(self, run, file):
        self._write(["closed", file.path.name, file.path.stat().st_size, file.xxh128])

    def ended(self, run):
        summary = json.loads((run.folder / "summary.json").read_text())
        self._write(["ended", summary["run"], summary["status"], len(run.events)])

    def _write(self, entry):
        trouble = self.path.with_name("trouble")
        how = trouble.read_text() if trouble.exists() else ""
        if how == "raise":
            raise ValueError("the logbook is down")
        if how == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if how == "hang":
            time.sleep(1000)
        with self.path.open("a") as file:
            print(json.dumps(entry), file=file)


class WrongArguments:
    def closed(self, path):
        pass


def not_a_class(run):
    pass
