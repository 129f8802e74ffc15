"""Arrow IPC files, also known as Feather."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal

import pyarrow as pa

from daqmill.config.section import AnyCase
from daqmill.outputs.spool import TableOutput


class ArrowOutput(TableOutput):
    suffix = "arrow"

    compression: Annotated[Literal["none", "lz4", "zstd"], AnyCase] = "none"
    """Only a file without compression can be mapped into memory."""

    def write_file(self, path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
        codec = None if self.compression == "none" else self.compression
        options = pa.ipc.IpcWriteOptions(compression=codec)
        with (
            pa.OSFile(str(path), "wb") as file,
            pa.ipc.new_file(file, schema, options=options) as writer,
        ):
            for table in tables:
                # A slow run makes many tiny slices, which would be slow to read.
                tiny = table["key"].num_chunks > 32
                writer.write_table(table.combine_chunks() if tiny else table)

    @classmethod
    def read_file(cls, path: Path, columns: Sequence[str] | None) -> Iterator[pa.Table]:
        with pa.OSFile(str(path)) as file:
            reader = pa.ipc.open_file(file)
            yield reader.schema.empty_table()
            for number in range(reader.num_record_batches):
                yield pa.table(reader.get_batch(number))
