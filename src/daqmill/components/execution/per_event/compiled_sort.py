"""What compiled user code calls for `array.sort()` and `np.sort(array)`.

Numba's own sort branches on every comparison, and would take most of the time of a typical loop.
"""

from typing import Any

import numba
import numpy as np
from numba.core import types
from numba.core.errors import TypingError

from daqmill.data.sorting_network import LANES, sort_range

_READ_ONLY = "inputs are read-only, so they cannot be sorted in place; use np.sort(values)"


def sort_in_place(values: Any) -> None:
    """In compiled code, this stands for `values.sort()`."""


def sorted_copy(values: Any) -> Any:
    """In compiled code, this stands for `np.sort(values)`."""


def _holds_numbers(kind: Any) -> bool:
    is_row = isinstance(kind, types.Array) and kind.ndim == 1
    return is_row and isinstance(kind.dtype, types.Integer | types.Float)


@numba.extending.overload(sort_in_place, strict=False)  # type: ignore[untyped-decorator]
def _compiled_sort(values: Any) -> Any:
    if isinstance(values, types.Array) and not values.mutable:
        raise TypingError(_READ_ONLY)
    if not _holds_numbers(values):
        return lambda values: values.sort()
    size = values.dtype.bitwidth // 8
    own_type, key_type = np.dtype(str(values.dtype)), np.uint64 if size == 8 else np.uint32
    number, bits = own_type.type, np.dtype(f"u{size}").type
    sign = bits(0 if own_type.kind == "u" else 1 << 8 * size - 1)
    # The bits of negative floats are in the reverse order. Below them lie the NaNs that have a
    # sign, which a subtraction takes round to the top.
    is_float = own_type.kind == "f"
    reverse = bits(sign - 1 if is_float else 0)
    nans = bits(2 ** np.finfo(number).nmant - 1 if is_float else 0)

    def sort(values: Any) -> None:
        keys = np.empty(len(values) + LANES, key_type)
        for at in range(len(values)):
            key = number(values[at]).view(bits)
            keys[at] = bits((key ^ sign ^ (reverse if key & sign else bits(0))) - nans)
        sort_range(keys, keys, 0, len(values))
        for at in range(len(values)):
            key = bits(keys[at] + nans) ^ sign
            values[at] = bits(key ^ (reverse if key & sign else bits(0))).view(number)

    return sort


@numba.extending.overload(sorted_copy, strict=False)  # type: ignore[untyped-decorator]
def _compiled_sorted(values: Any) -> Any:
    if not _holds_numbers(values):
        return lambda values: np.sort(values)

    def sort(values: Any) -> Any:
        copy = values.copy()
        sort_in_place(copy)
        return copy

    return sort
