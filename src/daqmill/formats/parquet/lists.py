"""The column chunks of a list of numbers, or of a list of records of numbers, such as hits.

With each value, Parquet stores a repetition level, which is 0 where a list begins, and a definition
level, which is 0 for an empty list. pyarrow works those out value by value and again for each
field, which takes over half of its time. Here they are made once, and pyarrow encodes the values.
"""

import zlib
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from daqmill.data.fragments import offsets_of
from daqmill.data.kernel import I64, Bool
from daqmill.formats.parquet import chunks, thrift
from daqmill.formats.parquet.thrift import BINARY, I32, LIST, STRUCT
from daqmill.outputs.schemas import is_number

# A page of this many values has at most 2 MB. With smaller ones, Python's share would be felt.
PAGE_VALUES = 1 << 18
# For each compression, its number in the format and the name of pyarrow's codec.
_CODECS = {
    "none": (0, None),
    "snappy": (1, "snappy"),
    "gzip": (2, "gzip"),
    "zstd": (6, "zstd"),
    "lz4": (7, "lz4_raw"),
}
_PLAIN_BYTES, _STORED_BYTES, _CHECKSUM, _DATA_PAGE = 2, 3, 4, 5  # in PageHeader
_SLOTS = 1  # in DataPageHeader: the number of values and empty lists
_MAX_HEADER_BYTES = 256  # A page header without statistics takes about 30.
_TYPE, _ENCODINGS = 1, 2  # in ColumnMetaData


def is_plain_list(field: pa.Field, column: pa.ChunkedArray) -> bool:
    """Return whether `encode_list` takes a column. Nothing may be optional, and it needs items."""
    if not pa.types.is_large_list(field.type):
        return False
    item = field.type.value_field
    leaves = list(item.type) if pa.types.is_struct(item.type) else [item]
    return (
        not any(each.nullable for each in (field, item, *leaves))
        and {is_number(leaf.type) for leaf in leaves} == {True}
        and any(len(chunk.flatten()) for chunk in column.chunks)
    )


def encode_list(field: pa.Field, lists: pa.Array, compression: str) -> Iterator[chunks.Chunks]:
    """Yield a chunk for each field of the lists' items."""
    offsets, items = np.asarray(lists.offsets), lists.values
    # A page has whole lists, and at least one value.
    rows = offsets.searchsorted(np.arange(offsets[0], offsets[-1], PAGE_VALUES), "right") - 1
    bounds = [0, *np.unique(rows)[1:], len(lists)]
    pages = [
        (slice(offsets[start], offsets[stop]), *_levels(np.diff(offsets[start : stop + 1])))
        for start, stop in pairwise(bounds)
    ]
    path, leaves = (field.name, "list", "element"), dict[tuple[str, ...], pa.Array]()
    if pa.types.is_struct(items.type):
        leaves = {(*path, leaf.name): items.field(at) for at, leaf in enumerate(items.type)}
    integers = set(chunks.integer_columns(field.name, field.type))
    for leaf, values in (leaves or {path: items}).items():
        encoding = "DELTA_BINARY_PACKED" if ".".join(leaf) in integers else "PLAIN"
        yield _chunk(leaf, values, pages, encoding, compression)


def _levels(counts: I64) -> tuple[int, bytes]:
    """Return the number of values and empty lists in a page, and both their levels."""
    starts = offsets_of(np.maximum(counts, 1))
    repetition, definition = np.ones((2, starts[-1]), np.bool_)
    repetition[starts[:-1]] = False
    definition[starts[:-1][counts == 0]] = False
    return len(repetition), _bits(repetition) + _bits(definition)


def _bits(levels: Bool) -> bytes:
    """Return levels of one bit as a single run: of one repeated value, or else of packed bits."""
    run = bytearray()
    if levels.all() or not levels.any():
        thrift.write_varint(run, 2 * len(levels))
        run.append(int(levels[0]))
    else:
        packed = np.packbits(levels, bitorder="little")
        thrift.write_varint(run, 2 * len(packed) + 1)
        run += packed.tobytes()
    return len(run).to_bytes(chunks.LENGTH_BYTES, "little") + run


def _chunk(
    path: tuple[str, ...],
    values: pa.Array,
    pages: list[tuple[slice, int, bytes]],
    encoding: str,
    compression: str,
) -> chunks.Chunks:
    """Return the chunk of one field. Each page is pyarrow's page of its values, with the levels."""
    (codec_number, codec), pieces = _CODECS[compression], list[Any]()
    schema, plain_bytes = pa.schema([pa.field("value", values.type, nullable=False)]), 0
    for items, slots, levels in pages:
        flat = chunks.encode_columns(
            pa.table([values[items]], schema),
            compression="none",
            column_encoding=encoding,
            use_dictionary=False,
            write_page_checksum=False,
            data_page_version="1.0",
            data_page_size=2**31 - 1,
            max_rows_per_page=2**31 - 1,
        )
        [page], [chunk] = flat.pieces, flat.metadata
        header = thrift.decode(page[:_MAX_HEADER_BYTES])
        assert header[_DATA_PAGE][1][_SLOTS][1] == items.stop - items.start, "there is one page"
        encoded = page[len(page) - header[_PLAIN_BYTES][1] :]
        plain = np.concatenate([np.frombuffer(each, np.uint8) for each in (levels, encoded)])
        stored: Any = pa.compress(plain, codec) if codec else plain
        header[_PLAIN_BYTES], header[_STORED_BYTES] = (I32, len(plain)), (I32, len(stored))
        header[_CHECKSUM] = I32, (zlib.crc32(stored) + 2**31) % 2**32 - 2**31  # It is signed.
        header[_DATA_PAGE][1][_SLOTS] = I32, slots
        pieces += [thrift.encode(header), stored]
        plain_bytes += len(pieces[-2]) + len(plain)
    flat_metadata = chunk[chunks.CHUNK_METADATA][1]
    metadata = {
        _TYPE: flat_metadata[_TYPE],
        _ENCODINGS: flat_metadata[_ENCODINGS],
        3: (LIST, (BINARY, [name.encode() for name in path])),  # path_in_schema
        4: (I32, codec_number),  # codec
        5: (thrift.I64, sum(slots for _, slots, _ in pages)),  # num_values
        chunks.PLAIN_BYTES: (thrift.I64, plain_bytes),
        7: (thrift.I64, sum(map(len, pieces))),  # total_compressed_size
        9: (thrift.I64, len(chunks.MAGIC)),  # data_page_offset
    }
    chunk = {chunks.CHUNK_OFFSET: (thrift.I64, 0), chunks.CHUNK_METADATA: (STRUCT, metadata)}
    return chunks.Chunks(pieces, [chunk])
