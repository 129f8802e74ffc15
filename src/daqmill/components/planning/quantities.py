"""Connects the quantities of histograms and gates to the inputs that hold them."""

from collections.abc import Mapping
from dataclasses import replace

from daqmill.components.gates import WiredGate
from daqmill.components.histograms.wired import quantity_of
from daqmill.components.model.graph import Graph
from daqmill.components.model.nodes import ComponentNode, Node
from daqmill.components.planning.names import resolve
from daqmill.errors import ConfigError, suggest


def full_key(node: Node, key: str) -> str:
    """The key of a quantity, for messages. Those of a gate's quantities are already whole."""
    return key if key.startswith("gates.") else f"{node.where}.{key}"


def add_quantities(graph: Graph, node: Node, quantities: Mapping[str, str]) -> None:
    for key, text in quantities.items():
        node.inputs[key] = resolve(graph, node, graph.split_quantity(text)[0], full_key(node, key))


def wire_gate_trigger(graph: Graph, node: ComponentNode) -> None:
    """Give the trigger `gate` the inputs of its gate, and that gate in the place of its name."""
    parameter, gates = node.code.parameters["gate"], graph.config.gates
    if (name := parameter.value) not in gates:
        raise ConfigError(f"{node.where}.gate: there is no gate {name!r}; {suggest(name, gates)}")
    if node.section.inputs or node.reach:
        raise ConfigError(
            f"{node.where}: it reads only what its gate names, so it has no `inputs` or `reach`"
        )
    texts = gates[name].quantities(name)
    add_quantities(graph, node, texts)
    quantities = {key: quantity_of(graph, text, node.inputs[key]) for key, text in texts.items()}
    wired = replace(parameter, value=WiredGate(gates[name], quantities))
    node.code = replace(node.code, parameters={"gate": wired})
