"""The ledger: a database of the runs in an output directory, and of their unfinished slices."""

import json
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from typing import Any

from daqmill.config.schema import Config
from daqmill.disk.directories import lock, run_directory, state_directory
from daqmill.errors import ConfigError, RunError
from daqmill.rows import END
from daqmill.runs.formatting import main_counts
from daqmill.runs.journal import reopen_stopped

VERSION = 2
NAME = "ledger.sqlite"
RUNNING = "running"
# Another process holds the ledger for milliseconds, unless its disk has stalled.
_LOCK_TIMEOUT_SECONDS = 30

# These statements make version 1 from an empty database.
_TO_VERSION_1 = (
    """CREATE TABLE runs (
        number INTEGER PRIMARY KEY, partition TEXT NOT NULL, started INTEGER NOT NULL,
        configuration TEXT NOT NULL, status TEXT NOT NULL, failure TEXT NOT NULL DEFAULT '',
        anchor_key INTEGER, anchor_source TEXT, draining INTEGER NOT NULL DEFAULT 0, end INTEGER,
        terms TEXT, pauses INTEGER NOT NULL DEFAULT 0, events INTEGER, ended INTEGER
    )""",
    """CREATE TABLE cuts (
        run INTEGER, start INTEGER, end INTEGER, last INTEGER, size INTEGER, attempt INTEGER,
        PRIMARY KEY (run, start)
    ) WITHOUT ROWID""",
)
_TO_VERSION_2 = (
    "ALTER TABLE runs ADD COLUMN counts TEXT",
    "ALTER TABLE runs ADD COLUMN changes TEXT",
    "ALTER TABLE runs ADD COLUMN ended_by TEXT",
    "ALTER TABLE runs ADD COLUMN reasons TEXT",
    """CREATE TABLE readings (
        run INTEGER, condition TEXT, key INTEGER, line TEXT, PRIMARY KEY (run, condition, key)
    ) WITHOUT ROWID""",
)


@dataclass(frozen=True)
class RunRecord:
    """One run, as the ledger records it."""

    number: int
    partition: str
    started: int  # Unix time in microseconds
    configuration: str  # as JSON
    status: str
    failure: str
    anchor_key: int | None
    anchor_source: str | None
    draining: bool
    end: int | None
    terms: str | None  # the run's options as JSON, if run control started it
    pauses: int
    events: int | None  # known once the run has ended
    ended: int | None  # Unix time in microseconds
    counts: str | None  # as JSON, what `ledger_counts` gave when the run ended
    changes: str | None  # as JSON, the changes of parameters that run control made during the run
    ended_by: str | None  # one of EndedBy, once the run has been stopped or has ended
    reasons: str | None  # as JSON, why the run is not complete

    def listed(self) -> dict[str, Any]:
        """Return the run as `daqmill runs --json` prints it."""
        terms = json.loads(self.terms or "{}")
        return {
            "run": self.number,
            "partition": self.partition,
            "status": self.status,
            "failure": self.failure,
            "type": terms.get("type", ""),
            "comment": terms.get("comment", ""),
            "started": self.started / 1e6,
            "seconds": self.ended and (self.ended - self.started) / 1e6,
            "events": self.events,
            "stopped": bool(self.draining),
            "ended_by": self.ended_by,
            "reasons": json.loads(self.reasons or "[]"),
            "terms": terms,
            "changes": json.loads(self.changes or "[]"),
            "counts": json.loads(self.counts or "{}"),
        }


def ledger_counts(summary: Mapping[str, Any]) -> str:
    """Return the counts that the ledger keeps of a run, which a scan's table shows, as JSON."""
    counts = {"seconds": summary["seconds"]} | main_counts(summary)
    for table, count in ("triggers", "fired"), ("sources", "read"):
        for name, each in summary.get(table, {}).items():
            counts[f"{table}.{name}.{count}"] = each[count]
    return json.dumps(counts)


@dataclass(frozen=True)
class Cut:
    """The range of keys of one slice, from `start` up to but not including `end`."""

    start: int
    end: int
    last: bool  # whether it is the run's last slice
    size: int  # an estimate, in bytes
    attempt: int = 0


