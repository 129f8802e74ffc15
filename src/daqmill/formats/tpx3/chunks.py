"""The layout of Timepix3 chunks and their 64-bit words, and the kernel that decodes them.

A chunk has a header of 8 bytes: "TPX3", the chip, a spare byte, and the size of its words. The
SPIDR board's own files have bare words, without chunks.
"""

from typing import Annotated, TypeAlias

import numpy as np
from numpy.typing import NDArray

from daqmill.data.kernel import I64, U8, Bool, Out, jitable, kernel
from daqmill.formats.tpx3.clock import (
    BARE,
    GLOBAL_BITS,
    GLOBAL_CHIP,
    GLOBAL_LOW,
    HAS_EDGES,
    JUMP_WIDTH,
    JUMPED_FAR,
    MISSED_WRAPS,
    NEAR_TICKS,
    NOW,
    PIXEL_BITS,
    SHIFT,
    TDC_BITS,
    WENT_BACK_FROM,
    WIDTH,
    nearest_time,
    unwrap,
)
from daqmill.sources.decoder import word_at

PIXEL = np.dtype([("chip", "u2"), ("x", "u2"), ("y", "u2"), ("tot", "u2")])
EDGE = np.dtype([(name, "u2") for name in ("chip", "input", "rising", "counter", "fine_error")])
Pixels: TypeAlias = Annotated[NDArray[np.void], PIXEL]
Edges: TypeAlias = Annotated[NDArray[np.void], EDGE]

MAGIC = int.from_bytes(b"TPX3", "little")
# The top 4 bits of a word mark a pixel, with a time or in counting mode.
PIXEL_KIND, _COUNTING_PIXEL = 0xB, 0xA
# The top byte marks the other words. Those in this range that are not named here are skipped.
_FIRST_CONTROL, _PAST_CONTROL = 0x40, 0x80
_RISING_1, _FALLING_1, _RISING_2, _FALLING_2 = 0x6F, 0x6A, 0x6E, 0x6B
EDGE_KINDS = (_RISING_1, _FALLING_1, _RISING_2, _FALLING_2)
GLOBAL_TIME_LOW, GLOBAL_TIME_HIGH = 0x44, 0x45
# The TDC counts steps of two ticks, and divides each into fine steps.
_TDC_STEP_PICOSECONDS, _FINE_STEPS = 3125, 12

# These are the marks on bytes that are set aside.
_OUTSIDE, _CUT, _UNKNOWN, _COUNTING = 1, 2, 3, 4
REASONS = {
    _OUTSIDE: "not part of a TPX3 chunk",
    _CUT: "a chunk is cut off before its end",
    _UNKNOWN: "not a Timepix3 word",
    _COUNTING: "pixels in counting mode have no time",
}


@jitable
def pixel_time(word: int) -> int:
    return ((word & 0xFFFF) << 18 | word >> 26 & 0x3FFF0) - (word >> 16 & 15)


@jitable
def edge_time(word: int) -> int:
    return word >> 8 & (1 << TDC_BITS) - 2


@jitable
def global_time(high_word: int, low: int) -> int:
    return (high_word >> 16 & 0xFFFF) << 36 | low << 4


@kernel
def _chunk_end(data: U8, at: int, final: bool) -> int:
    """Where the chunk at `at` ends, which is early if bytes were lost. -1 if more must come
    first."""
    end = at + 8 + (word_at(data, at + 4, False) >> 16)
    if end == len(data) or (end + 4 <= len(data) and word_at(data, end, False) == MAGIC):
        return end
    if end + 4 > len(data) and not final:
        return -1
    for inner in range(at + 8, min(end, len(data) - 3)):
        if word_at(data, inner, False) == MAGIC:
            return inner
    return min(end, len(data))


