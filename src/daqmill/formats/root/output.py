"""The output to ROOT files, with a TTree or an RNTuple. ROOT need not be installed."""

from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator, Sequence
from io import SEEK_END
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal

import numpy as np
import pyarrow as pa
import uproot

from daqmill.data.fragments import offsets_of
from daqmill.data.metadata import TableMetadata
from daqmill.formats.root import records, tree
from daqmill.formats.root.branches import Branch, read_tree, table_to_branches
from daqmill.formats.root.records import Key
from daqmill.formats.root.rntuple import read_rntuple, write_rntuple
from daqmill.outputs.groups import GroupFormat, RowGroup
from daqmill.outputs.spool import TableOutput
from daqmill.outputs.spool_file import TABLE_BYTES
from daqmill.section import AnyCase

# A file is read this much at a time. Few tables take over four times as much in memory.
_READ_BYTES = TABLE_BYTES // 4


def _metadata(schema: pa.Schema) -> TableMetadata:
    return TableMetadata.of(schema, "a ROOT file's table")


def _container_name(metadata: TableMetadata) -> str:
    return f"{metadata.level}s"


def _descriptions(schema: pa.Schema) -> dict[str, str]:
    """Return the strings, by name, from which daqmill restores the table of a file."""
    return {"daqmill": _metadata(schema).json(), "daqmill_schema": schema_to_text(schema)}


def schema_to_text(schema: pa.Schema) -> str:
    return b64encode(schema.serialize()).decode()


def schema_from_text(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(b64decode(text)))


def tree_of_groups(
    name: str, branches: Sequence[Branch], groups: Sequence[RowGroup]
) -> tuple[Key, bytes]:
    """Return the TTree that lists the baskets of `groups`, which have their offsets."""
    baskets = np.frombuffer(b"".join(group.index for group in groups), tree.BASKET)
    baskets = baskets.reshape(len(groups), len(branches))
    starts = np.array([group.offset for group in groups], np.int64)
    offsets = starts[:, None] + baskets["stored"].cumsum(axis=1) - baskets["stored"]
    entries = offsets_of([group.events for group in groups])
    return tree.tree_object(name, branches, baskets, offsets, entries)


class TreeGroups(GroupFormat):
    """The row groups of a TTree. Each has one basket of every branch, and an index of those."""

    blank_header = b"root".ljust(records.HEADER_BYTES, b"\0")

    def branches(self, table: pa.Table) -> list[Branch]:
        """Return the branches that hold a table, or raise TypeError if none can."""
        return table_to_branches(table, _metadata(table.schema))

    def tree_name(self, schema: pa.Schema) -> str:
        return _container_name(_metadata(schema))

    def encode(self, table: pa.Table) -> RowGroup:
        name, branches = self.tree_name(table.schema), self.branches(table)
        data, index = tree.baskets_of(name, branches, self.compression)
        return RowGroup(len(table), data, index.tobytes())

    def place(self, group: RowGroup, offset: int) -> Sequence[Any]:
        return tree.placed(group.data, np.frombuffer(group.index, tree.BASKET)["stored"], offset)

    def header_and_footer(
        self, schema: pa.Schema, groups: Sequence[RowGroup], end: int
    ) -> tuple[bytes, bytes]:
        objects = [tree.string_object(*named) for named in _descriptions(schema).items()]
        branches = self.branches(schema.empty_table())
        objects.append(tree_of_groups(self.tree_name(schema), branches, groups))
        return records.header_and_footer(objects, end, self.compression)

    @classmethod
    def read(cls, file: BinaryIO, columns: Sequence[str] | None) -> Iterator[pa.Table]:
        return _read(file, "a row group", columns)


class RootOutput(TableOutput):
    """ROOT files, with a TTree or an RNTuple."""

    suffix = "root"
    group_format = TreeGroups

    container: Annotated[Literal["ttree", "rntuple"], AnyCase] = "ttree"
    """An RNTuple keeps nested lists and text as they are, but needs ROOT 6.34 or later."""
    compression: Annotated[Literal["none", "lz4", "zstd", "zlib", "lzma"], AnyCase] = "zstd"
    """zstd needs ROOT 6.20 or later."""

    def group_encoder(self) -> GroupFormat | None:
        return TreeGroups(self.compression) if self.container == "ttree" else None

    def write_file(self, path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
        if groups := self.group_encoder():
            groups.write_tables(path, schema, tables)
            return
        codec = records.codec(self.compression)
        with path.open("w+b") as stream, uproot.recreate(stream, compression=codec) as file:
            file.update(_descriptions(schema))
            write_rntuple(file, _container_name(_metadata(schema)), schema, tables)

    @classmethod
    def read_file(cls, path: Path, columns: Sequence[str] | None) -> Iterator[pa.Table]:
        with path.open("rb") as stream:
            yield from _read(stream, path, columns)


def _read(stream: BinaryIO, name: Path | str, columns: Sequence[str] | None) -> Iterator[pa.Table]:
    file_bytes = stream.seek(0, SEEK_END)
    with uproot.open(stream, array_cache=None) as file:
        metadata = TableMetadata.parse(file.get("daqmill"), name)
        schema = schema_from_text(file["daqmill_schema"])
        yield schema.empty_table()
        schema, events = with_columns(schema, columns), file[_container_name(metadata)]
        for start, stop in read_steps(events.num_entries, file_bytes):
            if isinstance(events, uproot.TTree):
                yield read_tree(events, metadata, schema, start, stop)
            else:
                yield read_rntuple(events, schema, start, stop)


def with_columns(schema: pa.Schema, columns: Sequence[str] | None) -> pa.Schema:
    """Return the part of a schema that is read for `columns`."""
    wanted = [field for field in schema if not columns or field.name in [*columns, "key"]]
    return pa.schema(wanted, schema.metadata)


def read_steps(entries: int, file_bytes: int) -> Iterator[tuple[int, int]]:
    """Yield the first entry and the end of each piece in which a file is read."""
    step = max(entries * _READ_BYTES // file_bytes, 1)
    for start in range(0, entries, step):
        yield start, min(start + step, entries)
