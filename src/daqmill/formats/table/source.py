"""The source `table`, which reads hits that another program has decoded."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from textwrap import shorten
from typing import Annotated, Any, Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import model_validator

from daqmill.errors import ConfigError, RunError, suggest
from daqmill.formats.table.columns import (
    KEY_NAMES,
    hit_rows,
    number_type,
    numbers,
    scaled,
    stated_tick,
)
from daqmill.formats.table.containers import MAX_LISTED_CHARACTERS, Container, open_container
from daqmill.formats.table.reader import DecodedTable, TableFile, TableReader
from daqmill.formats.table.text import CsvTable
from daqmill.outputs.schemas import is_list
from daqmill.rows import END, Rows
from daqmill.section import Listed
from daqmill.sources import files
from daqmill.sources.dated import DatedSource
from daqmill.sources.file_kinds import container_of
from daqmill.sources.source import LikelyKeys, Reader, source_of
from daqmill.spreadsheet.header import column_name
from daqmill.units import time_text

# The header of a CSV file lies within so many bytes.
_TITLE_BYTES = 4096
# The median of so many first times is a sound one, even if one or two of them are wild.
_FIRST_TIMES = 5
_OUT_OF_REACH = "a key is absent, or beyond the 100 days that keys reach"
_ABSENT = "a whole number is absent in the column {}; to read that as NaN, list it in `floats`"


class TableSource(DatedSource):
    """This source reads a table with one row for each hit from CSV, Parquet, Arrow, ROOT or HDF5
    files. When building by time, `tick` is required unless the column of times states its unit."""

    url: str
    """A file or a glob. All files must have the same columns."""
    column: str | None = None
    """The column of times, or of trigger numbers when building by number. The default is the one
    with a usual name, such as `time`, `timestamp`, `number` or `event`."""
    fields: Annotated[tuple[str, ...], Listed] | None = None
    """The other columns to read. The default is all that hold numbers or lists of numbers."""
    floats: Annotated[tuple[str, ...], Listed] = ()
    """Columns that are read as floating-point numbers although they begin with whole numbers. An
    absent value is then NaN."""
    table: str | None = None
    """The name of the ROOT tree, or of the HDF5 dataset or group, if the file has several."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark of a CSV file, if its first rows do not show it."""

    @classmethod
    def likely_keys(cls, path: Path) -> Iterator[LikelyKeys]:
        if path.is_dir():
            return
        head = files.head(path, _TITLE_BYTES).data
        if not container_of(head) and b"TIMETAG" in head.tobytes().replace(b"\0", b""):
            return  # That is a CSV file of CoMPASS, whose flags must not go unread.
        errors = []
        for by in KEY_NAMES:
            source = source_of(cls, "table", path, by)
            try:
                with closing(source.open_file(path)) as file:
                    if isinstance(file, Container) and file.writer:
                        return
                    key = source.key_column(path, file.schema)
            except ConfigError as error:
                errors.append(error)
                continue
            if by == "number" or stated_tick(key):
                yield LikelyKeys(by=by)
            else:
                tick = "1 ns" if pa.types.is_floating(key.type) else "1 ps"
                doubt = f"{key.name} states no unit, so a run needs its `tick`"
                yield LikelyKeys(by=by, doubt=doubt, guesses={"tick": tick})
            return
        raise errors[0]

    @model_validator(mode="after")
    def _has_tick_where_needed(self) -> Self:
        """A run's settings depend on the tick in these cases, before any file is read."""
        if self.by_time and "tick" not in self.model_fields_set and (self.bits < 64 or self.epoch):
            needing = "`epoch`" if self.epoch else "a counter that wraps"
            raise ValueError(f"tick: is missing, and {needing} needs it")
        return self

    @property
    def raw_key_picoseconds(self) -> Fraction:
        """The reader scales the times, as they may have fractions, unless their counter wraps."""
        return self.tick if self.bits < 64 else Fraction(1)

    @property
    def counts_from(self) -> None:
        return None

    def input_files(self) -> list[Path]:
        return files.find(self._directory, self.url)

    def open_file(self, path: Path) -> TableFile:
        if container := open_container(path, self.table):
            return container
        floats = set(map(column_name, self.floats))
        return CsvTable(path, self.column or self._by, self._choose_key, self.decimal, floats)

    def _key_candidates(self, names: list[str]) -> list[str]:
        if (wanted := column_name(self.column or self._by)) in names:
            return [wanted]
        return [] if self.column else list(filter(KEY_NAMES[self._by].fullmatch, names))

    def _choose_key(self, names: list[str]) -> str | None:
        return next(iter(self._key_candidates(names)), None)

    def key_column(self, path: Path, schema: pa.Schema) -> pa.Field:
        """The column of keys. Raises ConfigError."""
        names = [column_name(title) for title in schema.names]
        if len(found := self._key_candidates(names)) != 1:
            wanted = self.column or self._by
            raise ConfigError(
                f"{path}: its table has {'more than one' if found else 'no'} column for "
                f"{wanted!r}; name the column of keys with `column`, in a source with "
                'format = "table": '
                f"{shorten(suggest(wanted, found or names), MAX_LISTED_CHARACTERS)}"
            )
        key = schema[names.index(found[0])]
        if is_list(key.type) or number_type(key.type) is None:
            raise ConfigError(
                f"{path}: {key.name} is not one number in each row; "
                "the table needs a row for each hit"
            )
        return key

    @cached_property
    def _decoder(self) -> "_HitDecoder":
        # A file without rows says nothing of the types of its columns, and may lack its header.
        schemas, without_rows = dict[Path, pa.Schema](), dict[Path, pa.Schema]()
        for path in files.with_content(self.input_files()):
            with closing(self.open_file(path)) as file:
                if isinstance(file, Container) and file.writer:
                    format = "run" if file.writer == "daqmill" else file.writer
                    raise ConfigError(f'{path}: holds whole events; set format = "{format}"')
                (schemas if file.has_rows else without_rows)[path] = file.schema
        schemas = schemas or without_rows
        (first, schema), types = next(iter(schemas.items())), dict[str, np.dtype[Any]]()
        columns, tick = self.columns(first, schema), self._tick_of(first, schema)
        shape = {name: is_list(column.type) for name, column in columns.items()}
        floats = self._known_names("floats", first, schema)
        for path, other in schemas.items():
            theirs = self.columns(path, other)
            if {name: is_list(column.type) for name, column in theirs.items()} != shape:
                raise ConfigError(
                    f"{path}: has the columns {', '.join(theirs)}, but {first.name} has "
                    f"{', '.join(columns)}; choose those that they share with `fields`"
                )
            if self._tick_of(path, other) != tick:
                raise ConfigError(f"{path}: its times have another unit than those of {first.name}")
            for name, column in theirs.items():
                dtype = (
                    np.float64 if column_name(column.name) in floats else number_type(column.type)
                )
                types[name] = np.result_type(dtype, types.get(name, dtype))
        if self.by_time:
            self._check_reach(first, columns[self._by], tick)
        read = {column.name for column in columns.values()}
        unread = [title for title in schema.names if title not in read and self.fields is None]
        notes = [f"these columns hold no numbers, and are not read: {', '.join(unread)}"]
        empty = pa.schema({name: column.type for name, column in columns.items()}).empty_table()
        return _HitDecoder(
            self, list(schemas), self._by, types, tick, tuple(notes * bool(unread)), empty
        )

    def _check_reach(self, path: Path, key: pa.Field, tick: Fraction) -> None:
        """Refuse times that keys do not reach, since the run would set every row aside."""
        try:
            with closing(self.open_file(path)) as file:
                table = file.read([key.name], None, _TITLE_BYTES).table[:_FIRST_TIMES]
        except RunError as error:
            raise ConfigError(str(error)) from None
        times = numbers(table[0], np.dtype(np.float64)) if len(table) else np.empty(0)
        times = times[np.isfinite(times)]
        stamp = int(np.median(times)) if len(times) else None
        if self.epoch:
            self.check_dates(str(path), self.epoch, stamp)
        elif stamp and abs(stamp) * tick > END:
            raise ConfigError(
                f"{path}: {key.name} is beyond the 100 days that keys reach; give its unit as "
                '`tick` in a source with format = "table", and for Unix times also '
                "epoch = 1970-01-01"
            )

    def _known_names(self, key: str, path: Path, schema: pa.Schema) -> list[str]:
        """The names of the columns that the source's `key` lists."""
        known = [column_name(each.name) for each in schema if number_type(each.type) is not None]
        names = [column_name(title) for title in getattr(self, key) or ()]
        for name in (name for name in names if name not in known):
            raise ConfigError(
                f"{key}: {path} has no numbers called {name!r}; {suggest(name, known)}"
            )
        return names

    def columns(self, path: Path, schema: pa.Schema) -> dict[str, pa.Field]:
        """The columns to read, by the names of their fields. The first one holds the keys."""
        key, wanted = self.key_column(path, schema), self._known_names("fields", path, schema)
        found = {self._by: key}
        for column in schema:
            name = column_name(column.name)
            is_wanted = name and (self.fields is None or name in wanted)
            if column.name != key.name and is_wanted and number_type(column.type) is not None:
                name = f"table_{name}" if name in ("source", self._by) else name
                if found.setdefault(name, column) is not column:
                    raise ConfigError(f"{path}: two columns are named {name!r}; rename one")
        return found

    def _tick_of(self, path: Path, schema: pa.Schema) -> Fraction:
        """What the reader multiplies the keys by."""
        if not self.by_time:
            return Fraction(1)
        key = self.key_column(path, schema)
        stated, given = stated_tick(key), self.tick if "tick" in self.model_fields_set else None
        if stated and given and stated != given:
            raise ConfigError(f"tick: {path} gives {key.name} in units of {time_text(stated)}")
        if (tick := stated or given) is None:
            raise ConfigError(
                f'tick: is missing; give the unit of {key.name} in {path}, like "1 ns" or "125 MHz"'
            )
        return tick / self.raw_key_picoseconds

    def template(self) -> Rows:
        return self._decoder.decode(self._decoder.empty, None).rows

    def open(self, position: Any = None) -> Reader:
        return TableReader(self._decoder.paths, self._decoder, self.template(), position)


