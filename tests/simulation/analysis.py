import awkward as ak
import numpy as np

import daqmill


@daqmill.factory
def total(hits):
    """Energy by event. It is spelt out in NumPy, which on a few hits is quicker than ak.sum."""
    lists = hits.layout.to_ListOffsetArray64(True)
    sums = np.append(0, lists.content["energy"].to_backend_array().cumsum())
    return ak.Array(np.diff(sums[lists.offsets.data]))
