"""The tap's commit log: what it says is on disk, and nothing else is."""

import json
from contextlib import closing
from pathlib import Path
from typing import Any

import xxhash

from daqmill.disk.directories import lock
from daqmill.disk.durable import GrowingFile, write_whole
from daqmill.errors import RunError, refuse_newer
from daqmill.rows import END

VERSION = 2
NAME = "journal.jsonl"
_COMPACT_BYTES = 1 << 20


def _line(payload: bytes, version: int = VERSION) -> bytes:
    checksum = xxhash.xxh3_64_hexdigest(payload).encode()
    return b'{"version":%d,"checksum":"%s","record":%s}\n' % (version, checksum, payload)


def _last(path: Path) -> tuple[Any, bytes, int]:
    """The last whole record, its line, and where that ends."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        content = b""
    end = len(content)
    for line in reversed(content.splitlines(keepends=True)):
        try:
            entry = json.loads(line)
            refuse_newer(path, entry["version"], VERSION)
            if line == _line(line.partition(b'"record":')[2][:-2], entry["version"]):
                return entry["record"], line, end
        except (ValueError, KeyError, TypeError):
            pass
        end -= len(line)
    return None, b"", 0


def last_record(directory: Path) -> dict[str, Any] | None:
    """What was last committed in a run directory. It takes no lock and changes nothing."""
    record: dict[str, Any] | None = _last(directory / NAME)[0]
    return record


def reopen_stopped(directory: Path) -> bool:
    """Let a run that was told to stop go on. Returns False if its input has no rest to read."""
    with closing(Journal(directory)) as journal:
        if (last := journal.last) is None or last["key"] < END:
            return True
        if (key := last["totals"].get("stopped_at")) is not None:
            journal.append(last | {"key": key})
        return key is not None


class Journal:
    """The log of a run directory, with one owner at a time. `last` is its last record, or None.

    Opening waits `patience` seconds for an earlier owner to die, and cuts off a torn tail.
    """

    def __init__(self, directory: Path, patience: float = 5) -> None:
        self._path = directory / NAME
        # A file of its own, since compaction replaces the journal.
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

    def append(self, record: dict[str, Any]) -> None:
        """Commit `record`: once this returns, it is durable."""
        line = _line(json.dumps(record, separators=(",", ":")).encode())
        if self._file.size > max(_COMPACT_BYTES, 16 * len(line)):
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
