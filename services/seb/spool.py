"""What a live source gave, on disk until it is flushed, so that it can be read again."""

import contextlib
import os
from pathlib import Path
from typing import IO, Any

from daqmill.errors import RunError
from daqmill.wire import codec, records


class Spool:
    """Numbered files of records. A position is a file's number and a byte offset in it.

    Records reach the operating system at once but are not synced: they outlast the process, not
    a power cut.
    """

    def __init__(self, folder: Path, segment_bytes: int, position: list[int] | None) -> None:
        self._folder, self._segment_bytes = folder, segment_bytes
        self._number, offset = position or (0, 0)
        self._file = self._open()
        self._file.seek(offset)

    @property
    def position(self) -> list[int]:
        return [self._number, self._file.tell()]

    def replay(self) -> Any:
        """The next record from an earlier process, or None if appending may begin."""
        offset = self._file.tell()
        try:
            return records.read(self._file)
        except codec.Corrupt as error:
            raise RunError(f"{self._path(self._number)}, byte {offset}: {error}") from None
        except EOFError:
            if self._path(self._number + 1).exists():
                self._turn()
                return self.replay()
        self._file.seek(offset)
        self._file.truncate()
        return None

    def append(self, record: Any) -> None:
        try:
            if self._file.tell() >= self._segment_bytes:
                self._turn()
            records.write(self._file, record)
        except OSError as error:
            error.filename = self._path(self._number)
            raise

    def trim(self, position: list[int]) -> None:
        """Delete the files before `position`."""
        for path in self._folder.glob("spool-*"):
            if int(path.name.removeprefix("spool-")) < position[0]:
                path.unlink()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # a full disk has been reported by `append`
            self._file.close()

    def _path(self, number: int) -> Path:
        return self._folder / f"spool-{number:06}"

    def _open(self) -> IO[bytes]:
        return os.fdopen(os.open(self._path(self._number), os.O_RDWR | os.O_CREAT, 0o644), "r+b")

    def _turn(self) -> None:
        self._file.close()
        self._number += 1
        self._file = self._open()
