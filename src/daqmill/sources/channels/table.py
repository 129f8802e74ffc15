"""A channel table, and the search for each hit's channel in it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import awkward as ak
import numpy as np
from numpy.typing import NDArray

from daqmill.data import arrays
from daqmill.data.kernel import I64, Bool
from daqmill.rows import ChannelIndex, Rows

UNLISTED = -1  # This is the index of a channel that the table lacks.
# An array that is looked up by one field has at most this many entries, which take 64 MB.
_MAX_BRANCHES = 1 << 24


def channel_name(fields: Iterable[str], values: Iterable[Any]) -> str:
    """A channel as messages name it, such as "board 1 channel 4"."""
    return " ".join(f"{field} {value}" for field, value in zip(fields, values, strict=True))


def channels_in(hits: NDArray[np.void], fields: Sequence[str]) -> dict[str, I64]:
    """The distinct channels of some hits, in rising order, as a column for each of the `fields`."""
    columns = np.array([hits[field] for field in fields], np.int64)
    columns = columns[:, np.lexsort(columns[::-1])]
    is_new = np.ones(len(hits), np.bool_)
    is_new[1:] = np.diff(columns).any(axis=0)
    return dict(zip(fields, columns[:, is_new], strict=True))


@dataclass(frozen=True)
class _Branching:
    """One level of the tree in which a channel is found field by field."""

    lowest: int
    span: int
    children: ChannelIndex  # by `parent * span + value - lowest`
    distinct: I64 | None  # values that lie far apart stand for their places in this array


class ChannelFinder:
    """Finds the place of each hit's channel in a list of distinct channels."""

    def __init__(self, channels: Mapping[str, I64]) -> None:
        """`channels` has a column for each field that names a channel. Raises ValueError."""
        self._levels: dict[str, _Branching] = {}
        count = len(next(iter(channels.values())))
        nodes = np.zeros(count, np.int64)
        for field, values in channels.items():
            parents, distinct = int(nodes.max()) + 1, None
            if parents * (int(np.ptp(values)) + 1) > _MAX_BRANCHES:
                distinct, values = np.unique(values, return_inverse=True)
            lowest, span = int(values.min()), int(np.ptp(values)) + 1
            if parents * span > _MAX_BRANCHES:
                raise ValueError(f"it has too many different values of {', '.join(channels)}")
            children, places = np.full(parents * span, UNLISTED, np.int32), nodes * span
            places += values - lowest
            is_last = len(self._levels) == len(channels) - 1
            nodes = np.arange(count) if is_last else np.unique(places, return_inverse=True)[1]
            children[places] = nodes
            self._levels[field] = _Branching(lowest, span, children, distinct)

    def find(self, hits: NDArray[np.void]) -> ChannelIndex:
        """The place of each hit's channel, or UNLISTED."""
        nodes: ChannelIndex = np.broadcast_to(np.int32(0), len(hits))
        for field, level in self._levels.items():
            values = hits[field]
            if level.distinct is not None:
                values = values.astype(np.int64)
                places = level.distinct.searchsorted(values)
                values = np.where(level.distinct.take(places, mode="clip") == values, places, -1)
            nodes = _descend(nodes, values, level.lowest, level.span, level.children)
        return nodes


@partial(arrays.for_any_type, strided=True)  # The values are a field of the hits' records.
def _descend(
    parents: ChannelIndex, values: Any, lowest: int, span: int, children: ChannelIndex
) -> ChannelIndex:
    nodes = np.empty(len(values), np.int32)
    for i in range(np.uint64(len(values))):
        place, parent = np.uint64(np.int64(values[i]) - lowest), parents[i]
        is_listed = parent != UNLISTED and place < np.uint64(span)
        nodes[i] = children[np.uint64(parent * span) + place] if is_listed else UNLISTED
    return nodes


@dataclass(frozen=True)
class ChannelTable:
    """What a table says of each channel. Every array has an entry for each of its rows."""

    channels: Mapping[str, I64]  # the source's fields that name a channel, with their values
    finder: ChannelFinder
    time_offset: I64  # in picoseconds
    enabled: Bool
    columns: ak.Array | None  # those that become fields of the hits

    def __len__(self) -> int:
        return len(self.enabled)

    def name_of(self, index: int) -> str:
        return channel_name(self.channels, (values[index] for values in self.channels.values()))

    @cached_property
    def offset_range(self) -> tuple[int, int]:
        """The lowest and highest time offset of the channels that are switched on."""
        offsets = self.time_offset[self.enabled]
        return (int(offsets.min()), int(offsets.max())) if len(offsets) else (0, 0)

    def indexed(self, rows: Rows) -> Rows:
        """The rows with their `channel_index`."""
        return replace(rows, channel_index=self.finder.find(rows.data))

    def template(self, empty: Rows) -> Rows:
        """A source's empty rows, with the fields that this table adds."""
        return replace(empty, channel_index=np.empty(0, np.int32), channel_columns=self.columns)

    def shifted(self, key: I64, index: ChannelIndex) -> tuple[I64, int]:
        """The keys with their time offsets, and how many hits are unlisted or switched off.

        The offset of such hits is the lowest of all.
        """
        shifted: tuple[I64, int] = _shift(
            key, index, self.time_offset, self.enabled, self.offset_range[0]
        )
        return shifted

    def is_enabled(self, index: ChannelIndex) -> Bool:
        enabled: Bool = self.enabled[index] & (index != UNLISTED)
        return enabled


@arrays.for_any_type
def _shift(
    key: I64, index: ChannelIndex, offsets: I64, enabled: Bool, otherwise: int
) -> tuple[I64, int]:
    shifted, others = np.empty(len(key), np.int64), 0
    for i in range(np.uint64(len(key))):
        is_on = index[i] != UNLISTED and enabled[np.uint64(index[i])]
        shifted[i] = key[i] + (offsets[np.uint64(index[i])] if is_on else otherwise)
        others += not is_on
    return shifted, others
