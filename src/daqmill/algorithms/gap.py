"""The unfolder `gap`, whose events are chains of hits that lie close together in time."""

from typing import Annotated, Any

import awkward as ak
import numpy as np
from pydantic import Field

from daqmill.algorithms.timing import consecutive_events
from daqmill.components.model.declare import unfolder
from daqmill.data import arrays
from daqmill.data.batch import Flag
from daqmill.data.kernel import I64, U8, inline
from daqmill.rows import END
from daqmill.units import Time

_CUT = int(Flag.CUT)
# By default a chain is followed this many gaps past an edge. A longer one means that the hits are
# so dense that the gap no longer separates events.
_DEFAULT_REACH_GAPS = 100

# A span of time, bounded so that multiples of it cannot overflow a key.
Length = Annotated[Time, Field(ge=0, le=END // 1000)]


def _reach(gap: int, reach: int | None) -> int:
    return _DEFAULT_REACH_GAPS * gap if reach is None else reach


@unfolder(native=True, exhaustive=True, reach=lambda gap, reach: _reach(gap, reach) + gap + 1)
def gap(
    keys: ak.Array,
    *,
    gap: Annotated[Length, "The longest time between two hits of an event."],
    reach: Annotated[
        Length | None, "How far a chain is followed past a timeslice edge; 100 gaps by default."
    ] = None,
    **collections: ak.Array,
) -> dict[str, Any]:
    """An event is a chain of hits, each at most `gap` after the one before."""
    return consecutive_events(keys, collections, _chains, gap, _reach(gap, reach))


@inline
def _follow(time: I64, at: int, stop: int, gap: int, limit: int) -> tuple[int, bool]:
    """Follow a chain from the hit `at`. Returns where it stops, and whether `limit` cut it."""
    while at < stop and time[at] - time[at - 1] <= gap:
        if time[at] >= limit:
            return at, True
        at += 1
    return at, False


@arrays.for_any_type
def _chains(
    time: I64,
    starts: I64,
    stops: I64,
    own_starts: I64,
    own_stops: I64,
    start: I64,
    end: I64,
    gap: int,
    reach: int,
) -> tuple[I64, I64, I64, I64, U8]:
    """Find the chains that begin in each parent, as `consecutive_events` asks for them."""
    room = 1
    for row in range(len(starts)):
        room += own_stops[row] - own_starts[row]
    firsts, flags = np.empty(room, np.int64), np.zeros(room, np.uint8)
    offsets, last_stops = np.zeros(len(starts) + 1, np.int64), np.zeros(len(starts), np.int64)
    count, disorder = 0, False
    for row in range(len(starts)):
        first, stop, cut = own_starts[row], own_stops[row], False
        if starts[row] < first < stop:
            # The edge that counts is the first one after the hit before.
            length = end[row] - start[row]
            edge = start[row] - (start[row] - 1 - time[first - 1]) // length * length
            after, cut = _follow(time, first, stops[row], gap, edge + reach)
            first = first if cut else after
        if first < stop:
            firsts[count], flags[count] = first, _CUT * cut
            count += 1
            before = time[first]
            for at in range(np.uint64(first + 1), np.uint64(stop)):
                step, before = time[at] - before, time[at]
                firsts[np.uint64(count)] = at
                count += step > gap
                disorder |= step < 0
            after, cut = _follow(time, stop, stops[row], gap, end[row] + reach)
            last_stops[row] = stop if cut else after
            flags[count - 1] |= _CUT * cut
        offsets[row + 1] = count
    if disorder:
        raise ValueError("the hits are not in time order")
    key = np.empty(count, np.int64)
    for child in range(count):
        key[child] = time[firsts[child]]
    return offsets, firsts[: count + 1], last_stops, key, flags[:count]
