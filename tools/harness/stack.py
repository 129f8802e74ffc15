"""Runs the real command, and finds its processes."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

import psutil

from daqmill.runs.journal import last_record

COMMAND = str(Path(sys.executable).with_name("daqmill"))
USER_CODE = Path(__file__).with_name("user_code.py")
# The tests put a `CommandServer` here. The benchmarks do not, since they time the start too.
command_server = None


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {toml(item)}" for key, item in value.items()) + "}"
    return json.dumps(value)


def write_config(folder, tables):
    folder.mkdir(exist_ok=True)
    path = folder / "run.toml"
    path.write_text("".join(f"{key} = {toml(value)}\n" for key, value in tables.items()))
    return path


def experiment(by, names=("a", "b"), **keys):
    """Simulated sources, and components that use every service of the build mode."""
    sources = {name: {"format": "simulator", "id": i} | keys for i, name in enumerate(names)}
    tables = {
        "partition": f"test-{os.urandom(4).hex()}",
        "build": {"by": by},
        "sources": sources,
        "outputs": {"events": {"format": "arrow", "select": "accepted"}},
    }
    if by == "number":
        tables["triggers"] = {"odd": {"use": f"{USER_CODE}:odd_word", "prescale": 2}}
        tables["factories"] = {"size": {"use": f"{USER_CODE}:size"}}
        return tables
    tables["outputs"]["timeslices"] = {"format": "parquet", "level": "timeslice", "select": "all"}
    return tables | {
        "unfolders": {"events": {"use": "gap", "gap": "100 ns"}},
        "factories": {"clusters": {"use": "clusters"}},
        "triggers": {"several": {"use": f"{USER_CODE}:several"}},
        "folders": {"totals": {"use": "sum", "inputs": ["clusters"]}},
    }


def start(*arguments, stdout, stderr, env=None, launcher=()):
    """Start `daqmill` in a session of its own. `launcher` is a command that is put before it."""
    line, env = [*launcher, COMMAND, *map(str, arguments)], dict(env or os.environ)
    if command_server and not launcher and command_server.suits(env):
        return command_server.start(line, stdout, stderr, env)
    return psutil.Popen(line, stdout=stdout, stderr=stderr, env=env, start_new_session=True)


def command(*arguments, env=None):
    """Run `daqmill` to its end."""
    with TemporaryFile("w+") as stdout, TemporaryFile("w+") as stderr:
        process = start(*arguments, stdout=stdout, stderr=stderr, env=env)
        try:
            process.wait()
        finally:
            if process.returncode is None:
                process.kill()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(
            arguments, process.returncode, stdout.read(), stderr.read()
        )


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition did not come true"
        time.sleep(0.02)
    return result


class Stack:
    """A `daqmill run` in the background."""

    def __init__(self, config, *options, output=None, quiet=False):
        self._quiet = quiet
        self.folder = (output or config.parent / "out") / "run-000001"
        self._log = config.with_suffix(".log")
        with self._log.open("a") as log:
            self.process = start("run", config, *options, stdout=log, stderr=log)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        if not self._quiet:
            print(self.log)

    @property
    def log(self):
        return self._log.read_text()

    def services(self, role=""):
        found = []
        for child in self.process.children():
            with suppress(psutil.Error):
                if re.match(rf"daqmill serve (.* )?{role}", " ".join(child.cmdline())):
                    found.append(child)
        return found

    def peak_memory(self):
        """Wait for a run in one process to end. Mapped input counts too."""
        most, services, committed = 0, [], False
        while self.process.poll() is None:
            with suppress(psutil.Error, OSError):
                # To list them is to read all of /proc, so it is done only until the first commit.
                services = services if committed else self.services()
                committed = committed or self.events() > 0
                for service in services:
                    status = Path(f"/proc/{service.pid}/status").read_text()
                    most = max([most, *map(int, re.findall(r"VmHWM:\s*(\d+)", status))])
            time.sleep(0.02)
        assert self.process.returncode == 0, self.log
        return most * 1024

    def events(self):
        record = last_record(self.folder)
        return record["summary"]["events"] if record else 0

    def wait_for_commits(self, count=1):
        for _ in range(count):
            before = self.events()
            wait_for(
                lambda before=before: self.events() > before or self.process.poll() is not None
            )
            assert self.process.poll() is None, "the run has ended"

    def stop(self):
        """Ctrl-C. Returns the exit status."""
        os.killpg(self.process.pid, signal.SIGINT)
        return self.process.wait(90)

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
