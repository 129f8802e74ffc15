"""The layout of a spool, which is a table's `.part` file, and the reading of one.

A spool has a header and then an Arrow IPC stream, with a batch for each slice. Where the types
change, that stream ends and another begins. The header is that of an Arrow file, unless the
output has a `GroupFormat`. Then it is that format's, and each slice has a marker before it. The
marker may say that the slice's batch is empty, and that a `RowGroup` follows it with the rows.
"""

import mmap
import os
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, BinaryIO, TypeVar

import pyarrow as pa

from daqmill.disk.durable import size_of
from daqmill.errors import RunError
from daqmill.outputs.groups import GroupFormat, RowGroup
from daqmill.outputs.schemas import concatenate

T = TypeVar("T")

# Small slices are joined into tables of this size, which are efficient to store and to work on.
TABLE_BYTES = 32 << 20

ARROW_HEADER = b"ARROW1\0\0"
_MESSAGE = b"\xff" * 4  # Every Arrow message begins with this.
END_OF_STREAM = _MESSAGE + bytes(4)
_ALIGNMENT_BYTES = 8  # Arrow's messages begin at multiples of this.

# A marker has the distance to the row group's data or else the next marker, a magic word, and the
# group's events, bytes of index and bytes of data. The distance is negative, because that is how
# ROOT marks bytes to skip.
_MARKER = struct.Struct(">i8sqiq")
_MARKER_MAGIC = b"DAQMILL2"
_NO_GROUP = RowGroup(0, b"", b"")


def with_marker(
    format: GroupFormat, offset: int, messages: Sequence[Any], group: RowGroup | None
) -> list[Any]:
    """Return the buffers that put a marker, Arrow `messages` and perhaps a group at `offset`."""
    stored = group or _NO_GROUP
    pieces = [bytes(-(offset + _MARKER.size) % _ALIGNMENT_BYTES), *messages, stored.index]
    distance = _MARKER.size + size_of(pieces)
    sizes = stored.events, len(stored.index), len(stored.data)
    data = format.place(group, offset + distance) if group else ()
    return [_MARKER.pack(-distance, _MARKER_MAGIC, *sizes), *pieces, *data]


@dataclass(frozen=True)
class SpooledSlice:
    """One slice in a spool. If it has a `group`, its `batch` is empty and only gives the types."""

    batch: pa.RecordBatch
    group: RowGroup | None

    def __len__(self) -> int:
        return self.group.events if self.group else len(self.batch)


class SpoolReader:
    """A spool that is mapped into memory. `size` says how much of an open spool is committed."""

    def __init__(
        self, file: BinaryIO, size: int | None, format: type[GroupFormat] | None = None
    ) -> None:
        if size and size > os.fstat(file.fileno()).st_size:
            raise RunError(f"{file.name}: is shorter than what was committed")
        self._data = mmap.mmap(file.fileno(), size or 0, access=mmap.ACCESS_READ)
        self._name, self._size, self._format = file.name, size, format
        # All spools of 0.1.0 have Arrow's header, and they keep it when their run is resumed.
        self.has_arrow_header = self._data[: len(ARROW_HEADER)] == ARROW_HEADER
        self.end = 0  # where the spool ends, once `slices` has read all of it
        self.position = (0, 0)  # where its last stream begins if that is still open, and `end`

    def slices(self, after: tuple[int, int] = (0, 0)) -> Iterator[SpooledSlice]:
        """Yield the slices without copying them. What follows a closed spool's end is ignored.

        With the `position` of an earlier reader as `after`, only the later slices are read.
        """
        data, source = self._data, pa.BufferReader(self._data)
        at, stream, ended, sizes = len(ARROW_HEADER), None, False, [0, 0, 0]
        if self._format and not self.has_arrow_header:
            at = len(self._format.blank_header)
        stream_at, at = after[0], after[1] or at
        if stream_at:  # The dictionaries of a stream are read with its first batch.
            source.seek(stream_at)
            (stream := pa.ipc.open_stream(source)).read_next_batch()
        while True:
            head = data[at : at + _MARKER.size]
            if head.startswith(END_OF_STREAM):
                at, stream, ended = at + len(END_OF_STREAM), None, True
            elif head.startswith(_MESSAGE):
                source.seek(at)
                stream_at = stream_at if stream else at
                stream, ended = stream or pa.ipc.open_stream(source), False
                batch = stream.read_next_batch()
                (events, index_bytes, data_bytes), sizes = sizes, [0, 0, 0]
                index, offset = source.read(index_bytes), source.tell()
                group = RowGroup(events, source.read_buffer(data_bytes), index, offset)
                at = offset + data_bytes
                yield SpooledSlice(batch, group if events else None)
            elif head[4:].startswith(_MARKER_MAGIC) and len(head) == _MARKER.size:
                _, _, *sizes = _MARKER.unpack(head)
                at, ended = at + _MARKER.size + -(at + _MARKER.size) % _ALIGNMENT_BYTES, False
            elif at == self._size if self._size else ended:
                self.end, self.position = at, (stream_at if stream else 0, at)
                return
            else:
                raise RunError(f"{self._name}: is damaged or cut short at byte {at:,}")

    def tables(
        self, slices: Iterable[SpooledSlice], columns: Sequence[str] | None = None
    ) -> Iterator[pa.Table]:
        """Yield the rows of `slices` as tables of about `TABLE_BYTES`."""
        decoded = (table for alike in _alike(slices) for table in self._decode(alike, columns))
        for tables in _batched(decoded, pa.Table.get_total_buffer_size, TABLE_BYTES):
            yield concatenate(tables)
            self.release_pages()

    def release_pages(self) -> None:
        """Unmap the pages that were read, so that memory does not grow with the file."""
        self._data.madvise(mmap.MADV_DONTNEED)

    def _decode(
        self, alike: list[SpooledSlice], columns: Sequence[str] | None
    ) -> Iterator[pa.Table]:
        schema = alike[0].batch.schema
        names = [name for name in schema.names if not columns or name in columns]
        if self._format and (groups := [slice_.group for slice_ in alike if slice_.group]):
            return self._format().decode(groups, schema, names)
        return (pa.table(each.batch.select(names) if columns else each.batch) for each in alike)


def _alike(slices: Iterable[SpooledSlice]) -> Iterator[list[SpooledSlice]]:
    """Yield lists of neighbouring row groups that have one schema, and other slices one by one.

    Row groups are decoded together because each decoding has a high fixed cost.
    """
    for schema, neighbours in groupby(slices, lambda slice_: slice_.group and slice_.batch.schema):
        limit = 0 if schema is None else TABLE_BYTES
        yield from _batched(neighbours, lambda each: len((each.group or _NO_GROUP).data), limit)


def _batched(items: Iterable[T], size: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Yield the items in lists, each of which ends once their sizes add up to `limit`."""
    batch, total = [], 0
    for item in items:
        batch.append(item)
        total += size(item)
        if total >= limit:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch
