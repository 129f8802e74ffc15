"""`unfold(parent, child, index)`, called once for each child, as a function of a batch."""

from collections.abc import Callable, Mapping, Sequence
from itertools import count as counting
from types import SimpleNamespace
from typing import Any

import awkward as ak
import numpy as np

from daqmill.components.execution import inputs
from daqmill.components.execution.per_event import each
from daqmill.components.execution.slice_state import SliceState
from daqmill.components.model.declare import Next
from daqmill.components.model.graph import Node
from daqmill.data import arrays
from daqmill.data.arrays import Layout
from daqmill.data.fragments import offsets_of
from daqmill.data.kernel import Bool
from daqmill.errors import RunError
from daqmill.rows import START

MAX_CHILDREN = 10_000_000
_NO_PARENT = START - 1


def _checked(step: Any) -> Next:
    if not isinstance(step, Next):
        raise RunError(f"must return daqmill.Next.CHILD, PARENT or CHILD_AND_PARENT, not {step!r}")
    return step


def split(
    unfold: Callable[..., Any],
    count: int,
    given: Mapping[str, Any],
    resources: Mapping[str, Any],
    parameters: Mapping[str, Any],
    outputs: Sequence[str],
) -> dict[str, ak.Array]:
    columns = {name: each(rows) for name, rows in given.items()}
    children, sizes = [], []
    for _ in range(count):
        own = {name: next(rows) for name, rows in columns.items()}
        keys = own.pop("/keys").to_list() if "/keys" in own else {}
        parent, child = SimpleNamespace(**own, **keys, **resources), SimpleNamespace()
        for index in counting():
            step = _checked(unfold(parent, child, index, **parameters))
            if step is not Next.PARENT:
                children.append(vars(child))
                child = SimpleNamespace()
            if step is not Next.CHILD:
                sizes.append(index + (step is not Next.PARENT))
                break
            if index == MAX_CHILDREN:
                raise RunError(f"made over {MAX_CHILDREN:,} children of one parent")
    names = [*outputs, *(["key"] if any("key" in child for child in children) else [])]
    for name in names:
        if not all(name in child for child in children):
            raise RunError(f"must set child.{name} for every child")
    return {
        name: ak.Array(
            arrays.listed(offsets_of(sizes), arrays.of_values([c[name] for c in children]))
        )
        for name in names
    }


def offers(work: SliceState, node: Node, rows: inputs.Picked) -> dict[str, Layout]:
    """For a join: each child, and the parents from the one before it to the last within reach."""
    parents, key = work.tables[node.child], work.tables[node.level].key[rows]
    everything = slice(0, len(parents))
    start, end = inputs.bounds(work, node.child, everything)
    parent, child = {"key": start, "end": end}, {"key": key}
    for argument, wanted in node.inputs.items():
        if wanted.level == node.child:
            parent[argument] = inputs.values(work, node, wanted, everything)
        elif wanted.relation != "resource" and wanted.name != "random":
            child[argument] = inputs.gather(work, node, wanted, rows)
    first = np.searchsorted(start, inputs.shifted(key, -node.reach), "right") - 1
    stop = np.searchsorted(start, inputs.shifted(key, node.reach), "right")
    offered = arrays.spanned(np.maximum(first, 0), stop, arrays.records(**parent))
    return {"parents": offered, "child": arrays.records(**child)}


def joiner(unfold: Callable[..., Any], parameters: Mapping[str, Any]) -> Callable[..., Any]:
    """Gives the key of the first parent that takes each child."""

    def join(count: int, given: Mapping[str, Any], resources: Mapping[str, Any]) -> Any:
        links = np.full(count, _NO_PARENT)
        for row, (child, parents) in enumerate(zip(given["child"], given["parents"], strict=True)):
            for index, parent in enumerate(parents):
                view = SimpleNamespace(
                    **{name: parent[name] for name in parent.fields}, **resources
                )
                if _checked(unfold(view, child, index, **parameters)) is not Next.PARENT:
                    links[row] = parent["key"]
                    break
        return links

    return join


def links(made: Layout, called: Bool) -> Layout:
    keys = np.full(len(called), _NO_PARENT)
    keys[called] = ak.to_numpy(made)
    return keys
