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
from dataclasses import asdict, dataclass, field
from functools import partial
from importlib import import_module
from multiprocessing.connection import wait
from typing import TYPE_CHECKING

from daqmill.config.schema import Config
from daqmill.disk.directories import run_directory
from daqmill.disk.linux import require_linux
from daqmill.engine.local_bus import Inboxes
from daqmill.engine.network import Network
from daqmill.engine.parent_watch import ParentWatch
from daqmill.engine.service import Exit
from daqmill.errors import ConfigError, RunError
from daqmill.launch import layout, roles
from daqmill.launch.check import preflight
from daqmill.launch.children import POLL_SECONDS, ChildProcess
from daqmill.launch.hook_process import HookProcess, calling_hooks
from daqmill.launch.restart_rule import RESTART_INTERVAL_SECONDS, DeathCount
from daqmill.launch.serve import network_for, serve
from daqmill.launch.socket_holders import SocketHolders, socket_holders
from daqmill.launch.supervisor_pipe import SupervisorPipe
from daqmill.monitor.access import LOOPBACK
from daqmill.runs.journal import last_record
from daqmill.runs.ledger import RUNNING, Ledger
from daqmill.services.tap.summary import versions
from daqmill.sources.ready import ReadySource

if TYPE_CHECKING:
    from daqmill.launch.broker import LocalBroker
    from daqmill.monitor.server import HttpListener

log = logging.getLogger(__name__)

# A process exits within milliseconds of its run's end, but a module gets 3 s to close.
_EXIT_TIMEOUT_SECONDS = 4
# The libraries import these only with the first slice. The supervisor imports them while it waits
# for the check, so that no process has to when it starts or restarts.
_IMPORTED_ON_FIRST_USE = ("numpy.ma", "pyarrow.compute")


@dataclass(eq=False)
class ServiceProcess:
    """A process that the supervisor keeps alive, through all of its restarts."""

    role_names: list[str]
    title: str  # as `ps` and the log show it
    # The socket of its server outlasts restarts, so that the address stays.
    http: "HttpListener | None" = None
    child: ChildProcess | None = None
    started: float = -math.inf
    leaving: bool = False  # it is no longer needed, and is not started again
    name: str = field(default_factory=roles.new_process_name)

    def __post_init__(self) -> None:
        self.deaths = DeathCount(self.title)

    @property
    def addresses(self) -> list[str]:
        return roles.addresses(self.role_names, self.name)


class Supervisor:
    """The parent of all the processes of one partition on this host."""

    def __init__(
        self,
        config: Config,
        groups: list[list[str]],
        network: Network | None,
        local_broker: "LocalBroker | None",
        parent_watch: ParentWatch,
        holders: SocketHolders,
        hooks: HookProcess,
    ) -> None:
        """`groups` has the roles of each process. The controller is in the first."""
        self._config, self._local_broker = config, local_broker
        self._parent_watch, self._pipe = parent_watch, SupervisorPipe()
        self._holders, self._hooks = holders, hooks
        self.processes = [ServiceProcess(names, _title(names, groups)) for names in groups]
        self._network = network or Inboxes([process.addresses for process in self.processes])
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
        self._hooks.keep_alive()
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
                if ending and not ending.left:
                    process.leaving = True  # its run has ended
            if process.leaving and process.child is None:
                self.processes.remove(process)
                _close(process)
        return None

    def stop_run(self) -> None:
        """Tell the controller to stop the run. Repeat it, since the controller may be restarted."""
        if child := self.processes[0].child:
            child.send_signal(signal.SIGINT)

    def dismiss(self) -> None:
        """Tell all services to leave, so that their modules are closed, and wait for them."""
        for child in (process.child for process in self.processes if process.child):
            child.send_signal(signal.SIGTERM)
        self.wait_for_exits()

    def wait_for_exits(self) -> None:
        """After the run's end, let the other processes exit, so that what they printed is shown."""
        deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
        for child in (process.child for process in self.processes if process.child):
            wait([child.fileno()], max(deadline - time.monotonic(), 0))

    def close(self) -> None:
        self._kill_all()
        for process in self.processes:
            _close(process)
        self._pipe.close()
        if isinstance(self._network, Inboxes):
            self._network.close()

    def _start(self, process: ServiceProcess) -> None:
        call = partial(self._serve, process)
        process.child = ChildProcess(process.title, call, self._parent_watch)
        process.started = time.monotonic()

    def _serve(self, process: ServiceProcess) -> dict[str, object]:
        """This runs in the child."""
        ending = serve(
            process.role_names,
            self._config,
            self._network,
            self._run,
            run_controlled=self._run is None,
            http=process.http,
            supervisor=self._pipe,
            process_name=process.name,
            socket_holders=self._holders,
        )
        return asdict(ending)

    def _collect(self, process: ServiceProcess, child: ChildProcess) -> Exit | None:
        """Take note of a child's end. Returns its exit, unless it died."""
        process.child = None
        with closing(child):
            result = child.result()
        if result is None and process is not self.processes[0]:
            self._pipe.report_death(process.addresses)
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
            if failure := process.deaths.add(commit, cause):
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
        workers = [
            each for each in self.processes if each.role_names == [role] and not each.leaving
        ]
        for worker in workers[replicas:]:
            worker.leaving = True
            if worker.child:
                worker.child.send_signal(signal.SIGTERM)
        for _ in range(len(workers), replicas):
            self.processes.append(ServiceProcess([role], f"serve {role}", self._listen()))
        log.info("pool %s goes from %d to %d workers", pool, len(workers), replicas)


