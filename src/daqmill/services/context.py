"""What a service is given when it is created."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from daqmill.components.execution.guard import Watch, unwatched
from daqmill.components.plan import Plan
from daqmill.config.schema import Config
from daqmill.engine.fork_server import ForkServer
from daqmill.engine.service import Closable
from daqmill.sources.holder import SocketHolder
from daqmill.wire.messages_pb2 import Terms


@dataclass(frozen=True)
class ServiceContext:
    """The configuration, the plan and the facilities of its process that a service may use."""

    config: Config
    plan: Plan
    name: str = ""  # the source of an SEB, the pool of a worker, or the number of a writer
    replica: str = ""  # tells a worker from the others of its pool
    # Without a broker: the addresses of the services in the supervisor's other processes.
    in_other_processes: frozenset[str] = frozenset()
    run: int | None = None  # the run that the controller is to take up
    watch: Watch = unwatched  # is told of each call into user code, to enforce its timeout
    run_controlled: bool = False  # it waits for run control, before and after each run
    # This claims sources for the partition. Its second argument says whether the run is new.
    claim: Callable[[Sequence[str], bool], Closable] | None = None
    terms: Terms | None = None  # the current run's options, which `config` and `plan` include
    # Gets the directory, the summary and the plots of a run that has ended.
    write_report: Callable[[Path, Any, Any], None] = lambda *_: None
    # This forks sandboxes. It is there if a worker of this process can have user code.
    sandbox_server: ForkServer | None = None
    # By source: where a supervisor keeps the live sockets open while their SEB is replaced.
    socket_holders: Mapping[str, SocketHolder] = field(default_factory=dict)
