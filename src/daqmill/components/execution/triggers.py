"""Runs a trigger on a slice, and decides from all triggers of a level which events are accepted."""

from dataclasses import dataclass, replace

import numpy as np

from daqmill.components.execution import calls, inputs
from daqmill.components.execution.changes import prescales
from daqmill.components.execution.component import ComponentStep, Unpack
from daqmill.components.execution.guard import Guard
from daqmill.components.execution.slice_state import SliceState
from daqmill.components.model.graph import of_type
from daqmill.components.model.nodes import DecisionNode, TriggerNode
from daqmill.components.model.randomness import seeds
from daqmill.data.kernel import U64, Bool
from daqmill.rows import PHYSICS


class TriggerStep(ComponentStep[TriggerNode]):
    """Sets a trigger's bit in the events on which it fires, after its prescale."""

    def unpacker(self, state: SliceState, rows: inputs.Picked) -> Unpack:
        return lambda result, part: {"fired": calls.verdicts(result, part.stop - part.start)}

    def __call__(self, state: SliceState, guard: Guard) -> None:
        made, called = self.run(state, guard)
        node, counts = self.node, state.counts.trigger(self.node.name)
        table, own = state.tables[node.level], state.own_rows(node.level)
        fired = np.zeros(len(table), np.bool_)
        if made and made["fired"].length:
            fired[inputs.picked(called)] = made["fired"].data
        counts.fired += int(np.count_nonzero(fired[own]))
        if ((prescale := prescales(state, node)) > 1).any():
            fired &= seeds(inputs.identity(table), node.where) % prescale == 0
        counts.prescaled += int(np.count_nonzero(fired[own]))
        bit = np.uint64(list(self.graph.config.triggers).index(node.name))
        bits = table.fired | (fired & table.accepted).astype(np.uint64) << bit
        state.tables[node.level] = replace(table, fired=bits)


@dataclass(frozen=True)
class DecisionStep:
    """Accepts an event if a trigger of its level has fired and its parents are accepted.

    A veto counts as such a trigger only if the level has no other, but every veto must have fired.
    """

    node: DecisionNode

    def __call__(self, state: SliceState, guard: Guard) -> None:
        level = self.node.level
        table = state.tables[level]
        if self.node.vetoes:
            table = replace(table, fired=table.fired * self._passes_vetoes(state, table.fired))
        accepted = table.accepted & ((table.fired != 0) | (table.kind != PHYSICS))
        state.set_table(level, replace(table, accepted=accepted))
        for name in state.levels_below(level):
            below = state.tables[name]
            keep = below.accepted & np.isin(below.parents[level], table.entry[accepted])
            state.set_table(name, replace(below, accepted=keep, fired=below.fired * keep))

    def _passes_vetoes(self, state: SliceState, fired: U64) -> Bool:
        triggers, vetoes = list(state.graph.config.triggers), self.node.vetoes
        bits = np.uint64(sum(1 << triggers.index(name) for name in vetoes))
        passes: Bool = fired & bits == bits
        if len(of_type(TriggerNode, self.node.needs)) > len(vetoes):
            passes &= fired != bits
        return passes
