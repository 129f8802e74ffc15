"""Lists of numbers, such as waveforms, which are copied list by list.

Awkward copies them number by number, through an index that is several times their size.
"""

from collections.abc import Sequence
from typing import Any

import awkward as ak
import numpy as np
from awkward.contents import ListArray, ListOffsetArray, NumpyArray

from daqmill.data import arrays
from daqmill.data.arrays import Layout
from daqmill.data.fragments import memcpy, offsets_of
from daqmill.data.kernel import I64


def lists_from(column: Any) -> Layout:
    """Lists from an Awkward array, an array of two dimensions, or a sequence of arrays.

    Raises ValueError if `column` is not one list of numbers for each row.
    """
    if isinstance(column, ak.Array):
        lists = arrays.without_option(column.layout)
        if lists.minmax_depth == (2, 2) and not (lists.fields or lists.is_option):
            offsets, numbers = arrays.flat(lists)
            return arrays.listed(offsets, ak.to_numpy(numbers, allow_missing=False))
    elif isinstance(column, np.ndarray) and column.ndim == 2:
        return arrays.listed(np.arange(len(column) + 1) * column.shape[1], column.reshape(-1))
    elif np.iterable(column) and all(np.ndim(each) == 1 for each in column):
        filled = [each for each in column if len(each)]
        numbers = np.concatenate(filled) if filled else np.empty(0, np.uint8)
        return arrays.listed(offsets_of([len(each) for each in column]), numbers)
    raise ValueError("must have one list of numbers for each row")


def joined_records(pieces: Sequence[ak.Array], order: I64 | None = None) -> ak.Array:
    """The records of all pieces end to end, and then in `order`. Each number is copied once."""
    records = [arrays.without_index(piece.layout) for piece in pieces]
    fields = {}
    for name in records[0].fields:
        columns = [arrays.without_index(each.content(name)) for each in records]
        if all(map(_are_lists_of_numbers, columns)):
            fields[name] = _joined_lists(columns, order)
        else:
            column = arrays.joined(columns)
            fields[name] = column if order is None else arrays.take(column, order)
    return ak.Array(arrays.records(**fields))


def packed(array: ak.Array) -> ak.Array:
    """What `ak.to_packed` gives."""
    return ak.to_packed(ak.Array(_with_lists_end_to_end(array.layout)))


def bytes_in_use(array: ak.Array) -> int:
    """The size of some records, without the numbers of other records that share their buffers."""
    records, size = arrays.without_index(array.layout), 0
    for column in (arrays.without_index(records.content(name)) for name in records.fields):
        if _are_lists_of_numbers(column):
            starts, stops, numbers = arrays.spans(column)
            size += starts.nbytes + int((stops - starts).sum()) * numbers.dtype.itemsize
        else:
            size += int(column.nbytes)
    return size


def _are_lists_of_numbers(layout: Layout) -> bool:
    if not isinstance(layout, ListArray | ListOffsetArray) or layout.parameters:
        return False
    numbers = layout.content
    return isinstance(numbers, NumpyArray) and numbers.data.ndim == 1 and not numbers.parameters


def _with_lists_end_to_end(layout: Layout) -> Layout:
    if layout.parameters or layout.minmax_depth[1] < 2:
        return layout
    layout = arrays.without_index(layout)
    if isinstance(layout, ListArray) and _are_lists_of_numbers(layout):
        return _joined_lists([layout], None)
    if isinstance(layout, ListArray | ListOffsetArray) and layout.content.minmax_depth[1] > 1:
        offsets, items = arrays.flat(layout)
        return arrays.listed(offsets, _with_lists_end_to_end(items))
    if layout.is_record:
        fields = [_with_lists_end_to_end(layout.content(name)) for name in layout.fields]
        return layout.copy(contents=fields)
    return layout


def _joined_lists(pieces: Sequence[Layout], order: I64 | None) -> Layout:
    """Lists that lie end to end already, in one piece, are not copied."""
    dtype = np.result_type(*(piece.content.dtype for piece in pieces))
    spans = [arrays.spans(piece) for piece in pieces if piece.length]
    if not spans:
        return arrays.listed(np.zeros(1, np.int64), np.empty(0, dtype))
    buffers, places, sizes = [], [], []
    for starts, stops, numbers in spans:
        stops = stops[: len(starts)]
        outside = (starts > stops) | (starts < 0) | (stops > numbers.length)
        if (outside & (starts != stops)).any():
            raise IndexError("a list lies outside its buffer")
        buffers.append(np.ascontiguousarray(numbers.data, dtype))
        if len(spans) == 1 and order is None and np.array_equal(starts[1:], stops[:-1]):
            offsets = np.append(starts, stops[-1]) - starts[0]
            return arrays.listed(offsets, buffers[0][starts[0] : stops[-1]])
        places.append(buffers[-1].ctypes.data + starts * dtype.itemsize)
        sizes.append(stops - starts)
    addresses, counts = np.concatenate(places), np.concatenate(sizes)
    if order is not None:
        addresses, counts = addresses.take(order), counts.take(order)
    offsets = offsets_of(counts)
    joined = np.empty(offsets[-1], dtype)
    _copy_end_to_end(addresses, counts, dtype.itemsize, joined.ctypes.data)
    return arrays.listed(offsets, joined)


@arrays.for_any_type
def _copy_end_to_end(addresses: I64, counts: I64, item_bytes: int, target: int) -> None:
    for i in range(len(counts)):
        memcpy(target, addresses[i], counts[i] * item_bytes)
        target += counts[i] * item_bytes
