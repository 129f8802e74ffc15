"""Reads the changes of parameters that a configuration lists, and checks any change."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from daqmill.components.conditions.intervals import key_distance
from daqmill.components.execution.vetoes import veto_of
from daqmill.components.gates import gate
from daqmill.components.model.changes import (
    PRESCALE,
    Change,
    changed_code,
    changes_text,
    prescale_of,
    read_changes,
    split_key,
    values_by_key,
)
from daqmill.components.model.graph import Graph
from daqmill.components.model.nodes import (
    TIMESLICE,
    ComponentNode,
    ProcessorNode,
    TriggerNode,
    UnfolderNode,
)
from daqmill.config.components import Trigger
from daqmill.config.load import describe
from daqmill.config.schema import Config
from daqmill.config.settings import Setting
from daqmill.errors import ConfigError, suggest
from daqmill.section import absolute, fold_case
from daqmill.units import time_text

# Every slice carries all changes of its run, so they must stay small. This is about 1,000 changes.
MAX_CHANGES_CHARACTERS = 100_000
_TABLES = ("factories.", "triggers.", "unfolders.", "folders.", "processors.")
_NEXT_RUN = "give it to the next run with `daqmill start --set`"


def configured_changes(config: Config) -> list[Change]:
    """The changes that the key `changes` lists, or those of the run that it names."""
    if isinstance(config.changes, Path):
        return _changes_of_run(config.changes)
    changes = []
    for place, listed in enumerate(config.changes or ()):
        key = listed.key
        if isinstance(key, str):
            key = key_distance(key, config, f"changes.{place}.key")
        changes.append(Change(key, listed.settings))
    return changes


def _changes_of_run(directory: Path) -> list[Change]:
    try:
        summary = json.loads((directory / "summary.json").read_bytes())
    except (OSError, ValueError):
        raise ConfigError(
            f"changes: {directory} is not the directory of a run that has ended"
        ) from None
    return read_changes(json.dumps(summary.get("changes", [])))


def check_replayed_changes(given: Config) -> None:
    """Refuse to guess whether the replay of a stored run is to repeat that run's changes."""
    source = next(iter(given.sources.values()))
    if given.changes is not None or not given.recording:
        return
    url = str(getattr(source, "url", ""))
    path = absolute(url, given.directory)
    directory = path if path.is_dir() else path.parent
    for change in _changes_of_run(directory) if (directory / "summary.json").exists() else ():
        for key in (Setting.parse(text).key for text in change.settings):
            table, _, name = split_key(key)[0].partition(".")
            if name in getattr(given, table):
                raise ConfigError(
                    f"changes: is missing, and {key} was changed during the run that is replayed; "
                    f'set changes = "{directory}" to repeat that, or changes = [] to leave it out'
                )


def check_changes(graph: Graph, changes: Sequence[Change]) -> None:
    """Raises ConfigError unless all events are still a function of the data and `changes` alone."""
    text = changes_text(changes)
    if len(text) > MAX_CHANGES_CHARACTERS:
        raise ConfigError(
            f"the changes of one run are limited to {MAX_CHANGES_CHARACTERS:,} characters, which "
            "is about 1,000 changes; start a new run"
        )
    components = [*graph.components, *graph.idle]
    nodes = {node.where: node for node in components if node.where.startswith(_TABLES)}
    changed = set()
    for change in changes:
        for key in (Setting.parse(setting).key for setting in change.settings):
            where, name = split_key(key)
            if where not in nodes:
                raise ConfigError(_no_component(key, where, nodes))
            # An idle component does not run, because the replayed events have its results.
            if nodes[where] not in graph.idle:
                if reason := why_fixed(graph, nodes[where], name):
                    raise ConfigError(
                        f"{key}: cannot change during a run, since {reason}; {_NEXT_RUN}"
                    )
                _check_key(graph, nodes[where], key, change.key)
                changed.add(where)
    for where in sorted(changed):
        for values in values_by_key(text, where).values():
            _check_values(graph, nodes[where], values)


def _no_component(key: str, where: str, nodes: Mapping[str, ComponentNode]) -> str:
    if where.startswith(_TABLES):
        return f"{key}: there is no component {where!r}; {suggest(where, nodes)}"
    return (
        f"{key}: only the parameters of factories, triggers, unfolders and folders can change "
        f"during a run; {_NEXT_RUN}"
    )


def why_fixed(graph: Graph, node: ComponentNode, name: str) -> str:
    """Why a key of the node's table must stay the same for a whole run, or "" if it need not."""
    declared, own_keys = node.code.declared, type(node.section).model_fields.keys()
    if isinstance(node, ProcessorNode):
        return "a processor is constructed once, and keeps its state through the run"
    if veto_of(node):
        return "the dead time of a veto is counted for the whole run"
    if graph.levels[node.level].is_condition:
        return f"the intervals of {node.level!r} that it works on may span the key of a change"
    if node.moves_hits or (isinstance(node, UnfolderNode) and node.reach):
        return (
            "its component has a reach and shares hits out among timeslices, so the hits near the "
            "change could be used twice or not at all"
        )
    if fold_case(name) in own_keys - {PRESCALE} or (
        node.code.target is gate and fold_case(name) == "gate"
    ):
        return "it decides how the run is planned"
    if {name, name.lower()} & {*declared.fields, declared.spans}:
        return "it was checked against the sources and the other components when the run began"
    return ""


def _check_key(graph: Graph, node: ComponentNode, name: str, key: int) -> None:
    length = graph.config.build.timeslice
    if node.level == TIMESLICE and key % length:
        raise ConfigError(
            f"{name}: its component works on whole timeslices, but changes at {time_text(key)}, "
            "which lies within one; set build.timeslice to what it was when the change was made"
        )


def _check_values(graph: Graph, node: ComponentNode, values: Mapping[str, Any]) -> None:
    if isinstance(node, TriggerNode):
        try:
            Trigger(use=node.section.use, prescale=prescale_of(values, 1))
        except ValidationError as error:
            raise ConfigError(describe(error, node.where)) from None
    code = changed_code(node, values, graph.config.directory)
    reach, is_own = code.declared.reach, node.section.reach is None or "reach" in code.parameters
    if callable(reach) and is_own and reach(**code.values) != reach(**node.code.values):
        raise ConfigError(
            f"{node.where}.{[*values][-1]}: cannot change during a run, since it sets the "
            f"component's reach, on which the slices and the buffers depend; {_NEXT_RUN}"
        )
