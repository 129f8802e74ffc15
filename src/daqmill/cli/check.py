"""`daqmill check`: validate a configuration, and show what it would run."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from daqmill.cli import app


class Drawing(StrEnum):
    TEXT = "text"
    GRAPHVIZ = "graphviz"
    MERMAID = "mermaid"


@app.command()
def check(
    config: Annotated[Path, typer.Argument(help="The TOML file.")],
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key.")
    ] = None,
    draw: Annotated[
        Drawing, typer.Option(case_sensitive=False, help="How to print the topology.")
    ] = Drawing.TEXT,
) -> None:
    """Validate a configuration, and print its stages and parameters."""
    from daqmill import preflight
    from daqmill.components import drawing
    from daqmill.config.load import load

    plan = preflight.check(load(config, settings or ()))
    print(getattr(drawing, draw.value)(plan))
    if draw is Drawing.TEXT and (rows := list(drawing.parameters(plan))):
        rows.insert(0, ("parameter", "value", "default"))
        keys, values = (min(max(len(row[at]) for row in rows), 48) for at in (0, 1))
        print()
        for key, value, default in rows:
            print(f"{key:{keys}}  {value:{values}}  {default}")
