"""The page's list of runs, the table of a scan, and the links to the runs' reports."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from itertools import islice
from typing import Annotated, Any

from fastapi import APIRouter, Path, Query, Response
from fastapi.responses import FileResponse, HTMLResponse

from daqmill.config.schema import Config
from daqmill.disk.directories import run_directory
from daqmill.engine.loop import Engine
from daqmill.monitor import access, problem_log, report
from daqmill.monitor.markup import Html, badge, join, table, tag
from daqmill.monitor.plot_routes import ask_tap
from daqmill.runs import unfinished
from daqmill.runs.ending import ending_text, option_texts
from daqmill.runs.formatting import STATE_TONES, duration_text, result_of, run_figures
from daqmill.runs.ledger import RUNNING, Ledger
from daqmill.runs.reading import SUMMARY, is_run
from daqmill.wire.messages_pb2 import PlotRequest

# A run's row has this many of its reasons. Its report has them all.
_REASONS_SHOWN = 2
# Run numbers have 32 bits.
_MOST_RUNS = 2**32


class RunList:
    """The routes that list all runs of a partition, and that serve their reports."""

    def __init__(self, config: Config, token: str, engine: Engine) -> None:
        self._engine = engine
        self._output, self._partition, self._token = config.output, config.partition, token

    def routes(self) -> APIRouter:
        router = APIRouter()
        router.add_api_route("/api/page/runs", self._list)
        router.add_api_route("/api/runs/{run}/report", self._report)
        return router

    async def _report(self, run: Annotated[int, Path(ge=1, lt=_MOST_RUNS)]) -> Response:
        """On several hosts, the report lies on the tap's disk and not on the controller's."""
        directory, headers = run_directory(self._output, run), {"Cache-Control": "no-cache"}
        if (directory / report.NAME).is_file():
            return FileResponse(directory / report.NAME, headers=headers)
        text = await ask_tap(self._engine, PlotRequest(action=PlotRequest.REPORT, report_of=run))
        problems = problem_log.stored(directory, run_has_ended=True)
        return HTMLResponse(report.with_problems(text, problems), headers=headers)

    def _list(
        self, count: Annotated[int, Query(ge=1, lt=_MOST_RUNS)], search: str = ""
    ) -> dict[str, Any]:
        """The latest `count` runs that have every word of `search`, and whether there are more."""
        words = search.casefold().split()
        with closing(Ledger(self._output)) as ledger:
            records = ledger.runs(self._partition, -1 if words else count + 1)
        entries = (unfinished.listed(self._output, record) for record in reversed(records))
        found = list(islice((each for each in entries if _matches(each, words)), count + 1))
        head = ("run", "started", "length", "events", "result", "about", "")
        nothing = tag("p", "No run matches." if words else "None yet.")
        html = table(head, map(self._row, found[:count]), "runs") if found else nothing
        return {"html": html, "more": len(found) > count}

    def _row(self, entry: dict[str, Any]) -> tuple[object, ...]:
        number, result = entry["run"], result_of(entry)
        notes = [*_endings(entry | {"reasons": entry["reasons"] or self._old_reasons(entry)})]
        about = (
            tag("div", tag("b", entry["type"]), " ", entry["comment"]),
            *(tag("div", note, class_="past") for note in notes),
            *(tag("code", text) for text in option_texts(entry["terms"], entry["changes"])),
        )
        started, length, events = run_figures(entry)
        state = badge(result, STATE_TONES[result])
        return tag("b", number), started, length, events, state, join(about), self._link(entry)

    def _old_reasons(self, entry: Mapping[str, Any]) -> list[str]:
        """The ledger of 0.1.0 has no reasons, but the summary has its warnings."""
        with suppress(OSError, ValueError, KeyError):
            if entry["status"] == "degraded":
                path = run_directory(self._output, entry["run"]) / SUMMARY
                return list(json.loads(path.read_bytes())["warnings"])
        return []

    def _link(self, entry: Mapping[str, Any]) -> Html:
        """A link cannot send the token, so it carries a key that opens only this report."""
        directory = run_directory(self._output, entry["run"])
        is_at_tap = directory.is_dir() and not is_run(directory) and entry["status"] != RUNNING
        if not (is_at_tap or (directory / report.NAME).exists()):
            return Html()
        path = f"api/runs/{entry['run']}/report"
        key = access.link_key(self._token, f"/{path}")
        return tag("a", "report", href=f"{path}?key={key}", target="_blank")


def _endings(entry: Mapping[str, Any]) -> Iterator[str]:
    """Why a run has ended, and why it is not complete."""
    if entry["unfinished"]:
        yield f"A crash has left it open. `daqmill finish CONFIG --run {entry['run']}` finishes it."
    elif entry["status"] == "failed":
        first, *rest = entry["failure"].strip().splitlines() or [""]
        yield " ".join([first, *rest[-1:]])  # The last line of a traceback has the error.
    elif entry["status"] != "running":
        yield ending_text(entry["ended_by"], entry["terms"])
        yield from entry["reasons"][:_REASONS_SHOWN]
        if more := len(entry["reasons"][_REASONS_SHOWN:]):
            yield f"Its report has {more} more."


def _matches(entry: Mapping[str, Any], words: Sequence[str]) -> bool:
    """A number is a run's number or a word of its text, and never a piece of its date."""
    if not words:
        return True
    texts = [entry["type"], entry["comment"], result_of(entry), *_endings(entry), *entry["reasons"]]
    text = " ".join([*texts, *option_texts(entry["terms"], entry["changes"])]).casefold()
    dated = f"{text} run {run_figures(entry)[0]}".casefold()
    return all(
        word == str(entry["run"]) or word in (text if word.isdecimal() else dated) for word in words
    )


def scan_table(entries: Sequence[Mapping[str, Any]]) -> Html:
    """The counts of the runs of one scan. Of a step that was taken again, the last run counts."""
    steps = {entry["terms"]["step"]: entry for entry in entries}
    settings = {
        step: dict(each.partition("=")[::2] for each in entry["terms"]["settings"])
        for step, entry in steps.items()
    }
    # The scanned keys come last. Until there is a second run, only the very last is sure to be one.
    first = next(iter(settings.values()))
    keys = [key for key in first if any(each[key] != first[key] for each in settings.values())]
    keys = keys or [*first][-1:]
    rows = (
        (step, *(settings[step][key].strip('"') for key in keys), *_scan_counts(entry))
        for step, entry in sorted(steps.items())
    )
    head = ("step", *keys, "run", "result", "length", "events", "accepted", "share")
    return tag("div", table(head, rows, "counts"), class_="scrolls")


def _scan_counts(entry: Mapping[str, Any]) -> tuple[object, ...]:
    counts, result = entry["counts"], result_of(entry)
    state = entry["run"], badge(result, STATE_TONES[result])
    if not counts:
        return *state, "", "", "", ""
    events, accepted = counts["events"], counts["accepted"]
    share = f"{100 * accepted / events:.3g}%" if events else ""
    return *state, duration_text(counts["seconds"]), f"{events:,}", f"{accepted:,}", share
