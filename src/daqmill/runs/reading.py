"""The reading of a run directory, which `daqmill.open` offers to users."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import chain, islice
from os import PathLike
from pathlib import Path
from typing import Any

import awkward as ak
import pyarrow as pa

from daqmill import plugins
from daqmill.config.components import Histogram
from daqmill.data.metadata import TableMetadata
from daqmill.disk.durable import lost_file_error
from daqmill.errors import ConfigError, RunError, suggest
from daqmill.outputs import archived
from daqmill.outputs.columns import no_events, to_events
from daqmill.outputs.parts import FileOutput, Part, growing_path, part_path
from daqmill.outputs.schemas import concatenate
from daqmill.outputs.spool import TableOutput
from daqmill.outputs.spool_file import SpoolReader
from daqmill.runs import journal, merging, raw_files, set_aside, table_files
from daqmill.runs.histograms import HISTOGRAMS, committed_histograms, read_histograms
from daqmill.runs.set_aside_reading import SetAsideReader
from daqmill.sources.source import Source

SUMMARY = "summary.json"
REPORT = "report.html"
_PART = re.compile(r"([\w-]+(?:\.\d+)?)-(\d{4,})\.[a-z].*")


def is_run(directory: Path) -> bool:
    return (directory / SUMMARY).is_file() or (directory / journal.NAME).is_file()


def open(path: str | PathLike[str]) -> "Run":
    """Open the run in a run directory, or the latest run in an output directory."""
    return Run(find_run(path))


def find_run(path: str | PathLike[str]) -> Path:
    """Return the directory of the run that `open` takes. Raises ConfigError if there is none."""
    directory = Path(path).expanduser().absolute()
    if is_run(directory):
        return directory
    if directory.is_file():
        raise ConfigError(
            f"{directory}: is a file; name its run directory, or read it with uproot or pyarrow"
        )
    runs = [run for run in directory.glob("run-*") if run.name[4:].isdigit()]
    if not runs:
        why = "holds no run" if directory.is_dir() else "no such directory"
        raise ConfigError(f"{directory}: {why}; name a directory such as out or out/run-000001")
    return max(runs, key=lambda run: int(run.name[4:]))


def part_of(path: Path) -> tuple[str, int] | None:
    """Return the series and the number of a file that is named like a part."""
    match = _PART.fullmatch(path.name)
    return (match[1], int(match[2])) if match else None


class Run:
    """A stored run, as far as it was committed when it was opened. It may still be going on.

    Reading changes nothing. The `name` of an output may be left out if the run has only one
    output, one called `events`, or only one at the level `event`.
    """

    def __init__(self, directory: Path) -> None:
        self.folder = directory
        ended = (directory / SUMMARY).exists()
        record = journal.last_record(directory)
        if not (record or ended):
            raise RunError(f"{directory}: this run has committed nothing yet")
        self._sink_states: dict[str, Any] | None = record["sinks"] if record else None
        self.summary: dict[str, Any] = (
            journal.committed_summary(directory, record)
            if record and not ended
            else self._read_summary()
        )

    def _read_summary(self) -> Any:
        try:
            return json.loads((self.folder / SUMMARY).read_bytes())
        except ValueError as error:
            raise RunError(f"{self.folder / SUMMARY}: not valid JSON: {error}") from None

    def __repr__(self) -> str:
        return f"<Run {self.folder}: {self.summary['status']}, {self.summary['events']:,} events>"

    @property
    def outputs(self) -> dict[str, dict[str, Any]]:
        """The `[outputs.*]` tables of its configuration."""
        return dict(self.summary["configuration"]["outputs"])

    def output(self, name: str | None = None) -> str:
        """Return the name of the output that `name` stands for."""
        outputs = self.outputs
        if name is None:
            of_events = [name for name, output in outputs.items() if output["level"] == "event"]
            for names in list(outputs), [n for n in outputs if n == "events"], of_events:
                if len(names) == 1:
                    return names[0]
            raise ConfigError(f"{self.folder}: name an output; {suggest('', outputs)}")
        if name not in outputs:
            raise ConfigError(f"{self.folder}: no output {name!r}; {suggest(name, outputs)}")
        return name

    def series(self, name: str | None = None) -> list[str]:
        """Return the stems of an output's files: `events`, or `events.0` and so on for each tap."""
        name, taps = self.output(name), self.summary["configuration"]["replicas"].get("tap", 1)
        return [name] if taps == 1 else [f"{name}.{tap}" for tap in range(taps)]

    def parts(self, series: str) -> list[int]:
        """Return the numbers of the files in one series."""
        if last := self._last_part(series):
            return list(range(last.number + bool(last.size)))
        return [] if self._sink_states is not None else sorted(self._whole_parts(series))

    def part(
        self, series: str, number: int, columns: Sequence[str] | None = None
    ) -> Iterator[pa.Table]:
        """Read one file. The tables have those `columns` that the file has, and may have more."""
        name, (path, open_part) = series.partition(".")[0], self._locate(series, number)
        if format := self.table_format(name):
            read = partial(_read_tables, format, part=open_part, columns=columns)
        else:
            section, raw = self._raw_format(name), self.outputs[name]["format"]
            read = partial(read_raw_part, section, raw, part=open_part)
        return archived.read_part(path, read)

    def table_format(self, name: str) -> type[TableOutput] | None:
        """Return the format of an output of tables, or None for an output of raw fragments."""
        format = self._format(name)
        return format if issubclass(format, TableOutput) else None

    def _raw_format(self, name: str) -> type[Source]:
        if (section := self._format(name).read_by) is None:
            raise ConfigError(f"outputs.{name}: daqmill cannot read this format back")
        return section

    def _format(self, name: str) -> type[FileOutput]:
        try:
            format: type[FileOutput] = plugins.load("outputs", self.outputs[name]["format"])
        except ValueError as error:
            raise ConfigError(f"outputs.{name}: format {error}") from None
        return format

    def tables(
        self, name: str | None = None, columns: Sequence[str] | None = None
    ) -> Iterator[pa.Table]:
        """Yield the rows of an output in order, some tens of MB at a time."""
        name = self.output(name)
        columns = [columns] if isinstance(columns, str) else columns
        known: set[str] = set()
        for table in self._in_order(name, list({*columns, "entry"}) if columns else None):
            known.update(table.column_names)
            absent = [c for c in columns or () if c not in table.column_names]
            if absent and len(table):
                choices = suggest(absent[0], known)
                raise ConfigError(f"output {name!r} has no column {absent[0]!r}; {choices}")
            yield table.select([c for c in columns if c not in absent]) if columns else table

    def _in_order(self, name: str, columns: Sequence[str] | None) -> Iterator[pa.Table]:
        def stream(series: str) -> Iterator[pa.Table]:
            for number in self.parts(series):
                yield from self.part(series, number, columns)

        streams = [stream(series) for series in self.series(name)]
        if len(streams) == 1 or self.table_format(name):
            return merging.by_entry(streams)
        return merging.by_key(
            streams, raw_files.key_bits(self._raw_format(name), self.outputs[name]["format"])
        )

    def table(self, name: str | None = None, columns: Sequence[str] | None = None) -> pa.Table:
        """Return a whole output, with its stored types."""
        tables = list(self.tables(name, columns))
        table = concatenate(tables) if tables else no_events()
        if len(table) or not columns:
            return table
        # Without events nothing says which collections there would have been.
        wanted = [columns] if isinstance(columns, str) else columns
        return pa.table({c: table[c] if c in table.column_names else pa.nulls(0) for c in wanted})

    def batches(
        self, name: str | None = None, columns: Sequence[str] | None = None
    ) -> Iterator[ak.Array]:
        """Yield what `arrays` returns, some tens of MB at a time."""
        return (to_events(table) for table in self.tables(name, columns) if len(table))

    def arrays(self, name: str | None = None, columns: Sequence[str] | None = None) -> ak.Array:
        """Return a whole output as Awkward records. Unsigned numbers but `words` are int64."""
        return to_events(self.table(name, columns))

    @cached_property
    def events(self) -> ak.Array:
        return self.arrays()

    @cached_property
    def set_aside(self) -> list[dict[str, Any]]:
        """One dict for each record, with `cause`, `origin`, `detail` and `data`."""
        return list(self.asides())

    def asides(self) -> Iterator[dict[str, Any]]:
        """Yield the records of `set_aside`, one at a time."""
        return self._aside_reader().records()

    def aside_batches(self, cause: str, origin: str) -> Iterator[ak.Array]:
        """Yield what `aside_arrays` returns, a piece at a time."""
        return self._aside_reader().batches(cause, origin)

    def aside_arrays(self, cause: str, origin: str) -> ak.Array:
        """Return the data that one source or component set aside for one cause."""
        batches = list(self.aside_batches(cause, origin))
        return ak.concatenate(batches) if batches else ak.Array([])

    def _aside_reader(self) -> SetAsideReader:
        path = self.folder / set_aside.NAME
        size = path.stat().st_size if path.exists() else 0
        if size and self._sink_states is not None:
            size = (self._sink_states.get(set_aside.SINK) or {"size": 0})["size"]
        return SetAsideReader(path, size)

    @cached_property
    def histograms(self) -> dict[str, Any]:
        """The histograms by name, as `hist.Hist`. They may be newer than the rest of the run."""
        state = (self._sink_states or {}).get("histograms")
        if state is None:
            return read_histograms(self.folder) if (self.folder / HISTOGRAMS).exists() else {}
        tables = self.summary["configuration"]["histograms"]
        sections = {name: Histogram.model_validate(table) for name, table in tables.items()}
        while True:
            try:
                return committed_histograms(sections, self.folder, state)
            except FileNotFoundError as error:
                older, record = state, journal.last_record(self.folder)
                if (state := record["sinks"]["histograms"] if record else older) == older:
                    raise lost_file_error(Path(error.filename)) from None

    def _locate(self, series: str, number: int) -> tuple[Path, Part | None]:
        """Return a part's final path and, if the part is still open, how far it is committed."""
        if not (self._sink_states and (last := self._last_part(series))):
            return self._whole_parts(series)[number], None
        suffix = self._sink_states[f"outputs/{series}"]["suffix"]
        path = part_path(self.folder, series, number, suffix)
        return path, last if last.number == number else None

    def _last_part(self, series: str) -> Part | None:
        state = (self._sink_states or {}).get(f"outputs/{series}")
        return Part(**state["part"]) if isinstance(state, dict) and "part" in state else None

    def _whole_parts(self, series: str) -> dict[int, Path]:
        paths = [p for p in self.folder.glob(f"{series}-*") if p.suffix not in (".part", ".tmp")]
        paths += [self.folder / name for name in self.summary.get("files", ())]  # may be archived
        return {part[1]: path for path in paths if (part := part_of(path)) and part[0] == series}


