"""The sink behind all file outputs: numbered parts that get their names only when whole.

A format subclasses `FileOutput` for its keys and `Encoder` for its bytes.
"""

import gzip
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from daqmill.data.batch import Batch, Table
from daqmill.disk.durable import GrowingFile, lost_file_error, rename
from daqmill.outputs.closed import check_closed, note_closed
from daqmill.outputs.selection import selected
from daqmill.outputs.sink import Output, RunInfo, Sink
from daqmill.sources.source import Source
from daqmill.units import SECOND, Duration, Size

# A commit checks so many closed parts, in turn, so that its cost does not grow with the run.
_PARTS_CHECKED_A_COMMIT = 32


@dataclass(frozen=True)
class Part:
    """One file of an output, as far as it is written. All parts before it are whole."""

    number: int = 0
    size: int = 0  # 0 until it is begun
    content: int = 0  # its size before gzip
    events: int = 0
    before: int = 0  # the events in earlier parts
    first_key: int = 0  # known to `header` too; 0 if the output has no events at all
    last_key: int = 0
    opened: float = 0  # Unix time
    last: bool = False  # the run has ended; known to `trailer`


class Encoder(ABC):
    """The bytes of a format. A part is its header, some encoded tables, and its trailer."""

    suffix: str  # without the dot
    # If given, `convert(spool, target)` makes the final file from a whole part.
    convert: Callable[[Path, Path], None] | None = None
    # Whether the last part's trailer marks the run's end, and so must be written.
    marks_run = False

    def header(self, part: Part) -> bytes:
        return b""

    @abstractmethod
    def encode(self, table: Table) -> Sequence[Any]:
        """Contiguous buffers, such as bytes or NumPy arrays, which are written as they are.

        `table` holds the selected events and collections. It may have no events, and may then
        lack collections. This runs on another thread than the other methods, and ahead of them.
        """

    def trailer(self, part: Part) -> bytes:
        return b""


class FileOutput(Output):
    """An output that is written as `NAME-0000.SUFFIX` and so on."""

    # The source format that reads these files back, unless they hold tables.
    read_by: ClassVar[type[Source] | None] = None

    max_size: Size = 10**9
    """A new file is begun before one grows past this size."""
    max_time: Duration | None = None
    """A file that has been open for this long is closed when more data come."""

    @property
    def gzipped(self) -> bool:
        """Whether each slice is appended as a gzip member, so that any commit ends a valid file."""
        return False

    @abstractmethod
    def encoder(self, collections: list[str], run: RunInfo) -> Encoder: ...

    def open(self, name: str, collections: list[str], run: RunInfo, state: Any) -> Sink:
        return FileSink(name, self, collections, run, state)


def part_path(directory: Path, name: str, number: int, suffix: str) -> Path:
    return directory / f"{name}-{number:04}.{suffix}"


def growing_path(path: Path) -> Path:
    """What a part is called until it is whole."""
    return path.with_name(f"{path.name}.part")


def _size(pieces: Sequence[Any]) -> int:
    return sum(memoryview(piece).nbytes for piece in pieces)


@dataclass(frozen=True)
class _Encoded:
    pieces: Sequence[Any]
    content: int  # their size before gzip
    events: int = 0
    first_key: int = 0
    last_key: int = 0


