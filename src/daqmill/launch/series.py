"""The replay of many stored runs, one after another and each as a run of its own."""

import copy
import csv
import io
import json
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from functools import cached_property
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from daqmill import plugins
from daqmill.components.histograms.root_file import write_histograms
from daqmill.config.components import Histogram
from daqmill.config.load import load, validate
from daqmill.config.schema import Config
from daqmill.config.settings import Setting, Settings
from daqmill.disk.directories import run_directory
from daqmill.disk.durable import rename, write_whole
from daqmill.errors import ConfigError, RunError
from daqmill.formats.run import RunSource, stored_runs
from daqmill.launch.run import take_run
from daqmill.launch.stop_signal import stop_on_signal
from daqmill.runs.histograms import (
    HISTOGRAMS,
    as_histograms,
    blocks,
    by_name,
    first_cells,
    placed,
    read_saved,
)
from daqmill.runs.ledger import Ledger, ledger_counts
from daqmill.runs.reading import Run
from daqmill.section import absolute
from daqmill.services.tap.disk import writing

log = logging.getLogger(__name__)

TABLE = "runs.csv"


class Series:
    """The replays of several stored runs, with the table that compares them, and their sums."""

    def __init__(self, sections: Mapping[str, Histogram]) -> None:
        self.runs: list[Run] = []  # the new runs that have ended, in order
        self.table: list[dict[str, Any]] = []  # a row for each stored run that was taken up
        self.failures: list[str] = []  # the stored runs that were not replayed, with the causes
        self.stopped = False  # whether Ctrl-C ended the series early
        self.folder: Path | None = None  # the directory of the table and the sums
        self._sections, self._cells = sections, np.zeros(first_cells(sections)[-1], np.int64)

    @cached_property
    def histograms(self) -> dict[str, Any]:
        """The sums over all `runs` by name, as `hist.Hist`."""
        return as_histograms(self._sections, self._cells)

    def add(self, stored: Path, number: int, run: Run) -> None:
        """Add the replay of the run with this number."""
        row = {"run": number, "stored": stored.name, "replay": run.folder.name}
        row |= {"status": run.summary["status"]} | json.loads(ledger_counts(run.summary))
        cells = read_saved(self._sections, run.folder) if self._sections else self._cells
        for name, section, first in placed(self._sections):
            own = blocks(section, cells, first)
            np.add(total := blocks(section, self._cells, first), own, out=total, where=own != 0)
            row |= _figures(name, section, own[0])
        self.runs.append(run)
        self.table.append(row)

    def add_failure(self, stored: Path, cause: str) -> None:
        self.failures.append(f"{stored}: {cause}")
        self.table.append({"run": "", "stored": stored.name, "replay": "", "status": "failed"})

    def save(self, output: Path) -> None:
        """Write the table and the sums to a directory that is named after the first new run."""
        self.folder = folder = output / self.runs[0].folder.name.replace("run", "replay")
        writer = csv.DictWriter(text := io.StringIO(), columns_of(self.table))
        writer.writeheader()
        writer.writerows(self.table)
        with writing(folder):
            folder.mkdir(exist_ok=True)
            write_whole(folder / TABLE, text.getvalue().encode())
            if sums := by_name(self._sections, self._cells):
                filled = {name: np.flatnonzero(bins) for name, bins in sums.items()}
                write_histograms(folder / f".{HISTOGRAMS}", self._sections, self._cells, filled)
                rename(folder / f".{HISTOGRAMS}", folder / HISTOGRAMS)


