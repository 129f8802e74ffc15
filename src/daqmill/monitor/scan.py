"""Scans, which take one run for each value of some parameters.

A scan keeps no state of its own. Each of its runs is recorded in the ledger with the numbers of its
scan and its step, so a scan can be continued from any machine, however it was interrupted.
"""

import itertools
import math
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any, Protocol, TypeAlias

from daqmill.config.settings import Setting, as_text
from daqmill.errors import ConfigError, RunError
from daqmill.services.protocol import seb_of
from daqmill.units import SECOND, picoseconds

# A scan is continued from the controller's list of its last 1,000 runs. Half of those are left for
# the runs that had to be taken again.
MAX_STEPS = 500
# A step waits this long for a service that is being restarted. Then the start is refused.
_ABSENT_TIMEOUT_SECONDS = 60
# Meanwhile it asks this often, which is as often as the services send heartbeats.
_POLL_SECONDS = 0.2

_NUMBER = r"\s*([-+]?\d{1,20}(?:\.\d{1,20})?)\s*"
_RANGE = re.compile(rf"{_NUMBER}:{_NUMBER}:{_NUMBER}([^\W\d]*)\s*")

# One line of a scan's table, by column.
Row: TypeAlias = dict[str, Any]


class Controller(Protocol):
    """What a scan needs of run control."""

    def status(self) -> dict[str, Any]: ...
    def runs(self) -> list[dict[str, Any]]: ...
    def wait(self, run: int) -> dict[str, Any]: ...
    def stop(self, run: int | None = None) -> int: ...
    def request(self, method: str, name: str, body: dict[str, Any] | None = None) -> Any: ...


def parse_values(text: str) -> tuple[str, list[Any]]:
    """Read `KEY=A,B,C`, `KEY=[A, B, C]` in TOML, or `KEY=FIRST:LAST:STEP UNIT`."""
    key, equals, values = (part.strip() for part in text.partition("="))
    if not equals or not values:
        raise ConfigError(f"{text}: write KEY=VALUES, such as triggers.strong.threshold=50,100,150")
    if values.startswith("["):
        if not isinstance(listed := Setting.parse(text).value, list):
            raise ConfigError(f'{key}: write the list as in TOML, such as ["a,b", "c"]')
        return key, listed
    items = (
        _range(key, *match.groups()) if (match := _RANGE.fullmatch(values)) else values.split(",")
    )
    if not all(map(str.strip, items)):
        raise ConfigError(f"{key}: one of the values is empty")
    return key, [Setting.parse(f"{key}={item}").value for item in items]


def _range(key: str, *parts: str) -> list[str]:
    """The values from the first to the last, inclusive. Decimals keep 0.1 + 0.2 at 0.3."""
    first, last, step = map(Decimal, parts[:3])
    if not step or (last - first) / step < 0:
        raise ConfigError(f"{key}: steps of {step} do not lead from {first} to {last}")
    # One value too many is enough to have the scan refused.
    count = min(int((last - first) / step), MAX_STEPS) + 1
    return [f"{first + index * step:f} {parts[3]}".strip() for index in range(count)]


def steps_of(values: Mapping[str, Iterable[Any]], together: bool) -> list[dict[str, Any]]:
    """The values of each run: every combination, or with `together` the n-th of each key."""
    columns = {key: _as_list(key, each) for key, each in values.items()}
    lengths = [len(column) for column in columns.values()]
    if not columns:
        raise ConfigError("a scan needs at least one key with its values")
    if together and len(set(lengths)) > 1:
        counts = ", ".join(f"{key} has {len(column)}" for key, column in columns.items())
        raise ConfigError(f"keys that change together need as many values each, but {counts}")
    if (max(lengths) if together else math.prod(lengths)) > MAX_STEPS:
        raise ConfigError(f"a scan is limited to {MAX_STEPS} runs; split it into several")
    rows = zip(*columns.values(), strict=True) if together else itertools.product(*columns.values())
    return [dict(zip(columns, row, strict=True)) for row in rows]


