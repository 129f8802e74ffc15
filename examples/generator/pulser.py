"""A source that is written in Python, as a generator of hits."""

import numpy as np


def pulses(*, blocks: int = 100, energy: float = 500.0):
    """Yield a pulse for every microsecond, in blocks of a thousand."""
    random = np.random.default_rng(1)
    for block in range(blocks):
        time = (1000 * block + np.arange(1000)) * 1000
        yield {"time": time, "energy": random.normal(energy, 10, len(time))}
