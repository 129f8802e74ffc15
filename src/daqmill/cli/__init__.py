"""The command line. Commands import what they need when called, so that `--help` is quick."""

import gc
import sys
from typing import Annotated

import typer

from daqmill.cli import check, control, convert, dump, init, run, scan, unattended, view
from daqmill.errors import ConfigError, RunError

app = typer.Typer(
    help="Event building, triggering and reconstruction for physics data acquisition.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
# `--help` lists the commands in this order.
for _command in (
    *(init.init, check.check, run.run, run.up, run.down, run.serve, dump.dump, convert.convert),
    *(control.start, control.stop, control.pause, control.resume, control.call, control.scale),
    *(control.change, scan.scan, control.status, control.runs, view.view, control.finish),
    *(unattended.hooks, unattended.alarm),
):
    app.command()(_command)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"daqmill {version('daqmill')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    # Imports make many objects and no garbage, so collecting would only slow the start. Services
    # set the threshold back in `keep_memory`.
    gc.set_threshold(200_000)
    try:
        app()
    except (ConfigError, RunError) as error:
        print(f"daqmill: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
    finally:
        gc.freeze()  # This spares the interpreter a last collection when it exits.
