"""The CSV file of a channel table, which has a row for each channel."""

import re
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import awkward as ak
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from daqmill.data import arrays
from daqmill.data.kernel import F64, I64, Bool
from daqmill.disk.durable import write_whole
from daqmill.errors import ConfigError
from daqmill.rows import TRIGGER_KEY, Rows
from daqmill.sources.channels.table import ChannelFinder, ChannelTable, channel_name
from daqmill.spreadsheet.cells import matches
from daqmill.spreadsheet.columns import ColumnTypes
from daqmill.spreadsheet.sheet import Sheet
from daqmill.units import SECOND, picoseconds

# This holds a row for each of a million pixels, and is still read within seconds.
MAX_TABLE_MIB = 32
# An SEB holds rows back for as long as its offsets differ, and takes longer steps for jumps.
MAX_OFFSET_PICOSECONDS = SECOND
_ENABLED, _TIME_OFFSET = "enabled", "time_offset"
_OFFSET_COLUMN = re.compile(rf"{_TIME_OFFSET}(?:_(?:in_)?([pnuμm]?s))?")
_UNIT_OF_CELL = r"(?s)^(?P<number>[-+\d.,' ]*(?:[eE][-+]?\d+)?)(?P<unit>.*)$"
_ON, _OFF = r"(?i)^(yes|y|true|on|1([.,]0*)?)$", r"(?i)^(no|n|false|off|0([.,]0*)?)$"
_NOTE_COLUMN = re.compile(r"(note|comment|remark)s?")
# Such a column would become a field, although its author expects it to shift or switch the hits.
_LIKELY_MEANT = dict.fromkeys(("disabled", "active", "on", "off"), _ENABLED)
# A name that is this similar to that of a special column differs from it by a letter or two.
_TYPO_LIKENESS = 0.84
# Cells are read as float64, which holds every integer up to this one.
_MAX_EXACT_INTEGER = 2**53
_DECIMAL_ADVICE = "write one of the numbers with more or fewer than three decimals"


