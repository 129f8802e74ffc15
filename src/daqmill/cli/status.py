"""The controller's status and its runs, as text. It avoids Rich, which is slow to import."""

from collections.abc import Sequence
from typing import Any

import typer

from daqmill.errors import ConfigError, suggest
from daqmill.runs.ending import ending_text, option_texts
from daqmill.runs.formatting import (
    HEALTH_LABELS,
    SOURCE_COLUMNS,
    arguments_text,
    count_title,
    duration_text,
    main_counts,
    open_problems,
    printable,
    quantity_text,
    result_of,
    run_figures,
    run_title,
    source_figures,
    time_text,
    unfinished_text,
    values_text,
)


def status_text(status: dict[str, Any], colour: bool) -> str:
    lines = [f"partition {status['partition']}: {status['state']}"]
    if summary := status["summary"]:
        title = run_title(status["run"], status["terms"])
        counts = [
            f"{count:,} {count_title(summary, key)}" for key, count in main_counts(summary).items()
        ]
        if summary["status"] == "running" and status["busy"]:
            rate = quantity_text(status["rates"]["events"], "Hz")
            lines.append(f"{title}: {duration_text(status['seconds'])}, {rate}")
        elif summary["status"] in ("running", "failed"):
            lines.append(f"last {title}: failed")
        else:
            ending = ending_text(summary["ended_by"], status["terms"])
            lines += [f"last {title}: {summary['status']}. {ending}".rstrip(), *summary["reasons"]]
        lines += option_texts(status["terms"], status["changes"])
        lines.append(", ".join(counts))
    lines = [printable(line) for line in lines]
    sources = [
        (name, HEALTH_LABELS[s["health"]][0], *source_figures(s))
        for name, s in status["sources"].items()
    ]
    pools = [
        (name, str(p["workers"]), f"{p['occupancy']:.0%}") for name, p in status["pools"].items()
    ]
    lines += ["", table_text(SOURCE_COLUMNS, sources)]
    modules = [
        (name, module["state"], printable(values_text(module["values"])))
        for name, module in status["modules"].items()
    ]
    lines += ["", table_text(("module", "state", "values"), modules)] if modules else []
    lines += ["", table_text(("pool", "workers", "busy"), pools), ""]
    lines += [unfinished_text(status["unfinished"])] if status["unfinished"] else []
    for problem in open_problems(status):
        line = (
            f"problem since {time_text(problem['since'], date=False)}: {printable(problem['text'])}"
        )
        lines.append(typer.style(line, fg="red", bold=True) if colour else line)
    return "\n".join(lines if open_problems(status) else [*lines, "no problems"])


def commands_text(modules: dict[str, Any], only: str | None) -> str:
    """The commands of all modules, or `only` of one."""
    if only is not None and only not in modules:
        raise ConfigError(f"there is no module {only!r}; {suggest(only, modules)}")
    rows = [
        (name, command, printable(arguments_text(about["arguments"])), printable(about["help"]))
        for name, module in modules.items()
        for command, about in module["commands"].items()
        if only in (None, name)
    ]
    return (
        table_text(("module", "command", "arguments", "meaning"), rows) if rows else "no commands"
    )


def runs_text(entries: list[dict[str, Any]]) -> str:
    rows = [
        (
            str(entry["run"]),
            entry["partition"],
            *run_figures(entry),
            result_of(entry),
            (entry["status"] != "failed" and entry["ended_by"]) or "",
            printable(entry["type"]),
            printable(entry["comment"]),
        )
        for entry in entries
    ]
    head = (
        "run",
        "partition",
        "started",
        "length",
        "events",
        "status",
        "ended by",
        "type",
        "comment",
    )
    return table_text(head, rows) if rows else "no runs yet"


def table_text(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in (head, *rows))
