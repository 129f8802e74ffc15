"""The base class of the table formats, and the encoder that they share.

A part of a table grows as a spool, whose layout is in `spool_file.py`. When the part is whole, the
spool becomes the final file by getting a footer, or else it is converted.
"""

import os
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from daqmill.data.batch import Table
from daqmill.data.metadata import TableMetadata
from daqmill.errors import ConfigError, RunError
from daqmill.outputs.columns import AS_RECORDED, STANDARD_COLUMNS, to_arrow
from daqmill.outputs.groups import GroupFormat, RowGroup
from daqmill.outputs.parts import Encoder, FileOutput, Part
from daqmill.outputs.schemas import cast_to_schema, unify_schemas
from daqmill.outputs.sink import RunInfo
from daqmill.outputs.spool_file import (
    ARROW_HEADER,
    END_OF_STREAM,
    SpooledSlice,
    SpoolReader,
    with_marker,
)
from daqmill.sources.source import Source

# A smaller slice would be a row group that compresses badly and is slow to read. It stays Arrow
# until the part is whole, and is then joined with its neighbours. A live run cuts about 20 slices
# a second, and one thread converts those 5 MB/s with ease.
MIN_GROUP_BYTES = 1 << 18
# A spool becomes the final file only if the bytes that this file does not need, such as those
# small slices, are at most this share of it. Otherwise its row groups are copied to a new file.
_MAX_UNUSED_SHARE = 0.01


