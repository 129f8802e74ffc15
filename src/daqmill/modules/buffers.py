"""Pooled buffers, and the rule that an item never changes once it has been sent."""

import weakref
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

import awkward as ak
import numpy as np
from numpy.typing import NDArray

from daqmill.data import arrays
from daqmill.data.kernel import U8
from daqmill.data.number_lists import lists_from


class _PoolMemory(bytearray):
    """The memory of a pooled buffer."""


class _UnchangingMemory:
    """The memory of an array that nobody will write to again."""

    def __init__(self, array: U8) -> None:
        self._array, self.__array_interface__ = array, array.__array_interface__


def unchanging(array: U8) -> U8:
    """A view of `array` that is sent without a copy. The caller promises that it never changes."""
    return np.asarray(_UnchangingMemory(array))


class BufferPool:
    """Buffers that are used again once nothing refers to any part of them. It is thread-safe.

    The pool grows instead of waiting, because the queues limit how many buffers are in use.
    """

    def __init__(self) -> None:
        self._free: defaultdict[int, deque[_PoolMemory]] = defaultdict(deque)

    def take(self, size: int) -> U8:
        capacity = 1 << max(size - 1, 0).bit_length()
        free = self._free[capacity]
        try:
            memory = free.pop()
        except IndexError:
            memory = _PoolMemory(capacity)
        # Every view of this array keeps it alive, so it is finalized after the last of them.
        buffer = np.frombuffer(memory, np.uint8, size)
        weakref.finalize(buffer, free.append, memory)
        return buffer


def read_only(item: Any) -> Any:
    """`item` as read-only arrays. Only what its sender could still overwrite is copied."""
    if isinstance(item, np.ndarray | np.void):
        return _read_only_array(np.atleast_1d(item))
    if isinstance(item, list | tuple):
        return [read_only(piece) for piece in item]
    if isinstance(item, bytes | bytearray | memoryview):
        return _read_only_array(np.frombuffer(item, np.uint8))
    if isinstance(item, Mapping):
        return {name: _read_only_column(column) for name, column in item.items()}
    raise TypeError(
        f"a port carries bytes, arrays, and dicts or lists of them, not {type(item).__name__}"
    )


def _read_only_column(column: Any) -> Any:
    """Lists of varying length become an Awkward array. Any other column becomes a NumPy array."""
    is_sequence = isinstance(column, list | tuple) and column and np.ndim(column[0]) == 1
    if (is_sequence and len({len(each) for each in column}) > 1) or (
        isinstance(column, ak.Array) and column.ndim == 2
    ):
        offsets, numbers = arrays.lists(lists_from(column))
        return ak.Array(arrays.listed(offsets, _read_only_array(numbers.data)))
    return _read_only_array(np.asarray(column))


def _read_only_array(array: NDArray[Any]) -> NDArray[Any]:
    owner: Any = array
    views = []
    while (base := getattr(owner, "obj", getattr(owner, "base", None))) is not None:
        views += [owner] if isinstance(owner, np.ndarray) else []
        owner = base
    frozen = isinstance(owner, np.ndarray) and not owner.flags.writeable
    if not (frozen or isinstance(owner, _PoolMemory | bytes | _UnchangingMemory)):
        views = [array := array.copy()]
    for view in views:
        view.flags.writeable = False
    return array


def pieces(item: Any) -> list[Any]:
    """The pieces of a gather list, in order. Any other item is one piece."""
    if isinstance(item, list | tuple):
        return [piece for part in item for piece in pieces(part)]
    return [item]
