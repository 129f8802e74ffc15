"""Measures how far the keys of each source, and of each channel, lie from those of the first."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain, count
from pathlib import Path

import numpy as np

from daqmill.config.schema import Config
from daqmill.data.kernel import I64
from daqmill.errors import ConfigError
from daqmill.launch.check.alignment import MAX_CHANNELS, Shift, align
from daqmill.launch.check.channel_offsets import TableMeasurement, has_pixels, key_fields
from daqmill.launch.check.peaks import PeakSearch, peak
from daqmill.launch.check.samples import Sample, read_samples
from daqmill.sources.channels.file import MAX_OFFSET_PICOSECONDS

# So many rows of each source show even a weak peak, and are searched within seconds. The sources
# whose channels are measured share the second number, if that gives each of them more.
_SAMPLE_ROWS, _CHANNEL_SAMPLE_ROWS = 500_000, 2_000_000
# Time stamps may go in larger steps than their unit. A step above this is rather a pulser's period.
_MAX_STEP_PICOSECONDS = 25_000


def offset_advice(config: Config, write: bool = False) -> list[str]:
    """A line for each source but the first, and for each channel of a source that has a table.

    It reads the start of each source, and live ones for 5 s. With `write`, the channels' offsets
    go into their tables.
    """
    groups = _sources_by_table(config)
    if write and not any(isinstance(table, Path) for table in groups):
        raise ConfigError('--write needs a table; set channels = "map.csv" in a source with times')
    measured = [name for names in groups.values() for name in names]
    rows = max(_SAMPLE_ROWS, _CHANNEL_SAMPLE_ROWS // max(len(measured), 1))
    samples = read_samples(
        config, {n: rows if n in measured else _SAMPLE_ROWS for n in config.sources}
    )
    tables = [
        TableMeasurement(config, {name: samples[name] for name in names})
        for names in groups.values()
        if any(len(samples[name].key) for name in names)
    ]
    keys = {name: sample.key for name, sample in samples.items()}
    keys |= {name: times for table in tables for name, times in table.times.items()}
    for table in (table for table in tables if table.by_column):
        table.measure_columns()
    step, by_channel = _time_step(config, samples), [t for t in tables if not t.by_column]
    shifts = _align_channels(config, by_channel, keys, step) if by_channel else None
    lines = [f"{name}: no data" for name in measured if not len(samples[name].key)]
    settled = {name for table in by_channel for name in table.sources}
    lines += _source_lines(config, samples, keys, settled, shifts, step)
    for table in tables:
        lines += table.advice()
    for table in tables:
        lines += _written(table) if write and table.path else _how_to_write(table)
    return lines or [
        f"{next(iter(config.sources))} is the only source, so there is no offset to measure"
    ]


def write_column_tables(config: Config, stem: str) -> dict[str, Path]:
    """Write a channel table for each Timepix3 source that has late columns. Returns the tables.

    Their names begin with `stem`. No file is written over.
    """
    cameras = (name for name, source in config.sources.items() if has_pixels(source))
    written = {}
    for name in cameras:
        samples = read_samples(config, {name: _CHANNEL_SAMPLE_ROWS})
        if len(samples[name].key):
            table = TableMeasurement(config, samples)
            table.measure_columns()
            if table.finds_a_shift:
                endings = chain([""], (f"-{number}" for number in count(2)))
                paths = (config.directory / f"{stem}-{name}{ending}.csv" for ending in endings)
                written[name] = next(path for path in paths if not path.exists())
                table.write(written[name])
    return written


def _sources_by_table(config: Config) -> dict[Path | str, list[str]]:
    """The sources whose channels are measured. One without a table stands under its own name."""
    groups: dict[Path | str, list[str]] = defaultdict(list)
    for name, source in config.sources.items():
        if source.by_time and source.channel_table:
            groups[source.channel_table].append(name)
        elif has_pixels(source) or (len(config.sources) == 1 and key_fields(source)):
            groups[name].append(name)
    return groups


def _time_step(config: Config, samples: Mapping[str, Sample]) -> int:
    """The largest step in which the times of any source go, in picoseconds."""
    steps = [0]
    for name, source in (each for each in config.sources.items() if each[1].by_time):
        seen = int(np.gcd.reduce(np.diff(samples[name].key)))
        steps += [math.ceil(source.tick), seen * (seen <= _MAX_STEP_PICOSECONDS)]
    return max(steps)


def _align_channels(
    config: Config, tables: list[TableMeasurement], keys: Mapping[str, I64], step: int
) -> dict[str, Shift]:
    """Give the tables their shifts. Each other source counts as one channel, and is returned."""
    owners: list[tuple[TableMeasurement, int] | str] = []
    times: list[I64] = []
    for name in (name for name, source in config.sources.items() if source.by_time):
        table = next((table for table in tables if name in table.sources), None)
        if table is None:
            owners.append(name)
            times.append(keys[name])
        elif name == table.sources[0]:
            owners += ((table, row) for row in range(len(table.table)))
            times += table.times_by_channel()
    if (with_hits := sum(len(each) > 0 for each in times)) > MAX_CHANNELS:
        raise ConfigError(
            f"{with_hits:,} channels have hits, and --offsets measures up to {MAX_CHANNELS:,}; "
            "switch some off"
        )
    sources = {}
    for at, shift in align(times, step).items():
        if isinstance(owner := owners[at], str):
            sources[owner] = shift
        else:
            owner[0].shifts[owner[1]] = shift
    return sources


def _source_lines(
    config: Config,
    samples: Mapping[str, Sample],
    keys: Mapping[str, I64],
    settled: set[str],
    shifts: Mapping[str, Shift] | None,
    step: int,
) -> Iterator[str]:
    """The `settled` sources need no line. `shifts` are known if sources were aligned with them."""
    foremost, search = next(n for n, s in config.sources.items() if not s.follows), PeakSearch(step)
    for name in (name for name in config.sources if name != foremost and name not in settled):
        source, own = config.sources[name], keys[name]
        reference, offset = source.follows or foremost, source.offset
        first = samples[reference].data["number"] if source.follows else keys[foremost]
        if not len(own) or not len(first):
            yield f"{name}: no data from {reference if len(own) else name}"
        elif not source.by_time:
            yield (
                f"{name}: starts at {own[0]}, and {reference} at {first[0]}; if that is the same "
                f"event, set sources.{name}.offset = {offset - int(own[0]) + int(first[0])}"
            )
        elif shifts is not None and name in shifts:
            shift, pairs = shifts[name]
            yield (
                f"{name}: peak at {-shift / 1000:.1f} ns, from {pairs:,} pairs; "
                f'set sources.{name}.offset = "{(offset + shift) / 1000:.1f} ns"'
            )
        elif (found := peak(first, own, search)) is None:
            yield (
                f"{name}: no peak in the time difference to {reference}, within "
                f"{search.neighbours[-1]:,} hits either way; check `tick`, or set a rough `offset` "
                "first"
            )
        else:
            centre, spread, pairs = found
            better = (offset - centre) / 1000
            yield (
                f"{name} - {reference}: peak at {centre / 1000:.1f} ns, +-{spread / 1000:.1f} ns, "
                f'from {pairs:,} pairs; set sources.{name}.offset = "{better:.1f} ns"'
            )


def _written(table: TableMeasurement) -> list[str]:
    assert table.path
    if any(abs(offset) > MAX_OFFSET_PICOSECONDS for offset in table.offsets.values()):
        raise ConfigError(
            f"{table.path}: it was not written, because an offset is over its limit of 1 s; "
            "set a rough `offset` for the source first"
        )
    table.write(table.path)
    return [f"wrote the time offsets of {len(table.shifts):,} channels to {table.path}"]


def _how_to_write(table: TableMeasurement) -> list[str]:
    first = "" if table.path else f'set sources.{table.sources[0]}.channels = "map.csv", and '
    return [f"to store these offsets, {first}add --write"] * table.finds_a_shift
