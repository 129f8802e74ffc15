"""The reader that turns table files of any format into chunks of rows, and its contracts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa

from daqmill.data.kernel import Bool
from daqmill.errors import ConfigError, RunError
from daqmill.rows import Rows
from daqmill.sources.source import Chunk, Damage


@dataclass(frozen=True)
class TablePiece:
    """Some rows of a file, with the columns that were asked for."""

    table: pa.Table
    position: Any  # JSON, from which the next piece is read; None after the last one
    progress: float  # the share of the file that has been read
    damage: tuple[Damage, ...] = ()


class TableFile(Protocol):
    """An open file that holds a table. Opening it raises ConfigError."""

    @property
    def schema(self) -> pa.Schema:
        """All columns, under the titles that the file gives them."""

    @property
    def has_rows(self) -> bool: ...

    def read(self, titles: Sequence[str], position: Any, size: int) -> TablePiece:
        """About `size` bytes from `position`, which is None at the start of the file.

        The same arguments always give the same piece. Raises RunError.
        """

    def close(self) -> None: ...


@dataclass(frozen=True)
class DecodedTable:
    """What a source made of a piece of a table."""

    rows: Rows
    state: Any = None  # a small JSON value, which the next call gets
    bad: Mapping[str, Bool] = field(default_factory=dict)  # by reason, the rows to set aside
    notes: tuple[str, ...] = ()
    resets: tuple[int, ...] = ()


class TableDecoder(Protocol):
    """A source, as a reader of tables sees it."""

    def open_file(self, path: Path) -> TableFile: ...

    def titles(self, path: Path, schema: pa.Schema) -> dict[str, str]:
        """The titles of the columns to read, by the names under which `decode` gets them."""

    def decode(self, table: pa.Table, state: Any) -> DecodedTable: ...


class TableReader:
    """A reader of several table files, one after another.

    Its position is the number of a file, the position in that file, and the decoder's state.
    """

    def __init__(self, paths: list[Path], decoder: TableDecoder, empty: Rows, position: Any):
        self._paths, self._decoder, self._empty = paths, decoder, empty
        self._position = position or [0, None, None]
        self._file: TableFile | None = None
        self._titles: dict[str, str] = {}

    def read(self, size: int) -> Chunk:
        index, within, state = self._position
        if index == len(self._paths):
            return Chunk(self._empty, self._position, last=True, progress=1.0)
        path = self._paths[index]
        try:
            if self._file is None:
                self._file = self._decoder.open_file(path)
                self._titles = self._decoder.titles(path, self._file.schema)
        except ConfigError as error:
            raise RunError(str(error)) from None
        piece = self._file.read(list(self._titles.values()), within, size)
        decoded = DecodedTable(self._empty, state)
        if len(piece.table):
            decoded = self._decoder.decode(piece.table.rename_columns(list(self._titles)), state)
        damage = [
            Damage(f"{path}: {reason}", _as_stream(piece.table.filter(bad)))
            for reason, bad in decoded.bad.items()
            if bad.any()
        ]
        self._position = [index + (piece.position is None), piece.position, decoded.state]
        if piece.position is None:
            self.close()
        return Chunk(
            decoded.rows if len(decoded.rows) else self._empty,
            self._position,
            last=self._position[0] == len(self._paths),
            progress=(index + piece.progress) / len(self._paths),
            damage=(*piece.damage, *damage),
            notes=decoded.notes,
            resets=decoded.resets,
        )

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None


def _as_stream(table: pa.Table) -> bytes:
    """Rows as bytes that `pyarrow.ipc.open_stream` reads."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())
