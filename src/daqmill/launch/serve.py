"""Runs services in this process."""

import faulthandler
import os
import signal
import sys
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from daqmill.components.plan import compile_plan
from daqmill.components.sandbox import trials
from daqmill.components.sandbox.watchdog import Watchdog
from daqmill.config.clocks import check_clocks
from daqmill.config.schema import Config
from daqmill.disk.linux import require_linux
from daqmill.engine.allocator import keep_memory
from daqmill.engine.local_bus import Inboxes, LocalBus
from daqmill.engine.loop import Bus, Engine
from daqmill.engine.network import Network
from daqmill.engine.service import ALL, CONTROLLER, Command, Died, Exit, Signal
from daqmill.errors import ConfigError
from daqmill.launch import roles
from daqmill.launch.socket_holders import SocketHolders, allow_many_files
from daqmill.launch.supervisor_pipe import SupervisorPipe
from daqmill.monitor import report
from daqmill.monitor.access import LOOPBACK, is_loopback
from daqmill.monitor.observer import Observer
from daqmill.services.context import ServiceContext

if TYPE_CHECKING:
    from daqmill.monitor.api import Scaler
    from daqmill.monitor.server import HttpListener

# With Python's default, a kernel that returns may wait 5 ms for the GIL.
_GIL_SWITCH_SECONDS = 0.0005


def serve(
    names: list[str],
    config: Config,
    network: Network | Inboxes,
    run: int | None = None,
    run_controlled: bool = False,
    http: "HttpListener | None" = None,
    supervisor: SupervisorPipe | None = None,
    process_name: str = "",
    socket_holders: SocketHolders | None = None,
) -> Exit:
    """Run the services with these roles until the run ends or, under run control, until SIGTERM.

    SIGTERM makes the services finish what they hold and leave. SIGINT makes the controller stop the
    run. In a process without a controller SIGINT acts like SIGTERM, unless the process has a
    `supervisor`: Ctrl-C reaches all of a supervisor's processes, and they are needed to drain.
    """
    faulthandler.enable(2)
    keep_memory()
    allow_many_files()
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)
    sandbox_server = trials.fork_server() if roles.may_run_components(names, config) else None
    check_clocks(config)
    plan, watchdog = compile_plan(config), Watchdog()
    names = roles.expand(names, config, plan, spares=run_controlled)
    claim = None
    if isinstance(network, Network):
        from daqmill.engine.claim import Claim  # a run without a broker need not import pika

        def stop_run() -> None:
            engine.signal(CONTROLLER, Command("stop", lambda *_: None))

        claim = partial(Claim, network.broker, config.partition, lost=stop_run)
    process_name = process_name or roles.new_process_name()
    local = network.process_of if isinstance(network, Inboxes) else ()
    shared = ServiceContext(
        config,
        plan,
        in_other_processes=frozenset(local).difference(roles.addresses(names, process_name)),
        run=run,
        watch=watchdog.watch,
        run_controlled=run_controlled,
        claim=claim,
        write_report=report.write,
        sandbox_server=sandbox_server,
        socket_holders=socket_holders or {},
    )
    replicas = roles.replica_names(names, process_name)
    services = [
        roles.create(name, shared, replica) for name, replica in zip(names, replicas, strict=True)
    ]
    addresses = [service.address for service in services]
    bus = _bus(config, network, addresses)
    engine = Engine(services, bus, watchdog.adjust)
    stop = (
        (CONTROLLER, Signal.STOP) if supervisor or CONTROLLER in addresses else (ALL, Signal.LEAVE)
    )
    signal.signal(signal.SIGINT, lambda *_: engine.signal(*stop))
    signal.signal(signal.SIGTERM, lambda *_: engine.signal(ALL, Signal.LEAVE))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT, signal.SIGTERM])
    scaler: Scaler | None = supervisor if isinstance(network, Network) else None
    if supervisor and CONTROLLER in addresses:
        supervisor.on_death(lambda dead: engine.signal(CONTROLLER, Died(dead)))
    with ExitStack() as stack:
        if CONTROLLER in addresses and (cluster := os.environ.get("DAQMILL_KUBERNETES")):
            from daqmill.launch.scaling.autoscaler import for_controller

            scaler = stack.enter_context(for_controller(cluster, config.output, engine))
        observer = None
        if CONTROLLER in addresses and (http or config.alarms):
            observer = stack.enter_context(Observer(engine, bus, shared))
        if http is not None:
            from daqmill.monitor.server import serving

            stack.enter_context(serving(http, engine, bus, shared, scaler, observer))
        ending = engine.run()
        if observer and ending.status:
            observer.conclude(services[addresses.index(CONTROLLER)].status(), ending.failure)
        return ending


def _bus(config: Config, network: Network | Inboxes, addresses: list[str]) -> Bus:
    if isinstance(network, Inboxes):
        return LocalBus(network, addresses)
    from daqmill.engine.rabbit import RabbitBus

    return RabbitBus(config, network, addresses)


def network_for(config: Config, broker: str, secret: str, host: str | None, port: int) -> Network:
    """How this process reaches others. It has a data port if they are known to reach that."""
    from daqmill.engine.broker_url import nodes  # a run without a broker need not import pika

    require_linux("a run with a broker")
    if host is not None and not is_loopback(host) and not secret:
        raise ConfigError(f"a data port on {host} needs DAQMILL_SECRET, the same for all services")
    if host in ("0.0.0.0", "::"):
        raise ConfigError(f"--host {host}: give the address at which the others reach this host")
    is_local = all(is_loopback(node.host) for node in nodes(broker))
    if host is None and (config.transport in ("tcp", "rdma") or is_local):
        host = LOOPBACK
    return Network(broker, secret, None if config.transport == "broker" else host, port)
