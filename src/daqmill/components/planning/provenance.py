"""How a table's events were made, so that a replay cannot mix old results with new ones."""

from functools import cache
from typing import Any

from daqmill.components.model.graph import Graph, of_type
from daqmill.components.model.nodes import (
    Node,
    UnfolderNode,
)
from daqmill.data.metadata import TableMetadata
from daqmill.errors import ConfigError
from daqmill.sources.ready import ReadySource


def provenance(graph: Graph, level: str) -> dict[str, Any]:
    """The fields `made_from` and `unfolded_with` of the TableMetadata of a table at `level`."""
    about = _recording(graph) if level == graph.config.build.level else None
    recorded, makers = about.made_from if about else {}, graph.levels[level].makers

    @cache
    def sources_of(name: str) -> set[str]:
        if (maker := makers.get(name)) is None:
            return set(recorded.get(name, ()))
        own = {wanted.name for wanted in maker.inputs.values() if wanted.level == level}
        own &= makers.keys() - {name}
        return own.union(*map(sources_of, own))

    made_from = {name: sorted(found) for name in makers if (found := sources_of(name))}
    numbers = about.unfolded_with if about else _unfolder_numbers(graph.levels[level].maker)
    return {"made_from": made_from, "unfolded_with": numbers}


def check_replay(graph: Graph) -> None:
    """Refuse what would pass off a recorded result as one of the new parameters."""
    if (about := _recording(graph)) is None:
        return
    level = graph.levels[graph.config.build.level]
    used = {w.name for node in graph.nodes for w in node.inputs.values() if w.level == level.name}
    for name, output in graph.config.outputs.items():
        used.update(graph.written[name] if output.level == level.name else ())
    for name, sources in about.made_from.items():
        kept = name in used and level.makers[name] is None
        for maker in filter(None, map(level.makers.get, sources if kept else ())):
            raise ConfigError(
                f"{maker.where}: the recorded {name!r} was made from what this replaces; "
                f"add the table that makes {name!r}, or leave it out of `collections` and inputs"
            )
    for node in of_type(UnfolderNode, graph.idle):
        for key, value in _unfolder_numbers(node).items() if node.child == about.level else ():
            if about.unfolded_with.get(key, value) != value:
                raise ConfigError(
                    f"{node.where}.{key}: the recorded events were split with another value; "
                    "to change it, read the raw data or a recording of timeslices"
                )


def _recording(graph: Graph) -> TableMetadata | None:
    source = next(iter(graph.config.sources.values()))
    return source.recording if isinstance(source, ReadySource) else None


def _unfolder_numbers(node: Node | None) -> dict[str, float]:
    """The numeric parameters of an unfolder."""
    values = node.code.values if isinstance(node, UnfolderNode) else {}
    return {key: value for key, value in values.items() if isinstance(value, int | float)}
