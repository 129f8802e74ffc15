import awkward as ak

import daqmill


@daqmill.factory
def gain(hv: ak.Array, *, nominal: float = 1500) -> ak.Array:
    """Of a photomultiplier, for each reading."""
    return (hv / nominal) ** 7


@daqmill.factory
def energy(hits: ak.Array, gain: ak.Array) -> ak.Array:
    """None for an event without a recent reading."""
    return ak.sum(hits.energy, axis=1) / gain