class Ledger:
    """An open ledger.

    Several processes may have it open, but only the owner of a run changes that run.
    """

    def __init__(self, output: Path) -> None:
        self._output = output
        output.mkdir(parents=True, exist_ok=True)
        with self._errors():
            self._db = sqlite3.connect(
                output / NAME,
                timeout=_LOCK_TIMEOUT_SECONDS,
                isolation_level=None,
                check_same_thread=False,
            )
            # A cut is written for every slice. With a write-ahead log, it needs no fsync.
            with lock(output / ".ledger.lock", "the ledger is locked", _LOCK_TIMEOUT_SECONDS):
                self._db.execute("PRAGMA journal_mode = WAL")
            self._db.execute("PRAGMA synchronous = NORMAL")
        with self._transaction():
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            if version > VERSION:
                raise RunError(f"{output / NAME}: was written by a newer daqmill; upgrade this one")
            for statements in (_TO_VERSION_1, _TO_VERSION_2)[version:]:
                for statement in (*statements, f"PRAGMA user_version = {VERSION}"):
                    self._db.execute(statement)

    def begin(self, config: Config, terms: str | None = None) -> RunRecord:
        """Record a new run, and make it a directory that no run has had."""
        with self._transaction():
            number, started = self._db.execute(
                "SELECT coalesce(max(number), 0), coalesce(max(started), 0) FROM runs"
            ).fetchone()
            digits = (path.name.removeprefix("run-") for path in self._output.glob("run-*"))
            number = 1 + max([number, *(int(text) for text in digits if text.isdecimal())])
            run_directory(self._output, number).mkdir()
            self._db.execute(
                "INSERT INTO runs (number, partition, started, configuration, status, terms)"
                " VALUES (?, ?, ?, ?, ?, ?)",
                (
                    number,
                    config.partition,
                    max(started + 1, time.time_ns() // 1000),
                    json.dumps(config.identity),
                    RUNNING,
                    terms,
                ),
            )
        return self.entry(number)

    def reopen(self, config: Config) -> RunRecord:
        """Reopen the partition's latest run that crashed, failed or was stopped in its files."""
        runs = [run for run in self.runs(config.partition) if self.is_unfinished(run)]
        if not runs:
            raise ConfigError(f"{self._output}: has no unfinished run to resume")
        then, now = json.loads(runs[-1].configuration), config.identity
        if changed := sorted(key for key in then | now if then.get(key) != now.get(key)):
            raise ConfigError(
                f"{', '.join(changed)}: changed since run {runs[-1].number} began; to resume it, "
                "restore the configuration and its channel tables, and repeat its --set options"
            )
        number = runs[-1].number
        if all(source.finite for source in config.sources.values()):
            self._take_back_stop(runs[-1])
        self.update(number, status=RUNNING, failure="")
        return self.entry(number)

    def is_unfinished(self, run: RunRecord) -> bool:
        stopped = run.status == "degraded" and run.end is not None
        state = state_directory(run_directory(self._output, run.number))
        return run.status in (RUNNING, "failed") or (stopped and state.exists())

    def _take_back_stop(self, run: RunRecord) -> None:
        # The journal is changed first. If this is interrupted, the ledger still says "stopped".
        if not run.draining or not reopen_stopped(run_directory(self._output, run.number)):
            return
        with self._transaction():
            self._db.execute("DELETE FROM cuts WHERE run = ? AND start = end", (run.number,))
            self._db.execute(
                "UPDATE cuts SET last = 0 WHERE run = ? AND end < ?", (run.number, END)
            )
            self._db.execute(
                "UPDATE runs SET draining = 0, end = NULL, ended_by = NULL, status = ?"
                " WHERE number = ?",
                (RUNNING, run.number),
            )

    def latest(self, config: Config) -> RunRecord | None:
        """Return the partition's latest run, if it has this configuration."""
        runs = self.runs(config.partition, 1)
        return runs[-1] if runs and json.loads(runs[-1].configuration) == config.identity else None

    def runs(self, partition: str | None = None, latest: int = -1) -> list[RunRecord]:
        """Return the `latest` runs, or else all, with the oldest first."""
        return self._entries("partition", partition, latest)

    def entry(self, number: int) -> RunRecord:
        return self._entries("number", number)[0]

    def update(self, run: int, **columns: Any) -> None:
        assignments = ", ".join(f"{name} = :{name}" for name in columns)
        with self._transaction():
            self._db.execute(
                f"UPDATE runs SET {assignments} WHERE number = :run", columns | {"run": run}
            )

    def record_changes(self, run: int, changes: str) -> None:
        """Record all changes of a run. Unlike a cut, a change must outlast a power cut."""
        with self._errors():
            self._db.execute("PRAGMA synchronous = FULL")
            self.update(run, changes=changes)
            self._db.execute("PRAGMA synchronous = NORMAL")

    def add_readings(
        self, run: int, readings: Iterable[tuple[str, int, str]], keep_from: Mapping[str, int]
    ) -> None:
        """Record readings of live conditions, and forget each condition's below `keep_from`."""
        with self._transaction():
            self._db.executemany(
                "DELETE FROM readings WHERE run = ? AND condition = ? AND key < ?",
                [(run, *each) for each in keep_from.items()],
            )
            self._db.executemany(
                "REPLACE INTO readings VALUES (?, ?, ?, ?)", [(run, *each) for each in readings]
            )

    def readings(self, run: int) -> list[tuple[str, int, str]]:
        """Return the condition, the key and the line of each reading that is kept, in key order."""
        with self._errors():
            query = "SELECT condition, key, line FROM readings WHERE run = ? ORDER BY key"
            return self._db.execute(query, (run,)).fetchall()

    def add_cut(self, run: int, cut: Cut, committed: int) -> None:
        """Record a cut, and forget those that end at or before the key `committed`."""
        with self._transaction():
            self._db.execute("DELETE FROM cuts WHERE run = ? AND end <= ?", (run, committed))
            self._db.execute("INSERT INTO cuts VALUES (?, ?, ?, ?, ?, ?)", (run, *astuple(cut)))

    def take_cuts(self, run: int) -> list[Cut]:
        """Return the cuts for a controller that takes up a run, and count an attempt of each."""
        with self._transaction():
            self._db.execute("UPDATE cuts SET attempt = attempt + 1 WHERE run = ?", (run,))
            rows = self._db.execute("SELECT * FROM cuts WHERE run = ? ORDER BY start", (run,))
            return [Cut(*row[1:]) for row in rows]

    def close(self) -> None:
        self._db.close()

    def _entries(self, column: str, value: object, latest: int = -1) -> list[RunRecord]:
        names = ", ".join(field.name for field in fields(RunRecord))
        with self._errors():
            query = (
                f"SELECT {names} FROM runs WHERE {column} = coalesce(?, {column})"
                " ORDER BY number DESC LIMIT ?"
            )
            return [RunRecord(*row) for row in self._db.execute(query, (value, latest))][::-1]

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._errors(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            raise RunError(f"{self._output / NAME}: {error}") from None
