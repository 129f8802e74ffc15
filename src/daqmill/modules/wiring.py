"""From `[modules.*]` to the checked graph of each source."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, NamedTuple

from daqmill.components.model.code import Code, bind, find
from daqmill.config.modules import Module
from daqmill.config.schema import Config
from daqmill.errors import ConfigError, suggest
from daqmill.modules import transport
from daqmill.modules.host import Host
from daqmill.modules.ports import InPort, OutPort
from daqmill.modules.source import ModuleSource
from daqmill.sources.address import module_of

YIELDED = "out"  # the port of what a generator yields
_CALLBACKS = ("on_input", "on_ready", "on_end")


class Outlet(NamedTuple):
    module: str
    port: str

    def __str__(self) -> str:
        return f"{self.module}.{self.port}"


@dataclass(frozen=True)
class Node:
    table: Module
    code: Code
    arguments: dict[str, type]  # each is an InPort, an OutPort or the Host
    feeds: dict[str, Outlet] = field(default_factory=dict)  # by input port

    @property
    def synchronous(self) -> bool:
        return not inspect.isclass(self.code.target)

    @property
    def generator(self) -> bool:
        return inspect.isgeneratorfunction(self.code.target)

    @property
    def inputs(self) -> list[str]:
        return [name for name, kind in self.arguments.items() if kind is InPort]

    @property
    def outputs(self) -> list[str]:
        named = [name for name, kind in self.arguments.items() if kind is OutPort]
        return named + [YIELDED] * self.generator


@dataclass(frozen=True)
class Graph:
    """The modules of one source."""

    nodes: dict[str, Node]
    outlet: Outlet  # what the source reads
    directory: Path


def graph_of(config: Config, name: str) -> Graph | None:
    """The modules of the source `name`, or None if it has none."""
    source, where = config.sources[name], f"sources.{name}"
    if isinstance(source, ModuleSource) and source.use:
        table = Module.model_construct(None, use=source.use, **(source.model_extra or {}))
        return lone(table, config.directory, where, ModuleSource.model_fields)
    if (reference := module_of(str(getattr(source, "url", "")))) is not None:
        return wire(config.modules, config.directory, reference, f"{where}.url")
    return None


def lone(table: Module, directory: Path, where: str, reserved: Iterable[str]) -> Graph:
    """The graph of a source that names its one module itself, among its `reserved` keys."""
    node, name = _node(table, directory, where, reserved), table.use.rpartition(":")[2]
    if node.inputs or len(node.outputs) != 1:
        raise ConfigError(f"{where}.use: needs one output and no input; wire others in [modules]")
    return Graph({name: node}, Outlet(name, node.outputs[0]), directory)


def wire(tables: Mapping[str, Module], directory: Path, reference: str, where: str) -> Graph:
    """The graph of the source whose `url`, at key `where`, has `reference` after module://."""
    linked = {
        name: {ref.partition(".")[0] for ref in t.inputs.values()} for name, t in tables.items()
    }
    names = {reference.partition(".")[0]}
    while more := {n for a, b in linked.items() if names & {a, *b} for n in (a, *b)} - names:
        names |= more
    nodes = {
        name: _node(table, directory, f"modules.{name}", Module.model_fields)
        for name, table in tables.items()
        if name in names
    }
    outlet = _outlet(reference, nodes, tables, where)
    readers = {outlet: where}
    for name, node in nodes.items():
        _connect(name, nodes, tables, readers)
        _check_thread(f"modules.{name}.thread", node, nodes)
    for name, node in nodes.items():
        for port in node.outputs:
            if Outlet(name, port) not in readers:
                raise ConfigError(f"modules.{name}: nothing reads its output {port!r}")
    try:
        TopologicalSorter({name: linked[name] for name in nodes}).prepare()
    except CycleError as error:
        raise ConfigError(f"modules: {' -> '.join(error.args[1])} is a circle") from None
    return Graph(nodes, outlet, directory)


