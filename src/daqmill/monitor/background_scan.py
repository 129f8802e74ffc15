"""A scan that the controller takes by itself, so that it goes on when the page is closed."""

import json
import threading
from contextlib import suppress
from typing import Any

from daqmill.config.schema import Config
from daqmill.disk.durable import write_whole
from daqmill.errors import ConfigError, RunError, explain
from daqmill.monitor.scan import Controller, Scan, parse_values, steps_of

# A scan that is being stopped is looked at this often, since it may just be starting a run.
_STOP_POLL_SECONDS = 0.2


class BackgroundScan:
    """The latest scan that was asked for over HTTP, and the thread that takes its runs.

    Its request is kept in a file, so that it can be resumed after a restart of the controller.
    """

    def __init__(self, controller: Controller, config: Config) -> None:
        self._controller, self._lock = controller, threading.Lock()
        self._path = config.output / f".{config.partition}.scan-v1.json"
        self._running: tuple[Scan, threading.Thread, threading.Event] | None = None
        self._record: dict[str, Any] = {}
        with suppress(OSError, ValueError):
            self._record = json.loads(self._path.read_bytes())

    def status(self) -> dict[str, Any] | None:
        """Its `scan` number, its `steps`, whether it is `running`, and its `failure` if any."""
        if not (record := self._record):
            return None
        running = self._running is not None and self._running[1].is_alive()
        failure = "" if running else record["failure"]
        return {key: record[key] for key in ("scan", "steps")} | {
            "running": running,
            "failure": failure,
        }

    def start(self, values: list[str], together: bool, options: dict[str, Any]) -> int:
        """Check a scan of these KEY=VALUES, begin it, and return its number."""
        return self._begin({"values": values, "together": together, "options": options}, False)

    def resume(self, number: int) -> int:
        self._refuse_other(number)
        return self._begin(self._record["request"], True)

    def stop(self, number: int) -> int:
        """Stop the scan and its run, and wait until that is written."""
        self._refuse_other(number)
        if self._running:
            scan, thread, stopping = self._running
            stopping.set()
            while thread.is_alive():
                with suppress(RunError):  # Its run may have ended just now.
                    scan.interrupt()
                thread.join(_STOP_POLL_SECONDS)
        return number

    def _refuse_other(self, number: int) -> None:
        if number != self._record.get("scan"):
            raise RunError(f"scan {number} is not the latest scan that the controller has taken")

    def _begin(self, request: dict[str, Any], resume: bool) -> int:
        with self._lock:
            if (self.status() or {}).get("running"):
                raise RunError(f"scan {self._record['scan']} is going on")
            if not resume and self._controller.status()["busy"]:
                raise RunError("cannot start a scan: a run is going on")
            values = dict(map(parse_values, request["values"]))
            if len(values) < len(request["values"]):
                raise ConfigError("a key is given twice; give all its values at once")
            steps = steps_of(values, request["together"])
            # A scan that has taken no run yet is not in the ledger, and begins anew.
            known = {entry["terms"].get("scan") for entry in self._controller.runs()}
            resume = resume and self._record["scan"] in known
            scan = Scan(self._controller, steps, request["options"], resume)
            stopping = threading.Event()
            thread = threading.Thread(target=self._take, args=(scan, stopping), daemon=True)
            # This stands in the file until the thread has ended in any other way.
            failure = "the scan has ended, and can be resumed, because the controller was restarted"
            self._save(scan=scan.number, steps=len(steps), request=request, failure=failure)
            thread.start()
            self._running = scan, thread, stopping
        return scan.number

    def _take(self, scan: Scan, stopping: threading.Event) -> None:
        try:
            for step in range(self._record["steps"]):
                if stopping.is_set():
                    raise RunError(f"the scan was stopped before step {step + 1}")
                scan.take(step)
        except Exception as error:
            self._save(failure=explain(error))
        else:
            self._save(failure="")

    def _save(self, **news: Any) -> None:
        self._record = self._record | news
        with suppress(OSError):  # The run that fails for the same cause will tell of it.
            write_whole(self._path, json.dumps(self._record).encode())
