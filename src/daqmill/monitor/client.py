"""Run control from Python. The command line uses it too, so it imports nothing heavy."""

import json
import os
import time
from collections.abc import Iterable
from contextlib import closing
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from daqmill.config.settings import Settings, as_text
from daqmill.errors import ConfigError, RunError
from daqmill.monitor import access

# How long `wait` bears with a controller that is being restarted.
_PATIENCE = 60
_CONNECTIONS: dict[str, type[HTTPConnection]] = {"http": HTTPConnection, "https": HTTPSConnection}


class Unreachable(RunError):
    """The controller does not answer."""


class Control:
    """The controller of one partition, at `url`: by default DAQMILL_URL, or that of `daqmill up`.

    The methods raise ConfigError for a wrong request, and RunError for one that is refused.
    """

    def __init__(
        self, url: str | None = None, token: str | None = None, timeout: float = 90
    ) -> None:
        url = url or os.environ.get("DAQMILL_URL") or access.URL
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self._kind = _CONNECTIONS[parts.scheme]
            self.port = parts.port or self._kind.default_port
        except (KeyError, ValueError):
            raise ConfigError(f"--url: write the controller's address like {access.URL}") from None
        self.host, self._path = parts.hostname or access.LOOPBACK, parts.path.rstrip("/")
        self._token, self._timeout = token or parts.fragment.removeprefix("token="), timeout

    def start(
        self,
        *,
        type: str = "",
        comment: str = "",
        events: int | None = None,
        duration: str | None = None,
        settings: Settings = (),
        without: Iterable[str] = (),
    ) -> int:
        """Start a run, and return its number.

        `duration` is a time, such as "10 min", and `settings` are as for `daqmill.run`.
        """
        left_out = [without] if isinstance(without, str) else [*without]
        terms = {"type": type, "comment": comment, "events": events, "duration": duration}
        return self._command("start", terms | {"settings": as_text(settings), "without": left_out})

    def stop(self) -> int:
        """Returns the run's number at once; the run then drains."""
        return self._command("stop", {})

    def pause(self) -> int:
        return self._command("pause", {})

    def resume(self) -> int:
        return self._command("resume", {})

    def scale(self, pool: str, replicas: int) -> None:
        self._ask("POST", "scale", {"pool": pool, "replicas": replicas})

    def status(self) -> dict[str, Any]:
        status: dict[str, Any] = self._ask("GET", "status")
        return status

    def runs(self) -> list[dict[str, Any]]:
        """The latest runs of the partition, oldest first."""
        runs: list[dict[str, Any]] = self._ask("GET", "runs")
        return runs

    def wait(self, run: int) -> dict[str, Any]:
        """Until the run has ended, and another could start. Returns its entry in `runs`."""
        heard = time.monotonic()
        while True:
            try:
                status, heard = self.status(), time.monotonic()
                if not (status["busy"] and status["run"] in (run, None)):
                    entries = [entry for entry in self.runs() if entry["run"] == run]
                    if not entries:
                        raise RunError(f"the controller knows no run {run}")
                    if entries[0]["status"] != "running":
                        return entries[0]
                    if status["state"] == "failed":
                        return entries[0] | {"status": "failed", "failure": status["failure"]}
            except Unreachable:
                if time.monotonic() > heard + _PATIENCE:
                    raise
            time.sleep(0.2)

    def _command(self, verb: str, body: dict[str, Any]) -> int:
        return int(self._ask("POST", verb, body)["run"])

    def _ask(self, method: str, name: str, body: dict[str, Any] | None = None) -> Any:
        token = self._token or access.find_token(self.host, self.port)
        if not token.isascii() or not token.isprintable():
            raise ConfigError("DAQMILL_TOKEN: must be printable ASCII")
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {token}".strip()}
        where = f"{self.host}:{self.port}"
        try:
            with closing(self._kind(self.host, self.port, timeout=self._timeout)) as connection:
                text = None if body is None else json.dumps(body)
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