class FileSink:
    """A `Sink` whose state is `{"suffix": ..., "part": ...}`, with the `Part` being written."""

    def __init__(
        self, name: str, output: FileOutput, collections: list[str], run: RunInfo, state: Any
    ) -> None:
        self._name, self._output, self._collections = name, output, collections
        self._directory, self._triggers = run.directory, run.triggers
        self._encoder = output.encoder(collections, run)
        self._suffix = self._encoder.suffix + ".gz" * output.gzipped
        self._part = self._synced = Part(**state["part"]) if state else Part()
        self._begun = bool(self._part.number or self._part.size)
        self._finished = False
        self._sealed = self._checks = 0
        self._sealer = ThreadPoolExecutor(1, f"seal-{name}")
        self._sealing: list[Future[None]] = []

        self._check_parts(range(self._part.number))
        for path in self._directory.glob(f"{name}-*.{self._suffix}.part"):
            digits = path.name[len(name) + 1 :].partition(".")[0]
            if digits.isdigit() and int(digits) >= self._part.number + bool(self._part.size):
                path.unlink()
        self._file = self._open() if self._part.size else None
        self.settle()

    def prepare(self, batch: Batch) -> _Encoded:
        table = batch.tables[self._output.level]
        kept = {n: table.collections[n] for n in self._collections if n in table.collections}
        table = replace(table, collections=kept)
        table = table.where(selected(table, self._output.select, self._triggers))
        if len(table):
            first, last = int(table.key[0]), int(table.key[-1])
            return _Encoded(*self._packed(self._encoder.encode(table)), len(table), first, last)
        # A run's first slice is written even if empty, so that a file without events has types.
        return _Encoded(*self._packed(() if self._begun else self._encoder.encode(table)))

    def write(self, prepared: _Encoded) -> None:
        self._part = replace(self._part, last=False)
        size = _size(prepared.pieces) if self._output.gzipped else prepared.content
        if prepared.events and self._part.events and self._part.size + size > self._output.max_size:
            self._end_part()
        if prepared.events or (size and not self._begun):
            file = self._file or self._begin_part(prepared.first_key)
            file.append(*prepared.pieces)
            self._part = replace(
                self._part,
                size=file.size,
                content=self._part.content + prepared.content,
                events=self._part.events + prepared.events,
                first_key=self._part.first_key if self._part.events else prepared.first_key,
                last_key=prepared.last_key,
            )

    def finish(self) -> None:
        unmarked = self._encoder.marks_run and not self._part.last and not self._file
        self._part = replace(self._part, last=True)
        if not self._begun or unmarked:
            self._begin_part(0)
        self._end_part()
        self._finished = True

    def sync(self) -> Any:
        limit = self._output.max_time
        if limit and self._part.events and time.time() - self._part.opened >= limit / SECOND:
            self._end_part()
        if self._file:
            self._file.sync()
        closed, first = self._part.number, self._checks
        self._checks += min(closed, _PARTS_CHECKED_A_COMMIT)
        self._check_parts(check % closed for check in range(first, self._checks))
        self._synced = self._part
        return {"suffix": self._suffix, "part": asdict(self._part)}

    def settle(self) -> None:
        """Seal the parts that are committed as whole.

        Conversions run beside the writing, which waits only if it gets a whole part ahead.
        """
        for number in range(self._sealed, self._synced.number):
            self._sealing.append(self._sealer.submit(self._seal, self._path(number)))
        self._sealed = self._synced.number
        may_lag = 0 if self._finished or not self._encoder.convert else 1
        while self._sealing and (len(self._sealing) > may_lag or self._sealing[0].done()):
            self._sealing.pop(0).result()
        if self._finished:
            self._check_parts(range(self._sealed))

    def close(self) -> None:
        self._sealer.shutdown(cancel_futures=True)
        if self._file:
            self._file.close()

    def _packed(self, pieces: Sequence[Any]) -> tuple[Sequence[Any], int]:
        content = _size(pieces)
        if self._output.gzipped and content:
            pieces = [gzip.compress(b"".join(pieces), 1, mtime=0)]
        return pieces, content

    def _path(self, number: int) -> Path:
        return part_path(self._directory, self._name, number, self._suffix)

    def _check_parts(self, numbers: Iterable[int]) -> None:
        """A part may be sealed at any moment, so its growing name is tried first."""
        for path in map(self._path, numbers):
            if not (self._is_unsealed(path) or check_closed(path)):
                raise lost_file_error(path)

    def _is_unsealed(self, path: Path) -> bool:
        """A conversion may give the spool a footer, and keep it as the final file."""
        return check_closed(growing_path(path), may_be_longer=bool(self._encoder.convert))

    def _open(self) -> GrowingFile:
        return GrowingFile(growing_path(self._path(self._part.number)), self._part.size)

    def _begin_part(self, first_key: int) -> GrowingFile:
        self._part = replace(self._part, first_key=first_key, opened=time.time())
        self._file, self._begun = self._open(), True
        header, content = self._packed([self._encoder.header(self._part)])
        self._file.append(*header)
        self._part = replace(self._part, size=self._file.size, content=content)
        return self._file

    def _end_part(self) -> None:
        if self._file:
            self._file.append(*self._packed([self._encoder.trailer(self._part)])[0])
            self._file.sync()
            self._file.close()
            note_closed(self._file.path)
            self._file = None
            part, before = self._part, self._part.before + self._part.events
            self._part = Part(
                part.number + 1, before=before, last_key=part.last_key, last=part.last
            )

    def _seal(self, path: Path) -> None:
        if not self._is_unsealed(path):
            return  # it was sealed before a restart, or `_check_parts` will find it gone
        if not self._encoder.convert:
            note_closed(path, growing_path(path))
            rename(growing_path(path), path)
            return
        converted = path.with_name(f"{path.name}.tmp")
        try:
            self._encoder.convert(growing_path(path), converted)
            note_closed(path, converted)
            rename(converted, path)
        finally:
            converted.unlink(missing_ok=True)
        growing_path(path).unlink(missing_ok=True)
