"""Gives compiled code its lists of records in blocks that stay in the processor's cache.

User code gets unsigned fields as int64, and the items of `sort` in their new order. A copy of a
whole slice in that form would go through main memory twice. So the compiled loop copies a few
events at a time into a small array, which the user's function then reads.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import awkward as ak
import numpy as np
from awkward.contents import IndexedArray, ListOffsetArray

from daqmill.data import arrays
from daqmill.data.arrays import Layout
from daqmill.data.kernel import I64, inline

# A block has at most this many events, and as many items unless one event has more.
_BLOCK_SIZE = 2048


def fits(layout: Layout) -> bool:
    """Whether a layout holds lists that lie end to end, of records that hold plain numbers."""
    if not isinstance(layout, ListOffsetArray):
        return False
    records = _records(layout)
    if not (records.is_record and records.fields) or records.is_tuple or "words" in records.fields:
        return False
    parts = layout, layout.content, records, *records.contents
    return not any(part.parameters for part in parts) and all(
        field.is_numpy and field.data.ndim == 1 and field.dtype.char in "?bBhHiIlLqQfd"
        for field in records.contents
    )


def _records(lists: Layout) -> Layout:
    return lists.content.content if isinstance(lists.content, IndexedArray) else lists.content


class BlockArrays(NamedTuple):
    """What the loop needs to fill a block."""

    offsets: I64
    order: I64  # where each item lies in the columns; empty if they lie in order
    columns: tuple[Any, ...]
    block_offsets: I64
    block_columns: tuple[Any, ...]


class ItemBlock:
    """The array through which one input reaches the user's function. It serves one thread."""

    def __init__(self, widen: bool) -> None:
        self._widen = widen
        self._shape: Any = None

    def arguments(
        self, lists: Layout, may_read: Callable[[str], bool]
    ) -> tuple[ak.Array, BlockArrays]:
        """For a layout that `fits`, the events of a block, and the arrays behind them.

        The block has only the fields that the function `may_read`, and at least one.
        """
        records, offsets = _records(lists), np.ascontiguousarray(lists.offsets.data, np.int64)
        fields = list(filter(may_read, records.fields)) or records.fields[:1]
        columns = [_read_only(records.content(field).data) for field in fields]
        types = [
            np.int64 if self._widen and each.dtype.kind == "u" else each.dtype for each in columns
        ]
        room = max(_BLOCK_SIZE, 1 << int(np.diff(offsets).max(initial=0)).bit_length())
        if self._shape != (shape := (fields, types, room)):
            self._shape, self._offsets = shape, np.zeros(_BLOCK_SIZE + 1, np.int64)
            self._columns = tuple(np.zeros(room, dtype) for dtype in types)
            items = arrays.records(**dict(zip(fields, self._columns, strict=True)))
            self._events = ak.Array(arrays.for_users(arrays.listed(self._offsets, items), False))
        order = lists.content.index.data if records is not lists.content else offsets[:0]
        places = _read_only(offsets), _read_only(order.astype(np.int64, copy=False))
        return self._events, BlockArrays(*places, tuple(columns), self._offsets, self._columns)


def _read_only(values: Any) -> Any:
    """Numba would compile anew for an array that is writable or strided."""
    values = np.ascontiguousarray(values).view()
    values.flags.writeable = False
    return values


def source_code(name: str, fields: int) -> tuple[str, str]:
    """Statements that lower `stop` to the end of a block, and then fill that from `first` on."""
    room = f"len({name}.block_columns[0])"
    offsets = f"stop = copy_offsets({name}.offsets, first, stop, {name}.block_offsets, {room}); "
    items = f"copy_items({name}.offsets, {name}.order, first, stop"
    pairs = (f"{name}.columns[{at}], {name}.block_columns[{at}]" for at in range(fields))
    return offsets, "".join(f"{items}, {pair}); " for pair in pairs)


@inline
def copy_offsets(offsets: I64, first: int, stop: int, out: I64, room: int) -> int:
    """Fill in the offsets of as many of these events as fit. Returns where those end."""
    for event in range(first, min(stop, first + _BLOCK_SIZE)):
        end = offsets[np.uint64(event + 1)] - offsets[np.uint64(first)]
        if end > room:
            return event
        out[np.uint64(event + 1 - first)] = end
    return min(stop, first + _BLOCK_SIZE)


@inline
def copy_items(offsets: I64, order: I64, first: int, stop: int, column: Any, out: Any) -> None:
    start, count = np.uint64(offsets[first]), np.uint64(offsets[stop] - offsets[first])
    if len(order):
        for at in range(count):
            out[at] = column[np.uint64(order[start + at])]
    else:
        for at in range(count):
            out[at] = column[start + at]
