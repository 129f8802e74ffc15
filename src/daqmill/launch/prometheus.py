"""A Prometheus on loopback for one partition, which ends with the process that started it."""

import json
import shutil
import subprocess
import time
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Self

from daqmill.config.schema import Config
from daqmill.errors import ConfigError, RunError
from daqmill.monitor.access import LOOPBACK

# Prometheus is ended when the shell's input closes, as it does on its parent's kill -9.
_SCRIPT = 'exec 3<&0; (read -r _ <&3; kill -s TERM $$) & exec "$0" "$@"'
# Prometheus reads its stored data when it starts, which can take many seconds.
_START_TIMEOUT_SECONDS = 60


def targets_file(config: Config) -> Path:
    """Where `daqmill up` lists the addresses to scrape, for `file_sd_configs`."""
    return config.output / f"{config.partition}.targets.json"


class LocalPrometheus:
    """A Prometheus server that scrapes the processes of one `daqmill up`."""

    def __init__(self, config: Config, port: int, rules: Path | None) -> None:
        program = shutil.which("prometheus")
        if program is None:
            raise ConfigError("--prometheus needs the program `prometheus` on the PATH")
        if rules and not rules.is_file():
            raise ConfigError(f"--rules: {rules} is not a file")
        self._program, self.address = program, f"{LOOPBACK}:{port}"
        self._directory = config.output / f"{config.partition}.prometheus"
        job = {"job_name": "daqmill", "file_sd_configs": [{"files": [str(targets_file(config))]}]}
        self._settings = {
            "global": {"scrape_interval": "5s", "evaluation_interval": "5s"},
            "rule_files": [str(rules.absolute())] if rules else [],
            "scrape_configs": [job],
        }

    def __enter__(self) -> Self:
        self._directory.mkdir(parents=True, exist_ok=True)
        (self._directory / "prometheus.yml").write_text(json.dumps(self._settings))
        with (self._directory / "log").open("w") as log:
            self._process = subprocess.Popen(
                ["sh", "-c", _SCRIPT, self._program, f"--web.listen-address={self.address}"],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=self._directory,
                start_new_session=True,
            )
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            if self._is_ready():
                return self
            time.sleep(0.1)
        self.__exit__()
        lines = (self._directory / "log").read_text(errors="replace").strip().splitlines()
        raise RunError("\n".join(["Prometheus does not start:", *lines[-3:]]))

    def _is_ready(self) -> bool:
        """Whether it answers. Another program that has the port does not have our directory."""
        try:
            with closing(HTTPConnection(self.address, timeout=1)) as connection:
                connection.request("GET", "/api/v1/status/runtimeinfo")
                directory = json.load(connection.getresponse())["data"]["CWD"]
            return self._directory.samefile(directory)
        except (HTTPException, KeyError, OSError, TypeError, ValueError):
            return False

    def __exit__(self, *_: object) -> None:
        self._process.terminate()
        self._process.communicate()
