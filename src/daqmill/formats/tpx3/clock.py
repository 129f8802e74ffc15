"""The clock of a Timepix3 stream, which unwraps the times of pixels, TDC edges and global words.

The three kinds of time count the same ticks, but wrap at different widths.
"""

from fractions import Fraction

from daqmill.data.kernel import I64, Out, inline, kernel

TICK_PICOSECONDS = Fraction(3125, 2)
PIXEL_BITS, TDC_BITS, GLOBAL_BITS = 34, 36, 52
# A step of over 1.7 s is a jump, since global time words come once a second if they are on.
NEAR_TICKS = 2**30
# A jump was one stray word if the next word returns to within 0.1 s of where the clock was.
_RETURN_TICKS = 2**26

# The state is an array of integers, which is stored as a list. These are its places.
NOW = 0  # the unwrapped time of the latest word
WIDTH = 1  # the width of the widest kind of time seen so far
SHIFT = 2  # what is subtracted from every time
GLOBAL_LOW = 3  # the first half of a global time
GLOBAL_CHIP = 4  # the chip that sent that half, or -1
HAS_EDGES = 5  # whether there has been a TDC edge
JUMP_WIDTH = 6  # the width of the latest word if the clock jumped at it, or else 0
JUMP_FROM = 7  # the time before that word
JUMPED_FAR = 8  # whether the clock has ever jumped by over a quarter of a wrap
WENT_BACK_FROM = 9  # the time from which the clock has gone back, or 0
BARE = 10  # whether the words of the current file or stream have no chunk headers
PIXEL_JUMPED = 11  # whether the clock has jumped at a pixel since the latest wider time
WRAPS_AHEAD = 12  # the whole wraps of a pixel's time by which that wider time moved the clock
MISSED_WRAPS = 13  # how often a wider time has shown that the pixels before it may lack wraps
FIRST_STATE = (0, 0, 0, 0, -1, 0, 0, 0, 0, 0, 0, 0, 0, 0)


@inline
def nearest_time(value: int, now: int, width: int) -> int:
    """The time nearest to `now` whose low `width` bits are those of `value`."""
    return now + (((value - now) << (64 - width)) >> (64 - width))


@kernel
def _adopt_wider_counter(state: Out[I64], value: int, width: int) -> None:
    """Take the first time of a wider kind, which shows in which wrap of the narrower one the file
    began.

    If that was not the first wrap, the earlier rows cannot be moved any more. So the later rows are
    shifted to follow them.
    """
    now, known = state[NOW], state[WIDTH]
    nearest = nearest_time(value - state[SHIFT], now, known) if known else 0
    if known and abs(nearest - now) < NEAR_TICKS:
        state[SHIFT] = value - nearest
    else:
        state[NOW] = value - state[SHIFT]
    state[WIDTH] = width


@kernel
def _count_missed_wraps(state: Out[I64], step: int) -> None:
    """Look at the step to a wider time. If it is whole wraps of the pixels, they may lack those.

    The next pixel fits on both sides of such a step, and undoes it. So the step stands only when
    the next wider time makes it too.
    """
    rest = nearest_time(step, 0, PIXEL_BITS)
    whole = abs(rest) < (NEAR_TICKS if state[PIXEL_JUMPED] else _RETURN_TICKS)
    wraps = (step - rest) >> PIXEL_BITS
    if wraps and wraps == state[WRAPS_AHEAD]:
        state[JUMP_WIDTH] = 0
        if wraps < 0:
            state[WENT_BACK_FROM] = max(state[JUMP_FROM], 1)
        wraps = 0
    elif wraps and whole:
        state[MISSED_WRAPS] += 1
    state[WRAPS_AHEAD], state[PIXEL_JUMPED] = wraps * whole, 0


@kernel
def _move_clock(state: Out[I64], value: int, width: int) -> None:
    """Move the clock by the shortest way. A jump is undone if the next word returns."""
    before, jump_from, jump_width = state[NOW], state[JUMP_FROM], state[JUMP_WIDTH]
    if jump_width and abs(nearest_time(value, jump_from, width) - jump_from) < _RETURN_TICKS:
        before = jump_from
    elif jump_width and before < jump_from:
        state[WENT_BACK_FROM] = max(jump_from, 1)
        before += 1 << jump_width if jump_width < GLOBAL_BITS else 0  # A live run assumes a pause.
    now = state[NOW] = nearest_time(value, before, width)
    state[JUMP_WIDTH], state[JUMP_FROM] = width if abs(now - before) > NEAR_TICKS else 0, before
    state[JUMPED_FAR] |= abs(now - before) >> (width - 2) > 0
    if width == PIXEL_BITS:
        state[PIXEL_JUMPED] |= state[JUMP_WIDTH] > 0
    else:
        _count_missed_wraps(state, now - before)


@kernel
def unwrap(state: Out[I64], value: int, width: int, sparse: bool) -> int:
    """Move the clock to a word's time, and return it. If `sparse`, a long step counts forward."""
    if width > state[WIDTH]:
        _adopt_wider_counter(state, value, width)
    if sparse:
        ahead = state[NOW] + (1 << width - 1) - NEAR_TICKS
        state[NOW], state[JUMP_WIDTH] = nearest_time(value - state[SHIFT], ahead, width), 0
    else:
        _move_clock(state, value - state[SHIFT], width)
    return int(state[NOW])