def columns_of(rows: list[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(column for row in rows for column in row))


def _figures(name: str, section: Histogram, contents: Any) -> dict[str, Any]:
    """The sum of a histogram within its range and, if it has one axis, its mean."""
    inner = contents[(slice(1, -1),) * contents.ndim]
    figures = {f"histograms.{name}.sum": (total := inner.sum().item())}
    if inner.ndim == 1 and total:
        ((_, bins, low, high),) = section.axes
        mean = low + np.average(np.arange(bins) + 0.5, weights=inner) * (high - low) / bins
        figures[f"histograms.{name}.mean"] = float(f"{mean:.6g}")
    return figures


def runs_to_replay(config: Config) -> list[Path]:
    """The stored runs, if the source's `url` is a glob of run directories. Otherwise none.

    A run that is itself a replay of one of them is left out, so that no event is summed twice.
    """
    source = next(iter(config.sources.values()))
    found = stored_runs(config.directory, source.url) if isinstance(source, RunSource) else []
    if len(found) > 1 and config.run_number is not None:
        raise ConfigError("run_number: each of the stored runs has its own; remove this key")
    places = {path.resolve() for path in found}
    return [path for path in found if places.isdisjoint(_replayed_by(path))]


def _replayed_by(directory: Path) -> Iterator[Path]:
    try:
        summary = Run(directory).summary
    except RunError:
        return  # Its own replay reports that.
    tables, base = summary["configuration"], Path(summary.get("folder", ""))
    for source in (each for each in tables["sources"].values() if each["format"] == "run"):
        stored = absolute(source["url"], base).resolve()
        # Runs that lay side by side still do, wherever their directory has been moved or copied.
        is_beside = stored.parent == absolute(tables["output"], base).resolve()
        yield (directory.parent / stored.name).resolve() if is_beside else stored


def _for_one_run(config: Config, stored: Path) -> Config:
    tables = copy.deepcopy(config.given)
    Setting(f"sources.{next(iter(config.sources))}.url", str(stored)).apply_to(tables)
    return validate(tables, config.directory)


def first_of_series(config: Config) -> Config:
    """The configuration of the first replay, or `config` itself if it is for one run."""
    return _for_one_run(config, stored[0]) if (stored := runs_to_replay(config)) else config


def replay(
    config: str | PathLike[str] | dict[str, Any],
    *,
    settings: Settings = (),
    broker: str | None = None,
    resume: bool = False,
) -> Series:
    """Replay each of the stored runs that the source's `url` matches.

    The arguments are those of `daqmill.run`. If a replay fails, the others are still taken, and
    RunError is raised at the end.
    """
    loaded = load(config, settings)
    if not runs_to_replay(loaded):
        raise ConfigError(
            'a replay of many runs needs a source with format = "run", whose url is a glob of run '
            'directories such as "out/run-*"'
        )
    series = take_series(loaded, broker, resume, lambda *_: None)
    if series.failures:
        raise RunError("\n".join(series.failures))
    for run in (run for run in series.runs if run.summary["status"] == "degraded"):
        log.warning("%s is degraded; its `summary` has the counts", run.folder.name)
    return series


def take_series(
    config: Config, broker: str | None, resume: bool, progress: Callable[[dict[str, Any]], None]
) -> Series:
    """`progress` gets the summaries of the runs, with the progress of the whole series.

    With `resume`, a stored run that has been replayed with this configuration is not taken again.
    """
    stored, series = runs_to_replay(config), Series(config.histograms)
    errors: list[ConfigError | RunError] = []
    _import_before_forks(config)
    with stop_on_signal() as stop:
        for done, path in enumerate(stored):

            def show(summary: dict[str, Any], done: int = done) -> None:
                progress(summary | {"progress": (done + (summary["progress"] or 0)) / len(stored)})

            try:
                own = _for_one_run(config, path)
                (number, *_) = next(iter(own.sources.values())).run_numbers()
                directory, failure = _take(own, broker, resume, show)
                if failure:
                    raise RunError(failure)
                series.add(path, number, Run(directory))
            except (ConfigError, RunError) as error:
                errors.append(error)
                series.add_failure(path, str(error))
            if stop.is_set():
                series.stopped = True
                break
            if not series.runs and len(errors) > 1 and errors[-1].args == errors[-2].args:
                raise errors[-1]  # The fault lies in the configuration, and not in a stored run.
    if series.runs:
        series.save(config.output)
    elif len(errors) == 1:
        raise errors[0]
    return series


def _take(
    config: Config, broker: str | None, resume: bool, progress: Callable[[dict[str, Any]], None]
) -> tuple[Path, str]:
    """Take one run or, with `resume`, find or finish the one that has this configuration."""
    if resume:
        with closing(Ledger(config.output)) as ledger:
            runs = ledger.runs(config.partition)
            same = [run for run in runs if json.loads(run.configuration) == config.identity]
            unfinished = [run for run in runs if ledger.is_unfinished(run)]
        if same and same[-1] not in unfinished:
            return run_directory(config.output, same[-1].number), ""
        resume = bool(same) and same[-1] == unfinished[-1]
    return take_run(config, broker, resume, progress)


def _import_before_forks(config: Config) -> None:
    """Load daqmill's own code and libraries once, and not anew in the processes of each run."""
    for point in plugins.installed("components"):
        if point.name in config.uses and point.module.startswith("daqmill."):
            point.load()
    if config.histograms:
        import_module("uproot")
