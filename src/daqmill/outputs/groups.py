"""Table formats whose files are made of row groups that can be encoded independently.

A Parquet file is such, and so is a TTree, whose row group is one basket of each branch.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO, ClassVar

import pyarrow as pa


@dataclass(frozen=True, eq=False)
class RowGroup:
    """Some events, encoded and compressed as they will be in the final file."""

    events: int
    data: Any  # a contiguous buffer of bytes
    index: bytes  # what the file's footer must know about `data`, in a form of the format's own
    offset: int | None = None  # where `data` are in the file, once they are there


class GroupFormat(ABC):
    """The layout of a file that has a header, row groups and a footer.

    The format must let other bytes lie between the row groups, and let the footer list them in
    another order than that of the file. Any thread may call any method.
    """

    # The start of a file that has no footer yet. It is no longer than `SPOOL_HEADER_BYTES`.
    blank_header: ClassVar[bytes]

    def __init__(self, compression: str = "none") -> None:
        self.compression = compression

    @abstractmethod
    def encode(self, table: pa.Table) -> RowGroup:
        """Encode a table that has rows, or raise TypeError if the format cannot hold it."""

    def place(self, group: RowGroup, offset: int) -> Sequence[Any]:
        """Return the buffers to write for a group's data at `offset`. Their size is unchanged."""
        return [group.data]

    @abstractmethod
    def header_and_footer(
        self, schema: pa.Schema, groups: Sequence[RowGroup], end: int
    ) -> tuple[bytes, bytes]:
        """Return what replaces the blank header, and the footer that is written at `end`.

        Each group has its `offset`, but may lack its `data`. This raises TypeError if the format
        cannot hold `schema`.
        """

    @classmethod
    @abstractmethod
    def read(cls, file: BinaryIO, columns: Sequence[str] | None) -> Iterator[pa.Table]:
        """Yield an empty table with the schema, and then the rows with at least `columns`."""

    def write_tables(self, path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
        """Write a new file, with a row group for each table."""
        with path.open("wb") as file:
            file.write(self.blank_header)
            self.complete(file, schema, map(self.encode, tables))

    def complete(self, file: BinaryIO, schema: pa.Schema, groups: Iterable[RowGroup]) -> None:
        """From the file's position on, write the groups that have no offset, and the footer."""
        placed = []
        for group in groups:
            if group.offset is None:
                group = replace(group, offset=file.tell())
                file.writelines(self.place(group, file.tell()))
            placed.append(replace(group, data=b""))
        header, footer = self.header_and_footer(schema, placed, file.tell())
        file.write(footer)
        file.truncate()
        file.seek(0)
        file.write(header)

    def decode(
        self, groups: Iterable[RowGroup], schema: pa.Schema, columns: Sequence[str]
    ) -> Iterator[pa.Table]:
        """Yield some columns of the tables with `schema` from which `encode` made `groups`."""
        file = BytesIO()
        file.write(self.blank_header)
        self.complete(file, schema, (replace(group, offset=None) for group in groups))
        wanted = pa.schema(map(schema.field, columns), schema.metadata)
        for table in filter(len, self.read(file, columns)):
            yield pa.table([table[field.name].cast(field.type) for field in wanted], wanted)
