"""Options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, TypeAlias

import typer

from daqmill.monitor import access

# This is the exit status after a run in which something was incomplete, lost or set aside.
EXIT_DEGRADED = 3


class LogStyle(StrEnum):
    """The form of the lines in the log."""

    TEXT = "text"
    JSON = "json"


ConfigFile: TypeAlias = Annotated[
    Path, typer.Argument(metavar="CONFIG", help="The configuration, a TOML file.")
]
Settings: TypeAlias = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key, such as build.timeslice=1ms."),
]
Broker: TypeAlias = Annotated[
    str | None,
    typer.Option(
        metavar="URL|local",
        envvar="DAQMILL_BROKER",
        help="Run each service as a process, connected through this RabbitMQ. "
        "With 'local', daqmill starts a private one.",
    ),
]
Log: TypeAlias = Annotated[
    LogStyle,
    typer.Option(
        envvar="DAQMILL_LOG", case_sensitive=False, help="Whether to log as text or as JSON."
    ),
]
Url: TypeAlias = Annotated[
    str | None,
    typer.Option(envvar="DAQMILL_URL", help=f"The controller's address; {access.URL} by default."),
]
