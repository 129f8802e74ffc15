"""`daqmill run`, `up`, `down` and `serve`: the commands that start and end services."""

import math
import os
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from daqmill.cli.options import EXIT_DEGRADED, Broker, ConfigFile, Log, LogStyle, Settings, Url
from daqmill.errors import ConfigError, RunError
from daqmill.monitor import access


def run(
    config: ConfigFile,
    broker: Broker = None,
    settings: Settings = None,
    resume: Annotated[
        bool,
        typer.Option("--resume", help="Finish the latest run that crashed, failed or was stopped."),
    ] = False,
    log: Log = LogStyle.TEXT,
) -> None:
    """Take one run, until its input ends or you press Ctrl-C; or replay many stored runs."""
    _hide_password(f"run {config}", broker)
    from daqmill.cli.display import progress_bar, show_summary
    from daqmill.config.load import load
    from daqmill.launch.logs import log_to_stderr
    from daqmill.launch.run import take_run
    from daqmill.launch.series import runs_to_replay
    from daqmill.runs.reading import Run

    log_to_stderr("daqmill", log is LogStyle.JSON)
    loaded = load(config, settings or ())
    if runs_to_replay(loaded):
        from daqmill.cli.series import replay_all

        raise typer.Exit(replay_all(loaded, broker, resume))
    with progress_bar() as progress:
        directory, failure = take_run(loaded, broker, resume, progress)
    if failure:
        raise RunError(f"{directory.name} failed: {failure}")
    summary = Run(directory).summary
    show_summary(summary, directory)
    raise typer.Exit(EXIT_DEGRADED if summary["status"] == "degraded" else 0)


def up(
    config: ConfigFile,
    broker: Broker = None,
    settings: Settings = None,
    http: Annotated[
        str,
        typer.Option(
            metavar="HOST:PORT",
            envvar="DAQMILL_HTTP",
            help="The address of the status page and the API.",
        ),
    ] = access.ADDRESS,
    prometheus: Annotated[
        int | None,
        typer.Option(
            metavar="PORT", min=1, max=65535, help="Also start Prometheus, on this loopback port."
        ),
    ] = None,
    rules: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A file of alert rules for that Prometheus.")
    ] = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="Go on in the background, until `daqmill down`.")
    ] = False,
    log: Log = LogStyle.TEXT,
) -> None:
    """Start services that wait for run control, and serve the status page."""
    _hide_password(f"up {config}", broker)
    from daqmill.config.load import load
    from daqmill.launch import background
    from daqmill.launch.logs import log_to_stderr
    from daqmill.launch.prometheus import LocalPrometheus
    from daqmill.launch.up import keep_up
    from daqmill.monitor.server import listen

    log_to_stderr("daqmill", log is LogStyle.JSON)
    loaded = load(config, settings or ())
    if rules and not prometheus:
        raise ConfigError("--rules: alert rules need a Prometheus; also give --prometheus PORT")
    scraper = LocalPrometheus(loaded, prometheus, rules) if prometheus else None
    server = listen(http, controls=True)
    with background.announcer(loaded.output / f"{loaded.partition}.log", detach) as announce:
        keep_up(loaded, broker, server, scraper, announce)


def down(url: Url = None) -> None:
    """End what `daqmill up` started on this host. An open run is finished first."""
    from daqmill.launch import background
    from daqmill.monitor.client import Control

    control = Control(url)
    if not access.is_loopback(control.host):
        raise ConfigError("--url: `down` ends services on this host; give 127.0.0.1:PORT")
    print("all services have ended" if background.end(control.port) else "nothing was running")


def serve(
    roles: Annotated[
        list[str],
        typer.Argument(
            metavar="ROLE...",
            help="The services to run: controller, seb, seb:SOURCE, device, device:MODULE, "
            "atp, unfolder, mapper, mapper:POOL, folder, tap; with several taps also tap:0, "
            "tap:1 and so on.",
        ),
    ],
    config: ConfigFile,
    broker: Annotated[
        str,
        typer.Option(
            metavar="URL",
            envvar="DAQMILL_BROKER",
            help="The amqp:// or amqps:// URL of the RabbitMQ that all services share. "
            "For a cluster, list its nodes with commas.",
        ),
    ],
    host: Annotated[
        str | None,
        typer.Option(envvar="DAQMILL_HOST", help="The address at which others reach this host."),
    ] = None,
    port: Annotated[
        int,
        typer.Option(
            envvar="DAQMILL_PORT",
            help="The port from which other services fetch data. By default, any free port.",
        ),
    ] = 0,
    settings: Settings = None,
    wait: Annotated[
        bool,
        typer.Option("--wait", envvar="DAQMILL_WAIT", help="Take runs as run control starts them."),
    ] = False,
    http: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            envvar="DAQMILL_HTTP",
            help="The address of the metrics and probes, and on the controller "
            "also of the status page and the API.",
        ),
    ] = None,
    log: Log = LogStyle.TEXT,
) -> None:
    """Run some of the services. Give all of them the same CONFIG and DAQMILL_SECRET."""
    _hide_password(f"serve {' '.join(roles)} {config}", broker)
    from daqmill.config.load import load
    from daqmill.launch import hook_process
    from daqmill.launch import serve as launch
    from daqmill.launch.logs import log_to_stderr
    from daqmill.launch.seb_parent import serve_with_parent

    log_to_stderr(" ".join(roles), log is LogStyle.JSON)
    loaded = load(config, settings or ())
    if broker == "local":
        raise ConfigError("--broker: services need the URL of a broker that they all share")
    secret = os.environ.get("DAQMILL_SECRET", "")
    network, server = launch.network_for(loaded, broker, secret, host, port), None
    controls = bool({"controller", "all"} & set(roles))
    if address := http or (access.ADDRESS if wait and controls else None):
        from daqmill.monitor.server import listen

        server = listen(address, controls)
        if server.issued:
            print(f"page: {server.page}", flush=True)
    call = partial(launch.serve, roles, loaded, network, run_controlled=wait, http=server)
    hook_seconds = hook_process.ENDING_WAIT_SECONDS if wait else math.inf
    with hook_process.beside_tap(roles, loaded, hook_seconds):
        ending = serve_with_parent(roles, loaded, lambda holders: call(socket_holders=holders))
    if wait:
        return
    if ending.failure:
        raise RunError(ending.failure)
    raise typer.Exit(EXIT_DEGRADED if ending.status == "degraded" else 0)


def _hide_password(command: str, broker: str | None) -> None:
    """Keep the broker's password out of the list of processes."""
    if broker and "@" in broker:
        from setproctitle import setproctitle

        setproctitle(f"daqmill {command}")
