"""A factory that keeps the hits above a threshold, and a trigger on coincidences."""

import awkward as ak

import daqmill


@daqmill.factory
def strong(hits: ak.Array, *, threshold: int = 20) -> ak.Array:
    return hits[hits.energy > threshold]


@daqmill.trigger
def pair(left: ak.Array, right: ak.Array) -> ak.Array:
    return (ak.num(left) > 0) & (ak.num(right) > 0)
