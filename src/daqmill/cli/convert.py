"""`daqmill convert`: an ordinary run that reads some files and writes one."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer

from daqmill.cli.options import EXIT_DEGRADED, Settings
from daqmill.errors import RESUME_ADVICE, ConfigError, RunError, suggest


def convert(
    inputs: Annotated[
        list[str], typer.Argument(metavar="INPUT", help="Data files, globs or a run directory.")
    ],
    target: Annotated[Path, typer.Argument(help="The file to write, such as events.parquet.")],
    format: Annotated[
        str | None, typer.Option(help="The format to write. By default, the target's suffix says.")
    ] = None,
    gap: Annotated[
        str | None,
        typer.Option(help='Split time-stamped hits into events at this gap, such as "100 ns".'),
    ] = None,
    settings: Settings = None,
) -> None:
    """Convert data from one format to another. Files of several front ends are built together."""
    from daqmill.cli.display import progress_bar
    from daqmill.config.load import load
    from daqmill.disk.durable import rename
    from daqmill.launch.run import take_run
    from daqmill.runs import set_aside
    from daqmill.runs.reading import Run

    asides = target.with_name(f"{target.name}.{set_aside.NAME}")
    for path in target, asides, set_aside.bulk_path(asides):
        if path.exists():
            raise ConfigError(f"{path}: exists already; the last name must be that of a new file")
    gzipped = target.suffix.lower() == ".gz"
    suffix = Path(target.stem).suffix if gzipped else target.suffix
    tables = _configuration(inputs, format or suffix[1:], gzipped, gap, settings or [])
    try:
        scratch = TemporaryDirectory(prefix=f".{target.name}-", dir=target.parent)
    except OSError as error:
        raise ConfigError(f"{target}: cannot write in that directory: {error.strerror}") from None
    with scratch as output, progress_bar() as progress:
        config = load(tables | {"output": output}, settings or ())
        directory, failure = take_run(config, None, False, progress)
        if failure:
            raise RunError(f"{target} was not written: {failure.removesuffix(RESUME_ADVICE)}")
        summary, parts = Run(directory).summary, list(directory.glob("events[-.]*"))
        if summary["stopped_at"] is not None:
            raise RunError(f"{target} was not written: the run was stopped before its input ended")
        if len(parts) != 1:
            raise ConfigError("--set: convert writes one file; to get several, use `daqmill run`")
        rename(parts[0], target)
        if summary["set_aside"]:
            rename(directory / set_aside.NAME, asides)
        if (bulk := set_aside.bulk_path(directory / set_aside.NAME)).exists():
            rename(bulk, set_aside.bulk_path(asides))
    level = config.outputs["events"].level
    count = summary["levels"].get(level, {}).get("built", 0)
    print(f"{target}: {count:,} {level}s from {', '.join(config.sources)}")
    notes = list(summary["warnings"])
    if summary["incomplete"]:
        notes.append(f"{summary['incomplete']:,} events lack a source")
    if summary["set_aside"]:
        notes.append(f"{summary['set_aside']:,} records are set aside in {asides}")
    for note in notes:
        print(f"warning: {note}", file=sys.stderr)
    raise typer.Exit(EXIT_DEGRADED if summary["status"] == "degraded" else 0)


def _configuration(
    inputs: list[str], format: str, gzipped: bool, gap: str | None, settings: list[str]
) -> dict[str, Any]:
    """The tables of a run that reads `inputs` and writes one file in `format`."""
    from daqmill import plugins
    from daqmill.formats.recognise import survey
    from daqmill.outputs.parts import FileOutput
    from daqmill.outputs.raw import RawFileOutput
    from daqmill.outputs.spool import TableOutput
    from daqmill.units import picoseconds

    formats = {point.name: point.load() for point in plugins.installed("outputs")}
    formats = {name: kind for name, kind in formats.items() if issubclass(kind, FileOutput)}
    if format.lower() not in formats:
        raise ConfigError(
            f"cannot write {format!r}, as the suffix or --format says; {suggest(format, formats)}"
        )
    if gzipped and not issubclass(formats[format.lower()], RawFileOutput):
        raise ConfigError(f"format {format} has its own compression; leave out .gz")
    found = survey(inputs)
    given = {setting.partition("=")[0].strip() for setting in settings}
    for name, each in found.found.items():
        for key in {f"sources.{name}.{key}" for key in each.likely.guesses} - given:
            raise ConfigError(f"{each.likely.doubt}; add --set {key}=VALUE")
    for warning in found.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    output = {"format": format, "level": found.level, "max_size": "1000 TB"}
    if gzipped:
        output["compression"] = "gzip"
    tables = {"build": found.build, "sources": found.sources, "outputs": {"events": output}}
    if gap:
        if found.level != "timeslice":
            raise ConfigError("--gap: the input has events already")
        try:
            picoseconds(gap)
        except ValueError as error:
            raise ConfigError(f"--gap: {error}") from None
        tables["unfolders"], output["level"] = {"events": {"use": "gap", "gap": gap}}, "event"
    elif issubclass(formats[format.lower()], TableOutput):
        for source in found.sources.values():
            if source["format"] == "run":
                source["verbatim"] = True
    return tables
