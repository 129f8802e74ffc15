"""Scheduling: which nodes a run needs, their order and stages, and what each keeps for the rest."""

from collections.abc import Iterable

from daqmill.components.model.graph import Graph, of_type
from daqmill.components.model.nodes import (
    TIMESLICE,
    ComponentNode,
    ConditionNode,
    DecisionNode,
    FolderNode,
    HistogramNode,
    JoinNode,
    Node,
    ProcessorNode,
    Relation,
    UnfolderNode,
)
from daqmill.components.model.stage import Stage
from daqmill.errors import ConfigError, suggest


def schedule(graph: Graph) -> tuple[list[Stage], int]:
    """The stages, and how far beyond a slice the ATP must build, in keys."""
    _with_needs(graph.nodes)  # This refuses a cycle, even if nothing needs its nodes.
    nodes = _with_needs([*_needed_for_data(graph), *of_type(HistogramNode, graph.nodes)])
    _mark_sees_rejected(graph, nodes)
    for node in nodes:
        # What only accepted events need waits until they are known.
        decision = graph.levels[node.level].decision
        if decision and not node.sees_rejected and node not in _with_needs([decision]):
            node.needs.append(decision)
    nodes = _with_needs(nodes)
    automatic = graph.config.stages is None
    stages = _automatic_stages(graph, nodes) if automatic else _listed_stages(graph, nodes)
    order = [node for stage in stages for node in stage.nodes]
    for place, node in enumerate(order):
        node.after_decision = graph.levels[node.level].decision in order[:place]
    _mark_drops_rejected(graph, order)
    _mark_builds_events(graph, order)
    _mark_only_for_histograms(graph, order)
    _mark_kept_collections(graph, stages)
    return stages, _mark_margins(graph, order)


def _needed_for_data(graph: Graph) -> list[Node]:
    """The nodes whose results the counts, the outputs and the processors use directly."""
    levels = graph.levels
    needed: list[Node | None] = [level.decision for level in levels.values()]
    needed.append(levels["event"].maker if "event" in levels else None)
    for name, output in graph.config.outputs.items():
        level = levels[output.level]
        needed += [level.maker, *(level.makers[collection] for collection in graph.written[name])]
    needed += of_type(ProcessorNode, graph.nodes)
    return [node for node in needed if node]


def _with_needs(nodes: Iterable[Node]) -> list[Node]:
    """`nodes` and all that they need, each after what it needs. Raises ConfigError for a cycle."""
    done: dict[Node, None] = {}
    for first in nodes:
        path = [first]
        while path:
            need = next((need for need in path[-1].needs if need not in done), None)
            if need is None:
                done[path.pop()] = None
            elif need in path:
                cycle = " needs ".join(node.where for node in [*path[path.index(need) :], need])
                raise ConfigError(f"{need.where}: its inputs form a cycle: {cycle}")
            else:
                path.append(need)
    return list(done)


def _mark_sees_rejected(graph: Graph, nodes: list[Node]) -> None:
    """A node runs on rejected events too if something reads its results for those."""
    for name, output in graph.config.outputs.items():
        for collection in graph.written[name] if output.select == "all" else ():
            if maker := graph.levels[output.level].makers[collection]:
                maker.sees_rejected = True
    for node in reversed(nodes):
        selects_all = node.select == "all"
        node.sees_rejected |= node.always_sees_rejected or selects_all
        # Siblings and parents may be rejected, whichever events the node itself is called on.
        reads_rejected = {Relation.OWN: node.sees_rejected, Relation.CHILDREN: selects_all}
        for wanted in node.inputs.values():
            if reads_rejected.get(wanted.relation, True) and (maker := graph.maker(wanted)):
                maker.sees_rejected = True
        for join in of_type(JoinNode, node.needs):
            join.sees_rejected |= node.sees_rejected


def _automatic_stages(graph: Graph, nodes: list[Node]) -> list[Stage]:
    in_atp: list[Node] = [*of_type(ConditionNode, nodes)]
    decision = graph.levels[graph.config.build.level].decision
    for trigger in decision.needs if decision else ():
        needed = _with_needs([trigger])
        if all(node.pool in (None, "mapper") for node in needed):
            in_atp += needed
    stages = [Stage("atp", _with_needs(in_atp), graph.config.build.level)]
    done, histograms = set(stages[0].nodes), of_type(HistogramNode, nodes)
    waiting = [node for node in nodes if node not in done and node not in histograms]
    while waiting:
        ready = [node for node in waiting if done.issuperset(node.needs)]
        # A node that needs no new stage goes first. What can add timeslices goes early too, so
        # that the other components are called on those as well.
        node = min(
            ready, key=lambda n: (n.pool is not None, n.pool != stages[-1].pool, not n.moves_hits)
        )
        if node.pool and node.pool != stages[-1].pool:
            stages.append(Stage(node.pool))
        stages[-1].nodes.append(node)
        done.add(node)
        waiting.remove(node)
    # Histograms come last, so that they hold no event that fails later.
    stages[-1].nodes += histograms
    return stages


