"""What `daqmill run` and `daqmill up` both need, to keep services as child processes.

Children are forked, so that a restart costs no imports. User code is only ever imported in them.
"""

import json
import logging
import os
import secrets
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from multiprocessing import Pipe, get_context
from typing import Any

from setproctitle import setproctitle

from daqmill.components.sandbox.trials import cause_of_death
from daqmill.config.schema import Config
from daqmill.engine.amqp import connect
from daqmill.engine.parent_watch import ParentWatch
from daqmill.engine.rabbit import Network
from daqmill.errors import ConfigError, RunError, explain
from daqmill.launch import roles
from daqmill.launch.broker import LocalBroker
from daqmill.launch.check import preflight
from daqmill.launch.logs import log_to_stderr
from daqmill.launch.serve import network_for
from daqmill.monitor.access import LOOPBACK

log = logging.getLogger(__name__)

POLL = 0.2
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Child:
    """A forked call, whose result or error comes back as JSON."""

    def __init__(self, title: str, call: Callable[[], Any], parent_watch: ParentWatch) -> None:
        self.title, self.call = title, call
        self._answers, answer = Pipe(duplex=False)

        def main() -> None:
            parent_watch.exit_with_parent()
            setproctitle(f"daqmill {title}")
            log_to_stderr(title.removeprefix("serve "))
            try:
                result = {"result": call()}
            except BaseException as error:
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
        while self.process.is_alive() and not self._answers.poll(POLL):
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


def checked(config: Config, parent_watch: ParentWatch) -> list[str]:
    """The roles that the configuration needs. Raises ConfigError."""
    child = Child("check", lambda: roles.needed(config, preflight.check(config)), parent_watch)
    try:
        import_module("pyarrow.compute")  # on the other core meanwhile, and not in the first slice
        needed: list[str] | None = child.result()
    finally:
        child.kill()
    if needed is None:
        cause = cause_of_death(child.process.exitcode or 0)
        raise ConfigError(f"importing the components ended the process ({cause})")
    return needed


@contextmanager
def networked(
    config: Config, broker: str | None
) -> Iterator[tuple[LocalBroker | None, Network | None]]:
    """The broker if it was started here, and how children reach each other if they must."""
    with ExitStack() as stack:
        local, network = None, None
        if broker == "local":
            log.info("starting RabbitMQ")
            local = stack.enter_context(LocalBroker())
        if broker is not None:
            secret = os.environ.get("DAQMILL_SECRET") or secrets.token_hex(16)
            connect(local.url if local else broker).close()
            network = network_for(config, local.url if local else broker, secret, LOOPBACK, 0)
        yield local, network


@contextmanager
def stop_on_signal() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM stops the run, and the second abandons it."""
    stop = threading.Event()
    first = 0.0

    def handle(*_: object) -> None:
        nonlocal first
        if not stop.is_set():
            first = time.monotonic()
            stop.set()
            log.info("stopping: what was read is being written; Ctrl-C again abandons the run")
        elif time.monotonic() > first + POLL:  # `make` and others pass on a signal that we got too
            raise RunError("abandoned; `daqmill run --resume` finishes the run")

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                stack.callback(signal.signal, number, signal.signal(number, handle))
        yield stop
