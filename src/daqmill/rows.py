"""The rows that a source yields, which are hits or fragments, each with an int64 key."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Annotated, Any, TypeAlias

import awkward as ak
import numpy as np
from numpy.typing import NDArray

# Keys lie strictly between these two. In picoseconds that is 104 days either way.
START = -9 * 10**18
END = 9 * 10**18

# No front end sends a larger fragment, so a decoder takes a larger length for damage.
MAX_FRAGMENT_BYTES = 64 << 20


class Kind(IntEnum):
    """The kind of an event. Events that share a key come in this order."""

    BEGIN_OF_RUN = 0
    SPILL_ON = 1
    PHYSICS = 2
    SCALER = 3
    SLOW_CONTROL = 4
    OTHER = 5
    SPILL_OFF = 6
    END_OF_RUN = 7

    @property
    def label(self) -> str:
        """The kind as users write it, such as `slow control`."""
        return self.name.lower().replace("_", " ")


PHYSICS = int(Kind.PHYSICS)

# The items of a leader and its followers have their unwrapped trigger number in this field.
TRIGGER_KEY = "trigger_key"

# These are the bits of a fragment row's `mark`.
FOLLOWS = 1  # The row was read out with the row before it, so its key is not a repeat.
EMPTY = 2  # The row stands for a readout without any fragment, and gives the event no fragment.

FRAGMENT = np.dtype(
    [
        ("start", "u4"),  # The fragment with its framing is the `size` words from `start`.
        ("size", "u4"),
        ("id", "u4"),
        ("status", "u4"),
        ("tag", "u4"),  # Sources of one format must agree on it. Bits 0-15 are the trigger type.
        ("head", "u2"),  # So many words of framing come before the payload,
        ("tail", "u2"),  # and so many come after it.
        ("block", "u4"),  # The ATP sets `block` and `source`.
        ("source", "u2"),
        ("kind", "u1"),
        ("mark", "u1"),
    ],
    align=True,
)
ChannelIndex: TypeAlias = NDArray[np.int32]
FragmentRows: TypeAlias = Annotated[NDArray[np.void], FRAGMENT]


@dataclass(frozen=True)
class Rows:
    """Rows of one source.

    `data` is a structured array: FRAGMENT rows, which point into `words` (native byte order), or
    the fields of hits without their key. Fields of hits that are not plain numbers, such as
    waveforms, are in `nested`, one record a row.

    The fields that a channel table adds are looked up only when a slice is built. Until then each
    hit has its `channel_index` in the table. The table's `channel_columns` travel with the source's
    empty rows, which come first in each slice.
    """

    key: NDArray[np.int64]
    data: NDArray[np.void]
    words: NDArray[np.uint32] = field(default_factory=lambda: np.empty(0, np.uint32))
    nested: ak.Array | None = None
    channel_index: ChannelIndex | None = None
    channel_columns: ak.Array | None = None

    def __len__(self) -> int:
        return len(self.key)

    def __getitem__(self, where: slice | NDArray[np.int64]) -> "Rows":
        return self.with_keys(self.key[where], where)

    def with_keys(self, key: NDArray[np.int64], where: slice | NDArray[np.int64]) -> "Rows":
        """Some of the rows, whose keys the caller has already."""

        def picked(column: NDArray[Any]) -> NDArray[Any]:
            return column[where] if isinstance(where, slice) else column.take(where)

        nested = None if self.nested is None else self.nested[where]
        index = None if self.channel_index is None else picked(self.channel_index)
        return Rows(key, picked(self.data), self.words, nested, index, self.channel_columns)

    @property
    def triggered(self) -> bool:
        """Whether the rows are fragments rather than hits."""
        return bool(self.data.dtype == FRAGMENT)

    @property
    def nbytes(self) -> int:
        """The memory that these rows keep alive."""
        nested = 0 if self.nested is None else int(self.nested.nbytes)
        index = 0 if self.channel_index is None else self.channel_index.nbytes
        return self.key.nbytes + self.data.nbytes + self.words.nbytes + nested + index
