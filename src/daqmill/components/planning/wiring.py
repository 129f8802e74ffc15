"""From the tables of a configuration to a graph, or to a message that says what is wrong."""

import inspect
from typing import Any

from daqmill.components.conditions import intervals
from daqmill.components.execution.per_event import RESULT_TYPES, is_vague, result_type
from daqmill.components.model.code import Code, bind, find
from daqmill.components.model.graph import SPECIAL, TIMESLICE, Graph, Level, Node, link
from daqmill.components.planning.levels import add_built_levels, add_unfolded_levels
from daqmill.components.planning.names import add_inputs, resolve
from daqmill.config.components import Component, Select
from daqmill.config.schema import Config
from daqmill.errors import ConfigError, suggest
from daqmill.outputs.selection import OTHER_KINDS

_TABLES = {
    "unfolder": "unfolders",
    "factory": "factories",
    "trigger": "triggers",
    "folder": "folders",
    "processor": "processors",
}
_RESERVED = {*SPECIAL, "entry", "index", "key", "kind", "flags", "triggers", "tag"}


def wire(config: Config) -> Graph:
    graph = Graph(config, {}, [], {}, {}, [])
    for name, resource in config.resources.items():
        where = f"resources.{name}"
        target = find(resource.use, config.directory, where)
        code = bind(target, "resource", resource.model_extra or {}, config.directory, where)
        if set(code.arguments) - {"run"}:
            raise ConfigError(f"{where}.use: takes only `run`, and parameters after `*`")
        graph.resources[name] = code
    components = _components(config)
    add_built_levels(graph)
    absent = add_unfolded_levels(graph, [n for n in components if n.kind == "unfolder"])
    components += intervals.readings(graph, components)
    for node in components:
        if node.kind == "folder":
            above = graph.level(node.child, f"{node.where}.child").ancestors
            node.level = node.section.parent or (*above, TIMESLICE)[0]
        if node.level in absent and node.kind != "trigger":
            graph.idle.append(node)
        else:
            _add_component(graph, node)
    for name, histogram in config.histograms.items():
        node = Node("histogram", name, f"histograms.{name}", histogram.level, histogram)
        _sink_level(graph, node.level, node.where, histogram.select)
        for axis, (quantity, *_) in zip("xy", histogram.axes, strict=False):
            node.inputs[axis] = resolve(
                graph, node, graph.split(quantity)[0], f"{node.where}.{axis}"
            )
        graph.nodes.append(node)
    for node in graph.nodes:
        if node.code:
            add_inputs(graph, node, node.code, absent)
        _add_needs(graph, node)
    _add_outputs(graph)
    return graph


def _components(config: Config) -> list[Node]:
    nodes: dict[str, Node] = {}
    for kind, table in _TABLES.items():
        for name, section in getattr(config, table).items():
            where = f"{table}.{name}"
            if name in nodes:
                raise ConfigError(f"{where}: {nodes[name].where} has the same name; rename one")
            level = getattr(section, "level", None) or section.parent
            node = Node(kind, name, where, level, section, child=getattr(section, "child", ""))
            node.code = _load(config, section, kind, where)
            nodes[name] = node
    return list(nodes.values())


def _load(config: Config, section: Component, kind: str, where: str) -> Code:
    target = find(section.use, config.directory, where)
    given, reach = dict(section.model_extra or {}), section.reach
    if reach is not None and "reach" in inspect.signature(target).parameters:
        given["reach"] = reach
    own_keys = type(section).model_fields.keys()
    code = bind(target, kind, given, config.directory, where, own_keys)
    for name in code.parameters.keys() & own_keys - {"reach"}:
        raise ConfigError(f"{where}.use: {name!r} is a key of daqmill's; rename that parameter")
    declared = code.declared
    if (declared.per_event or declared.compiled) and not code.stepwise:
        result_type(code, where)
    elif declared.compiled:
        raise ConfigError(f"{where}.use: to be compiled, an unfolder yields (start, stop)")
    return code


def _reach(node: Node, code: Code, config: Config) -> int:
    if node.kind == "unfolder" and node.level != TIMESLICE:
        return 0  # only timeslices have edges that a child can lie across
    reach, declared = node.section.reach, code.declared.reach
    if callable(declared):
        if reach is None or "reach" in code.parameters:
            return declared(**code.values)
    elif reach is None:
        reach = declared
    return intervals.keys(reach or 0, config, f"{node.where}.reach")


