"""The fragments of built events, as a gather list over the buffers that they arrived in."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import awkward as ak
import numba
import numpy as np
from numba.core import cgutils

from daqmill.data.kernel import I64, U32, Out, inline, kernel
from daqmill.rows import FRAGMENT, FragmentRows


def _memcpy_signature(_context: Any, _target: Any, _source: Any, _size: Any) -> Any:
    """The signature and code of `memcpy(target, source, bytes)`, which takes addresses."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        target, source = (builder.inttoptr(a, cgutils.voidptr_t) for a in arguments[:2])
        cgutils.raw_memcpy(builder, target, source, arguments[2], 1)

    return numba.void(numba.int64, numba.int64, numba.int64), generate


memcpy = numba.extending.intrinsic(_memcpy_signature)


@inline
def copy_row(row: Any, framed: bool, address: int, length: int, target: int, room: int) -> int:
    """Copy a fragment from its block, in a kernel. Returns its size, or -1 if it does not fit.

    It takes addresses, because Numba would count references to arrays for every row.
    """
    start, size = np.int64(row["start"]), np.int64(row["size"])
    if not framed:
        start += row["head"]
        size -= np.int64(row["head"]) + np.int64(row["tail"])
    if size < 0 or start + size > length or size > room:
        return -1
    memcpy(target, address + 4 * start, 4 * size)
    return int(size)


@kernel
def _gather(
    rows: FragmentRows, addresses: I64, lengths: I64, framed: bool, out: Out[U32], at: I64
) -> None:
    base, last = int(np.int64(out.ctypes.data)), np.uint64(len(lengths) - 1)
    for i in range(len(rows)):
        block, target, room = min(rows[i]["block"], last), base + 4 * at[i], len(out) - at[i]
        if (
            at[i] >= 0
            and copy_row(rows[i], framed, addresses[block], lengths[block], target, room) < 0
        ):
            raise IndexError("a fragment lies outside its buffer, or does not fit its target")


@kernel
def spread(offsets: I64, picked: I64) -> tuple[I64, I64]:
    """Pick some of the lists that `offsets` bound. Returns their offsets and item indices."""
    new = np.zeros(len(picked) + 1, np.int64)
    for i, row in enumerate(picked):
        new[i + 1] = new[i] + offsets[row + 1] - offsets[row]
    items = np.empty(new[-1], np.int64)
    for i, row in enumerate(picked):
        for j in range(new[i + 1] - new[i]):
            items[new[i] + j] = offsets[row] + j
    return new, items


@kernel
def _span(rows: FragmentRows) -> tuple[int, int]:
    first, stop = 2**62, 0
    for row in rows:
        first, stop = min(first, row["start"]), max(stop, np.int64(row["start"]) + row["size"])
    return min(first, stop), stop


def trimmed(rows: FragmentRows) -> tuple[FragmentRows, int, int]:
    """The range of the words that `rows` point to, and rows that point into that range."""
    first, stop = _span(rows)
    if first:
        rows = rows.view(np.uint8).copy().view(FRAGMENT)  # NumPy would copy field by field.
        rows["start"] -= first
    return rows, first, stop


def offsets_of(sizes: Any) -> I64:
    """Where each of `sizes` starts if they are laid end to end, and where the last one ends."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets


@dataclass(frozen=True)
class Fragments:
    """The fragments of some events. Event `i` has `rows[offsets[i]:offsets[i + 1]]`.

    The words of the rows lie in `blocks`. `bare` has the framing of readouts without any fragment,
    if there are such. Only raw outputs look at it.
    """

    offsets: I64
    rows: FragmentRows
    blocks: tuple[U32, ...]
    bare: "Fragments | None" = None

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, events: slice | I64) -> "Fragments":
        """The fragments of some events. No payload is copied."""
        picked = np.arange(*events.indices(len(self))) if isinstance(events, slice) else events
        offsets, items = spread(self.offsets, picked)
        bare = None if self.bare is None else self.bare[picked]
        return Fragments(offsets, self.rows.take(items), self.blocks, bare)

    def where(self, keep: Any) -> "Fragments":
        """The same events, with only the rows for which `keep` is true."""
        return replace(self, offsets=offsets_of(keep)[self.offsets], rows=self.rows.compress(keep))

    def gather(self, out: U32, at: I64, *, framed: bool) -> None:
        """Copy row `i` to `out[at[i]:]`, with or without its framing. A negative `at` skips it."""
        _gather(self.rows, *self.memory(), framed, out, at)

    def memory(self) -> tuple[I64, I64]:
        """The addresses and lengths of the blocks, and of an empty one for rows that name none."""
        addresses = np.array([*(block.ctypes.data for block in self.blocks), 0], np.int64)
        return addresses, np.array([*map(len, self.blocks), 0], np.int64)

    @staticmethod
    def joined(several: "Sequence[Fragments]", events: int) -> "Fragments":
        """For each event, its fragments from the first of these, then the second, and so on."""
        if len(several) == 1:
            return several[0]
        offsets = sum((each.offsets for each in several), np.zeros(events + 1, np.int64))
        rows, ends, blocks = np.empty(offsets[-1], FRAGMENT), offsets[:-1], tuple[U32, ...]()
        for each in several:
            counts = np.diff(each.offsets)
            places = np.repeat(ends - each.offsets[:-1], counts) + np.arange(len(each.rows))
            rows.put(places, each.rows)
            rows["block"][places] += len(blocks)
            ends, blocks = ends + counts, blocks + each.blocks
        return Fragments(offsets, rows, blocks)

    def payload_sizes(self) -> I64:
        sizes: I64 = self.rows["size"].astype(np.int64) - self.rows["head"] - self.rows["tail"]
        return sizes

    def compacted(self) -> "Fragments":
        """A copy that keeps no other words alive."""
        at = offsets_of(self.rows["size"])
        words = np.empty(at[-1], np.uint32)
        self.gather(words, at, framed=True)
        rows = self.rows.copy()
        rows["start"], rows["block"] = at[:-1], 0
        return replace(self, rows=rows, blocks=(words,))

    def to_awkward(self) -> ak.Array:
        """Events x fragments of `source`, `id`, `status` and `words`.

        Words that all lie in one block are referred to; others are copied.
        """
        blocks, sizes = self.rows["block"], self.payload_sizes()
        if len(blocks) and blocks.min() == blocks.max():
            words = self.blocks[blocks[0]]
            starts = self.rows["start"].astype(np.int64) + self.rows["head"]
            payloads = ak.contents.ListArray(
                ak.index.Index64(starts),
                ak.index.Index64(starts + sizes),
                ak.contents.NumpyArray(words),
            )
        else:
            at = offsets_of(sizes)
            words = np.empty(at[-1], np.uint32)
            self.gather(words, at, framed=False)
            payloads = ak.contents.ListOffsetArray(
                ak.index.Index64(at), ak.contents.NumpyArray(words)
            )
        names = ["source", "id", "status"]
        fields = [ak.contents.NumpyArray(np.ascontiguousarray(self.rows[name])) for name in names]
        records = ak.contents.RecordArray([*fields, payloads], [*names, "words"])
        return ak.Array(ak.contents.ListOffsetArray(ak.index.Index64(self.offsets), records))
