"""Checks the table of a veto against the rest of the configuration."""

from collections.abc import Callable
from functools import partial

import awkward as ak
import numpy as np

from daqmill.components.execution.vetoes import veto_of
from daqmill.components.model.graph import Graph
from daqmill.components.model.nodes import TIMESLICE, ComponentNode
from daqmill.components.veto import Veto
from daqmill.config.components import Trigger
from daqmill.data.kernel import I64
from daqmill.errors import ConfigError, suggest
from daqmill.rows import Rows
from daqmill.sources.source import Source


def check_veto(graph: Graph, node: ComponentNode, veto: Veto) -> None:
    config, where, section = graph.config, node.where, node.section
    if TIMESLICE not in graph.levels[node.level].ancestors:
        raise ConfigError(
            f"{where}: a veto judges the events that are unfolded from timeslices, so it needs the "
            'raw data or stored timeslices, build.by = "time" and an unfolder'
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
    if veto.needs_last_row and veto.source in config.followers:
        raise ConfigError(
            f"{where}.source: with `state` or `length`, the source must have its own times; "
            "it cannot be a follower"
        )
    if config.gives_whole_events:
        _check_stored(config.sources[veto.source], veto, where)
    assert isinstance(section, Trigger)
    if section.inputs or section.reach is not None or section.prescale > 1:
        raise ConfigError(f"{where}: a veto takes no `inputs`, `reach` or `prescale`")


def _check_stored(source: Source, veto: Veto, where: str) -> None:
    stored, name = source.template().nested, source.collection_name
    if stored is None or name not in stored.fields:
        raise ConfigError(f"{where}.source: the stored run lacks its collection {name!r}")
    for key, field in veto.fields.items():
        if field not in (known := stored[name].fields):
            fix = suggest(field, known)
            raise ConfigError(f"{where}.{key}: {name!r} has no field {field!r}; {fix}")


def busy_vetoes(graph: Graph) -> list[Veto]:
    """The vetoes whose rows may hold for any length of time."""
    return [veto for veto in map(veto_of, graph.nodes) if veto and veto.needs_last_row]


def signal_finders(graph: Graph, source: str) -> list[Callable[[Rows], I64]]:
    """For each busy signal in the rows that an SEB reads, what finds the rows that have it."""
    sources, signals = graph.config.sources, {veto.source for veto in busy_vetoes(graph)}
    if not graph.config.gives_whole_events:
        return [lambda rows: np.arange(len(rows))] if source in signals else []
    return [
        partial(_timeslices_with, sources[name].collection_name, index)
        for index, name in enumerate(sources)
        if name in signals
    ]


def _timeslices_with(collection: str, source: int, stored: Rows) -> I64:
    assert stored.nested is not None
    return np.flatnonzero(ak.to_numpy(ak.any(stored.nested[collection, "source"] == source, -1)))