@dataclass(frozen=True)
class _HitDecoder:
    """The columns that all files of a source share, and their conversion to hits."""

    source: TableSource
    paths: list[Path]  # the files that have rows
    key: str
    types: dict[str, np.dtype[Any]]  # by name, also that of the key
    tick: Fraction
    notes: tuple[str, ...]
    empty: pa.Table

    def open_file(self, path: Path) -> TableFile:
        return self.source.open_file(path)

    def titles(self, path: Path, schema: pa.Schema) -> dict[str, str]:
        return {name: column.name for name, column in self.source.columns(path, schema).items()}

    def decode(self, table: pa.Table, state: Any) -> DecodedTable:
        column = table[self.key]
        ticks = numbers(column, number_type(column.type) or self.types[self.key])
        if removed := self.source.ticks_removed:
            ticks = ticks.astype(np.float64 if ticks.dtype.kind == "f" else np.int64) - removed
        key, unfit = scaled(ticks, self.tick)
        bad = {_OUT_OF_REACH: unfit | np.asarray(column.is_null()) if column.null_count else unfit}
        if not self.source.by_time and ticks.dtype.kind == "f":
            bad["a trigger number is not a whole number"] = (key != ticks) & ~bad[_OUT_OF_REACH]
        fields = {name: dtype for name, dtype in self.types.items() if name != self.key}
        for name in (n for n, dtype in fields.items() if table[n].null_count and dtype.kind != "f"):
            if not is_list(table[name].type):
                bad[_ABSENT.format(name)] = np.asarray(table[name].is_null())
        if (unsound := np.logical_or.reduce(list(bad.values()))).any():
            key, table = key[~unsound], table.filter(~unsound)
        return DecodedTable(hit_rows(key, table, fields), None, bad, self.notes)
