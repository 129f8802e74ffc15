"""The sink behind all file outputs. It writes numbered files, which are called parts.

A format subclasses `FileOutput` for its configuration keys, and `Encoder` for its bytes.
"""

import operator
import time
import zlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from daqmill.data.batch import Batch, Table
from daqmill.disk.durable import GrowingFile, lost_file_error, rename, size_of
from daqmill.disk.linux import usable_cores
from daqmill.outputs.checksums import PartChecksums
from daqmill.outputs.closed import check_closed, note_closed
from daqmill.outputs.selection import selected
from daqmill.outputs.sink import Output, RunInfo, Sink
from daqmill.sources.source import Source
from daqmill.units import SECOND, Duration, Size

# A commit checks this many closed parts, in turn, so that its cost does not grow with the run.
_PARTS_CHECKED_PER_COMMIT = 32
# A lazy buffer of the first size is still in its core's cache when that thread writes it. One that
# a second thread makes is larger, since every handover costs time.
_OWN_BUFFER_BYTES, _HANDED_BUFFER_BYTES = 1 << 20, 4 << 20
# While a lazy buffer is written, a second thread makes this many ready, so the disk need not wait.
_BUFFERS_AHEAD = 2


@dataclass(frozen=True)
class Part:
    """One file of an output, as far as it is written. All parts before it are whole."""

    number: int = 0
    size: int = 0  # the bytes on disk; 0 until the part is begun
    content: int = 0  # the bytes before compression
    events: int = 0
    before: int = 0  # the number of events in earlier parts
    first_key: int = 0  # set before `header` is called; 0 if the output has no events at all
    last_key: int = 0
    opened: float = 0  # Unix time
    last: bool = False  # whether the run has ended; set before `trailer` is called
    header_rank: int = 0  # see `Encoder.header_rank`; set before `header` is called


@dataclass(frozen=True)
class LazyBuffers:
    """Buffers that are made just before they are written, so that they stay in the cache.

    This suits an encoding that merely copies, which is then quicker than for a whole slice at once.
    """

    nbytes: int
    make: Callable[[int], Iterator[Any]]  # It gives the buffers, each of about so many bytes.

    def __iter__(self) -> Iterator[Any]:
        return self.make(_OWN_BUFFER_BYTES)


class Encoder(ABC):
    """The maker of a format's bytes. A part is a header, some encoded tables and a trailer."""

    suffix: str  # without the dot
    # If this is set, `convert(spool, target)` makes the final file from a whole part.
    convert: Callable[[Path, Path], None] | None = None
    # Whether the last part's trailer marks the end of the run, so that it must be written.
    marks_run = False
    # Whether `encode` may be called for several slices at once, in any order, and while the other
    # methods run. Otherwise it is called for one slice at a time, in order.
    parallel = False

    def resume(self, growing: Path) -> None:
        """Take note of an open part that an earlier encoder began, before more is appended."""
        return

    def header(self, part: Part) -> bytes:
        return b""

    @abstractmethod
    def encode(self, table: Table) -> Any:
        """Return a sequence of contiguous buffers, such as bytes or arrays, or LazyBuffers.

        `table` holds the selected events and collections. It may have no events, and may then
        lack collections. An encoder that overrides both `content_bytes` and `place` may return
        any object that those two methods understand.
        """

    def content_bytes(self, encoded: Any) -> int:
        """Return the size of a result of `encode`, as `max_size` counts it."""
        return encoded.nbytes if isinstance(encoded, LazyBuffers) else size_of(encoded)

    def header_rank(self, encoded: Any) -> int:
        """Return the lowest of a format's headers under which a result of `encode` can be written.

        A part has the header that its first slice needs. A slice that needs more begins a new part.
        """
        return 0

    def place(self, encoded: Any, offset: int) -> Iterable[Any]:
        """Return the buffers to write for a result of `encode` that goes to `offset` of a part."""
        pieces: Iterable[Any] = encoded
        return pieces

    def slice_marks(self, batch: Batch) -> tuple[bytes, bytes]:
        """Return what to write before and after the events of a slice, even if it has none.

        It is called only for a `parallel` encoder, and those bytes are not compressed.
        """
        return b"", b""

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
    """Return the name that a part has until it is whole and committed."""
    return path.with_name(f"{path.name}.part")


@dataclass(frozen=True)
class _EncodedSlice:
    """The selected events of one slice, ready to be appended."""

    encoded: Any = ()
    content_bytes: int = 0
    events: int = 0
    first_key: int = 0
    last_key: int = 0
    header_rank: int = 0
    marked: bool = False  # whether it has marks, which are written even without events