class ChannelFile:
    """The table in a file, for a source whose empty rows are `template`. Raises ConfigError."""

    def __init__(self, path: Path, template: Rows, by_time: bool) -> None:
        self._path, self._hit = path, template.data.dtype
        self._own_fields = [*(self._hit.names or ()), *getattr(template.nested, "fields", ())]
        self._types = ColumnTypes(None, _DECIMAL_ADVICE)  # It knows the offsets' decimal mark.
        integers = [name for name in self._hit.names or () if self._hit[name].kind in "iu"]
        if template.triggered or not integers:
            raise ConfigError("channels: a table needs hits with an integer field, like `channel`")

        def first_key(names: list[str]) -> str | None:
            return next((name for name in names if name in integers), None)

        try:
            usual = "channel" if "channel" in integers else integers[0]
            self._sheet = Sheet.read(path, MAX_TABLE_MIB, usual, first_key)
            names = self._sheet.columns.column_names
            self._keys = [name for name in names if name in integers]
            self._offset_column = next(filter(_OFFSET_COLUMN.fullmatch, names), None)
            self._check_names(by_time)
            self.table = self._parse()
        except FileNotFoundError:
            hint = "; write it, or have `daqmill check --offsets --write` make it" * by_time
            raise ConfigError(f"channels: there is no file {path}{hint}") from None
        except OSError as error:
            raise ConfigError(f"channels: {path}: {error.strerror}") from None
        except ValueError as error:
            raise ConfigError(f"channels: {path}: {error}") from None

    def write_offsets(self, offsets: Mapping[int, int]) -> None:
        """Give some rows new time offsets, in picoseconds. The old file stays beside the new."""
        in_title = self._offset_unit == "ns" or not self._offset_column
        in_title &= not self._offsets_have_units
        offsets = {**dict.fromkeys(np.flatnonzero(self._offset_is_blank).tolist(), 0), **offsets}
        cells = {
            row: offset_text(offset).replace(".", self._types.mark) + " ns" * (not in_title)
            for row, offset in offsets.items()
        }
        text = self._sheet.with_column(self._offset_column or f"{_TIME_OFFSET}_ns", cells)
        path = self._path.resolve()
        write_whole(path.with_name(f"{path.name}.old"), path.read_bytes())
        # Excel takes a file for UTF-8 only if it begins with the mark.
        write_whole(path, text.encode("ascii" if text.isascii() else "utf-8-sig"))

    @property
    def _field_columns(self) -> list[str]:
        special = (*self._keys, _ENABLED, self._offset_column)
        names = self._sheet.columns.column_names
        return [name for name in names if name not in special and not _NOTE_COLUMN.fullmatch(name)]

    @property
    def _offset_unit(self) -> str:
        """The unit that the header gives the time offsets, if any."""
        name = self._offset_column or _TIME_OFFSET
        found = _OFFSET_COLUMN.fullmatch(name)
        return (found and found[1]) or self._sheet.units.get(name, "")

    def _check_names(self, by_time: bool) -> None:
        if self._offset_column and not by_time:
            raise ValueError(f"{_TIME_OFFSET} applies only to a source that is built by its times")
        for name in self._field_columns:
            if name in (*self._own_fields, "time", "source", "key", TRIGGER_KEY):
                raise ValueError(f"the hits have a field {name!r} already; rename that column")
            alike = get_close_matches(name, [_ENABLED, _TIME_OFFSET], 1, _TYPO_LIKENESS)
            meant = _TIME_OFFSET if name.startswith(_TIME_OFFSET) else _LIKELY_MEANT.get(name)
            for special in [meant] if meant else alike:
                raise ValueError(
                    f"did you mean {special!r} for the column {name!r}? Only one column, of that "
                    "name, acts on the hits; if this one is to be a field, rename it"
                )

    def _parse(self) -> ChannelTable:
        sheet = self._sheet
        if not len(sheet.lines):
            raise ValueError("it lists no channel")
        text = {name: sheet.columns[name] for name in (*self._keys, *self._field_columns)}
        typed, units = self._typed(text)
        channels = {name: self._channel_numbers(name, typed) for name in self._keys}
        finder, enabled = ChannelFinder(channels), self._enabled()
        self._check_listed_once(channels)
        fields = {name: self._field(name, typed, enabled) for name in self._field_columns}
        fields = {name: values for name, values in fields.items() if values is not None}
        columns = ak.Array(arrays.records(**fields)) if fields else None
        return ChannelTable(
            channels, finder, self._offsets(typed, units, enabled), enabled, columns
        )

    def _typed(self, text: dict[str, Any]) -> tuple[pa.Table, list[str]]:
        """These columns and the time offsets with their types, and the unit in each offset."""
        lines, name = self._sheet.lines, self._offset_column
        if name is None:
            return self._types.convert(pa.table(text), lines, text_column=""), []
        parts = pc.extract_regex(self._sheet.columns[name], _UNIT_OF_CELL)
        numbers, units = (pc.utf8_trim_whitespace(pc.struct_field(parts, at)) for at in (0, 1))
        if not self._offsets_have_units:
            typed = self._types.convert(pa.table(text | {name: numbers}), lines, text_column="")
            return typed, units.to_pylist()
        # To a spreadsheet, a cell with a unit is text, so it keeps its own decimal mark.
        others = ColumnTypes(None, _DECIMAL_ADVICE).convert(pa.table(text), lines, text_column="")
        offsets = self._types.convert(pa.table({name: numbers}), lines, text_column="")
        return others.append_column(name, offsets[name]), units.to_pylist()

    @property
    def _offsets_have_units(self) -> bool:
        name = self._offset_column
        return bool(name and matches(self._sheet.columns[name], r"(?i)\d *\pL?s$").any())

    def _require(self, name: str, is_right: Bool, problem: str) -> None:
        if not is_right.all():
            raise self._sheet.cells(name).fault(is_right.argmin(), f"in column {name} {problem}")

    def _numbers(self, name: str, typed: pa.Table) -> F64:
        """A column of numbers, with NaN for cells that hold none."""
        is_text = typed[name].type != pa.float64()
        return np.full(len(typed), np.nan) if is_text else np.asarray(typed[name])

    def _channel_numbers(self, name: str, typed: pa.Table) -> I64:
        values, limits = self._numbers(name, typed), np.iinfo(self._hit[name])
        lowest, highest = max(limits.min, -_MAX_EXACT_INTEGER), min(limits.max, _MAX_EXACT_INTEGER)
        fits = _are_whole(values) & (lowest <= values) & (values <= highest)
        self._require(name, fits, f"is not a whole number from {lowest} to {highest}")
        return values.astype(np.int64)

    def _check_listed_once(self, channels: Mapping[str, I64]) -> None:
        order = np.lexsort(list(channels.values()))
        same = np.all([np.diff(values[order]) == 0 for values in channels.values()], axis=0)
        if same.any():
            first, second = order[same.argmax() :][:2]
            name = channel_name(channels, (values[first] for values in channels.values()))
            lines = self._sheet.lines
            raise ValueError(f"lines {lines[first]} and {lines[second]} both list {name}")

    def _enabled(self) -> Bool:
        if _ENABLED not in self._sheet.columns.column_names:
            return np.ones(len(self._sheet.lines), np.bool_)
        on, off = (matches(self._sheet.columns[_ENABLED], words) for words in (_ON, _OFF))
        self._require(_ENABLED, on | off, "is neither yes nor no")
        return on

    def _field(self, name: str, typed: pa.Table, enabled: Bool) -> Any:
        """The values of a column that becomes a field, or None if it is empty."""
        if typed[name].type != pa.float64():
            return ak.to_layout(typed[name].to_pylist())
        values = self._numbers(name, typed)
        if not matches(self._sheet.columns[name], ".").any():
            return None
        self._require(
            name,
            np.isfinite(values) | ~enabled,
            "is no number; fill it in, or switch the channel off",
        )
        values = np.where(np.isnan(values), 0, values)
        return values.astype(np.int64) if _are_whole(values).all() else values

    def _offsets(self, typed: pa.Table, cell_units: list[str], enabled: Bool) -> I64:
        """A column that is empty from top to bottom stands for offsets that are not known yet."""
        name = self._offset_column
        if name is None or self._offset_is_blank.all():
            return np.zeros(len(typed), np.int64)
        values = self._numbers(name, typed)
        self._require(name, ~(np.isnan(values) & enabled), 'is not a time like "-12.5 ns"')
        values = np.where(np.isnan(values), 0, values)
        units = np.array([unit or self._offset_unit for unit in cell_units])
        problem = f'has no unit; write it like "-12.5 ns", or call the column "{_TIME_OFFSET} (ns)"'
        self._require(name, (units != "") | (values == 0), problem)
        for unit in np.unique(units[values != 0]).tolist():
            try:
                values[units == unit] *= picoseconds(f"1 {unit}")
            except ValueError:
                self._require(name, units != unit, f"is in {unit!r}, which is not a time like ns")
        problem = "is over the limit of 1 s; shift the whole source with its `offset`"
        self._require(name, np.abs(values) <= MAX_OFFSET_PICOSECONDS, problem)
        return np.rint(values).astype(np.int64)

    @property
    def _offset_is_blank(self) -> Bool:
        """For each row, whether it has no cell with a time offset."""
        if self._offset_column is None:
            return np.ones(len(self._sheet.lines), np.bool_)
        return ~matches(self._sheet.columns[self._offset_column], ".")