class TableOutput(FileOutput):
    """A file format that holds any table."""

    suffix: ClassVar[str]
    # The format of the row groups that this output's spools may hold.
    group_format: ClassVar[type[GroupFormat] | None] = None

    def wanted(self, available: list[str], sources: Mapping[str, Source]) -> list[str]:
        wanted = super().wanted(available, sources)
        if taken := [name for name in wanted if name in STANDARD_COLUMNS]:
            raise ConfigError(f"{taken[0]!r} is a column of every table; rename that collection")
        return wanted

    def encoder(self, collections: list[str], run: RunInfo) -> Encoder:
        metadata = self.table_metadata(collections, run)
        return SpoolEncoder(
            self, metadata, self.group_encoder(), partial(to_arrow, metadata=metadata)
        )

    def table_metadata(self, collections: list[str], run: RunInfo) -> TableMetadata:
        sources = {name: source.collection_name for name, source in run.sources.items()}
        triggers, recording = run.triggers, next(iter(run.sources.values())).recording
        if recording and AS_RECORDED in collections:
            collections = [name for name in collections if name != AS_RECORDED]
            triggers = recording.triggers
        return TableMetadata(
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

    def group_encoder(self) -> GroupFormat | None:
        """Return a `group_format` with this output's settings, or None to spool only Arrow."""
        return None

    def adopt(self, spool: Path, batches: list[pa.RecordBatch], target: Path) -> bool:
        """Make a whole spool of Arrow the file `target` without copying it, if that can be done."""
        return False

    @abstractmethod
    def write_file(self, path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
        """Write `tables`, of which there may be none, or raise TypeError if the format cannot."""

    @classmethod
    @abstractmethod
    def read_file(cls, path: Path, columns: Sequence[str] | None) -> Iterator[pa.Table]:
        """Yield the rows that were written, as at least one table, which may be empty."""


class Pieces(list[Any]):
    """A stand-in for a file, which keeps the buffers of Arrow's writer instead of copying them."""

    closed = False
    write = list.append


def try_to_link(spool: Path, target: Path) -> bool:
    """Give `spool` the second name `target`. Not every file system can do that."""
    try:
        target.hardlink_to(spool)
    except OSError:
        return False
    return True


@dataclass(frozen=True)
class _SliceMessages:
    """One slice as Arrow messages. If it has a `group`, the batch is empty."""

    events: int
    content_bytes: int
    schema: pa.Schema
    opening: bytes  # the messages with the schema and the dictionaries, which open a stream
    batch: Sequence[Any]  # the pieces of the message with the rows
    group: RowGroup | None


class SpoolEncoder(Encoder):
    """The encoder of all table formats. `to_columns` gives what is stored of some events."""

    parallel = True

    def __init__(
        self,
        output: TableOutput,
        metadata: TableMetadata,
        format: GroupFormat | None,
        to_columns: Callable[[Table], pa.RecordBatch],
    ) -> None:
        self.suffix, self._output, self._metadata = output.suffix, output, metadata
        self._format, self._to_columns = format, to_columns
        # The opening of the part's last stream. It is empty in a new part, and unknown at a resume.
        self._opening: bytes | None = None
        self._schema: pa.Schema | None = None  # It can hold all slices so far.

    def resume(self, growing: Path) -> None:
        """Learn the part's types, so that a slice that does not fit them is still refused."""
        with growing.open("rb") as file:
            reader = SpoolReader(file, os.fstat(file.fileno()).st_size, self._output.group_format)
        for slice_ in filter(len, reader.slices()):
            self._schema = unify_schemas(self._schema, slice_.batch.schema)

    def header(self, part: Part) -> bytes:
        self._opening = b""
        return self._format.blank_header if self._format else ARROW_HEADER

    def trailer(self, part: Part) -> bytes:
        return b"".join(self._marked(part.size, [END_OF_STREAM], None))

    def encode(self, table: Table) -> _SliceMessages:
        batch, group = self._to_columns(table), None
        content_bytes = pa.ipc.get_record_batch_size(batch)
        if self._format and len(batch) and content_bytes >= MIN_GROUP_BYTES:
            with self._explaining_refusal():
                group = self._format.encode(pa.table(batch))
            batch = batch.take(np.empty(0, np.int64))  # A slice would keep the buffers alive.
        pieces = Pieces()
        writer = pa.ipc.new_stream(pieces, batch.schema)
        writer.write_batch(batch)
        split, left = len(pieces), pa.ipc.get_record_batch_size(batch)
        while left > 0:
            split -= 1
            left -= len(pieces[split])
        opening, rows = b"".join(pieces[:split]), pieces[split:]
        return _SliceMessages(len(table), content_bytes, batch.schema, opening, rows, group)

    def content_bytes(self, encoded: _SliceMessages) -> int:
        return encoded.content_bytes

    def place(self, encoded: _SliceMessages, offset: int) -> Sequence[Any]:
        if encoded.events:
            self._check(unify_schemas(self._schema, encoded.schema))
        last, self._opening = self._opening, encoded.opening
        messages = encoded.batch
        if last != encoded.opening:
            messages = [b"" if last == b"" else END_OF_STREAM, encoded.opening, *messages]
        return self._marked(offset, messages, encoded.group)

    def _marked(
        self, offset: int, messages: Sequence[Any], group: RowGroup | None
    ) -> Sequence[Any]:
        return with_marker(self._format, offset, messages, group) if self._format else messages

    def _check(self, schema: pa.Schema) -> None:
        """Fail on the first slice that the format cannot hold, and not hours later."""
        if schema != self._schema:
            with TemporaryDirectory() as directory, self._explaining_refusal():
                self._output.write_file(Path(directory, "trial"), schema, ())
            self._schema = schema

    @contextmanager
    def _explaining_refusal(self) -> Iterator[None]:
        try:
            yield
        except (TypeError, pa.ArrowException) as error:
            raise RunError(f"{self._output.format} cannot hold a collection: {error}") from None

    def convert(self, spool: Path, target: Path) -> None:
        target.unlink(missing_ok=True)  # After a crash, it may be another name of the spool.
        with spool.open("rb") as file:
            reader = SpoolReader(file, None, self._output.group_format)
        slices = list(reader.slices())
        schema = self._schema_of(slices)
        if self._format:
            _write_groups(self._format, reader, list(filter(len, slices)), schema, spool, target)
            return
        batches = [slice_.batch for slice_ in slices]
        if not (any(map(len, batches)) and self._output.adopt(spool, batches, target)):
            tables = reader.tables(filter(len, slices))
            self._output.write_file(target, schema, (cast_to_schema(t, schema) for t in tables))

    def _schema_of(self, slices: Sequence[SpooledSlice]) -> pa.Schema:
        """Return a schema for all slices. The types of empty ones count only if all are empty."""
        schema = None
        for slice_ in list(filter(len, slices)) or slices[:1]:
            schema = unify_schemas(schema, slice_.batch.schema)
        if schema is None:
            nothing = Table.of(np.empty(0, np.int64), len(self._metadata.sources))
            return self._to_columns(nothing).schema
        return schema


def _write_groups(
    format: GroupFormat,
    reader: SpoolReader,
    slices: Sequence[SpooledSlice],
    schema: pa.Schema,
    spool: Path,
    target: Path,
) -> None:
    """Make `target` from a spool. Only small slices, and those of narrower types, are encoded."""

    def final_group(slice_: SpooledSlice) -> RowGroup | None:
        return slice_.group if slice_.group and slice_.batch.schema == schema else None

    def groups(in_place: bool) -> Iterator[RowGroup]:
        for group, neighbours in groupby(slices, final_group):
            if group:
                yield group if in_place else replace(group, offset=None)
                reader.release_pages()
            else:
                yield from (
                    format.encode(cast_to_schema(table, schema))
                    for table in reader.tables(neighbours)
                )

    unused_bytes = reader.end - sum(len(group.data) for group in map(final_group, slices) if group)
    in_place = (
        not reader.has_arrow_header
        and unused_bytes <= _MAX_UNUSED_SHARE * reader.end
        and try_to_link(spool, target)
    )
    with target.open("r+b" if in_place else "wb") as file:
        file.seek(reader.end if in_place else len(format.blank_header))
        format.complete(file, schema, groups(in_place))
