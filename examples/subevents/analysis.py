"""A factory for each subevent, and one for each event that uses the sum over its subevents."""

import awkward as ak

import daqmill


@daqmill.factory
def deposit(hits: ak.Array) -> ak.Array:
    return ak.sum(hits.energy, axis=1)


@daqmill.factory
def mean(hits: ak.Array, totals: ak.Array) -> ak.Array:
    return totals.deposit / ak.num(hits)