def _listed_stages(graph: Graph, nodes: list[Node]) -> list[Stage]:
    components = {node.name: node for node in [*graph.components, *graph.idle]}
    stages = [Stage("atp", [*of_type(ConditionNode, nodes)], graph.config.build.level)]
    done = set(stages[0].nodes)
    for place, listed in enumerate(graph.config.stages or ()):
        if listed.pool == "atp" and place:
            raise ConfigError(f"stages.{place}.pool: only the first stage can be the ATP's")
        if listed.pool != "atp":
            stages.append(Stage(listed.pool))
        for name in listed.run:
            if name not in components:
                fix = suggest(name, components)
                raise ConfigError(f"stages.{place}.run: there is no component {name!r}; {fix}")
            node = components[name]
            if node in done:
                raise ConfigError(f"stages.{place}.run: {name!r} is listed twice")
            if node not in nodes:
                continue
            for need in of_type(ComponentNode, _with_needs([node])[:-1]):
                if need not in done:
                    raise ConfigError(f"stages.{place}.run: list {need.name!r} before {name!r}")
            done.add(node)
            decisions = [each for each in of_type(DecisionNode, nodes) if each not in done]
            ready = [decision for decision in decisions if done.issuperset(decision.needs)]
            done.update(ready)
            stages[-1].nodes += [node, *ready]
    for node in of_type(ComponentNode, nodes):
        if node not in done:
            raise ConfigError(f"stages: {node.where} is needed, but is in no stage")
    stages[-1].nodes += of_type(HistogramNode, nodes)
    return [stage for stage in stages if stage.nodes or stage.pool == "atp"]


def _mark_drops_rejected(graph: Graph, order: list[Node]) -> None:
    # These are the levels whose rejected events are still needed, going from the last node back.
    needed = {output.level for output in graph.config.outputs.values() if output.select == "all"}
    of_parents = (Relation.PARENT, Relation.TIMESLICES_IN_REACH)
    for node in reversed(order):
        node.drops_rejected_of = tuple(name for name in graph.levels if name not in needed)
        if node.sees_rejected or node.reach:
            needed.add(node.level)
        if isinstance(node, FolderNode) and node.select == "all":
            needed.add(node.child)
        needed |= {each.level for each in node.inputs.values() if each.relation in of_parents}


def _mark_builds_events(graph: Graph, order: list[Node]) -> None:
    if unfolders := of_type(UnfolderNode, order):
        events = graph.levels.get("event") or graph.levels[unfolders[0].child]
        for node in unfolders:
            node.builds_events = node.child in (events.name, *events.ancestors)


def _mark_only_for_histograms(graph: Graph, order: list[Node]) -> None:
    """A run that has nothing but histograms marks no node, because the histograms are its data."""
    if graph.config.outputs or graph.config.processors:
        moving = (node for node in order if node.moves_hits)
        for_data = _with_needs([*_needed_for_data(graph), *moving])
        for histogram in of_type(HistogramNode, order):
            for node in _with_needs([histogram]):
                if node not in for_data:
                    node.only_for_histograms += (histogram.name,)


def _mark_kept_collections(graph: Graph, stages: list[Stage]) -> None:
    outputs = graph.config.outputs
    kept = {(outputs[name].level, c) for name, written in graph.written.items() for c in written}
    for stage in reversed(stages):
        stage.kept_collections = set(kept)
        kept |= {(each.level, each.name) for node in stage.nodes for each in node.inputs.values()}
        for node in stage.components:
            if node.code.declared.fallible:  # An event that fails is set aside with its raw data.
                kept |= {(node.level, name) for name in graph.levels[node.level].raw}


def _mark_margins(graph: Graph, order: list[Node]) -> int:
    """Any node can fail an event that a later one would have seen, so all reaches add up."""
    margin, grid = 0, graph.config.build.grid
    for node in reversed(order):
        if node.level == TIMESLICE and isinstance(node, ComponentNode):
            margin = -(-margin // grid) * grid
        node.margin = margin
        # A folder sees whole timeslices, whose children may have had a reach of their own.
        whole = isinstance(node, FolderNode) and node.level == TIMESLICE
        margin += -(-node.reach // grid) * grid if whole else node.reach
    return margin
