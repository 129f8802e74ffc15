"""Which nodes are needed, in what order, in which stages, and what each must keep for the rest."""

from collections.abc import Iterable

from daqmill.components.model.graph import TIMESLICE, Graph, Node
from daqmill.components.model.stage import Stage
from daqmill.errors import ConfigError, suggest

_POOLS = {"unfolder": "unfolder", "join": "unfolder", "folder": "folder"}


def schedule(graph: Graph) -> tuple[list[Stage], int]:
    """The stages, and how far beyond a slice the ATP must build."""
    _sorted(graph.nodes)  # a cycle is refused even if nothing needs it
    nodes = _sorted(_roots(graph))
    _mark_rejected(graph, nodes)
    for node in nodes:
        # What only accepted events need waits until they are known.
        decision = graph.levels[node.level].decision
        if decision and not node.sees_rejected and node not in _sorted([decision]):
            node.needs.append(decision)
    nodes = _sorted(nodes)
    stages = _automatic(graph, nodes) if graph.config.stages is None else _explicit(graph, nodes)
    order = [node for stage in stages for node in stage.nodes]
    _mark_frees(graph, order)
    _mark_places(graph, order)
    _mark_plotted(graph, order)
    _mark_keeps(graph, stages)
    return stages, _mark_margins(graph, order)


def _roots(graph: Graph) -> list[Node]:
    levels = graph.levels
    roots = [level.decision for level in levels.values()]
    roots.append(levels["event"].maker if "event" in levels else None)
    for name, output in graph.config.outputs.items():
        level = levels[output.level]
        roots += [level.maker, *(level.makers[collection] for collection in graph.written[name])]
    roots += [node for node in graph.nodes if node.kind in ("processor", "histogram")]
    return [root for root in roots if root]


def _sorted(roots: Iterable[Node]) -> list[Node]:
    """`roots` and all that they need, each after what it needs."""
    done: dict[Node, None] = {}
    for root in roots:
        path = [root]
        while path:
            need = next((need for need in path[-1].needs if need not in done), None)
            if need is None:
                done[path.pop()] = None
            elif need in path:
                cycle = " needs ".join(node.where for node in [*path[path.index(need) :], need])
                raise ConfigError(f"{need.where}: a cycle: {cycle}")
            else:
                path.append(need)
    return list(done)


def _mark_rejected(graph: Graph, nodes: list[Node]) -> None:
    for name, output in graph.config.outputs.items():
        for collection in graph.written[name] if output.select == "all" else ():
            if maker := graph.levels[output.level].makers[collection]:
                maker.sees_rejected = True
    for node in reversed(nodes):
        everything = getattr(node.section, "select", None) == "all"
        if node.kind not in ("factory", "join", "processor", "histogram") or everything:
            node.sees_rejected = True
        for wanted in node.inputs.values():
            follows = {"own": node.sees_rejected, "children": everything}
            if follows.get(wanted.relation, True) and (maker := graph.maker(wanted)):
                maker.sees_rejected = True
        for need in node.needs:
            need.sees_rejected |= need.kind == "join" and node.sees_rejected


def _pool(node: Node) -> str | None:
    """None for a node that is light enough to run wherever the slice is."""
    if node.code is None:
        return None
    return getattr(node.section, "pool", None) or _POOLS.get(node.kind, "mapper")


def _automatic(graph: Graph, nodes: list[Node]) -> list[Stage]:
    first = [node for node in nodes if node.kind == "condition"]
    decision = graph.levels[graph.config.build.level].decision
    for trigger in decision.needs if decision else ():
        needed = _sorted([trigger])
        if all(_pool(node) in (None, "mapper") for node in needed):
            first += needed
    stages = [Stage("atp", _sorted(first), graph.config.build.level)]
    done = set(stages[0].nodes)
    waiting = [node for node in nodes if node not in done and node.kind != "histogram"]
    while waiting:
        ready = [node for node in waiting if done.issuperset(node.needs)]
        # What can add timeslices goes early, so that the other components are called on those too.
        node = min(
            ready,
            key=lambda n: (_pool(n) is not None, _pool(n) != stages[-1].pool, not n.moves_hits),
        )
        if (pool := _pool(node)) and pool != stages[-1].pool:
            stages.append(Stage(pool))
        stages[-1].nodes.append(node)
        done.add(node)
        waiting.remove(node)
    # Last, so that they hold no event that fails later.
    stages[-1].nodes += [node for node in nodes if node.kind == "histogram"]
    return stages


