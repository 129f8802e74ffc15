"""`daqmill dump`: print the events of a run or of a file."""

import json
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer

from daqmill.cli import app
from daqmill.errors import ConfigError

_MOST_ITEMS = 64
_WORDS_A_LINE = 8


@app.command()
def dump(
    path: Annotated[Path, typer.Argument(help="A run folder, one of its files, or a data file.")],
    count: Annotated[int, typer.Option("-n", "--count", min=0, help="How many to print.")] = 10,
    everything: Annotated[bool, typer.Option("--all", help="Print all of them.")] = False,
    skip: Annotated[int, typer.Option(min=0, help="How many to pass over first.")] = 0,
    output: Annotated[str | None, typer.Option(help="Which output of a run.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object a line.")] = False,
) -> None:
    """Print the first events of a run, or of a file."""
    damage: list[str] = []
    title, records = _contents(path, output, skip, damage)
    if not as_json:
        print(title)
    for record in islice(records, None if everything else count):
        if as_json:
            print(json.dumps(record, default=lambda v: v.hex() if type(v) is bytes else str(v)))
        else:
            print("\n".join(_lines(record, "")))
    for detail in damage:
        print(f"daqmill: {detail}", file=sys.stderr)
    if damage:
        raise typer.Exit(3)


def _contents(
    path: Path, output: str | None, skip: int, damage: list[str]
) -> tuple[str, Iterator[dict[str, Any]]]:
    from daqmill.outputs import aside, reading, stored
    from daqmill.sources.recognise import recognise

    if path.is_dir() or (path.name in reading.RECORDS and reading.is_run(path.parent)):
        run = reading.open(path if path.is_dir() else path.parent)
        counts = (
            f"{run.summary[n]:,} {n}" for n in ("events", "accepted", "incomplete", "set_aside")
        )
        title = f"{run.folder}: {run.summary['status']}, {', '.join(counts).replace('_', ' ')}"
        if path.name == aside.NAME:
            return title, islice(run.asides(), skip, None)
        if not path.is_dir():
            return title, iter([run.summary])
        return title, _records(run.tables(output) if run.outputs else iter(()), skip)
    if part := reading.part_of(path):
        run = reading.open(path.parent)
        if part[0] in run.outputs and part[1] in run.parts(part[0]):
            return f"{path}: output {part[0]}", _records(run.tables(part[0], None, part[1:]), skip)
    if not path.exists():
        raise ConfigError(f"{path}: no such file or folder")
    source = recognise(path).source
    if source.format == "run" and (format := stored.table_format(path)):
        return f"{path}: {format.suffix}", _records(stored.read_table(format, path), skip)

    def tables() -> Iterator[Any]:
        for chunk in stored.chunks(source, 1 << 20):
            damage.extend(flaw.detail for flaw in chunk.damage)
            for note in chunk.notes:
                print(f"warning: {path}: {note}", file=sys.stderr)
            yield stored.rows_to_arrow(source, chunk.rows)

    return f"{path}: {source.format}, with raw keys in file order", _records(tables(), skip)


def _records(tables: Iterator[Any], skip: int) -> Iterator[dict[str, Any]]:
    for table in tables:
        for start in range(skip, len(table), 16):
            yield from table.slice(start, 16).to_pylist()
        skip = max(skip - len(table), 0)


def _nests(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value[:1])


def _text(value: Any) -> str:
    if isinstance(value, list):
        more = [f"... {len(value):,} in all"] * (len(value) > _MOST_ITEMS)
        return f"[{', '.join([*map(_text, value[:_MOST_ITEMS]), *more])}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}={_text(item)}" for name, item in value.items()) + "}"
    return value if isinstance(value, str) and value.isidentifier() else repr(value)


def _lines(record: dict[str, Any], indent: str) -> Iterator[str]:
    """Plain values on one line, and below it the lists of records and the raw words."""
    words = record.get("words") if isinstance(record.get("words"), list) else None
    yield indent + "  ".join(
        f"{name}=({len(words)})" if value is words and words else f"{name}={_text(value)}"
        for name, value in record.items()
        if not _nests(value) and (value != [] or name not in ("missing", "flags", "triggers"))
    )
    for at in range(0, len(words or ()), _WORDS_A_LINE):
        line = (words or [])[at : at + _WORDS_A_LINE]
        yield f"{indent}  " + " ".join(f"{w:08x}" if type(w) is int else _text(w) for w in line)
    for name, items in record.items():
        if _nests(items):
            yield f"{indent}  {name} ({len(items):,})"
            for item in items[:_MOST_ITEMS]:
                yield from _lines(item or {}, indent + "    ")
            if len(items) > _MOST_ITEMS:
                yield f"{indent}    ... --json shows all"
