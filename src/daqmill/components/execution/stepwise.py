"""Runs an `unfold(parent, child, index)`, which makes one child in each call, on a batch."""

from collections.abc import Callable, Mapping, Sequence
from itertools import count as counting
from types import SimpleNamespace
from typing import Any

import awkward as ak

from daqmill.components.execution.per_event import views
from daqmill.components.model.declare import Next
from daqmill.data import arrays
from daqmill.data.fragments import offsets_of
from daqmill.errors import RunError

# An unfolder that never asks for the next parent is stopped here, before it fills the memory.
MAX_CHILDREN = 10_000_000
# The extra input that holds the `key` and `end` of each parent. No argument can have this name.
PARENT_KEYS = "/keys"


def checked_answer(step: Any) -> Next:
    if not isinstance(step, Next):
        raise RunError(
            f"it must return daqmill.Next.CHILD, PARENT or CHILD_AND_PARENT, not {step!r}"
        )
    return step


def split(
    unfold: Callable[..., Any],
    count: int,
    given: Mapping[str, Any],
    resources: Mapping[str, Any],
    parameters: Mapping[str, Any],
    outputs: Sequence[str],
) -> dict[str, ak.Array]:
    """Split `count` parents. Each result is an array of parents x children."""
    columns = {name: views.events(rows) for name, rows in given.items()}
    children, sizes = [], []
    for _ in range(count):
        own = {name: next(rows) for name, rows in columns.items()}
        keys = own.pop(PARENT_KEYS).to_list() if PARENT_KEYS in own else {}
        parent, child = SimpleNamespace(**own, **keys, **resources), SimpleNamespace()
        for index in counting():
            step = checked_answer(unfold(parent, child, index, **parameters))
            if step is not Next.PARENT:
                children.append(vars(child))
                child = SimpleNamespace()
            if step is not Next.CHILD:
                sizes.append(index + (step is not Next.PARENT))
                break
            if index == MAX_CHILDREN:
                raise RunError(f"it made over {MAX_CHILDREN:,} children of one parent")
    names = [*outputs, *(["key"] if any("key" in child for child in children) else [])]
    for name in names:
        if not all(name in child for child in children):
            raise RunError(f"it must set child.{name} for every child")
    return {
        name: ak.Array(
            arrays.listed(offsets_of(sizes), arrays.of_values([c[name] for c in children]))
        )
        for name in names
    }
