"""Gives each event the parameters that hold at its key, when they change during a run."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from daqmill.components.execution import inputs
from daqmill.components.execution.calls import BatchFunction
from daqmill.components.execution.guard import Guard, Outcome
from daqmill.components.execution.resources import starting
from daqmill.components.execution.slice_state import SliceState, layout_of
from daqmill.components.model.changes import changed_code, prescale_of, values_by_key
from daqmill.components.model.code import Code
from daqmill.components.model.graph import EVENT_KEY, Graph
from daqmill.components.model.nodes import ComponentNode, TriggerNode
from daqmill.config.components import stall_seconds
from daqmill.data.batch import Table
from daqmill.data.kernel import I64, U64
from daqmill.units import SECOND

T = TypeVar("T")

# The slices in flight lie close together, so they need few versions of a component at one time.
_VERSIONS_KEPT = 4


def event_keys(table: Table) -> I64:
    """The key that decides each row's parameters. A subevent goes by the key of its event."""
    if EVENT_KEY in table.collections:
        return np.asarray(layout_of(table.collections[EVENT_KEY]).data)
    return table.key


def prescales(state: SliceState, node: TriggerNode) -> U64:
    """The trigger's prescale for each event of its level, or one for all of them."""
    by_key = values_by_key(state.batch.changes, node.where)
    factors = [prescale_of(values, node.section.prescale) for values in ({}, *by_key.values())]
    if not by_key:
        return np.array(factors, np.uint64)
    keys = event_keys(state.tables[node.level])
    return np.array([*map(int, factors)], np.uint64)[np.searchsorted([*by_key], keys, "right")]


class ComponentVersions:
    """One component with each set of parameters that it has had lately.

    `start` sets its code up. A class is constructed again for each version.
    """

    def __init__(
        self, node: ComponentNode, graph: Graph, start: Callable[[Code], BatchFunction]
    ) -> None:
        self._node, self._directory, self._start = node, graph.config.directory, start
        with starting(node.where):
            self.first = start(node.code)
        self._changed: dict[str, BatchFunction] = {}  # by the `repr` of the changed values

    def _function_with(self, values: dict[str, Any]) -> BatchFunction:
        if repr(values) not in self._changed:
            self._changed = dict([*self._changed.items()][1 - _VERSIONS_KEPT :])
            with starting(self._node.where):
                code = changed_code(self._node, values, self._directory)
                self._changed[repr(values)] = self._start(code)
        return self._changed[repr(values)]

    def parts(self, state: SliceState, rows: inputs.Picked) -> list[tuple[int, int, int | None]]:
        """Split `rows` where the parameters change.

        Each part has its start and stop among `rows`, and the key of the change that it is under.
        """
        keys = event_keys(state.tables[self._node.level])[rows]
        changes = [*values_by_key(state.batch.changes, self._node.where)]
        if not changes or not len(keys):
            return [(0, len(keys), None)]
        passed = np.searchsorted(changes, keys, "right")
        edges = [0, *(np.flatnonzero(np.diff(passed)) + 1).tolist(), len(keys)]
        return [(a, b, changes[passed[a] - 1] if passed[a] else None) for a, b in pairwise(edges)]

    def run(
        self,
        state: SliceState,
        guard: Guard,
        parts: list[tuple[int, int, int | None]],
        call: Callable[[int, int, BatchFunction], T],
    ) -> Outcome[T]:
        """Apply `call(start, stop, function)` to all `parts`, each with its own version."""
        node, whole = self._node, Outcome[T]([], {})
        timeout, warm_up = node.section.timeout / SECOND, None
        if node.only_for_histograms:
            # Its first call is given up well before the slice's standstill would fail the run.
            warm_up = stall_seconds(node.section.timeout) / 2
        for start, stop, key in parts:
            name, function = node.name, self.first
            if key is not None:
                # Under a name of its own, a version has a first call in which it may compile.
                name = f"{node.name}, as changed at key {key},"
                values = values_by_key(state.batch.changes, node.where)[key]
                function = self._function_with(values)
            shifted = partial(_call_from, start, call, function)
            outcome = guard.run(
                name, stop - start, shifted, timeout, warm_up, is_quick=not node.code.is_user_code
            )
            whole.results.extend(outcome.results)
            whole.failures.update({start + row: why for row, why in outcome.failures.items()})
        return whole


def _call_from(
    offset: int,
    call: Callable[[int, int, BatchFunction], T],
    function: BatchFunction,
    first: int,
    stop: int,
) -> T:
    return call(offset + first, offset + stop, function)