def _add_component(graph: Graph, node: Node) -> None:
    key = "level" if hasattr(node.section, "level") else "parent"
    level = graph.level(node.level, f"{node.where}.{key}")
    assert node.code
    node.reach = _reach(node, node.code, graph.config)
    if node.reach and (level.intervals or level.ancestors not in ((), (TIMESLICE,))):
        raise ConfigError(f"{node.where}.reach: the events of {level.name!r} have no siblings")
    if span := node.code.declared.spans:
        _check_span(graph, level, f"{node.where}.{span}", node.code.values[span])
    if node.kind == "folder":
        if node.level not in graph.levels[node.child].ancestors:
            raise ConfigError(
                f"{node.where}: {node.child!r} is not unfolded from {node.level!r}; "
                "to sum over a run or an interval, use a processor or a histogram"
            )
        _check_select(graph, node.child, node.where, node.section.select)
    if node.kind in ("factory", "folder"):
        declared = node.code.declared.outputs or [node.name]
        names = node.section.outputs or (declared if len(declared) > 1 else [node.name])
        if len(names) != len(declared):
            raise ConfigError(f"{node.where}.outputs: give a name for each of {list(declared)}")
        node.outputs = dict(zip(declared, names, strict=True))
    elif node.kind == "processor":
        _sink_level(graph, node.level, node.where, node.section.select)
        node.outputs = {node.name: f"processors/{node.name}"}
    elif node.kind == "trigger":
        if level.intervals:
            raise ConfigError(f"{node.where}.level: {level.name!r} cannot be triggered on")
        if not level.decision:
            level.decision = Node(
                "decision", level.name, f"the triggers of {level.name}", level.name
            )
            graph.nodes.append(level.decision)
        level.decision.needs.append(node)
    home = graph.levels[node.child] if node.kind == "unfolder" else level
    # What ready-made events bring along is made anew if a factory here makes it.
    stored = graph.config.gives_whole_events
    for name in node.outputs.values():
        if name in _RESERVED or name in home.ancestors:
            raise ConfigError(f"{node.where}: {name!r} cannot name a collection; choose another")
        if name in home.makers and ((other := home.makers[name]) or not stored):
            also = other.where if other else "a source"
            raise ConfigError(f"{node.where}: {also} makes {name!r} at level {home.name!r} too")
        home.makers[name] = node
    graph.nodes.append(node)


def _check_span(graph: Graph, level: Level, where: str, span: int) -> None:
    """No built-in may cut between hits that are `span` apart."""
    fix = 'run it on the events of use = "gap", with a gap at least as long'
    if level.name == TIMESLICE:
        raise ConfigError(f"{where}: the edges of timeslices would cut its clusters; {fix}")
    for name in level.name, *level.ancestors:
        maker = graph.levels[name].maker
        if maker and maker.code and not maker.code.foreign:
            values = maker.code.values
            if "size" in values or values.get("gap", span) < span:
                raise ConfigError(f"{where}: {maker.where} would cut its clusters; {fix}")


def _sink_level(graph: Graph, name: str, where: str, select: Select | None) -> Level:
    level = graph.level(name, f"{where}.level")
    if not level.counted:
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
    valid += OTHER_KINDS if where.startswith("outputs.") else ()  # components never see those
    for name in [select] if isinstance(select, str) else select or [""]:
        if name not in valid:
            words = ["all", "accepted"] if isinstance(select, str) else []
            raise ConfigError(
                f"{where}.select: level {level!r} has no trigger {name!r}; "
                f"{suggest(name, valid + words)}"
            )


def _add_needs(graph: Graph, node: Node) -> None:
    level = graph.levels[node.level]
    needs: list[Any] = [level.maker, *map(graph.maker, node.inputs.values())]
    if node.kind == "condition":
        needs = []
    if node.kind in ("folder", "join"):
        needs.append(graph.levels[node.child].maker)
    if node.kind == "folder" and node.section.select != "all":
        needs.append(graph.levels[node.child].decision)
    if node.kind in ("processor", "histogram") and node.section.select != "all":
        needs += [graph.levels[name].decision for name in (level.name, *level.ancestors)]
    if node.kind != "join":
        parents = {wanted.level for wanted in node.inputs.values() if wanted.relation == "parent"}
        needs += [level.makers.get(link(parent)) for parent in sorted(parents)]
    for maker in map(graph.maker, node.inputs.values() if node.code else ()):
        if maker and maker.code and is_vague(maker.code):
            raise ConfigError(
                f"{maker.where}.use: {node.where} reads its result, so it must say what it "
                f"returns: {RESULT_TYPES}, or `-> ak.Array`"
            )
    node.needs += [need for need in dict.fromkeys(needs) if need]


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
