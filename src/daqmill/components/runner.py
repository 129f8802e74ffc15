"""Runs the nodes of a stage on a slice."""

import time
from collections.abc import Callable

from daqmill.components.conditions.intervals import ConditionStep
from daqmill.components.execution.component import ComponentStep
from daqmill.components.execution.factories import FactoryStep
from daqmill.components.execution.guard import ComponentError, Guard
from daqmill.components.execution.joins import JoinStep
from daqmill.components.execution.resources import Resources
from daqmill.components.execution.slice_state import SliceState
from daqmill.components.execution.triggers import DecisionStep, TriggerStep
from daqmill.components.execution.unfolders import UnfolderStep
from daqmill.components.execution.vetoes import VetoStep, find_intervals, veto_of
from daqmill.components.histograms.filling import HistogramStep
from daqmill.components.model import nodes
from daqmill.components.model.graph import Graph
from daqmill.components.model.stage import Stage
from daqmill.data.batch import Batch
from daqmill.errors import RunError

# What does the work of one node. It changes the state of the slice.
Step = Callable[[SliceState, Guard], None]


class Runner:
    """The nodes of one pool, set up and ready to run. `reach` is that of the plan."""

    def __init__(self, graph: Graph, stages: list[Stage], reach: int, pool: str) -> None:
        self._graph, self._stages, self._reach = graph, stages, reach
        self._resources = Resources(graph.resources)
        own_nodes = (node for stage in stages if stage.pool == pool for node in stage.nodes)
        self._steps = {node: self._set_up(node) for node in own_nodes}

    def _set_up(self, node: nodes.Node) -> Step:
        match node:
            case nodes.ConditionNode():
                return ConditionStep(node, self._graph.config, self._reach)
            case nodes.DecisionNode():
                return DecisionStep(node)
            case nodes.HistogramNode():
                return HistogramStep(node, self._graph)
            case nodes.FactoryNode():
                return FactoryStep(node, self._graph, self._resources)
            case nodes.TriggerNode() if veto_of(node):
                return VetoStep(node, self._graph, self._resources)
            case nodes.TriggerNode():
                return TriggerStep(node, self._graph, self._resources)
            case nodes.UnfolderNode():
                return UnfolderStep(node, self._graph, self._resources)
            case nodes.JoinNode():
                return JoinStep(node, self._graph, self._resources)
            case nodes.FolderNode() | nodes.ProcessorNode():
                return ComponentStep(node, self._graph, self._resources)
        raise TypeError(f"there is no step for a {type(node).__name__}")

    def __call__(self, index: int, batch: Batch, guard: Guard) -> Batch:
        """Run the stage with this index. `batch` is not changed. Raises RunError."""
        stage, state = self._stages[index], SliceState(self._graph, batch)
        if index == 0:
            state.count_flags(self._graph.config.build.level)
            find_intervals(state, self._reach)
        for node in stage.nodes:
            began, guard.component = time.perf_counter(), node.name
            try:
                self._steps[node](state, guard)
            except ComponentError:
                raise
            except RunError as error:
                raise RunError(f"{node.where}: {error}") from None
            if isinstance(node, nodes.ComponentNode):
                state.counts.component(node.name).seconds += time.perf_counter() - began
            # Only after such a node can there be rejected events that have become needless.
            if node.sees_rejected:
                for level in node.drops_rejected_of:
                    if level in state.tables:
                        state.drop_rejected(level)
        is_last = index == len(self._stages) - 1
        state.drop_other_collections(stage.kept_collections, is_last)
        if is_last:
            state.finish()
        return state.to_batch()
