"""The problems that a status shows, in plain words, and a log of past ones."""

import logging
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from typing import Any

from daqmill.config.schema import Config
from daqmill.errors import RunError
from daqmill.runs.formatting import ACTIVE_STATES, duration_text, quantity_text
from daqmill.runs.ledger import Ledger

_log = logging.getLogger(__name__)

# A sound run commits far more often than this while data wait.
_STALLED_SECONDS = 10
# A disk with less than this fraction free is reported, while there is still time to make room.
_LOW_DISK_FRACTION = 0.05
# The log keeps this many past problems, which fit on a screen.
_PAST_PROBLEMS_KEPT = 30
# Problems of these kinds often pass by themselves, as when a service restarts or the beam pauses.
PASSING_KINDS = ("unknown", "stalled", "quiet", "full", "absent", "broker", "aside", "incomplete")


def find(status: Mapping[str, Any], config: Config) -> dict[str, str]:
    """The text of each problem, by a key that stays the same while the problem lasts.

    The first word of a key is the problem's kind, and the last names what has the problem.
    """
    found = [*_service_problems(status), *_source_problems(status), *_run_problems(status, config)]
    found += _value_problems(status, config)
    return of_failure(status["run"], status["failure"]) | dict(found)


def kind_of(key: str) -> str:
    return key.partition(" ")[0]


def is_undecided(status: Mapping[str, Any], key: str) -> bool:
    """Whether `status` cannot tell if a problem that `find` no longer gives is really over."""
    kind, state = kind_of(key), status["state"]
    if kind == "disk":
        return status["disk"] is None
    if kind in ("failure", "broker"):
        return False
    subject = key.rpartition(" ")[2]
    if kind in ("value", "unknown"):
        # A module outlasts its runs, but a live condition is connected only during one.
        owner, _, name = subject.partition(".")
        may_return = owner in status["modules"] or bool(status["busy"])
        return may_return and _number(status, owner, name) is None
    if kind == "module":
        return subject in status["modules"] and status["modules"][subject]["state"] == "down"
    if kind == "absent":
        return not status["broker_connected"]
    if state not in ACTIVE_STATES:
        return bool(status["busy"])  # The controller may be taking up the same run again.
    if state == "paused" or status["absent"] or not status["broker_connected"]:
        return True
    # A source that has sent nothing since is not well again, whichever word it gets now.
    source = status["sources"].get(subject) if kind in ("outage", "quiet") else None
    return bool(source and source["health"] in ("silent", "quiet", "waiting"))


def of_failure(run: int | None, failure: str) -> dict[str, str]:
    key = f"failure of run {run}" if run else "failure"
    return {key: f"The run failed: {failure}"} if failure else {}


def of_latest_run(config: Config) -> dict[str, str]:
    """The failure of the partition's latest run, as the ledger has it."""
    # The controller reports a ledger that cannot be read.
    with suppress(RunError, OSError), closing(Ledger(config.output)) as ledger:
        for entry in ledger.runs(config.partition, 1):
            return of_failure(entry.number, entry.failure)
    return {}


def of_hooks(failures: Mapping[str, str]) -> dict[str, str]:
    """The problems of the hook process, which has the latest failure of each hook."""
    return {f"hook {name}": f"hooks.{name} fails: {text}" for name, text in failures.items()}


