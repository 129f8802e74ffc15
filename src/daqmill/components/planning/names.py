"""Finds the collection, source or resource that the name of an input stands for."""

import inspect
from collections.abc import Mapping

from daqmill.components.model.graph import Graph, Level
from daqmill.components.model.nodes import (
    BUILT_IN_INPUTS,
    TIMESLICE,
    ComponentNode,
    FactoryNode,
    FolderNode,
    HistogramNode,
    Input,
    JoinNode,
    Node,
    Relation,
    UnfolderNode,
)
from daqmill.errors import ConfigError, suggest


def input_names(graph: Graph, node: ComponentNode) -> dict[str, str]:
    """By argument, the name of what it gets, such as "hits" or "timeslice.totals"."""
    code, given, arguments = node.code, node.section.inputs, list(node.code.arguments)
    names = {name: name for name in arguments}
    # An unfolder splits the sources' collections, or else all that its parents started with.
    raw = graph.levels[node.level].raw if isinstance(node, UnfolderNode) else []
    of_sources = {source.collection_name for source in graph.config.sources.values()}
    to_split = [name for name in raw if name in of_sources] or raw
    if code.is_stepwise:
        names = {text.rpartition(".")[2]: text for text in code.declared.inputs or to_split}
        arguments = list(names)
    if not isinstance(given, Mapping):
        if len(given) > len(arguments) and not code.takes_any_inputs:
            takes = ", ".join(arguments)
            raise ConfigError(f"{node.where}.inputs: there are too many; it takes {takes}")
        keys = [text.rpartition(".")[2] for text in given] if code.takes_any_inputs else arguments
        given = dict(zip(keys, given, strict=False))
    for name in given:
        if name not in arguments and not code.takes_any_inputs:
            fix = suggest(name, arguments)
            raise ConfigError(f"{node.where}.inputs: it has no argument {name!r}; {fix}")
    if code.takes_any_inputs and given.keys() <= names.keys():
        names |= {name: name for name in to_split}
    return names | dict(given)


def add_inputs(graph: Graph, node: ComponentNode, absent_levels: set[str]) -> None:
    """Resolve all inputs of a component. An optional one that does not exist is left out."""
    empty = inspect.Parameter.empty
    level = graph.levels[node.child if isinstance(node, FolderNode) else node.level]
    for argument, text in input_names(graph, node).items():
        optional = node.code.arguments.get(argument, empty) is not empty
        unknown = text == argument and text not in _names_at(graph, level)
        absent = text.removeprefix("own.").partition(".")[0] in absent_levels
        if not (optional and (unknown or absent)):
            node.inputs[argument] = resolve(graph, node, text, f"{node.where}.inputs.{argument}")


def resolve(graph: Graph, node: Node, text: str, key: str) -> Input:
    """The input that the configuration names `text` at `key`. Raises ConfigError."""
    prefix, _, name = text.rpartition(".")
    level, relation = _level_and_relation(graph, node, prefix, name, key)
    names, sources = _names_at(graph, level), graph.config.sources
    if name not in names or "/" in name:
        fix = _advice(graph, node, level, name)
        raise ConfigError(f"{key}: level {level.name!r} has no {name!r}; {fix}")
    sharing = [other for other, source in sources.items() if source.collection_name == name]
    if names.count(name) - (sharing == [name]) > 1:
        raise ConfigError(
            f"{key}: {name!r} is ambiguous, as collections, sources and resources share one set "
            "of names; rename one"
        )
    if name == "random" and relation is not Relation.OWN:
        raise ConfigError(f'{key}: random numbers are for its own level; ask for "own.random"')
    if name in graph.resources:
        return Input(Relation.RESOURCE, "", name)
    if name in level.makers or name in BUILT_IN_INPUTS:
        return Input(relation, level.name, name)
    return Input(relation, level.name, sources[name].collection_name, list(sources).index(name))


def _level_and_relation(
    graph: Graph, node: Node, prefix: str, name: str, key: str
) -> tuple[Level, Relation]:
    own = graph.levels[node.level]
    # The reach of a join says which parents it is offered, and does not widen its inputs.
    widened = node.reach and not isinstance(node, JoinNode) and name not in BUILT_IN_INPUTS
    if not prefix and isinstance(node, FolderNode):
        return graph.levels[node.child], Relation.CHILDREN
    if not prefix and widened:
        return own, Relation.SIBLINGS
    level_name = prefix.removeprefix("own.")
    if level_name in ("", "own", own.name):
        return own, Relation.OWN
    level = graph.level(level_name, key)
    if level_name not in own.ancestors and not level.is_condition:
        raise ConfigError(f"{key}: {level_name!r} is no parent of {own.name!r}; fold it first")
    in_reach = widened and prefix == TIMESLICE
    return level, Relation.TIMESLICES_IN_REACH if in_reach else Relation.PARENT


def _names_at(graph: Graph, level: Level) -> list[str]:
    """All that a component of this level can ask for. A name that is ambiguous appears twice."""
    sources = graph.config.sources.items()
    names = [name for name, source in sources if source.collection_name in level.makers]
    return [*level.makers, *names, *BUILT_IN_INPUTS, *graph.resources]


def _advice(graph: Graph, node: Node, level: Level, name: str) -> str:
    """What to do about an input that `level` lacks. Often one of two tables lacks its `level`."""
    other = next((each for each in graph.levels.values() if name in _names_at(graph, each)), None)
    if other is None or "/" in name:
        return suggest(name, (each for each in _names_at(graph, level) if "/" not in each))
    maker, fixes = other.makers.get(name), []
    if other.is_condition or other.name in level.ancestors:
        fixes.append(f'ask for "{other.name}.{name}"')
    if isinstance(maker, FactoryNode):
        fixes.append(f'set level = "{level.name}" in {maker.where}')
    has_level_key = isinstance(node, HistogramNode) or (
        isinstance(node, ComponentNode) and node.level_key == "level"
    )
    if has_level_key and level.name == node.level:
        fixes.append(f'set level = "{other.name}" in {node.where}')
    return f"level {other.name!r} has it, so {', or '.join(fixes or ['fold it first'])}"
