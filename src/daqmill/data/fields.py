"""Copies the fields of records into columns, in one pass over main memory."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daqmill.data.fragments import memcpy
from daqmill.data.kernel import I64, inline, kernel

# So many records stay in the processor's cache while one field after another is copied.
_GROUP_RECORDS = 256


@inline
def _copy_field(source: int, stride: int, target: int, size: int, count: int) -> None:
    for i in range(count):
        memcpy(target + i * size, source + i * stride, size)


@kernel
def _copy(sources: I64, stride: int, targets: I64, sizes: I64, count: int) -> None:
    for first in range(0, count, _GROUP_RECORDS):
        some = min(count - first, _GROUP_RECORDS)
        for field, size in enumerate(sizes):
            source, target = sources[field] + first * stride, targets[field] + first * size
            # With a constant size, each copy is a single instruction.
            if size == 1:
                _copy_field(source, stride, target, 1, some)
            elif size == 2:
                _copy_field(source, stride, target, 2, some)
            elif size == 4:
                _copy_field(source, stride, target, 4, some)
            else:
                _copy_field(source, stride, target, 8, some)


def copy_fields(records: NDArray[np.void], columns: Mapping[str, NDArray[Any]], at: int) -> None:
    """Do `column[at : at + len(records)] = records[name]` for each of the contiguous `columns`."""
    plain = []
    for name, column in columns.items():
        field, target = records[name], column[at : at + len(records)]
        is_alike = field.dtype == target.dtype and field.shape == target.shape == records.shape
        if is_alike and field.itemsize in (1, 2, 4, 8):
            plain.append((field.ctypes.data, target.ctypes.data, field.itemsize))
        else:
            target[:] = field
    sources, targets, sizes = np.array(plain, np.int64).reshape(-1, 3).T.copy()
    _copy(sources, records.strides[0], targets, sizes, len(records))
