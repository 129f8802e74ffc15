"""Wiring: from the tables of a configuration to a graph, or to a message about what is wrong."""

from daqmill.components.conditions import intervals
from daqmill.components.execution.per_event.results import (
    RESULT_TYPES,
    has_unknown_fields,
)
from daqmill.components.execution.vetoes import veto_of
from daqmill.components.gates import gate
from daqmill.components.model.graph import Graph, Level, join_column, of_type
from daqmill.components.model.nodes import (
    BUILT_IN_INPUTS,
    RUN,
    TIMESLICE,
    ComponentNode,
    ConditionNode,
    DecisionNode,
    FactoryNode,
    FolderNode,
    HistogramNode,
    JoinNode,
    Node,
    ProcessorNode,
    Relation,
    TriggerNode,
    UnfolderNode,
)
from daqmill.components.planning.levels import add_built_levels, add_unfolded_levels
from daqmill.components.planning.loading import load_components, load_resources
from daqmill.components.planning.names import add_inputs
from daqmill.components.planning.quantities import add_quantities, wire_gate_trigger
from daqmill.components.planning.vetoes import check_veto
from daqmill.config.components import Select
from daqmill.config.schema import Config
from daqmill.errors import ConfigError, suggest
from daqmill.outputs.selection import OTHER_KINDS

# Inputs and the columns of outputs have these names, so no collection can.
_RESERVED_NAMES = {*BUILT_IN_INPUTS, "entry", "index", "key", "kind", "flags", "triggers", "tag"}


def wire(config: Config) -> Graph:
    """Import the components, and connect each input to what makes it. Raises ConfigError."""
    graph = Graph(config, resources=load_resources(config))
    components = load_components(config)
    add_built_levels(graph)
    absent_levels = add_unfolded_levels(graph, of_type(UnfolderNode, components))
    components += intervals.reading_factories(graph, components)
    for node in components:
        if isinstance(node, FolderNode):
            ancestors = graph.level(node.child, f"{node.where}.child").ancestors
            node.level = node.section.parent or (*ancestors, TIMESLICE)[0]
        # A trigger is never idle, since the run would then silently keep other events.
        if node.level in absent_levels and not isinstance(node, TriggerNode):
            graph.idle.append(node)
        else:
            _add_component(graph, node)
    _add_histograms(graph)
    for each in graph.nodes:
        if isinstance(each, ComponentNode) and each.code.target is gate:
            wire_gate_trigger(graph, each)
        elif isinstance(each, ComponentNode):
            add_inputs(graph, each, absent_levels)
            _check_input_types(graph, each)
        each.needs += [need for need in dict.fromkeys(_needs(graph, each)) if need]
    _add_outputs(graph)
    return graph


def _reach(node: ComponentNode, config: Config) -> int:
    if isinstance(node, UnfolderNode) and node.level != TIMESLICE:
        return 0  # Only timeslices have edges that a child can lie across.
    reach, declared = node.section.reach, node.code.declared.reach
    if callable(declared):
        if reach is None or "reach" in node.code.parameters:
            return declared(**node.code.values)
    elif reach is None:
        reach = declared
    return intervals.key_distance(reach or 0, config, f"{node.where}.reach")


def _add_component(graph: Graph, node: ComponentNode) -> None:
    level = graph.level(node.level, f"{node.where}.{node.level_key}")
    node.reach = _reach(node, graph.config)
    if node.reach and (level.is_condition or level.ancestors not in ((), (TIMESLICE,))):
        raise ConfigError(f"{node.where}.reach: the events of {level.name!r} have no siblings")
    if span := node.code.declared.spans:
        _check_span(graph, level, f"{node.where}.{span}", node.code.values[span])
    match node:
        case FactoryNode():
            _name_outputs(node)
        case FolderNode():
            _check_folder(graph, node)
            _name_outputs(node)
        case ProcessorNode():
            _sink_level(graph, node.level, node.where, node.select)
            node.outputs = {node.name: f"processors/{node.name}"}
        case JoinNode():
            _check_join(node)
            node.outputs = {"": join_column(node.condition)}
        case TriggerNode():
            _add_to_decision(graph, level, node)
    _add_collections(graph, node)
    graph.nodes.append(node)


def _name_outputs(node: FactoryNode | FolderNode) -> None:
    declared = node.code.declared.outputs or [node.name]
    names = node.section.outputs or (declared if len(declared) > 1 else [node.name])
    if len(names) != len(declared):
        raise ConfigError(f"{node.where}.outputs: give a name for each of {list(declared)}")
    node.outputs = dict(zip(declared, names, strict=True))


def _check_folder(graph: Graph, node: FolderNode) -> None:
    if node.level not in graph.levels[node.child].ancestors:
        raise ConfigError(
            f"{node.where}: {node.child!r} is not unfolded from {node.level!r}; "
            "to sum over a run or an interval, use a processor or a histogram"
        )
    _check_select(graph, node.child, node.where, node.select)


def _check_join(node: JoinNode) -> None:
    if not node.code.is_stepwise or node.condition == RUN:
        raise ConfigError(
            f"{node.where}.parent: {node.condition!r} cannot be split; a condition can be "
            "joined to events, by an `unfold(parent, child, index)`"
        )


