"""`daqmill dump`: print the events of a run or of a file."""

import json
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer

from daqmill.cli.options import EXIT_DEGRADED
from daqmill.errors import ConfigError

# A longer list is cut short, so that one large event does not fill the terminal.
_MOST_ITEMS = 64
# So many hexadecimal words fit in a line of 80 characters.
_WORDS_PER_LINE = 8
# Only so much is turned into Python objects at a time, so that the first events come at once.
_STEP_BYTES = 1 << 16
# A data file is read in pieces of this size, for the same reason.
_READ_BYTES = 1 << 20


def dump(
    path: Annotated[
        Path, typer.Argument(help="A run directory, one of its files, or a data file.")
    ],
    count: Annotated[
        int, typer.Option("-n", "--count", min=0, help="How many events to print.")
    ] = 10,
    everything: Annotated[bool, typer.Option("--all", help="Print all events.")] = False,
    skip: Annotated[int, typer.Option(min=0, help="How many events to skip first.")] = 0,
    output: Annotated[
        str | None, typer.Option(help="The name of the output to print, if the run has several.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one JSON object for each event.")
    ] = False,
) -> None:
    """Print the first events of a run, or of a file."""
    from daqmill.runs.set_aside import as_text

    damage: list[str] = []
    title, records = _contents(path, output, skip, damage)
    if not as_json:
        print(title)
    encoder = json.JSONEncoder(default=as_text, check_circular=False)
    for record in islice(records, None if everything else count):
        print(encoder.encode(record) if as_json else "\n".join(_lines(record, "")))
    for detail in damage:
        print(f"daqmill: {detail}", file=sys.stderr)
    if damage:
        raise typer.Exit(EXIT_DEGRADED)


def _contents(
    path: Path, output: str | None, skip: int, damage: list[str]
) -> tuple[str, Iterator[dict[str, Any]]]:
    """A title, and the records in `path`. Reading them adds any damage in a file to `damage`."""
    from daqmill.formats.recognise import recognise
    from daqmill.runs import histograms, journal, raw_files, reading, set_aside, table_files
    from daqmill.runs.set_aside_reading import SetAsideReader

    if path.is_dir() or (path.name == set_aside.NAME and reading.is_run(path.parent)):
        run = reading.open(path if path.is_dir() else path.parent)
        counts = (
            f"{run.summary[n]:,} {n}" for n in ("events", "accepted", "incomplete", "set_aside")
        )
        title = f"{run.folder}: {run.summary['status']}, {', '.join(counts).replace('_', ' ')}"
        if path.name == set_aside.NAME:
            return title, islice(run.asides(), skip, None)
        return title, _records(run.tables(output) if run.outputs else iter(()), skip)
    if (part := reading.part_of(path)) and reading.is_run(path.parent):
        run, (series, number) = reading.open(path.parent), part
        if number in run.parts(series) and series.partition(".")[0] in run.outputs:
            return f"{path}: output {series}", _records(run.part(series, number), skip)
    if not path.exists():
        raise ConfigError(f"{path}: no such file or directory")
    if path.name.endswith(set_aside.NAME):
        records = SetAsideReader(path, path.stat().st_size).records()
        return f"{path}: data that were set aside", islice(records, skip, None)
    if path.name in (reading.SUMMARY, journal.NAME, histograms.HISTOGRAMS):
        raise ConfigError(
            f"{path}: holds no events; name its directory, or see report.html beside it"
        )
    found = recognise(path)
    source = found.source
    if found.likely.doubt:
        guesses = (f"; {key} is taken to be {value}" for key, value in found.likely.guesses.items())
        print(f"warning: {path}: {found.likely.doubt}{''.join(guesses)}", file=sys.stderr)
    if source.format == "run" and (format := table_files.table_format(path)):
        return f"{path}: {format.suffix}", _records(table_files.read_table(format, path), skip)

    def tables() -> Iterator[Any]:
        noted: set[str] = set()
        for chunk in raw_files.chunks(source, _READ_BYTES):
            damage.extend(flaw.detail for flaw in chunk.damage)
            for note in set(chunk.notes) - noted:
                noted.add(note)
                print(f"warning: {path}: {note}", file=sys.stderr)
            yield raw_files.rows_to_arrow(source, chunk.rows)

    records = _records(tables(), skip)
    if source.format == "midas":
        records = map(_with_bank_names, records)
    return f"{path}: {source.format}, with raw keys in file order", records


def _with_bank_names(event: dict[str, Any]) -> dict[str, Any]:
    from daqmill.formats.midas.banks import bank_name

    return event | {"fragments": [{"bank": bank_name(f["id"])} | f for f in event["fragments"]]}


def _records(tables: Iterator[Any], skip: int) -> Iterator[dict[str, Any]]:
    for table in tables:
        step = 1 + _STEP_BYTES * len(table) // (table.nbytes + 1)
        for start in range(skip, len(table), step):
            yield from table.slice(start, step).to_pylist()
        skip = max(skip - len(table), 0)


def _is_list_of_records(value: Any) -> bool:
    return type(value) is list and bool(value) and type(value[0]) is dict


def _text(value: Any) -> str:
    if isinstance(value, list):
        more = [f"... {len(value):,} in all"] * (len(value) > _MOST_ITEMS)
        return f"[{', '.join([*map(_text, value[:_MOST_ITEMS]), *more])}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}={_text(item)}" for name, item in value.items()) + "}"
    return value if isinstance(value, str) and value.isidentifier() else repr(value)


def _hexadecimal(words: Any) -> list[str] | None:
    """The lines that show raw 32-bit words, or None if `words` holds anything else."""
    with suppress(struct.error, TypeError):
        text, width = struct.pack(f">{len(words)}I", *words).hex(" ", 4), 9 * _WORDS_PER_LINE
        return [text[at : at + width - 1] for at in range(0, len(text), width)]
    return None


def _lines(record: dict[str, Any], indent: str) -> Iterator[str]:
    """A line with the plain values of a record, and then its raw words and nested records."""
    words = _hexadecimal(record["words"]) if "words" in record else None
    plain, nested = [], []
    for name, value in record.items():
        if type(value) is int:
            raw = words is not None and name == "id"
            plain.append(f"id=0x{value:08x}" if raw else f"{name}={value}")
        elif words and name == "words":
            plain.append(f"words=({len(value)})")
        elif _is_list_of_records(value):
            nested.append((name, value))
        elif value != [] or name not in ("missing", "flags", "triggers"):
            plain.append(f"{name}={_text(value)}")
    yield indent + "  ".join(plain)
    yield from (f"{indent}  {line}" for line in words or ())
    for name, items in nested:
        yield f"{indent}  {name} ({len(items):,})"
        for item in items[:_MOST_ITEMS]:
            yield from _lines(item or {}, indent + "    ")
        if len(items) > _MOST_ITEMS:
            yield f"{indent}    ... --json shows all"
