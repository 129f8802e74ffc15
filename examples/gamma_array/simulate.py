"""A stand-in for eight clover detectors of four crystals each, around a cobalt-60 source.

`python simulate.py` writes the files of two digitizers and of a busy signal. With `--send` it
serves the same bytes on three TCP ports. The delays and gains stay in this program.
"""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

PORTS = {"board0": 5000, "board1": 5001, "busy": 5002}
LINES_KEV = (1173.2, 1332.5)
SAMPLES, ONSET_SAMPLES, DECAY_SAMPLES = 128, 32, 500
HIT = np.dtype([("time", "<u8"), ("board", "u1"), ("channel", "u1"), ("samples", "<u2", SAMPLES)])
EDGE = np.dtype([("time", "<u8"), ("on", "u1")])


class Truth(NamedTuple):
    """What really happened. Times are in nanoseconds."""

    delays: np.ndarray  # of each crystal
    gains: np.ndarray  # of each crystal, in keV for each count of its ADC
    times: np.ndarray  # of each decay
    clovers: np.ndarray  # for each decay, the two that it hit
    energies: np.ndarray  # for each decay, the energy in each of those
    is_slow: np.ndarray  # for each decay, whether each gave a slow pulse, whose energy is wrong
    busy: np.ndarray  # the start and the stop of each busy interval


def simulate(decays=10_000):
    """Return the truth, and the bytes of each source."""
    random = np.random.default_rng(60)
    times = np.cumsum(2000 + random.exponential(200_000, decays).astype(np.int64))
    first = random.integers(0, 8, decays)
    clovers = np.stack([first, (first + random.integers(1, 8, decays)) % 8], axis=1)
    escapes = random.random((decays, 2)) < 0.25
    energies = np.where(escapes, random.uniform(200, 950, (decays, 2)), LINES_KEV)
    # The signal goes on after every 50th decay, and stays on for up to 25 decays.
    on = np.arange(20, decays - 50, 50)
    busy = times[np.stack([on, on + random.integers(1, 26, len(on))], axis=1)] + 1000
    delays, gains = random.integers(-300, 300, 32), random.uniform(0.2, 0.4, 32)
    truth = Truth(delays, gains, times, clovers, energies, random.random((decays, 2)) < 0.1, busy)

    hits = np.sort(_hits(truth, random), order="time")
    edges = np.zeros(busy.size, EDGE)
    edges["time"], edges["on"][::2] = busy.ravel(), 1
    data = {f"board{board}": hits[hits["board"] == board].tobytes() for board in (0, 1)}
    return truth, data | {"busy": edges.tobytes()}


def _hits(truth, random):
    """A third of the gamma rays scatter, and leave part of their energy in the next crystal."""
    count = truth.energies.size
    rays = np.concatenate(
        [np.arange(count), scattered := np.flatnonzero(random.random(count) < 1 / 3)]
    )
    shares = np.ones(count)
    shares[scattered] = random.uniform(0.55, 0.8, len(scattered))
    shares = np.concatenate([shares, 1 - shares[scattered]])
    leaves = random.integers(0, 4, count)
    crystals = 4 * truth.clovers.ravel()[rays] + np.concatenate(
        [leaves, (leaves[scattered] + 1) % 4]
    )

    hits = np.zeros(len(rays), HIT)
    hits["time"] = (
        truth.times[rays // 2] + truth.delays[crystals] + random.integers(-4, 5, len(rays))
    )
    hits["board"], hits["channel"] = divmod(crystals, 16)
    heights = truth.energies.ravel()[rays] * shares / truth.gains[crystals]
    shapes = np.array([_pulse(6), _pulse(40)])[truth.is_slow.ravel()[rays].astype(int)]
    hits["samples"] = np.rint(1000 + heights[:, None] * shapes + random.normal(0, 3, shapes.shape))
    return hits


def _pulse(collection_samples):
    """The pulse of a preamplifier for a charge of 1, which is collected in so many samples."""
    current = np.zeros(SAMPLES)
    current[ONSET_SAMPLES : ONSET_SAMPLES + collection_samples] = 1 / collection_samples
    return np.convolve(current, np.exp(-np.arange(SAMPLES) / DECAY_SAMPLES))[:SAMPLES]


def send(server, data):
    with server, server.accept()[0] as link:
        link.sendall(data)


if __name__ == "__main__":
    data = simulate()[1]
    if "--send" in sys.argv:
        servers = [socket.create_server(("127.0.0.1", PORTS[name])) for name in data]
        with ThreadPoolExecutor(len(data)) as threads:
            list(threads.map(send, servers, data.values()))
    else:
        for name, content in data.items():
            Path(__file__).with_name(f"{name}.dat").write_bytes(content)
