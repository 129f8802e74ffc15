"""Takes one run: starts its services as child processes, and restarts those that die."""

import logging
import os
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from daqmill.components.sandbox.trials import cause_of_death
from daqmill.config.schema import Config
from daqmill.disk.directories import remove_state, run_directory
from daqmill.engine.parent_watch import ParentWatch
from daqmill.engine.rabbit import Network
from daqmill.errors import ConfigError, RunError
from daqmill.launch.broker import LocalBroker
from daqmill.launch.children import POLL, Child, checked, networked, stop_on_signal
from daqmill.launch.serve import serve
from daqmill.runs.journal import last_record
from daqmill.runs.ledger import Ledger

log = logging.getLogger(__name__)

# Deaths of one service with no commit between them, after which restarting is given up.
_MAX_DEATHS = 20

Progress = Callable[[dict[str, Any]], None]


def take_run(
    config: Config, broker: str | None, resume: bool, progress: Progress
) -> tuple[Path, str]:
    """Returns the run's directory, and why it failed if it did. `progress` gets summaries."""
    with ExitStack() as stack:
        parent_watch = stack.enter_context(closing(ParentWatch()))
        needed = checked(config, parent_watch)
        local, network = stack.enter_context(networked(config, broker))
        with closing(Ledger(config.output)) as ledger:
            number = (ledger.reopen if resume else ledger.begin)(config).number
        stop = stack.enter_context(stop_on_signal())
        children: list[Child] = []
        stack.callback(_kill, children)
        for role in needed if broker else ["all"]:
            call = partial(_serve, role, config, network, number)
            children.append(Child(f"serve {role}", call, parent_watch))
        directory = run_directory(config.output, number)
        try:
            failure = _supervise(children, directory, local, stop, parent_watch, progress)
        except (ConfigError, RunError) as error:
            failure = str(error)
    if not failure:
        remove_state(directory)
    return directory, failure


def _kill(children: list[Child]) -> None:
    for child in children:
        child.kill()


def _serve(role: str, config: Config, network: Network | None, run: int) -> dict[str, str]:
    return asdict(serve([role], config, network, run, supervised=True))


def _supervise(
    children: list[Child],
    directory: Path,
    local: LocalBroker | None,
    stop: threading.Event,
    parent_watch: ParentWatch,
    progress: Progress,
) -> str:
    """Until the controller, which is the first child, has ended the run."""
    deaths, key = [0] * len(children), None
    while True:
        ended = wait([child.fileno() for child in children], POLL)
        if record := last_record(directory):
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
            children[index] = Child(child.title, child.call, parent_watch)
        if local is not None and not local.alive:
            log.warning("RabbitMQ died; restarting it")
            local.start()
        if stop.is_set() and children[0].process.pid:
            with suppress(ProcessLookupError):  # it may have ended the run just now
                os.kill(children[0].process.pid, signal.SIGINT)
