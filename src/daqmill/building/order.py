"""Merging and searching sorted blocks of keys."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daqmill.building.merging import merged_in_pairs
from daqmill.data import arrays
from daqmill.data.fields import copy_fields
from daqmill.data.kernel import I64, kernel
from daqmill.rows import END, START, Rows

# Inserting keys one by one beats NumPy's sort while they move by about this many places or fewer.
# The spare moves let it get past one large event.
_MOVES_A_KEY, _SPARE_MOVES = 12, 100_000
# With more blocks than this, NumPy sorts their keys sooner than they can be merged.
_MOST_MERGED_IN_PAIRS = 64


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


@arrays.for_any_type
def _insertion_sort(key: I64) -> tuple[I64, I64, bool]:
    """The sorted keys and their order, and False if it gave up because keys lay far off."""
    keys, order = np.empty(len(key), np.int64), np.empty(len(key), np.int64)
    one, moves_left = np.uint64(1), _SPARE_MOVES
    for i in range(np.uint64(len(key))):
        value, at = key[i], np.uint64(i)
        while at and keys[at - one] > value:
            keys[at], order[at] = keys[at - one], order[at - one]
            at -= one
        keys[at], order[at] = value, i
        moves_left += _MOVES_A_KEY - int(np.int64(i - at))
        if moves_left < 0:
            return keys, order, False
    return keys, order, True


def in_order(rows: Rows) -> Rows:
    """The rows in the stable order of their keys. It is quickest if each is near its place."""
    key, order, is_sorted = _insertion_sort(rows.key)
    return rows.with_keys(key, order) if is_sorted else rows[stable_order(rows.key)]


def merge(blocks: Sequence[I64]) -> tuple[I64, I64 | None]:
    """The keys of sorted blocks in their stable order, and their places in the blocks end to end.

    The places are None if the keys were in order.
    """
    filled = [block for block in blocks if len(block)]
    if all(a[-1] <= b[0] for a, b in pairwise(filled)):
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks), None
    if len(filled) <= _MOST_MERGED_IN_PAIRS:
        return merged_in_pairs(filled)
    key = np.concatenate(filled)
    order = stable_order(key)
    return key.take(order), order


class BlockMerger:
    """Puts the rows of sorted blocks in the stable order of their keys, one column at a time.

    The blocks of one source overlap by a few rows at most, so only what overlaps is sorted.
    """

    def __init__(self, blocks: Sequence[I64]) -> None:
        self._sizes = [len(block) for block in blocks]
        self._stretches = [
            (pieces, *merge([blocks[block][rows] for block, rows in pieces]))
            for pieces in _stretches(blocks)
        ]

    def keys(self) -> I64:
        keys = [key for _, key, _ in self._stretches]
        return keys[0] if len(keys) == 1 else np.concatenate([np.empty(0, np.int64), *keys])

    def column(self, blocks: Sequence[NDArray[Any]], dtype: Any) -> NDArray[Any]:
        """Merge a column, of which `blocks` has each block's part."""
        merged = rest = np.empty((sum(self._sizes), *blocks[0].shape[1:]), dtype)
        for pieces, key, order in self._stretches:
            parts = [blocks[block][rows] for block, rows in pieces]
            out, rest = rest[: len(key)], rest[len(key) :]
            if order is None:
                np.concatenate(parts, out=out)
            else:  # In its default mode, `take` would fill a copy of `out` first.
                np.concatenate(parts, dtype=dtype).take(order, 0, out, mode="clip")
        return merged

    def fields(
        self, blocks: Sequence[NDArray[np.void]], types: Mapping[str, Any]
    ) -> dict[str, NDArray[Any]]:
        """Merge the fields of records, each into a column of the type that `types` gives."""

        def new_columns(count: int) -> dict[str, NDArray[Any]]:
            shapes = {name: (count, *blocks[0].dtype[name].shape) for name in types}
            return {name: np.empty(shape, types[name]) for name, shape in shapes.items()}

        merged, first = new_columns(sum(self._sizes)), 0
        for pieces, key, order in self._stretches:
            joined, at = (merged, first) if order is None else (new_columns(len(key)), 0)
            for block, rows in pieces:
                copy_fields(records := blocks[block][rows], joined, at)
                at += len(records)
            if order is not None:
                for name, column in joined.items():
                    column.take(order, 0, merged[name][first : first + len(key)], mode="clip")
            first += len(key)
        return merged

    def order(self) -> I64 | None:
        """For each merged row, its place in the blocks end to end; None if they are in order."""
        if all(order is None for _, _, order in self._stretches):
            return None
        places = np.split(np.arange(sum(self._sizes)), np.cumsum(self._sizes)[:-1])
        return self.column(places, np.int64)


def _stretches(blocks: Sequence[I64]) -> list[list[tuple[int, slice]]]:
    """Cut sorted blocks into groups of pieces, so that no group has keys below an earlier one's."""
    filled = [(place, key) for place, key in enumerate(blocks) if len(key)]
    highest_before = accumulate((key[-1] for _, key in filled), max, initial=START)
    lowest_after = list(accumulate((key[0] for _, key in filled[:0:-1]), min, initial=END))[::-1]
    groups: list[list[tuple[int, slice]]] = [[]]
    for (place, key), low, high in zip(filled, highest_before, lowest_after, strict=False):
        first, stop = key.searchsorted(low), key.searchsorted(high, "right")
        if first >= stop:
            groups[-1].append((place, slice(None)))
            continue
        # No other block has rows among those from `first` to `stop`.
        if first:
            groups[-1].append((place, slice(first)))
        groups.append([(place, slice(first, stop))])
        groups.append([(place, slice(stop, None))] if stop < len(key) else [])
    return [group for group in groups if group]


def ranks(blocks: Sequence[I64]) -> tuple[I64, list[I64], int]:
    """Rising keys, with all those of the sorted blocks; each row's place in them, plus a number."""
    filled = [block for block in blocks if len(block)]
    lowest = min((int(block[0]) for block in filled), default=0)
    stop = max((int(block[-1]) + 1 for block in filled), default=0)
    # Trigger numbers are dense, so they are their own places, for any number of sources.
    if stop - lowest <= 2 * sum(map(len, filled)):
        return np.arange(lowest, stop), [np.ascontiguousarray(block) for block in blocks], lowest
    key, order = merge(blocks)
    new = np.append(True, key[1:] != key[:-1])
    places = np.empty(len(key), np.int64)
    places[slice(None) if order is None else order] = new.cumsum()
    return (
        key[new],
        np.split(places, np.cumsum([len(block) for block in blocks[:-1]], dtype=int)),
        1,
    )


@kernel
def places_in(wanted: I64, numbers: I64) -> I64:
    """For each of `wanted`, its place in `numbers`, or -1. Both are in order."""
    places, at = np.empty(len(wanted), np.int64), np.uint64(0)
    if len(wanted):
        at = np.uint64(np.searchsorted(numbers, wanted[0]))
    count = np.uint64(len(numbers))
    for i in range(np.uint64(len(wanted))):
        while at < count and numbers[at] < wanted[i]:
            at += np.uint64(1)
        places[i] = np.int64(at) if at < count and numbers[at] == wanted[i] else -1
    return places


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
