"""`daqmill init`: a first configuration, for some data files or a simulated experiment."""

import json
import os
import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from daqmill.errors import ConfigError, RunError
from daqmill.runs.formatting import printable

if TYPE_CHECKING:
    from daqmill.config.schema import Config
    from daqmill.formats.recognise import Found, Survey

# These are the parts from which a configuration is put together.
_TOP = """\
# Paths are relative to this file. `daqmill check` tests it, and `daqmill run` takes a run.
output = "out"  # Each run gets a directory in here.
"""

_SIMULATED = """
[build]
by = "time"  # This merges hits by their time stamps; "number" groups fragments by trigger number.

# These two detectors see the same events. `daqmill init FILE...` writes sources for real data.
[sources.left]
format = "simulator"
id = 0
missing = 0.2  # It does not see this fraction of the events.

[sources.right]
format = "simulator"
id = 1
missing = 0.2
"""

_GAP = """
# Hits belong to one event until there is a gap longer than this. Set it for your detector.
[unfolders.events]
use = "gap"
gap = "{}"
"""

_CLUSTERS = """
[factories.clusters]  # A cluster is a group of pixels that touch.
use = "pixel_clusters"
window = "200 ns"  # This must not be longer than the gap above.
"""

_PAIR = """
# An event is accepted if any trigger fires. For your own, write use = "analysis.py:name".
[triggers.pair]
use = "multiplicity"
distinct = "source"
at_least = 2
"""

_SPECTRUM = """
[histograms.energy]  # It is written to histograms.root.
x = "hits.energy"
bins = 256
range = [0, {}]
"""

_OUTPUT = """
# Read the events with daqmill.open("out").events, or print them with `daqmill dump out`.
[outputs.events]
format = "parquet"  # You can also choose "arrow" or "root".
select = "accepted"  # Without triggers, that is every event. You can also give "all" or triggers.
"""


def init(
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="FILE", help="Data files, globs or a run directory."),
    ] = None,
    config: Annotated[Path, typer.Option("--config", "-o", help="The file to write.")] = Path(
        "daqmill.toml"
    ),
) -> None:
    """Write a commented configuration for your data files, or for a simulation if you give none."""
    from daqmill.config.load import load
    from daqmill.formats.recognise import survey
    from daqmill.launch.check.preflight import check
    from daqmill.launch.series import first_of_series

    body = _SIMULATED + _GAP.format("100 ns") + _PAIR + _SPECTRUM.format(1024)
    if files:
        found = survey(files)
        body = "\n".join(_tables(found, config.absolute().parent))
        for warning in found.warnings:
            print(f"warning: {warning}", file=sys.stderr)
    try:
        with config.open("x", encoding="utf-8") as file:
            file.write(_TOP + body + _OUTPUT)
    except OSError as error:
        raise ConfigError(f"{config}: {error.strerror}; name another with --config") from None
    try:
        check(loaded := first_of_series(load(config)))
        _add_column_tables(config, loaded)
    except (ConfigError, RunError) as error:
        raise ConfigError(f"wrote {config}, but it needs an edit: {error}") from None
    print(f"wrote {config}; take a run with: daqmill run {shlex.quote(str(config))}")


def _add_column_tables(path: Path, config: "Config") -> None:
    """Give each Timepix3 source that has late columns a channel table which corrects them."""
    if not any(source.format == "tpx3" for source in config.sources.values()):
        return
    from daqmill.launch.check.offsets import write_column_tables

    for name, table in write_column_tables(config, path.stem).items():
        [line], heading = _key_lines({"channels": table.name}), f"[sources.{name}]\n"
        line += "  # It corrects the columns that are a clock period late or early.\n"
        path.write_text(path.read_text("utf-8").replace(heading, heading + line), "utf-8")
        print(f"wrote {table}, with the time offsets of the pixel columns")


def _key_lines(table: dict[str, Any]) -> Iterator[str]:
    return (f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in table.items())


def _tables(survey: "Survey", directory: Path) -> Iterator[str]:
    yield from ("", "[build]", *_key_lines(survey.build), "")
    if len(survey.sources) > 1:
        yield "# Each source is one front end. For files that follow each other, give one a glob."
    for name, table in survey.sources.items():
        url = table["url"]
        if Path(url).is_relative_to(directory):
            url = os.path.relpath(url, directory)
        yield from (f"[sources.{name}]", *_key_lines(table | {"url": url}))
        if doubt := survey.found[name].likely.doubt:
            yield f"# Check this: {printable(doubt)}."
        yield from (f"# {key} = ..." for key in survey.found[name].likely.guesses)
        yield from (*_commented_keys(survey.found[name], len(survey.sources) > 1), "")
    if survey.level == "timeslice":
        yield from (table.lstrip() for table in _analysis(survey))


def _analysis(survey: "Survey") -> Iterator[str]:
    """Tables with the first steps for time-stamped hits, chosen by the fields that they have."""
    heads = [found.head.data for found in survey.found.values()]
    shared = not any("collection" in table for table in survey.sources.values())
    fields = set(heads[0].dtype.names or ()) if shared else set()
    if fields >= {"x", "y", "tot"}:
        yield from (_GAP.format("200 ns"), _CLUSTERS)
    else:
        yield _GAP.format("100 ns")
    if len(heads) > 1 and shared:
        yield re.sub(r"\n(?=[\w\[])", "\n# ", _PAIR)
    if "energy" in fields:
        highest = max(int(_finite(head["energy"]).max(initial=255)) for head in heads)
        yield _SPECTRUM.format(1 << highest.bit_length())


def _finite(values: Any) -> Any:
    import numpy as np

    return values[np.isfinite(values)].astype(np.float64)


def _commented_keys(found: "Found", several: bool) -> Iterator[str]:
    """The keys that a source may need next, as comments."""
    from daqmill.section import meanings
    from daqmill.sources.encoded import EncodedSource

    if several and found.by == "time":
        yield '# offset = "0 ns"  # This is added to its times; see `daqmill check --offsets`.'
    elif several:
        yield "# offset = 0  # This is added to its trigger numbers."
    for key, meaning in meanings(type(found.source)).items():
        if key not in EncodedSource.model_fields and key not in found.likely.keys:
            yield f"# {key} = ...  # {meaning}"
