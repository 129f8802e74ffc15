"""The supervisor of `daqmill run` and `daqmill up`: it keeps the services' processes alive.

There is one rule for restarts. A process that ends without being told to is started again at once,
but at most twice a second. If one process ends 20 times in a run with no commit in between, the run
fails.
"""

import logging
import math
import os
import secrets
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from importlib import import_module
from multiprocessing.connection import wait
from typing import TYPE_CHECKING

from daqmill.config.schema import Config
from daqmill.disk.directories import run_directory
from daqmill.engine.amqp import connect
from daqmill.engine.parent_watch import ParentWatch
from daqmill.engine.rabbit import Network
from daqmill.engine.service import Exit
from daqmill.errors import ConfigError, RunError
from daqmill.launch import roles
from daqmill.launch.broker import LocalBroker
from daqmill.launch.check import preflight
from daqmill.launch.children import POLL_SECONDS, ChildProcess
from daqmill.launch.serve import network_for, serve
from daqmill.launch.socket_holders import SocketHolders, socket_holders
from daqmill.launch.supervisor_pipe import SupervisorPipe
from daqmill.monitor.access import LOOPBACK
from daqmill.runs.journal import last_record
from daqmill.runs.ledger import RUNNING, Ledger

if TYPE_CHECKING:
    from daqmill.monitor.server import HttpListener

log = logging.getLogger(__name__)

# The least time between two starts of one process, so that one that cannot start takes little CPU.
RESTART_INTERVAL_SECONDS = 0.5
# A bad event costs two deaths before it is set aside. Ten times that is no longer bad luck.
MAX_DEATHS_WITHOUT_COMMIT = 20


@dataclass(eq=False)
class ServiceProcess:
    """A process that the supervisor keeps alive, through all of its restarts."""

    roles: list[str]
    # The socket of its server outlasts restarts, so that the address stays.
    http: "HttpListener | None" = None
    child: ChildProcess | None = None
    started: float = -math.inf
    leaving: bool = False  # it has been told to end, and is not started again
    deaths: int = 0  # since `last_commit`
    last_commit: tuple[int, int | None] | None = None  # the run and its key at the latest death

    @property
    def title(self) -> str:
        return f"serve {' '.join(self.roles)}"


