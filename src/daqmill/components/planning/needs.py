"""Finds what in a configuration cannot do without certain sources."""

import inspect
from collections.abc import Collection, Iterator, Mapping

from daqmill.components.model.graph import Graph
from daqmill.components.model.nodes import ComponentNode, Node
from daqmill.components.planning.names import input_names


def needed_by(graph: Graph, left_out: Collection[str]) -> str:
    """What needs one of these sources, such as "trigger pair needs it", or "" if nothing does."""
    users = list(dict.fromkeys(_users(graph, left_out)))
    verb, what = "needs" if len(users) == 1 else "need", "it" if len(left_out) == 1 else "them"
    return f"{', '.join(users)} {verb} {what}" if users else ""


def _users(graph: Graph, left_out: Collection[str]) -> Iterator[str]:
    config, sources = graph.config, graph.config.sources
    indices = {index for index, name in enumerate(sources) if name in left_out}
    kept = {each.collection_name for name, each in sources.items() if name not in left_out}
    lost = {each.collection_name for each in sources.values()} - kept
    for node in graph.nodes:
        for argument, wanted in node.inputs.items():
            is_lost = wanted.source in indices or wanted.name in lost
            if is_lost and _is_required(graph, node, argument):
                yield f"{node.label} {node.name}"
    if config.leader in left_out:
        yield from (f"source {name}" for name in config.followers if name not in left_out)
    for name, output in config.outputs.items():
        if lost.intersection(output.collections or ()):
            yield f"output {name}"


def _is_required(graph: Graph, node: Node, argument: str) -> bool:
    """Whether the node cannot be wired without the input that this argument gets."""
    if not isinstance(node, ComponentNode):
        return True
    arguments, given = node.code.arguments, node.section.inputs
    text = input_names(graph, node).get(argument)
    if argument in arguments:
        return arguments[argument] is inspect.Parameter.empty or text != argument
    # Unless the table names its inputs, `**collections` takes whatever collections there are.
    return text in (given.values() if isinstance(given, Mapping) else given)
