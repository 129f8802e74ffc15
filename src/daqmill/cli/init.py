"""`daqmill init`: a first configuration, for some data files or a simulated experiment."""

import json
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from daqmill.errors import ConfigError

if TYPE_CHECKING:
    from daqmill.formats.recognise import Found, Survey

_TOP = """\
# Paths are relative to this file. `daqmill check` tests it, and `daqmill run` takes a run.
output = "out"  # gets a directory for each run
"""

_SIMULATED = """
[build]
by = "time"  # merge hits by their time stamps; "number" groups fragments by trigger number

# Two detectors that see the same events. `daqmill init FILE...` writes sources for real data.
[sources.left]
format = "simulator"
id = 0
missing = 0.2  # the share of events that it does not see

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
[factories.clusters]  # of touching pixels
use = "pixel_clusters"
window = "200 ns"  # at most the gap above
"""

_PAIR = """
# An event is accepted if any trigger fires. For one of your own: use = "analysis.py:name".
[triggers.pair]
use = "multiplicity"
distinct = "source"
at_least = 2
"""

_SPECTRUM = """
[histograms.energy]  # in histograms.root
x = "hits.energy"
bins = 256
range = [0, {}]
"""

_OUTPUT = """
# Read it with daqmill.open("out").events, or look at it with `daqmill dump out`.
[outputs.events]
format = "parquet"  # or "arrow", "root"
select = "accepted"  # all events, until there are triggers; or "all", or trigger names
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
    """Write a commented configuration for some data files or, with none, for a simulation."""
    from daqmill.config.load import load
    from daqmill.formats.recognise import survey
    from daqmill.launch.check.preflight import check

    body = _SIMULATED + _GAP.format("100 ns") + _PAIR + _SPECTRUM.format(1024)
    if files:
        body = "\n".join(_tables(survey(files), config.absolute().parent))
    try:
        with config.open("x", encoding="utf-8") as file:
            file.write(_TOP + body + _OUTPUT)
    except OSError as error:
        raise ConfigError(f"{config}: {error.strerror}; name another with --config") from None
    try:
        check(load(config))
    except ConfigError as error:
        raise ConfigError(f"wrote {config}, but it needs an edit: {error}") from None
    print(f"wrote {config}; take a run with: daqmill run {shlex.quote(str(config))}")


def _keys(table: dict[str, Any]) -> Iterator[str]:
    return (f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in table.items())


def _tables(survey: "Survey", directory: Path) -> Iterator[str]:
    yield from ("", "[build]", *_keys(survey.build), "")
    if len(survey.sources) > 1:
        yield "# Each source is one front end. For files that follow each other, give one a glob."
    for name, table in survey.sources.items():
        url = table["url"]
        if Path(url).is_relative_to(directory):
            url = os.path.relpath(url, directory)
        yield from (f"[sources.{name}]", *_keys(table | {"url": url}))
        yield from (*_options(survey.found[name], len(survey.sources) > 1), "")
    if survey.level == "timeslice":
        yield from (table.lstrip() for table in _analysis(survey))


def _analysis(survey: "Survey") -> Iterator[str]:
    """The first steps for time-stamped hits, as far as their fields tell."""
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
        highest = max(int(head["energy"].max(initial=255)) for head in heads)
        yield _SPECTRUM.format(1 << highest.bit_length())


def _options(found: "Found", several: bool) -> Iterator[str]:
    """The keys that a source may need next, as comments."""
    from daqmill.section import meanings
    from daqmill.sources.encoded import EncodedSource

    if several and found.by == "time":
        yield '# offset = "0 ns"  # added to its times; `daqmill check --offsets` measures it'
    elif several:
        yield "# offset = 0  # added to its trigger numbers"
    for key, meaning in meanings(type(found.source)).items():
        if key not in EncodedSource.model_fields:
            yield f"# {key} = ...  # {meaning}"
