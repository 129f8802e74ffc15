"""What all components share when they run: choosing events, gathering inputs, handling failures."""

import re
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeAlias, TypeVar

import awkward as ak
import numpy as np
from awkward.errors import FieldNotFoundError

from daqmill.components.execution import calls, inputs
from daqmill.components.execution.changes import ComponentVersions
from daqmill.components.execution.guard import ComponentError, Failure, Guard, RepeatedFailure
from daqmill.components.execution.inputs import Picked
from daqmill.components.execution.resources import Resources
from daqmill.components.execution.slice_state import SliceState
from daqmill.components.model import run_number
from daqmill.components.model.code import Code
from daqmill.components.model.graph import Graph
from daqmill.components.model.nodes import ComponentNode, Relation
from daqmill.components.model.randomness import Random, seeds
from daqmill.components.model.run_number import REMEDY, UNCLEAR
from daqmill.data import arrays
from daqmill.data.arrays import Layout
from daqmill.data.kernel import Bool
from daqmill.errors import RunError
from daqmill.rows import PHYSICS
from daqmill.units import SECOND

N = TypeVar("N", bound=ComponentNode)

# What a component has made, by the names that its code uses. Each has a row for each event.
Results: TypeAlias = dict[str, Layout]
# Checks what the code returned for a part of the events that it is called on, and unpacks it.
Unpack: TypeAlias = Callable[[Any, slice], Results]