def write_new_table(path: Path, channels: Mapping[str, I64], offsets: I64) -> None:
    """Write a table that has only these channels and their time offsets, in picoseconds."""
    rows = zip(
        *(values.tolist() for values in channels.values()),
        map(offset_text, offsets.tolist()),
        strict=True,
    )
    lines = [(*channels, f"{_TIME_OFFSET} (ns)"), *rows]
    with path.open("x", encoding="ascii") as file:
        file.writelines(",".join(map(str, line)) + "\n" for line in lines)


def column_values(path: Path, name: str) -> set[int | str]:
    """The integers or words in a column of a table. Raises OSError or ValueError.

    Unlike a ChannelFile, this needs nothing of the source's data, which only its SEB may see.
    """

    def first_column(names: list[str]) -> str | None:
        return next(filter(None, names)) if name in names else None

    sheet = Sheet.read(path, MAX_TABLE_MIB, name, first_column)
    types = ColumnTypes(None, _DECIMAL_ADVICE)
    column = types.convert(sheet.columns.select([name]), sheet.lines, text_column="")[name]
    if column.type != pa.float64():
        return set(column.to_pylist()) - {""}
    numbers = np.asarray(column)
    if not _are_whole(numbers := numbers[~np.isnan(numbers)]).all():
        raise ValueError(f"its column {name} has numbers that are not whole")
    return set(numbers.astype(np.int64).tolist())


def offset_text(offset_picoseconds: int) -> str:
    """A time offset in nanoseconds. With three decimals, it could be taken for thousands."""
    return f"{offset_picoseconds / 1000:z.2f}"


def _are_whole(values: F64) -> Bool:
    whole: Bool = (values == np.rint(values)) & (np.abs(values) <= _MAX_EXACT_INTEGER)
    return whole
