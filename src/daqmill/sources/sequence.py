"""The check of datagrams' sequence numbers, which finds lost and repeated datagrams."""

from typing import Annotated, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from daqmill.data.kernel import I64, U8, Bool, Out, kernel
from daqmill.sources.counter.look_ahead import FEWEST_ROWS
from daqmill.sources.counter.unwrap import BREAK, FIRST_ROWS, CounterUnwrapper, Limits

# A copy is recognised among this many earlier datagrams. A network repeats one promptly, if at all.
_RECENT_DATAGRAMS = 64
# If a number of more bits than this goes back, its sender has restarted. It is too wide to have run
# through half its range unseen.
_NARROW_BITS = 16
# Datagrams do not wait for the verdict on their number, so all numbers are overdue at once.
_ALL = 2**62

_COUNT = np.dtype(
    [
        ("top", "i8"),  # the highest believed number
        ("lost", "i8"),
        ("first", "i8"),  # of the latest series of consecutive numbers
        ("last", "i8"),
        ("shared", "i8"),  # how many of its numbers the series before it had too
    ]
)
_Count: TypeAlias = Annotated[NDArray[np.void], _COUNT]


def check_sequence(numbers: I64, sums: I64, bits: int, state: Any) -> tuple[int, Bool, Any]:
    """Returns how many more datagrams are lost, which of these are copies, and the next state.

    `sums` are the datagrams' `checksums`, and the state is JSON. The number of lost datagrams is
    how far the numbers have advanced, less the datagrams that came. So a datagram with a corrupt
    number is no loss, and a late one takes back a loss, which makes the result negative.
    """
    bits = min(bits, 61)  # Differences of unwrapped numbers must fit in an int64.
    numbers, copies = numbers & 2**bits - 1, np.zeros(len(numbers), np.bool_)
    if not isinstance(state, dict):
        recent = [-1] * 2 * min(_RECENT_DATAGRAMS, 2 ** (bits - 1))
        state = {"recent": recent, "confirm": None, "count": np.zeros((), _COUNT).item(), "lost": 0}
    known = np.array(state["recent"], np.int64)
    _find_copies(numbers, sums, known, copies)
    confirm = CounterUnwrapper(Limits(bits, far=1, jump=1), state["confirm"])
    count = np.array([tuple(state["count"])], _COUNT)

    def judge(some: I64, overdue: int = _ALL, final: bool = False) -> None:
        is_first = confirm.first is None
        values, verdicts = confirm.feed(some, overdue=(overdue, overdue), final=final)
        if is_first and confirm.first is not None:
            count[0]["top"] = confirm.first - 1
        _count_lost(values, verdicts, bits, count)

    # The very first number may be corrupt too, so it waits for others to agree with it.
    numbers = numbers[~copies]
    too_few = confirm.first is None and confirm.waiting + len(numbers) < FIRST_ROWS
    judge(numbers, 0 if too_few else _ALL)
    saved = {name: np.asarray(value).tolist() for name, value in confirm.save().items()}
    now = {"recent": known.tolist(), "confirm": saved, "count": list(count[0].item())}
    # There may never be another call. So the count includes what waits, without saving that, and
    # the latest jump counts as soon as one number follows it.
    if confirm.waiting:
        judge(numbers[:0])
    if confirm.waiting > 1:
        judge(numbers[:0], final=True)
    lost = max(int(count[0]["lost"]), 0)
    return lost - state["lost"], copies, now | {"lost": lost}


@kernel
def _is_restart(number: int, bits: int) -> bool:
    """Whether a sender that goes back to this number has restarted, and has not just wrapped."""
    return bits > _NARROW_BITS or number % 2**bits <= min(_RECENT_DATAGRAMS, 2**bits >> 8)


@kernel
def _count_lost(values: I64, verdicts: U8, bits: int, count: Out[_Count]) -> None:
    """Add how far the numbers advance, less one for each datagram.

    After a restart, or the loss of nearly a wrap, the numbers may seem to take a short step back.
    A series of consecutive numbers then begins within the series before it, and runs past its end.
    A few corrupt numbers are no such series, and a single number that is sent twice is no wrap.
    """
    c = count[0]
    for i, value in enumerate(values):
        if value != c["last"] + 1:
            within = c["first"] < value <= c["last"] and c["last"] - c["first"] >= FEWEST_ROWS
            c["first"], c["shared"] = value, c["last"] + 1 - value if within else 0
        elif value == c["first"] + c["shared"] and c["shared"]:
            wrapped = c["shared"] > 1 and not _is_restart(c["first"], bits)
            c["lost"] += 2**bits if wrapped else c["shared"]
        if verdicts[i] == BREAK and _is_restart(value, bits):
            c["top"] = value - max(value % 2**bits, 1)  # The sender counts from 0 or 1 again.
        advance = max(value - c["top"], 0) if verdicts[i] <= BREAK else 0
        c["top"], c["last"], c["lost"] = c["top"] + advance, value, c["lost"] + advance - 1
        if advance and value > c["first"]:
            c["lost"] = max(c["lost"], 0)  # A datagram too many makes up for no later loss.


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
