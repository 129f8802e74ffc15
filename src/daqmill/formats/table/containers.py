"""Tables in Parquet, Arrow, ROOT and HDF5 files, which their own libraries read in blocks."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import awkward as ak
import numpy as np
import pyarrow as pa

from daqmill.errors import ConfigError, first_line, suggest
from daqmill.formats.table.reader import TablePiece
from daqmill.outputs.columns import collection_to_arrow
from daqmill.sources import files
from daqmill.sources.file_kinds import MAGIC_BYTES, container_of
from daqmill.sources.source import Damage

# A block of this size makes the cost of a call to a library negligible, and needs little memory.
_BLOCK_BYTES = 16 << 20
# Each of ROOT's TArray classes stores its length in 4 bytes, and then values of these types.
_TARRAY_TYPES = {"TArrayC": "i1", "TArrayS": ">i2", "TArrayI": ">i4", "TArrayF": ">f4"}
_TARRAY_TYPES |= {"TArrayD": ">f8", "TArrayL64": ">i8"}
_TARRAY_HEADER_BYTES = 4
# A table may have hundreds of columns, and a message lists only two lines of them.
MAX_LISTED_CHARACTERS = 200


class Container(ABC):
    """A file of blocks of rows that can be read alone, so that damage loses only its own block.

    A position is the number of a block and a row in that block.
    """

    schema: pa.Schema
    blocks: int
    name = ""  # that of the table, in a file that can hold several
    writer = ""  # "daqmill" or "podio" if that wrote the file, whose rows are then whole events

    def __init__(self, path: Path, table: str | None) -> None:
        self._path, self._stack = path, ExitStack()
        self._tables: Iterator[pa.Table] | None = None
        self._table, self._end = pa.table({}), 0  # `_end` is the row after `_table`
        try:
            self._open(table)
        except Exception as error:  # The libraries raise many types of error for bad bytes.
            self.close()
            problem = f"cannot be read: {first_line(error)}"
            raise ConfigError(
                f"{path}: {error if isinstance(error, ConfigError) else problem}"
            ) from None

    @property
    def has_rows(self) -> bool:
        return self.blocks > 0

    @abstractmethod
    def _open(self, table: str | None) -> None:
        """Set `schema` and `blocks`."""

    @abstractmethod
    def _read_block(self, block: int, titles: list[str]) -> Iterator[pa.Table]: ...

    def read(self, titles: Sequence[str], position: Any, size: int) -> TablePiece:
        (block, row), damage = position or (0, 0), list[Damage]()
        while row >= self._end and block < self.blocks and not damage:
            try:
                self._tables = self._tables or self._read_block(block, list(titles))
                table = next(self._tables, None)
            except Exception as error:  # The libraries raise many types of error for bad bytes.
                detail = f"block {block} cannot be read from its row {row} on: {first_line(error)}"
                table, damage = None, [Damage(f"{self._path}: {detail}", b"")]
            if table is None:
                self._tables, block, row, self._end = None, block + 1, 0, 0
            else:
                self._table, self._end = table.select(titles), self._end + len(table)
        rows = self._table.slice(0, 0)
        if row < self._end:
            count = max(size * len(self._table) // max(self._table.nbytes, 1), 1)
            rows = self._table.slice(len(self._table) - (self._end - row), count)
        following = [block, row + len(rows)] if block < self.blocks else None
        return TablePiece(rows, following, block / max(self.blocks, 1), tuple(damage))

    def close(self) -> None:
        self._tables = None
        self._stack.close()

    def _choose(self, table: str | None, names: list[str], what: str, others: str) -> str:
        """The table to read: the one that the user has named, or else the file's only one."""
        if not names:
            raise ConfigError(f"holds no {what}, but {others or 'nothing'}; name a file of hits")
        if table is None and len(names) == 1:
            return names[0]
        if table is None or table.strip("/") not in names:
            problem = f"has no {what} {table!r}" if table else f"has more than one {what}"
            raise ConfigError(f"{problem}; name one with `table`: {suggest(table or '', names)}")
        return table.strip("/")


