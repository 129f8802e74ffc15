"""The status page. Its parts are drawn here, and the browser only puts them in place."""

from collections.abc import Iterator, Mapping
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import FileResponse, JSONResponse

from daqmill.disk.directories import run_directory
from daqmill.monitor import report
from daqmill.monitor.markup import Html, join, static, table, tag
from daqmill.monitor.observer import Observer
from daqmill.runs.formatting import (
    ACTIVE_STATES,
    HEALTH_LABELS,
    SOURCE_COLUMNS,
    STATE_TONES,
    arguments_text,
    duration_text,
    open_problems,
    quantity_text,
    run_figures,
    run_title,
    source_figures,
    time_text,
    values_text,
)

_MEDIA_TYPES = {"": "text/html", "page.css": "text/css", "page.js": "text/javascript"}
# The page loads nothing from another site, and no other site may show it in a frame.
# The plotting library writes styles of its own.
_SECURITY_POLICY = (
    "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src data: blob:; "
    "form-action 'none'; frame-ancestors 'none'"
)
# The page lists this many runs, which fit on a screen.
_RUNS_SHOWN = 15


class StatusPage:
    """The routes that serve the page, and the parts that it asks for again and again."""

    def __init__(self, observer: Observer, local: bool) -> None:
        """A link cannot carry the token, so reports are served only if the server is `local`."""
        self._observer, self._local, self._config = observer, local, observer.context.config
        self._runs: tuple[object, Html] = (None, Html())

    def routes(self) -> APIRouter:
        router = APIRouter()
        for name, kind in _MEDIA_TYPES.items():
            self._add_file(router, name, kind)
        router.add_api_route("/api/page", self._parts)
        router.add_api_route("/api/runs/{run}/report", self._report)
        return router

    def _add_file(self, router: APIRouter, name: str, kind: str) -> None:
        text = static(name or "page.html")
        headers = {"Content-Security-Policy": _SECURITY_POLICY, "Cache-Control": "no-cache"}
        router.add_api_route(f"/{name}", lambda: Response(text, 200, headers, kind))

    def _report(self, run: int) -> Response:
        path = run_directory(self._config.output, min(run, 10**9)) / report.NAME
        if path.is_file():
            return FileResponse(path)
        return JSONResponse({"detail": "the controller does not see this run's report"}, 404)

    def _parts(self) -> Response:
        status = self._observer.snapshot().status
        if self._runs[0] != (run_state := (status["run"], status["busy"])):
            self._runs = run_state, self._past_runs()
        parts = {
            "heading": _heading(status),
            "banner": _banner(status),
            "tiles": _tiles(status),
            "chain": self._chain(status),
            "modules": _modules(status),
            "commands": _commands(status),
            "problems": _problems(status),
            "runs": self._runs[1],
        }
        alarm = "\N{WARNING SIGN} " * bool(open_problems(status))
        title = f"{alarm}{status['state']} \N{MIDDLE DOT} {status['partition']}"
        about = {key: status[key] for key in ("state", "busy", "run")}
        return JSONResponse(
            about | {"title": title, "sources": [*status["sources"]], "parts": parts}
        )

    def _chain(self, status: Mapping[str, Any]) -> Html:
        """The sources, the stages and the tap, in the order in which the data pass them."""
        rows = (_source_row(*item) for item in status["sources"].items())
        sources = table(SOURCE_COLUMNS, rows, "sources")
        boxes = []
        for stage in self._observer.context.plan.stages:
            pool = status["pools"][stage.pool]
            workers = f"{pool['workers']} worker{'s' * (pool['workers'] != 1)}"
            lines = [f"{workers}, {pool['occupancy']:.0%} busy"]
            lines += [f"{quantity_text(pool['rate'], 'Hz')} of events"] if pool["rate"] else []
            boxes.append(_box(stage.pool, stage.description, lines, status["absent"]))
        lines = [f"{quantity_text(status['rates']['accepted'], 'Hz')} accepted"]
        lines += (
            [f"{quantity_text(status['disk']['free'], 'B')} free on disk"] if status["disk"] else []
        )
        job = f"writes {', '.join(self._config.outputs) or 'no events'}"
        boxes.append(_box("tap", job, lines, status["absent"]))
        return join([sources, *boxes])

    def _past_runs(self) -> Html:
        rows = []
        for entry in reversed(self._observer.runs(_RUNS_SHOWN)):
            number, status = entry["run"], entry["status"]
            seen = (run_directory(self._config.output, number) / report.NAME).exists()
            link = tag("a", "report", href=f"api/runs/{number}/report", target="_blank")
            rows.append(
                (
                    number,
                    *run_figures(entry),
                    _badge("open", "plain")
                    if status == "running"
                    else _badge(status, STATE_TONES[status]),
                    entry["type"],
                    join([entry["comment"], tag("div", entry["failure"].partition("\n")[0])]),
                    link if seen and self._local else "",
                )
            )
        head = ("run", "started", "length", "events", "result", "type", "comment", "")
        return table(head, rows) if rows else tag("p", "None yet.")