# A running tap may seal a part at any moment, so its growing name is tried first. `part` is given
# for the last one, which may by now hold more than it did when the run was opened.


def _read_tables(
    format: type[TableOutput], path: Path, part: Part | None, columns: Sequence[str] | None
) -> Iterator[pa.Table]:
    try:
        spool = growing_path(path).open("rb")
    except FileNotFoundError:
        left = part.events if part else 2**62
        for table in table_files.read_table(format, path, columns):
            yield table.slice(0, min(left, len(table)))
            left -= min(left, len(table))
        return
    with spool:
        reader = SpoolReader(spool, part.size if part else None, format.group_format)
    # Like a final file, the spool first names all its columns, so that an error can suggest one.
    names = [first.batch.schema.empty_table() for first in islice(reader.slices(), bool(columns))]
    for table in chain(names, reader.tables(reader.slices(), columns)):
        TableMetadata.of(table.schema, path)
        yield table


def read_raw_part(
    section: type[Source],
    format: str,
    path: Path,
    part: Part | None,
    position: raw_files.RawPosition | None = None,
) -> Iterator[pa.Table]:
    size = part.content if part else None
    try:
        rest = raw_files.read_raw(section, format, growing_path(path), size, position)
        yield next(rest)
    except (RunError, FileNotFoundError):
        if growing_path(path).exists():
            raise
        rest = raw_files.read_raw(section, format, path, size, position)
    yield from rest
