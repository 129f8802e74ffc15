"""The column chunks of a row group, which hold its columns' pages.

pyarrow encodes them, by writing a small file in memory. The numbers of the metadata's fields are
those of the format's `parquet.thrift`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from daqmill.formats.parquet import thrift

MAGIC = b"PAR1"
LENGTH_BYTES = 4  # The footer's length stands between the footer and the closing magic word.
FILE_ROWS, FILE_GROUPS = 3, 4  # in FileMetaData
GROUP_COLUMNS = 1  # in RowGroup
CHUNK_OFFSET, CHUNK_METADATA = 2, 3  # in ColumnChunk
PLAIN_BYTES = 6  # in ColumnMetaData: the chunk's size before compression
_PAGE_OFFSETS = (9, 10, 11)  # in ColumnMetaData: of the first data, index and dictionary page

# These columns have few different values, so they are stored with a dictionary.
_LABELS = ["kind", *(f"{name}.list.element" for name in ("missing", "flags", "triggers"))]
# pyarrow encodes this many values at a time. Its default of 1,024 is slower.
_BATCH_VALUES = 16384


@dataclass(frozen=True)
class Chunks:
    """Some column chunks. Their offsets are those that they have straight after `MAGIC`."""

    pieces: list[Any]
    metadata: list[thrift.Struct]  # a ColumnChunk for each


def shift(chunks: list[thrift.Struct], distance: int) -> None:
    """Add `distance` to the offsets in the metadata of some chunks. An offset of 0 means none."""
    for chunk in chunks:
        for struct, fields in (chunk, [CHUNK_OFFSET]), (chunk[CHUNK_METADATA][1], _PAGE_OFFSETS):
            for field in fields:
                if offset := struct.get(field, (thrift.I64, 0))[1]:
                    struct[field] = thrift.I64, offset + distance


def integer_columns(path: str, kind: pa.DataType) -> Iterator[str]:
    """Yield the columns that are smaller, and quicker to write, as differences.

    Those are all integers except raw words.
    """
    if pa.types.is_integer(kind):
        yield path
    elif pa.types.is_struct(kind):
        for field in kind:
            if field.name != "words":
                yield from integer_columns(f"{path}.{field.name}", field.type)
    elif kind.num_fields == 1:
        yield from integer_columns(f"{path}.list.element", kind.field(0).type)


def small_file(table: pa.Table, **options: Any) -> tuple[pa.Buffer, thrift.Struct]:
    """Return the data and the footer of a file with `table` as its one row group, or with none."""
    import pyarrow.parquet as pq

    integers = [leaf for field in table.schema for leaf in integer_columns(field.name, field.type)]
    defaults = {
        "use_dictionary": _LABELS,
        "column_encoding": dict.fromkeys(integers, "DELTA_BINARY_PACKED"),
        "write_statistics": ["entry", "key"],
        "write_batch_size": _BATCH_VALUES,
        "write_page_checksum": True,
        "write_page_index": False,  # It would hold offsets that `shift` does not change.
        "store_schema": False,
    }
    stream = pa.BufferOutputStream()
    with pq.ParquetWriter(stream, table.schema, **defaults | options) as writer:
        if len(table):
            writer.write_table(table, row_group_size=len(table))
    content = stream.getvalue()[len(MAGIC) : -len(MAGIC)]
    split = len(content) - LENGTH_BYTES - int.from_bytes(content[-LENGTH_BYTES:], "little")
    return content[:split], thrift.decode(content[split:])


def encode_columns(table: pa.Table, **options: Any) -> Chunks:
    """Encode columns of any type, with these options of pyarrow's `ParquetWriter`."""
    data, footer = small_file(table, **options)
    [group] = thrift.items(footer, FILE_GROUPS)
    return Chunks([data], thrift.items(group, GROUP_COLUMNS))