class ComponentStep(Generic[N]):
    """Calls a component on a slice, and adds its results to the events as collections.

    That is all that folders and processors do. The other types of component have subclasses.
    """

    def __init__(self, node: N, graph: Graph, resources: Resources) -> None:
        self.node, self.graph, self._resources = node, graph, resources
        self._compiled: calls.CompiledLoops = {}
        self._versions = ComponentVersions(node, graph, self.start)
        resources.of(node, None)

    def start(self, code: Code) -> calls.BatchFunction:
        return calls.start(code, list(self.node.outputs), self._compiled)

    def __call__(self, state: SliceState, guard: Guard) -> None:
        self.add_collections(state, *self.run(state, guard))

    def add_collections(self, state: SliceState, made: Results, called: Bool) -> dict[str, Layout]:
        """Add and return the collections. Events that were not `called` get [] or None."""
        outputs = self.node.outputs.items()
        collections = {name: made.get(own, ak.contents.EmptyArray()) for own, name in outputs}
        if not called.all():
            collections = {name: arrays.padded(each, called) for name, each in collections.items()}
        state.add_collections(self.node.level, collections)
        return collections

    def run(self, state: SliceState, guard: Guard) -> tuple[Results, Bool]:
        """Call the component. Returns its results, and a mask of the events that they are of."""
        try:
            if self.node.name in guard.abandoned_components:
                raise RunError("it crashed or hung, and was switched off")
            return self._run(state, guard)
        except RunError as error:
            if not self.node.only_for_histograms:
                raise
            if isinstance(error, RepeatedFailure):
                cause = error.last.cause
            else:
                # Numbers may differ from slice to slice, and the summary must not grow with them.
                cause = re.sub(r"\d+", "N", str(error).splitlines()[0])
            own = state.own_rows(self.node.level)
            self._skip_in_histograms(state, cause, own.stop - own.start)
            return {}, np.zeros(len(state.tables[self.node.level]), np.bool_)

    def _run(self, state: SliceState, guard: Guard) -> tuple[Results, Bool]:
        node, level = self.node, self.graph.levels[self.node.level]
        table, own = state.tables[node.level], state.own_rows(node.level)
        called = np.ones(len(table), np.bool_) if level.is_condition else table.kind == PHYSICS
        if not node.sees_rejected:
            called &= table.accepted
        if self._lacks_run_number(state):
            has_events = len(state.tables[self.graph.config.build.level]) > 0
            if not (has_events or (called.any() and level.is_counted)):
                return {}, np.zeros_like(called)  # The first event may yet state the number.
            if run_number.takes_run(self.graph, node):
                raise RunError(f"a resource takes `run`, but {UNCLEAR}; {REMEDY}")
        # If no later node needs them, the events of neighbouring slices serve only as inputs.
        own_only = not (node.margin or level.is_condition or node.shares_hits)
        if own_only:
            called[: own.start] = called[own.stop :] = False
        rows = inputs.picked(called)
        call, parts = self.prepare_call(state, rows, own_only), self._versions.parts(state, rows)
        if own_only:
            state.drop_neighbours()
            called = called[own]
        outcome = self._versions.run(state, guard, parts, call)
        if outcome.failures:
            called = self._handle_failures(state, called, outcome.failures)
        worked = np.count_nonzero(called[state.own_rows(node.level)])
        state.counts.component(node.name).events += int(worked)
        pieces = outcome.results
        names = pieces[0] if pieces else ()
        return {name: arrays.joined([piece[name] for piece in pieces]) for name in names}, called

    @property
    def timeout_seconds(self) -> float:
        return self.node.section.timeout / SECOND

    def _handle_failures(
        self, state: SliceState, called: Bool, failures: Mapping[int, Failure]
    ) -> Bool:
        """`failures` counts among the `called` events. Returns the mask of those that worked."""
        rows = np.flatnonzero(called)[list(failures)]
        by_row = dict(zip(rows.tolist(), failures.values(), strict=True))
        if not self.node.only_for_histograms:
            state.fail(self.node, by_row)
            return np.delete(called, rows)
        own = state.own_rows(self.node.level)
        for row, failure in by_row.items():
            self._skip_in_histograms(state, failure.cause, int(own.start <= row < own.stop))
        called[rows] = False
        return called

    def _skip_in_histograms(self, state: SliceState, cause: str, events: int) -> None:
        """Count events that only histograms lack. They stay in the run."""
        state.counts.component(self.node.name).failed += events
        for name in self.node.only_for_histograms:
            state.count_skipped(name, f"{self.node.name} failed ({cause})", events)

    def prepare_call(
        self, state: SliceState, rows: Picked, own_only: bool
    ) -> Callable[..., Results]:
        """Gather the inputs of `rows`. The result calls the code on a range within those rows."""
        resources = self.resources(state)
        gathered, unpack = self.gather(state, rows, own_only), self.unpacker(state, rows)
        lacks_run_number = self._lacks_run_number(state)

        def call(
            first: int, stop: int, function: calls.BatchFunction = self._versions.first
        ) -> Results:
            def call_with(given: Mapping[str, Any], part: slice) -> Results:
                return unpack(function(stop - first, _part_of(given, part), resources), part)

            try:
                return call_with(gathered, slice(first, stop))
            except (AttributeError, FieldNotFoundError, RunError) as error:
                if stop == first:
                    # Without events, an input may have no type yet, which proves nothing wrong.
                    raise ValueError(error) from None
                if lacks_run_number and not _raises(
                    type(error), call_with, self._with_any_run_number(gathered), slice(first, stop)
                ):
                    problem = f"it reads `keys.run`, but {UNCLEAR}; {REMEDY}"
                    raise ComponentError(f"{self.node.where}: {problem}") from None
                raise

        return call

    def resources(self, state: SliceState) -> Mapping[str, Any]:
        """The arguments that are the same for all events of the slice."""
        return self._resources.of(self.node, state.batch.run)

    def gather(self, state: SliceState, rows: Picked, own_only: bool) -> dict[str, Any]:
        """The inputs that have a row for each of `rows`, by argument."""
        node, gathered = self.node, dict[str, Any]()
        # Nodes that agree in these are called on the same rows, so they can share their inputs.
        form = node.code.declared.native, inputs.takes_blocks(node)
        alike = (node.level, node.sees_rejected, own_only, form)
        for argument, wanted in node.inputs.items():
            if wanted.name == "random":
                identity = inputs.identity(state.tables[node.level])
                gathered[argument] = seeds(identity[rows], node.name)
            elif wanted.relation is not Relation.RESOURCE:
                key = (
                    wanted,
                    alike if wanted.relation in (Relation.OWN, Relation.PARENT) else node,
                )
                if key not in state.gathered_inputs:
                    state.gathered_inputs[key] = inputs.gather(state, node, wanted, rows)
                gathered[argument] = state.gathered_inputs[key]
        return gathered

    def unpacker(self, state: SliceState, rows: Picked) -> Unpack:
        names = list(self.node.outputs)
        return lambda result, part: calls.collections(result, names, part.stop - part.start)

    def _lacks_run_number(self, state: SliceState) -> bool:
        return state.batch.run is None and run_number.sees_run(self.graph, self.node)

    def _with_any_run_number(self, gathered: Mapping[str, Any]) -> dict[str, Any]:
        """Inputs for a trial that shows whether the code failed for the lack of `keys.run`."""
        keys = {argument for argument, each in self.node.inputs.items() if each.name == "keys"}
        return {
            name: ak.with_field(rows, 0, "run", highlevel=False) if name in keys else rows
            for name, rows in gathered.items()
        }


def _raises(error_type: type[BaseException], call: Callable[..., Any], *arguments: Any) -> bool:
    try:
        call(*arguments)
    except Exception as error:
        return type(error) is error_type
    return False


def _part_of(gathered: Mapping[str, Any], part: slice) -> dict[str, Any]:
    """Some rows of each input, as user code gets them. A NumPy array holds random seeds."""
    return {
        name: Random(rows[part])
        if isinstance(rows, np.ndarray)
        else ak.Array(arrays.take(rows, part))
        for name, rows in gathered.items()
    }
