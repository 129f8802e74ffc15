"""Runs a factory on a slice."""

import numpy as np

from daqmill.components.execution import empty_timeslices, links
from daqmill.components.execution.component import ComponentStep, Unpack
from daqmill.components.execution.guard import Guard
from daqmill.components.execution.inputs import Picked
from daqmill.components.execution.slice_state import SliceState
from daqmill.components.model.nodes import FactoryNode
from daqmill.data import arrays


class FactoryStep(ComponentStep[FactoryNode]):
    """Adds a factory's collections, and the timeslices that it has moved hits into."""

    def __call__(self, state: SliceState, guard: Guard) -> None:
        before = SliceState(self.graph, state.to_batch()) if self.node.moves_hits else None
        collections = self.add_collections(state, *self.run(state, guard))
        if before and any(map(empty_timeslices.may_hold_hits, collections.values())):
            self._run_on_empty_timeslices(before, state, guard)

    def unpacker(self, state: SliceState, rows: Picked) -> Unpack:
        unpack, link = super().unpacker(state, rows), links.linker(state, self.node, rows)
        return lambda result, part: link(unpack(result, part), part)

    def _run_on_empty_timeslices(self, before: SliceState, state: SliceState, guard: Guard) -> None:
        """Call the factory on the empty timeslices within its reach, and add those that get a hit.

        `before` is a copy of the slice as the factory first saw it.
        """
        node = self.node
        rows = empty_timeslices.add_stand_ins(before, node)
        if not len(rows):
            return
        keys, call = before.tables[node.level].key[rows], self.prepare_call(before, rows, False)
        name = f"{node.name}, on empty timeslices,"
        outcome = guard.run(name, len(rows), call, self.timeout_seconds)
        if failures := outcome.failures:
            failed = np.flatnonzero(empty_timeslices.insert(state, node, keys[list(failures)], {}))
            state.fail(node, dict(zip(failed.tolist(), failures.values(), strict=True)))
            keys = np.delete(keys, list(failures))
        made = {
            name: arrays.joined([piece[own] for piece in outcome.results])
            for own, name in node.outputs.items()
        }
        length = self.graph.config.build.timeslice
        kept = np.flatnonzero(empty_timeslices.holding_hits(made, keys, length))
        if len(kept):
            made = {name: arrays.take(layout, kept) for name, layout in made.items()}
            is_new = empty_timeslices.insert(state, node, keys[kept], made)
            state.counts.component(node.name).events += int(
                is_new[state.own_rows(node.level)].sum()
            )