class FileSink:
    """The `Sink` of a `FileOutput`. Its state has the `suffix` and the `part` being written.

    A part is first closed: it gets its trailer and takes no more events. Once that is committed,
    the part is sealed: it is converted if its format needs that, and gets its final name.
    """

    def __init__(
        self, name: str, output: FileOutput, collections: list[str], run: RunInfo, state: Any
    ) -> None:
        self._name, self._output, self._collections = name, output, collections
        self._directory, self._triggers = run.directory, run.triggers
        self._encoder = output.encoder(collections, run)
        self._suffix = self._encoder.suffix + ".gz" * output.gzipped
        self._part = self._synced_part = Part(**state["part"]) if state else Part()
        self._begun = bool(self._part.number or self._part.size)
        self._finished = False
        self._next_to_seal = self._checks_made = 0
        self._sealer = ThreadPoolExecutor(1, f"seal-{name}")
        self._sealing: list[Future[None]] = []
        # A second thread speeds the writing up only if it has a core to itself.
        self._has_spare_core = usable_cores() >= 2 * run.taps
        self._hand_over: Any = self._sealer.submit if self._has_spare_core else operator.call
        self._checksums = PartChecksums(parts_are_read_again=bool(self._encoder.convert))

        self._check_parts(range(self._part.number))
        for path in self._directory.glob(f"{name}-*.{self._suffix}.part"):
            digits = path.name[len(name) + 1 :].partition(".")[0]
            if digits.isdigit() and int(digits) >= self._part.number + bool(self._part.size):
                path.unlink()
        self._file = self._open() if self._part.size else None
        if self._file:
            self._encoder.resume(self._file.path)
        self.settle()

    def prepare(self, batch: Batch) -> Table | _EncodedSlice:
        table = batch.tables[self._output.level]
        kept = {n: table.collections[n] for n in self._collections if n in table.collections}
        table = replace(table, collections=kept)
        table = table.where(selected(table, self._output.select, self._triggers))
        if not self._encoder.parallel:
            return table
        slice_, (before, after) = self._encode(table), self._encoder.slice_marks(batch)
        if not (before or after):
            return slice_
        size = slice_.content_bytes + len(before) + len(after)
        return replace(
            slice_, encoded=[before, *slice_.encoded, after], content_bytes=size, marked=True
        )

    def write(self, prepared: Table | _EncodedSlice) -> None:
        slice_ = self._encode(prepared) if isinstance(prepared, Table) else prepared
        self._part = replace(self._part, last=False)
        full = slice_.events and self._size_with(slice_) > self._output.max_size
        if self._part.events and (full or slice_.header_rank > self._part.header_rank):
            self._close_part()
        if slice_.events or slice_.marked or (slice_.content_bytes and not self._begun):
            file = self._file or self._begin_part(slice_.first_key, slice_.header_rank)
            pieces = self._encoder.place(slice_.encoded, file.size)
            self._append(file, pieces)
            self._part = replace(
                self._part,
                size=file.size,
                content=self._part.content + slice_.content_bytes,
                events=self._part.events + slice_.events,
                first_key=self._part.first_key if self._part.events else slice_.first_key,
                last_key=slice_.last_key,
            )

    def finish(self) -> None:
        needs_end_mark = self._encoder.marks_run and not self._part.last and not self._file
        self._part = replace(self._part, last=True)
        if not self._begun or needs_end_mark:
            self._begin_part(0)
        self._close_part()
        self._finished = True

    def sync(self) -> Any:
        limit = self._output.max_time
        if limit and self._part.events and time.time() - self._part.opened >= limit / SECOND:
            self._close_part()
        if self._file:
            self._file.sync()
            self._hand_over(self._checksums.follow, self._file.path, self._file.size)
        closed, first = self._part.number, self._checks_made
        self._checks_made += min(closed, _PARTS_CHECKED_PER_COMMIT)
        self._check_parts(check % closed for check in range(first, self._checks_made))
        self._synced_part = self._part
        return {"suffix": self._suffix, "part": asdict(self._part)}

    def settle(self) -> None:
        """Seal the parts whose closing is committed.

        Conversions run beside the writing, which waits only if it gets a whole part ahead.
        """
        for number in range(self._next_to_seal, self._synced_part.number):
            self._sealing.append(self._sealer.submit(self._seal, self._path(number)))
        self._next_to_seal = self._synced_part.number
        may_lag = 0 if self._finished or not self._encoder.convert else 1
        while self._sealing and (len(self._sealing) > may_lag or self._sealing[0].done()):
            self._sealing.pop(0).result()
        if self._finished:
            self._check_parts(range(self._next_to_seal))

    def close(self) -> None:
        self._sealer.shutdown(cancel_futures=True)
        if self._file:
            self._file.close()

    def _append(self, file: GrowingFile, pieces: Iterable[Any]) -> None:
        """Append buffers, hash them, and make the lazy ones."""
        steps: Iterable[Iterable[Any]] = [pieces]
        if isinstance(pieces, LazyBuffers):
            buffers = self._made_ahead(pieces) if self._has_spare_core else pieces
            steps = ([buffer] for buffer in buffers)
        for step in steps:
            self._hand_over(self._checksums.add, file.path, file.size, step)
            file.append(*step)

    def _made_ahead(self, lazy: LazyBuffers) -> Iterator[Any]:
        buffers = lazy.make(_HANDED_BUFFER_BYTES)
        buffer = next(buffers, None)  # This thread has nothing else to do until there is one.
        ahead = deque(self._sealer.submit(next, buffers, None) for _ in range(_BUFFERS_AHEAD))
        while buffer is not None:
            yield buffer
            buffer = ahead.popleft().result()
            ahead.append(self._sealer.submit(next, buffers, None))

    def _encode(self, table: Table) -> _EncodedSlice:
        # A run's first slice is written even if it is empty, so that a file without events has
        # types. If the run begins just after this test, `write` drops the result.
        if not len(table) and self._begun:
            return _EncodedSlice()
        encoded = self._encoder.encode(table)
        keys = (int(table.key[0]), int(table.key[-1])) if len(table) else (0, 0)
        content_bytes = self._encoder.content_bytes(encoded)
        rank = self._encoder.header_rank(encoded)
        return _EncodedSlice(self._gzip_if_set(encoded), content_bytes, len(table), *keys, rank)

    def _gzip_if_set(self, pieces: Any) -> Any:
        if not self._output.gzipped or not size_of(pieces := list(pieces)):
            return pieces
        member = zlib.compressobj(level=1, wbits=16 + zlib.MAX_WBITS)  # 16 asks for gzip's frame
        return [*map(member.compress, pieces), member.flush()]

    def _size_with(self, slice_: _EncodedSlice) -> int:
        """Return the size that the open part would have with `slice_`, as `max_size` counts it."""
        if self._output.gzipped:
            return self._part.size + size_of(slice_.encoded)
        return self._part.content + slice_.content_bytes

    def _path(self, number: int) -> Path:
        return part_path(self._directory, self._name, number, self._suffix)

    def _check_parts(self, numbers: Iterable[int]) -> None:
        # A part may be sealed at any moment, so its growing name is tried first.
        for path in map(self._path, numbers):
            if not (self._is_unsealed(path) or check_closed(path)):
                raise lost_file_error(path)

    def _is_unsealed(self, path: Path) -> bool:
        return check_closed(growing_path(path), is_spool=bool(self._encoder.convert))

    def _open(self) -> GrowingFile:
        return GrowingFile(growing_path(self._path(self._part.number)), self._part.size)

    def _begin_part(self, first_key: int, rank: int = 0) -> GrowingFile:
        self._part = replace(self._part, first_key=first_key, opened=time.time(), header_rank=rank)
        self._file, self._begun = self._open(), True
        header = self._encoder.header(self._part)
        self._file.append(*self._gzip_if_set([header]))
        self._part = replace(self._part, size=self._file.size, content=size_of([header]))
        return self._file

    def _close_part(self) -> None:
        if self._file:
            self._file.append(*self._gzip_if_set([self._encoder.trailer(self._part)]))
            self._file.sync()
            self._file.close()
            note_closed(self._file.path, is_spool=bool(self._encoder.convert))
            self._file = None
            part, before = self._part, self._part.before + self._part.events
            self._part = Part(
                part.number + 1, before=before, last_key=part.last_key, last=part.last
            )

    def _seal(self, path: Path) -> None:
        if not self._is_unsealed(path):
            return  # It was sealed before a restart, or `_check_parts` will report its loss.
        growing = growing_path(path)
        if not self._encoder.convert:
            note_closed(path, growing, xxh128=self._checksums.finish(growing, growing))
            rename(growing, path)
            return
        # A spool that became the final file has both names if a crash came before the last line.
        if not (path.exists() and path.samefile(growing)):
            converted = path.with_name(f"{path.name}.tmp")
            try:
                self._encoder.convert(growing, converted)
                note_closed(path, converted, xxh128=self._checksums.finish(growing, converted))
                rename(converted, path)
            finally:
                converted.unlink(missing_ok=True)
        growing.unlink(missing_ok=True)
