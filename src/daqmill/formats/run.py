"""The source `run`, which replays the events that an earlier run wrote."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import cached_property, partial
from pathlib import Path
from textwrap import shorten
from typing import Any

import awkward as ak
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from daqmill.data.metadata import TableMetadata
from daqmill.errors import ConfigError, RunError
from daqmill.formats.table.containers import MAX_LISTED_CHARACTERS, open_container
from daqmill.outputs.columns import AS_RECORDED, FLAG_LABELS, KIND_LABELS, names_to_bits, to_awkward
from daqmill.rows import Rows
from daqmill.runs import merging, reading, table_files
from daqmill.section import Name, absolute
from daqmill.sources import files
from daqmill.sources.ready import FRAGMENT_FIELDS, ReadySource, ready_rows
from daqmill.sources.source import Chunk, LikelyKeys, Reader

_PartReader = Callable[[], Iterator[pa.Table]]


def _file_reader(path: Path) -> _PartReader:
    if not (format := table_files.table_format(path)):
        raise ConfigError(f"{path}: not a Parquet, Arrow or ROOT file of a run")
    if contents := _foreign_contents(path):
        raise ConfigError(f"{path}: daqmill did not write this file; {contents}")
    return partial(table_files.read_table, format, path)


def _foreign_contents(path: Path) -> str | None:
    """What a file holds and how to read it, if another program wrote it. Raises ConfigError."""
    if (file := open_container(path, None)) is None:
        return None
    with closing(file):
        if file.writer:
            return 'read it with format = "podio"' if file.writer == "podio" else None
        columns = shorten(", ".join(file.schema.names), MAX_LISTED_CHARACTERS)
        return (
            f"it has a table with the columns {columns}; "
            'read hits from it with format = "table", or "compass" if CoMPASS wrote it'
        )


def stored_runs(directory: Path, url: str) -> list[Path]:
    """The run directories that a glob matches. There are none if `url` is a name that exists."""
    if absolute(url, directory).exists():
        return []
    return [path for path in files.matching(directory, url) if reading.is_run(path)]


def _all_of(parts: list[_PartReader]) -> Iterator[pa.Table]:
    for part in parts:
        yield from part()


class RunSource(ReadySource):
    """Replays the events that an earlier run wrote as Parquet, Arrow or ROOT."""

    url: str
    """A run directory, or some of its Parquet, Arrow or ROOT files. With a glob of run directories,
    each is [replayed by itself](../tasks/replay-with-a-new-calibration.md#replay-many-runs)."""
    output: Name | None = None
    """Which output of the run directory, if it has several."""
    verbatim: bool = False
    """Outputs get the recorded `entry`, `index`, `triggers` and parents, and not new ones."""

    @classmethod
    def likely_keys(cls, path: Path) -> Iterator[LikelyKeys]:
        with suppress(ConfigError):  # The source `table` says what is wrong with such a file.
            if path.is_dir() or not _foreign_contents(path):
                yield LikelyKeys()

    def input_files(self) -> list[Path]:
        directory = absolute(self.url, self._directory)
        if not directory.is_dir():
            return files.find(self._directory, self.url)
        series = reading.Run(directory).series(self.output)
        parts = {path: reading.part_of(path) for path in sorted(directory.iterdir())}
        return [path for path, part in parts.items() if part and part[0] in series]

    @cached_property
    def _parts_by_tap(self) -> list[list[_PartReader]]:
        directory = absolute(self.url, self._directory)
        if runs := stored_runs(self._directory, self.url):
            raise ConfigError(
                f"{self.url} is a glob of run directories; name one, such as {runs[0]}, or replay "
                "each of them with `daqmill run` or `daqmill.replay`"
            )
        if not directory.is_dir():
            by_tap = defaultdict(list)
            for path in files.find(self._directory, self.url):
                series, _ = reading.part_of(path) or ("", 0)
                by_tap[series.partition(".")[2]].append(_file_reader(path))
            return list(by_tap.values())
        if not reading.is_run(directory):
            raise ConfigError(
                f"{directory}: not a run directory like out/run-000001; name one, or files"
            )
        run = reading.Run(directory)
        name = run.output(self.output)
        if not run.table_format(name):
            format = run.outputs[name]["format"]
            raise ConfigError(f'{directory}: read the files of {name!r} with format = "{format}"')
        if not any(map(run.parts, run.series(name))):
            raise ConfigError(f"{directory}: has no file of output {name!r}")
        return [[partial(run.part, s, number) for number in run.parts(s)] for s in run.series(name)]

    @cached_property
    def _parts(self) -> list[_PartReader]:
        """The parts in order. The files of several taps interleave, so they count as one part."""
        if len(self._parts_by_tap) == 1:
            return self._parts_by_tap[0]
        return [lambda: merging.by_entry([*map(_all_of, self._parts_by_tap)])]

    @cached_property
    def _part_schemas(self) -> list[tuple[pa.Schema, TableMetadata]]:
        """The schema and the metadata of each part."""
        try:
            schemas = [next(part()).schema for parts in self._parts_by_tap for part in parts]
            return [(schema, TableMetadata.of(schema, self.url)) for schema in schemas]
        except RunError as error:
            raise ConfigError(str(error)) from None

    @cached_property
    def _empty_table(self) -> pa.Table:
        """A table with the columns of the first part, and no rows."""
        (schema, first), *rest = self._part_schemas
        if any(metadata != first for _, metadata in rest):
            raise ConfigError(f"{self.url}: names files of different runs or outputs")
        return schema.empty_table()

    def run_numbers(self) -> dict[int, str]:
        stated = [number for _, metadata in self._part_schemas for number in metadata.data_runs]
        return dict.fromkeys(stated or [self.recording.run], self.url)

    @cached_property
    def recording(self) -> TableMetadata:
        return TableMetadata.of(self._empty_table.schema, self.url)

    @property
    def triggered(self) -> bool:
        """Whether `collection` holds fragments. Each recorded source has a copy of this one."""
        if self.collection not in self.recording.collections:
            return False
        return bool(self.template().nested[self.collection].fields == FRAGMENT_FIELDS)  # type: ignore[index]

    def template(self) -> Rows:
        return self._no_rows

    @cached_property
    def _no_rows(self) -> Rows:
        return self._rows(self._empty_table)

    def open(self, position: Any = None) -> Reader:
        return _ReplayReader(self, *(position or (0, 0)))

    def _rows(self, table: pa.Table) -> Rows:
        metadata, names = self.recording, table.column_names
        collections = {
            name: ak.to_packed(to_awkward(table[name])) if name in names else ak.Array([])
            for name in metadata.collections
        }
        if self.verbatim:
            own = ["key", "kind", "missing", "flags", "tag", *metadata.collections]
            kept = {name: to_awkward(table[name]) for name in names if name not in own}
            collections[AS_RECORDED] = ak.to_packed(ak.zip(kept, depth_limit=1))
        return ready_rows(
            np.asarray(table["key"]),
            collections,
            len(metadata.sources),
            kind=np.asarray(pc.index_in(table["kind"], pa.array(KIND_LABELS))),
            flags=names_to_bits(table["flags"], FLAG_LABELS)[:, 0],
            missing=names_to_bits(table["missing"], list(metadata.sources)),
            tag=np.asarray(table["tag"]) if "tag" in names else 0,
        )


class _ReplayReader:
    """A reader of a recording. Its position is the number of a part, and a row in that part."""

    def __init__(self, source: RunSource, part: int, row: int) -> None:
        self._source, self._part, self._row = source, part, row
        self._tables: Iterator[pa.Table] | None = None
        self._table, self._end = source._empty_table, 0  # `_end` is the row after `_table`

    def read(self, size: int) -> Chunk:
        parts = self._source._parts
        while self._row >= self._end:
            if self._part == len(parts):
                return Chunk(self._source.template(), [self._part, 0], last=True, progress=1.0)
            self._tables = self._tables or parts[self._part]()
            if (table := next(self._tables, None)) is None:
                self._tables, self._part, self._row, self._end = None, self._part + 1, 0, 0
            else:
                self._table, self._end = table, self._end + len(table)
        count = max(size * len(self._table) // self._table.nbytes, 1)
        rows = self._table.slice(len(self._table) - (self._end - self._row), count)
        self._row += len(rows)
        progress = self._part / len(parts) if len(parts) > 1 else None
        return Chunk(self._source._rows(rows), [self._part, self._row], progress=progress)

    def close(self) -> None:
        self._tables = None
