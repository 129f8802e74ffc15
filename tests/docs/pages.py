"""The pages of the manual, and what following one from top to bottom does.

| block | what is done with it |
|---|---|
| first line `# NAME.SUFFIX` | appended to that file |
| toml | must fit the schema; a part of a configuration will do |
| python | run, all of a page in one namespace; `python norun` is only compiled |
| console | each `$ ` line is run, and must exit with 0, or as a trailing `# exit N` says |
| sh | not run, but each `daqmill` command must parse, and each `make` target exist |

`<!-- samples: GLOB -->` brings real data files. Without those the page is checked, but not run.
"""

import os
import pkgutil
import re
import shlex
import subprocess
import sys
import textwrap
import tomllib
from dataclasses import dataclass
from importlib import import_module
from itertools import takewhile
from pathlib import Path

import typer

from daqmill import cli
from daqmill.components.model.code import bind, find
from daqmill.config.components import Component
from daqmill.config.load import load
from daqmill.errors import ConfigError

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
_FENCE = re.compile(r"^( *)```(.*)\n([\s\S]*?)^\1```$", re.MULTILINE)


@dataclass
class Block:
    language: str
    text: str
    file: str | None
    line: int


def blocks(page):
    text = page.read_text()
    for fence in _FENCE.finditer(text):
        body = textwrap.dedent(fence[3])
        named = re.match(r"# ([\w/-]+\.\w+)\n", body)
        line = text.count("\n", 0, fence.start(3)) + bool(named)
        yield Block(fence[2], body[named.end() :] if named else body, named and named[1], line)


def prose(page):
    return _FENCE.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and anchor of each link within the project."""
    for target in re.findall(r"\]\(([^)\s:]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def follow(page, namespace, runs=True):
    """In the working folder."""
    for block in blocks(page):
        if block.file:
            Path(block.file).parent.mkdir(parents=True, exist_ok=True)
            with Path(block.file).open("a") as file:
                file.write(block.text)
        if block.language.startswith("python"):
            code = compile("\n" * block.line + block.text, page, "exec")
            if runs and block.language == "python":
                exec(code, namespace)
        elif block.language == "toml":
            _check_tables(tomllib.loads(Path(block.file).read_text() if block.file else block.text))
        elif block.language == "console" and runs:
            for command in re.findall(r"^\$ (.*)", block.text.replace("\\\n", ""), re.MULTILINE):
                _run(command)
        elif block.language in ("sh", "console"):
            for command in block.text.replace("\\\n", "").splitlines():
                if block.language == "sh" or command.startswith("$ "):
                    _parse(command.removeprefix("$ "))


def _check_tables(tables):
    if "project" in tables:
        return
    tables = {"sources": {"any": {"format": "simulator"}}} | tables
    try:
        config = load(tables | {"build": {"by": "time"} | tables.get("build", {})})
    except ConfigError as by_time:
        try:
            config = load(tables | {"build": {"by": "number"} | tables.get("build", {})})
        except ConfigError as by_number:
            raise by_time from by_number
    for table, sections in config:
        for name, section in sections.items() if isinstance(sections, dict) else ():
            home = section.use.rpartition(":")[0] if isinstance(section, Component) else None
            if home == "" or (home and Path(home).exists()):
                kind = type(section).__name__.lower()
                target = find(section.use, config.directory, name)
                bind(target, kind, section.model_extra, config.directory, f"{table}.{name}")


def _run(command):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        ["bash", "-o", "pipefail", "-c", command],
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )
    expected = re.search(r"# exit (\d)", command)
    assert result.returncode == (int(expected[1]) if expected else 0), (command, result.stderr)


def _parse(command):
    if not command.startswith(("daqmill ", "make ")):
        return
    program, verb, *words = shlex.split(command, comments=True)
    if program == "make":
        assert re.search(rf"^{verb}:", (ROOT / "Makefile").read_text(), re.MULTILINE), command
    elif not verb.startswith("-"):
        for module in pkgutil.iter_modules(cli.__path__):
            import_module(f"daqmill.cli.{module.name}")
        own = takewhile(lambda word: word[0] not in "|&>", words)
        typer.main.get_command(cli.app).commands[verb].make_context(verb, list(own))
