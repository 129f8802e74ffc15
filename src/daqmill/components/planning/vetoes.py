"""Checks the table of a veto against the rest of the configuration."""

from collections.abc import Callable

from daqmill.components.execution.vetoes import veto_of
from daqmill.components.model.graph import Graph
from daqmill.components.model.nodes import TIMESLICE, ComponentNode
from daqmill.components.veto import Veto
from daqmill.config.components import Trigger
from daqmill.data.arrays import Layout
from daqmill.data.kernel import I64
from daqmill.errors import ConfigError, suggest


def check_veto(graph: Graph, node: ComponentNode, veto: Veto) -> None:
    config, where, section = graph.config, node.where, node.section
    if TIMESLICE not in graph.levels[node.level].ancestors:
        raise ConfigError(
            f"{where}: a veto judges the events that are unfolded from timeslices, so it needs the "
            'raw data, build.by = "time" and an unfolder'
        )
    if veto.source not in config.sources:
        fix = suggest(veto.source, config.sources)
        raise ConfigError(f"{where}.source: there is no source {veto.source!r}; {fix}")
    if veto.state and veto.length:
        raise ConfigError(f"{where}: give `state` or `length`, but not both")
    if (veto.length is None) != (veto.tick is None):
        raise ConfigError(f"{where}: `length` and its unit `tick` must be given together")
    if not (veto.needs_last_row or veto.before or veto.after):
        raise ConfigError(f"{where}: give `state`, `length`, or the times `before` and `after`")
    if veto.needs_last_row and veto.where:
        raise ConfigError(
            f"{where}.where: with `state` or `length`, the signal must be a source of its own"
        )
    if veto.needs_last_row and (config.gives_whole_events or veto.source in config.followers):
        raise ConfigError(
            f"{where}.source: with `state` or `length`, a veto must read the raw data of a source "
            "that has its own times; it cannot read a follower or a stored run"
        )
    assert isinstance(section, Trigger)
    if section.inputs or section.reach is not None or section.prescale > 1:
        raise ConfigError(f"{where}: a veto takes no `inputs`, `reach` or `prescale`")


def busy_signals(graph: Graph) -> dict[str, Callable[[Layout], I64]]:
    """For each source whose rows may hold for any length of time, what finds its intervals."""
    vetoes = filter(None, map(veto_of, graph.nodes))
    return {veto.source: veto.intervals for veto in vetoes if veto.needs_last_row}
