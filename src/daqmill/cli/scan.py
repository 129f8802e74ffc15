"""`daqmill scan`, which takes a run for each value of some parameters, and prints their counts."""

import csv
import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from daqmill.cli.options import EXIT_DEGRADED, Settings, Url
from daqmill.errors import ConfigError, RunError, explain
from daqmill.runs.formatting import printable

# The shell gives this exit status to a command that Ctrl-C has ended.
_EXIT_INTERRUPTED = 130


def scan(
    values: Annotated[
        list[str],
        typer.Argument(
            metavar="KEY=VALUES...",
            help="A key and its values, as 50,100,150 or as FIRST:LAST:STEP with an optional unit.",
        ),
    ],
    events: Annotated[
        int | None, typer.Option(help="Stop each run once this many events are written.")
    ] = None,
    duration: Annotated[
        str | None, typer.Option(metavar="TIME", help='Stop each run after this, such as "1 min".')
    ] = None,
    together: Annotated[
        bool,
        typer.Option("--together", help="Change all keys in step, and not in every combination."),
    ] = False,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the last scan that had these options.")
    ] = False,
    table: Annotated[
        Path | None,
        typer.Option("--csv", metavar="FILE", help="Also write the table to this file."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the table as JSON.")] = False,
    type: Annotated[str, typer.Option(help="A label for the runs.")] = "scan",
    comment: Annotated[str, typer.Option(help="A comment that is stored with each run.")] = "",
    settings: Settings = None,
    without: Annotated[
        list[str] | None, typer.Option(metavar="SOURCE", help="Leave a source out of all runs.")
    ] = None,
    url: Url = None,
) -> None:
    """Take a run for each value of one or more parameters, and print a table of their counts."""
    from daqmill.monitor.client import Control
    from daqmill.monitor.scan import parse_values

    scanned = dict(map(parse_values, values))
    if len(scanned) < len(values):
        raise ConfigError("a key is given twice; give all its values at once")
    if table is not None and not table.absolute().parent.is_dir():
        raise ConfigError(f"--csv: there is no directory {table.parent}")
    rows: list[dict[str, Any]] = []

    def add(row: dict[str, Any]) -> None:
        rows.append(row)
        step = ", ".join(f"{key}={row[key]}" for key in scanned)
        print(printable(f"{step}: run {row['run']} is {row['status']}"), file=sys.stderr)
        if table is not None:
            _write_csv(table, rows)

    try:
        Control(url).scan(
            scanned,
            events=events,
            duration=duration,
            together=together,
            resume=resume,
            type=type,
            comment=comment,
            settings=settings or (),
            without=without or (),
            on_row=add,
        )
    except KeyboardInterrupt:
        print("the scan is stopped; repeat the command with --resume to go on", file=sys.stderr)
        raise typer.Exit(_EXIT_INTERRUPTED) from None
    finally:
        if rows:
            print(json.dumps(rows, default=str) if as_json else _table_text(rows))
    raise typer.Exit(EXIT_DEGRADED if any(row["status"] == "degraded" for row in rows) else 0)


def _columns(rows: list[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(column for row in rows for column in row))


def _table_text(rows: list[dict[str, Any]]) -> str:
    from daqmill.cli.status import table_text

    columns = _columns(rows)
    cells = [[printable(str(row.get(column, ""))) for column in columns] for row in rows]
    return table_text(columns, cells)


def _write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    try:
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, _columns(rows))
            writer.writeheader()
            writer.writerows(rows)
    except OSError as error:
        raise RunError(f"--csv: {explain(error)}") from None
