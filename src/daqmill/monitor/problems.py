"""The problems that a status shows, in plain words, and a log of past ones."""

import logging
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from daqmill.runs.formatting import duration_text, quantity_text

_log = logging.getLogger(__name__)

# A sound run commits far more often than this while data wait.
_STALLED_SECONDS = 10
# A disk with less than this fraction free is reported, while there is still time to make room.
_LOW_DISK_FRACTION = 0.05
# The log keeps this many past problems, which fit on a screen.
_PAST_PROBLEMS_KEPT = 30


def find(status: Mapping[str, Any]) -> dict[str, str]:
    """The text of each problem, by a key that stays the same while the problem lasts."""
    return dict([*_service_problems(status), *_source_problems(status), *_run_problems(status)])


def _service_problems(status: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    if status["failure"]:
        yield "failure", f"The run failed: {status['failure']}"
    if not status["broker_connected"]:
        yield "broker", "There is no connection to the broker. Building waits for it."
        return
    for name in status["absent"]:
        role, _, which = name.partition(".")
        who = f"SEB of source {which}" if role == "seb" else f"{role} service {which}".rstrip()
        yield f"absent {name}", f"The {who} does not answer. Building waits for it."


def _source_problems(status: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    sources = status["sources"]
    others_send = any(source["health"] == "ok" for source in sources.values())
    for name, source in sources.items():
        key, health, age = (
            f"source {name}",
            source["health"],
            duration_text(source["data_age"] or 0),
        )
        if health == "silent":
            yield key, f"Source {name} has been silent for {age}. Events are built without it."
        elif health == "quiet" and not source["optional"]:
            hint = "Check its front end." if others_send else "Is there beam, and a trigger?"
            yield key, f"Source {name} has sent nothing for {age}. {hint}"
        elif health == "full":
            yield key, f"The buffer of source {name} is nearly full. The builder is not keeping up."
        elif health == "ended" and source["live"] and others_send and status["state"] == "running":
            yield key, f"Source {name} has ended, while others still send."
        if source["lost_rate"]:
            yield f"lost {name}", f"Source {name} is losing data before they reach its buffer."


def _run_problems(status: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    rates, summary, disk = status["rates"], status["summary"], status["disk"]
    if status["stalled_seconds"] > _STALLED_SECONDS:
        yield "stalled", f"Nothing has been written for {duration_text(status['stalled_seconds'])}."
    if rates["incomplete"]:
        yield "incomplete", f"Events lack a source: {summary['incomplete']:,} so far in this run."
    if rates["set_aside"]:
        causes = ", ".join(f"{count:,} {cause}" for cause, count in summary["causes"].items())
        failing = [name for name, c in summary.get("components", {}).items() if c.get("failed")]
        blame = f" The failures are in {', '.join(failing)}." if failing else ""
        yield "set aside", f"Records are being set aside: {causes}.{blame}"
    if disk and disk["free"] < _LOW_DISK_FRACTION * disk["size"]:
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
