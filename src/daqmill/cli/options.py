"""Options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, TypeAlias

import typer

from daqmill.monitor import access

# The exit status after a run in which something was incomplete, lost or set aside.
DEGRADED = 3


class LogStyle(StrEnum):
    TEXT = "text"
    JSON = "json"


ConfigFile: TypeAlias = Annotated[Path, typer.Argument(metavar="CONFIG", help="A TOML file.")]
Settings: TypeAlias = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key, such as build.timeslice=1ms."),
]
Broker: TypeAlias = Annotated[
    str | None,
    typer.Option(
        metavar="URL|local",
        envvar="DAQMILL_BROKER",
        help="Run each service as a process, over this RabbitMQ.",
    ),
]
Log: TypeAlias = Annotated[
    LogStyle, typer.Option(envvar="DAQMILL_LOG", case_sensitive=False, help="The form of the log.")
]
Url: TypeAlias = Annotated[
    str | None,
    typer.Option(envvar="DAQMILL_URL", help=f"The controller's address; {access.URL} by default."),
]
