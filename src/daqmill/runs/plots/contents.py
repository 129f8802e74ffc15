"""What a run has to plot, as of one commit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from daqmill.config.components import Histogram
from daqmill.disk.directories import run_directory
from daqmill.errors import ConfigError, RunError, suggest
from daqmill.runs import journal
from daqmill.runs.formatting import main_level
from daqmill.runs.histograms import HISTOGRAMS, committed_counts, members
from daqmill.runs.plots.packing import compact
from daqmill.runs.plots.pictures import described_axes, picture
from daqmill.runs.plots.queries import ContentsQuery, HistogramQuery, RatesQuery
from daqmill.runs.plots.rates import rates
from daqmill.runs.reading import Run


@dataclass(frozen=True)
class RunContents:
    """The histograms and rates of a run."""

    directory: Path
    summary: Mapping[str, Any]
    rates: Mapping[str, Any] | None  # as the journal has them; release 0.1.0 stored none
    sections: Mapping[str, Histogram]
    counts: Callable[[str], NDArray[Any]]  # of the histogram with this name, with flow bins
    version: object  # it changes with each commit
    is_open: bool = False  # a tap of this process is writing the run

    def answer(
        self,
        query: ContentsQuery | HistogramQuery | RatesQuery,
        less: Mapping[str, NDArray[Any]] | None = None,
        now: float | None = None,
        quiet: bool = False,
    ) -> dict[str, Any]:
        """`less` has counts that are left out of the histograms. See `rates` for the others."""
        if isinstance(query, ContentsQuery):
            return {
                "level": main_level(self.summary),
                "sources": len(self.summary["sources"]),
                "rates": self.rates is not None,
                "histograms": [[name, described_axes(s)] for name, s in self.sections.items()],
            }
        if isinstance(query, RatesQuery):
            if self.rates is None:
                raise RunError("this run has stored no rates")
            return rates(self.directory, self.rates, self.summary, query, now, quiet)
        if (name := query.name) not in self.sections:
            choices = suggest(name, self.sections)
            raise ConfigError(f"run {self.summary['run']} has no histogram {name!r}; {choices}")
        return picture(self.sections[name], self.counts(name), query, (less or {}).get(name))


@dataclass(frozen=True)
class StoredRuns:
    """The runs in an output directory. Those that are `named` may have been renamed by someone."""

    output: Path
    named: Mapping[int, Path] = field(default_factory=dict)

    def numbers(self) -> list[int]:
        """From the latest to the first."""
        ends = (path.name.removeprefix("run-") for path in self.output.glob("run-*"))
        return sorted({*self.named, *(int(end) for end in ends if end.isdecimal())}, reverse=True)

    def directory(self, run: int) -> Path:
        return self.named.get(run) or run_directory(self.output, run)


def stored_version(directory: Path) -> object:
    """A value that changes whenever a run's directory has a new commit."""
    found = (path.stat() for path in directory.glob(journal.NAME))
    return [(each.st_mtime_ns, each.st_size) for each in found]


def stored_contents(directory: Path) -> RunContents:
    """A histogram is read only when it is asked for, and is then kept in a small type."""
    version, summary = stored_version(directory), Run(directory).summary
    record = journal.last_record(directory) or {"sinks": {}}
    tables = summary["configuration"]["histograms"]
    sections = {name: Histogram.model_validate(table) for name, table in tables.items()}
    state = record["sinks"].get("histograms", {"saved": True})

    @cache
    def logged() -> dict[str, NDArray[Any]]:
        found = committed_counts(sections, directory, state)
        return {name: compact(values) for name, values in found.items()}

    @cache
    def saved(name: str) -> NDArray[Any]:
        import uproot

        with (directory / HISTOGRAMS).open("rb") as stream, uproot.open(stream) as file:
            return compact(file[name].values(flow=True))

    counts = saved if state["saved"] else lambda name: logged()[name]
    return RunContents(directory, summary, record.get("rates"), members(sections), counts, version)
