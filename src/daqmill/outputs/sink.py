"""The contract between the tap and everything that it writes to."""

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
    """Something that the tap writes to: an output, a processor or the histograms of a run.

    A sink is opened with the state that its last committed `sync` returned, or with None, and
    must then undo all that came after that state: the process may die between any two lines.
    The tap calls `write` for every slice in order, then `sync`; it journals the states, and then
    calls `settle`. After the last slice it calls `finish`, `sync` and `settle`. A run that was
    stopped before the end of its files may be resumed, so a finished sink may get further slices.
    """

    def prepare(self, batch: Batch) -> Any:
        """Do the costly part of writing, such as encoding, and return the argument for `write`.

        It is called for several slices at once, in any order, and while the other methods run.
        """

    def write(self, prepared: Any) -> None:
        """Append the next slice. It need not be durable until `sync`."""

    def finish(self) -> None:
        """End the output, because no more slices come. It may be called again after a restart."""

    def sync(self) -> Any:
        """Make all that was written durable, and return the state, as JSON."""

    def settle(self) -> None:
        """Drop what only earlier states needed, now that the last state is in the journal."""

    def close(self) -> None:
        """Release the files without writing. It is also called when the run has failed."""


@dataclass(frozen=True)
class RunInfo:
    """The facts that a sink needs about its run."""

    number: int
    directory: Path
    started: float  # Unix time
    sources: Mapping[str, Source]
    triggers: list[str]  # in the order of their bits
    by: str  # "time" or "number"
    timeslice: int  # the length of a timeslice, in picoseconds
    origin: datetime | None = None  # the instant that key 0 stands for
    controlled: bool = False  # whether run control started the run
    roles: tuple[str, ...] = ("atp",)  # the services that a slice passes, in order
    # For each level, the fields of `TableMetadata` that say how its collections were made.
    provenance: dict[str, dict[str, Any]] = field(default_factory=dict)
    # The lowest and the highest run number that the data or the user state, if they do.
    data_runs: tuple[int, ...] = ()
    taps: int = 1  # how many taps share the slices, each with files of its own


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
        """Return the collections that this output writes, of those `available` at its level.

        It raises ConfigError if the format cannot hold them.
        """
        return available if self.collections is None else list(self.collections)

    @abstractmethod
    def open(self, name: str, collections: list[str], run: RunInfo, state: Any) -> Sink: ...
