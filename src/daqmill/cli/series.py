"""What `daqmill run` does and prints if its source is a glob of stored runs."""

import sys

from daqmill.cli.display import labelled_warnings, progress_bar
from daqmill.cli.options import EXIT_DEGRADED
from daqmill.cli.status import table_text
from daqmill.config.schema import Config
from daqmill.errors import RunError
from daqmill.launch.series import TABLE, columns_of, take_series
from daqmill.runs.formatting import printable
from daqmill.runs.histograms import HISTOGRAMS

# A table with more columns than this would not fit a wide terminal. The file has all of them.
_MOST_COLUMNS = 14


def replay_all(config: Config, broker: str | None, resume: bool) -> int:
    """Replay the stored runs, and print the table that compares them. Returns the exit status."""
    with progress_bar() as progress:
        series = take_series(config, broker, resume, progress)
    columns = columns_of(series.table)[:_MOST_COLUMNS]
    cells = [[printable(str(row.get(column, ""))) for column in columns] for row in series.table]
    print(table_text(columns, cells), end="\n\n")
    for run in series.runs:
        for label, warning in labelled_warnings(run.summary):
            print(f"{label}: {run.folder.name}: {printable(warning)}")
    if series.folder:
        print(f"table: {series.folder / TABLE}")
    if series.folder and config.histograms:
        print(f"sums of {len(series.runs)} runs: {series.folder / HISTOGRAMS}")
    if series.stopped:
        print("the replay was stopped; repeat the command with --resume to go on", file=sys.stderr)
    if series.failures:
        raise RunError("\n".join(["these runs were not replayed:", *series.failures]))
    degraded = any(row["status"] == "degraded" for row in series.table)
    return EXIT_DEGRADED if degraded or series.stopped else 0
