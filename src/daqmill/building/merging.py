"""Merges a few sorted blocks of keys, two at a time."""

from collections.abc import Sequence

import numpy as np

from daqmill.data.kernel import I64, kernel

_ONE = np.uint64(1)


def merged_in_pairs(blocks: Sequence[I64], first: int = 0) -> tuple[I64, I64]:
    """The keys in their stable order, and their places in the blocks end to end, from `first`."""
    if len(blocks) == 1:
        return np.ascontiguousarray(blocks[0]), np.arange(first, first + len(blocks[0]))
    # Halves with about as many keys each let a block that has most of them be merged only once.
    ends = np.cumsum([len(block) for block in blocks])
    split = int(abs(2 * ends[:-1] - ends[-1]).argmin()) + 1
    early = merged_in_pairs(blocks[:split], first)
    late = merged_in_pairs(blocks[split:], first + len(early[0]))
    return _merge_two(*early, *late)


@kernel
def _merge_two(a: I64, a_places: I64, b: I64, b_places: I64) -> tuple[I64, I64]:
    """Of equal keys, those of `a` come first.

    The main loop has no branch to guess. Each of its steps must wait for the one before, so it
    works from both ends at once.
    """
    key, places = np.empty(len(a) + len(b), np.int64), np.empty(len(a) + len(b), np.int64)
    i, j, a_end, b_end = np.uint64(0), np.uint64(0), np.uint64(len(a)), np.uint64(len(b))
    while min(a_end - i, b_end - j) > _ONE:
        for _ in range(min(a_end - i, b_end - j) >> _ONE):  # Neither block can run out in these.
            x, y, x_place, y_place = a[i], b[j], a_places[i], b_places[j]
            key[i + j], places[i + j] = min(x, y), x_place if x <= y else y_place
            i, j = i + np.uint64(x <= y), j + np.uint64(x > y)
            p, q = a_end - _ONE, b_end - _ONE
            x, y, x_place, y_place = a[p], b[q], a_places[p], b_places[q]
            key[p + b_end], places[p + b_end] = max(x, y), x_place if x > y else y_place
            a_end, b_end = a_end - np.uint64(x > y), b_end - np.uint64(x <= y)
    for at in range(i + j, a_end + b_end):
        if j == b_end or (i < a_end and a[i] <= b[j]):
            key[at], places[at], i = a[i], a_places[i], i + _ONE
        else:
            key[at], places[at], j = b[j], b_places[j], j + _ONE
    return key, places
