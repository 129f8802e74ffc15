"""Parquet files."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Literal

import pyarrow as pa

from daqmill.config.section import AnyCase
from daqmill.formats.parquet_splice import splice
from daqmill.outputs.spool import TableOutput

_MOST_THREADS = 4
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
    suffix = "parquet"

    compression: Annotated[Literal["none", "snappy", "lz4", "zstd", "gzip"], AnyCase] = "snappy"
    """zstd gives smaller files, and takes longer."""

    def write_file(self, path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
        with path.open("wb") as file:
            splice(self._row_groups(schema, tables), file)

    def _row_groups(self, schema: pa.Schema, tables: Iterable[pa.Table]) -> Iterator[pa.Buffer]:
        """A file without rows, and then one for each table. Only a few are held at a time."""
        yield self._file(schema)
        threads = min(pa.cpu_count(), _MOST_THREADS)
        with ThreadPoolExecutor(threads, "parquet") as pool:
            begun: deque[Future[pa.Buffer]] = deque()
            for table in tables:
                begun.append(pool.submit(self._file, schema, table))
                if len(begun) > threads:
                    yield begun.popleft().result()
            yield from (future.result() for future in begun)

    def _file(self, schema: pa.Schema, *tables: pa.Table) -> pa.Buffer:
        import pyarrow.parquet as pq

        integers = [leaf for field in schema for leaf in _integers(field.name, field.type)]
        stream = pa.BufferOutputStream()
        with pq.ParquetWriter(
            stream,
            schema,
            compression=self.compression,
            use_dictionary=_LABELS,
            column_encoding=dict.fromkeys(integers, "DELTA_BINARY_PACKED"),
            write_statistics=["entry", "key"],
            write_batch_size=16384,
            write_page_checksum=True,
            write_page_index=False,
        ) as writer:
            for table in tables:
                writer.write_table(table, row_group_size=len(table))
        return stream.getvalue()

    @classmethod
    def read_file(cls, path: Path, columns: Sequence[str] | None) -> Iterator[pa.Table]:
        import pyarrow.parquet as pq

        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            yield file.schema_arrow.empty_table()
            for number in range(file.num_row_groups):
                yield file.read_row_group(number, columns)
