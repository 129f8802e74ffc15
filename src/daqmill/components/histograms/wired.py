"""A histogram with the quantities and gates that it reads, and what each of them applies to."""

from dataclasses import dataclass
from functools import cached_property

from daqmill.components.gates import WiredGate
from daqmill.components.model.graph import Graph
from daqmill.components.model.nodes import HistogramNode, Input, UnfolderNode
from daqmill.components.quantities import Quantity, of_two_sources
from daqmill.config.components import Histogram


def quantity_of(graph: Graph, text: str, wanted: Input) -> Quantity:
    """The quantity that the configuration spells `text`, and whose input is `wanted`."""
    made = (maker := graph.maker(wanted)) and not isinstance(maker, UnfolderNode)
    collections = [source.collection_name for source in graph.config.sources.values()]
    sources = [at for at, name in enumerate(collections) if name == wanted.name and not made]
    sources = sources if wanted.source is None else [wanted.source]
    path = tuple(graph.split_quantity(text)[1])
    return Quantity(text, path, wanted.level, wanted.name, frozenset(sources))


@dataclass(frozen=True)
class WiredHistogram:
    """A histogram's table, with the names in it resolved."""

    section: Histogram
    quantities: dict[str, Quantity]  # its own and those of its gates, by their key
    gates: list[WiredGate]
    coincident: WiredGate | None

    @classmethod
    def of(cls, graph: Graph, node: HistogramNode) -> "WiredHistogram":
        section, tables = node.section, graph.config.gates
        texts = section.all_quantities(tables).items()
        quantities = {key: quantity_of(graph, text, node.inputs[key]) for key, text in texts}

        def wired(name: str) -> WiredGate:
            keys = tables[name].quantities(name)
            return WiredGate(tables[name], {key: quantities[key] for key in keys})

        coincident = wired(section.coincident) if section.coincident else None
        return cls(section, quantities, [*map(wired, section.gate)], coincident)

    @cached_property
    def axes(self) -> list[Quantity]:
        return [self.quantities[key] for key in "xy" if key in self.quantities]

    @cached_property
    def is_across_sources(self) -> bool:
        return of_two_sources(self.quantities["x"], self.quantities.get("y"))

    def is_on_axes(self, quantity: Quantity) -> bool:
        """Whether a quantity is a field of the items that x or y is a field of."""
        return any(map(quantity.has_items_of, self.axes))

    def chooses_entries(self, gate: WiredGate) -> bool:
        """Whether a gate judges each entry of the histogram. Any other judges whole events."""
        on_axes = [*map(self.is_on_axes, gate.quantities.values())]
        return all(on_axes) if gate.is_across_sources else any(on_axes)

    @cached_property
    def of_entries(self) -> list[str]:
        """The keys of the quantities that each entry has a value of."""
        gates = [gate for gate in (*self.gates, self.coincident) if gate]
        keys = (key for gate in gates if self.chooses_entries(gate) for key in gate.quantities)
        return list(dict.fromkeys([*self.section.quantities, *keys]))
