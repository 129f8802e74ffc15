"""The log of problems and restarts, and the file that keeps those of a run with that run."""

import json
import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from daqmill.disk.durable import write_whole
from daqmill.monitor.markup import Html, badge, table, tag
from daqmill.runs.formatting import duration_text, time_text

_log = logging.getLogger(__name__)

NAME = "problems.json"
_VERSION = 1
# The log and a run's file keep this many past entries, which is more than anyone reads.
_PAST_ENTRIES_KEPT = 1000
# The status has this many of them, which fit on a screen.
_PAST_ENTRIES_SHOWN = 30
# A problem that comes back within this time goes on in its old entry, so it cannot flood the log.
_SAME_PROBLEM_SECONDS = 60
# This is the key of each restart. A restart is a moment, and so is over at once.
RESTART = "restart"

# An entry has the `key` and `text` of a problem, its `run`, the Unix times `since`, `seen` and
# `until`, and how many `times` it came.
Entry: TypeAlias = dict[str, Any]


class ProblemLog:
    """The current problems and the latest past ones, each with the times at which it held."""

    def __init__(self, stored: Iterable[Entry] = ()) -> None:
        stored = list(stored)
        self._open = {each["key"]: each for each in stored if each["until"] is None}
        self._past = [each for each in stored if each["until"] is not None]  # the latest first
        self.revision = 0  # it rises when a problem begins or ends

    def update(
        self, found: Mapping[str, str], run: int | None, now: float, keep_others: bool = False
    ) -> None:
        """Take the problems of this moment, at which `run` is going on if it is not None."""
        for key in [key for key in self._open if key not in found and not keep_others]:
            entry = self._open.pop(key)
            self._add_past(entry | {"until": entry["seen"]})
        for key, text in found.items():
            entry = self._open.get(key) or self._begin(key, text, run, now)
            self._open[key] = entry | {"text": text, "seen": now, "run": run or entry["run"]}

    def note_restart(self, text: str, run: int | None, now: float) -> None:
        self._add_past(_new_entry(RESTART, run, now) | {"text": text, "until": now})

    def entries(self) -> list[Entry]:
        """The current problems, whose `until` is None, and then the past ones, latest first."""
        return [*self._open.values(), *self._past[:_PAST_ENTRIES_SHOWN]]

    def of_run(self, run: int) -> list[Entry]:
        return [each for each in (*self._open.values(), *self._past) if each["run"] == run]

    def _begin(self, key: str, text: str, run: int | None, now: float) -> Entry:
        self.revision += 1
        for entry in self._past:
            is_recent = now < entry["until"] + _SAME_PROBLEM_SECONDS
            if is_recent and (entry["key"], entry["run"]) == (key, run):
                self._past.remove(entry)
                return entry | {"until": None, "times": entry["times"] + 1}
        _log.warning("%s", text)
        return _new_entry(key, run, now)

    def _add_past(self, entry: Entry) -> None:
        self._past = [entry, *self._past[: _PAST_ENTRIES_KEPT - 1]]
        self.revision += 1


def _new_entry(key: str, run: int | None, now: float) -> Entry:
    return {"key": key, "run": run, "since": now, "seen": now, "until": None, "times": 1}


def store(directory: Path, entries: list[Entry]) -> None:
    """Write a run's problems. A full disk is among them, so that must not raise."""
    with suppress(OSError):
        text = json.dumps({"version": _VERSION, "problems": entries}, indent=2)
        write_whole(directory / NAME, f"{text}\n".encode())


def stored(directory: Path, run_has_ended: bool) -> list[Entry]:
    """The problems that are kept with a run. Those that lasted to its end are over with it."""
    try:
        entries: list[Entry] = json.loads((directory / NAME).read_bytes())["problems"]
    except (OSError, ValueError, KeyError):
        return []
    if run_has_ended:
        return [each | {"until": each["until"] or each["seen"]} for each in entries]
    return entries


def as_table(entries: Iterable[Entry]) -> Html:
    """The entries as the page and the report show them."""
    return table(("began", "run", "lasted", "what"), map(_row, entries), "problems")


def _row(entry: Entry) -> tuple[object, ...]:
    since, until, text = entry["since"], entry["until"], entry["text"].partition("\n")[0]
    start = time_text(since), entry["run"] or ""
    text += f" (It came {entry['times']} times.)" * (entry["times"] > 1)
    if until is None:
        return *start, badge("now", "bad"), text
    if entry["key"] == RESTART:
        return *start, badge("restart", "plain"), text
    lasted = duration_text(until - since) if until > since + 1 else "a moment"
    return *start, lasted, tag("span", f"Then: {text}", class_="past")
