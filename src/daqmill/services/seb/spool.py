"""The spool: a record of each read of a live source, kept on disk until its rows are committed."""

import os
from pathlib import Path
from typing import IO, Any

from daqmill.disk.durable import write_at
from daqmill.errors import RunError
from daqmill.wire import codec, records

# A file is an eighth of the SEB's buffer, so this many spare files can take a full buffer.
_MAX_SPARE_FILES = 8


class LiveChunkSpool:
    """A log of records in numbered files. A position is a file's number and a byte offset in it.

    Records reach the operating system at once, but are not synced. They therefore survive the
    death of the process, but not a power cut.

    Old files are written over, which costs a third as much as making new ones. To tell new records
    from old ones, each record holds the number of its file, and is followed by an end mark.
    """

    def __init__(
        self, directory: Path, file_bytes: int, position: list[int] | None, holes: bool = False
    ) -> None:
        """With `holes`, as after a power cut, a file simply ends at its first bad record."""
        self._directory, self._file_bytes, self._holes = directory, file_bytes, holes
        self._number, self._offset = position or (0, 0)
        self._spares: list[Path] = []
        self._file = self._open()

    @property
    def position(self) -> list[int]:
        return [self._number, self._offset]

    def replay(self) -> Any:
        """The next record that an earlier process wrote. After None, appending may begin."""
        self._file.seek(self._offset)
        try:
            number, record = records.read(self._file)
        except codec.Corrupt as error:
            if not self._holes:
                where = f"{self._path(self._number)}, byte {self._offset}"
                raise RunError(f"{where}: {error}") from None
            number = None
        except EOFError:
            number = None
        if number == self._number:
            self._offset = self._file.tell()
            return record
        if not self._path(self._number + 1).exists():
            return None
        self._next_file()
        return self.replay()

    def append(self, record: Any) -> None:
        try:
            if self._offset >= self._file_bytes:
                self._reuse(self._path(self._number + 1))
                self._next_file()
            head, *rest = records.pieces((self._number, record))
            # The head replaces the end mark, so writing it last makes the record appear whole.
            descriptor = self._file.fileno()
            stop = write_at(descriptor, [*rest, records.END_MARK], self._offset + len(head))
            write_at(descriptor, [head], self._offset)
            self._offset = stop - len(records.END_MARK)
        except OSError as error:
            error.filename = self._path(self._number)
            raise

    def trim(self, position: list[int]) -> None:
        """Allow the files before `position` to be written over."""
        paths = self._directory.glob("spool-*")
        self._spares = [p for p in paths if int(p.name.removeprefix("spool-")) < position[0]]
        while len(self._spares) > _MAX_SPARE_FILES:
            self._spares.pop().unlink()

    def close(self) -> None:
        self._file.close()

    def _path(self, number: int) -> Path:
        return self._directory / f"spool-{number:06}"

    def _open(self) -> IO[bytes]:
        return os.fdopen(os.open(self._path(self._number), os.O_RDWR | os.O_CREAT, 0o644), "rb")

    def _reuse(self, path: Path) -> None:
        if self._spares:
            with self._spares[-1].open("r+b") as spare:
                spare.write(records.END_MARK)
            self._spares.pop().rename(path)

    def _next_file(self) -> None:
        self._file.close()
        self._number, self._offset = self._number + 1, 0
        self._file = self._open()