def _node(table: Module, directory: Path, where: str, reserved: Iterable[str]) -> Node:
    target, given = find(table.use, directory, where), table.model_extra or {}
    if inspect.iscoroutinefunction(target) or inspect.isasyncgenfunction(target):
        raise ConfigError(f"{where}.use: an asynchronous module is a class with callbacks")
    try:
        signature = inspect.signature(target, eval_str=True).parameters
    except (NameError, AttributeError, ValueError) as error:
        raise ConfigError(f"{where}.use: its signature cannot be read: {error}") from None
    settable = [name for name, p in signature.items() if p.kind == p.KEYWORD_ONLY]
    arguments = {name: p.annotation for name, p in signature.items() if name not in settable}
    for name, kind in arguments.items():
        if kind not in (InPort, OutPort, Host):
            raise ConfigError(
                f"{where}.use: annotate {name!r} as InPort, OutPort or Host; "
                "parameters are the arguments after `*`"
            )
    for name in set(settable).intersection(reserved):
        raise ConfigError(f"{where}.use: its parameter {name!r} is a key of this table; rename it")
    node = Node(table, bind(target, "resource", given, directory, where, reserved), arguments)
    if node.generator and YIELDED in arguments:
        raise ConfigError(f"{where}.use: {YIELDED!r} is the port of what it yields; rename yours")
    if not node.synchronous:
        _check_callbacks(target, node, where)
    if target is transport.read:
        transport.check(directory, where, node.code.values)
    return node


def _check_callbacks(target: Any, node: Node, where: str) -> None:
    for name in dir(target):
        if name.startswith("on_") and name not in _CALLBACKS and "did" in suggest(name, _CALLBACKS):
            raise ConfigError(f"{where}.use: {name!r} is no callback; {suggest(name, _CALLBACKS)}")
    if node.inputs and not hasattr(target, "on_input"):
        raise ConfigError(f"{where}.use: class {target.__name__} has inputs, but no `on_input`")


def _connect(
    name: str, nodes: dict[str, Node], tables: Iterable[str], readers: dict[Outlet, str]
) -> None:
    node = nodes[name]
    for port, reference in node.table.inputs.items():
        key = f"modules.{name}.inputs.{port}"
        if port not in node.inputs:
            raise ConfigError(f"{key}: is no input port; {suggest(port, node.inputs)}")
        node.feeds[port] = outlet = _outlet(reference, nodes, tables, key)
        if readers.setdefault(outlet, key) != key:
            raise ConfigError(
                f"{key}: {readers[outlet]} reads {outlet} already; a port has one reader"
            )
    for port in node.inputs:
        if port not in node.feeds:
            raise ConfigError(f"modules.{name}.inputs.{port}: is missing")


def _outlet(reference: str, nodes: dict[str, Node], tables: Iterable[str], key: str) -> Outlet:
    name, _, port = reference.partition(".")
    if name not in nodes:
        raise ConfigError(f"{key}: there is no module {name!r}; {suggest(name, tables)}")
    outputs = nodes[name].outputs
    if not port and len(outputs) == 1:
        return Outlet(name, outputs[0])
    if port not in outputs:
        choices = suggest(reference, (f"{name}.{output}" for output in outputs))
        raise ConfigError(f"{key}: {reference!r} names no one output; {choices}")
    return Outlet(name, port)


def _check_thread(key: str, node: Node, nodes: dict[str, Node]) -> None:
    owners = [
        name
        for name, other in nodes.items()
        if not other.synchronous and other.table.thread in (None, name)
    ]
    if (thread := node.table.thread) and node.synchronous:
        raise ConfigError(f"{key}: a synchronous module blocks, so it cannot share a thread")
    if thread and thread not in owners:
        raise ConfigError(
            f"{key}: {thread!r} is no asynchronous module of this source with a thread of its "
            f"own; {suggest(thread, owners)}"
        )
