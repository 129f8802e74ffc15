"""The generator of the manual's pages that follow from the source. `make docs` runs it."""

import inspect
import json
import re
from collections.abc import Iterable, Iterator
from datetime import date
from fractions import Fraction
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from daqmill import plugins, units
from daqmill.components.model.declare import Declaration
from daqmill.config import components
from daqmill.config.alarms import AlarmSettings
from daqmill.config.schema import Build, Config
from daqmill.outputs.parts import FileOutput
from daqmill.outputs.sink import Output
from daqmill.section import Section, meanings
from daqmill.sources.encoded import EncodedSource
from daqmill.sources.source import KeyDifference, Source

ROOT = Path(__file__).parents[1]
REQUIRED = inspect.Parameter.empty

CONFIGURATION = """\
# Configuration

This page lists every key of a [configuration file](../operating/running.md). The
[glossary](../architecture.md#glossary) explains words such as SEB, ATP, tap and slice.

Keys may be in any letter case, and an unknown key is refused. A name that you choose starts with a
letter, and has up to 48 letters, digits, `_` and `-`.

| type | how to write it |
|---|---|
| time | Write `"100 ns"` or `"1/512 ns"`, with `ps`, `ns`, `us`, `ms`, `s`, `min` or `h`, or with the words `seconds`, `minutes`, `hours` or `days`. A `tick` may also be a clock's frequency, such as `"125 MHz"`. |
| size | Write `"4 MB"`, with `B`, `kB`, `MB`, `GB`, `TB`, `KiB`, `MiB` or `GiB`. |
| path | A relative path starts from the directory of the configuration file. |
| date | Write `2025-03-18T14:30:00+01:00`, without quotes. |
"""  # noqa: E501

PROTOCOL = """\
# Protocol

You need this page only to change daqmill, or to debug its traffic. It lists the messages between
the [services](../architecture.md), and their parts. [proto/](../../proto/daqmill/wire/) has their
fields. Any message may be lost, repeated or late.

An SEB (sub-event buffer) reads one source. The controller cuts the run into slices, which are
ranges of keys, that is of times or trigger numbers. An ATP (assembly and trigger processor) builds
a slice from the rows of all SEBs, and the tap writes its events. `Announce` to `Flush` are the
eight messages of PHENIX's event builder, but each is sent for a slice instead of an event.

Each process has one exclusive queue. Messages go from `amq.direct` to an exchange for each of its
services' addresses, and from there to that queue. The broker deletes all these when the process
ends. The queue by which a controller claims its live sources is durable instead, and outlasts a
broken connection by 5 s. Messages are not persistent, and are acknowledged on receipt. Each is an
`Envelope`, which is sealed with a hash of the configuration and the secret. With a list of a
cluster's nodes, a process has two more queues, which get numbered copies of its messages.
"""

_COLUMNS = ["key", "type", "default", "meaning"]
_TYPE_NAMES = {bool: "true or false", int: "integer", float: "number", str: "text", Path: "path"}
_UNIT_TEXTS = {"time": units.time_text, "size": units.size_text}


def table(*rows: Iterable[str]) -> str:
    head, *body = ([cell.replace("|", "\\|") for cell in row] for row in rows)
    lines = [f"| {' | '.join(row)} |" for row in (head, *body)]
    return "\n".join([lines[0], "|" + "---|" * len(head), *lines[1:]]) + "\n" if body else ""


def summary(documented: Any) -> str:
    return " ".join((documented.__doc__ or "").partition("\n\n")[0].split()) + "\n"


def type_of(hint: Any) -> str:
    origin, arguments = get_origin(hint), get_args(hint)
    if hint == KeyDifference:
        return "time or integer"
    if origin is Annotated:
        spellers = [getattr(mark, "func", None) for mark in arguments[1:]]
        unit = next((word for word, speller in _UNIT_TEXTS.items() if speller in spellers), None)
        return unit or type_of(arguments[0])
    if origin in (Union, UnionType):
        members = [member for member in arguments if member is not NoneType]
        if members == [int, str]:
            return "time or integer"
        return " or ".join(dict.fromkeys(map(type_of, members)))
    if origin is Literal:
        return ", ".join(f"`{json.dumps(choice)}`" for choice in arguments)
    if origin in (dict, tuple, list):
        return "table" if origin is dict else "list"
    if inspect.isclass(hint) and issubclass(hint, date):
        return "date"
    return (_TYPE_NAMES | {Fraction: "number"}).get(hint, "table")


def row(key: str, hint: Any, default: Any, meaning: str) -> list[str]:
    kind = type_of(hint)
    if default is REQUIRED:
        shown = "required"
    elif default in (None, (), {}):
        shown = ""
    else:
        spelt = _UNIT_TEXTS[kind](default) if kind in _UNIT_TEXTS else default
        shown = f"`{json.dumps(spelt, default=str)}`"
    return [f"`{key}`", kind, shown, meaning]


def grouped(title: str, groups: dict[str, list[list[str]]]) -> str:
    rows = [["" if at else name, *row] for name in groups for at, row in enumerate(groups[name])]
    return table([title, *_COLUMNS], *rows)


def keys(rows: Iterable[list[str]]) -> str:
    return table(_COLUMNS, *rows)


