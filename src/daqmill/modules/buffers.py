"""Pooled buffers, and the rule that what has been sent never changes."""

import weakref
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daqmill.data.kernel import U8


class _Memory(bytearray):
    """Belongs to a pool."""


class Pool:
    """A buffer comes back when nothing refers to any part of it. Safe on any thread.

    It grows instead of waiting: the queues already bound how many buffers are under way.
    """

    def __init__(self) -> None:
        self._free: defaultdict[int, deque[_Memory]] = defaultdict(deque)

    def take(self, size: int) -> U8:
        capacity = 1 << max(size - 1, 0).bit_length()
        free = self._free[capacity]
        try:
            memory = free.pop()
        except IndexError:
            memory = _Memory(capacity)
        # Every view of this array keeps it alive, so its end is the end of them all.
        lease = np.frombuffer(memory, np.uint8, size)
        weakref.finalize(lease, free.append, memory)
        return lease


def sealed(item: Any) -> Any:
    """`item` as read-only arrays. Only what its sender could still overwrite is copied."""
    if isinstance(item, list | tuple):
        return [sealed(piece) for piece in item]
    if isinstance(item, Mapping):
        return {name: _sealed(np.asarray(column)) for name, column in item.items()}
    if isinstance(item, bytes | bytearray | memoryview):
        return _sealed(np.frombuffer(item, np.uint8))
    if isinstance(item, np.ndarray | np.void):
        return _sealed(np.atleast_1d(item))
    raise TypeError(
        f"a port carries bytes, arrays, and dicts or lists of them, not {type(item).__name__}"
    )


def _sealed(array: NDArray[Any]) -> NDArray[Any]:
    owner: Any = array
    views = []
    while (inner := getattr(owner, "obj", getattr(owner, "base", None))) is not None:
        views += [owner] if isinstance(owner, np.ndarray) else []
        owner = inner
    frozen = isinstance(owner, np.ndarray) and not owner.flags.writeable
    if not (frozen or isinstance(owner, _Memory | bytes)):
        views = [array := array.copy()]
    for view in views:
        view.flags.writeable = False
    return array


def pieces(item: Any) -> list[Any]:
    """The pieces of a gather list, in order; anything else is one piece."""
    if isinstance(item, list | tuple):
        return [piece for part in item for piece in pieces(part)]
    return [item]
