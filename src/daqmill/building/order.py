"""Merging sorted runs."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from daqmill.data.kernel import I64, kernel


def stable_order(key: I64) -> I64:
    """What a stable argsort gives."""
    bits = len(key).bit_length()
    if not len(key) or (int(key.max()) - (lowest := int(key.min()))) >> 63 - bits:
        return np.argsort(key, kind="stable")
    # NumPy sorts plain numbers several times faster, so each key carries its place.
    order = key - lowest
    order <<= bits
    order |= np.arange(len(key))
    order.sort()
    order &= (1 << bits) - 1
    return order


def merge(runs: Sequence[I64]) -> tuple[I64, I64 | None]:
    """The keys of sorted runs end to end, and their stable order; None if they are in order."""
    key = runs[0] if len(runs) == 1 else np.concatenate(runs)
    filled = [run for run in runs if len(run)]
    if all(a[-1] <= b[0] for a, b in pairwise(filled)):
        return key, None
    # A stable sort merges the runs that it finds, which is quicker while they are few.
    return key, np.argsort(key, kind="stable") if len(filled) <= 4 else stable_order(key)


def ranks(runs: Sequence[I64]) -> tuple[I64, list[I64], int]:
    """Rising keys, with all those of the sorted runs; each row's place in them, plus a number."""
    filled = [run for run in runs if len(run)]
    lowest = min((int(run[0]) for run in filled), default=0)
    stop = max((int(run[-1]) + 1 for run in filled), default=0)
    # Trigger numbers are dense, so they are their own places, for any number of sources.
    if stop - lowest <= 2 * sum(map(len, filled)):
        return np.arange(lowest, stop), [np.ascontiguousarray(run) for run in runs], lowest
    key, order = merge(runs)
    key = key if order is None else key[order]
    new = np.append(True, key[1:] != key[:-1])
    places = np.empty(len(key), np.int64)
    places[slice(None) if order is None else order] = new.cumsum()
    return key[new], np.split(places, np.cumsum([len(run) for run in runs[:-1]], dtype=int)), 1


@kernel
def cells(key: I64, grid: int) -> tuple[I64, I64]:
    """The start of each cell of the grid that holds one of the sorted keys, and their offsets."""
    most = min(len(key), key[-1] // grid - key[0] // grid + 1) if len(key) else 0
    starts, offsets = np.empty(most, np.int64), np.zeros(most + 1, np.int64)
    count = at = 0
    while at < len(key):
        start = starts[count] = key[at] // grid * grid
        step = 1
        while step:
            if at + step < len(key) and key[at + step] - start < grid:
                at, step = at + step, 2 * step
            else:
                step //= 2
        at += 1
        count += 1
        offsets[count] = at
    return starts[:count], offsets[: count + 1]
