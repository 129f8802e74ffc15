"""Sorts unsigned integers in kernels, with a bitonic network on the processor's vectors.

A network compares the same pairs of places whatever the keys are. So it has no branch that the
processor could guess wrongly, and one instruction compares many pairs. LLVM turns the vectors of
`LANES` keys into whichever instructions the processor has.

Every comparison puts the lower key in the earlier place. Keys past the end would be the highest,
so their comparisons are left out, and the number of vectors need not be a power of two.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir

from daqmill.data.kernel import inline

LANES = 16

_INDICES = ir.VectorType(ir.IntType(32), LANES)


class _Vectors:
    """Writes LLVM code for the vectors of an array, whose keys have 32 or 64 bits."""

    def __init__(self, context: Any, builder: Any, array_type: Any, array: Any) -> None:
        self._builder = builder
        self._first = context.make_array(array_type)(context, builder, array).data
        self._type = ir.VectorType(ir.IntType(array_type.dtype.bitwidth), LANES)

    def _address(self, at: Any) -> Any:
        return self._builder.bitcast(self._builder.gep(self._first, [at]), self._type.as_pointer())

    def load(self, at: Any) -> Any:
        return self._builder.load(self._address(at), align=1)

    def store(self, at: Any, vector: Any) -> None:
        self._builder.store(vector, self._address(at), align=1)

    def padded(self, vector: Any, count: Any) -> Any:
        """The first `count` keys, and then the highest key that there is."""
        builder = self._builder
        limit = builder.insert_element(_INDICES(None), count, _INDICES.element(0))
        limit = builder.shuffle_vector(limit, limit, _INDICES(None))
        wanted = builder.icmp_unsigned("<", _INDICES(list(range(LANES))), limit)
        return builder.select(wanted, vector, self._type([-1] * LANES))

    def in_order(self, a: Any, b: Any) -> tuple[Any, Any]:
        """The lower and the higher key of each lane."""
        lower, higher = (self._builder.icmp_unsigned(sign, a, b) for sign in "<>")
        return self._builder.select(lower, a, b), self._builder.select(higher, a, b)

    def swapped(self, vector: Any, bits: int) -> Any:
        """Each lane gets the key of the lane whose number differs from its own in these bits."""
        lanes = _INDICES([lane ^ bits for lane in range(LANES)])
        return self._builder.shuffle_vector(vector, vector, lanes)

    def compared(self, vector: Any, *steps: int) -> Any:
        """In each step, order the pairs of lanes whose numbers differ in the bits of that step."""
        for bits in steps:
            lower, higher = self.in_order(vector, self.swapped(vector, bits))
            lanes = _INDICES([lane + LANES * (lane > lane ^ bits) for lane in range(LANES)])
            vector = self._builder.shuffle_vector(lower, higher, lanes)
        return vector


def _instruction(write: Callable[..., None]) -> Any:
    """Make `write` callable from kernels. It gets `_Vectors` for arrays, and numbers as such."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        arguments = zip(
            signature.args[0], numba.core.cgutils.unpack_tuple(builder, values[0]), strict=True
        )
        write(
            *(
                _Vectors(context, builder, kind, value) if hasattr(kind, "dtype") else value
                for kind, value in arguments
            )
        )
        return context.get_dummy_value()

    def typed(context: Any, *kinds: Any) -> Any:
        return numba.void(numba.types.StarArgTuple.from_types(kinds)), generate

    return numba.extending.intrinsic(typed)


@_instruction
def _sort_vector(keys: _Vectors, out: _Vectors, at: Any, count: Any) -> None:
    out.store(at, out.compared(keys.padded(keys.load(at), count), 1, 3, 1, 7, 2, 1, 15, 4, 2, 1))


@_instruction
def _compare_mirrored(keys: _Vectors, early: Any, late: Any) -> None:
    lower, higher = keys.in_order(keys.load(early), keys.swapped(keys.load(late), LANES - 1))
    keys.store(early, lower)
    keys.store(late, keys.swapped(higher, LANES - 1))


@_instruction
def _compare(keys: _Vectors, early: Any, late: Any) -> None:
    lower, higher = keys.in_order(keys.load(early), keys.load(late))
    keys.store(early, lower)
    keys.store(late, higher)


@_instruction
def _finish_vector(keys: _Vectors, at: Any) -> None:
    keys.store(at, keys.compared(keys.load(at), 8, 4, 2, 1))


@inline
def sort_range(keys: Any, out: Any, first: int, count: int) -> None:
    """Put `count` keys from `first` on, in rising order, in the same places of `out`.

    Both are contiguous arrays of uint32 or of uint64, and may be the same array. They need `LANES`
    more places after that range, and those of `out` are overwritten.
    """
    for at in range(0, count, LANES):
        _sort_vector(keys, out, first + at, np.uint32(min(count - at, LANES)))
    run = LANES  # So many keys are in order. Each round merges pairs of such runs.
    while run < count:
        late = run
        while late < count:
            _compare_mirrored(out, first + (late ^ (2 * run - LANES)), first + late)
            late = (late + LANES) | run
        distance = run >> 1
        while distance >= LANES:
            late = distance
            while late < count:
                _compare(out, first + (late ^ distance), first + late)
                late = (late + LANES) | distance
            distance >>= 1
        for at in range(0, count, LANES):
            _finish_vector(out, first + at)
        run *= 2