def _explicit(graph: Graph, nodes: list[Node]) -> list[Stage]:
    components = {node.name: node for node in [*graph.nodes, *graph.idle] if node.code}
    conditions = [node for node in nodes if node.kind == "condition"]
    stages = [Stage("atp", conditions, graph.config.build.level)]
    done = set(stages[0].nodes)
    for place, listed in enumerate(graph.config.stages or ()):
        if listed.pool == "atp" and place:
            raise ConfigError(f"stages.{place}.pool: only the first stage can be the ATP's")
        if listed.pool != "atp":
            stages.append(Stage(listed.pool))
        for name in listed.run:
            if name not in components:
                raise ConfigError(
                    f"stages.{place}.run: no component {name!r}; {suggest(name, components)}"
                )
            node = components[name]
            if node in done:
                raise ConfigError(f"stages.{place}.run: {name!r} is listed twice")
            if node not in nodes:
                continue
            for need in _sorted([node])[:-1]:
                if need.code and need not in done:
                    raise ConfigError(f"stages.{place}.run: list {need.name!r} before {name!r}")
            decisions = [n for n in nodes if n.kind == "decision" and n not in done]
            done.add(node)
            ready = [decision for decision in decisions if done.issuperset(decision.needs)]
            done.update(ready)
            stages[-1].nodes += [node, *ready]
    for node in nodes:
        if node.code and node not in done:
            raise ConfigError(f"stages: {node.where} is needed, but in no stage")
    stages[-1].nodes += [node for node in nodes if node.kind == "histogram"]
    return [stage for stage in stages if stage.nodes or stage.pool == "atp"]


def _mark_frees(graph: Graph, order: list[Node]) -> None:
    wanted = {output.level for output in graph.config.outputs.values() if output.select == "all"}
    for node in reversed(order):
        node.frees = tuple(name for name in graph.levels if name not in wanted)
        everything = getattr(node.section, "select", None) == "all"
        if node.sees_rejected or node.reach:
            wanted.add(node.level)
        if node.kind == "folder" and everything:
            wanted.add(node.child)
        wanted |= {i.level for i in node.inputs.values() if i.relation in ("parent", "parents")}


def _mark_places(graph: Graph, order: list[Node]) -> None:
    for place, node in enumerate(order):
        node.after_decision = graph.levels[node.level].decision in order[:place]
    unfolders = [node for node in order if node.kind == "unfolder"]
    if unfolders:
        events = graph.levels.get("event") or graph.levels[unfolders[0].child]
        for node in unfolders:
            node.builds_events = node.child in (events.name, *events.ancestors)


def _mark_plotted(graph: Graph, order: list[Node]) -> None:
    """In a run that has nothing but histograms, those are its data."""
    if graph.config.outputs or graph.config.processors:
        roots = [root for root in _roots(graph) if root.kind != "histogram"]
        for_data = _sorted([*roots, *(node for node in order if node.moves_hits)])
        for histogram in (node for node in order if node.kind == "histogram"):
            for node in _sorted([histogram]):
                node.serves_plots += (histogram.name,) * (node not in for_data)


def _mark_keeps(graph: Graph, stages: list[Stage]) -> None:
    outputs = graph.config.outputs
    keeps = {(outputs[name].level, c) for name, written in graph.written.items() for c in written}
    for stage in reversed(stages):
        stage.keeps = set(keeps)
        for node in stage.nodes:
            keeps |= {(wanted.level, wanted.name) for wanted in node.inputs.values()}
            if node.code and node.code.declared.fallible:
                keeps |= {(node.level, name) for name in graph.levels[node.level].raw}


def _mark_margins(graph: Graph, order: list[Node]) -> int:
    """Any node can fail an event that a later one would have seen, so all reaches add up."""
    margin, grid = 0, graph.config.build.grid
    for node in reversed(order):
        if node.level == TIMESLICE and node.code:
            margin = -(-margin // grid) * grid
        node.margin = margin
        # A folder sees whole timeslices, whose children may have had a reach of their own.
        whole = node.kind == "folder" and node.level == TIMESLICE
        margin += -(-node.reach // grid) * grid if whole else node.reach
    return margin
