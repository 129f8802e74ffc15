"""The time offsets of the channels in a table, as a sample of its sources' hits shows them."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from pathlib import Path

import numpy as np

from daqmill.config.schema import Config
from daqmill.data.kernel import I64
from daqmill.errors import ConfigError
from daqmill.formats.tpx3.columns import COLUMNS, column_shifts
from daqmill.launch.check.alignment import NEIGHBOURS, Shift
from daqmill.launch.check.samples import Sample
from daqmill.sources.channels.file import ChannelFile, offset_text, write_new_table
from daqmill.sources.channels.table import (
    UNLISTED,
    ChannelFinder,
    ChannelTable,
    channel_name,
    channels_in,
)
from daqmill.sources.source import Source

# A line names this many channels, so that it stays readable.
_NAMED_CHANNELS = 8


def has_pixels(source: Source) -> bool:
    """Whether the source's channels are the columns of Timepix3 chips."""
    return source.format == "tpx3" and source.field_bits("x") is not None


def key_fields(source: Source) -> list[str]:
    """The fields by which a new table for this source would go."""
    usual = ("chip", "x") if has_pixels(source) else ("board", "channel")
    return [name for name in usual if source.by_time and source.field_bits(name)]


class TableMeasurement:
    """One channel table, the hits of the sources that use it, and the offsets that they show.

    Without a file, the table lists the channels that have hits.
    """

    def __init__(self, config: Config, samples: Mapping[str, Sample]) -> None:
        self.sources, source = list(samples), config.sources[next(iter(samples))]
        self.path = path = source.channel_table
        self._label = ", ".join(samples)
        self._file = ChannelFile(path, source.template(), True) if path and path.exists() else None
        self.table = table = self._file.table if self._file else _new_table(source, samples)
        self.by_column = has_pixels(source) and set(table.channels) - {"chip"} == {"x"}
        self.shifts: dict[int, Shift] = {}  # by row of the table
        self.times: dict[str, I64] = {}  # by source: sorted, and with the table's present offsets
        self._hits: dict[str, Sample] = {}
        self._unlisted: list[str] = []
        index_of = {name: table.finder.find(sample.data) for name, sample in samples.items()}
        for name, sample in samples.items():
            index = index_of[name]
            lacking = channels_in(sample.data[index == UNLISTED], list(table.channels))
            self._unlisted += (
                channel_name(lacking, each) for each in zip(*lacking.values(), strict=True)
            )
            time, kept = (
                table.shifted(sample.key, index)[0],
                np.flatnonzero(table.is_enabled(index)),
            )
            kept = kept[np.argsort(time[kept], kind="stable")]
            self.times[name], index_of[name] = time[kept], index[kept]
            self._hits[name] = Sample(time[kept], sample.data.take(kept))
        self._index = np.concatenate(list(index_of.values()))
        users = np.sum(
            [np.bincount(i, minlength=len(table)) > 0 for i in index_of.values()], axis=0
        )
        self._has_hits = users > 0
        if users.max() > 1:
            raise ConfigError(
                f"{path}: several of the sources {self._label} have hits on "
                f"{table.name_of(users.argmax())}; to measure its offsets, give each its own table"
            )

    def times_by_channel(self) -> list[I64]:
        order = np.argsort(self._index, kind="stable")
        firsts = self._index[order].searchsorted(np.arange(1, len(self.table)))
        return np.split(np.concatenate(list(self.times.values()))[order], firsts)

    def measure_columns(self) -> None:
        """Find the shifts of a table that goes `by_column`."""
        x, chips = self.table.channels["x"], self.table.channels.get("chip")
        for hits in self._hits.values():
            for chip in [None] if chips is None else np.unique(hits.data["chip"]):
                own = np.full(len(hits.key), True) if chip is None else hits.data["chip"] == chip
                shifts = column_shifts(hits.key[own], hits.data[own])
                rows = np.flatnonzero((x < COLUMNS) & (chip is None or chips == chip))
                for row in rows[~np.isnan(shifts[x[rows]])].tolist():
                    self.shifts[row] = Shift(int(shifts[x[row]]), 0)

    @property
    def offsets(self) -> dict[int, int]:
        """The measured time offsets, by row."""
        present = self.table.time_offset
        return {row: int(present[row]) + each.picoseconds for row, each in self.shifts.items()}

    @property
    def finds_a_shift(self) -> bool:
        return any(each.picoseconds for each in self.shifts.values())

    def advice(self) -> Iterator[str]:
        lines = [*(self._column_lines() if self.by_column else self._channel_lines())]
        unmeasured = self.table.enabled.copy()
        unmeasured[list(self.shifts)] = False
        no_peak = (
            "too few clusters to measure"
            if self.by_column
            else f"no peak against other channels, within {NEIGHBOURS[-1]:,} hits either way, for"
        )
        for problem, rows in (no_peak, self._has_hits), ("no hits on", ~self._has_hits):
            names = [self.table.name_of(row) for row in np.flatnonzero(unmeasured & rows).tolist()]
            lines += [f"{problem} {_some_of(names)}"] * bool(names)
        lines += [f"the table does not list {_some_of(self._unlisted)}"] * bool(self._unlisted)
        return (f"{self._label}: {line}" for line in lines)

    def _channel_lines(self) -> Iterator[str]:
        for row, offset in self.offsets.items():
            shift = self.shifts[row]
            yield (
                f"{self.table.name_of(row)}: peak at {offset_text(-shift.picoseconds)} ns, from "
                f'{shift.pairs:,} pairs; set time_offset = "{offset_text(offset)} ns"'
            )

    def _column_lines(self) -> Iterator[str]:
        """A line for each run of neighbouring columns that need the same new offset."""
        x, offsets = self.table.channels["x"], self.offsets
        shifted = [row for row, shift in self.shifts.items() if shift.picoseconds]
        runs = groupby(enumerate(shifted), lambda each: (x[each[1]] - each[0], offsets[each[1]]))
        for (_, offset), run in runs:
            rows = [row for _, row in run]
            shift = self.shifts[rows[0]].picoseconds
            yield (
                f"{self.table.name_of(rows[0])}{f' to {x[rows[-1]]}' * (len(rows) > 1)}: "
                f"{abs(shift) / 1000:g} ns {'late' if shift < 0 else 'early'}; "
                f'set time_offset = "{offset_text(offset)} ns"'
            )
        if on_time := len(self.shifts) - len(shifted):
            yield f"{on_time:,} columns are in time with their neighbours"

    def write(self, path: Path) -> None:
        """Put the offsets into the table's file, or make a new table at `path`."""
        offsets = self.table.time_offset.copy()
        offsets[list(self.offsets)] = list(self.offsets.values())
        try:
            if self._file:
                self._file.write_offsets(self.offsets)
            else:
                write_new_table(path, self.table.channels, offsets)
        except OSError as error:
            raise ConfigError(f"{path}: {error.strerror}") from None


def _new_table(source: Source, samples: Mapping[str, Sample]) -> ChannelTable:
    """A table of the channels that have hits. A chip that has any gets all its columns."""
    fields, name = key_fields(source), next(iter(samples))
    if not fields:
        raise ConfigError(
            f"sources.{name}.channels: its hits have no field `channel`, so write "
            f"{source.channel_table} yourself, with a column for the field that names a channel"
        )
    seen = np.concatenate([sample.data[fields] for sample in samples.values()])
    channels = channels_in(seen, fields)
    if has_pixels(source):
        chips = np.unique(channels["chip"])
        channels = {"chip": chips.repeat(COLUMNS), "x": np.tile(np.arange(COLUMNS), len(chips))}
    count = len(channels[fields[0]])
    offsets, enabled = np.zeros(count, np.int64), np.ones(count, np.bool_)
    return ChannelTable(channels, ChannelFinder(channels), offsets, enabled, None)


def _some_of(names: list[str]) -> str:
    more = len(names[_NAMED_CHANNELS:])
    return ", ".join(names[:_NAMED_CHANNELS]) + f" and {more:,} more" * bool(more)
