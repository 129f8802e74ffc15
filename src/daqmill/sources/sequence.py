"""What the numbering of datagrams shows: which never came, and which came twice."""

from typing import Any

import numpy as np

from daqmill.kernel import I64, U8, Bool, Out, kernel

# A number less than this far behind the highest may have been overtaken.
_RECENT = 64
# What is known of a recent number, if not the checksum of its datagram.
_ABSENT, _UNKNOWN = -1, -2
# A wider number that goes back has not run through half its range unseen: its sender restarted.
_NARROW_BITS = 24


def follow(numbers: I64, sums: I64, bits: int, state: Any) -> tuple[int, Bool, Any]:
    """How many more are lost, which are copies of earlier ones, and the state for the next call.

    One that was counted as lost is taken off again when it comes, so the count may be negative.
    """
    bits = min(bits, 62)
    first = [int(numbers[0]) - 1] + [_UNKNOWN] * min(_RECENT, 2 ** (bits - 1))
    known, copies = np.array(state or first, np.int64), np.zeros(len(numbers), np.bool_)
    return _follow(numbers, sums, bits, known, copies), copies, known.tolist()


@kernel
def _follow(numbers: I64, sums: I64, bits: int, known: Out[I64], copies: Out[Bool]) -> int:
    """`known` has the highest number, and then the recent ones, each modulo their count."""
    highest, recent, mask, lost = known[0], known[1:], (1 << bits) - 1, 0
    for i in range(len(numbers)):
        number = numbers[i] & mask
        ahead, behind, slot = (
            (number - highest) & mask,
            (highest - number) & mask,
            number % len(recent),
        )
        if behind < len(recent) and (recent[slot] < 0 or recent[slot] == sums[i]):
            lost -= recent[slot] == _ABSENT
            copies[i] = recent[slot] >= 0
        else:
            went_back = behind < ahead or not ahead
            if went_back and (number <= 1 or bits > _NARROW_BITS):
                skipped, recent[:] = max(number - 1, 0), _UNKNOWN
            else:
                skipped = (ahead - 1) & mask
            for back in range(min(skipped, len(recent))):
                recent[(number - 1 - back) % len(recent)] = _ABSENT
            lost, highest = lost + skipped, number
        recent[slot] = sums[i]
    known[0] = highest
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
