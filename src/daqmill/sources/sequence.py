"""What the numbering of datagrams shows: how many never came, and which came twice."""

from copy import deepcopy
from typing import Any

import numpy as np

from daqmill.data.kernel import I64, U8, Bool, Out, kernel
from daqmill.sources.confirm import BREAK, Confirm, Limits

# A copy of a datagram is recognised among so many earlier ones.
_RECENT_DATAGRAMS = 64
# A wider number that goes back has not run through half its range unseen: its sender restarted.
_NARROW_BITS = 16
_NO_NUMBERS = np.empty(0, np.int64)


def follow(numbers: I64, sums: I64, bits: int, state: Any) -> tuple[int, Bool, Any]:
    """How many more are lost, which are copies of earlier ones, and the state for the next call.

    Lost are as many as the numbers have advanced, less the datagrams that came. So one with a
    corrupt number is no loss, and a late one makes the count negative. The state is JSON.
    """
    bits = min(bits, 61)
    numbers, copies = numbers & 2**bits - 1, np.zeros(len(numbers), np.bool_)
    recent = [-1] * 2 * min(_RECENT_DATAGRAMS, 2 ** (bits - 1))
    if not isinstance(state, dict):
        state = {"recent": recent, "confirm": None, "count": [None, 0], "lost": 0}
    known = np.array(state["recent"], np.int64)
    _find_copies(numbers, sums, known, copies)
    confirm = Confirm(Limits(bits, far=1, jump=1), state["confirm"])
    count = _count(*confirm.feed(numbers[~copies], overdue=(2**62, 2**62)), bits, *state["count"])
    saved = {name: np.asarray(value).tolist() for name, value in confirm.save().items()}
    # There may never be another call, so the latest jump counts as soon as one number follows it.
    so_far = count
    if confirm.waiting > 1:
        so_far = _count(*deepcopy(confirm).feed(_NO_NUMBERS, final=True), bits, *count)
    lost = max(so_far[1], 0)
    now = {"recent": known.tolist(), "confirm": saved, "count": list(count), "lost": lost}
    return lost - state["lost"], copies, now


def _count(
    values: I64, verdicts: U8, bits: int, top: int | None, lost: int
) -> tuple[int | None, int]:
    """The highest number and the count of lost datagrams, after those with these values."""
    lost, breaks = lost - len(values), np.flatnonzero(verdicts == BREAK)
    for part, verdict in zip(np.split(values, breaks), np.split(verdicts, breaks), strict=True):
        if not len(believed := part[verdict <= BREAK]):
            continue
        first = int(believed[0])
        if top is None:
            top = int(believed.min()) - 1
        elif verdict[0] == BREAK and (
            first % 2**bits <= min(_RECENT_DATAGRAMS, 2**bits >> 8) or bits > _NARROW_BITS
        ):
            top = first - max(first % 2**bits, 1)  # the sender counts from 0 or 1 again
        lost, top = lost + max(int(believed.max()) - top, 0), max(int(believed.max()), top)
    return top, lost


@kernel
def _find_copies(numbers: I64, sums: I64, recent: Out[I64], copies: Out[Bool]) -> None:
    """`recent` is a ring of pairs: a number, and the checksum of its datagram."""
    places = len(recent) // 2
    for i in range(len(numbers)):
        at = 2 * (numbers[i] % places)
        copies[i] = recent[at] == numbers[i] and recent[at + 1] == sums[i]
        recent[at], recent[at + 1] = numbers[i], sums[i]


@kernel
def checksums(data: U8, starts: I64, stops: I64) -> I64:
    """Enough to tell two datagrams of one number apart."""
    sums = np.empty(len(starts), np.int64)
    for i in range(len(starts)):
        piece, total = data[starts[i] : stops[i]], np.uint32((stops[i] - starts[i]) << 16)
        for at in range(np.uint32(len(piece))):
            total = np.uint32(total + np.uint32(piece[at]) * np.uint32(at * at + 257 * at + 1))
        sums[i] = total
    return sums
