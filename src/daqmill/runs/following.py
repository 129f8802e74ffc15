"""The following of a run from another program, which `daqmill.follow` offers to users."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import BinaryIO

import awkward as ak
import pyarrow as pa

from daqmill.errors import ConfigError, RunError
from daqmill.outputs import archived
from daqmill.outputs.parts import Part, growing_path
from daqmill.outputs.spool_file import SpoolReader
from daqmill.runs import journal
from daqmill.runs.raw_files import RawPosition
from daqmill.runs.reading import SUMMARY, Run, find_run, is_run, read_raw_part

# The journal is read this often. A live run commits about twice as often.
_LOOK_SECONDS = 0.1


def follow(
    path: str | PathLike[str],
    name: str | None = None,
    columns: Sequence[str] | None = None,
    *,
    from_now: bool = False,
    timeout: float = math.inf,
) -> Iterator[ak.Array]:
    """Yield the events of an output as they are committed, until the run has ended.

    `path` is as for `open`, but the run is waited for. `name` and `columns` are as for
    `Run.batches`. With `from_now`, the events that are there already are left out. This raises
    TimeoutError after `timeout` seconds without an event, and RunError if the run has failed.
    """
    place, deadline = Path(path).expanduser().absolute(), time.monotonic() + timeout

    def pause() -> None:
        if time.monotonic() >= deadline:
            raise TimeoutError(f"{place}: no event was committed for {timeout:g} s")
        time.sleep(_LOOK_SECONDS)

    while (directory := _begun_run(place)) is None:
        from_now = False
        pause()
    positions = defaultdict[str, _Position](_Position)
    try:
        if from_now:
            _UnreadEvents(directory, positions).skip(name)
        while True:
            run = _UnreadEvents(directory, positions)
            for events in run.batches(name, columns):
                yield events
                deadline = time.monotonic() + timeout
            if run.summary["status"] == "failed":
                raise RunError(f"{directory.name} failed: {run.summary['failure']}")
            # The journal has the last status a moment before the summary is written.
            if run.summary["status"] != "running" and (directory / SUMMARY).exists():
                return
            pause()
    finally:
        for position in positions.values():
            position.close()


def _begun_run(place: Path) -> Path | None:
    """Return the directory of the run, once that has made its first commit."""
    if not (place.is_file() or is_run(place) or any(place.glob("run-[0-9]*"))):
        return None
    directory = find_run(place)
    return directory if (directory / SUMMARY).exists() or journal.last_record(directory) else None


@dataclass
class _Position:
    """How far one series of files has been read."""

    number: int = 0  # of the part that comes next, or that is partly read
    events: int = 0  # how many of that part have been read
    # A table's spool is kept open, so that its rest can be read even after it was converted.
    spool: BinaryIO | None = None
    in_spool: tuple[int, int] = (0, 0)
    in_raw_file: RawPosition = field(default_factory=RawPosition)

    def close(self) -> None:
        if self.spool:
            self.spool.close()


class _UnreadEvents(Run):
    """A run as it is now, less the events before `positions`. Reading it moves those on."""

    def __init__(self, directory: Path, positions: defaultdict[str, _Position]) -> None:
        super().__init__(directory)
        self._positions = positions

    def skip(self, name: str | None) -> None:
        """Pass over all events. Only the open parts are read for that."""
        for series in self.series(name):
            self._positions[series].number = (self._last_part(series) or Part()).number
        deque(self.tables(name, ["key"]), maxlen=0)

    def series(self, name: str | None = None) -> list[str]:
        series, name = super().series(name), self.output(name)
        if len(series) > 1 and not self.table_format(name):
            raise ConfigError(
                f"output {name!r} is raw and has several taps, so it cannot be put in order while "
                "it is written; follow an output of tables"
            )
        return series

    def parts(self, series: str) -> list[int]:
        return [each for each in super().parts(series) if each >= self._positions[series].number]

    def part(
        self, series: str, number: int, columns: Sequence[str] | None = None
    ) -> Iterator[pa.Table]:
        name, position = series.partition(".")[0], self._positions[series]
        path, open_part = self._locate(series, number)
        if open_part and open_part.events == position.events:
            return
        format = self.table_format(name)
        if format and open_part and not position.events:
            position.spool = _opened(growing_path(path))
        if format and position.spool:
            size = open_part.size if open_part else None
            reader = SpoolReader(position.spool, size, format.group_format)
            # Like a final file, it first names all its columns, so that an error can suggest one.
            names = next(reader.slices()).batch.schema.empty_table()
            yield from chain([names], reader.tables(reader.slices(position.in_spool), columns))
            position.in_spool = reader.position
        elif format:
            yield from _without_first(position.events, super().part(series, number, columns))
        else:
            section, raw = self._raw_format(name), self.outputs[name]["format"]
            read = partial(
                read_raw_part, section, raw, part=open_part, position=position.in_raw_file
            )
            yield from archived.read_part(path, read)
        if open_part:
            position.events = open_part.events
        else:
            position.close()
            self._positions[series] = _Position(number + 1)


def _opened(spool: Path) -> BinaryIO | None:
    """Return None if the part has been sealed since the journal was read."""
    try:
        return spool.open("rb")
    except FileNotFoundError:
        return None


def _without_first(rows: int, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    for table in tables:
        yield table.slice(min(rows, len(table)))
        rows -= min(rows, len(table))
