"""The check of datagrams' sequence numbers, which finds lost and repeated datagrams."""

from copy import deepcopy
from typing import Any

import numpy as np

from daqmill.data.kernel import I64, U8, Bool, Out, kernel
from daqmill.sources.counter.look_ahead import FEWEST_ROWS
from daqmill.sources.counter.unwrap import BREAK, CounterUnwrapper, Limits

# A copy is recognised among this many earlier datagrams. A network repeats one promptly, if at all.
_RECENT_DATAGRAMS = 64
# If a number of more bits than this goes back, its sender has restarted. It is too wide to have run
# through half its range unseen.
_NARROW_BITS = 16
_NO_NUMBERS = np.empty(0, np.int64)


def check_sequence(numbers: I64, sums: I64, bits: int, state: Any) -> tuple[int, Bool, Any]:
    """Returns how many more datagrams are lost, which of these are copies, and the next state.

    `sums` are the datagrams' `checksums`, and the state is JSON. The number of lost datagrams is
    how far the numbers have advanced, less the datagrams that came. So a datagram with a corrupt
    number is no loss, and a late one takes back a loss, which makes the result negative. Numbers
    that come a second time with other contents have advanced by a wrap.
    """
    bits = min(bits, 61)  # Differences of unwrapped numbers must fit in an int64.
    numbers, copies = numbers & 2**bits - 1, np.zeros(len(numbers), np.bool_)
    if not isinstance(state, dict):
        recent = [-1] * 2 * min(_RECENT_DATAGRAMS, 2 ** (bits - 1))
        state = {"recent": recent, "confirm": None, "count": [None, 0], "lost": 0}
    known = np.array(state["recent"], np.int64)
    _find_copies(numbers, sums, known, copies)
    confirm = CounterUnwrapper(Limits(bits, far=1, jump=1), state["confirm"])
    count = _count_lost(
        *confirm.feed(numbers[~copies], overdue=(2**62, 2**62)), bits, state["count"]
    )
    saved = {name: np.asarray(value).tolist() for name, value in confirm.save().items()}
    # There may never be another call, so the latest jump counts as soon as one number follows it.
    so_far = count
    if confirm.waiting > 1:
        so_far = _count_lost(*deepcopy(confirm).feed(_NO_NUMBERS, final=True), bits, count)
    lost = max(so_far[1], 0)
    now = {"recent": known.tolist(), "confirm": saved, "count": count, "lost": lost}
    return lost - state["lost"], copies, now


def _count_lost(values: I64, verdicts: U8, bits: int, count: list[Any]) -> list[Any]:
    """The next `count`: the highest number, the lost datagrams, and the latest series."""
    top, lost, *series = count
    latest, breaks = np.array(series or (0, 0, 0), np.int64), np.flatnonzero(verdicts == BREAK)
    lost += _hidden_advance(values, bits, latest) - len(values)
    for part, verdict in zip(np.split(values, breaks), np.split(verdicts, breaks), strict=True):
        if not len(believed := part[verdict <= BREAK]):
            continue
        first = int(believed[0])
        if top is None:
            top = int(believed.min()) - 1
        elif verdict[0] == BREAK and _is_restart(first, bits):
            top = first - max(first % 2**bits, 1)  # The sender counts from 0 or 1 again.
        lost, top = lost + max(int(believed.max()) - top, 0), max(int(believed.max()), top)
    return [top, lost, *latest.tolist()]


@kernel
def _is_restart(number: int, bits: int) -> bool:
    """Whether a sender that goes back to this number has restarted, and has not just wrapped."""
    return bits > _NARROW_BITS or number % 2**bits <= min(_RECENT_DATAGRAMS, 2**bits >> 8)


@kernel
def _hidden_advance(values: I64, bits: int, series: Out[I64]) -> int:
    """How far the numbers advanced where they seem to have taken a short step back.

    There, a series of consecutive numbers begins within the series before it, and runs past its
    end. A few corrupt numbers are no such series, and nor is one that is sent twice. `series` has
    the first and last number of the latest one, and how many of its numbers the one before had too.
    """
    first, last, shared, advance = series[0], series[1], series[2], 0
    for value in values:
        if value != last + 1:
            within = first < value <= last and last - first >= FEWEST_ROWS
            first, shared = value, last + 1 - value if within else 0
        elif value == first + shared and shared > 1:
            advance += shared if _is_restart(first, bits) else 2**bits
        last = value
    series[0], series[1], series[2] = first, last, shared
    return advance


@kernel
def _find_copies(numbers: I64, sums: I64, recent: Out[I64], copies: Out[Bool]) -> None:
    """Mark the copies. `recent` is a ring of pairs: a number, and its datagram's checksum."""
    places = len(recent) // 2
    for i in range(len(numbers)):
        at = 2 * (numbers[i] % places)
        copies[i] = recent[at] == numbers[i] and recent[at + 1] == sums[i]
        recent[at], recent[at + 1] = numbers[i], sums[i]


@kernel
def checksums(data: U8, starts: I64, stops: I64) -> I64:
    """A cheap checksum of each datagram, which tells two with the same number apart."""
    sums = np.empty(len(starts), np.int64)
    for i in range(len(starts)):
        piece, total = data[starts[i] : stops[i]], np.uint32((stops[i] - starts[i]) << 16)
        for at in range(np.uint32(len(piece))):
            total = np.uint32(total + np.uint32(piece[at]) * np.uint32(at * at + 257 * at + 1))
        sums[i] = total
    return sums
