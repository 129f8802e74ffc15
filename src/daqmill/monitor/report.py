"""A run's report.html, which a browser can show without any other file or a server."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from daqmill.disk.durable import write_whole
from daqmill.monitor import charts
from daqmill.monitor.markup import Html, join, static, table, tag
from daqmill.runs.formatting import (
    STATE_TONES,
    count_tables,
    count_title,
    duration_text,
    main_counts,
    outage_ranges,
    quantity_text,
    run_title,
    time_text,
)

NAME = "report.html"
_HEAD = Html(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
)
_VERDICTS = {
    "complete": "Everything that was read is accounted for, and nothing is missing.",
    "degraded": "Events are missing or may be wrong, for the reasons below. All else is written.",
}


def tiles(summary: Mapping[str, Any], rates: Mapping[str, float]) -> Html:
    """The run's four main counts, each with its rate."""
    found = []
    for key, count in main_counts(summary).items():
        tone = "warn" if key in ("incomplete", "set_aside") and count else ""
        rate = rates.get(key)
        parts = tag("span", count_title(summary, key)), tag("b", f"{count:,}")
        found.append(
            tag(
                "div",
                *parts,
                "" if rate is None else quantity_text(rate, "Hz"),
                class_=tone,
                id=key,
            )
        )
    return tag("div", *found, class_="tiles")


def _outages(summary: Mapping[str, Any]) -> Iterator[list[str]]:
    by_time = summary["configuration"]["build"]["by"] == "time"
    for name, source in summary["sources"].items():
        for each in source.get("outages", ()):
            yield [name, each["cause"], *outage_ranges(each, by_time and "follows" not in source)]


def write(directory: Path, summary: Mapping[str, Any], pictures: Any) -> None:
    """Put the report into the directory of its run."""
    text = render(summary, pictures).encode(errors="replace")
    write_whole(directory / NAME, charts.with_library(text))


def render(summary: Mapping[str, Any], pictures: Any) -> str:
    """The report of a run that has ended, as HTML."""
    status, terms, seconds = summary["status"], summary["terms"], summary["seconds"]
    title, tone = run_title(summary["run"], terms), STATE_TONES[status]
    counts = main_counts(summary)
    facts = f"started {time_text(summary['started'])}, took {duration_text(seconds)}"
    notes = [summary.get("failure") or _VERDICTS[status]]
    notes += [f"{count:,} set aside: {cause}" for cause, count in summary["causes"].items()]
    body = [
        tag("header", tag("b", status, class_=f"state {tone}"), tag("h1", title), facts),
        tag("p", terms.get("comment", ""), class_="comment"),
        tag("div", *(tag("p", note) for note in notes), class_=f"banner {tone}"),
    ]
    if summary["warnings"]:
        body.append(tag("div", *(tag("p", w) for w in summary["warnings"]), class_="banner warn"))
    body.append(
        tiles(summary, {key: counts[key] / (seconds or 1) for key in ("events", "accepted")})
    )
    body.append(charts.in_report(pictures))
    if outages := list(_outages(summary)):
        titles = ["source", "cause", "keys", "wall clock"]
        body += [tag("h2", "Outages"), table(titles, outages, "outages")]
    body.append(tag("h2", "Counts"))
    body += [table(head, rows, "counts") for head, rows in count_tables(summary)]
    body.append(tag("h2", "How it was taken"))
    body.append(tag("p", ", ".join(map(" ".join, summary["versions"].items()))))
    for name, tables in ("run control", terms), ("configuration", summary["configuration"]):
        text = json.dumps(tables, indent=2, ensure_ascii=False)
        body += [tag("details", tag("summary", name), tag("pre", text))] if tables else []
    style = tag("style", static("page.css"))
    head = tag("head", _HEAD, charts.report_policy(), tag("title", f"daqmill {title}"), style)
    return join([Html("<!doctype html>"), tag("html", head, tag("body", *body), lang="en")])
