"""Timepix3 raw files, as ASI's Serval and the SPIDR board write them: pixel hits or TDC edges."""

from fractions import Fraction
from typing import Annotated, Any, ClassVar, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from daqmill.data.kernel import I64, U8, Bool, Out, inline, kernel
from daqmill.errors import RunError
from daqmill.rows import Rows
from daqmill.section import AnyCase, Listed
from daqmill.sources.decoder import Decoded, Flaw, Window, runs, word_at
from daqmill.sources.encoded import EncodedSource
from daqmill.units import SECOND

PIXEL = np.dtype([("chip", "u2"), ("x", "u2"), ("y", "u2"), ("tot", "u2")])
EDGE = np.dtype([(name, "u2") for name in ("chip", "input", "rising", "counter", "fine_error")])
Pixels: TypeAlias = Annotated[NDArray[np.void], PIXEL]
Edges: TypeAlias = Annotated[NDArray[np.void], EDGE]

_MAGIC = int.from_bytes(b"TPX3", "little")
_TICK = Fraction(3125, 2)  # picoseconds
_PIXEL_BITS, _TDC_BITS, _GLOBAL_BITS = 34, 36, 52  # where each kind of time wraps, in ticks
_NEAR = 2**30  # ticks, 1.7 s: global time words come once a second, if they are switched on
_CLOSE = 2**26  # ticks, 0.1 s

# The state: the time of the latest word, the widest kind of time seen, what is taken off every
# time, the first half of a global time and its chip, and whether there have been TDC edges.
_NOW, _WIDTH, _SHIFT, _LOW, _LOW_CHIP, _HAS_EDGES = range(6)
# The width of the latest word if the clock leapt at it, and from where; whether it has leapt by
# over a quarter of a turn, and from where it has gone back.
_LEAP, _LEFT, _FAR, _BACK = range(6, 10)
_FIRST_STATE = (0, 0, 0, 0, -1, 0, 0, 0, 0, 0)

_OUTSIDE, _CUT, _UNKNOWN, _COUNTING = 1, 2, 3, 4
_REASONS = {
    _OUTSIDE: "not part of a TPX3 chunk",
    _CUT: "a chunk is cut off before its end",
    _UNKNOWN: "not a Timepix3 word",
    _COUNTING: "pixels in counting mode have no time",
}
_UNREAD_EDGES = (
    'its data also has TDC edges; set signal = "pixels", and to have the edges too, read it in '
    'another source with signal = "tdc"'
)
_LOST_TURNS = (
    "its words lie seconds apart, so times may be wrong by multiples of 26.8 s; "
    "switch on the global time words"
)
_WENT_BACK = (
    "its time goes back at {:.1f} s. Read acquisitions that each start from zero in separate runs. "
    "For pauses of under 25 s, set sparse = true; longer ones need the global time words"
)


@inline
def _nearest(value: int, now: int, width: int) -> int:
    return now + (((value - now) << (64 - width)) >> (64 - width))


@kernel
def _widen(state: Out[I64], value: int, width: int) -> None:
    """The first time of a wider kind tells in which turn of the narrower counter the file began.

    If that was not the first turn, earlier rows cannot be moved any more, so later ones follow.
    """
    now, known = state[_NOW], state[_WIDTH]
    nearest = _nearest(value - state[_SHIFT], now, known) if known else 0
    if known and abs(nearest - now) < _NEAR:
        state[_SHIFT] = value - nearest
    else:
        state[_NOW] = value - state[_SHIFT]
    state[_WIDTH] = width


@kernel
def _move(state: Out[I64], value: int, width: int) -> None:
    """Move the clock by the shortest way. A leap is undone if the next word returns."""
    before, left, leap = state[_NOW], state[_LEFT], state[_LEAP]
    if leap and abs(_nearest(value, left, width) - left) < _CLOSE:
        before = left
    elif leap and before < left:
        state[_BACK] = max(left, 1)
        before += 1 << leap if leap < _GLOBAL_BITS else 0  # a live run takes it for a pause
    now = state[_NOW] = _nearest(value, before, width)
    state[_LEAP], state[_LEFT] = width if abs(now - before) > _NEAR else 0, before
    state[_FAR] |= abs(now - before) >> (width - 2) > 0


