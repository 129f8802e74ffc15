"""Outputs that are spooled as Arrow, and converted when a part is whole.

A spool is a series of frames, one for each slice: two little-endian uint64 (the size of what
follows, and its rows) and an Arrow IPC stream. Each has its own schema, since types may vary.
"""

import struct
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, BinaryIO, ClassVar

import pyarrow as pa

from daqmill.batch import Table
from daqmill.errors import ConfigError, RunError
from daqmill.outputs.columns import AS_RECORDED, OWN, About, conformed, joined, to_arrow, unified
from daqmill.outputs.parts import Encoder, FileOutput
from daqmill.outputs.sink import RunInfo
from daqmill.sources.files import read_at

if TYPE_CHECKING:
    from daqmill.config.schema import Config

GROUP_BYTES = 32 << 20
_FRAME = struct.Struct("<QQ")


class TableOutput(FileOutput):
    """A file format that holds any table."""

    suffix: ClassVar[str]

    def wanted(self, available: list[str], config: "Config") -> list[str]:
        wanted = super().wanted(available, config)
        if taken := [name for name in wanted if name in OWN]:
            raise ConfigError(f"{taken[0]!r} is a column of every table; rename that collection")
        return wanted

    def encoder(self, collections: list[str], run: RunInfo) -> Encoder:
        config = run.config
        sources = {name: source.collection_name for name, source in config.sources.items()}
        build, triggers = config.build, list(config.triggers)
        if AS_RECORDED in collections:
            collections = [name for name in collections if name != AS_RECORDED]
            source: Any = next(iter(config.sources.values()))
            triggers = source.recording.triggers
        about = About(
            run.number, build.by, self.level, build.timeslice, sources, triggers, collections
        )
        return _Spooler(self, about)

    @abstractmethod
    def write_file(self, path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
        """Write `tables`, of which there may be none. Raises TypeError if the format cannot."""

    @classmethod
    @abstractmethod
    def read_file(cls, path: Path, columns: Sequence[str] | None) -> Iterator[pa.Table]:
        """The tables that were written, one at a time; at least one, if need be an empty one."""


class _Pieces(list[Any]):
    """A file to Arrow's writer, which hands over its buffers instead of copying them."""

    closed = False
    write = list.append


class _Spooler(Encoder):
    def __init__(self, output: TableOutput, about: About) -> None:
        self.suffix, self._output, self._about = output.suffix, output, about
        self._schema: pa.Schema | None = None

    def encode(self, table: Table) -> Sequence[Any]:
        batch = to_arrow(table, self._about)
        if len(batch):
            self._check(unified(self._schema, batch.schema))
        pieces = _Pieces()
        with pa.ipc.new_stream(pieces, batch.schema) as writer:
            writer.write_batch(batch)
        return [_FRAME.pack(sum(map(len, pieces)), len(batch)), *pieces]

    def _check(self, schema: pa.Schema) -> None:
        """Fail on the first slice that the format cannot hold, and not hours later."""
        if schema != self._schema:
            with TemporaryDirectory() as folder:
                try:
                    self._output.write_file(Path(folder, "trial"), schema, ())
                except (TypeError, pa.ArrowException) as error:
                    raise RunError(
                        f"{self._output.format} cannot hold a collection: {error}"
                    ) from None
            self._schema = schema

    def convert(self, spool: Path, target: Path) -> None:
        with spool.open("rb") as file:
            size, schema = spool.stat().st_size, None
            for _, rows in _frames(file, size):
                if rows:
                    schema = unified(schema, pa.ipc.open_stream(file).schema)
            tables = read_spool(file, size)
            if schema is None:
                nothing = Table.of(pa.array([], pa.int64()).to_numpy(), len(self._about.sources))
                schema = next(tables, to_arrow(nothing, self._about)).schema
            self._output.write_file(target, schema, (conformed(t, schema) for t in tables if t))


def _frames(file: BinaryIO, size: int) -> Iterator[tuple[int, int]]:
    """The size and rows of each frame, with the file at its stream."""
    at = 0
    while at < size:
        file.seek(at)
        length, rows = _FRAME.unpack(file.read(_FRAME.size))
        yield length, rows
        at += _FRAME.size + length


def read_spool(file: BinaryIO, size: int) -> Iterator[pa.Table]:
    """The first `size` bytes of a spool, as tables of about GROUP_BYTES."""
    group, held = [], 0
    for length, _ in _frames(file, size):
        stream = pa.py_buffer(read_at(file.fileno(), file.tell(), length))
        group.append(pa.ipc.open_stream(stream).read_all())
        held += length
        if held >= GROUP_BYTES:
            yield joined(group)
            group, held = [], 0
    if group:
        yield joined(group)
