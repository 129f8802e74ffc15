"""Numba kernels whose one signature is read from their annotations.

A kernel is compiled, or loaded from Numba's cache, when its module is imported, and never again.
Array arguments are one-dimensional and contiguous, and read-only unless wrapped in `Out`.
"""

from collections.abc import Callable
from inspect import get_annotations
from typing import Annotated, Any, TypeAlias, TypeVar, cast, get_args, get_origin

import numba
import numpy as np
from numpy.typing import NDArray

from daqmill.data.kernel_cache import cached_njit

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

Bool: TypeAlias = NDArray[np.bool_]
U8: TypeAlias = NDArray[np.uint8]
U16: TypeAlias = NDArray[np.uint16]
U32: TypeAlias = NDArray[np.uint32]
U64: TypeAlias = NDArray[np.uint64]
I64: TypeAlias = NDArray[np.int64]
F64: TypeAlias = NDArray[np.float64]
Out: TypeAlias = Annotated[T, "out"]

_SCALARS = {int: numba.int64, float: numba.float64, bool: numba.boolean}


def _numba_type(hint: Any) -> Any:
    if hint in _SCALARS:
        return _SCALARS[hint]
    array, *marks = get_args(hint) if get_origin(hint) is Annotated else (hint,)
    records = [mark for mark in marks if isinstance(mark, np.dtype)]
    scalar = get_args(array)[-1]
    dtype = records[0] if records else np.dtype((get_args(scalar) or (scalar,))[0])
    writable = any(isinstance(mark, str) for mark in marks)
    return numba.types.Array(numba.from_dtype(dtype), 1, "C", readonly=not writable)


def kernel(function: F) -> F:
    """Compile `function`, to run without the GIL.

    An array of records is annotated `Annotated[NDArray[np.void], dtype]`.
    """
    hints = get_annotations(function)
    signature = tuple(_numba_type(hint) for name, hint in hints.items() if name != "return")
    return cast(F, cached_njit(function, signature, nogil=True))


def jitable(function: F) -> F:
    """Make `function` callable from kernels. Python still calls it as plain Python."""
    return cast(F, numba.extending.register_jitable(inline="always")(function))


def inline(function: F) -> F:
    """Make `function` callable from kernels."""
    return cast(F, numba.njit(inline="always")(function))
