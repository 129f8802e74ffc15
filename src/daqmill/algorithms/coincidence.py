"""The unfolder `coincidence`, whose events are windows of a fixed length."""

from typing import Annotated, Any

import awkward as ak
import numpy as np

from daqmill.algorithms.gap import Length
from daqmill.algorithms.timing import consecutive_events
from daqmill.components.model.declare import unfolder
from daqmill.data import arrays
from daqmill.data.batch import Flag
from daqmill.data.kernel import I64, U8, inline

_CUT = int(Flag.CUT)
# Where windows open is certain only after a pause that is longer than one. By default such a pause
# is sought this many windows back. With three random hits in each window, that fails once in 1e22.
_DEFAULT_REACH_WINDOWS = 333


def _reach(window: int, reach: int | None) -> int:
    return _DEFAULT_REACH_WINDOWS * window if reach is None else reach


@unfolder(
    native=True, exhaustive=True, reach=lambda window, reach: _reach(window, reach) + window + 1
)
def coincidence(
    keys: ak.Array,
    *,
    window: Annotated[Length, "How long after its first hit an event ends."],
    reach: Annotated[
        Length | None,
        "How far before a timeslice a pause in the hits is sought; 333 windows by default.",
    ] = None,
    **collections: ak.Array,
) -> dict[str, Any]:
    """The first free hit opens a window of a fixed length, and each hit is used once."""
    return consecutive_events(keys, collections, _windows, window, _reach(window, reach))


@inline
def _chain_start(time: I64, at: int, first: int, window: int, limit: int) -> int:
    """Go back from the hit `at` to the one after a pause, or else to one before `limit`."""
    while at > first and time[at] >= limit and time[at] - time[at - 1] <= window:
        at -= 1
    return at


@arrays.for_any_type
def _windows(
    time: I64,
    starts: I64,
    stops: I64,
    own_starts: I64,
    own_stops: I64,
    start: I64,
    end: I64,
    window: int,
    reach: int,
) -> tuple[I64, I64, I64, I64, U8]:
    """Find the windows that open in each parent, as `consecutive_events` asks for them.

    If the hits have had no pause within `reach` before a timeslice, its first hit opens a window.
    The timeslices on both sides of that edge see this alike, so no hit is used twice or left out.
    """
    room = 1
    for row in range(len(starts)):
        room += own_stops[row] - own_starts[row]
    firsts, key = np.empty(room, np.int64), np.empty(room, np.int64)
    flags = np.zeros(room, np.uint8)
    offsets, last_stops = np.zeros(len(starts) + 1, np.int64), np.zeros(len(starts), np.int64)
    count, disorder = 0, False
    for row in range(len(starts)):
        first, stop = own_starts[row], own_stops[row]
        if first < stop:
            at = _chain_start(time, first, starts[row], window, start[row] - reach)
            began = time[at]
            unsure = began < start[row] - reach
            at = first if unsure else at
            opened, before = time[at] - window - 1, time[at]
            for hit in range(at, stop):
                step, before = time[hit] - before, time[hit]
                disorder |= step < 0
                if step > window:
                    began, unsure = before, False
                if before - opened > window:
                    opened = before
                    firsts[count], key[count], flags[count] = hit, opened, _CUT * unsure
                    count += hit >= first
            length = end[row] - start[row]
            while count > offsets[row] and stop < stops[row] and time[stop] - opened <= window:
                if began < time[stop] - (time[stop] - start[row]) % length - reach:
                    flags[count - 1] = _CUT
                    break
                stop += 1
            last_stops[row] = stop
        offsets[row + 1] = count
    if disorder:
        raise ValueError("the hits are not in time order")
    return offsets, firsts[: count + 1], last_stops, key[:count], flags[:count]
