"""The first step from raw counters to keys: unwraps a counter, and confirms its jumps.

The counter is followed through the wraps that its readings show. A reading that jumps waits here
until enough others follow it, so the verdicts do not depend on where the reads of a source end. The
wraps that pass unseen are counted in the next step, `services/seb/missed_wraps.py`.
"""

from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from daqmill.data.kernel import I64, U8, Out, inline, kernel
from daqmill.sources.counter.look_ahead import (
    FEWEST_ROWS,
    distance,
    is_disorder,
    is_early,
    leaps_back,
    stays,
)

# The verdicts on a reading. Those up to BREAK are believed.
GOOD = 0
JUMP = 1  # it lies far ahead, and the source goes on from there
BREAK = 2  # the counter began again: it was reset, or paused for most of a wrap
STRAY = 3  # it lies far behind among the earlier ones, and the source goes on where it was
LATE = 4  # it lies behind by more than `disorder`
WILD = 5  # it lies far from all others, and the source goes on where it was
OUT_OF_RANGE = 6
# The next step gives these to rows that must not meet those of other sources.
AFTER_RESET, UNKNOWN = 7, 8
_UNDECIDED = -1

# What is known of a reading beforehand.
ON_TIME = 1  # it ends a silence, and its time of arrival agrees with it
RESET = 2  # the front end says that it has reset its counter

# A jump is compared with this many following readings, which outvote a burst of up to half as
# many bad ones.
FOLLOWING_ROWS = 256
# Boards that send one channel after another step back again within so many rows: a CAEN
# digitizer sends up to 1,023 rows of each of its 64 channels in turn.
_BLOCK_ROWS = 1 << 16
# The usual size of a step is taken from so many readings at the start.
FIRST_ROWS = 32
# A step is ordinary up to this many times the usual size. One in 3,000 random steps is longer.
_ORDINARY_STEP_FACTOR = 8
# The last rows of a source have too few after them to agree. They are believed unless they jump
# by this many times the whole range that the source has covered.
_WILD_END_FACTOR = 100
# A narrow counter that goes back may have gone forward by nearly a wrap instead. Disorder is
# assumed for single rows up to an eighth of a wrap, and for a block of rows up to a thousandth.
_ROW_BITS, _BLOCK_BITS = 3, 10
# A jump that is twice as long as any before is a reset if it lands this close to zero. A run has
# few such jumps, and one in 4,000 lands there by chance.
_ZERO_BITS = 12
# It must also be this much longer than its landing is from zero. A pause may end just after a wrap.
# A jump within the width of that zero is always taken for such a pause.
_ZERO_STEP_BITS = 6
_UNLIMITED_TICKS = 2**62
# Readings in order are checked in groups of this size, with vector instructions.
_GROUP_ROWS = 512

# All values are in ticks, unwrapped by the shortest way from `top`.
_STATE = np.dtype(
    [
        (name, "i8")
        for name in (
            "spare_bits",  # 64 less the counter's
            "wrap",  # the counter's range, or _UNLIMITED_TICKS
            "least",  # the values that give valid keys
            "most",
            "far",  # a reading that jumps further is not believed on its own
            "jump",  # single readings may be out of order by this
            "block",  # and whole blocks of them by this, once the source has come twice as far
            "least_block",  # or by this at any time
            "ordinary",  # a step forward of up to this is usual, as the first readings show
            "disorder",
            "max_gap",
            "strays_recur",  # far readings behind `top` are believed if there are more of them
            "longest_block",  # a block that lies further behind may lie ahead by nearly a wrap
            "top",  # the highest and lowest believed values since the last break
            "bottom",
            "count",  # the believed readings since then
            "worst",  # the furthest that a believed value was behind `top`
            "longest",  # of the believed jumps
            "doubted",  # the latest reading and its verdict, if it was not believed
            "verdict",
            "searched",  # up to this `count`, no second step back is to be found
        )
    ]
)
_State: TypeAlias = Annotated[NDArray[np.void], _STATE]


@dataclass(frozen=True)
class Limits:
    """What a counter is expected to do, in ticks."""

    bits: int
    far: int  # a longer step is a jump, for a source of any rate
    jump: int | None = None  # the same for this source, if it is not to be learnt from its rows
    disorder: int | None = None
    max_gap: int = 0
    least: int = -_UNLIMITED_TICKS
    most: int = _UNLIMITED_TICKS
    strays_recur: bool = False
    clocked: bool = False  # times of arrival tell a long pause from a block that is out of turn
    lone_first: int = 0  # how long a first reading may come before the others


@kernel
def is_near_zero(value: int, wrap: int) -> bool:
    return wrap < _UNLIMITED_TICKS and value % wrap <= wrap >> _ZERO_BITS