def _as_list(key: str, values: Any) -> list[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise ConfigError(f"{key}: give a list of the values to scan, not {values!r}")
    if not (found := list(itertools.islice(values, MAX_STEPS + 1))):
        raise ConfigError(f"{key}: has no values to scan")
    return found


class Scan:
    """One scan, whose runs have all been checked.

    `options` are those of `start` that all runs share, with `settings` as text.
    """

    def __init__(
        self,
        controller: Controller,
        steps: Sequence[dict[str, Any]],
        options: dict[str, Any],
        resume: bool,
    ) -> None:
        self._controller, self._steps, self._options = controller, steps, options
        for setting in options["settings"]:
            if (key := setting.partition("=")[0].strip()) in steps[0]:
                raise ConfigError(f"{key}: is scanned, so it cannot also be set for all runs")
        for step in range(len(steps)):
            controller.request("POST", "check", options | {"settings": self._settings(step)})
        scans: dict[int, list[dict[str, Any]]] = {}
        for entry in controller.runs():
            if "scan" in entry["terms"]:
                scans.setdefault(entry["terms"]["scan"], []).append(entry)
        same = [number for number, entries in scans.items() if all(map(self._has_step, entries))]
        if resume and not same:
            raise ConfigError(
                "no scan with these values and options has been begun; repeat them exactly to "
                "resume one, or leave out `resume` to begin a new scan"
            )
        self.number: int = max(same) if resume else 1 + max(scans, default=0)

    def take(self, step: int) -> Row:
        """The row of a step, counted from 0. Its run is taken now, unless it has been already."""
        entry = self._latest_run(step)
        if entry is not None and entry["status"] == "running" and not entry["unfinished"]:
            entry = self._controller.wait(entry["run"])
        elif entry is None or self._shortfall(entry):
            self._wait_for_services()
            body = {"settings": self._settings(step), "scan": self.number, "step": step + 1}
            started = self._controller.request("POST", "start", self._options | body)
            entry = self._controller.wait(started["run"])
        if shortfall := self._shortfall(entry):
            raise RunError(
                f"the scan has ended at step {step + 1} of {len(self._steps)}, and can be resumed, "
                f"because run {entry['run']} {shortfall}"
            )
        return {
            **self._steps[step],
            "run": entry["run"],
            "status": entry["status"],
            **entry["counts"],
        }

    def interrupt(self) -> None:
        """Stop the scan's run, if one is being taken, and wait until its data are written."""
        for entry in self._controller.runs()[-1:]:
            if entry["status"] == "running" and entry["terms"].get("scan") == self.number:
                self._controller.wait(self._controller.stop(entry["run"]))

    def _settings(self, step: int) -> list[str]:
        return [*self._options["settings"], *as_text(self._steps[step])]

    @property
    def _seconds(self) -> float:
        duration = self._options["duration"]
        return picoseconds(duration) / SECOND if duration else 0

    def _has_step(self, entry: dict[str, Any]) -> bool:
        """Whether a run of some scan was taken exactly as the same step of this one would be."""
        terms, step = entry["terms"], entry["terms"].get("step", 0) - 1
        return (
            0 <= step < len(self._steps)
            and terms.get("settings") == self._settings(step)
            and terms.get("without", []) == self._options["without"]
            and terms.get("type", "") == self._options["type"]
            and int(terms.get("events", 0)) == (self._options["events"] or 0)
            and terms.get("seconds", 0) == self._seconds
        )

    def _latest_run(self, step: int) -> dict[str, Any] | None:
        runs = [
            each for each in self._controller.runs() if each["terms"].get("scan") == self.number
        ]
        return next((each for each in reversed(runs) if each["terms"]["step"] == step + 1), None)

    def _shortfall(self, entry: dict[str, Any]) -> str:
        """Why a run that has ended does not count as its step, or "" if it does."""
        if entry["status"] == "failed":
            return f"failed: {entry['failure']}"
        if entry["unfinished"]:
            return "was left unfinished"
        enough_events = 0 < (self._options["events"] or 0) <= entry["events"]
        long_enough = 0 < self._seconds <= entry["seconds"]
        if entry["stopped"] and not (enough_events or long_enough):
            return "was stopped early"
        return ""

    def _wait_for_services(self) -> None:
        """Wait until the controller has closed the last run and hears every service it needs."""
        left_out = set(map(seb_of, self._options["without"]))
        deadline = time.monotonic() + _ABSENT_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            status = self._controller.status()
            if status["state"] in ("running", "paused"):
                return  # That run is not the scan's, and the refusal of the start will say so.
            if not status["busy"] and left_out.issuperset(status["absent"]):
                return
            time.sleep(_POLL_SECONDS)
