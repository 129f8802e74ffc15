"""The check before a run that links lead into collections of their own event."""

from daqmill.components.model.graph import Graph
from daqmill.components.model.nodes import ComponentNode, FactoryNode, Relation, UnfolderNode
from daqmill.errors import ConfigError, suggest


def check_links(graph: Graph) -> None:
    """Refuse links that would be wrong. Raises ConfigError."""
    for node in graph.components:
        for target in node.code.links.values():
            _check_target(node, target)
        if isinstance(node, UnfolderNode) and not node.code.is_user_code:
            for wanted in node.inputs.values():
                maker = graph.maker(wanted)
                if isinstance(maker, FactoryNode) and maker.code.links:
                    raise ConfigError(
                        f"{node.where}.inputs: the links of {wanted.name!r} count within their "
                        f"{node.level}, so they cannot be split; make them at level {node.child!r}"
                    )


def _check_target(node: ComponentNode, target: str) -> None:
    if not isinstance(node, FactoryNode):
        raise ConfigError(f"{node.where}.use: only a factory can declare `links`")
    if target in node.inputs:
        if node.inputs[target].relation is not Relation.OWN:
            raise ConfigError(
                f"{node.where}.inputs.{target}: links stay within their event, so this must be a "
                f'collection of its own level; with `reach`, ask for "own.{target}"'
            )
    elif target not in node.outputs:
        raise ConfigError(
            f"{node.where}.use: its links lead into {target!r}, which is none of its inputs and "
            f"outputs; {suggest(target, [*node.inputs, *node.outputs])}"
        )
