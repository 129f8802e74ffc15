"""The rows that an SEB holds until the controller says that they are committed."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

import numpy as np

from daqmill.data.batch import Aside
from daqmill.data.kernel import I64
from daqmill.rows import END, PHYSICS, START, Rows
from daqmill.services.seb.sorter import OVERHEAD_BYTES, SortedChunk
from daqmill.services.seb.taken import KeyTimes
from daqmill.wire.codec import lean

# Slices are cut at marks. A block gets this many, or more where they would be further apart than
# both limits, so that slices come close to their intended size.
_MARKS_A_BLOCK, _MARK_BYTES, _MARK_ROWS = 16, 256 << 10, 4096
# A chunk whose rows were dropped counts as this much, since a size of 0 means that it is flushed.
_DROPPED_BYTES = 1


@dataclass
class _HeldChunk:
    """What the buffer still holds of one sorted chunk."""

    blocks: list[Rows]
    specials: list[Rows]  # the rows of `blocks` that are not physics, if they are to be recalled
    asides: list[Aside]
    asides_at: int
    top: int  # once this key is flushed, nothing of the chunk is needed
    size: int
    progress: float | None
    at: float | None  # when it came, if the source is live
    checkpoint: dict[str, Any]
    taken: KeyTimes | None
    dropped: int = 0  # rows that are only counted any more, under the key `top`


class RowBuffer:
    """An SEB's rows, as sorted blocks whose ranges of keys may overlap.

    It also keeps marks: keys with the bytes that lie between them, by which the controller cuts
    slices. Each slice also gets some earlier rows. With `recall`, those are the latest event of
    each kind other than physics. Each of `signals` finds the rows of a busy signal, of which the
    slice gets the latest.
    """

    def __init__(
        self,
        slice_size: int,
        recall: bool,
        recalled: list[Rows],
        flushed: int,
        signals: Sequence[Callable[[Rows], I64]] = (),
    ) -> None:
        self._coarsest, self._recall, self._signals = slice_size // 4 + 1, recall, signals
        self._held: deque[_HeldChunk] = deque()
        self._marks: list[tuple[int, int]] = []
        self.recalled, self.flushed = recalled, flushed
        self.size = 0
        self._progress: float | None = None
        self.checkpoint: dict[str, Any] | None = None

    def add(self, step: SortedChunk) -> None:
        marks = list(chain.from_iterable(map(self._marks_of, step.blocks, step.sizes)))
        if step.asides:
            marks.append((step.asides_at, sum(int(aside.data.nbytes) for aside in step.asides)))
        specials = [
            block[np.flatnonzero(block.data["kind"] != PHYSICS)]
            for block in step.blocks
            if self._recall and block.triggered
        ]
        top = max((key for key, _ in marks), default=START)
        size = OVERHEAD_BYTES + sum(size for _, size in marks)
        held = _HeldChunk(
            step.blocks,
            specials,
            step.asides,
            step.asides_at,
            top,
            size,
            step.progress,
            step.at,
            step.checkpoint,
            step.taken,
        )
        self._held.append(held)
        self._marks = sorted(self._marks + marks)
        self.size += size
        if top < self.flushed:
            self.flush(self.flushed)

    def _marks_of(self, block: Rows, size: int) -> list[tuple[int, int]]:
        count = max(size // self._coarsest, min(size // _MARK_BYTES, len(block) // _MARK_ROWS))
        count = min(len(block), max(_MARKS_A_BLOCK, count))
        keys = block.key[np.arange(1, count + 1) * len(block) // count - 1]
        return list(zip(keys.tolist(), repeat(size // count)))

    def marks(self, start: int, end: int) -> list[tuple[int, int]]:
        """Keys in the range, each with about how many bytes end there."""
        return self._marks[self._mark_from(start) : self._mark_from(end)]

    def rows(self, start: int, end: int) -> list[Rows]:
        """The rows of a range and, if wanted, the latest earlier ones that `_latest` gives."""
        pieces = (
            block[slice(*block.key.searchsorted((start, end)))]
            for held in self._held
            if held.top >= start
            for block in held.blocks
            if block.key[0] < end
        )
        return self._latest(start) + [slice_ for slice_ in pieces if len(slice_)]

    def asides(self, start: int, end: int) -> list[Aside]:
        return [a for held in self._held if start <= held.asides_at < end for a in held.asides]

    def rows_from(self, start: int) -> list[Rows]:
        blocks = (block for held in self._held for block in held.blocks)
        return [
            block[int(block.key.searchsorted(start)) :]
            for block in blocks
            if block.key[-1] >= start
        ]

    def arrival(self, start: int, end: int) -> tuple[int, float] | None:
        """A key of the range or just after it, and the Unix time at which that came."""
        found = (held for held in self._held if held.blocks and held.top >= start)
        first = next((held for held in found if held.blocks[0].key[0] < end), None)
        return (first.top, first.at) if first and first.at else None

    def taken(self, start: int, end: int) -> I64 | None:
        """For the rows of a range, pairs of a second and how many were taken in it, if known."""
        pairs = [
            held.taken.rows_by_second(keys)
            for held in self._held
            if held.taken and held.top >= start
            for block in held.blocks
            if block.key[0] < end
            if len(keys := block.key[slice(*block.key.searchsorted((start, end)))])
        ]
        return np.concatenate(pairs) if pairs else None

    def top(self) -> int:
        return max((held.top for held in self._held), default=START)

    def progress(self, key: int) -> float | None:
        """About the share of the input that lies below `key`."""
        shares = [held.progress for held in self._held if held.top < key] + [self._progress]
        return 1.0 if key == END else max((s for s in shares if s is not None), default=None)

    def drop(self, unwanted: Callable[[int, int], bool]) -> None:
        """Keep only a count of the rows of each chunk whose lowest and highest key are `unwanted`.

        All keys of such a range must belong to one slice.
        """
        kept: deque[_HeldChunk] = deque()
        for held in self._held:
            keys = [int(block.key[0]) for block in held.blocks] + [held.asides_at] * bool(
                held.asides
            )
            lowest = min(keys, default=START)
            if keys and lowest >= self.flushed and unwanted(lowest, held.top):
                rows = [*held.blocks, *(a.data for a in held.asides if a.cause != "damaged")]
                self.size -= held.size - _DROPPED_BYTES
                held.blocks, held.specials, held.asides = [], [], []
                held.dropped, held.size = sum(map(len, rows)), _DROPPED_BYTES
                del self._marks[self._mark_from(lowest) : self._mark_from(held.top + 1)]
                earlier = kept[-1] if kept and kept[-1].size == _DROPPED_BYTES else None
                if earlier and unwanted(min(earlier.top, lowest), max(earlier.top, held.top)):
                    held.dropped, held.top = (
                        held.dropped + earlier.dropped,
                        max(earlier.top, held.top),
                    )
                    self.size -= kept.pop().size
            kept.append(held)
        self._held = kept

    def dropped(self, start: int, end: int) -> int:
        """How many rows of a range have been dropped."""
        return sum(held.dropped for held in self._held if start <= held.top < end)

    def _mark_from(self, key: int) -> int:
        return bisect_left(self._marks, (key,))

    def flush(self, key: int) -> None:
        """Free the chunks whose rows all lie below `key`."""
        self.flushed = key = max(key, self.flushed)
        del self._marks[: self._mark_from(key)]
        self.recalled = self._latest(key)
        for held in self._held:
            if held.top < key and held.size:
                self.size -= held.size
                held.blocks, held.specials, held.asides, held.size = [], [], [], 0
        while self._held and not self._held[0].size:
            held = self._held.popleft()
            self.checkpoint, self._progress = held.checkpoint, held.progress

    def _latest(self, before: int) -> list[Rows]:
        """The earlier rows that a slice which begins at this key gets."""
        if not self._signals:
            return self._latest_of_each_kind(before)
        blocks = self.recalled + [block for held in self._held for block in held.blocks]
        earlier = [
            rows[: int(rows.key.searchsorted(before))] for rows in blocks if rows.key[0] < before
        ]
        latest: dict[int, Rows] = {}
        for find in self._signals:
            lasts = [rows[places[-1:]] for rows in earlier if len(places := find(rows))]
            if lasts:
                last = max(reversed(lasts), key=lambda rows: rows.key[0])  # Of equals, the later.
                latest[int(last.key[0])] = last
        return [latest[key] for key in sorted(latest)]

    def _latest_of_each_kind(self, before: int) -> list[Rows]:
        latest: dict[int, Rows] = {}
        for rows in self.recalled + [rows for held in self._held for rows in held.specials]:
            earlier = rows[: int(rows.key.searchsorted(before))]
            for kind in np.unique(earlier.data["kind"]).tolist():
                of_kind = earlier.data["kind"] == kind
                key = earlier.key[of_kind][-1]
                if kind not in latest or key > latest[kind].key[0]:
                    latest[kind] = lean(earlier[np.flatnonzero(of_kind & (earlier.key == key))])
        return [latest[kind] for kind in sorted(latest)]
