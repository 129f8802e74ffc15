"""A compiled factory that unpacks raw words, and a trigger on the sum of their amplitudes."""

from collections.abc import Iterator
from typing import NamedTuple

import awkward as ak

import daqmill


class Hit(NamedTuple):
    channel: int
    adc: int


@daqmill.factory(compiled=True)
def unpack(fragments, *, threshold: int = 100) -> Iterator[Hit]:
    """A word has the channel in bits 16 to 20, and the amplitude in bits 0 to 11."""
    for fragment in fragments:
        for word in fragment.words:
            if word & 0xFFF > threshold:
                yield Hit(word >> 16 & 0x1F, word & 0xFFF)


@daqmill.trigger
def energetic(hits: ak.Array, *, least: int) -> ak.Array:
    return ak.sum(hits.adc, axis=1) >= least