@kernel
def decode_chunks(
    data: U8,
    first: int,
    final: bool,
    sparse: bool,
    chips: Bool,
    state: Out[I64],
    key: Out[I64],
    pixels: Out[Pixels],
    edges: Out[Edges],
    bad: Out[U8],
) -> tuple[int, int]:
    """Fill whichever of `pixels` and `edges` has room. Returns the numbers of bytes used and of
    rows. Words before the byte `first` are passed over."""
    bare = state[BARE] != 0
    at, count = first if bare else 0, 0
    while at + 8 <= len(data) or (final and at < len(data)):
        if at + 8 > len(data) or (
            not bare and (word_at(data, at, False) != MAGIC or data[at + 6] & 7)
        ):
            bad[at] = _UNKNOWN if bare else _OUTSIDE
            at += 1
            continue
        chip, end, cut = 0, at + 8, False  # A bare word stands for a chunk of its own.
        if not bare:
            chip, end = int(np.int64(data[at + 4])), _chunk_end(data, at, final)
            if end < 0:
                break
            cut = end < at + 8 + (word_at(data, at + 4, False) >> 16)
            at = max(at + 8, min(first, end))
        before, jump_width, garbled = state[NOW], state[JUMP_WIDTH], False
        far, back, missed = state[JUMPED_FAR], state[WENT_BACK_FROM], state[MISSED_WRAPS]
        now, wanted = before, len(pixels) > 0 and chips[chip]
        steady = state[WIDTH] > 0 and not jump_width
        while at + 8 <= end and not (cut and garbled):
            word = word_at(data, at + 4, False) << 32 | word_at(data, at, False)
            kind = word >> 56 & 0xFF
            if kind >> 4 == PIXEL_KIND:
                time = pixel_time(word)
                nearest = nearest_time(time, now, PIXEL_BITS)
                if steady and abs(nearest - now) <= NEAR_TICKS:
                    now = state[NOW] = nearest
                else:
                    now = unwrap(state, time + state[SHIFT], PIXEL_BITS, sparse)
                    steady = not state[JUMP_WIDTH]
                if wanted:
                    key[np.uint64(count)], pixel = now, pixels[np.uint64(count)]
                    pixel["chip"], pixel["tot"] = chip, word >> 20 & 0x3FF
                    pixel["x"] = word >> 52 & 0xFE | word >> 46 & 1
                    pixel["y"] = word >> 45 & 0xFC | word >> 44 & 3
                    count += 1
            elif kind in (_RISING_1, _FALLING_1, _RISING_2, _FALLING_2):
                now, state[HAS_EDGES] = (
                    unwrap(state, edge_time(word), TDC_BITS, sparse),
                    1,
                )
                steady = not state[JUMP_WIDTH]
                if len(edges) and chips[chip]:
                    edge, fine = edges[count], (word >> 5 & 15) - 1
                    edge["chip"], edge["counter"] = chip, word >> 44 & 0xFFF
                    edge["input"] = 1 if kind in (_RISING_1, _FALLING_1) else 2
                    edge["rising"] = kind in (_RISING_1, _RISING_2)
                    edge["fine_error"] = not 0 <= fine < _FINE_STEPS
                    key[count] = now // 2 * _TDC_STEP_PICOSECONDS
                    if 0 <= fine < _FINE_STEPS:
                        key[count] += fine * _TDC_STEP_PICOSECONDS // _FINE_STEPS
                    count += 1
            elif kind == GLOBAL_TIME_LOW:
                state[GLOBAL_LOW], state[GLOBAL_CHIP] = word >> 16 & 0xFFFFFFFF, chip
            elif kind == GLOBAL_TIME_HIGH and chip == state[GLOBAL_CHIP]:
                time = global_time(word, state[GLOBAL_LOW])
                now, state[GLOBAL_CHIP] = unwrap(state, time, GLOBAL_BITS, False), -1
                steady = not state[JUMP_WIDTH]
            elif not _FIRST_CONTROL <= kind < _PAST_CONTROL:
                bad[at : at + 8], garbled = (
                    _COUNTING if kind >> 4 == _COUNTING_PIXEL else _UNKNOWN,
                    True,
                )
            at += 8
        if cut:
            bad[min(at, end - 1) : end] = _CUT
        # Some of the words in a garbled chunk pass for times, and must not move the clock.
        if garbled and before and abs(now - before) > NEAR_TICKS:
            state[NOW] = before
        if garbled or cut:
            state[JUMP_WIDTH], state[JUMPED_FAR], state[WENT_BACK_FROM] = 0, far, back
            state[MISSED_WRAPS] = missed
        at = end
    return at, count
