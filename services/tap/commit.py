"""All of the tap's I/O. A commit is: append, fsync, and one record in the journal."""

import contextlib
import json
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from daqmill.engine.service import Context
from daqmill.errors import RunError
from daqmill.folders import run_folder
from daqmill.outputs import aside
from daqmill.outputs.durable import rename
from daqmill.outputs.journal import Journal
from daqmill.outputs.sink import RunInfo, Sink
from daqmill.rows import END, START
from daqmill.wire import messages_pb2 as pb
from daqmill.wire.payloads import Parcel

from .summary import Totals, built_by_level


@dataclass(frozen=True)
class Prepared:
    piece: pb.Slice
    parcel: Parcel
    by_sink: dict[str, Any]


class Committer:
    def __init__(self, context: Context, run: pb.Run) -> None:
        folder = run_folder(context.config.output, run.number)
        self._run = RunInfo(run.number, folder, run.started / 1e6, context.config)
        self._plan = context.plan
        self._journal: Journal | None = None
        self._sinks: dict[str, Sink] = {}
        self._key, self._status = START, ""
        self._summary: dict[str, Any] = {}

    def open(self) -> tuple[pb.Committed, dict[str, int]]:
        """Go back to the last commit. Also returns the events so far, by level."""
        with self._disk():
            self._run.folder.mkdir(parents=True, exist_ok=True)
            self._journal = Journal(self._run.folder)
            last = self._journal.last or {"key": START, "sinks": {}, "totals": None}
            self._key, self._totals = last["key"], Totals(self._run, last["totals"])
            self._summary_file.unlink(missing_ok=True)
            self._sinks[aside.SINK] = aside.AsideFile(self._run, last["sinks"].get(aside.SINK))
            self._sinks |= self._plan.sinks(self._run, last["sinks"])
            self._record()
        return self._committed(), built_by_level(self._totals.tally)

    def prepare(self, piece: pb.Slice, parcel: Parcel, built: Mapping[str, int]) -> Prepared:
        batch = parcel.batch.renumbered(built)
        return Prepared(piece, parcel, {name: s.prepare(batch) for name, s in self._sinks.items()})

    def commit(self, slices: Sequence[Prepared]) -> pb.Committed:
        with self._disk():
            for prepared in slices:
                self._totals.add(prepared.piece, prepared.parcel)
                for name, sink in self._sinks.items():
                    sink.write(prepared.by_sink[name])
            self._key = END if slices[-1].piece.last else slices[-1].piece.end
            self._record()
        return self._committed(slices[-1].parcel.seconds)

    def view(self) -> dict[str, Any]:
        """The run as of the last commit, for status. It may be called beside the other methods."""
        return {"summary": {k: v for k, v in self._summary.items() if k != "configuration"}}

    def fail(self, reason: str) -> pb.Committed:
        """Leave the files as they were committed, so that the run can be resumed."""
        last = self._journal.last if self._journal else None
        self.close()
        if last is not None and not self._status:
            with contextlib.suppress(OSError):  # the reason may be that nothing can be written
                self._write_summary(last["summary"] | {"status": "failed", "failure": reason})
        return pb.Committed(key=last["key"] if last else START, status=self._status or "failed")

    def close(self) -> None:
        for sink in self._sinks.values():
            sink.close()
        if self._journal:
            self._journal.close()
        self._sinks, self._journal = {}, None

    def _committed(self, seconds: float = 0) -> pb.Committed:
        events = self._summary["events"]
        return pb.Committed(key=self._key, seconds=seconds, status=self._status, events=events)

    def _record(self) -> None:
        self._append("running")
        if self._key == END:
            for sink in self._sinks.values():
                sink.finish()
            summary = self._append(self._totals.verdict())
            self._write_summary(summary | {"seconds": self._totals.seconds(time.time())})
            self._status = summary["status"]

    def _append(self, status: str) -> dict[str, Any]:
        assert self._journal is not None
        states = {name: sink.sync() for name, sink in self._sinks.items()}
        summary = self._totals.summary(status, time.time())
        record = {"key": self._key, "sinks": states, "totals": self._totals.save()}
        self._journal.append(record | {"summary": summary})
        self._summary = summary
        for sink in self._sinks.values():
            sink.settle()
        return summary

    @property
    def _summary_file(self) -> Path:
        return self._run.folder / "summary.json"

    def _write_summary(self, summary: dict[str, Any]) -> None:
        self._summary = summary
        fresh = self._summary_file.with_suffix(".tmp")
        try:
            fresh.write_text(json.dumps(summary, indent=2) + "\n")
            rename(fresh, self._summary_file)
        finally:
            fresh.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            folder = self._run.folder.resolve()
            disk = next(path for path in (folder, *folder.parents) if path.is_mount())
            raise RunError(
                f"cannot write {error.filename or folder}: {error.strerror} (the disk at {disk} "
                f"has {shutil.disk_usage(disk).free // 10**6} MB free). What was committed is "
                "safe; `daqmill run --resume` goes on from there"
            ) from None
