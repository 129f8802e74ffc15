"""The counts of a run, added up slice by slice, and the summary that they give."""

import json
import time
from functools import cache
from importlib.metadata import version
from platform import python_version
from typing import Any

from google.protobuf.json_format import MessageToDict

from daqmill.components.execution.guard import FAILURES_IN_A_ROW
from daqmill.config.clocks import utc_origin
from daqmill.config.schema import Config
from daqmill.data.batch import AFTER_END, UNLISTED_CHANNEL
from daqmill.data.counts import Counts, increase
from daqmill.errors import RunError
from daqmill.rows import END
from daqmill.services.tap.dead_time import describe_vetoes
from daqmill.services.tap.in_step import InStepChecks
from daqmill.services.tap.origins import check_origins
from daqmill.services.tap.outages import RunOutages, add_silences
from daqmill.services.tap.status import reasons
from daqmill.services.tap.warnings import warnings_of
from daqmill.wire.messages_pb2 import Slice, Terms
from daqmill.wire.payloads import SliceContents

VERSION = 2
# The causes for which rows are set aside that no outage accounts for.
_STRAY_CAUSES = ("late", "wild")


def run_setup(config: Config) -> dict[str, Any]:
    """The entries of the summary that do not change during a run."""
    return {
        "configuration": config.model_dump(mode="json"),
        "folder": str(config.directory),
        "versions": dict(versions()),
    }


@cache
def versions() -> dict[str, str]:
    packages = ("daqmill", "awkward", "numba", "numpy", "pyarrow")
    return {"python": python_version()} | {name: version(name) for name in packages}


