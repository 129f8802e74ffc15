"""What the numbering of datagrams shows: which never came, and which came twice."""

from typing import Any

import numpy as np

from daqmill.kernel import I64, U8, Bool, Out, kernel

# A number less than this far behind the highest may have been overtaken.
_RECENT = 64
# What is known of a recent number, if not the checksum of its datagram.
_ABSENT, _UNKNOWN = -1, -2
# A wider number that goes back has not run through half its range unseen: its sender restarted.
_NARROW_BITS = 16
# A number that goes far back is believed if the next is at most this far beyond it.
_BORNE_OUT = 8


def follow(numbers: I64, sums: I64, bits: int, state: Any) -> tuple[int, Bool, Any]:
    """How many more are lost, which are copies of earlier ones, and the state for the next call.

    One that was counted as lost is taken off again when it comes, so the count may be negative.
    """
    bits = min(bits, 62)
    first = [int(numbers[0]) - 1, _ABSENT] + [_UNKNOWN] * min(_RECENT, 2 ** (bits - 1))
    known, copies = np.array(state or first, np.int64), np.zeros(len(numbers), np.bool_)
    return _follow(numbers, sums, bits, known, copies), copies, known.tolist()


@kernel
def _go_to(number: int, skipped: int, recent: Out[I64]) -> int:
    for back in range(min(skipped, len(recent))):
        recent[(number - 1 - back) % len(recent)] = _ABSENT
    recent[number % len(recent)] = _UNKNOWN
    return skipped


@kernel
def _follow(numbers: I64, sums: I64, bits: int, known: Out[I64], copies: Out[Bool]) -> int:
    """`known` has the highest number, one that went back, and a ring of the recent ones."""
    highest, stray, recent, mask, lost = known[0], known[1], known[2:], (1 << bits) - 1, 0
    for i in range(len(numbers)):
        number = numbers[i] & mask
        slot, onward = number % len(recent), (number - highest - 1) & mask
        if stray >= 0 and 0 < (number - stray) & mask <= min(_BORNE_OUT, onward):
            restarted = stray <= 1 or bits > _NARROW_BITS
            recent[:] = _UNKNOWN
            skipped = max(stray - 1, 0) if restarted else (stray - highest - 1) & mask
            lost, highest = lost + _go_to(stray, skipped, recent), stray
        ahead, behind, stray = (number - highest) & mask, (highest - number) & mask, _ABSENT
        if behind < len(recent) and (recent[slot] < 0 or recent[slot] == sums[i]):
            lost -= recent[slot] == _ABSENT
            copies[i], recent[slot] = recent[slot] >= 0, sums[i]
        elif 0 < ahead <= behind:
            lost, highest = lost + _go_to(number, ahead - 1, recent), number
            recent[slot] = sums[i]
        else:
            stray = number
    known[0], known[1] = highest, stray
    return lost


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
