"""Two factories that correct each event's energy for the high voltage at its time."""

import awkward as ak

import daqmill


@daqmill.factory
def gain(hv: ak.Array, *, nominal: float = 1500) -> ak.Array:
    """The relative gain of a photomultiplier, for each reading of its high voltage."""
    return (hv / nominal) ** 7


@daqmill.factory
def energy(hits: ak.Array, gain: ak.Array) -> ak.Array:
    """The corrected energy of each event. It is None if there is no recent reading."""
    return ak.sum(hits.energy, axis=1) / gain
