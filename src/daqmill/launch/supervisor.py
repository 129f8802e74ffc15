"""Takes one run: starts its services as child processes, and restarts those that die.

Children are forked, so that a restart costs no imports. User code is only ever imported in them.
"""

import json
import logging
import os
import secrets
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from functools import partial
from multiprocessing import Pipe, get_context
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from setproctitle import setproctitle

from daqmill import plugins, preflight
from daqmill.config.schema import Config
from daqmill.engine.amqp import connect
from daqmill.engine.lifeline import Lifeline
from daqmill.engine.rabbit import Network
from daqmill.engine.sandbox import cause_of_death
from daqmill.errors import ConfigError, RunError, explain
from daqmill.folders import run_folder, state_folder
from daqmill.launch import roles
from daqmill.launch.broker import LocalBroker
from daqmill.launch.serve import LOOPBACK, log_to_stderr, network_for, serve
from daqmill.ledger import Ledger
from daqmill.outputs.journal import last_record

log = logging.getLogger(__name__)

_POLL = 0.2
# Deaths of one service with no commit between them, after which restarting is given up.
_MAX_DEATHS = 20
_SIGNALS = (signal.SIGINT, signal.SIGTERM)

Progress = Callable[[dict[str, Any]], None]


class _Child:
    """A forked call, whose result or error comes back as JSON."""

    def __init__(self, title: str, call: Callable[[], Any], lifeline: Lifeline) -> None:
        self.title, self.call = title, call
        self._answers, answer = Pipe(duplex=False)

        def main() -> None:
            lifeline.hold()
            setproctitle(f"daqmill {title}")
            log_to_stderr(title.removeprefix("serve "))
            try:
                result = {"result": call()}
            except Exception as error:
                result = {"error": explain(error), "config": isinstance(error, ConfigError)}
            answer.send_bytes(json.dumps(result).encode())
            sys.stdout.flush()
            os._exit(0)

        self.process = get_context("fork").Process(target=main)
        # Signals wait until the child has its own handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        self.process.start()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        answer.close()

    def fileno(self) -> int:
        return self._answers.fileno()

    def result(self) -> Any:
        """Wait for the child to end. Returns None if it died, and raises what it raised."""
        while self.process.is_alive() and not self._answers.poll(_POLL):
            pass
        try:
            answer = json.loads(self._answers.recv_bytes()) if self._answers.poll() else {}
        except EOFError:
            answer = {}
        self.process.join()
        if "error" in answer:
            raise (ConfigError if answer["config"] else RunError)(answer["error"])
        return answer.get("result")

    def kill(self) -> None:
        self.process.kill()
        self.process.join()
        self._answers.close()


def take_run(
    config: Config, broker: str | None, resume: bool, progress: Progress
) -> tuple[Path, str]:
    """Returns the run's folder, and why it failed if it did. `progress` gets summaries."""
    with ExitStack() as stack:
        lifeline = stack.enter_context(closing(Lifeline()))
        for name in plugins.installed("services").names:
            plugins.load("services", name)
        needed = _checked(config, lifeline)
        local, network = None, None
        if broker == "local":
            log.info("starting RabbitMQ")
            local = stack.enter_context(LocalBroker())
        if broker is not None:
            secret = os.environ.get("DAQMILL_SECRET") or secrets.token_hex(16)
            connect(local.url if local else broker).close()
            network = network_for(config, local.url if local else broker, secret, LOOPBACK, 0)
        with closing(Ledger(config.output)) as ledger:
            number = (ledger.reopen if resume else ledger.begin)(config).number
        stop = stack.enter_context(_stop_on_signal())
        children: list[_Child] = []
        stack.callback(_kill, children)
        for role in needed if broker else ["all"]:
            call = partial(_serve, role, config, network, number)
            children.append(_Child(f"serve {role}", call, lifeline))
        folder = run_folder(config.output, number)
        try:
            failure = _supervise(children, folder, local, stop, lifeline, progress)
        except (ConfigError, RunError) as error:
            failure = str(error)
    if not failure:
        shutil.rmtree(state_folder(folder), ignore_errors=True)
    return folder, failure


def _kill(children: list[_Child]) -> None:
    for child in children:
        child.kill()


def _checked(config: Config, lifeline: Lifeline) -> list[str]:
    child = _Child("check", lambda: roles.needed(config, preflight.check(config)), lifeline)
    try:
        needed: list[str] | None = child.result()
    finally:
        child.kill()
    if needed is None:
        cause = cause_of_death(child.process.exitcode or 0)
        raise ConfigError(f"importing the components ended the process ({cause})")
    return needed


def _serve(role: str, config: Config, network: Network | None, run: int) -> dict[str, str]:
    return asdict(serve([role], config, network, run, supervised=True))


def _supervise(
    children: list[_Child],
    folder: Path,
    local: LocalBroker | None,
    stop: threading.Event,
    lifeline: Lifeline,
    progress: Progress,
) -> str:
    """Until the controller, which is the first child, has ended the run."""
    deaths, key = [0] * len(children), None
    while True:
        ended = wait([child.fileno() for child in children], _POLL)
        if record := last_record(folder):
            progress(record["summary"])
            deaths, key = deaths if key == record["key"] else [0] * len(children), record["key"]
        for index, child in enumerate(children):
            if child.fileno() not in ended and child.process.is_alive():
                continue
            result = child.result()
            if result and result["status"]:
                return str(result["failure"])
            deaths[index] += 1
            cause = cause_of_death(child.process.exitcode or 0)
            if deaths[index] >= _MAX_DEATHS:
                return f"`{child.title}` died {_MAX_DEATHS} times without a commit ({cause})"
            if result is None:
                log.warning("`%s` died (%s); restarting it", child.title, cause)
            child.kill()
            children[index] = _Child(child.title, child.call, lifeline)
        if local is not None and not local.alive:
            log.warning("RabbitMQ died; restarting it")
            local.start()
        if stop.is_set() and children[0].process.pid:
            os.kill(children[0].process.pid, signal.SIGINT)


@contextmanager
def _stop_on_signal() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM stops the run, and the second abandons it."""
    stop = threading.Event()
    first = 0.0

    def handle(*_: object) -> None:
        nonlocal first
        if not stop.is_set():
            first = time.monotonic()
            stop.set()
            log.info("stopping: what was read is being written; Ctrl-C again abandons the run")
        elif time.monotonic() > first + _POLL:  # `make` and others pass on a signal that we got too
            raise RunError("abandoned; `daqmill run --resume` finishes the run")

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                stack.callback(signal.signal, number, signal.signal(number, handle))
        yield stop
