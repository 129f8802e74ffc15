"""The text of a run's figures, which the commands, the page and the report share."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

# For each health of a source, the words that are shown and their tone, which sets the colour.
# The worst comes last.
HEALTH_LABELS = {
    "ok": ("sending", "good"),
    "ready": ("ready", "plain"),
    "paused": ("paused", "plain"),
    "left out": ("left out", "plain"),
    "ended": ("ended", "plain"),
    "unheard": ("not heard yet", "plain"),
    "waiting": ("no data yet", "warn"),
    "quiet": ("no data", "warn"),
    "full": ("buffer full", "warn"),
    "silent": ("SILENT", "bad"),
    "unreachable": ("NOT CONNECTED", "bad"),
    "down": ("SEB DOWN", "bad"),
}
SOURCE_COLUMNS = ("source", "health", "rows", "data", "buffer")
# The states of run control in which a run is open.
ACTIVE_STATES = ("starting", "running", "paused", "draining")
# The tone of each state of run control, and of each status of a run.
STATE_TONES = {
    "running": "good",
    "complete": "good",
    "idle": "plain",
    "ready": "plain",
    "failed": "bad",
}
STATE_TONES |= dict.fromkeys(("starting", "paused", "draining", "degraded", "unfinished"), "warn")
# The columns of each table of counts, and the titles of those whose keys would not do.
_TABLES = {
    "source": ("read", "built", "missing", "set_aside", "unclaimed", "after_end", "lost"),
    "level": ("built", "accepted", "rejected", "incomplete", "failed"),
    "trigger": ("fired", "prescaled"),
    "component": ("events", "failed", "seconds"),
}
_TITLES = {
    "set_aside": "set aside",
    "after_end": "after stop",
    "prescaled": "after prescale",
    "switched_off": "switched off",
}


def main_level(summary: Mapping[str, Any]) -> str:
    """Return the level whose counts are shown first. Not every configuration makes events."""
    levels = summary["levels"]
    return "event" if "event" in levels or not levels else str(next(iter(levels)))


def main_counts(summary: Mapping[str, Any] | None) -> dict[str, int]:
    """Return the counts that are shown first. Without a summary, they are zero."""
    level = summary["levels"].get(main_level(summary), {}) if summary else {}
    counts = {"events": level.get("built", 0), "accepted": level.get("accepted", 0)}
    return counts | {key: summary[key] if summary else 0 for key in ("incomplete", "set_aside")}


def count_title(summary: Mapping[str, Any], key: str) -> str:
    return f"{main_level(summary)}s built" if key == "events" else _TITLES.get(key, key)


def count_tables(summary: Mapping[str, Any]) -> Iterator[tuple[list[str], list[list[str]]]]:
    """Yield the heading and the rows of each table of counts that has any rows."""
    for title, columns in _TABLES.items():
        if any(counts.get("switched_off") for counts in summary.get(f"{title}s", {}).values()):
            columns = (*columns, "switched_off")
        rows = [
            [name, *(f"{round(counts.get(column, 0), 3):,}" for column in columns)]
            for name, counts in summary.get(f"{title}s", {}).items()
        ]
        head = [title, *(_TITLES.get(column, column) for column in columns)]
        if title == "source":
            head.append("live time")
            for row, source in zip(rows, summary["sources"].values(), strict=True):
                row.append(_live_time(source.get("live_share"), source.get("live_seconds")))
        if rows:
            yield head, rows
    if vetoes := summary.get("vetoes"):
        yield ["veto", "vetoed", "dead time", "live time"], [*map(_veto_row, vetoes.items())]


def _veto_row(veto: tuple[str, Mapping[str, Any]]) -> list[str]:
    name, counts = veto
    dead = f"{counts['dead_seconds']:,.6g} s ({counts['dead_share']:.2%})"
    vetoed = f"{counts['vetoed']:,}" if "vetoed" in counts else ""
    return [name, vetoed, dead, f"{counts['live_seconds']:,.6g} s"]


def _live_time(share: float | None, seconds: float | None) -> str:
    if share is None:
        return ""
    percent = f"{min(share, 0.999):.1%}" if share < 1 else "100%"
    return percent if seconds is None else f"{duration_text(seconds)} ({percent})"


def open_problems(status: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the problems that are not over."""
    return [problem for problem in status["problems"] if problem["until"] is None]


def source_figures(source: Mapping[str, Any]) -> tuple[str, str, str]:
    """Return a source's rate of rows, its rate of data, and how full its buffer is."""
    return (
        quantity_text(source["rate"], "Hz"),
        quantity_text(source["byte_rate"], "B/s"),
        f"{source['fill']:.0%}",
    )


def run_figures(entry: Mapping[str, Any]) -> tuple[str, str, str]:
    """Return the start, the length and the number of events of a run in the list of runs."""
    length = duration_text(entry["seconds"]) if entry["seconds"] else ""
    events = "" if entry["events"] is None else f"{entry['events']:,}"
    return time_text(entry["started"]), length, events


def result_of(entry: Mapping[str, Any]) -> str:
    """Return the status of a run in the list of runs. An open one may have been left unfinished."""
    return "unfinished" if entry["unfinished"] else str(entry["status"])


def unfinished_text(runs: Sequence[int]) -> str:
    """Return what to tell of the runs that a crash has left open, or "" if there are none."""
    if not runs:
        return ""
    which = f"Run {runs[0]} is" if len(runs) == 1 else f"Runs {', '.join(map(str, runs))} are"
    return (
        f"{which} unfinished after a crash. `daqmill finish CONFIG` writes what was read, with "
        "the configuration that it was taken with."
    )


def run_title(number: int, terms: Mapping[str, Any]) -> str:
    return f"run {number} ({terms['type']})" if terms.get("type") else f"run {number}"


def quantity_text(value: float, unit: str) -> str:
    """Return a value with three digits and an SI prefix, such as "1.23 MB"."""
    prefixes = ("", "k", "M", "G", "T", "P", "E")
    power = sum(abs(value) >= 999.5 * 1000**n for n in range(len(prefixes) - 1))
    return f"{round(value / 1000**power, 2):.3g} {prefixes[power]}{unit}".rstrip()


def duration_text(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def time_text(unix: float, date: bool = True) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z" if date else "%H:%M:%S %Z", time.localtime(unix))


def values_text(values: Mapping[str, Any]) -> str:
    """Return the values that a module has published, as one line."""
    return ", ".join(f"{name} = {value_text(value)}" for name, value in values.items())


def value_text(value: Any) -> str:
    """Return a published value. One that is None, or was not a finite number, is unknown."""
    if value is None:
        return "unknown"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def arguments_text(arguments: Mapping[str, Any]) -> str:
    """Return the arguments of a module's command, such as "volts: float, step: int = 5"."""
    return ", ".join(
        f"{name}: {about['type']}" + (f" = {about['default']}" if "default" in about else "")
        for name, about in arguments.items()
    )


def printable(text: str) -> str:
    """Return `text` as one line, without the control characters that a terminal would obey."""
    return "".join(letter if letter.isprintable() else " " for letter in text)