class ParquetTable(Container):
    """A Parquet file, whose blocks are its row groups."""

    def _open(self, table: str | None) -> None:
        from pyarrow import parquet

        self._file = self._stack.enter_context(parquet.ParquetFile(self._path))
        self.schema, self.blocks = self._file.schema_arrow, self._file.num_row_groups
        self.writer = "daqmill" if b"daqmill" in (self.schema.metadata or {}) else ""

    def _read_block(self, block: int, titles: list[str]) -> Iterator[pa.Table]:
        group = self._file.metadata.row_group(block)
        values = sum(group.column(at).num_values for at in range(group.num_columns))
        rows = max(_BLOCK_BYTES // 8 * group.num_rows // max(values, 1), 1)
        return map(pa.table, self._file.iter_batches(rows, [block], titles, use_threads=False))


class ArrowTable(Container):
    """An Arrow or Feather file, whose blocks are its record batches."""

    def _open(self, table: str | None) -> None:
        self._file = pa.ipc.open_file(self._stack.enter_context(pa.memory_map(str(self._path))))
        self.schema, self.blocks = self._file.schema, self._file.num_record_batches
        self.writer = "daqmill" if b"daqmill" in (self.schema.metadata or {}) else ""

    def _read_block(self, block: int, titles: list[str]) -> Iterator[pa.Table]:
        yield pa.table(self._file.get_batch(block))


class ArrowStreamTable(Container):
    """A file in Arrow's stream format. It has no index, and so is one block."""

    def _open(self, table: str | None) -> None:
        self._file = pa.ipc.open_stream(self._stack.enter_context(pa.memory_map(str(self._path))))
        self.schema, self.blocks = self._file.schema, 1

    def _read_block(self, block: int, titles: list[str]) -> Iterator[pa.Table]:
        return map(pa.table, self._file)


class _IndexedContainer(Container):
    """A file whose library reads any range of rows of a column."""

    def _divide(self, titles: list[str], rows: int, size: int) -> None:
        """Set `schema`, and `blocks` for a table of so many rows and bytes."""
        self._rows, self._step = rows, max(rows * _BLOCK_BYTES // max(size, 1), 1)
        self.blocks = -(-rows // self._step)
        self.schema = pa.schema((title, self._column(title, 0, 0).type) for title in titles)

    @abstractmethod
    def _column(self, title: str, start: int, stop: int) -> pa.Array:
        """These rows of a column. One that does not hold numbers may be given as nulls."""

    def _read_block(self, block: int, titles: list[str]) -> Iterator[pa.Table]:
        start, stop = block * self._step, min((block + 1) * self._step, self._rows)
        yield pa.table({title: self._column(title, start, stop) for title in titles})


class RootTable(_IndexedContainer):
    """A TTree or an RNTuple."""

    def _open(self, table: str | None) -> None:
        import uproot

        stream = self._stack.enter_context(self._path.open("rb"))
        file = self._stack.enter_context(uproot.open(stream, array_cache=None))
        classes = file.classnames(cycle=False)
        self.writer = "daqmill" if "daqmill" in classes else "podio" * ("podio_metadata" in classes)
        if self.writer:
            self.schema, self.blocks = pa.schema([]), 0
            return
        trees = [
            n for n, c in classes.items() if c.endswith(("TTree", "Ntuple", "NtupleD", "NTuple"))
        ]
        others = ", ".join(f"{count} {name}" for name, count in Counter(classes.values()).items())
        self.name = self._choose(table, trees, "ROOT tree", others)
        self._tree = tree = file[self.name]
        size = self._path.stat().st_size
        if isinstance(tree, uproot.TTree):
            size = tree.member("fTotBytes") or size
        self._divide(tree.keys(recursive=False), tree.num_entries, size)

    def _column(self, title: str, start: int, stop: int) -> pa.Array:
        import uproot

        branch, options = self._tree[title], {}
        if branch.typename in _TARRAY_TYPES:  # uproot would make a Python object for each entry.
            values = uproot.AsDtype(_TARRAY_TYPES[branch.typename])
            options["interpretation"] = uproot.AsJagged(values, _TARRAY_HEADER_BYTES)
        elif isinstance(branch, uproot.TBranch) and not isinstance(
            branch.interpretation, uproot.AsDtype | uproot.AsJagged
        ):
            return pa.nulls(stop - start)
        return collection_to_arrow(branch.array(entry_start=start, entry_stop=stop, **options))


class Hdf5Table(_IndexedContainer):
    """A dataset of records, or a group that has a dataset for each column."""

    def _open(self, table: str | None) -> None:
        try:
            import h5py
        except ImportError:
            raise ConfigError("reading HDF5 needs h5py; run: pip install 'daqmill[hdf5]'") from None
        file, tables = self._stack.enter_context(h5py.File(self._path)), dict[str, Any]()

        def note(name: str, item: Any) -> None:
            if isinstance(item, h5py.Dataset) and item.ndim == 1 and item.dtype.names:
                tables[name] = item
            elif isinstance(item, h5py.Dataset) and item.ndim:
                group, _, title = name.rpartition("/")
                tables.setdefault(group, {})[title] = item

        file.visititems(note)
        self.name = self._choose(table, list(tables), "HDF5 table", "")
        self._found = found = tables[self.name]
        self._records: tuple[slice | None, Any] = None, None
        if not isinstance(found, dict):
            self._divide(list(found.dtype.names), len(found), found.nbytes)
            return
        lengths = {title: len(dataset) for title, dataset in found.items()}
        if len(set(lengths.values())) > 1:
            listed = ", ".join(f"{title} has {length:,}" for title, length in lengths.items())
            raise ConfigError(f"the datasets of a table must have as many rows, but {listed}")
        self._divide(list(found), max(lengths.values()), sum(d.nbytes for d in found.values()))

    def _column(self, title: str, start: int, stop: int) -> pa.Array:
        rows = slice(start, stop)
        if not isinstance(self._found, dict) and self._records[0] != rows:
            self._records = rows, self._found[rows]
        is_group = isinstance(self._found, dict)
        values = self._found[title][rows] if is_group else self._records[1][title]
        if values.dtype.kind not in "biuf":
            return pa.nulls(stop - start)
        native = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
        return collection_to_arrow(ak.Array(native))


# The names are those of `container_of`.
_CONTAINERS: dict[str, type[Container]] = {
    "Parquet": ParquetTable,
    "Arrow": ArrowTable,
    "Arrow stream": ArrowStreamTable,
    "ROOT": RootTable,
    "HDF5": Hdf5Table,
}
# Such a file is no text, even if its first bytes are damaged.
_CONTAINER_BY_SUFFIX = {".parquet": "Parquet", ".arrow": "Arrow", ".root": "ROOT", ".h5": "HDF5"}


def open_container(path: Path, table: str | None) -> Container | None:
    """The table in a file, or None if the file is of none of these formats. Raises ConfigError."""
    name = container_of(files.head(path, MAGIC_BYTES).data)
    name = name or _CONTAINER_BY_SUFFIX.get(path.suffix.lower())
    return _CONTAINERS[name](path, table) if name else None
