"""The configured components, compiled into a list of stages."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from daqmill.components.conditions.readings import ReadingsSink
from daqmill.components.execution.guard import Guard
from daqmill.components.histograms import HistogramSink
from daqmill.components.model import run_number
from daqmill.components.model.changes import Change
from daqmill.components.model.graph import Graph, of_type
from daqmill.components.model.nodes import (
    ConditionNode,
    ProcessorNode,
)
from daqmill.components.model.stage import ROLES, Stage
from daqmill.components.planning.changes import (
    check_changes,
    check_replayed_changes,
    configured_changes,
)
from daqmill.components.planning.links import check_links
from daqmill.components.planning.provenance import check_replay, provenance
from daqmill.components.planning.schedule import schedule
from daqmill.components.planning.vetoes import busy_vetoes, signal_finders
from daqmill.components.planning.wiring import wire
from daqmill.components.processors.sink import ProcessorSink
from daqmill.components.runner import Runner
from daqmill.config.replay import as_recorded
from daqmill.config.schema import Config
from daqmill.data.batch import Batch
from daqmill.data.kernel import I64
from daqmill.errors import ConfigError, suggest
from daqmill.outputs.parts import FileOutput
from daqmill.outputs.sink import RunInfo, Sink
from daqmill.rows import Rows
from daqmill.runs.info import run_info


@dataclass(frozen=True)
class Plan:
    """What the services must know to run the components of a configuration."""

    stages: list[Stage]
    reach: int  # the ATP also builds the keys this far before and after a slice
    # Whether the ATP also builds the latest earlier event of each kind other than physics.
    needs_earlier_events: bool
    collections: Mapping[str, list[str]]  # by output: what it writes
    graph: Graph
    given: Config  # `graph.config` differs from this in a replay
    changes: list[Change]  # those that the configuration gives; run control may add more

    @property
    def has_user_code(self) -> bool:
        """Whether any component is not one of daqmill's own."""
        return any(stage.has_user_code for stage in self.stages) or bool(self.given.processors)

    @cached_property
    def may_be_silent(self) -> set[str]:
        """The busy signals that send a row only when something changes, which may be never."""
        return {veto.source for veto in busy_vetoes(self.graph) if not veto.repeats}

    def signal_finders(self, source: str) -> list[Callable[[Rows], I64]]:
        """For each busy signal in the rows of a source, what finds the rows that have it."""
        return signal_finders(self.graph, source)

    @cached_property
    def sees_run(self) -> bool:
        """Whether any component can ask for the run number."""
        nodes = (node for stage in self.stages for node in stage.nodes)
        return any(run_number.sees_run(self.graph, node) for node in nodes)

    def for_reading(self, config: Config, name: str) -> Config:
        """`config` with a source that may leave out the collections which nothing uses."""
        inputs = (each for s in self.stages for node in s.nodes for each in node.inputs.values())
        needed = {each.name for each in inputs}.union(*self.collections.values())
        source = config.sources[name].reading_only(needed)
        if source is config.sources[name]:  # A copy would derive its values from all sources again.
            return config
        return config.model_copy(update={"sources": config.sources | {name: source}})

    def start(self, pool: str) -> Callable[[int, Batch, Guard], Batch]:
        """Set up the components of `pool`, and return what runs the stage of a given index."""
        return Runner(self.graph, self.stages, self.reach, pool)

    def run_info(self, number: int, directory: Path, started: float, controlled: bool) -> RunInfo:
        """The run as its sinks see it. A replay has the sources and number of the stored run."""
        config = self.graph.config
        made = {each.level: provenance(self.graph, each.level) for each in config.outputs.values()}
        return replace(
            run_info(
                config, config.recording.run if config.recording else number, directory, started
            ),
            controlled=controlled,
            taps=max(len(config.writers), 1),
            roles=tuple(stage.role for stage in self.stages),
            provenance=made,
            data_runs=run_number.data_runs(self.given),
        )

    def outputs(self, run: RunInfo, states: Mapping[str, Any], writer: str = "") -> dict[str, Sink]:
        """Open the outputs, or one writer's files of them, each with its state by the same name."""
        sinks = {}
        for name, output in self.graph.config.outputs.items():
            own = f"{name}.{writer}" if writer else name
            key = f"outputs/{own}"
            sinks[key] = output.open(own, self.collections[name], run, states.get(key))
        return sinks

    def sinks(self, run: RunInfo, states: Mapping[str, Any]) -> dict[str, Sink]:
        """Open the processors, the histograms and the file of live readings."""
        config = self.graph.config
        sinks: dict[str, Sink] = {}
        for node in self.graph.nodes:
            if isinstance(node, ProcessorNode):
                key = f"processors/{node.name}"
                sinks[key] = ProcessorSink(node, config, run, states.get(key))
        if any(condition.channels for condition in config.conditions.values()):
            sinks["readings"] = ReadingsSink(run.directory, states.get("readings"))
        if config.histograms:
            sinks["histograms"] = HistogramSink(
                config.histograms, run.directory, states.get("histograms")
            )
        return sinks


def compile_plan(config: Config) -> Plan:
    """Import the components and wire them. Raises ConfigError."""
    given, config = config, as_recorded(config)
    graph = wire(config)
    stages, reach = schedule(graph)
    check_replay(graph)
    check_links(graph)
    if reach and config.build.level == "timeslice" and config.gives_whole_events:
        reach += config.build.timeslice  # All hits of a replayed timeslice have its key.
    _check_pools(config, stages)
    check_replayed_changes(given)
    check_changes(graph, changes := configured_changes(config))
    needs_earlier_events = any(node.inputs for node in of_type(ConditionNode, stages[0].nodes))
    return Plan(stages, reach, needs_earlier_events, graph.written, graph, given, changes)


def _check_pools(config: Config, stages: list[Stage]) -> None:
    pools = {*ROLES, *(stage.pool for stage in stages)}
    pools |= {factory.pool for factory in config.factories.values() if factory.pool}
    for name in pools & {"seb", "controller", "tap"}:
        raise ConfigError(f"pool: {name!r} is a service that runs no components; rename the pool")
    for name, factory in config.factories.items():
        if factory.pool == "atp":
            raise ConfigError(f"factories.{name}.pool: to run it in the ATP, list it in `stages`")
    for name, output in config.outputs.items():
        if config.writers and not isinstance(output, FileOutput):
            raise ConfigError(f"outputs.{name}: format {output.format} needs replicas.tap = 1")
    pools.add("tap")
    for name in config.replicas:
        if name not in pools:
            raise ConfigError(f"replicas: unknown key {name!r}; {suggest(name, pools)}")
