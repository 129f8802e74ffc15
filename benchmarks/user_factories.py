"""The clustering of the benchmarks, written as a user would write it: for one event at a time.

Both factories make the same clusters as the built-in `clusters` does for a single source.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

import daqmill


class Cluster(NamedTuple):
    energy: int
    centroid: float


@daqmill.factory(compiled=True)
def clusters(hits) -> Iterator[Cluster]:
    """Fill an array, sort it by channel, and sum the hits on adjacent channels."""
    keys = np.empty(len(hits), np.int64)
    for at, hit in enumerate(hits):
        keys[at] = hit.channel << 32 | hit.energy
    keys.sort()
    energy, moment, previous = 0, 0, 0
    for key in keys:
        channel, adc = key >> 32, key & 0xFFFFFFFF
        if energy and channel - previous > 1:
            yield Cluster(energy, moment / energy)
            energy = moment = 0
        energy += adc
        moment += adc * channel
        previous = channel
    if energy:
        yield Cluster(energy, moment / energy)


@daqmill.factory(compiled=True)
def clusters_of_sorted(ordered) -> Iterator[Cluster]:
    """Sum the hits on adjacent channels. The built-in `sort` has put them in order of channel."""
    energy, moment, previous = 0, 0, 0
    for hit in ordered:
        if energy and hit.channel - previous > 1:
            yield Cluster(energy, moment / energy)
            energy = moment = 0
        energy += hit.energy
        moment += hit.energy * hit.channel
        previous = hit.channel
    if energy:
        yield Cluster(energy, moment / energy)
