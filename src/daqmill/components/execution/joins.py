"""Runs a join: an `unfold(parent, child, index)` that chooses an interval for each event."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import awkward as ak
import numpy as np

from daqmill.components.execution import calls, inputs
from daqmill.components.execution.component import ComponentStep
from daqmill.components.execution.guard import Guard
from daqmill.components.execution.slice_state import SliceState
from daqmill.components.execution.stepwise import checked_answer
from daqmill.components.model.code import Code
from daqmill.components.model.declare import Next
from daqmill.components.model.nodes import JoinNode, Relation
from daqmill.data import arrays
from daqmill.data.arrays import Layout
from daqmill.data.kernel import I64, Bool
from daqmill.rows import START

# This is below every key, so no interval is found for it.
_NO_PARENT_KEY = START - 1


class JoinStep(ComponentStep[JoinNode]):
    """Gives each event the key of the first parent that takes it."""

    def start(self, code: Code) -> calls.BatchFunction:
        unfold, parameters = code.start()

        def join(count: int, given: Mapping[str, Any], resources: Mapping[str, Any]) -> I64:
            keys = np.full(count, _NO_PARENT_KEY)
            for row, (child, parents) in enumerate(
                zip(given["child"], given["parents"], strict=True)
            ):
                for index, parent in enumerate(parents):
                    fields = {name: parent[name] for name in parent.fields}
                    answer = unfold(
                        SimpleNamespace(**fields, **resources), child, index, **parameters
                    )
                    if checked_answer(answer) is not Next.PARENT:
                        keys[row] = parent["key"]
                        break
            return keys

        return join

    def gather(self, state: SliceState, rows: inputs.Picked, own_only: bool) -> dict[str, Any]:
        """Each child, and the parents from the one before it to the last one within reach."""
        node = self.node
        key = state.tables[node.level].key[rows]
        all_parents = slice(0, len(state.tables[node.condition]))
        start, end = inputs.bounds(state, node.condition, all_parents)
        parent, child = {"key": start, "end": end}, {"key": key}
        for argument, wanted in node.inputs.items():
            if wanted.level == node.condition:
                parent[argument] = inputs.values(state, node, wanted, all_parents)
            elif wanted.relation is not Relation.RESOURCE and wanted.name != "random":
                child[argument] = inputs.gather(state, node, wanted, rows)
        first = np.searchsorted(start, inputs.shifted(key, -node.reach), "right") - 1
        stop = np.searchsorted(start, inputs.shifted(key, node.reach), "right")
        offered = arrays.spanned(np.maximum(first, 0), stop, arrays.records(**parent))
        return {"parents": offered, "child": arrays.records(**child)}

    def _with_any_run_number(self, gathered: Mapping[str, Any]) -> dict[str, Any]:
        """A join's inputs are fields of the child or of the parents, and so are its `keys`."""
        given = dict(gathered)
        for argument, wanted in self.node.inputs.items():
            if wanted.name == "keys":
                owner = "parents" if wanted.level == self.node.condition else "child"
                given[owner] = ak.with_field(given[owner], 0, (argument, "run"), highlevel=False)
        return given

    def __call__(self, state: SliceState, guard: Guard) -> None:
        made, called = self.run(state, guard)
        [(own, name)] = self.node.outputs.items()
        keys = parent_keys(made.get(own, ak.contents.EmptyArray()), called)
        state.add_collections(self.node.level, {name: keys})


def parent_keys(found: Layout, called: Bool) -> I64:
    """The keys `found` for the events that were `called`. The others have no parent."""
    keys = np.full(len(called), _NO_PARENT_KEY)
    keys[called] = ak.to_numpy(found)
    return keys
