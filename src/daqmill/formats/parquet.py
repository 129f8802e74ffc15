"""Parquet files."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal

import pyarrow as pa

from daqmill.outputs.spool import TableOutput
from daqmill.section import AnyCase

_LABELS = ["kind", *(f"{name}.list.element" for name in ("missing", "flags", "triggers"))]


def _integers(path: str, kind: pa.DataType) -> Iterator[str]:
    """The columns that are smaller, and quicker to write, as differences. Raw words are not."""
    if pa.types.is_integer(kind):
        yield path
    elif pa.types.is_struct(kind):
        for field in kind:
            if field.name != "words":
                yield from _integers(f"{path}.{field.name}", field.type)
    elif kind.num_fields == 1:
        yield from _integers(f"{path}.list.element", kind.field(0).type)


class ParquetOutput(TableOutput):
    """Parquet files, for Awkward, pandas, Polars and most other tools."""

    suffix = "parquet"

    compression: Annotated[Literal["none", "snappy", "lz4", "zstd", "gzip"], AnyCase] = "snappy"
    """zstd gives smaller files, and takes longer."""

    def write_file(self, path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
        import pyarrow.parquet as pq

        integers = [leaf for field in schema for leaf in _integers(field.name, field.type)]
        with pq.ParquetWriter(
            path,
            schema,
            compression=self.compression,
            use_dictionary=_LABELS,
            column_encoding=dict.fromkeys(integers, "DELTA_BINARY_PACKED"),
            write_statistics=["entry", "key"],
            write_batch_size=16384,
            write_page_checksum=True,
        ) as writer:
            for table in tables:
                writer.write_table(table, row_group_size=len(table))

    @classmethod
    def read_file(cls, path: Path, columns: Sequence[str] | None) -> Iterator[pa.Table]:
        import pyarrow.parquet as pq

        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            yield file.schema_arrow.empty_table()
            for number in range(file.num_row_groups):
                yield file.read_row_group(number, columns)
