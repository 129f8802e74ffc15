"""The output to Parquet files."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal

import numpy as np
import pyarrow as pa

from daqmill.disk.durable import size_of
from daqmill.formats.parquet import chunks, lists, thrift
from daqmill.formats.parquet.chunks import FILE_GROUPS, FILE_ROWS, GROUP_COLUMNS, MAGIC
from daqmill.formats.parquet.thrift import I64, LIST, STRUCT
from daqmill.outputs.columns import as_one_array
from daqmill.outputs.groups import GroupFormat, RowGroup
from daqmill.outputs.spool import TableOutput
from daqmill.section import AnyCase

_PLAIN_BYTES, _ROWS, _OFFSET, _STORED_BYTES = 2, 3, 5, 6  # in the format's RowGroup
_MAX_GROUP_ROWS = 1 << 26  # pyarrow writes no larger row group.


class ParquetGroups(GroupFormat):
    """The row groups of a Parquet file.

    A group's index is the footer's list of row groups, as it would be if no other came before.
    """

    blank_header = MAGIC

    def encode(self, table: pa.Table) -> RowGroup:
        pieces, entries, size = list[Any](), [], 0
        for first_row in range(0, len(table), _MAX_GROUP_ROWS):
            rows, columns, start = table.slice(first_row, _MAX_GROUP_ROWS), [], size
            for some in self._chunks(rows):
                chunks.shift(some.metadata, size)
                columns += some.metadata
                pieces += some.pieces
                size += size_of(some.pieces)
            plain_bytes = sum(c[chunks.CHUNK_METADATA][1][chunks.PLAIN_BYTES][1] for c in columns)
            entries.append(
                {
                    GROUP_COLUMNS: (LIST, (STRUCT, columns)),
                    _PLAIN_BYTES: (I64, plain_bytes),
                    _ROWS: (I64, len(rows)),
                    _OFFSET: (I64, len(MAGIC) + start),
                    _STORED_BYTES: (I64, size - start),
                }
            )
        data = np.concatenate([np.frombuffer(piece, np.uint8) for piece in pieces])
        return RowGroup(len(table), data, thrift.encode({FILE_GROUPS: (LIST, (STRUCT, entries))}))

    def _chunks(self, table: pa.Table) -> Iterator[chunks.Chunks]:
        for plain, fields in groupby(table.schema, lambda f: lists.is_plain_list(f, table[f.name])):
            if plain:
                for field in fields:
                    column = as_one_array(table[field.name])
                    yield from lists.encode_list(field, column, self.compression)
            else:
                columns = table.select([field.name for field in fields])
                yield chunks.encode_columns(columns, compression=self.compression)

    def header_and_footer(
        self, schema: pa.Schema, groups: Sequence[RowGroup], end: int
    ) -> tuple[bytes, bytes]:
        entries = []
        for group in groups:
            assert group.offset is not None
            distance = group.offset - len(MAGIC)
            for entry in thrift.items(thrift.decode(group.index), FILE_GROUPS):
                chunks.shift(thrift.items(entry, GROUP_COLUMNS), distance)
                entries.append(entry | {_OFFSET: (I64, entry[_OFFSET][1] + distance)})
        _, metadata = chunks.small_file(schema.empty_table(), store_schema=True)
        metadata[FILE_ROWS] = I64, sum(group.events for group in groups)
        metadata[FILE_GROUPS] = LIST, (STRUCT, entries)
        footer = thrift.encode(metadata)
        return MAGIC, footer + len(footer).to_bytes(chunks.LENGTH_BYTES, "little") + MAGIC

    @classmethod
    def read(cls, file: BinaryIO | Path, columns: Sequence[str] | None) -> Iterator[pa.Table]:
        import pyarrow.parquet as pq

        with pq.ParquetFile(file, page_checksum_verification=True) as reader:
            yield reader.schema_arrow.empty_table()
            for number in range(reader.num_row_groups):
                yield reader.read_row_group(number, columns)


class ParquetOutput(TableOutput):
    """Parquet files, for Awkward, pandas, Polars and most other tools."""

    suffix = "parquet"
    group_format = ParquetGroups

    compression: Annotated[Literal["none", "snappy", "lz4", "zstd", "gzip"], AnyCase] = "snappy"
    """zstd gives smaller files, and takes longer."""

    def group_encoder(self) -> GroupFormat:
        return ParquetGroups(self.compression)

    def write_file(self, path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
        ParquetGroups(self.compression).write_tables(path, schema, tables)

    @classmethod
    def read_file(cls, path: Path, columns: Sequence[str] | None) -> Iterator[pa.Table]:
        return ParquetGroups.read(path, columns)
