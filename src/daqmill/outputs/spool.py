"""Outputs that are spooled as Arrow, and converted when a part is whole.

A spool begins like an Arrow IPC file: the magic word, and a stream with a batch for each slice.
Where the types change, that stream ends and another begins.
"""

import mmap
import os
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO, ClassVar

import pyarrow as pa

from daqmill.data.batch import Table
from daqmill.data.metadata import TableMetadata
from daqmill.disk.durable import size_of
from daqmill.errors import ConfigError, RunError
from daqmill.outputs.columns import AS_RECORDED, STANDARD_COLUMNS, to_arrow
from daqmill.outputs.parts import Encoder, FileOutput, Part
from daqmill.outputs.schemas import cast_to_schema, concatenate, unify_schemas
from daqmill.outputs.sink import RunInfo
from daqmill.sources.source import Source

GROUP_BYTES = 32 << 20
_MAGIC = b"ARROW1\0\0"
_MESSAGE = b"\xff" * 4
_END_OF_STREAM = _MESSAGE + bytes(4)


class TableOutput(FileOutput):
    """A file format that holds any table."""

    suffix: ClassVar[str]

    def wanted(self, available: list[str], sources: Mapping[str, Source]) -> list[str]:
        wanted = super().wanted(available, sources)
        if taken := [name for name in wanted if name in STANDARD_COLUMNS]:
            raise ConfigError(f"{taken[0]!r} is a column of every table; rename that collection")
        return wanted

    def encoder(self, collections: list[str], run: RunInfo) -> Encoder:
        sources = {name: source.collection_name for name, source in run.sources.items()}
        triggers, recording = run.triggers, next(iter(run.sources.values())).recording
        if recording and AS_RECORDED in collections:
            collections = [name for name in collections if name != AS_RECORDED]
            triggers = recording.triggers
        metadata = TableMetadata(
            run.number,
            run.by,
            self.level,
            run.timeslice,
            sources,
            triggers,
            collections,
            origin=run.origin.isoformat() if run.origin else None,
            data_runs=list(run.data_runs),
            **run.provenance.get(self.level, {}),
        )
        return _Spooler(self, metadata)

    def adopt(self, spool: Path, batches: list[pa.RecordBatch], target: Path) -> bool:
        """Make a whole spool the file `target` without copying it, if the format allows that."""
        return False

    @abstractmethod
    def write_file(self, path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
        """Write `tables`, of which there may be none. Raises TypeError if the format cannot."""

    @classmethod
    @abstractmethod
    def read_file(cls, path: Path, columns: Sequence[str] | None) -> Iterator[pa.Table]:
        """The tables that were written, one at a time; at least one, if need be an empty one."""


class Pieces(list[Any]):
    """A file to Arrow's writer, which hands over its buffers instead of copying them."""

    closed = False
    write = list.append


@dataclass(frozen=True)
class _Entry:
    """One slice as Arrow messages."""

    events: int
    schema: pa.Schema
    opening: bytes  # the messages with the schema and the dictionaries, which open a stream
    batch: Sequence[Any]  # the pieces of the message with the rows


class _Spooler(Encoder):
    """The encoder of all table formats."""

    parallel = True

    def __init__(self, output: TableOutput, metadata: TableMetadata) -> None:
        self.suffix, self._output, self._metadata = output.suffix, output, metadata
        # The opening of the part's last stream. It is empty in a new part, and unknown at a resume.
        self._opening: bytes | None = None
        self._schema: pa.Schema | None = None  # holds all slices so far

    def header(self, part: Part) -> bytes:
        self._opening = b""
        return _MAGIC

    def trailer(self, part: Part) -> bytes:
        return _END_OF_STREAM

    def encode(self, table: Table) -> _Entry:
        batch, pieces = to_arrow(table, self._metadata), Pieces()
        writer = pa.ipc.new_stream(pieces, batch.schema)
        writer.write_batch(batch)
        split, left = len(pieces), pa.ipc.get_record_batch_size(batch)
        while left > 0:
            split -= 1
            left -= len(pieces[split])
        return _Entry(len(batch), batch.schema, b"".join(pieces[:split]), pieces[split:])

    def content_bytes(self, encoded: _Entry) -> int:
        return size_of(encoded.batch)

    def place(self, encoded: _Entry, offset: int) -> Sequence[Any]:
        if encoded.events:
            self._check(unify_schemas(self._schema, encoded.schema))
        last, self._opening = self._opening, encoded.opening
        if last == encoded.opening:
            return encoded.batch
        return [b"" if last == b"" else _END_OF_STREAM, encoded.opening, *encoded.batch]

    def _check(self, schema: pa.Schema) -> None:
        """Fail on the first slice that the format cannot hold, and not hours later."""
        if schema != self._schema:
            with TemporaryDirectory() as directory:
                try:
                    self._output.write_file(Path(directory, "trial"), schema, ())
                except (TypeError, pa.ArrowException) as error:
                    raise RunError(
                        f"{self._output.format} cannot hold a collection: {error}"
                    ) from None
            self._schema = schema

    def convert(self, spool: Path, target: Path) -> None:
        target.unlink(missing_ok=True)  # after a crash, it may be another name of the spool
        with spool.open("rb") as file:
            batches, schema = list(_batches(_mapped(file, None))), None
            for batch in filter(len, batches):
                schema = unify_schemas(schema, batch.schema)
            if schema is None:
                nothing = Table.of(pa.array([], pa.int64()).to_numpy(), len(self._metadata.sources))
                schema = (batches[0] if batches else to_arrow(nothing, self._metadata)).schema
            elif self._output.adopt(spool, batches, target):
                return
            del batches
            tables = filter(len, read_spool(file, None))
            self._output.write_file(target, schema, (cast_to_schema(t, schema) for t in tables))


def _mapped(file: BinaryIO, size: int | None) -> mmap.mmap:
    if size and size > os.fstat(file.fileno()).st_size:
        raise RunError(f"{file.name}: is shorter than what was committed")
    return mmap.mmap(file.fileno(), size or 0, access=mmap.ACCESS_READ)


def _batches(data: mmap.mmap) -> Iterator[pa.RecordBatch]:
    source = pa.BufferReader(data)
    source.seek(at := len(_MAGIC))
    while (head := data[at : at + 8]).startswith(_MESSAGE) and head != _END_OF_STREAM:
        yield from pa.ipc.open_stream(source)
        at = source.tell()


def read_spool(file: BinaryIO, size: int | None) -> Iterator[pa.Table]:
    """A spool, or its first `size` bytes, as tables of about GROUP_BYTES."""
    data, group, held = _mapped(file, size), [], 0
    for batch in _batches(data):
        group.append(pa.table(batch))
        held += batch.get_total_buffer_size()
        if held >= GROUP_BYTES:
            yield concatenate(group)
            group, held = [], 0
            data.madvise(mmap.MADV_DONTNEED)  # so that memory does not grow with the file
    if group:
        yield concatenate(group)
