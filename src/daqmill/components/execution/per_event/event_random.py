"""The input `random` of code for one event. It draws the same numbers as that of a batch."""

from typing import Any

import numba
import numpy as np
from numba.experimental import structref

from daqmill.components.model.randomness import SEED_STEP, mix_bits
from daqmill.data.kernel import U64, Out, inline, kernel

_mix_bits = inline(mix_bits)


@kernel
def _draw(seed: Out[U64]) -> Any:
    """A uniform number from 0 up to 1. This moves `seed[0]` on to the next draw."""
    bits = _mix_bits(seed[0])
    seed[0] += SEED_STEP
    return (bits >> np.uint64(11)) * 2.0**-53


class EventRandom:
    """The random numbers of one event after another. The loop sets `seed[0]` before each."""

    def __init__(self, seed: U64) -> None:
        self.seed = seed

    def uniform(self, low: float = 0.0, high: float = 1.0) -> Any:
        return low + (high - low) * _draw(self.seed)

    def normal(self, mean: float = 0.0, sigma: float = 1.0) -> Any:
        radius = np.sqrt(-2 * np.log1p(-_draw(self.seed)))
        return mean + sigma * radius * np.cos(2 * np.pi * _draw(self.seed))


# In compiled code, `EventRandom(seed)` makes a struct that has the same methods. Numba could not
# cache code that uses a jitclass.
@structref.register
class _EventRandomType(numba.types.StructRef):  # type: ignore[misc]
    """The type that Numba gives an EventRandom."""


structref.define_constructor(EventRandom, _EventRandomType, ["seed"])


@numba.extending.overload_method(_EventRandomType, "uniform", strict=False)  # type: ignore[untyped-decorator]
def _uniform(self: Any, low: float = 0.0, high: float = 1.0) -> Any:
    return EventRandom.uniform


@numba.extending.overload_method(_EventRandomType, "normal", strict=False)  # type: ignore[untyped-decorator]
def _normal(self: Any, mean: float = 0.0, sigma: float = 1.0) -> Any:
    return EventRandom.normal
