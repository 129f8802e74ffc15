"""A run's progress and summary, on the terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.text import Text

from daqmill.monitor import report
from daqmill.runs.formatting import count_tables, main_counts, main_level

_COLOURS = {"complete": "green", "degraded": "yellow"}


@contextmanager
def progress_bar() -> Iterator[Callable[[dict[str, Any]], None]]:
    """A progress bar on standard error, as a function that takes the run's latest summary."""
    console = Console(stderr=True)
    # The bar has no thread and redirects nothing, because services are forked while it is shown.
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


def labelled_warnings(summary: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for warning in summary["warnings"]:
        yield "degraded" if warning in summary["reasons"] else "warning", warning


def show_summary(summary: dict[str, Any], directory: Path) -> None:
    """Print the counts, the warnings and the status of a run that has ended."""
    # However narrow the terminal is, no name or path is cut short.
    console = Console(highlight=False, markup=False, width=1000, soft_wrap=True)
    for head, rows in count_tables(summary):
        console.out(_table_text(head, rows), end="\n\n")
    for label, warning in labelled_warnings(summary):
        console.print(f"{label}: {warning}", style="yellow")
    status = Text(summary["status"], style=f"bold {_COLOURS.get(summary['status'], 'red')}")
    console.print(f"run {summary['run']} is", status.append(":"), _headline(summary))
    console.print(str(directory))
    console.print(f"report: {directory / report.NAME}")


def _table_text(head: list[str], rows: list[list[str]]) -> str:
    """Names to the left and figures to the right. Rich would take seconds for a thousand rows."""
    first, *others = (max(map(len, column)) for column in zip(head, *rows, strict=True))
    lines = [
        "  ".join([name.ljust(first), *map(str.rjust, cells, others)])
        for name, *cells in (head, *rows)
    ]
    return "\n".join([lines[0], "-" * len(lines[0]), *lines[1:]])


def _headline(summary: dict[str, Any]) -> str:
    level, count, seconds = main_level(summary), main_counts(summary)["events"], summary["seconds"]
    level += "s" * (count != 1)
    return f"{count:,} {level} in {seconds:.1f} s, {count / (seconds or 1):,.0f} a second"
