"""The journal: the log of a run's commits. Only what it records counts as written."""

import io
import json
import os
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from daqmill.disk.directories import lock
from daqmill.disk.durable import GrowingFile, lost_file_error, write_whole
from daqmill.errors import RunError, refuse_newer
from daqmill.rows import END

VERSION = 2
NAME = "journal.jsonl"
# The entries of the summary that do not change are stored once, beside the journal.
SETUP_NAME = "setup.json"
# Only the last record is needed. The others are dropped at this size, which is quick to read.
_COMPACT_BYTES = 1 << 20
# With many sources a record is long, and the journal is still rewritten only every so many commits.
_LEAST_RECORDS = 16


def _line(payload: bytes, version: int = VERSION) -> bytes:
    checksum = xxhash.xxh3_64_hexdigest(payload).encode()
    return b'{"version":%d,"checksum":"%s","record":%s}\n' % (version, checksum, payload)


def _last(path: Path) -> tuple[Any, bytes, int]:
    """The last whole record, its line, and the offset at which that line ends."""
    try:
        file = path.open("rb")
    except FileNotFoundError:
        return None, b"", 0
    with file:
        for line, end in _lines_from_the_end(file):
            with suppress(ValueError, KeyError, TypeError):
                entry = json.loads(line)
                refuse_newer(path, entry["version"], VERSION)
                if line == _line(line.partition(b'"record":')[2][:-2], entry["version"]):
                    return entry["record"], line, end
    return None, b"", 0


def _lines_from_the_end(file: BinaryIO) -> Iterator[tuple[bytes, int]]:
    """Each line, with the offset at which it ends. Only as much is read as is asked for."""
    end, size = file.seek(0, os.SEEK_END), io.DEFAULT_BUFFER_SIZE
    while end:
        start = file.seek(max(end - size, 0))
        tail = file.read(end - start)
        line = tail[tail.rfind(b"\n", 0, -1) + 1 :]
        if start and len(line) == len(tail):
            size *= 8
        else:
            yield line, end
            end -= len(line) or end  # the file may have been cut back meanwhile


def last_record(directory: Path) -> dict[str, Any] | None:
    """What was last committed in a run directory. It takes no lock and changes nothing."""
    record: dict[str, Any] | None = _last(directory / NAME)[0]
    return record


def committed_summary(directory: Path, record: dict[str, Any]) -> dict[str, Any]:
    """The whole summary as of a record. A record of version 1 holds the setup itself."""
    summary: dict[str, Any] = record["summary"]
    if "configuration" in summary:
        return summary
    try:
        return summary | dict(json.loads((directory / SETUP_NAME).read_bytes()))
    except FileNotFoundError:
        raise lost_file_error(directory / SETUP_NAME) from None


def reopen_stopped(directory: Path) -> bool:
    """Let a run that was told to stop go on. Returns False if its input has no rest to read."""
    with closing(Journal(directory)) as journal:
        if (last := journal.last) is None or last["key"] < END:
            return True
        if (key := last["totals"].get("stopped_at")) is not None:
            journal.append(last | {"key": key})
        return key is not None


class Journal:
    """The journal of a run directory, which has one owner at a time.

    `last` is its last record, or None. Opening waits `patience` seconds for an earlier owner to
    die, and cuts off a record that was only half written.
    """

    def __init__(self, directory: Path, patience: float = 5) -> None:
        self._path = directory / NAME
        # The lock is a file of its own, since compaction replaces the journal.
        self._lock = lock(directory / ".journal.lock", "another tap is writing this run", patience)
        self.last: dict[str, Any] | None
        try:
            self.last, self._line, size = _last(self._path)
            self._file = GrowingFile(self._path, size)
            # The last owner may have died before its fsync, and sinks act on this record.
            self._file.sync()
        except BaseException:
            self._lock.close()
            raise

    def describe(self, setup: dict[str, Any]) -> None:
        """Store the entries of the summary that the records leave out."""
        write_whole(self._path.with_name(SETUP_NAME), json.dumps(setup, indent=2).encode())

    def append(self, record: dict[str, Any]) -> None:
        """Commit `record`: once this returns, it is durable."""
        line = _line(json.dumps(record, separators=(",", ":")).encode())
        if self._file.size > max(_COMPACT_BYTES, _LEAST_RECORDS * len(line)):
            self._compact()
        self._file.append(line)
        try:
            self._file.sync()
        except RunError:
            self._compact()
            raise RunError(
                f"{self._path}: was deleted, moved or changed during the run. Its last record has "
                "been written again; `daqmill run --resume` goes on from there"
            ) from None
        self.last, self._line = record, line

    def _compact(self) -> None:
        write_whole(self._path, self._line)
        self._file.close()
        self._file = GrowingFile(self._path, len(self._line))

    def close(self) -> None:
        self._file.close()
        self._lock.close()