def _add_to_decision(graph: Graph, level: Level, trigger: TriggerNode) -> None:
    if level.is_condition:
        raise ConfigError(f"{trigger.where}.level: {level.name!r} cannot be triggered on")
    if not level.decision:
        where = f"the triggers of {level.name}"
        level.decision = DecisionNode(name=level.name, where=where, level=level.name)
        graph.nodes.append(level.decision)
    level.decision.needs.append(trigger)
    if veto := veto_of(trigger):
        check_veto(graph, trigger, veto)
        level.decision.vetoes.append(trigger.name)


def _add_collections(graph: Graph, node: ComponentNode) -> None:
    level = graph.levels[node.output_level]
    # A factory replaces a collection that ready-made events bring along.
    replaces_stored = graph.config.gives_whole_events
    for name in node.outputs.values():
        if name in _RESERVED_NAMES or name in level.ancestors:
            raise ConfigError(f"{node.where}: {name!r} cannot name a collection; choose another")
        if name in level.makers and ((other := level.makers[name]) or not replaces_stored):
            also = other.where if other else "a source"
            raise ConfigError(f"{node.where}: {also} makes {name!r} at level {level.name!r} too")
        level.makers[name] = node


def _check_span(graph: Graph, level: Level, where: str, span: int) -> None:
    """Refuse a built-in unfolder that may cut between hits which are `span` apart."""
    fix = 'run it on the events of use = "gap", with a gap at least as long'
    if level.name == TIMESLICE:
        raise ConfigError(f"{where}: the edges of timeslices would cut its clusters; {fix}")
    for name in level.name, *level.ancestors:
        maker = graph.levels[name].maker
        if isinstance(maker, UnfolderNode) and not maker.code.is_user_code:
            values = maker.code.values
            if "size" in values or values.get("gap", span) < span:
                raise ConfigError(f"{where}: {maker.where} would cut its clusters; {fix}")


def _add_histograms(graph: Graph) -> None:
    for name, section in graph.config.histograms.items():
        where = f"histograms.{name}"
        node = HistogramNode(name=name, where=where, level=section.level, section=section)
        _sink_level(graph, node.level, where, section.select)
        add_quantities(graph, node, section.all_quantities(graph.config.gates))
        graph.nodes.append(node)


def _sink_level(graph: Graph, name: str, where: str, select: Select | None) -> Level:
    """Check the `level` and `select` of an output, a processor or a histogram."""
    level = graph.level(name, f"{where}.level")
    if not level.is_counted:
        raise ConfigError(f"{where}.level: {name!r} has no events of its own, only parent data")
    _check_select(graph, name, where, select)
    return level


def _check_select(graph: Graph, level: str, where: str, select: Select | None) -> None:
    triggers = graph.config.triggers
    if select is None and triggers:
        raise ConfigError(
            f'{where}.select: is missing; with triggers, say "accepted", "all" or trigger names'
        )
    if select in (None, "all", "accepted"):
        return
    valid = [name for name, trigger in triggers.items() if trigger.level == level]
    # Only outputs can select the events that are not physics, which components never see.
    valid += OTHER_KINDS if where.startswith("outputs.") else ()
    for name in [select] if isinstance(select, str) else select or [""]:
        if name not in valid:
            words = ["all", "accepted"] if isinstance(select, str) else []
            raise ConfigError(
                f"{where}.select: level {level!r} has no trigger {name!r}; "
                f"{suggest(name, valid + words)}"
            )


def _check_input_types(graph: Graph, node: ComponentNode) -> None:
    for maker in map(graph.maker, node.inputs.values()):
        if isinstance(maker, ComponentNode) and has_unknown_fields(maker.code):
            raise ConfigError(
                f"{maker.where}.use: {node.where} reads its result, so it must say what it "
                f"returns: {RESULT_TYPES}, or `-> ak.Array`"
            )


def _needs(graph: Graph, node: Node) -> list[Node | None]:
    """The nodes that must run before this one. None stands for the ATP, or for no node."""
    level = graph.levels[node.level]
    needs = [level.maker, *map(graph.maker, node.inputs.values())]
    match node:
        case ConditionNode():
            return []
        case JoinNode():
            return [*needs, graph.levels[node.condition].maker]
        case FolderNode():
            children = graph.levels[node.child]
            needs += [children.maker, None if node.select == "all" else children.decision]
        case ProcessorNode() | HistogramNode() if node.select != "all":
            needs += [graph.levels[name].decision for name in (level.name, *level.ancestors)]
    parents = {each.level for each in node.inputs.values() if each.relation is Relation.PARENT}
    return needs + [level.makers.get(join_column(parent)) for parent in sorted(parents)]


def _add_outputs(graph: Graph) -> None:
    for name, output in graph.config.outputs.items():
        where = f"outputs.{name}"
        level = _sink_level(graph, output.level, where, output.select)
        available = [name for name in level.makers if "/" not in name]
        for collection in output.collections or ():
            if collection not in available:
                raise ConfigError(
                    f"{where}.collections: level {level.name!r} has no {collection!r}; "
                    f"{suggest(collection, available)}"
                )
        try:
            graph.written[name] = output.wanted(available, graph.config.sources)
        except ConfigError as error:
            raise ConfigError(f"{where}: {error}") from None
