"""The levels of a run: the one that the ATP builds, the conditions, and the unfolded ones."""

from collections.abc import Iterable

from daqmill.components.conditions import intervals
from daqmill.components.model.graph import Graph, Level
from daqmill.components.model.nodes import (
    RUN,
    TIMESLICE,
    ConditionNode,
    Input,
    Relation,
    UnfolderNode,
)
from daqmill.components.planning.names import input_names
from daqmill.errors import ConfigError


def add_built_levels(graph: Graph) -> None:
    """Add the levels that exist before any component runs."""
    config = graph.config
    top = graph.levels[config.build.level] = Level(config.build.level)
    for source in config.sources.values():
        if graph.config.gives_whole_events:
            names = list(getattr(source.template().nested, "fields", ()))
        else:
            names = [source.collection_name]
        top.makers |= dict.fromkeys(names)
    top.raw = list(top.makers)
    for name, section in {RUN: None, **config.conditions}.items():
        node = ConditionNode(name=name, where=f"conditions.{name}", level=name, section=section)
        if section and name in graph.levels:
            raise ConfigError(f"{node.where}: that level exists already; choose another name")
        raw = intervals.collection_names(node, config, top.raw)
        graph.levels[name] = Level(name, node, (), raw, dict.fromkeys(raw, node))
        if section and section.kind:
            node.inputs = {name: Input(Relation.OWN, top.name, name) for name in top.raw}
        graph.nodes.append(node)


def add_unfolded_levels(graph: Graph, unfolders: list[UnfolderNode]) -> set[str]:
    """Add each unfolder's child level. Returns the levels above the one that the input holds."""
    absent = set() if TIMESLICE in graph.levels else {TIMESLICE}
    waiting = list(unfolders)
    while node := next((n for n in waiting if n.level in {*graph.levels, *absent}), None):
        waiting.remove(node)
        if node.level in absent:
            absent |= {node.child} - graph.levels.keys()
            continue
        if child := graph.levels.get(node.child):
            other = child.maker.where if child.maker else "the sources"
            raise ConfigError(f"{node.where}.child: level {child.name!r} is made by {other} too")
        node.outputs = {name: name for name in _child_collections(graph, node)}
        ancestors = (node.level, *graph.levels[node.level].ancestors)
        graph.levels[node.child] = Level(node.child, node, ancestors, list(node.outputs))
    for node in waiting:
        graph.level(node.level, f"{node.where}.parent")  # This raises the error.
    return absent


def _child_collections(graph: Graph, node: UnfolderNode) -> Iterable[str]:
    """Unless an unfolder says otherwise, children get parts of its inputs, by the same names."""
    if node.code.declared.outputs is not None:
        return node.code.declared.outputs
    arguments = input_names(graph, node)
    if node.code.takes_any_inputs:
        return [name for name in arguments if name not in node.code.arguments]
    return list(arguments)[:1]
