"""The pages of the manual, and what following one from top to bottom does.

| block | what is done with it |
|---|---|
| first line `# NAME.SUFFIX` | It is appended to that file. |
| toml | It must fit the schema. A part of a configuration will do. |
| python | It is run, in one namespace for the whole page. `python norun` is only compiled. |
| pycon | It is run in that namespace by doctest, so it must print what the page shows. |
| console | Each `$ ` line is run, and must exit with 0, or as a trailing `# exit N` says. |
| sh | It is not run, but each `daqmill` command must parse, and each `make` target must exist. |

A console line that ends in `&` goes on in the background until the end of the page.
`<!-- port: N -->` has that number replaced by a free port throughout the page.
`<!-- samples: GLOB -->` brings real data files. Without those the page is checked, but not run.
"""

import doctest
import os
import pkgutil
import re
import shlex
import subprocess
import sys
import textwrap
import tomllib
from contextlib import ExitStack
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
from daqmill.launch.broker import free_ports
from tools.harness import stack

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
_FENCE = re.compile(r"^( *)```(.*)\n([\s\S]*?)^\1```$", re.MULTILINE)


@dataclass
class Block:
    """A fenced block of a page, and the file that its first line names, if any."""

    language: str
    text: str
    file: str | None
    line: int


def blocks(page):
    text = page.read_text()
    ports = re.findall(r"<!-- port: (\d+) -->", text)
    for shown, free in zip(ports, free_ports(len(ports)), strict=True):
        text = re.sub(rf"\b{shown}\b", str(free), text)
    for fence in _FENCE.finditer(text):
        body = textwrap.dedent(fence[3])
        named = re.match(r"# ([\w/-]+\.\w+)\n", body)
        line = text.count("\n", 0, fence.start(3)) + bool(named)
        yield Block(fence[2], body[named.end() :] if named else body, named and named[1], line)


def prose(page):
    return _FENCE.sub("", page.read_text())


def anchors(page):
    """The anchors of the page's headings, as GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and anchor of each link within the project."""
    for target in re.findall(r"\]\(([^)\s:]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def follow(page, namespace, runs=True):
    """Do in the working directory what the page says. Without `runs`, only check its blocks."""
    with ExitStack() as background:
        _follow(page, namespace, runs, background)


def _follow(page, namespace, runs, background):
    for block in blocks(page):
        if block.file:
            Path(block.file).parent.mkdir(parents=True, exist_ok=True)
            with Path(block.file).open("a") as file:
                file.write(block.text)
        if block.language.startswith("python"):
            code = compile("\n" * block.line + block.text, page, "exec")
            if runs and block.language == "python":
                exec(code, namespace)
        elif block.language == "pycon" and runs:
            _run_session(page, block, namespace)
        elif block.language == "toml":
            _check_tables(tomllib.loads(Path(block.file).read_text() if block.file else block.text))
        elif block.language == "console" and runs:
            for command in re.findall(r"^\$ (.*)", block.text.replace("\\\n", ""), re.MULTILINE):
                _run(command, background)
        elif block.language in ("sh", "console"):
            for command in block.text.replace("\\\n", "").splitlines():
                if block.language == "sh" or command.startswith("$ "):
                    _parse(command.strip().removeprefix("$ "))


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


def _run_session(page, block, namespace):
    session = doctest.DocTestParser().get_doctest(block.text, {}, page.name, str(page), block.line)
    session.globs, report = namespace, []
    result = doctest.DocTestRunner(verbose=False).run(session, out=report.append, clear_globs=False)
    assert not result.failed, "".join(report)


def _run(command, background):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path}
    if command.endswith("&"):
        process = subprocess.Popen(shlex.split(command[:-1]), env=environment)
        background.enter_context(process)
        background.callback(process.kill)
        return
    if re.fullmatch(r"daqmill [^$`|&;<>*?~(\[{]*", command):  # It needs no shell.
        result = stack.command(*shlex.split(command, comments=True)[1:], env=environment)
    else:
        shell = ["bash", "-o", "pipefail", "-c", command]
        result = subprocess.run(shell, env=environment, capture_output=True, text=True)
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