def _badge(text: str, tone: str) -> Html:
    return tag("span", text, class_=f"badge {tone}")


def _heading(status: Mapping[str, Any]) -> Html:
    state, title, facts = status["state"], "no run", [f"partition {status['partition']}"]
    tone = "warn" if state == "running" and open_problems(status) else STATE_TONES[state]
    if state in ACTIVE_STATES:
        terms = status["terms"]
        title = run_title(status["run"], terms)
        facts.append(duration_text(status["seconds"]))
        facts += [f"stops after {duration_text(terms['seconds'])}"] if "seconds" in terms else []
        facts += [f"stops at {int(terms['events']):,} events"] if "events" in terms else []
        facts += [*terms.get("settings", ()), terms.get("comment")]
    text = " \N{MIDDLE DOT} ".join(filter(None, facts))
    return join([tag("b", state, class_=f"state {tone}"), tag("h1", title), tag("span", text)])


def _banner(status: Mapping[str, Any]) -> Html:
    if problems := open_problems(status):
        return tag("div", *(tag("p", problem["text"]) for problem in problems), class_="banner bad")
    text = {
        "idle": "The services are starting a run." if status["busy"] else "Waiting for services.",
        "ready": "No data are being taken. All services are ready for a run.",
        "starting": "The devices are being configured and started.",
        "running": "Taking data. No problems.",
        "paused": "No data are being taken: the sources are not read until you resume.",
        "draining": "The run is ending: what was read is being written.",
    }.get(status["state"], "")
    tone = STATE_TONES[status["state"]]
    if status["state"] == "running" and not any(s["rate"] for s in status["sources"].values()):
        text, tone = "The run is open, and waits for data.", "warn"
    return tag("div", tag("p", text), class_=f"banner {tone}")


def _tiles(status: Mapping[str, Any]) -> Html:
    if not (summary := status["summary"]):
        return Html()
    if summary["status"] == "running" and status["busy"]:
        return report.tiles(summary, status["rates"])
    title = f"Last taken: {run_title(summary['run'], status['terms'])} "
    result = "failed" if summary["status"] == "running" else summary["status"]
    return join([tag("h2", title, _badge(result, STATE_TONES[result])), report.tiles(summary, {})])


def _source_row(name: str, source: Mapping[str, Any]) -> tuple[object, ...]:
    meter = tag("meter", value=round(source["fill"], 2), low=0.6, high=0.9, optimum=0)
    *rates, fill = source_figures(source)
    return name, _badge(*HEALTH_LABELS[source["health"]]), *rates, join([meter, f" {fill}"])


def _modules(status: Mapping[str, Any]) -> Html:
    tones = {"running": "good", "failed": "bad", "down": "bad"}
    rows = [
        (
            name,
            _badge(each["state"], tones.get(each["state"], "plain")),
            values_text(each["values"]),
        )
        for name, each in status["modules"].items()
    ]
    return table(("module", "state", "values"), rows) if rows else Html()


def _commands(status: Mapping[str, Any]) -> Html:
    """The options of the list from which a command is chosen."""
    return join(
        tag(
            "option",
            f"{name} {command}({arguments_text(about['arguments'])})",
            value=f"{name} {command}",
            title=about["help"],
        )
        for name, module in status["modules"].items()
        for command, about in module["commands"].items()
    )


def _box(name: str, job: str, lines: list[str], absent: list[str]) -> Html:
    down = any(address.partition(".")[0] == name for address in absent)
    figures = [_badge("DOWN", "bad")] if down else [tag("div", line) for line in lines]
    return tag("div", tag("b", name), tag("small", job), *figures, class_="box")


def _problems(status: Mapping[str, Any]) -> Html:
    def rows() -> Iterator[tuple[object, ...]]:
        for problem in status["problems"]:
            since, until = problem["since"], problem["until"]
            text = problem["text"].partition("\n")[0]
            if until is None:
                yield time_text(since), _badge("now", "bad"), text
            else:
                yield (
                    time_text(since),
                    duration_text(until - since),
                    tag("span", f"Then: {text}", class_="past"),
                )

    return table(("began", "lasted", "what"), rows()) if status["problems"] else tag("p", "None.")