class RunTotals:
    """The counts and the sources' reports of all committed slices of a run."""

    def __init__(
        self,
        config: Config,
        number: int,
        started: float,
        terms: Terms | None,
        saved: dict[str, Any] | None,
    ) -> None:
        saved = saved or {"counts": {}, "reports": {}, "streaks": {}, "errors": {}}
        self._config, self._number, self._started = config, number, started
        self._controlled = terms is not None
        self._limits = terms or Terms()
        self._terms = MessageToDict(self._limits)
        origin = utc_origin(config)
        self._origin = origin and origin.isoformat()
        self.counts = (
            Counts.from_paths(saved["tally"])  # a journal of version 1
            if "tally" in saved
            else Counts.from_dict(saved["counts"])
        )
        self._reports: dict[str, dict[str, Any]] = saved["reports"]
        # By component: its failures since it last worked, and the latest traceback.
        self._streaks: dict[str, tuple[int, str]] = saved["streaks"]
        self._errors: dict[str, str] = saved["errors"]  # by component, its first
        self._stopped_at: int | None = saved.get("stopped_at")
        self._ended_by: str | None = saved.get("ended_by")
        self._changes: str = saved.get("changes", "")
        self._outages = RunOutages(config)
        self._steps = InStepChecks(config, saved.get("steps", {}))

    def save(self) -> dict[str, Any]:
        failures = {"streaks": self._streaks, "errors": self._errors}
        return {
            "counts": self.counts.to_dict(),
            "reports": self._reports,
            "steps": self._steps.save(),
            "stopped_at": self._stopped_at,
            "ended_by": self._ended_by,
            "changes": self._changes,
        } | failures

    def add(self, slice_: Slice, contents: SliceContents) -> None:
        """Add a slice. Raises RunError if a component fails on every event."""
        own = contents.batch.counts
        self.counts = counts = self.counts + own
        counts.retries += slice_.attempt
        for aside in (each for each in contents.batch.asides if each.cause != AFTER_END):
            increase(counts.causes, aside.cause, len(aside.data))
            if aside.cause == "failed":
                streak = self._streaks.get(aside.origin, (0, ""))[0]
                self._streaks[aside.origin] = (streak + len(aside.data), aside.detail)
                self._errors.setdefault(aside.origin, aside.error)
            elif aside.cause != "damaged":
                source = counts.source(aside.origin)
                source.set_aside += len(aside.data)
                if aside.cause == UNLISTED_CHANNEL:
                    source.unlisted = (source.unlisted or 0) + len(aside.data)
                elif aside.cause not in _STRAY_CAUSES:
                    source.without_key += len(aside.data)
        # A slice that was retried may know of more changes than the one after it.
        self._changes = max(self._changes, contents.batch.changes, key=len)
        for name, report in contents.reports.items():
            earlier = self._reports.get(name, {})
            first = {
                key: earlier[key] for key in ("first", "first_trigger", "began") if key in earlier
            }
            self._reports[name] = report = {**earlier, "after_end": 0, **report, **first}
            self._steps.add(name, report, slice_.last)
            if (pieces := report.pop("silent", None)) is not None:
                add_silences(report, pieces)
        if self._controlled:
            check_origins(self._config, self._started, self._reports)
        self._stopped_at = slice_.end if slice_.last and self._is_cut_short(slice_) else None
        self._ended_by = slice_.ended_by or None
        for name, (streak, detail) in list(self._streaks.items()):
            never_worked = not counts.component(name).events
            if name in own.components and own.components[name].events:
                del self._streaks[name]
            elif streak >= FAILURES_IN_A_ROW or (slice_.last and never_worked):
                raise RunError(f"{name} failed on {streak} events in a row:\n{detail}")

    def _is_cut_short(self, last: Slice) -> bool:
        """Whether a run on input that has an end was stopped before that, and not by its limit."""
        terms = self._limits
        events = self.counts.built("event")
        if 0 < terms.events <= events or 0 < terms.seconds <= time.time() - self._started:
            return False
        rest = any(report["after_end"] or not report["ended"] for report in self._reports.values())
        return (
            rest and last.end < END and all(each.finite for each in self._config.sources.values())
        )

    def seconds(self, now: float) -> float:
        return round(now - min((r["began"] for r in self._reports.values()), default=now), 4)

    def summary(self, now: float, over: bool) -> dict[str, Any]:
        """The summary without its setup. Its status is "running", also once the run is `over`."""
        tree, config, seconds = self._tree(), self._config, self.seconds(now)
        self._outages.describe(tree["sources"], now - seconds, now, over)
        self._steps.describe(tree["sources"])
        events = tree["levels"].get("event", {})
        shares = [source.pop("progress", None) for source in tree["sources"].values()]
        known = [share for share in shares if share is not None]
        summary = {
            "version": VERSION,
            "run": self._number,
            "status": "running",
            "reasons": [],
            "events": events.get("built", 0),
            "accepted": events.get("accepted", 0),
            "incomplete": (events or tree["levels"].get("timeslice", {})).get("incomplete", 0),
            "set_aside": sum(tree["causes"].values()),
            "retries": 0,
            "seconds": seconds,
            "started": self._started,
            "terms": self._terms,
            "changes": json.loads(self._changes or "[]"),
            "origin": self._origin,
            "progress": sum(known) / len(known) if known else None,
            "stopped_at": self._stopped_at,
            "ended_by": self._ended_by,
            "warnings": [],
        } | tree
        describe_vetoes(summary)
        summary["reasons"] = list(reasons(summary, config, self._errors))
        summary["warnings"] = [*summary["reasons"], *warnings_of(summary, config)]
        return summary

    def _tree(self) -> dict[str, Any]:
        counts = (
            "read",
            "built",
            "set_aside",
            "without_key",
            "unclaimed",
            "after_end",
            "missing",
            "lost",
        )
        blank = dict.fromkeys([*counts, "unlisted_outages"], 0) | {"damage": [], "ended": False}
        sources = {
            name: {"role": source.role, "live": source.live} | blank | self._reports.get(name, {})
            for name, source in self._config.sources.items()
        }
        for name in self._config.followers:
            sources[name]["follows"] = self._config.leader
        counted = self.counts.to_dict()
        for name, source_counts in counted.pop("sources", {}).items():
            sources[name] |= source_counts
        tree: dict[str, Any] = {"sources": sources, "levels": {}, "causes": {}} | counted
        for source in sources.values():
            source.pop("began", None)
            source.pop("arrival", None)
        return tree
