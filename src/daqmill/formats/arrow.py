"""The output to Arrow IPC files, which are also known as Feather."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal

import pyarrow as pa

from daqmill.outputs.spool import Pieces, TableOutput, try_to_link
from daqmill.section import AnyCase

# A slow run makes many tiny slices, which would be slow to read as a batch each. They are joined
# if there are more than this many, and they are smaller than this on average.
_MOST_BATCHES, _TINY_BYTES = 32, 1 << 18


class ArrowOutput(TableOutput):
    """Arrow IPC files, also known as Feather: the quickest tables to write and to read."""

    suffix = "arrow"

    compression: Annotated[Literal["none", "lz4", "zstd"], AnyCase] = "none"
    """Only a file without compression can be mapped into memory."""

    def adopt(self, spool: Path, batches: list[pa.RecordBatch], target: Path) -> bool:
        """Append a footer, which is all that a spool of one stream lacks.

        pyarrow gives the footer when it writes the same batches to `Pieces`, which copies nothing.
        """
        schema, size = batches[0].schema, spool.stat().st_size
        tiny = len(batches) > max(_MOST_BATCHES, size // _TINY_BYTES)
        if self.compression != "none" or tiny or any(b.schema != schema for b in batches):
            return False
        pieces = Pieces()
        with pa.ipc.new_file(pieces, schema) as writer:
            for batch in batches:
                writer.write_batch(batch)
        *stream, footer, length, magic = pieces
        with spool.open("r+b") as file:
            for piece in stream:
                if not isinstance(piece, bytes):
                    file.seek(len(piece), os.SEEK_CUR)
                elif file.read(len(piece)) != piece:
                    return False
            file.writelines([footer, length, magic])
        return try_to_link(spool, target)

    def write_file(self, path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
        codec = None if self.compression == "none" else self.compression
        options = pa.ipc.IpcWriteOptions(compression=codec)
        with (
            pa.OSFile(str(path), "wb") as file,
            pa.ipc.new_file(file, schema, options=options) as writer,
        ):
            for table in tables:
                tiny = table["key"].num_chunks > _MOST_BATCHES
                writer.write_table(table.combine_chunks() if tiny else table)

    @classmethod
    def read_file(cls, path: Path, columns: Sequence[str] | None) -> Iterator[pa.Table]:
        with pa.memory_map(str(path)) as file:
            reader = pa.ipc.open_file(file)
            yield reader.schema.empty_table()
            for number in range(reader.num_record_batches):
                yield pa.table(reader.get_batch(number))
