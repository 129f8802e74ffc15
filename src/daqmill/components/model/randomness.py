"""Random numbers that depend only on the event, the component and the order of the draws."""

from typing import Any

import awkward as ak
import numpy as np
import xxhash

from daqmill.data import arrays
from daqmill.data.kernel import U64

# These are the constants of the generator SplitMix64.
SEED_STEP = np.uint64(0x9E3779B97F4A7C15)
_FIRST, _SECOND = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


def mix_bits(bits: Any) -> U64:
    """One step of SplitMix64, for one number or for an array of them."""
    bits = bits + SEED_STEP
    bits = (bits ^ (bits >> np.uint64(30))) * _FIRST
    bits = (bits ^ (bits >> np.uint64(27))) * _SECOND
    result: U64 = bits ^ (bits >> np.uint64(31))
    return result


def seeds(identity: U64, name: str) -> U64:
    """A seed for each event, from its identity and the name of a component."""
    return mix_bits(identity ^ np.uint64(xxhash.xxh3_64_intdigest(name.encode())))


class Random:
    """The input `random` of a batch.

    A draw gives one number for each event or, given `like`, one for each of its items.
    """

    def __init__(self, seeds: U64) -> None:
        self.seeds = seeds

    def _unit(self, like: ak.Array | None) -> Any:
        """Uniform numbers from 0 up to 1, from the 53 bits that a float holds."""
        bits = mix_bits(self.seeds)
        self.seeds = self.seeds + SEED_STEP
        if like is None:
            return (bits >> np.uint64(11)) * 2.0**-53
        offsets = arrays.lists(like.layout)[0]
        offsets, counts = offsets - offsets[0], np.diff(offsets)
        places = (np.arange(offsets[-1]) - np.repeat(offsets[:-1], counts)).astype(np.uint64)
        bits = mix_bits(np.repeat(bits, counts) + places * SEED_STEP)
        return ak.Array(arrays.listed(offsets, (bits >> np.uint64(11)) * 2.0**-53))

    def uniform(self, low: Any = 0.0, high: Any = 1.0, *, like: ak.Array | None = None) -> Any:
        return low + (high - low) * self._unit(like)

    def normal(self, mean: Any = 0.0, sigma: Any = 1.0, *, like: ak.Array | None = None) -> Any:
        radius = np.sqrt(-2 * np.log1p(-self._unit(like)))
        return mean + sigma * radius * np.cos(2 * np.pi * self._unit(like))
