"""The levels of a run: the one that is built, the conditions, and those that are unfolded."""

from collections.abc import Iterable

from daqmill.components.conditions import intervals
from daqmill.components.model.code import Code
from daqmill.components.model.graph import (
    RUN,
    TIMESLICE,
    Graph,
    Input,
    Level,
    Node,
    link,
)
from daqmill.components.planning.names import asked_for
from daqmill.errors import ConfigError


def add_built_levels(graph: Graph) -> None:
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
        node = Node("condition", name, f"conditions.{name}", name, section)
        if section and name in graph.levels:
            raise ConfigError(f"{node.where}: that level exists already; choose another name")
        raw = intervals.collections(node, config, top.raw)
        graph.levels[name] = Level(name, node, (), raw, dict.fromkeys(raw, node))
        if section and section.kind:
            node.inputs = {name: Input("own", top.name, name) for name in top.raw}
        graph.nodes.append(node)


def add_unfolded_levels(graph: Graph, unfolders: list[Node]) -> set[str]:
    """Returns the levels above the one that the input holds."""
    absent = set() if TIMESLICE in graph.levels else {TIMESLICE}
    waiting = list(unfolders)
    while node := next((n for n in waiting if n.level in {*graph.levels, *absent}), None):
        waiting.remove(node)
        if node.level in absent:
            absent |= {node.child} - graph.levels.keys()
            continue
        parent, child = graph.levels[node.level], graph.levels.get(node.child)
        assert node.code
        if parent.intervals:
            if not node.code.stepwise or node.level == RUN:
                raise ConfigError(
                    f"{node.where}.parent: {node.level!r} cannot be split; a condition can be "
                    "joined to events, by an `unfold(parent, child, index)`"
                )
            node.kind, node.level, node.child = "join", node.child, node.level
            node.outputs = {"": link(node.child)}
        elif child:
            other = child.maker.where if child.maker else "the sources"
            raise ConfigError(f"{node.where}.child: level {child.name!r} is made by {other} too")
        else:
            node.outputs = {name: name for name in _unfolded(graph, node, node.code)}
            graph.levels[node.child] = Level(
                node.child, node, (parent.name, *parent.ancestors), list(node.outputs)
            )
    for node in waiting:
        graph.level(node.level, f"{node.where}.parent")
    return absent


def _unfolded(graph: Graph, node: Node, code: Code) -> Iterable[str]:
    """Unless an unfolder says otherwise, children get parts of its inputs, by the same names."""
    if code.declared.outputs is not None:
        return code.declared.outputs
    wanted = asked_for(graph, node, code)
    if code.variadic:
        return [name for name in wanted if name not in code.arguments]
    return list(wanted)[:1]
