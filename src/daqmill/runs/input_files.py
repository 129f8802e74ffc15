"""The record of a source's files, by which a run never mixes rows of two versions of them.

A restarted SEB reads its files again, and fragments refer to mapped files until they are written.
Both are right only while the files stay as they were when the run began.
"""

import json
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import xxhash

from daqmill.disk.directories import state_directory
from daqmill.disk.durable import write_whole
from daqmill.errors import RESUME_ADVICE, RunError, refuse_newer
from daqmill.outputs.checksums import checksum_of

VERSION = 1
NAME = "input-files.json"
# A run can be quicker than one more pass over its input. So all its sources together spend only
# this share of the time on checksums, and as much again on looking for changes.
_TIME_SHARE = 0.01
# They checksum so much at a time, which takes a few milliseconds; the first time before any read.
_STEP_BYTES = 16 << 20
_READ_BYTES = 1 << 20


class Stamp(NamedTuple):
    """A file's size and times, which change whenever its content does."""

    size: int
    modified_ns: int
    changed_ns: int  # unlike the other time, no program can set this one back

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        status = path.stat()
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class InputFiles:
    """The record of one source's input files, which is kept in `directory`.

    If there is a record already, RunError is raised unless `paths` are as it says. `sources` is how
    many sources the run has. A thread adds checksums until this is closed.
    """

    def __init__(self, paths: list[Path], directory: Path, sources: int) -> None:
        self._record = directory / NAME
        self._step_bytes, self._time_share = _STEP_BYTES // sources, _TIME_SHARE / sources
        self._stamps = {path: Stamp.of(path) for path in paths}
        self._checksums = self._compare() if self._record.exists() else {}
        self._next_check = 0.0
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None
        if paths:
            next(steps := self._checksum_in_steps(), None)
            self._thread = threading.Thread(None, self._pace, "checksums", [steps], daemon=True)
            self._thread.start()

    def check(self, last: bool) -> None:
        """Call this after each read. With very many files, it looks only after some reads."""
        if last or time.monotonic() >= self._next_check:
            began = time.thread_time()
            refuse_modified(self._stamps)
            self._next_check = time.monotonic() + (time.thread_time() - began) / self._time_share

    def close(self) -> None:
        self._closed.set()
        if self._thread:
            self._thread.join()

    def _compare(self) -> dict[Path, str]:
        """Returns the recorded checksums."""
        stamps, checksums = _load(self._record)
        for path in stamps:
            if path not in self._stamps:
                raise refusal(path, "has been removed", "put it back")
        for path, now in self._stamps.items():
            if (then := stamps.get(path)) is None:
                raise refusal(path, "has been added", "move it away")
            if now.size != then.size:
                raise refusal(path, f"has gone from {then.size:,} to {now.size:,} bytes")
            if path in checksums:
                if now != then and checksum_of(path) != checksums[path]:
                    raise refusal(path, "has been given other content")
            elif now.modified_ns != then.modified_ns:
                touch = "touch -d @{}.{:09} FILE".format(*divmod(then.modified_ns, 10**9))
                remedy = f"restore it with its modification time (`{touch}`)"
                raise refusal(path, "has been written to or replaced", remedy)
        return checksums

    def _checksum_in_steps(self) -> Iterator[None]:
        """The record is up to date after each step."""
        left, saved = self._step_bytes, None
        for path in [path for path in self._stamps if path not in self._checksums]:
            digest = xxhash.xxh3_128()
            with path.open("rb", buffering=0) as file:
                while block := file.read(min(left, _READ_BYTES)):
                    digest.update(block)
                    if not (left := left - len(block)):
                        if saved != len(self._checksums):
                            self._save()
                        left, saved = self._step_bytes, len(self._checksums)
                        yield
            if Stamp.of(path) == self._stamps[path]:
                self._checksums[path] = digest.hexdigest()
        self._save()

    def _pace(self, steps: Iterator[None]) -> None:
        # The reader reports a file that cannot be read, and the tap a disk that is full.
        with suppress(OSError, StopIteration):
            seconds = 0.0
            while not self._closed.wait(seconds / self._time_share):
                began = time.monotonic()
                next(steps)
                seconds = time.monotonic() - began

    def _save(self) -> None:
        files = {str(p): [*stamp, self._checksums.get(p)] for p, stamp in self._stamps.items()}
        write_whole(self._record, json.dumps({"version": VERSION, "files": files}).encode())


def recorded_stamps(run: Path) -> dict[Path, Stamp]:
    """The stamps of the files of all SEBs that keep their state in this run directory."""
    records = state_directory(run).glob(f"*/{NAME}")
    return {path: stamp for record in records for path, stamp in _load(record)[0].items()}


def refuse_modified(stamps: Mapping[Path, Stamp]) -> None:
    """Files that are not found pass: they have been read, or their reader will miss them."""
    for path, then in stamps.items():
        with suppress(OSError):
            now = Stamp.of(path)
            if (now.size, now.modified_ns) != (then.size, then.modified_ns):
                raise refusal(path, "has been written to or replaced")


def _load(record: Path) -> tuple[dict[Path, Stamp], dict[Path, str]]:
    content = json.loads(record.read_bytes())
    refuse_newer(record, content["version"], VERSION)
    files = {Path(name): entry for name, entry in content["files"].items()}
    stamps = {path: Stamp(*stamp) for path, (*stamp, _) in files.items()}
    return stamps, {path: checksum for path, (*_, checksum) in files.items() if checksum}


def refusal(path: Path, change: str, remedy: str = "restore it") -> RunError:
    return RunError(
        f"{path}: this input file {change} since the run began; "
        f"start a new run, or {remedy}{RESUME_ADVICE}"
    )
