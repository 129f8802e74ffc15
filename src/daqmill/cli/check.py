"""`daqmill check`: validate a configuration, and show what it would run."""

from enum import StrEnum
from typing import Annotated

import typer

from daqmill.cli.options import ConfigFile, Settings
from daqmill.errors import ConfigError

# A longer key or value runs over its column, so that it does not widen every other line.
_MOST_COLUMN_CHARACTERS = 48


class DrawingStyle(StrEnum):
    """A way to print the stages and components."""

    TEXT = "text"
    GRAPHVIZ = "graphviz"
    MERMAID = "mermaid"


def check(
    config: ConfigFile,
    settings: Settings = None,
    draw: Annotated[
        DrawingStyle, typer.Option(case_sensitive=False, help="How to print the stages.")
    ] = DrawingStyle.TEXT,
    offsets: Annotated[
        bool,
        typer.Option(
            "--offsets",
            help="Instead, measure the time offsets of the sources and their channels.",
        ),
    ] = False,
    write: Annotated[
        bool,
        typer.Option(
            "--write", help="With --offsets, put the channels' offsets into their channel tables."
        ),
    ] = False,
) -> None:
    """Validate a configuration, and print its stages and parameters."""
    from daqmill.components import drawing
    from daqmill.config.load import load
    from daqmill.launch.check import preflight
    from daqmill.launch.series import first_of_series
    from daqmill.modules.check import check_modules

    loaded = first_of_series(load(config, settings or ()))
    if write and not offsets:
        raise ConfigError("--write applies only with --offsets")
    if offsets:
        from daqmill.launch.check.offsets import offset_advice

        # A table that is yet to be written lacks the columns that components may name.
        tables = (source.channel_table for source in loaded.sources.values())
        if all(table.exists() for table in tables if table):
            preflight.check(loaded)
        print(*offset_advice(loaded, write), sep="\n")
        return
    plan = preflight.check(loaded)
    print(getattr(drawing, draw.value)(plan))
    if draw is DrawingStyle.TEXT and (
        rows := list(drawing.parameters(plan, check_modules(loaded)))
    ):
        rows.insert(0, ("parameter", "value", "default"))
        keys, values = (
            min(max(len(row[at]) for row in rows), _MOST_COLUMN_CHARACTERS) for at in (0, 1)
        )
        print()
        for key, value, default in rows:
            print(f"{key:{keys}}  {value:{values}}  {default}")
