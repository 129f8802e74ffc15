"""Run control from Python. The command line uses it too, so it imports nothing heavy."""

import json
import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from daqmill.errors import ConfigError, RunError
from daqmill.monitor import access

if TYPE_CHECKING:
    from daqmill.config.settings import Settings

# `wait` goes on for this long without an answer, which lets a controller be restarted.
_RESTART_TIMEOUT_SECONDS = 60
# `wait` asks this often, so that a script can start its next run without a noticeable delay.
_POLL_SECONDS = 0.2
_CONNECTIONS: dict[str, type[HTTPConnection]] = {"http": HTTPConnection, "https": HTTPSConnection}


class Unreachable(RunError):
    """The error for a controller that does not answer."""


class Control:
    """A client of the controller of one partition.

    `url` is by default DAQMILL_URL, or else the address that `daqmill up` uses by default.
    The methods raise ConfigError for a wrong request, and RunError for one that is refused.
    """

    def __init__(
        self, url: str | None = None, token: str | None = None, timeout: float = 90
    ) -> None:
        url = url or os.environ.get("DAQMILL_URL") or access.URL
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self._connection_type = _CONNECTIONS[parts.scheme]
            self.port = parts.port or self._connection_type.default_port
        except (KeyError, ValueError):
            raise ConfigError(f"--url: write the controller's address like {access.URL}") from None
        self.host, self._path = parts.hostname or access.LOOPBACK, parts.path.rstrip("/")
        self._token, self._timeout = token or parts.fragment.removeprefix("token="), timeout

    def start(
        self,
        *,
        type: str = "",
        comment: str = "",
        events: float | str | None = None,
        duration: str | None = None,
        settings: "Settings" = (),
        without: Iterable[str] = (),
    ) -> int:
        """Start a run, and return its number.

        `duration` is a time, such as "10 min", and `settings` are as for `daqmill.run`.
        """
        from daqmill.config.settings import as_text  # It imports pydantic, which is slow.

        left_out = [without] if isinstance(without, str) else [*without]
        terms = {"type": type, "comment": comment, "events": events, "duration": duration}
        return self._command("start", terms | {"settings": as_text(settings), "without": left_out})

    def stop(self, run: int | None = None) -> int:
        """Stop the run, and return its number at once. What was read is still being written.

        Given a `run`, this and the next three methods are refused unless that is the current run.
        """
        return self._command("stop", {"run": run})

    def pause(self, run: int | None = None) -> int:
        """Stop reading the sources, and return the number of the run, which stays open."""
        return self._command("pause", {"run": run})

    def resume(self, run: int | None = None) -> int:
        """Go on with a paused run, and return its number."""
        return self._command("resume", {"run": run})

    def change(self, settings: "Settings", run: int | None = None) -> int:
        """Change parameters of components in the current run, and return the key from which on.

        `settings` are as for `start`. All of them take effect at that one key.
        """
        from daqmill.config.settings import as_text  # It imports pydantic, which is slow.

        body = {"settings": as_text(settings), "run": run}
        return int(self.request("POST", "change", body)["key"])

    def call(self, module: str, command: str, /, *texts: str, **arguments: Any) -> Any:
        """Have a module carry out one of its commands, and return the result.

        Give the arguments as keywords or, as on the command line, as texts such as "volts=50".
        """
        if texts and arguments:
            raise ConfigError(f"{module}.{command}: give all its arguments as keywords")
        body = {"module": module, "command": command, "arguments": [*texts] or arguments}
        return self.request("POST", "call", body, patient=True)["result"]

    def scale(self, pool: str, replicas: int) -> None:
        """Set the number of workers in a pool."""
        self.request("POST", "scale", {"pool": pool, "replicas": replicas})

    def status(self) -> dict[str, Any]:
        """The state of run control, with the rates, each source's health and any problems."""
        status: dict[str, Any] = self.request("GET", "status")
        return status

    def runs(self) -> list[dict[str, Any]]:
        """The latest runs of the partition, oldest first."""
        runs: list[dict[str, Any]] = self.request("GET", "runs")
        return runs

    def wait(self, run: int) -> dict[str, Any]:
        """Wait until `run` has ended and another could start. Returns its entry in `runs`."""
        answered_at = time.monotonic()
        while True:
            try:
                status, answered_at = self.status(), time.monotonic()
                if not (status["busy"] and status["run"] in (run, None)):
                    entries = [entry for entry in self.runs() if entry["run"] == run]
                    if not entries:
                        raise RunError(f"the controller knows no run {run}")
                    if entries[0]["status"] != "running":
                        return entries[0]
                    if status["state"] == "failed":
                        return entries[0] | {"status": "failed", "failure": status["failure"]}
                    if entries[0]["unfinished"]:
                        raise RunError(f"run {run} is unfinished; `daqmill finish` finishes it")
            except Unreachable:
                if time.monotonic() > answered_at + _RESTART_TIMEOUT_SECONDS:
                    raise
            time.sleep(_POLL_SECONDS)

    def scan(
        self,
        values: Mapping[str, Iterable[Any]],
        *,
        events: int | None = None,
        duration: str | None = None,
        together: bool = False,
        resume: bool = False,
        type: str = "scan",
        comment: str = "",
        settings: "Settings" = (),
        without: Iterable[str] = (),
        on_row: Callable[[dict[str, Any]], object] = lambda row: None,
    ) -> list[dict[str, Any]]:
        """Take a run for each of the `values` of some keys, and return a row of counts for each.

        Several keys take every combination of their values, unless they change `together`. With
        `resume`, the runs that the same scan has already taken are kept. The other options are
        those of `start`. Raises RunError if a run fails or is stopped early.
        """
        from daqmill.config.settings import as_text  # These import pydantic, which is slow.
        from daqmill.monitor.scan import Scan, steps_of

        options = {"type": type, "comment": comment, "events": events, "duration": duration}
        left_out = [without] if isinstance(without, str) else [*without]
        steps = steps_of(values, together)
        scan = Scan(
            self, steps, options | {"settings": as_text(settings), "without": left_out}, resume
        )
        rows: list[dict[str, Any]] = []
        try:
            while len(rows) < len(steps):
                try:
                    rows.append(scan.take(len(rows)))
                except Unreachable:
                    self._wait_for_restart()
                else:
                    on_row(rows[-1])
        except KeyboardInterrupt:
            scan.interrupt()
            raise
        return rows

    def _wait_for_restart(self) -> None:
        deadline = time.monotonic() + _RESTART_TIMEOUT_SECONDS
        while True:
            time.sleep(_POLL_SECONDS)
            try:
                self.status()
                return
            except Unreachable:
                if time.monotonic() > deadline:
                    raise

    def _command(self, verb: str, body: dict[str, Any]) -> int:
        return int(self.request("POST", verb, body)["run"])

    def request(
        self, method: str, name: str, body: dict[str, Any] | None = None, patient: bool = False
    ) -> Any:
        """Send a request to /api/`name`, and return the JSON of its answer.

        If it is `patient`, it waits for the answer without a timeout.
        """
        token = self._token or access.find_token(self.host, self.port)
        if not token.isascii() or not token.isprintable():
            raise ConfigError("DAQMILL_TOKEN: the token must be printable ASCII")
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {token}".strip()}
        where = f"{self.host}:{self.port}"
        try:
            with closing(
                self._connection_type(
                    self.host, self.port, timeout=None if patient else self._timeout
                )
            ) as connection:
                text = None if body is None else json.dumps(body, default=_as_json)
                connection.request(method, f"{self._path}/api/{name}", text, headers)
                response = connection.getresponse()
                answer = json.load(response)
        except (OSError, HTTPException, ValueError) as error:
            reason = getattr(error, "strerror", None) or "it gives no proper answer"
            raise Unreachable(
                f"no controller at {where} ({reason}); start one with `daqmill up`, or give --url"
            ) from None
        if response.status == HTTPStatus.OK:
            return answer
        errors = {400: ConfigError, 401: ConfigError, 413: ConfigError, 503: Unreachable}
        raise errors.get(response.status, RunError)(answer.get("detail", response.reason))


def _as_json(value: Any) -> Any:
    """NumPy's numbers and arrays in the types that JSON has."""
    if not hasattr(value, "tolist"):
        raise ConfigError(f"a request cannot hold a {type(value).__name__}")
    return value.tolist()
