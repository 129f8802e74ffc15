"""What a transport may rely on from a format: a pure function from bytes to rows."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from daqmill.data.kernel import I64, U8, U32, Bool, Out, kernel
from daqmill.rows import MAX_FRAGMENT_BYTES, Rows
from daqmill.sources.source import Damage

# A window is not grown beyond this. It leaves room for the framing of the largest fragment.
MAX_WINDOW_BYTES = 2 * MAX_FRAGMENT_BYTES


@dataclass(frozen=True)
class Window:
    """The next bytes of a file or connection. They never change, so rows may refer to them."""

    data: U8
    offset: int  # of `data[0]`; 0 at the start of each file or connection
    final: bool  # this file or connection has no more


@dataclass(frozen=True)
class Datagrams:
    """Whole datagrams, end to end: number `i` is `data[bounds[i]:bounds[i + 1]]`."""

    data: U8
    bounds: I64


class Flaw(NamedTuple):
    """`data[start:stop]` could not be read."""

    start: int
    stop: int
    reason: str
    raw: bytes | None = None  # what to set aside, if not just those bytes


@dataclass(frozen=True)
class Decoded:
    """What a decoder made of a window.

    The next window starts `used` bytes further on. With `used = 0` the rest is ignored and the
    same bytes come again with more behind them; if there are no more, they are set aside as cut
    off. Datagrams are always used up.
    """

    rows: Rows
    used: int
    state: Any = None  # JSON, and small
    flaws: tuple[Flaw, ...] = ()
    lost: int = 0  # buffers or datagrams that their numbering shows to be missing
    notes: tuple[str, ...] = ()  # warnings for the summary
    resets: tuple[int, ...] = ()  # the rows before which the front end has reset its counter
    gaps: tuple[str, ...] = ()  # of a live stream: losses of unknown size


class Decoder(Protocol):
    """`state` is None at first, then what the last call returned, also across files."""

    def empty(self, state: Any) -> Rows: ...

    def decode(self, window: Window, state: Any) -> Decoded: ...

    def decode_datagrams(self, datagrams: Datagrams, state: Any) -> Decoded: ...


def step(decoder: Decoder, window: Window, state: Any) -> Decoded | None:
    """Decode some of a window that is not empty, or return None if it has to grow first."""
    decoded = decoder.decode(window, state)
    size = len(window.data)
    if decoded.used:
        return decoded
    if not window.final and size < MAX_WINDOW_BYTES:
        return None
    reason = "cut off before its end" if window.final else "no end within the size limit"
    return Decoded(decoder.empty(state), size, state, (Flaw(0, size, reason),))


def damage_of(decoded: Decoded, data: U8, where: str, offset: int) -> tuple[Damage, ...]:
    """The flaws in `data`, which lies at `offset` of the file or connection `where`."""
    return tuple(
        Damage(f"{where}, byte {offset + start}: {reason}", raw or data[start:stop].tobytes())
        for start, stop, reason, raw in decoded.flaws
    )


def flaws_of(bad: U8, reason: str) -> tuple[Flaw, ...]:
    """One flaw for each run of bytes that a kernel has marked with 1."""
    return tuple(Flaw(start, stop, reason) for start, stop in runs(bad.view(np.bool_)))


def distinct(values: U32) -> list[int]:
    """Each value once. They seldom change, so only those that do are sorted."""
    changes = values[1:][values[1:] != values[:-1]]
    return list(np.unique(np.append(values[:1], changes)).tolist())


def runs(marked: Bool) -> list[list[int]]:
    """The start and stop of each run of true values."""
    if not marked.any():
        return []
    edges = np.flatnonzero(np.diff(marked, prepend=False, append=False))
    return list(edges.reshape(-1, 2).tolist())


@kernel
def copy_bytes(source: U8, start: int, stop: int, target: Out[U8], at: int) -> None:
    """For kernels: `target[at:]` gets `source[start:stop]`."""
    for i in range(stop - start):
        target[np.uint64(at + i)] = source[np.uint64(start + i)]


@kernel
def word_at(data: U8, at: int, big: bool) -> int:
    """For kernels: the u32 at any byte, little-endian unless `big`."""
    a, b = np.uint32(data[np.uint64(at)]), np.uint32(data[np.uint64(at + 1)])
    c, d = np.uint32(data[np.uint64(at + 2)]), np.uint32(data[np.uint64(at + 3)])
    return int(np.int64(a << 24 | b << 16 | c << 8 | d if big else d << 24 | c << 16 | b << 8 | a))


@kernel
def _join(data: U8, starts: I64, stops: I64, out: Out[U8]) -> None:
    at = 0
    for i in range(len(starts)):
        copy_bytes(data, starts[i], stops[i], out, at)
        at += stops[i] - starts[i]


def joined(data: U8, starts: I64, stops: I64) -> U8:
    """The pieces `data[starts[i]:stops[i]]`, end to end. They must lie within `data`."""
    out = np.empty((stops - starts).sum(), np.uint8)
    _join(data, np.ascontiguousarray(starts), np.ascontiguousarray(stops), out)
    return out
