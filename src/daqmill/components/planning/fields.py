"""Checks before a run that the sources have the fields that histograms and parameters name."""

from collections.abc import Iterable, Mapping
from itertools import chain

from daqmill.building.followers import OWN_TIME
from daqmill.components.execution.vetoes import veto_of
from daqmill.components.gates import WiredGate, gate
from daqmill.components.histograms.wired import WiredHistogram
from daqmill.components.model.graph import Graph
from daqmill.components.model.nodes import (
    TIMESLICE,
    ComponentNode,
    HistogramNode,
    Input,
    Relation,
    UnfolderNode,
)
from daqmill.components.planning.quantities import full_key
from daqmill.components.quantities import UNPAIRED, Quantity
from daqmill.errors import ConfigError, suggest
from daqmill.rows import TRIGGER_KEY, Rows


def check_fields(graph: Graph) -> None:
    """This looks at the sources' files. What user code makes is known only once it runs."""
    for node in graph.nodes:
        named: list[tuple[str, Input, str]] = []
        if isinstance(node, HistogramNode):
            wired = WiredHistogram.of(graph, node)
            _check_histogram(graph, node, wired)
            named += _named_fields(wired.quantities)
        elif isinstance(node, ComponentNode) and node.code.target is gate:
            _check_gate(graph, node.code.values["gate"])
            named += _named_fields(node.code.values["gate"].quantities)
        elif veto := veto_of(node):
            rows = Input(Relation.OWN, TIMESLICE, graph.config.sources[veto.source].collection_name)
            named += [(key, rows, field) for key, field in veto.fields.items()]
        elif isinstance(node, ComponentNode):
            for key in node.code.declared.fields:
                value, first = node.code.values[key], next(iter(node.inputs.values()))
                fields = value if isinstance(value, list | tuple) else [value]
                named += [(key, first, field) for field in fields]
        for key, wanted, field in named:
            known = _known_fields(graph, wanted) if isinstance(field, str) else None
            if known and field not in known:
                problem = f"has no field {field!r}" if field else "needs a field, after a dot"
                raise ConfigError(
                    f"{full_key(node, key)}: {wanted.name!r} {problem}; {suggest(field, known)}"
                )


def _named_fields(quantities: Mapping[str, Quantity]) -> list[tuple[str, Input, str]]:
    return [(key, _input(each), (*each.path, "")[0]) for key, each in quantities.items()]


def _input(quantity: Quantity) -> Input:
    return Input(Relation.OWN, quantity.level, quantity.collection)


def _check_histogram(graph: Graph, node: HistogramNode, wired: WiredHistogram) -> None:
    entries = [wired.quantities[key] for key in wired.of_entries]
    if wired.is_across_sources:
        entries = [each for each in entries if not each.has_items_of(wired.axes[1])]
    _check_pairs(graph, node.where, entries)
    for each in filter(None, (*wired.gates, wired.coincident)):
        _check_gate(graph, each)
    if (other := wired.coincident) and (
        other.is_across_sources or not wired.chooses_entries(other)
    ):
        raise ConfigError(
            f"{node.where}.coincident: that gate is not on the items that the histogram counts; "
            "to choose the events that pass it, name it in `gate`"
        )


def _check_gate(graph: Graph, wired: WiredGate) -> None:
    if not wired.is_across_sources:
        where = next(iter(wired.quantities)).rpartition(".")[0]
        _check_pairs(graph, where, wired.quantities.values())


def _check_pairs(graph: Graph, where: str, quantities: Iterable[Quantity]) -> None:
    """The items of sources pair up, item by item, only with themselves."""
    of_sources = [each for each in quantities if _fields(graph, _input(each))]
    if not all(each.has_items_of(of_sources[0]) for each in of_sources):
        raise ConfigError(f"{where}: {UNPAIRED}")


def _known_fields(graph: Graph, wanted: Input) -> list[str] | None:
    """The fields of an input that comes from a source, or from factories that declare theirs."""
    maker = graph.maker(wanted)
    if isinstance(maker, ComponentNode) and (item_fields := maker.code.declared.item_fields):
        given = _known_fields(graph, next(iter(maker.inputs.values())))
        return given and list(item_fields(given, **maker.code.values))
    return _fields(graph, wanted)


def _fields(graph: Graph, wanted: Input) -> list[str] | None:
    """The fields of an input that holds the items of a source; None for any other input."""
    while isinstance(maker := graph.maker(wanted), UnfolderNode):
        if not (
            maker.code.takes_any_inputs
            and maker.code.declared.native
            and wanted.name in maker.inputs
        ):
            return None
        wanted = maker.inputs[wanted.name]
    sources = [s for s in graph.config.sources.values() if s.collection_name == wanted.name]
    if (
        maker
        or not sources
        or wanted.relation is Relation.RESOURCE
        or graph.config.gives_whole_events
    ):
        return None
    config, fields = graph.config, own_fields(sources[0].built_template())
    if sources[0].follows or sources[0] is config.sources.get(config.leader or ""):
        fields = [*(OWN_TIME if name == "time" else name for name in fields), TRIGGER_KEY]
    return ["time"] * (config.build.by == "time") + ["source", *fields]


def own_fields(rows: Rows) -> list[str]:
    """The fields that a source gives its items. Building adds `source`, and `time` for hits."""
    if rows.triggered:
        return ["id", "status", "words"]
    others = (getattr(each, "fields", ()) for each in (rows.nested, rows.channel_columns))
    return [*(rows.data.dtype.names or ()), *chain(*others)]