def _title(names: list[str], groups: list[list[str]]) -> str:
    """The process's roles, as `daqmill serve` would take them."""
    if len(groups) == 1:
        return "serve all"
    if sum(name.startswith("seb:") for name in names) > 1:
        names = ["seb" if name.startswith("seb:") else name for name in names]
    return f"serve {' '.join(dict.fromkeys(names))}"


def _close(process: ServiceProcess) -> None:
    if process.http:
        process.http.listener.close()


@contextmanager
def supervise(config: Config, broker: str | None, hook_seconds: float) -> Iterator[Supervisor]:
    """Check the configuration, and reach or start the broker. Raises ConfigError.

    The services start with the supervisor's first `poll`, and are killed when the block ends. The
    hooks then get `hook_seconds` to finish.
    """
    if broker is not None:
        require_linux("a run with a broker")
    with ExitStack() as stack:
        parent_watch = stack.enter_context(closing(ParentWatch()))
        for source in config.sources.values():
            if isinstance(source, ReadySource):
                source.read_ahead()
        groups = _check_in_child(config, broker is not None, parent_watch)
        # It is forked first, so that it holds none of the sockets.
        hooks = stack.enter_context(calling_hooks(config, parent_watch, hook_seconds))
        local_broker, network = None, None
        if broker is not None:
            # These take a while, so only a run with a broker imports them, and before it forks.
            from daqmill.engine.amqp import connect
            from daqmill.launch.broker import LocalBroker

            import_module("daqmill.engine.rabbit")
            if broker == "local":
                log.info("starting RabbitMQ")
                local_broker = stack.enter_context(LocalBroker())
                broker = local_broker.url
            secret = os.environ.get("DAQMILL_SECRET") or secrets.token_hex(16)
            connect(broker).close()
            network = network_for(config, broker, secret, LOOPBACK, 0)
        holders = stack.enter_context(socket_holders(config, config.sources))
        supervisor = Supervisor(config, groups, network, local_broker, parent_watch, holders, hooks)
        yield stack.enter_context(closing(supervisor))


def _check_in_child(config: Config, has_broker: bool, parent_watch: ParentWatch) -> list[list[str]]:
    """Returns the roles of each process. The check imports user code, which may crash."""

    def check() -> list[list[str]]:
        plan = preflight.check(config)
        if has_broker:
            return [[role] for role in roles.needed(config, plan)]
        return layout.without_broker(config, plan)

    with closing(ChildProcess("check", check, parent_watch)) as child:
        for name in _IMPORTED_ON_FIRST_USE:
            import_module(name)
        versions()  # It is cached, so the tap need not search the installed packages.
        groups: list[list[str]] | None = child.result()
    if groups is None:
        raise ConfigError(f"importing the components ended the process ({child.cause_of_death})")
    return groups
