"""`daqmill up`: keeps services that wait for run control alive, until it is told to end."""

import json
import logging
import os
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass
from multiprocessing import Pipe
from multiprocessing.connection import wait

from daqmill.components.sandbox.trials import cause_of_death
from daqmill.config.schema import Config
from daqmill.engine.parent_watch import ParentWatch
from daqmill.engine.rabbit import Network
from daqmill.errors import ConfigError, RunError
from daqmill.launch.background import findable
from daqmill.launch.children import POLL, Child, checked, networked, stop_on_signal
from daqmill.launch.prometheus import LocalPrometheus, targets_file
from daqmill.launch.serve import serve
from daqmill.monitor.access import LOOPBACK
from daqmill.monitor.client import Control, Unreachable
from daqmill.monitor.server import Http, listen

log = logging.getLogger(__name__)

# More workers than this for each core only take memory.
_WORKERS_A_CORE = 8
# A service that keeps dying is restarted at most once in this many seconds.
_RESTART_SECONDS = 1.0


class _Orders:
    """The Scaler of a local stack. The controller writes, and its parent reads."""

    def __init__(self) -> None:
        self.reader, self._writer = Pipe(duplex=False)

    def scale(self, pool: str, replicas: int) -> None:
        if replicas > (most := _WORKERS_A_CORE * (os.cpu_count() or 1)):
            raise ConfigError(f"replicas: this host takes at most {most} workers in a pool")
        self._writer.send_bytes(json.dumps([pool, replicas]).encode())


@dataclass(eq=False)
class _Member:
    role: str
    http: Http  # it outlasts restarts, so that the address stays
    child: Child | None = None
    started: float = -_RESTART_SECONDS
    leaving: bool = False

    def signal(self, number: int) -> None:
        if self.child is not None and self.child.process.pid:
            with suppress(ProcessLookupError):
                os.kill(self.child.process.pid, number)


class _Crew:
    def __init__(
        self, config: Config, network: Network | None, parent_watch: ParentWatch, control: Http
    ) -> None:
        self._config, self._network, self._lifeline = config, network, parent_watch
        self.controller = _Member("controller" if network else "all", control)
        self._members, self._orders = [self.controller], _Orders()

    def add(self, roles: list[str]) -> None:
        self._members += [_Member(role, listen(f"{LOOPBACK}:0", False)) for role in roles]
        listed = targets_file(self._config)
        listed.parent.mkdir(parents=True, exist_ok=True)
        targets = [member.http.address for member in self._members if not member.leaving]
        listed.with_suffix(".tmp").write_text(json.dumps([{"targets": targets}]))
        listed.with_suffix(".tmp").replace(listed)

    def tend(self, strict: bool) -> bool:
        """Start who is missing, and wait a moment. Returns whether the controller has left.

        With `strict`, a service's error is raised instead of logged.
        """
        for member in self._members:
            due = time.monotonic() >= member.started + _RESTART_SECONDS
            if member.child is None and due:
                self._start(member)
        children = [member.child.fileno() for member in self._members if member.child]
        ended = wait([self._orders.reader, *children], POLL)
        if self._orders.reader in ended:
            self._scale(*json.loads(self._orders.reader.recv_bytes()))
        left = False
        for member in list(self._members):
            child = member.child
            if child and (child.fileno() in ended or not child.process.is_alive()):
                left |= self._bury(member, child, strict) and member is self.controller
            if member.leaving and member.child is None:
                self._members.remove(member)
                member.http.listener.close()
        return left

    def close(self) -> None:
        for member in self._members:
            if member.child:
                member.child.kill()
            member.http.listener.close()
        targets_file(self._config).unlink(missing_ok=True)

    def _start(self, member: _Member) -> None:
        def call() -> dict[str, str]:
            ending = serve(
                [member.role],
                self._config,
                self._network,
                supervised=True,
                waits=True,
                http=member.http,
                scaler=self._orders if self._network else None,
            )
            return asdict(ending)

        member.child = Child(f"serve {member.role}", call, self._lifeline)
        member.started = time.monotonic()

    def _bury(self, member: _Member, child: Child, strict: bool) -> bool:
        """Returns whether it left of its own accord."""
        try:
            if child.result() is not None:
                return True
            cause = cause_of_death(child.process.exitcode or 0)
        except (ConfigError, RunError) as error:
            if strict:
                raise
            cause = str(error)
        finally:
            child.kill()
            member.child = None
        if not member.leaving:
            log.warning("`%s` died (%s); restarting it", child.title, cause)
        return False

    def _scale(self, pool: str, replicas: int) -> None:
        workers = [m for m in self._members if m.role in (pool, f"mapper:{pool}") and not m.leaving]
        for worker in workers[replicas:]:
            worker.leaving = True
            worker.signal(signal.SIGTERM)
        self.add([workers[0].role] * (replicas - len(workers)))
        log.info("pool %s goes from %d to %d workers", pool, len(workers), replicas)


def keep_up(
    config: Config,
    broker: str | None,
    http: Http,
    prometheus: LocalPrometheus | None,
    announce: Callable[[str], None],
) -> None:
    """Until Ctrl-C or SIGTERM, which first stop a run. `announce` is called once all is ready."""
    with ExitStack() as stack:
        stack.enter_context(findable(http.listener.getsockname()[1]))
        parent_watch = stack.enter_context(closing(ParentWatch()))
        needed = checked(config, parent_watch)
        local, network = stack.enter_context(networked(config, broker))
        stop = stack.enter_context(stop_on_signal())
        crew = stack.enter_context(closing(_Crew(config, network, parent_watch, http)))
        crew.add(needed[1:] if network else [])
        lines = [f"partition {config.partition} is up", f"page: {http.page}"]
        if prometheus is not None:
            stack.enter_context(prometheus)
            lines.append(f"Prometheus: http://{prometheus.address}/")
        ready = False
        while not (crew.tend(strict=not ready) and stop.is_set()):
            if local is not None and not local.alive:
                log.warning("RabbitMQ died; restarting it")
                local.start()
            if stop.is_set():
                crew.controller.signal(signal.SIGINT)
            elif not ready and (ready := _answers(http)):
                announce("\n".join(lines))


def _answers(http: Http) -> bool:
    try:
        status = Control(http.address, http.token, timeout=1).status()
    except Unreachable:
        return False
    return status["state"] != "idle" and not status["absent"]