def _service_problems(status: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    if not status["broker_connected"]:
        yield "broker", "There is no connection to the broker. Building waits for it."
        return
    for name in status["absent"]:
        role, _, which = name.partition(".")
        who = f"SEB of source {which}" if role == "seb" else f"{role} service {which}".rstrip()
        if role == "device":
            yield f"absent {name}", f"The service of module {which} does not answer."
        else:
            yield f"absent {name}", f"The {who} does not answer. Building waits for it."
    for link, text in status.get("unreachable", {}).items():
        yield f"absent data port of {link}", f"The service {text}."
    for name, module in status["modules"].items():
        if module["failure"] and module["failure"] not in status["failure"]:
            yield f"module {name}", f"A module does not work: {module['failure']}"


def _source_problems(status: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    sources = status["sources"]
    others_send = any(source["health"] == "ok" for source in sources.values())
    for name, source in sources.items():
        health, age = source["health"], duration_text(source["data_age"] or 0)
        outage = f"outage of source {name}"
        if health == "silent":
            yield outage, f"Source {name} has been silent for {age}. Events are built without it."
        elif source["outage"]:
            yield outage, f"Source {name} is not connected, or its keys are unknown."
        elif health == "quiet" and not source["optional"]:
            hint = "Check its front end." if others_send else "Is there beam, and a trigger?"
            yield f"quiet source {name}", f"Source {name} has sent nothing for {age}. {hint}"
        elif health == "full":
            text = f"The buffer of source {name} is nearly full. The builder is not keeping up."
            yield f"full buffer of source {name}", text
        elif health == "ended" and source["live"] and others_send and status["state"] == "running":
            yield outage, f"Source {name} has ended, while others still send."
        if source["lost_rate"]:
            text = f"Source {name} is losing data before they reach its buffer."
            yield f"lost data of source {name}", text


def _value_problems(status: Mapping[str, Any], config: Config) -> Iterator[tuple[str, str]]:
    """Each channel has a key of its own, so that a misspelt one hides the loss of no other."""
    for owner, reading in status["conditions"].items():
        for name, cause in reading["lacking"].items():
            text = f"Condition {owner} has no value of {name} ({cause})."
            yield f"unknown value {owner}.{name}", text
    for owner, ranges in config.alarms.ranges.items() if config.alarms else ():
        for name, allowed in ranges.items():
            which = f"{owner}.{name}"
            if (value := _number(status, owner, name)) is None:
                # Between runs there may be nothing to measure.
                if status["state"] == "running" and owner not in config.conditions:
                    text = f"{which} has a range, but the module has published no such number."
                    yield f"unknown value {which}", text
            elif allowed.min is not None and value < allowed.min:
                yield f"value {which}", f"{which} is {value:g}, which is below {allowed.min:g}."
            elif allowed.max is not None and value > allowed.max:
                yield f"value {which}", f"{which} is {value:g}, which is above {allowed.max:g}."


def _number(status: Mapping[str, Any], owner: str, name: str) -> float | None:
    """The latest value of that name which a module or a live condition has, if it is a number."""
    entry = status["modules"].get(owner) or status["conditions"].get(owner, {})
    value = entry.get("values", {}).get(name)
    return value if isinstance(value, int | float) else None


def _run_problems(status: Mapping[str, Any], config: Config) -> Iterator[tuple[str, str]]:
    rates, summary, disk = status["rates"], status["summary"], status["disk"]
    if status["stalled_seconds"] > _STALLED_SECONDS:
        yield "stalled", f"Nothing has been written for {duration_text(status['stalled_seconds'])}."
    if rates["incomplete"]:
        yield "incomplete", f"Events lack a source: {summary['incomplete']:,} so far in this run."
    if rates["set_aside"]:
        causes = ", ".join(f"{count:,} {cause}" for cause, count in summary["causes"].items())
        failing = [name for name, c in summary.get("components", {}).items() if c.get("failed")]
        blame = f" The failures are in {', '.join(failing)}." if failing else ""
        yield "aside", f"Records are being set aside: {causes}.{blame}"
    least_free = config.alarms and config.alarms.disk_free
    if disk and disk["free"] < (least_free or _LOW_DISK_FRACTION * disk["size"]):
        yield (
            "disk",
            f"The output's disk is nearly full: {quantity_text(disk['free'], 'B')} are free.",
        )


class ProblemLog:
    """The current problems and the latest past ones, each with the times at which it held."""

    def __init__(self) -> None:
        self._open: dict[str, dict[str, Any]] = {}
        self._closed: deque[dict[str, Any]] = deque(maxlen=_PAST_PROBLEMS_KEPT)

    def update(self, found: Mapping[str, str], now: float) -> None:
        for key in [key for key in self._open if key not in found]:
            self._closed.appendleft(self._open.pop(key) | {"until": now})
        for key, text in found.items():
            if key not in self._open:
                _log.warning("%s", text)
            self._open[key] = self._open.get(key, {"since": now, "until": None}) | {"text": text}

    def entries(self) -> list[dict[str, Any]]:
        """The current problems, whose `until` is None, and then the past ones, latest first."""
        return [*self._open.values(), *self._closed]