@inline
def _unquestioned_step(state: _State) -> int:
    """The longest step, either way, that needs no other reading to agree. It never shrinks."""
    c = state[0]
    block = min(c["block"], max(c["least_block"], (c["top"] - c["bottom"]) // 2))
    return int(max(block, 2 * min(c["worst"], c["wrap"] >> _ROW_BITS + 1)))


@inline
def _is_usual(step: int, state: _State) -> bool:
    """Whether this is a step forward of a size that the source often takes."""
    c = state[0]
    covered = float(c["top"] - c["bottom"])
    like_mean = c["count"] > 0 and float(step) * c["count"] <= _ORDINARY_STEP_FACTOR * covered
    allowed = 0 < step <= min(c["wrap"] >> _ROW_BITS, c["max_gap"] or _UNLIMITED_TICKS)
    return bool(allowed and (like_mean or step <= c["ordinary"]))


@inline
def _leaps_to_zero(step: int, state: _State) -> bool:
    """Whether a believed jump is a reset, which came shortly before the counter would wrap."""
    c = state[0]
    novel = step // 2 > c["longest"] and step > c["wrap"] >> _ZERO_BITS
    landing = (c["top"] + step) % c["wrap"]
    return bool(novel and landing < step >> _ZERO_STEP_BITS and is_near_zero(landing, c["wrap"]))


@kernel
def _judge_ahead(raw: I64, value: int, near: int, state: Out[_State]) -> int:
    c, following = state[0], raw[:FOLLOWING_ROWS]
    ahead = value - c["top"]
    if is_early(following, value, c["top"], near, c["spare_bits"]):
        if ahead > c["jump"]:
            return WILD
        c["worst"] = max(c["worst"], ahead)  # the following rows are late, and no break
    if ahead <= c["jump"]:
        return GOOD
    reach = max(c["top"] - c["bottom"], c["longest"], c["far"])
    if len(raw) < FEWEST_ROWS <= c["count"] and ahead // _WILD_END_FACTOR > reach:
        return WILD
    return BREAK if 0 < c["max_gap"] < ahead else JUMP


@kernel
def _judge_behind(raw: I64, value: int, hurry: bool, state: Out[_State]) -> int:
    c, following = state[0], raw[:FOLLOWING_ROWS]
    top, spare_bits, span = c["top"], c["spare_bits"], c["top"] - c["bottom"]
    back, returns = top - value, leaps_back(following, value, top, c["jump"], spare_bits)
    sparse = float(back) * c["count"] <= _ORDINARY_STEP_FACTOR * float(span)
    if c["wrap"] - back <= c["max_gap"] and (sparse or not returns):
        return JUMP
    block = not returns and stays(following, value, top, spare_bits)
    # The last few readings of an input have none after them that could return.
    if back <= c["jump"] and (not block or len(raw) < FEWEST_ROWS):
        return GOOD
    otherwise = BREAK if block else STRAY if c["bottom"] - value <= c["jump"] else WILD
    if back > (c["longest_block"] if block else c["wrap"] >> _ROW_BITS):
        return otherwise
    if c["bottom"] - value > max(span, c["jump"]):
        return otherwise
    if not block and (c["count"] < c["searched"] or not c["strays_recur"]):
        return otherwise
    # A block that lands in the later half of what was read is late, if it is short.
    quick = int(0.75 * back * c["count"] / span) if block and back < span // 2 else 0
    if is_disorder(raw[:_BLOCK_ROWS], value, back, quick, spare_bits):
        return GOOD
    if len(raw) < _BLOCK_ROWS and not hurry:
        return _UNDECIDED
    c["searched"] = c["count"] + _BLOCK_ROWS // 2
    return otherwise


@kernel
def _take_rising(raw: I64, state: Out[_State], value: Out[I64]) -> int:
    """Does what `_take_ordinary` does, several times faster, for readings that are in order."""
    c, count = state[0], 0
    while count + _GROUP_ROWS <= len(raw):
        group, near = raw[count : count + _GROUP_ROWS], min(_unquestioned_step(state), 2**52)
        step, longest = distance(group[0], c["top"], c["spare_bits"]), np.uint64(0)
        first, out = c["top"] + step, value[count : count + _GROUP_ROWS]
        shift, out[0] = first - group[0], first
        for i in range(np.uint64(1), np.uint64(_GROUP_ROWS)):
            longest = max(longest, np.uint64(group[i] - group[i - np.uint64(1)]))
            out[i] = group[i] + shift
        if max(longest, np.uint64(step)) > np.uint64(near) or not first <= out[-1] <= c["most"]:
            break
        c["top"], c["count"], count = out[-1], c["count"] + _GROUP_ROWS, count + _GROUP_ROWS
    return count


@kernel
def _take_ordinary(raw: I64, state: Out[_State], value: Out[I64]) -> int:
    """Take the leading readings that need no others to agree. Returns how many those are."""
    c = state[0]
    top, bottom, worst, spare_bits = c["top"], c["bottom"], c["worst"], c["spare_bits"]
    near = _unquestioned_step(state)
    behind, least, most = min(near, c["disorder"]), c["least"], c["most"]
    count = len(raw)
    for i in range(np.uint64(len(raw))):
        step = distance(raw[i], top, spare_bits)
        now = top + step
        if step > near or step < -behind or now < least or now > most:
            count = int(np.int64(i))
            break
        value[i] = now
        top, bottom, worst = max(top, now), min(bottom, now), max(worst, -step)
    c["top"], c["bottom"], c["worst"] = top, bottom, worst
    c["count"] += count
    return count


@kernel
def _confirm(
    raw: I64,
    marks: U8,
    overdue: int,
    long_overdue: int,
    final: bool,
    state: Out[_State],
    value: Out[I64],
    verdict: Out[U8],
) -> int:
    """Fill `value` and the zeroed `verdict`, as far as can be decided. Returns how far that is."""
    c = state[0]
    i = marked = retry = 0
    while i < len(raw):
        marked = max(marked, i) if len(marks) else len(raw)
        while marked < len(raw) and not marks[marked]:
            marked += 1
        if c["verdict"] == GOOD:
            if i >= retry:
                i += _take_rising(raw[i:marked], state, value[i:])
                retry = i + _GROUP_ROWS * (1 if c["worst"] == 0 else _GROUP_ROWS)
            i += _take_ordinary(raw[i : min(marked, retry)], state, value[i:])
            if i == len(raw) or i == retry:
                continue
        mark, top, near = marks[i] if i == marked else 0, c["top"], _unquestioned_step(state)
        step, narrow = distance(raw[i], top, c["spare_bits"]), c["wrap"] < _UNLIMITED_TICKS
        usual, needed = _is_usual(step, state), FOLLOWING_ROWS
        if i < overdue:
            needed = 0 if 0 < step <= c["far"] else FEWEST_ROWS
        if not c["least"] <= top + step <= c["most"]:
            found, step = OUT_OF_RANGE, 0
        elif c["verdict"] != GOOD and raw[i] == c["doubted"]:
            found = c["verdict"]
        elif mark & RESET:
            found = BREAK
        elif mark & ON_TIME and ((step > near and not usual) or (narrow and step < 0)):
            found = JUMP
        elif abs(step) <= near or usual:
            found = GOOD
        elif len(raw) - i <= needed and not final:
            found = _UNDECIDED
        elif step > 0:
            found = _judge_ahead(raw[i + 1 :], top + step, near, state)
        else:
            found = _judge_behind(raw[i + 1 :], top + step, final or i < long_overdue, state)
        if found == _UNDECIDED:
            break
        if found == GOOD and -step > c["disorder"]:
            found = LATE
        if JUMP <= found <= BREAK and step < 0 and narrow:
            step += c["wrap"] * (top + step <= c["most"] - c["wrap"])
        if found <= JUMP and step > near:
            found = BREAK if not usual and _leaps_to_zero(step, state) else found
            c["longest"] = max(c["longest"], step)
        value[i], verdict[i] = top + step, found
        c["doubted"], c["verdict"] = raw[i], found if found > BREAK else GOOD
        if found == BREAK:
            c["top"] = c["bottom"] = value[i]
            c["count"] = c["searched"] = 0
        if found <= BREAK:
            c["top"], c["bottom"] = max(c["top"], value[i]), min(c["bottom"], value[i])
            c["worst"], c["count"] = max(c["worst"], c["top"] - value[i]), c["count"] + 1
        i += 1
    return i


class CounterUnwrapper:
    """Gives a verdict on each reading of a counter, and its value with the wraps that it shows.

    It follows the counter by the shortest way from one reading to the next. Whole wraps that pass
    between two readings are left to the SEB's `MissedWrapFinder`.
    """

    def __init__(self, limits: Limits, saved: dict[str, Any] | None = None) -> None:
        self._limits, self._state = limits, np.zeros(1, _STATE)
        self._raw, self._marks = np.empty(0, np.int64), np.empty(0, np.uint8)
        self.first: int | None = None  # the value at which the counter starts
        if saved is not None:
            self._state[0], self.first = tuple(saved["state"]), saved["first"]
            self._raw = np.array(saved["raw"], np.int64)
            self._marks = np.array(saved["marks"], np.uint8)

    def save(self) -> dict[str, Any]:
        state = list(self._state[0].item())
        return {"state": state, "first": self.first, "raw": self._raw, "marks": self._marks}

    @property
    def waiting(self) -> int:
        """How many readings have no verdict yet."""
        return len(self._raw)

    @property
    def next_value(self) -> int:
        """The value of the first reading that waits."""
        top = int(self._state[0]["top"])
        return nearest(int(self._raw[0]), top, self._limits.bits)

    @property
    def span(self) -> tuple[int, int]:
        """The lowest and highest believed value since the last break."""
        return int(self._state[0]["bottom"]), int(self._state[0]["top"])

    @property
    def worst(self) -> int:
        """How far a believed value has been behind the highest one, in ticks."""
        return int(self._state[0]["worst"])

    def feed(
        self,
        raw: I64,
        marks: U8 | None = None,
        overdue: tuple[int, int] = (0, 0),
        final: bool = False,
    ) -> tuple[I64, U8]:
        """The values and verdicts of the next readings, as far as they are known now.

        Of those that wait, the first `overdue[0]` make do with a few readings after them, and the
        first `overdue[1]` do not wait for a second step back. If it is `final`, all are decided.
        """
        if marks is not None or len(self._marks):
            earlier = self._marks if len(self._marks) else np.zeros(len(self._raw), np.uint8)
            marks = np.append(earlier, np.zeros(len(raw), np.uint8) if marks is None else marks)
        marks = self._marks if marks is None else marks
        raw = np.append(self._raw, raw) if len(self._raw) else np.ascontiguousarray(raw)
        if self.first is None and len(raw) and (len(raw) >= FIRST_ROWS or overdue[0] or final):
            self.start(*first_value(raw, self._limits))
        value, verdict, count = np.empty(len(raw), np.int64), np.zeros(len(raw), np.uint8), 0
        if self.first is not None:
            count = _confirm(raw, marks, *overdue, final, self._state, value, verdict)
        self._raw, self._marks = raw[count:].copy(), marks[count:].copy()
        return value[:count], verdict[:count]

    def start(self, first: int, usual_step: int) -> None:
        """Begin at the value `first`, with the limits that follow from the usual step."""
        limits, now, self.first = self._limits, self._state[0], first
        wrap = min(2**limits.bits, _UNLIMITED_TICKS)
        ordinary = min(_ORDINARY_STEP_FACTOR * usual_step, _UNLIMITED_TICKS)
        jump = limits.jump
        if jump is None:
            jump = min(max(limits.far, ordinary), wrap >> _ROW_BITS)
            block, least_block = min(jump, wrap >> _BLOCK_BITS), ordinary
        else:
            block = least_block = jump
        now["spare_bits"], now["wrap"], now["far"] = 64 - limits.bits, wrap, limits.far
        now["jump"], now["block"], now["least_block"] = jump, block, min(least_block, block)
        now["least"], now["most"], now["max_gap"] = limits.least, limits.most, limits.max_gap
        now["disorder"] = _UNLIMITED_TICKS if limits.disorder is None else limits.disorder
        now["ordinary"] = ordinary
        now["longest_block"] = wrap >> (_ROW_BITS if limits.clocked else _BLOCK_BITS)
        now["strays_recur"], now["top"], now["bottom"] = limits.strays_recur, first, first

    def go_on(self, top: int, bottom: int, count: int, worst: int) -> None:
        """After `start`, take up a counter that has given these values."""
        now = self._state[0]
        now["top"], now["bottom"], now["count"], now["worst"] = top, bottom, count, worst


def nearest(value: int, target: int, bits: int) -> int:
    """The value plus those whole wraps that bring it closest to `target`."""
    half: int = 2 ** (bits - 1)
    return target + (value - target + half) % (2 * half) - half


def first_value(raw: I64, limits: Limits) -> tuple[int, int]:
    """Where a counter starts, although its first readings may be wild, and its usual step."""
    spare_bits = 64 - limits.bits
    raw = raw[:FIRST_ROWS]
    raw = raw[np.append(True, raw[1:] != raw[:-1])]
    steps = distance(raw[1:], raw[:-1], spare_bits).astype(float)
    usual = int(np.sort(abs(steps))[(len(steps) - 1) // 2]) if len(steps) > 1 else 0
    ahead = max(limits.far, _ORDINARY_STEP_FACTOR * usual)
    behind = max(limits.lone_first, 1000 * usual)
    if usual and ((steps < -ahead) | (steps > behind))[:FEWEST_ROWS].any():
        raw = raw[: FEWEST_ROWS + 1]
        apart = distance(raw, raw[:, None], spare_bits).astype(float)
        from_middle = apart[np.median(abs(apart), axis=1).argmin()]
        raw = raw[(-behind <= from_middle) & (from_middle <= ahead)]
    return int(raw[0]) % 2**limits.bits if spare_bits else int(raw[0]), usual
