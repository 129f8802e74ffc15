"""All of the commit coordinator's I/O. A commit is one synced record in the journal."""

import contextlib
import json
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from daqmill.components.histograms import HistogramSink
from daqmill.components.processors.sink import ProcessorSink
from daqmill.disk.directories import run_directory
from daqmill.disk.durable import lost_file_error, write_whole
from daqmill.outputs.sink import RunInfo
from daqmill.rows import END, START
from daqmill.runs import journal, set_aside
from daqmill.runs.closed_files import list_files
from daqmill.runs.histograms import members
from daqmill.runs.input_files import Stamp, recorded_stamps, refuse_modified
from daqmill.runs.journal import Journal
from daqmill.runs.plots.contents import RunContents, stored_contents
from daqmill.runs.reading import part_of
from daqmill.services.context import ServiceContext
from daqmill.services.tap.disk import writing
from daqmill.services.tap.history import CountHistory
from daqmill.services.tap.named_files import ConditionsLogCheck, keep_named_files
from daqmill.services.tap.sinks import SinkGroup
from daqmill.services.tap.status import final_status
from daqmill.services.tap.summary import RunTotals, run_setup
from daqmill.services.tap.user_code import keep_code
from daqmill.wire import messages_pb2 as pb
from daqmill.wire.payloads import SliceContents

# A new run starts from this, in place of the last record of its journal.
_NO_RECORD = {"key": START, "epoch": 0, "sinks": {}, "totals": None}


@dataclass(frozen=True)
class PreparedSlice:
    """A slice with what the coordinator's sinks will write of it."""

    slice_: pb.Slice
    contents: SliceContents
    by_sink: dict[str, Any]


def run_info(context: ServiceContext, run: pb.Run) -> RunInfo:
    directory, controlled = (
        run_directory(context.config.output, run.number),
        context.terms is not None,
    )
    return context.plan.run_info(run.number, directory, run.started / 1e6, controlled)


