"""From raw counters to keys, without letting one wild value move the counter."""

from typing import Annotated, TypeAlias

import numpy as np
from numpy.typing import NDArray

from daqmill.kernel import I64, U8, Out, inline, kernel
from daqmill.rows import FOLLOWS, FragmentRows

# What is known of a row's key.
GOOD = 0
CONTRADICTED = 1  # it jumps, and the rows after it do not follow
UNCONFIRMED = 2  # it jumps, and no row has come after it yet
OUT_OF_RANGE = 3

_VOTERS = 8

# A counter's settings and state. All is in raw ticks, unwrapped, except `offset`.
COUNTER = np.dtype(
    [
        (name, "i8")
        for name in (
            "shift",  # 64 less the counter's bits
            "numerator",  # key = ticks * numerator // denominator + offset
            "denominator",
            "offset",
            "least",  # the ticks that give valid keys
            "most",
            "jump",  # a longer step needs the rows after it to agree
            "adaptive",  # a forward step like the recent ones needs no agreement
            "counted",  # a bit for each kind of event that this counter numbers
            "step",  # the size of recent steps
            "last",  # the last good value
            "pending",  # an unconfirmed value, if `is_pending`
            "is_pending",
            "top",  # the highest and lowest good values
            "bottom",
            "worst",  # the furthest that a good value was behind `top`
        )
    ]
)
Counter: TypeAlias = Annotated[NDArray[np.void], COUNTER]


@inline
def _distance(raw: int, origin: int, shift: int) -> int:
    """The shortest way round the counter."""
    return ((raw - origin) << shift) >> shift


@inline
def _vote(
    raw: I64, rows: FragmentRows, at: int, step: int, jump: int, shift: int, counted: int
) -> int:
    against = voters = 0
    for i in range(at + 1, len(raw)):
        if len(rows) and (rows[i]["mark"] & FOLLOWS or not counted >> rows[i]["kind"] & 1):
            continue
        onward = _distance(raw[i], raw[at], shift)
        against += onward < -jump if step > 0 else onward > -(step // 2)
        voters += 1
        if voters == _VOTERS:
            break
    if not voters:
        return UNCONFIRMED
    return CONTRADICTED if 2 * against > voters else GOOD


@kernel
def steady(raw: I64, rows: FragmentRows, counter: Out[Counter], key: Out[I64]) -> bool:
    """What `unwrap` does, several times faster, if all is counted and rises in short steps.

    Otherwise it returns False, and leaves the counter as it was.
    """
    c = counter[0]
    if len(raw) < 2 or c["denominator"] != 1:
        return False
    step, jump = _distance(raw[0], c["last"], c["shift"]), np.uint64(c["jump"])
    first, span = c["last"] + step, raw[-1] - raw[0]
    half = (2**63 - 1) >> c["shift"]
    if np.uint64(step) > jump or span < 0 or first < c["least"] or first > c["most"] - span:
        return False
    start, numerator, longest = raw[0], c["numerator"], np.uint64(0)
    origin = first * numerator + c["offset"]
    for i in range(np.uint64(1), np.uint64(len(raw))):
        longest = max(longest, np.uint64(raw[i] - raw[i - np.uint64(1)]))
    if longest > min(jump, np.uint64(half)) or float(longest) * len(raw) > 2.0**62:
        return False
    counted = c["counted"]
    for row in rows:
        if not counted >> row["kind"] & 1:
            return False
    for i in range(np.uint64(len(raw))):
        key[i] = (raw[i] - start) * numerator + origin
    c["worst"], c["bottom"] = max(c["worst"], c["top"] - first), min(c["bottom"], first)
    c["last"], c["top"] = first + span, max(c["top"], first + span)
    c["step"], c["is_pending"] = raw[-1] - raw[-2], False
    return True


@kernel
def unwrap(
    raw: I64, rows: FragmentRows, counter: Out[Counter], floor: int, key: Out[I64], verdict: Out[U8]
) -> tuple[int, bool]:
    """Fill `key`, and the zeroed `verdict`. Returns how many are not good, and if keys never fall.

    `rows` is empty for hits. Events of a kind that is not counted move nothing, and get a key
    near the last one, not below `floor`.
    """
    c = counter[0]
    shift, jump, least, most = c["shift"], c["jump"], c["least"], c["most"]
    numerator, denominator, offset = c["numerator"], c["denominator"], c["offset"]
    last, top, bottom, worst, size = c["last"], c["top"], c["bottom"], c["worst"], c["step"]
    is_pending, adaptive, counted = c["is_pending"] != 0, c["adaptive"] != 0, c["counted"]
    halvings = int(np.log2(denominator))  # most ticks are such fractions, and need no division
    doubtful, ordered, previous, found = 0, True, np.int64(-(2**63)), GOOD
    for i in range(len(raw)):
        if len(rows) and i and rows[i]["mark"] & FOLLOWS:
            key[i], verdict[i] = previous, found
            doubtful += found != GOOD
            continue
        step, found = _distance(raw[i], last, shift), GOOD
        special = len(rows) > 0 and not counted >> rows[i]["kind"] & 1
        if step > jump or step < -jump:
            if special:
                step = 0
            else:
                onward = _distance(raw[i], c["pending"], shift)
                if is_pending and -jump <= onward < abs(step):
                    last, step, is_pending = c["pending"], onward, False
                    top, bottom = max(top, last), min(bottom, last)
                if abs(step) > jump and not (adaptive and 0 < step // 16 <= size):
                    found = _vote(raw, rows, i, step, jump, shift, counted)
        value = last + step
        if value < least or value > most:
            value, found = last, OUT_OF_RANGE
        if denominator == 1 << halvings:
            part = value & denominator - 1
            scaled = (value >> halvings) * numerator + (part * numerator >> halvings) + offset
        else:
            whole, part = divmod(value, denominator)
            scaled = whole * numerator + part * numerator // denominator + offset
        if special:
            scaled = max(scaled, floor)
        elif found == GOOD:
            last, is_pending, size = value, False, max(abs(step), size - (size >> 2))
            top, bottom, worst = max(top, value), min(bottom, value), max(worst, top - value)
        elif found == UNCONFIRMED:
            c["pending"], is_pending = value, True
        if found != GOOD:
            verdict[i] = found
            doubtful += 1
        ordered &= scaled >= previous
        key[i] = previous = scaled
    c["last"], c["top"], c["bottom"], c["worst"], c["step"] = last, top, bottom, worst, size
    c["is_pending"] = is_pending
    return doubtful, ordered