@kernel
def _follow(state: Out[I64], value: int, width: int, sparse: bool) -> int:
    if width > state[_WIDTH]:
        _widen(state, value, width)
    if sparse:
        ahead = state[_NOW] + (1 << width - 1) - _NEAR
        state[_NOW], state[_LEAP] = _nearest(value - state[_SHIFT], ahead, width), 0
    else:
        _move(state, value - state[_SHIFT], width)
    return int(state[_NOW])


@kernel
def _chunk_end(data: U8, at: int, final: bool) -> int:
    """Where the chunk at `at` ends, which is early if bytes were lost; -1 if more must come."""
    end = at + 8 + (word_at(data, at + 4, False) >> 16)
    if end == len(data) or (end + 4 <= len(data) and word_at(data, end, False) == _MAGIC):
        return end
    if end + 4 > len(data) and not final:
        return -1
    for inner in range(at + 8, min(end, len(data) - 3)):
        if word_at(data, inner, False) == _MAGIC:
            return inner
    return min(end, len(data))


@kernel
def _decode(
    data: U8,
    final: bool,
    sparse: bool,
    chips: Bool,
    state: Out[I64],
    key: Out[I64],
    pixels: Out[Pixels],
    edges: Out[Edges],
    bad: Out[U8],
) -> tuple[int, int]:
    """Fill whichever of `pixels` and `edges` has room. Returns the bytes used, and the rows."""
    at = count = 0
    while at + 8 <= len(data) or (final and at < len(data)):
        if at + 8 > len(data) or word_at(data, at, False) != _MAGIC or data[at + 6] & 7:
            bad[at] = _OUTSIDE
            at += 1
            continue
        chip, end = np.int64(data[at + 4]), _chunk_end(data, at, final)
        if end < 0:
            break
        cut = end < at + 8 + (word_at(data, at + 4, False) >> 16)
        before, leap, odd = state[_NOW], state[_LEAP], False
        far, back = state[_FAR], state[_BACK]
        now, wanted = before, len(pixels) > 0 and chips[chip]
        steady = state[_WIDTH] > 0 and not leap
        at += 8
        while at + 8 <= end and not (cut and odd):
            word = word_at(data, at + 4, False) << 32 | word_at(data, at, False)
            kind = word >> 56 & 0xFF
            if kind >> 4 == 0xB:
                time = ((word & 0xFFFF) << 18 | word >> 26 & 0x3FFF0) - (word >> 16 & 15)
                nearest = _nearest(time, now, _PIXEL_BITS)
                if steady and abs(nearest - now) <= _NEAR:
                    now = state[_NOW] = nearest
                else:
                    now = _follow(state, time + state[_SHIFT], _PIXEL_BITS, sparse)
                    steady = not state[_LEAP]
                if wanted:
                    key[np.uint64(count)], pixel = now, pixels[np.uint64(count)]
                    pixel["chip"], pixel["tot"] = chip, word >> 20 & 0x3FF
                    pixel["x"] = word >> 52 & 0xFE | word >> 46 & 1
                    pixel["y"] = word >> 45 & 0xFC | word >> 44 & 3
                    count += 1
            elif kind == 0x6F or kind == 0x6A or kind == 0x6E or kind == 0x6B:
                now, state[_HAS_EDGES] = _follow(state, word >> 8 & 2**36 - 2, _TDC_BITS, sparse), 1
                steady = not state[_LEAP]
                if len(edges) and chips[chip]:
                    edge, fine = edges[count], (word >> 5 & 15) - 1
                    edge["chip"], edge["counter"] = chip, word >> 44 & 0xFFF
                    edge["input"] = 1 if kind == 0x6F or kind == 0x6A else 2
                    edge["rising"], edge["fine_error"] = kind >= 0x6E, not 0 <= fine < 12
                    key[count] = now // 2 * 3125 + (fine * 3125 // 12 if 0 <= fine < 12 else 0)
                    count += 1
            elif kind == 0x44:
                state[_LOW], state[_LOW_CHIP] = word >> 16 & 0xFFFFFFFF, chip
            elif kind == 0x45 and chip == state[_LOW_CHIP]:
                time = (word >> 16 & 0xFFFF) << 36 | state[_LOW] << 4
                now, state[_LOW_CHIP] = _follow(state, time, _GLOBAL_BITS, False), -1
                steady = not state[_LEAP]
            elif not 0x40 <= kind < 0x80:
                bad[at : at + 8], odd = _COUNTING if kind >> 4 == 0xA else _UNKNOWN, True
            at += 8
        if cut:
            bad[min(at, end - 1) : end] = _CUT
        # Some of the words in a garbled chunk pass for times, and must not turn the clock.
        if odd and before and abs(now - before) > _NEAR:
            state[_NOW] = before
        if odd or cut:
            state[_LEAP], state[_FAR], state[_BACK] = 0, far, back
        at = end
    return at, count


