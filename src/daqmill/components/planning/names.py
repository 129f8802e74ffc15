"""What the names of a component's inputs stand for."""

import inspect
from collections.abc import Mapping

from daqmill.components.model.code import Code
from daqmill.components.model.graph import SPECIAL, TIMESLICE, Graph, Input, Level, Node
from daqmill.errors import ConfigError, suggest


def asked_for(graph: Graph, node: Node, code: Code) -> dict[str, str]:
    """By argument, the name of what it gets."""
    given, names = node.section.inputs, list(code.arguments)
    wanted = {name: name for name in names}
    # An unfolder splits the sources' collections, or else all that its parents started with.
    raw = graph.levels[node.level].raw
    read = {source.collection_name for source in graph.config.sources.values()}
    raw = [name for name in raw if name in read] or raw
    if code.stepwise:
        texts = code.declared.inputs or (raw if node.kind == "unfolder" else ())
        wanted = {text.rpartition(".")[2]: text for text in texts}
        names = list(wanted)
    if not isinstance(given, Mapping):
        if len(given) > len(names) and not code.variadic:
            raise ConfigError(f"{node.where}.inputs: too many; it takes {', '.join(names)}")
        keys = [text.rpartition(".")[2] for text in given] if code.variadic else names
        given = dict(zip(keys, given, strict=False))
    for name in given:
        if name not in names and not code.variadic:
            raise ConfigError(f"{node.where}.inputs: no argument {name!r}; {suggest(name, names)}")
    if code.variadic and node.kind == "unfolder" and given.keys() <= wanted.keys():
        wanted |= {name: name for name in raw}
    return wanted | dict(given)


def add_inputs(graph: Graph, node: Node, code: Code, absent: set[str]) -> None:
    for argument, text in asked_for(graph, node, code).items():
        optional = (
            code.arguments.get(argument, inspect.Parameter.empty) is not inspect.Parameter.empty
        )
        home = node.child if node.kind == "folder" else node.level
        unknown = text == argument and text not in _names(graph, graph.levels[home])
        if not (optional and (unknown or text.removeprefix("own.").partition(".")[0] in absent)):
            node.inputs[argument] = resolve(graph, node, text, f"{node.where}.inputs.{argument}")


def _names(graph: Graph, level: Level) -> list[str]:
    sources = graph.config.sources.items()
    names = [name for name, source in sources if source.collection_name in level.makers]
    return [*level.makers, *names, *SPECIAL, *graph.resources]


def resolve(graph: Graph, node: Node, text: str, key: str) -> Input:
    prefix, _, name = text.rpartition(".")
    alone, prefix = prefix.startswith("own."), prefix.removeprefix("own.")
    own = graph.levels[node.level]
    level, relation = own, "own"
    if not prefix and node.kind == "folder":
        level, relation = graph.levels[node.child], "children"
    elif not prefix and node.reach and node.kind != "join" and name not in SPECIAL:
        relation = "siblings"
    elif prefix not in ("", "own", own.name):
        level = graph.level(prefix, key)
        if prefix not in own.ancestors and not level.intervals:
            raise ConfigError(f"{key}: {prefix!r} is no parent of {own.name!r}; fold it first")
        widens = node.reach and node.kind != "join" and not alone and name not in SPECIAL
        relation = "parents" if widens and prefix == TIMESLICE else "parent"
    names, sources = _names(graph, level), graph.config.sources
    if name not in names or "/" in name:
        above = [other for other in graph.levels.values() if name in other.makers]
        fix = suggest(name, (name for name in names if "/" not in name))
        if above and (above[0].intervals or above[0].name in level.ancestors):
            fix = f'for the parent\'s, ask for "{above[0].name}.{name}"'
        raise ConfigError(f"{key}: level {level.name!r} has no {name!r}; {fix}")
    sharing = [other for other, source in sources.items() if source.collection_name == name]
    if names.count(name) - (sharing == [name]) > 1:
        raise ConfigError(
            f"{key}: {name!r} is ambiguous, as collections, sources and resources share one set "
            "of names; rename one"
        )
    if name == "random" and relation != "own":
        raise ConfigError(f'{key}: random numbers are for its own level; ask for "own.random"')
    if name in graph.resources:
        return Input("resource", "", name)
    if name in level.makers or name in SPECIAL:
        return Input(relation, level.name, name)
    return Input(relation, level.name, sources[name].collection_name, list(sources).index(name))
