"""The parts of the status page that follow from the status, as HTML."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from daqmill.components.plan import Plan
from daqmill.monitor import problem_log, report
from daqmill.monitor.markup import Html, badge, join, table, tag
from daqmill.runs.ending import ending_text
from daqmill.runs.formatting import (
    ACTIVE_STATES,
    HEALTH_LABELS,
    SOURCE_COLUMNS,
    STATE_TONES,
    duration_text,
    open_problems,
    quantity_text,
    run_title,
    source_figures,
    time_text,
    unfinished_text,
    values_text,
)

Status: TypeAlias = Mapping[str, Any]

# The banner has this many problems or reasons, so that the plots stay in sight. The list has all.
_LINES_IN_BANNER = 3
# So many sources of one health are named above the plots. More are only counted there.
_SOURCES_NAMED = 6
# More sources than this get further tables, which lie side by side where there is room.
_SOURCES_IN_TABLE = 16
_STATE_TEXTS = {
    "ready": "No data are being taken. All services are ready for a run.",
    "starting": "The devices are being configured and started.",
    "running": "Taking data. No problems.",
    "paused": "No data are being taken: the sources are not read until you resume.",
    "draining": "The run is ending: what was read is being written.",
    "failed": "The last run failed.",
}
_MODULE_TONES = {"running": "good", "failed": "bad", "down": "bad"}


def heading(status: Status) -> Html:
    state, title, facts = status["state"], "no run", [f"partition {status['partition']}"]
    tone = "warn" if state == "running" and open_problems(status) else STATE_TONES[state]
    if state in ACTIVE_STATES:
        terms = status["terms"]
        title = run_title(status["run"], terms)
        facts.append(duration_text(status["seconds"]))
        facts += [f"stops after {duration_text(terms['seconds'])}"] if "seconds" in terms else []
        facts += [f"stops at {int(terms['events']):,} events"] if "events" in terms else []
    text = " \N{MIDDLE DOT} ".join(facts)
    return join([tag("b", state, class_=f"state {tone}"), tag("h1", title), tag("span", text)])


def options(status: Status) -> Html:
    """The comment of the current run, and what was set, left out and changed in it."""
    if status["state"] not in ACTIVE_STATES:
        return Html()
    return report.options(status["terms"], status["changes"])


def banner(status: Status) -> Html:
    unfinished = unfinished_text(status["unfinished"])
    notice = [tag("div", tag("p", unfinished), class_="banner warn")] if unfinished else []
    if problems := open_problems(status):
        lines = _first_lines([problem["text"] for problem in problems], "are listed below")
        return join([tag("div", *lines, class_="banner bad"), *notice])
    state, sources = status["state"], status["sources"].values()
    idle = "The services are starting a run." if status["busy"] else "Waiting for the services."
    text, tone = _STATE_TEXTS.get(state, idle), STATE_TONES[state]
    if state == "running" and not any(source["rate"] for source in sources):
        causes = [source["cause"] for source in sources if source["cause"]]
        text, tone = " ".join(["The run is open, and waits for data.", *causes[:1]]), "warn"
    if state in ACTIVE_STATES and status["absent"]:
        text, tone = "The controller has just started, and waits for the services.", "warn"
    past = [each for each in status["problems"] if each["run"] == status["run"]]
    earlier: list[object] = []
    if past and state in ACTIVE_STATES:
        what = "a restart" if past[0]["key"] == problem_log.RESTART else "a problem"
        link = tag("a", f"There was {what} at {time_text(past[0]['since'], False)}.", href="#log")
        text, earlier = text.replace("No problems", "No problems now"), [" ", link]
    return join([tag("div", tag("p", text, *earlier), class_=f"banner {tone}"), *notice])


def _first_lines(texts: list[str], where: str) -> list[Html]:
    lines = [tag("p", text) for text in texts[:_LINES_IN_BANNER]]
    if more := len(texts[_LINES_IN_BANNER:]):
        lines.append(tag("p", f"These and {more} more {where}."))
    return lines


def last_run(status: Status) -> Html:
    """Between runs, how the last one has ended."""
    summary = status["summary"]
    if not summary or status["state"] in ACTIVE_STATES:
        return Html()
    result = "failed" if summary["status"] == "running" or status["failure"] else summary["status"]
    title = f"Last taken: {run_title(summary['run'], status['terms'])} "
    ending = "" if result == "failed" else ending_text(summary["ended_by"], status["terms"])
    return join(
        [
            tag("p", tag("b", title), badge(result, STATE_TONES[result]), f" {ending}"),
            *_first_lines(summary["reasons"], "are in its report"),
            report.options(status["terms"], status["changes"]),
        ]
    )


def tiles(status: Status) -> Html:
    if not (summary := status["summary"]):
        return Html()
    is_live = summary["status"] == "running" and status["busy"]
    return report.tiles(summary, status["rates"] if is_live else {})


def health(status: Status) -> Html:
    """The sources in a line, by their health. Those that need a look come first."""
    groups: dict[str, list[str]] = {}
    for name, source in status["sources"].items():
        groups.setdefault(source["health"], []).append(name)
    items = [tag("span", "sources", class_="past")]
    for each in (each for each in reversed(HEALTH_LABELS) if each in groups):
        names = groups[each]
        who = ", ".join(names) if len(names) <= _SOURCES_NAMED else f"{len(names)} sources"
        items.append(tag("span", badge(*HEALTH_LABELS[each]), f" {who}"))
    return join(items)


def chain(status: Status, plan: Plan) -> Html:
    """The sources, the stages and the tap, in the order in which the data pass them."""
    rows = [_source_row(*item) for item in status["sources"].items()]
    parts = (rows[at : at + _SOURCES_IN_TABLE] for at in range(0, len(rows), _SOURCES_IN_TABLE))
    tables = (table(SOURCE_COLUMNS, part, "sources") for part in parts)
    return join([*tables, tag("div", *_boxes(status, plan), id="stages")])


def _source_row(name: str, source: Mapping[str, Any]) -> tuple[object, ...]:
    meter = tag("meter", value=round(source["fill"], 2), low=0.6, high=0.9, optimum=0)
    *rates, fill = source_figures(source)
    return name, badge(*HEALTH_LABELS[source["health"]]), *rates, join([meter, f" {fill}"])


def _boxes(status: Status, plan: Plan) -> Iterator[Html]:
    for stage in plan.stages:
        pool = status["pools"][stage.pool]
        workers = f"{pool['workers']} worker{'s' * (pool['workers'] != 1)}"
        lines = [f"{workers}, {pool['occupancy']:.0%} busy"]
        lines += [f"{quantity_text(pool['rate'], 'Hz')} of events"] if pool["rate"] else []
        yield _box(stage.pool, stage.description, lines, status)
    lines = [f"{quantity_text(status['rates']['accepted'], 'Hz')} accepted"]
    if disk := status["disk"]:
        lines.append(f"{quantity_text(disk['free'], 'B')} free on disk")
    yield _box("tap", f"writes {', '.join(plan.given.outputs) or 'no events'}", lines, status)


def _box(name: str, job: str, lines: list[str], status: Status) -> Html:
    figures = [tag("div", line) for line in lines]
    if any(address.partition(".")[0] == name for address in status["absent"]):
        is_new = status["just_started"]
        figures = [badge(*HEALTH_LABELS["unheard"]) if is_new else badge("DOWN", "bad")]
    return tag("div", tag("b", name), tag("small", job), *figures, class_="box")


def modules(status: Status) -> Html:
    """The modules and the live conditions, with their latest values."""
    rows: list[tuple[object, ...]] = []
    for name, each in status["modules"].items():
        label = each["state"], _MODULE_TONES.get(each["state"], "plain")
        is_unheard = each["state"] == "down" and status["just_started"]
        state = badge(*HEALTH_LABELS["unheard"] if is_unheard else label)
        rows.append((name, state, _values(each["values"])))
    for name, each in status["conditions"].items():
        values = each["values"] | dict.fromkeys(each["lacking"])
        rows.append((name, badge("condition", "plain"), _values(values)))
    return table(("name", "state", "values"), rows, "modules") if rows else Html()


def _values(values: Mapping[str, Any]) -> Html:
    return join(tag("code", values_text({name: value})) for name, value in values.items())


def problems(status: Status) -> Html:
    return problem_log.as_table(status["problems"]) if status["problems"] else tag("p", "None.")
