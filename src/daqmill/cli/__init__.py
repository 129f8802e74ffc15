"""The command line. Commands import what they need when called, so that `--help` is quick."""

import gc
import sys

import typer

from daqmill.errors import ConfigError, RunError

app = typer.Typer(
    help="Event building, triggering and reconstruction for physics data acquisition.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def main() -> None:
    # Imports make many objects and no garbage. Services set this back; see `keep_memory`.
    gc.set_threshold(200_000)
    from daqmill.cli import check, control, convert, dump, init, run  # noqa: F401

    try:
        app()
    except (ConfigError, RunError) as error:
        print(f"daqmill: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
