"""What can end a run, and the sentences that say how a run was set up and how it ended."""

from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from typing import Any

from daqmill.runs.formatting import duration_text, time_text


class EndedBy(StrEnum):
    """What has ended a run, as the ledger and the summary record it."""

    INPUT = "input"
    EVENTS = "events"
    DURATION = "duration"
    STOP = "stop"
    SHUTDOWN = "shutdown"
    DEVICE = "device"
    CRASH = "crash"


def ending_text(ended_by: str | None, terms: Mapping[str, Any]) -> str:
    """Why a run has ended. It is empty if that was not recorded."""
    events, seconds = int(terms.get("events", 0)), terms.get("seconds", 0)
    texts: dict[str | None, str] = {
        EndedBy.INPUT: "Its input came to an end.",
        EndedBy.EVENTS: f"It reached its limit of {events:,} events, and wrote all that was read.",
        EndedBy.DURATION: f"It reached its time limit of {duration_text(seconds)}.",
        EndedBy.STOP: "It was stopped by hand.",
        EndedBy.SHUTDOWN: "It was stopped because the services were shut down.",
        EndedBy.DEVICE: "It was stopped because a device failed.",
        EndedBy.CRASH: "It was cut short by a crash or a failure, and was finished afterwards.",
    }
    return texts.get(ended_by, "")


def option_texts(terms: Mapping[str, Any], changes: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """What sets a run apart from its configuration: what was set, left out and changed."""
    if "scan" in terms:
        yield f"step {terms['step']} of scan {terms['scan']}"
    yield from (f"set {setting}" for setting in terms.get("settings", ()))
    yield from (f"without {name}" for name in terms.get("without", ()))
    for change in changes:
        when = f" at {time_text(change['time'], date=False)}" if change["time"] else ""
        yield f"changed {', '.join(change['settings'])}{when}"