def rows_of(section: type[Section], but: type[Section] = Section) -> list[list[str]]:
    """The keys of `section`, without those that it has unchanged from `but`."""

    def described(key: str, field: FieldInfo) -> list[str]:
        default = field.get_default(call_default_factory=True)
        default = REQUIRED if field.is_required() else default
        return row(key, field.rebuild_annotation(), default, texts.get(key, ""))

    texts, inherited = meanings(section), rows_of(but) if but is not Section else []
    rows = [described(key, field) for key, field in section.model_fields.items()]
    return [row for row in rows if row not in inherited and row[0] != "`format`"]


def parameters(function: Any) -> Iterator[list[str]]:
    for name, declared in inspect.signature(function, eval_str=True).parameters.items():
        if declared.kind == declared.KEYWORD_ONLY:
            marks = getattr(declared.annotation, "__metadata__", ())
            meaning = next((mark for mark in reversed(marks) if isinstance(mark, str)), "")
            yield row(name, declared.annotation, declared.default, meaning)


def own_plugins(group: str) -> list[tuple[str, Any]]:
    points = [p for p in plugins.installed(group) if p.module.startswith("daqmill.")]
    return [(point.name, point.load()) for point in sorted(points, key=lambda point: point.name)]


def formats(kind: str, base: type[Section], shared: type[Section], title: str) -> Iterator[str]:
    yield f"## {kind.title()}s\n"
    yield f"Each `[{kind}s.NAME]` has a `format`, the keys of that format, and these keys.\n"
    yield keys(rows_of(base))
    anchor = title.lower().replace(" ", "-")
    yield f"### {title}\n\n{keys(rows_of(shared, base))}"
    for name, section in own_plugins(f"{kind}s"):
        sharing = issubclass(section, shared)
        page = f"formats/{name}.md"
        words = [summary(section).strip()]
        if only_by := getattr(section, "only_by", None):
            words.append(f"It can be built only by {only_by}.")
        words += [f"See [its page]({page})."] * (ROOT / "docs/reference" / page).exists()
        words += [f"It also takes [these keys](#{anchor})."] * sharing
        yield f"### {kind.title()} `{name}`\n\n{' '.join(words).strip()}\n"
        yield keys(rows_of(section, shared if sharing else base))


def configuration() -> Iterator[str]:
    yield CONFIGURATION
    include = row("include", list[str], None, "Other files to read, which this file overrides.")
    yield f"## Top level\n\n{keys([include, *(row for row in rows_of(Config) if row[3])])}"
    yield f"## Build\n\n`[build]`: {summary(Build)}\n{keys(rows_of(Build))}"
    yield from formats("source", Source, EncodedSource, "Sources that read bytes")
    yield from formats("output", Output, FileOutput, "Outputs to files")
    tables = {name: get_args(field.annotation)[-1:] for name, field in Config.model_fields.items()}
    sections = {name: of[0] for name, of in tables.items() if of and _is_section(of[0])}
    component = components.Component
    kinds = {name: section for name, section in sections.items() if issubclass(section, component)}
    yield f"## Components\n\n{summary(component)}"
    own = {f"`[{name}.NAME]`": rows_of(section, component) for name, section in kinds.items()}
    yield grouped("table", {"all": rows_of(component)} | own)
    for name, section in sections.items():
        if name not in kinds:
            yield f"## {name.title()}\n\n`[{name}.NAME]`: {summary(section)}"
            yield keys(rows_of(section))
    yield f"## Alarms\n\n`[alarms]`: {summary(AlarmSettings)}\n{keys(rows_of(AlarmSettings))}"
    stage = components.ListedStage
    yield f"## Stages\n\n`[[stages]]`: {summary(stage)}\n{keys(rows_of(stage))}"
    change = components.ListedChange
    yield f"## Changes\n\n`[[changes]]`: {summary(change)}\n{keys(rows_of(change))}"
    yield "## Built-ins\n\n`use` can name these. [Algorithms](algorithms.md) has the details.\n"
    functions = {f"`{name}`": function for name, function in own_plugins("components")}
    rows = [[name, _kind(f), summary(f).strip()] for name, f in functions.items()]
    yield table(["`use`", "kind", "what it does"], *rows)
    yield grouped("`use`", {name: list(parameters(f)) for name, f in functions.items()})


def _is_section(hint: Any) -> bool:
    return inspect.isclass(hint) and issubclass(hint, Section)


def _kind(function: Any) -> str:
    return getattr(function, "__daqmill__", Declaration("module")).kind


def protocol() -> Iterator[str]:
    yield PROTOCOL
    text = (ROOT / "proto/daqmill/wire/messages.proto").read_text()
    comments = re.findall(r"((?:^//.*\n)+)message (\w+)", text, re.MULTILINE)
    rows = [[f"`{name}`", " ".join(lines.replace("//", "").split())] for lines, name in comments]
    yield table(["message", "meaning"], *rows)


def pages() -> dict[Path, str]:
    note = "<!-- Written by `make docs`: change the source, not this page. -->\n"
    return {
        ROOT / f"docs/reference/{page.__name__}.md": "\n".join([*filter(None, page()), note])
        for page in (configuration, protocol)
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
