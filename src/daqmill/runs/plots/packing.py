"""Arrays of counts in few bytes, for memory and for the browser."""

import zlib
from base64 import b64encode
from typing import Any

import numpy as np
from numpy.typing import NDArray


def compact(counts: NDArray[Any]) -> NDArray[Any]:
    """A copy of `counts` in the smallest type that holds them exactly."""
    if counts.min(initial=0) >= 0 and (top := counts.max(initial=0)) < 2**32:
        small = counts.astype(np.min_scalar_type(int(top)))
        if counts.dtype.kind != "f" or np.array_equal(small, counts):
            return small
    return counts.astype(np.float64)


def packed(counts: NDArray[Any]) -> dict[str, str]:
    """An array as JSON, which `unpacked` in the page's script reads."""
    small = compact(counts)
    data = small.astype(small.dtype.newbyteorder("<"), copy=False).tobytes()
    return {"type": small.dtype.name, "deflated": b64encode(zlib.compress(data, 1)).decode()}
