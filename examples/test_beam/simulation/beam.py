"""The simulated beam, and what it leaves in each detector.

The beam is made in frames of 10 ms. A frame depends only on its number and that of the run, so the
three programs see the same particles, and the true events can be worked out afterwards.
"""

import numpy as np

FRAME_SECONDS = 0.01
FRAME_TICKS = 400_000  # the trigger unit's clock ticks every 25 ns
FINE_PER_TICK = 16  # the plane's clock ticks every 1.5625 ns


def particles(run: int, frame: int) -> np.recarray:
    """About 11,000 particles a second. A tenth of them have another one 25 to 75 ns behind."""
    random = np.random.default_rng([run, frame])
    time = random.integers(0, FRAME_TICKS - 3, random.poisson(100))
    leading = time[: len(time) // 10]
    time = np.union1d(time, leading + random.integers(1, 4, len(leading)))
    x, y = random.normal(128, 10, (2, len(time))).clip(0, 254).astype(int)
    amplitude = random.gumbel(60, 25, len(time)).clip(1, 1000).astype(int)
    return np.rec.fromarrays(
        [frame * FRAME_TICKS + time, x, y, amplitude], names="time,x,y,amplitude"
    )


def strips(x: int, amplitude: int) -> list[tuple[int, int]]:
    """The strip and ADC value of each hit of one particle. A large charge reaches two strips."""
    return [(x, 4 * amplitude)] + [(x + 1, amplitude)] * (amplitude > 80)


def pixels(run: int, frame: int) -> list[tuple[int, int, int, int]]:
    """The time in fine ticks, x, y and time over threshold of each hit, with a little noise."""
    hits = []
    for time, x, y, amplitude in particles(run, frame).tolist():
        hits.append((FINE_PER_TICK * time + 5, x, y, amplitude))
        hits.append((FINE_PER_TICK * time + 21, x, y + 1, amplitude // 4))
    random = np.random.default_rng([run, frame, 1])
    for time, x, y in random.integers(0, [FINE_PER_TICK * FRAME_TICKS, 256, 256], (10, 3)).tolist():
        hits.append((FINE_PER_TICK * FRAME_TICKS * frame + time, x, y, 1))
    return hits
