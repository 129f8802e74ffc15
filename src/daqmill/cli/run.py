"""`daqmill run` and `daqmill serve`."""

import os
from typing import Annotated

import typer

from daqmill.cli import app
from daqmill.cli.options import ConfigFile, Settings
from daqmill.errors import ConfigError, RunError

_DEGRADED = 3


@app.command()
def run(
    config: ConfigFile,
    broker: Annotated[
        str | None,
        typer.Option(
            metavar="URL|local",
            envvar="DAQMILL_BROKER",
            help="Run each service as a process, over this RabbitMQ.",
        ),
    ] = None,
    settings: Settings = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Finish the latest run that crashed or failed.")
    ] = False,
) -> None:
    """Take one run, to the end of its input or to Ctrl-C."""
    _hide_password(f"run {config}", broker)
    from daqmill.cli.display import progress_bar, show_summary
    from daqmill.config.load import load
    from daqmill.launch.serve import log_to_stderr
    from daqmill.launch.supervisor import take_run
    from daqmill.outputs.reading import Run

    log_to_stderr("daqmill")
    loaded = load(config, settings or ())
    with progress_bar() as progress:
        folder, failure = take_run(loaded, broker, resume, progress)
    if failure:
        raise RunError(f"{folder.name} failed: {failure}")
    summary = Run(folder).summary
    show_summary(summary, folder)
    raise typer.Exit(_DEGRADED if summary["status"] == "degraded" else 0)


@app.command()
def serve(
    roles: Annotated[
        list[str],
        typer.Argument(
            metavar="ROLE...",
            help="controller, seb, seb:SOURCE, atp, unfolder, mapper, mapper:POOL, folder or tap.",
        ),
    ],
    config: ConfigFile,
    broker: Annotated[
        str, typer.Option(metavar="URL", envvar="DAQMILL_BROKER", help="An amqp(s):// URL.")
    ],
    host: Annotated[
        str | None,
        typer.Option(envvar="DAQMILL_HOST", help="The address at which others reach this host."),
    ] = None,
    port: Annotated[
        int, typer.Option(envvar="DAQMILL_PORT", help="The data port; any free one by default.")
    ] = 0,
    settings: Settings = None,
) -> None:
    """Run some of the services of one run. All get the same CONFIG and DAQMILL_SECRET."""
    _hide_password(f"serve {' '.join(roles)} {config}", broker)
    from daqmill.config.load import load
    from daqmill.engine.amqp import parameters
    from daqmill.launch import serve as launch

    launch.log_to_stderr(" ".join(roles))
    loaded = load(config, settings or ())
    if broker == "local":
        raise ConfigError("--broker: services need the URL of a broker that they all share")
    parameters(broker)
    secret = os.environ.get("DAQMILL_SECRET", "")
    ending = launch.serve(roles, loaded, launch.network_for(loaded, broker, secret, host, port))
    if ending.failure:
        raise RunError(ending.failure)
    raise typer.Exit(_DEGRADED if ending.status == "degraded" else 0)


def _hide_password(command: str, broker: str | None) -> None:
    """From the list of processes."""
    if broker and "@" in broker:
        from setproctitle import setproctitle

        setproctitle(f"daqmill {command}")
