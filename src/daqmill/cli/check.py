"""`daqmill check`: validate a configuration, and show what it would run."""

from enum import StrEnum
from typing import Annotated

import typer

from daqmill.cli.options import ConfigFile, Settings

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
            help="Instead, measure each source's time offset to the first source.",
        ),
    ] = False,
) -> None:
    """Validate a configuration, and print its stages and parameters."""
    from daqmill.components import drawing
    from daqmill.config.load import load
    from daqmill.launch.check import preflight
    from daqmill.modules.check import check_modules

    loaded = load(config, settings or ())
    plan = preflight.check(loaded)
    if offsets:
        from daqmill.launch.check.offsets import offset_advice

        print(*offset_advice(loaded), sep="\n")
        return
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