class Tpx3Source(EncodedSource):
    """Timepix3 raw data, as ASI's Serval and the SPIDR board write it."""

    signal: Annotated[Literal["pixels", "tdc"], AnyCase] = "pixels"
    """Which words become rows. To have both, name the file in two sources."""
    chips: Annotated[tuple[Annotated[int, Field(ge=0, le=255)], ...], Listed] | None = Field(
        None, min_length=1
    )
    """The chips to read; all by default. Each chip of a quad repeats every TDC edge."""
    sparse: bool = False
    """Without global time words: vouch that pixels are always under 25 s apart, or edges 105 s."""

    only_by: ClassVar[str] = "time"

    def set_defaults(self) -> None:
        if self.signal == "pixels":
            self.default(tick=_TICK)

    @model_validator(mode="after")
    def _edges_have_their_unit(self) -> Self:
        if self.signal == "tdc" and self.model_fields_set & {"tick", "bits"}:
            raise ValueError("TDC edges are read in picoseconds; remove `tick` and `bits`")
        return self

    @model_validator(mode="after")
    def _drops_no_edges_unasked(self) -> Self:
        if self.live and "signal" not in self.model_fields_set:
            raise ValueError('signal: is missing; a live source keeps only "pixels" or only "tdc"')
        return self

    @property
    def collection_name(self) -> str:
        return self.collection or ("hits" if self.signal == "pixels" else "edges")

    def recognise(self, head: Window, state: Any) -> Any:
        if b"TPX3" not in head.data.tobytes():
            raise ValueError("not a Timepix3 raw file: it starts with no TPX3 chunk")
        return state

    def empty(self, state: Any) -> Rows:
        return Rows(np.empty(0, np.int64), np.empty(0, PIXEL if self.signal == "pixels" else EDGE))

    def decode(self, window: Window, state: Any) -> Decoded:
        data, clock = window.data, np.array(state or _FIRST_STATE, np.int64)
        room, tdc = len(data) // 8, self.signal == "tdc"
        key, bad = np.empty(room, np.int64), np.zeros(len(data), np.uint8)
        pixels, edges = np.empty(0 if tdc else room, PIXEL), np.empty(room if tdc else 0, EDGE)
        chips = np.zeros(256, np.bool_)
        chips[list(self.chips) if self.chips else slice(None)] = True
        used, count = _decode(
            data, window.final, self.sparse, chips, clock, key, pixels, edges, bad
        )
        if clock[_BACK] and not self.live:
            seconds = float(int(clock[_BACK]) * _TICK / SECOND)
            raise RunError(f"{self.url}: {_WENT_BACK.format(seconds)}")
        risen = clock > (state or _FIRST_STATE)
        unread = bool(risen[_HAS_EDGES]) and "signal" not in self.model_fields_set
        notes = (_UNREAD_EDGES,) * unread + (_LOST_TURNS,) * bool(risen[_FAR])
        gaps = (_LOST_TURNS,) * bool(risen[_BACK])
        rows = Rows(key[:count], (edges if tdc else pixels)[:count])
        if count < 0.9 * room:
            rows = Rows(rows.key.copy(), rows.data.copy())
        marked = runs(bad > 0) if bad.view(np.bool_).any() else []
        flaws = tuple(Flaw(start, stop, _REASONS[bad[start]]) for start, stop in marked)
        return Decoded(rows, used, clock.tolist(), flaws, notes=notes, gaps=gaps)
