"""A run's progress and summary, on the terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

_COLOURS = {"complete": "green", "degraded": "yellow"}


@contextmanager
def progress_bar() -> Iterator[Callable[[dict[str, Any]], None]]:
    console = Console(stderr=True)
    # No thread and no redirection: the services are forked while the bar is shown.
    bar = Progress(
        TextColumn("{task.description}"),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not console.is_terminal,
    )
    task = bar.add_task("starting", total=None)

    def show(summary: dict[str, Any]) -> None:
        text, share = f"run {summary['run']}: {_headline(summary)}", summary["progress"]
        total = None if share is None else 1
        bar.update(task, description=text, total=total, completed=share or 0, refresh=True)

    with bar:
        yield show


def show_summary(summary: dict[str, Any], folder: Path) -> None:
    console = Console(highlight=False, markup=False)
    for title, key, columns in (
        ("source", "sources", ("read", "built", "missing", "set_aside", "lost")),
        ("level", "levels", ("built", "accepted", "rejected", "incomplete", "failed")),
        ("trigger", "triggers", ("fired", "prescaled")),
        ("component", "components", ("events", "failed", "seconds")),
    ):
        table = Table(title, box=box.SIMPLE_HEAD, show_edge=False)
        for column in columns:
            table.add_column(column.replace("_", " "), justify="right")
        for name, counts in summary.get(key, {}).items():
            table.add_row(name, *(f"{round(counts.get(column, 0), 3):,}" for column in columns))
        if table.row_count:
            console.print(table, "")
    for warning in summary["warnings"]:
        console.print(f"warning: {warning}", style="yellow", soft_wrap=True)
    status = Text(summary["status"], style=f"bold {_COLOURS[summary['status']]}")
    console.print(
        f"run {summary['run']} is", status.append(":"), _headline(summary), soft_wrap=True
    )
    console.print(str(folder), soft_wrap=True)


def _headline(summary: dict[str, Any]) -> str:
    levels = summary["levels"]
    level = "event" if "event" in levels or not levels else next(iter(levels))
    count, seconds = levels.get(level, {}).get("built", 0), summary["seconds"]
    return f"{count:,} {level}s in {seconds:.1f} s, {count / (seconds or 1):,.0f} a second"
