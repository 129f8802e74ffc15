"""A run's report.html, which a browser can show without any other file or a server."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from daqmill.disk.durable import write_whole
from daqmill.monitor import charts, problem_log
from daqmill.monitor.markup import Html, join, static, table, tag
from daqmill.runs.ending import ending_text, option_texts
from daqmill.runs.formatting import (
    STATE_TONES,
    count_tables,
    count_title,
    duration_text,
    main_counts,
    quantity_text,
    run_title,
    time_text,
)
from daqmill.runs.moments import RunMoments
from daqmill.runs.reading import REPORT

NAME = REPORT
_HEAD = Html(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
)
_VERDICTS = {
    "complete": "Everything that was read is accounted for, and nothing is missing.",
    "degraded": "Events are missing or may be wrong, for the reasons below. All else is written.",
    "running": "This run has not ended. What follows is as of its last commit.",
}


def write(directory: Path, summary: Mapping[str, Any], pictures: Any) -> None:
    """Put the report into the directory of its run."""
    text = render(summary, pictures, problem_log.stored(directory, run_has_ended=True))
    write_whole(directory / NAME, charts.with_library(text.encode(errors="replace")))


def render(
    summary: Mapping[str, Any], pictures: Any, problems: Sequence[problem_log.Entry] = ()
) -> str:
    """The report of a run that has ended, as HTML."""
    body = overview(summary), charts.in_report(pictures), details(summary, problems)
    title = tag("title", f"daqmill {run_title(summary['run'], summary['terms'])}")
    head = tag("head", _HEAD, charts.report_policy(), title, tag("style", static("page.css")))
    return join([Html("<!doctype html>"), tag("html", head, tag("body", *body), lang="en")])


def overview(summary: Mapping[str, Any]) -> Html:
    """What stands above the plots: the result with its reasons, and the main counts."""
    status, terms, seconds = summary["status"], summary["terms"], summary["seconds"]
    title, tone = run_title(summary["run"], terms), STATE_TONES[status]
    facts = f"started {time_text(summary['started'])}, took {duration_text(seconds)}"
    verdict = f"{ending_text(summary.get('ended_by'), terms)} {_VERDICTS.get(status)}".lstrip()
    notes = [summary["failure"] if status == "failed" else verdict]
    notes += [f"{count:,} set aside: {cause}" for cause, count in summary["causes"].items()]
    banners = [(notes, tone), (summary["warnings"], "warn")]
    if status == "failed":
        banners.insert(1, ([*_what_is_left(summary)], "plain"))
    counts = main_counts(summary)
    return join(
        [
            tag("header", tag("b", status, class_=f"state {tone}"), tag("h1", title), facts),
            options(terms, summary.get("changes", ())),
            *(
                tag("div", *(tag("p", line) for line in lines), class_=f"banner {kind}")
                for lines, kind in banners
                if lines
            ),
            tiles(summary, {key: counts[key] / (seconds or 1) for key in ("events", "accepted")}),
        ]
    )


def details(summary: Mapping[str, Any], problems: Sequence[problem_log.Entry] = ()) -> Html:
    """What stands below the plots: the outages, the problems, the counts and the configuration."""
    parts = []
    if outages := list(_outages(summary)):
        head = [
            "source",
            "cause",
            "clock time",
            "time since the start",
            "triggers",
            "what was seen",
        ]
        used = [at for at in range(len(head)) if any(row[at] for row in outages)]
        titles, *rows = ([row[at] for at in used] for row in (head, *outages))
        parts += [tag("h2", "Outages"), table(titles, rows, "outages")]
    parts += [_problems(problems), tag("h2", "Counts")]
    parts += [
        tag("div", table(*each, "counts"), class_="scrolls") for each in count_tables(summary)
    ]
    parts.append(tag("h2", "How it was taken"))
    parts.append(tag("p", ", ".join(map(" ".join, summary["versions"].items()))))
    for name, key in ("run control", "terms"), ("configuration", "configuration"):
        text = json.dumps(summary[key], indent=2, ensure_ascii=False)
        parts += [tag("details", tag("summary", name), tag("pre", text))] if summary[key] else []
    return join(parts)


def options(terms: Mapping[str, Any], changes: Sequence[Mapping[str, Any]]) -> Html:
    """The run's comment, and what was set, left out and changed in it."""
    parts = [tag("span", terms["comment"], class_="comment")] if terms.get("comment") else []
    parts += [tag("code", text) for text in option_texts(terms, changes)]
    return tag("p", *parts) if parts else Html()


def tiles(summary: Mapping[str, Any], rates: Mapping[str, float]) -> Html:
    """The run's four main counts, each with its rate."""
    found = []
    for key, count in main_counts(summary).items():
        tone = "warn" if key in ("incomplete", "set_aside") and count else ""
        parts = [tag("span", count_title(summary, key)), tag("b", f"{count:,}")]
        parts += [tag("i", quantity_text(rates[key], "Hz"))] if key in rates else []
        found.append(tag("div", *parts, class_=tone, id=key))
    return tag("div", *found, class_="tiles")


def with_problems(text: str, problems: Sequence[problem_log.Entry]) -> str:
    """Complete a report from a tap that does not see the problems which the controller keeps."""
    before, end, after = text.rpartition("</body>")
    return "".join([before, _problems(problems), end, after])


def _problems(problems: Sequence[problem_log.Entry]) -> Html:
    in_order = sorted(problems, key=lambda entry: entry["since"])
    parts = tag("h2", "Problems and restarts"), problem_log.as_table(in_order)
    return join(parts if problems else ())


def _outages(summary: Mapping[str, Any]) -> Iterator[list[str]]:
    moments = RunMoments.of(summary, summary["configuration"]["build"]["by"] == "time")
    for name, source in summary["sources"].items():
        for each in source.get("outages", ()):
            detail = f"{each['count']:,} {each['detail']}" if "count" in each else each["detail"]
            yield [name, each["cause"], *moments.of_source(source).outage_ranges(each), detail]


def _what_is_left(summary: Mapping[str, Any]) -> Iterator[str]:
    """Where the rows of a failed run are that are not in its files, and how to get them there."""
    run, sources = summary["run"], summary["sources"]
    live = [name for name, source in sources.items() if source["live"]]
    others = [name for name in sources if name not in live]
    yield "The counts below are those of the last commit. All that they count is safe on disk."
    if live:
        yield (
            f"The further rows that came from {', '.join(live)} are kept in the directory "
            f"run-{run:06}/.state, on the host of each source's SEB. Do not delete it. What the "
            "front ends sent after the failure was not read."
        )
    if others:
        yield f"The further rows of {', '.join(others)} are still in the input; do not change it."
    yield (
        "Remove the cause first. Then `daqmill run CONFIG --resume` goes on with the latest run "
        "that has failed, if CONFIG is as it was."
    )
    if live:
        yield (
            f"To write only the kept rows and close the files, use `daqmill finish CONFIG --run "
            f"{run}` while no other run reads these sources. It uses the run's own configuration."
        )
