"""What the tap may rely on from anything that it writes to."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Protocol

from daqmill.data.batch import Batch
from daqmill.section import AnyCase, Listed, Name, Section
from daqmill.sources.source import Source


class Sink(Protocol):
    """An output, a processor or the histograms of a run.

    A sink is opened with the state that its last committed `sync` returned, or with None, and
    must then undo all that came after that state: the process may die between any two lines.
    The tap calls `write` for every slice in order, then `sync`; it journals the states, and then
    calls `settle`. After the last slice it calls `finish`, `sync` and `settle`. A run that was
    stopped in its files may be resumed: a sink that is opened finished then gets further slices.
    """

    def prepare(self, batch: Batch) -> Any:
        """The costly part of writing, such as encoding. It runs beside the other methods."""

    def write(self, prepared: Any) -> None: ...

    def finish(self) -> None:
        """No more will be written. It may be called again after a restart."""

    def sync(self) -> Any:
        """Make all that was written durable, and return the state, as JSON."""

    def settle(self) -> None:
        """The last state is in the journal: what only earlier states needed may go."""

    def close(self) -> None:
        """Release files, without writing. Also called when the run has failed."""


@dataclass(frozen=True)
class RunInfo:
    """The run that a sink belongs to."""

    number: int
    directory: Path
    started: float  # Unix time
    sources: Mapping[str, Source]
    triggers: list[str]  # in the order of their bits
    by: str  # "time" or "number"
    timeslice: int  # its length, in picoseconds
    origin: datetime | None = None  # the instant that key 0 stands for
    controlled: bool = False  # run control started it
    roles: tuple[str, ...] = ("atp",)  # of the stages that a slice passes
    provenance: dict[str, dict[str, Any]] = field(default_factory=dict)  # by level
    # The lowest and the highest run number that the data or the user state; mostly one, or none.
    data_runs: tuple[int, ...] = ()


class Output(Section):
    """An `[outputs.*]` table. Each format subclasses it."""

    format: Annotated[str, AnyCase]
    level: Name = "event"
    """The level whose events are the rows."""
    collections: Annotated[tuple[str, ...], Listed] | None = None
    """The collections to write; all by default."""
    select: str | tuple[str, ...] | None = None
    """`"accepted"`, `"all"`, or names of triggers and of kinds such as `"scaler"`; required once
    there are triggers."""

    def wanted(self, available: list[str], sources: Mapping[str, Source]) -> list[str]:
        """Which of the collections at its level this output writes.

        Raises ConfigError if the format cannot hold them.
        """
        return available if self.collections is None else list(self.collections)

    @abstractmethod
    def open(self, name: str, collections: list[str], run: RunInfo, state: Any) -> Sink: ...