class JournalCommitter:
    """The journal and the summary of a run, and its sinks other than the outputs."""

    def __init__(self, context: ServiceContext, run: pb.Run) -> None:
        self._run = run_info(context, run)
        self._config, self._number = context.config, run.number
        self._write_report_file = context.write_report
        self._plan, self._terms = context.plan, context.terms
        self._histograms = members(context.plan.graph.config.histograms)
        self._journal: Journal | None = None
        self._sinks = SinkGroup()
        self._key, self._status = START, ""
        self._summary: dict[str, Any] = {}  # without the setup
        self._setup = run_setup(context.config)

    def open(self) -> pb.Committed:
        """Open the journal and the sinks, and undo all that came after the last commit."""
        with writing(self._run.directory):
            self._run.directory.mkdir(parents=True, exist_ok=True)
            self._journal = Journal(self._run.directory)
            # The first record comes before any part, and a new start would delete the parts.
            if self._journal.last is None and any(map(part_of, self._run.directory.iterdir())):
                raise lost_file_error(self._run.directory / journal.NAME)
            last = self._last
            self._key, self._totals = (
                last["key"],
                RunTotals(
                    self._config, self._number, self._run.started, self._terms, last["totals"]
                ),
            )
            # The controller may have heard of the end, and would not wait for it again.
            if self._key == END and (status := self._concluded_status()):
                self._summary = self._totals.summary(time.time(), over=True) | {"status": status}
                self._status = status
                return self._committed()
            self._history = CountHistory(self._config, self._run.directory, last)
            keep_code(self._config, self._run.directory)
            self._logs = ConditionsLogCheck(self._config, self._run.directory)
            self._logs.check()  # This comes first, so that a changed log is never kept.
            self._logs.add(keep_named_files(self._plan, self._run.directory))
            self._summary_file.unlink(missing_ok=True)
            self._sinks[set_aside.SINK] = set_aside.SetAsideSink(
                self._run, last["sinks"].get(set_aside.SINK)
            )
            self._sinks.update(self._plan.sinks(self._run, last["sinks"]))
            self._journal.describe(self._setup)
            self._append({}, over=False)
        return self._committed()

    def begin_epoch(self) -> tuple[int, dict[str, Any], dict[str, int]]:
        """Returns the new epoch, the writers' committed states, and the events so far by level.

        It repeats the last record, since what is in memory may be half of a commit that failed.
        """
        if self._journal is None or (last := self._journal.last) is None or self._status:
            return 0, {}, {}
        epoch = last["epoch"] + 1
        with writing(self._run.directory):
            self._journal.append(last | {"epoch": epoch})
        states = {k: v for k, v in last["sinks"].items() if k.startswith("outputs/")}
        return epoch, states, self._totals.counts.built_by_level()

    def prepare(
        self, slice_: pb.Slice, contents: SliceContents, built: Mapping[str, int]
    ) -> PreparedSlice:
        return PreparedSlice(
            slice_, contents, self._sinks.prepare(contents.batch.renumbered(built))
        )

    def commit(self, slices: Sequence[PreparedSlice], states: dict[str, Any]) -> pb.Committed:
        """Commit slices that the writers have synced. `states` are those of their files."""
        with writing(self._run.directory):
            self._history.add([prepared.contents for prepared in slices], time.time())
            for prepared in slices:
                self._totals.add(prepared.slice_, prepared.contents)
                self._sinks.write(prepared.by_sink)
                self._key = END if prepared.slice_.last else prepared.slice_.end
            # Fragments were copied from their mapped files only now, long after an SEB read them.
            if slices:
                refuse_modified(self._input_stamps)
                self._logs.check()
            self._append(states, over=False)
        return self._committed(slices[-1].contents.seconds if slices else 0)

    def conclude(self) -> pb.Committed:
        """End a run whose slices are all committed."""
        with writing(self._run.directory):
            contents = self.contents()
            self._sinks.finish()
            summary = self._append({}, over=True)
            summary = summary | {"seconds": self._totals.seconds(time.time())}
            with contextlib.suppress(Exception):  # A plot must not fail a run that is whole.
                self._write_report(summary, contents)
            # The summary comes last, since it tells the hooks that the directory is complete.
            self._write_summary(summary)
        self._status = summary["status"]
        return self._committed()

    def view(self) -> dict[str, Any]:
        """The run as of the last commit, for status. This may run beside the other methods."""
        setup = {key: value for key, value in self._setup.items() if key != "configuration"}
        view: dict[str, Any] = {"summary": self._summary and self._summary | setup}
        with contextlib.suppress(OSError):
            disk = shutil.disk_usage(self._run.directory)
            view["disk"] = {"free": disk.free, "size": disk.used + disk.free}
        return view

    def contents(self) -> RunContents | None:
        """What there is to plot, unless it must be read from the files. Any thread may ask."""
        log, sink = self._journal, self._sinks.get("histograms")
        if log is None or (last := log.last) is None or not self._summary or self._status:
            return None
        if last["sinks"].get("histograms", {}).get("saved"):
            return None
        counts = cache(lambda: sink.counts if isinstance(sink, HistogramSink) else {})
        return RunContents(
            self._run.directory,
            last["summary"],
            last.get("rates"),
            self._histograms,
            lambda name: counts()[name],
            version=(last["epoch"], last["key"]),
            is_open=True,
        )

    @property
    def calls(self) -> int:
        """How many calls of the processors' `ordered` have ended. Any thread may ask."""
        sinks = list(self._sinks.values())
        return sum(sink.calls for sink in sinks if isinstance(sink, ProcessorSink))

    def fail(self, reason: str) -> pb.Committed:
        """Leave the files as they were committed, so that the run can be resumed."""
        last = self._journal.last if self._journal else None
        self.close()
        if last is not None and not self._status:
            with contextlib.suppress(Exception):  # The disk may have failed, and so may a plot.
                self._write_summary(last["summary"] | {"status": "failed", "failure": reason})
                self._write_report(self._summary, None)
        return pb.Committed(key=last["key"] if last else START, status=self._status or "failed")

    def close(self) -> None:
        self._sinks.close()
        if self._journal:
            self._journal.close()
        self._sinks, self._journal = SinkGroup(), None

    def _concluded_status(self) -> str:
        """The status with which an earlier tap has concluded the run, if one has."""
        if not self._summary_file.exists():
            return ""
        status: str = json.loads(self._summary_file.read_bytes())["status"]
        return "" if status == "failed" else status

    @cached_property
    def _input_stamps(self) -> dict[Path, Stamp]:
        """Once there is a slice, every SEB has recorded its files."""
        return recorded_stamps(self._run.directory)

    @property
    def _last(self) -> dict[str, Any]:
        assert self._journal is not None
        return self._journal.last or _NO_RECORD

    def _committed(self, seconds: float = 0) -> pb.Committed:
        events = self._summary["events"]
        return pb.Committed(key=self._key, seconds=seconds, status=self._status, events=events)

    def _append(self, states: dict[str, Any], over: bool) -> dict[str, Any]:
        assert self._journal is not None
        states = self._last["sinks"] | states | self._sinks.sync()
        summary = self._totals.summary(time.time(), over)
        record = {"key": self._key, "epoch": self._last["epoch"], "sinks": states}
        record["totals"] = self._totals.save()
        if over:
            summary["status"] = final_status(summary)
        self._journal.append(record | {"rates": self._history.sync(), "summary": summary})
        self._summary = summary
        self._sinks.settle()
        return summary

    @property
    def _summary_file(self) -> Path:
        return self._run.directory / "summary.json"

    def _write_summary(self, summary: dict[str, Any]) -> None:
        """Only this file lists the closed files, so a commit's cost does not grow with them."""
        self._summary, finished = summary, summary["status"] != "failed"
        files = list_files(self._run.directory, self._plan.graph.config.outputs, finished)
        text = json.dumps(summary | {"files": files} | self._setup, indent=2)
        write_whole(self._summary_file, f"{text}\n".encode())

    def _write_report(self, summary: dict[str, Any], contents: RunContents | None) -> None:
        contents = contents or stored_contents(self._run.directory)
        self._write_report_file(self._run.directory, summary | self._setup, contents)