class Supervisor:
    """The parent of all the processes of one partition on this host."""

    def __init__(
        self,
        config: Config,
        layout: list[list[str]],
        network: Network | None,
        local_broker: LocalBroker | None,
        parent_watch: ParentWatch,
        holders: SocketHolders,
    ) -> None:
        """`layout` has the roles of each process. The controller is in the first."""
        self._config, self._network, self._local_broker = config, network, local_broker
        self._parent_watch, self._pipe = parent_watch, SupervisorPipe()
        self._holders = holders
        self.processes = [ServiceProcess(names) for names in layout]
        self._run: int | None = None
        self._listen: Callable[[], HttpListener | None] = lambda: None

    def take_one_run(self, number: int) -> None:
        """Have the services take up that run, and exit when it ends."""
        self._run = number

    def wait_for_run_control(
        self, control: "HttpListener", listen: "Callable[[], HttpListener]"
    ) -> None:
        """Have the controller serve `control`. `listen` makes a socket for each other's metrics."""
        self._listen = listen
        for process in self.processes:
            process.http = control if process is self.processes[0] else listen()

    def poll(self) -> Exit | None:
        """Start what is missing, and wait a moment. Returns the controller's exit if it has exited.

        Raises the error with which a process has ended, or RunError if a run was given up. The
        next call starts those processes again.
        """
        if self._local_broker is not None and not self._local_broker.alive:
            log.warning("RabbitMQ died; restarting it")
            self._local_broker.start()
        timeout = POLL_SECONDS
        for process in self.processes:
            if process.child is None and not process.leaving:
                delay = process.started + RESTART_INTERVAL_SECONDS - time.monotonic()
                if delay > 0:
                    timeout = min(timeout, delay)
                else:
                    self._start(process)
        children = [process.child.fileno() for process in self.processes if process.child]
        if self._pipe.fileno() in wait([self._pipe.fileno(), *children], timeout):
            self._scale(*self._pipe.scale_request())
        for process in list(self.processes):
            if process.child and process.child.has_ended:
                ending = self._collect(process, process.child)
                if ending and process is self.processes[0]:
                    return ending
            if process.leaving and process.child is None:
                self.processes.remove(process)
                _close(process)
        return None

    def stop_run(self) -> None:
        """Tell the controller to stop the run. Repeat it, since the controller may be restarted."""
        if child := self.processes[0].child:
            child.send_signal(signal.SIGINT)

    def close(self) -> None:
        self._kill_all()
        for process in self.processes:
            _close(process)
        self._pipe.close()

    def _start(self, process: ServiceProcess) -> None:
        call = partial(self._serve, process)
        process.child = ChildProcess(process.title, call, self._parent_watch)
        process.started = time.monotonic()

    def _serve(self, process: ServiceProcess) -> dict[str, str]:
        """This runs in the child."""
        ending = serve(
            process.roles,
            self._config,
            self._network,
            self._run,
            supervised=True,
            run_controlled=self._run is None,
            http=process.http,
            scaler=self._pipe if self._network else None,
            socket_holders=self._holders,
        )
        return asdict(ending)

    def _collect(self, process: ServiceProcess, child: ChildProcess) -> Exit | None:
        """Take note of a child's end. Returns its exit, unless it died."""
        process.child = None
        with closing(child):
            result = child.result()
        if result is None and not process.leaving:
            self._count_death(process, child.cause_of_death)
            log.warning("`%s` died (%s); restarting it", process.title, child.cause_of_death)
        return None if result is None else Exit(**result)

    def _count_death(self, process: ServiceProcess, cause: str) -> None:
        """Raises RunError, after failing the run, if the process has died too often."""
        with closing(Ledger(self._config.output)) as ledger:
            entry = ledger.latest(self._config) if self._run is None else ledger.entry(self._run)
            if entry is None or (self._run is None and entry.status != RUNNING):
                return
            record = last_record(run_directory(self._config.output, entry.number))
            commit = (entry.number, record["key"] if record else None)
            process.deaths = process.deaths + 1 if commit == process.last_commit else 1
            process.last_commit = commit
            if process.deaths >= MAX_DEATHS_WITHOUT_COMMIT:
                failure = (
                    f"`{process.title}` died {process.deaths} times without a commit ({cause})"
                )
                self._kill_all()
                ended = time.time_ns() // 1000
                ledger.update(entry.number, status="failed", failure=failure, ended=ended)
                raise RunError(failure)

    def _kill_all(self) -> None:
        children = [process.child for process in self.processes if process.child]
        for child in children:  # first all of them, so that they end side by side
            child.send_signal(signal.SIGKILL)
        for child in children:
            child.close()
        for process in self.processes:
            process.child = None

    def _scale(self, pool: str, replicas: int) -> None:
        role = roles.of_pool(pool)
        workers = [each for each in self.processes if each.roles == [role] and not each.leaving]
        for worker in workers[replicas:]:
            worker.leaving = True
            if worker.child:
                worker.child.send_signal(signal.SIGTERM)
        for _ in range(len(workers), replicas):
            self.processes.append(ServiceProcess([role], self._listen()))
        log.info("pool %s goes from %d to %d workers", pool, len(workers), replicas)


def _close(process: ServiceProcess) -> None:
    if process.http:
        process.http.listener.close()


@contextmanager
def supervise(config: Config, broker: str | None) -> Iterator[Supervisor]:
    """Check the configuration, and reach or start the broker. Raises ConfigError.

    The services start with the supervisor's first `poll`, and are killed when the block ends.
    """
    with ExitStack() as stack:
        parent_watch = stack.enter_context(closing(ParentWatch()))
        needed = _check_in_child(config, parent_watch)
        local_broker, network = None, None
        if broker == "local":
            log.info("starting RabbitMQ")
            local_broker = stack.enter_context(LocalBroker())
            broker = local_broker.url
        if broker is not None:
            secret = os.environ.get("DAQMILL_SECRET") or secrets.token_hex(16)
            connect(broker).close()
            network = network_for(config, broker, secret, LOOPBACK, 0)
        layout = [[role] for role in needed] if network else [["all"]]
        holders = stack.enter_context(socket_holders(config, config.sources))
        supervisor = Supervisor(config, layout, network, local_broker, parent_watch, holders)
        yield stack.enter_context(closing(supervisor))


def _check_in_child(config: Config, parent_watch: ParentWatch) -> list[str]:
    """Returns the roles that the configuration needs. The check imports user code."""
    child = ChildProcess(
        "check", lambda: roles.needed(config, preflight.check(config)), parent_watch
    )
    with closing(child):
        import_module("pyarrow.compute")  # on another core meanwhile, and not in the first slice
        needed: list[str] | None = child.result()
    if needed is None:
        raise ConfigError(f"importing the components ended the process ({child.cause_of_death})")
    return needed
