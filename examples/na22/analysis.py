import awkward as ak

import daqmill


@daqmill.factory
def by_detector(calibrated: ak.Array) -> ak.Array:
    left, right = (ak.sum(calibrated.energy[calibrated.source == at], axis=1) for at in (0, 1))
    return ak.zip({"left": left, "right": right})
