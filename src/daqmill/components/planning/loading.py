"""Imports the code that the tables of a configuration name, and makes a node for each table."""

import inspect
from collections.abc import Iterator
from typing import Any

from daqmill.components.execution.per_event.results import result_type
from daqmill.components.model.code import Code, bind, find
from daqmill.components.model.nodes import (
    RUN,
    ComponentNode,
    FactoryNode,
    FolderNode,
    JoinNode,
    ProcessorNode,
    TriggerNode,
    UnfolderNode,
)
from daqmill.config.components import Component
from daqmill.config.schema import Config
from daqmill.errors import ConfigError


def load_resources(config: Config) -> dict[str, Code]:
    resources = {}
    for name, section in config.resources.items():
        where = f"resources.{name}"
        target = find(section.use, config.directory, where)
        code = bind(target, "resource", section.model_extra or {}, config.directory, where)
        if set(code.arguments) - {"run"}:
            raise ConfigError(f"{where}.use: a resource takes only `run`, and parameters after `*`")
        resources[name] = code
    return resources


def load_components(config: Config) -> list[ComponentNode]:
    """The nodes have no inputs or outputs yet, and folders have no level."""
    nodes: dict[str, ComponentNode] = {}
    for node in _nodes(config):
        if node.name in nodes:
            other = nodes[node.name].where
            raise ConfigError(f"{node.where}: {other} has the same name; rename one")
        nodes[node.name] = node
    return list(nodes.values())


def _nodes(config: Config) -> Iterator[ComponentNode]:
    def common(table: str, kind: str, name: str, section: Component) -> dict[str, Any]:
        where = f"{table}.{name}"
        return {"name": name, "where": where, "code": _load_code(config, section, kind, where)}

    for name, unfolder in config.unfolders.items():
        fields = common("unfolders", "unfolder", name, unfolder)
        if unfolder.parent in (RUN, *config.conditions):
            yield JoinNode(section=unfolder, level=unfolder.child, **fields)
        else:
            yield UnfolderNode(section=unfolder, level=unfolder.parent, **fields)
    for name, factory in config.factories.items():
        fields = common("factories", "factory", name, factory)
        yield FactoryNode(section=factory, level=factory.level, **fields)
    for name, trigger in config.triggers.items():
        fields = common("triggers", "trigger", name, trigger)
        yield TriggerNode(section=trigger, level=trigger.level, **fields)
    for name, folder in config.folders.items():
        yield FolderNode(section=folder, level="", **common("folders", "folder", name, folder))
    for name, processor in config.processors.items():
        fields = common("processors", "processor", name, processor)
        yield ProcessorNode(section=processor, level=processor.level, **fields)


def _load_code(config: Config, section: Component, kind: str, where: str) -> Code:
    target = find(section.use, config.directory, where)
    given, reach = dict(section.model_extra or {}), section.reach
    if reach is not None and "reach" in inspect.signature(target).parameters:
        given["reach"] = reach
    own_keys = type(section).model_fields.keys()
    code = bind(target, kind, given, config.directory, where, own_keys)
    for name in code.parameters.keys() & own_keys - {"reach"}:
        raise ConfigError(f"{where}.use: {name!r} is a key of daqmill's; rename that parameter")
    if code.is_for_one_event and not code.is_stepwise:
        result_type(code, where)
    elif code.declared.compiled:
        raise ConfigError(f"{where}.use: to be compiled, an unfolder must yield (start, stop)")
    return code
