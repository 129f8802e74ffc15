"""A plan as people read it: its topology as text, Graphviz or Mermaid, and its parameters."""

import inspect
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from daqmill.components.model.code import Code
from daqmill.components.model.nodes import (
    RUN,
    ComponentNode,
    ConditionNode,
    DecisionNode,
    HistogramNode,
    Input,
    Node,
    Relation,
)
from daqmill.components.plan import Plan
from daqmill.config.components import Resource
from daqmill.units import time_text


def _input_name(plan: Plan, wanted: Input) -> str:
    name = wanted.name if wanted.source is None else list(plan.graph.config.sources)[wanted.source]
    return f"{wanted.level}.{name}" if wanted.level else name


def _shown(nodes: Iterable[Node]) -> list[Node]:
    """The nodes that have a table in the configuration."""
    return [
        node
        for node in nodes
        if not isinstance(node, DecisionNode)
        and not (isinstance(node, ConditionNode) and node.name == RUN)
    ]


def _collections_made(plan: Plan, node: Node) -> list[str]:
    if isinstance(node, ConditionNode):
        return plan.graph.levels[node.level].raw
    made = node.outputs.values() if isinstance(node, ComponentNode) else ()
    return [name for name in made if "/" not in name]


def text(plan: Plan) -> str:
    graph, config = plan.graph, plan.graph.config
    lines = [f"seb: {', '.join(f'{name} ({s.format})' for name, s in config.sources.items())}"]
    for number, stage in enumerate(plan.stages):
        lines.append(f"stage {number}, {stage.pool}:")
        if not number:
            reach = time_text(plan.reach) if config.build.by == "time" else plan.reach
            beyond = f", with a reach of {reach}" if plan.reach else ""
            built = ", ".join(graph.levels[config.build.level].raw)
            lines.append(f"  build {config.build.level}s by {config.build.by}{beyond} -> {built}")
        for node in _shown(stage.nodes):
            inputs = ", ".join(_input_name(plan, wanted) for wanted in node.inputs.values())
            outputs = ", ".join(_collections_made(plan, node))
            lines.append(f"  {node.title}: {inputs}".rstrip() + f" -> {outputs}" * bool(outputs))
    lines.append("tap:")
    for name, output in config.outputs.items():
        select = output.select or "all"
        chosen = select if isinstance(select, str) else " or ".join(select)
        written = ", ".join(plan.collections[name])
        lines.append(f"  output {name} ({output.level}, {chosen}) as {output.format}: {written}")
    scheduled = {node for stage in plan.stages for node in stage.nodes}
    if unused := _shown(node for node in [*graph.nodes, *graph.idle] if node not in scheduled):
        lines.append(f"not needed: {', '.join(dict.fromkeys(node.where for node in unused))}")
    return "\n".join(lines)


def _boxes(plan: Plan) -> tuple[dict[str, dict[str, str]], list[tuple[str, str, str]]]:
    """By stage, the titles of its boxes; and the arrows between them, with labels."""
    graph, config = plan.graph, plan.graph.config
    ids = {
        n: f"n{i}" for i, n in enumerate(n for stage in plan.stages for n in _shown(stage.nodes))
    }
    groups = {"seb": {f"s{place}": name for place, name in enumerate(config.sources)}}
    arrows = [(source, "build", "") for source in groups["seb"]]
    for number, stage in enumerate(plan.stages):
        boxes = {} if number else {"build": f"build {config.build.level}s"}
        groups[f"stage {number}, {stage.pool}"] = boxes | {
            ids[n]: n.title for n in _shown(stage.nodes)
        }
    groups["tap"] = {f"o{place}": f"output {name}" for place, name in enumerate(config.outputs)}
    readers = [(ids[node], wanted) for node in ids for wanted in node.inputs.values()]
    for box, (name, output) in zip(groups["tap"], config.outputs.items(), strict=True):
        readers += [(box, Input(Relation.OWN, output.level, c)) for c in plan.collections[name]]
        decision = graph.levels[output.level].decision
        if decision and output.select != "all":
            arrows += [(ids[trigger], box, "selects") for trigger in decision.needs]
    for box, wanted in readers:
        maker = graph.maker(wanted)
        if wanted.relation is not Relation.RESOURCE and (maker is None or maker in ids):
            arrows.append((ids[maker] if maker else "build", box, _input_name(plan, wanted)))
    return groups, list(dict.fromkeys(arrows))


def graphviz(plan: Plan) -> str:
    groups, arrows = _boxes(plan)
    lines = ["digraph daqmill {", "  node [shape=box]"]
    for number, (title, boxes) in enumerate(groups.items()):
        lines += [f"  subgraph cluster{number} {{", f"    label={json.dumps(title)}"]
        lines += [*(f"    {box} [label={json.dumps(name)}]" for box, name in boxes.items()), "  }"]
    lines += [f"  {a} -> {b} [label={json.dumps(label)}]" for a, b, label in arrows]
    return "\n".join([*lines, "}"])


def mermaid(plan: Plan) -> str:
    groups, arrows = _boxes(plan)
    lines = ["flowchart TB"]
    for number, (title, boxes) in enumerate(groups.items()):
        lines.append(f'  subgraph g{number} ["{title}"]')
        lines += [*(f'    {box}["{name}"]' for box, name in boxes.items()), "  end"]
    for a, b, label in arrows:
        label = label.replace('"', "#quot;")
        lines.append(f'  {a} -->|"{label}"| {b}' if label else f"  {a} --> {b}")
    return "\n".join(lines)


def _as_text(value: Any) -> str:
    if value is inspect.Parameter.empty:
        return "(required)"
    return "(none)" if value is None else json.dumps(value, default=str)


def parameters(plan: Plan, modules: Mapping[str, Code]) -> Iterator[tuple[str, str, str]]:
    """The key, value and default of every parameter. `modules` go by the keys of their tables."""
    graph = plan.graph
    tables: dict[str, tuple[Any, Code | None]] = {key: (None, c) for key, c in modules.items()}
    for name, resource in graph.resources.items():
        tables[f"resources.{name}"] = graph.config.resources[name], resource
    for node in [*graph.nodes, *graph.idle]:
        if isinstance(node, ConditionNode | HistogramNode):
            tables[node.where] = node.section, None
        elif isinstance(node, ComponentNode):
            # The factory that gives events their readings has the key of its condition.
            tables.setdefault(node.where, (node.section, node.code))
    for where, (section, code) in tables.items():
        own = code.parameters if code else {}
        for name, parameter in own.items():
            yield f"{where}.{name}", _as_text(parameter.shown), _as_text(parameter.default)
        if section is None:
            continue
        fields, values = type(section).model_fields, section.model_dump(mode="json")
        required = {name: getattr(section, name) for name in fields if fields[name].is_required()}
        defaults = type(section).model_construct(**required).model_dump(mode="json")
        for name in fields:
            if (
                name not in own
                and name not in Resource.model_fields
                and values[name] not in (None, [])
            ):
                default = inspect.Parameter.empty if name in required else defaults[name]
                yield f"{where}.{name}", _as_text(values[name]), _as_text(default)
