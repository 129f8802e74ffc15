"""Checks before a run that the sources have the fields that histograms and parameters name."""

from daqmill.building.followers import OWN_TIME
from daqmill.components.histograms.filling import UNPAIRED, of_two_sources, sources_in
from daqmill.components.model.graph import Graph
from daqmill.components.model.nodes import (
    ComponentNode,
    HistogramNode,
    Input,
    Relation,
    UnfolderNode,
)
from daqmill.errors import ConfigError, suggest
from daqmill.rows import TRIGGER_KEY, Rows


def check_fields(graph: Graph) -> None:
    """This looks at the sources' files. What user code makes is known only once it runs."""
    for node in graph.nodes:
        named: list[tuple[str, Input, str]] = []
        if isinstance(node, HistogramNode):
            _check_pairs(graph, node)
            for axis, wanted in node.inputs.items():
                path = graph.split_quantity(getattr(node.section, axis))[1]
                named += [(axis, wanted, field) for field in path[:1] or [""]]
        elif isinstance(node, ComponentNode):
            for key in node.code.declared.fields:
                value, first = node.code.values[key], next(iter(node.inputs.values()))
                fields = value if isinstance(value, list | tuple) else [value]
                named += [(key, first, field) for field in fields]
        for key, wanted, field in named:
            known = _fields(graph, wanted)
            if known and field is not None and field not in known:
                problem = f"has no field {field!r}" if field else "needs a field, after a dot"
                raise ConfigError(
                    f"{node.where}.{key}: {wanted.name!r} {problem}; {suggest(field, known)}"
                )


def _check_pairs(graph: Graph, node: HistogramNode) -> None:
    """The items of sources pair up only with themselves, or as those of one source and another."""
    if len(node.inputs) < 2 or of_two_sources(graph, node):
        return
    x, y = node.inputs.values()
    same = (x.level, sources_in(graph, x)) == (y.level, sources_in(graph, y))
    if _fields(graph, x) and _fields(graph, y) and not same:
        raise ConfigError(f"{node.where}: {UNPAIRED}")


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
    config, fields = graph.config, own_fields(sources[0].template())
    if sources[0].follows or sources[0] is config.sources.get(config.leader or ""):
        fields = [*(OWN_TIME if name == "time" else name for name in fields), TRIGGER_KEY]
    return ["time"] * (config.build.by == "time") + ["source", *fields]


def own_fields(rows: Rows) -> list[str]:
    """The fields that a source gives its items. Building adds `source`, and `time` for hits."""
    if rows.triggered:
        return ["id", "status", "words"]
    return [*(rows.data.dtype.names or ()), *getattr(rows.nested, "fields", ())]
