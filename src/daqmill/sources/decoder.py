"""The contract between transports and formats: a decoder is a pure function from bytes to rows."""

from dataclasses import dataclass, replace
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
    offset: int  # the place of `data[0]`, counted from the start of its file or connection
    final: bool  # no more bytes follow in this file or connection


@dataclass(frozen=True)
class Datagrams:
    """Whole datagrams, end to end: number `i` is `data[bounds[i]:bounds[i + 1]]`."""

    data: U8
    bounds: I64


class Flaw(NamedTuple):
    """A range of bytes, `data[start:stop]`, that a decoder could not read."""

    start: int
    stop: int
    reason: str
    raw: bytes | None = None  # the bytes to set aside, if they differ from that range


@dataclass(frozen=True)
class Decoded:
    """What a decoder made of a window.

    The next window starts `used` bytes further on. With `used = 0` all other fields are ignored,
    and the decoder gets the same bytes again with more behind them. If no more follow, the bytes
    are set aside as cut off. Datagrams always count as used.
    """

    rows: Rows
    used: int
    state: Any = None  # a small JSON value, which the next call gets
    flaws: tuple[Flaw, ...] = ()
    lost: int = 0  # how many buffers or datagrams are missing, according to their numbering
    notes: tuple[str, ...] = ()  # warnings for the summary
    resets: tuple[int, ...] = ()  # the rows before which the front end has reset its counter
    gaps: tuple[str, ...] = ()  # descriptions of losses of unknown size


class Decoder(Protocol):
    """A format, as a transport sees it. `EncodedSource` describes the methods.

    `state` is None at first, and then what the last call returned, also across files.
    """

    def empty(self, state: Any) -> Rows: ...

    def decode(self, window: Window, state: Any) -> Decoded: ...

    def decode_datagrams(self, datagrams: Datagrams, state: Any) -> Decoded: ...

    def stated_bytes(self, data: U8) -> int: ...


def over_the_limit(decoder: Decoder, data: U8) -> str | None:
    """The reason for setting aside the record at the start of `data`, if it is too large."""
    if (size := decoder.stated_bytes(data)) <= MAX_FRAGMENT_BYTES:
        return None
    return (
        f"a record states a size of {size:,} bytes, which is over the limit of "
        f"{MAX_FRAGMENT_BYTES >> 20} MiB for a fragment"
    )


def decode_window(decoder: Decoder, window: Window, state: Any) -> Decoded | None:
    """Decode the start of a window that is not empty. Returns None if more bytes are needed."""
    decoded = decoder.decode(window, state)
    size = len(window.data)
    if decoded.used:
        flaws = (
            flaw._replace(reason=over_the_limit(decoder, window.data[flaw.start :]) or flaw.reason)
            for flaw in decoded.flaws
        )
        return replace(decoded, flaws=tuple(flaws)) if decoded.flaws else decoded
    if not window.final and size < MAX_WINDOW_BYTES:
        return None
    reason = "cut off before its end" if window.final else "no end within the size limit"
    return Decoded(decoder.empty(state), size, state, (Flaw(0, size, reason),))


def damage_of(decoded: Decoded, data: U8, where: str, offset: int) -> tuple[Damage, ...]:
    """The flaws as damage to set aside. `data` lies at `offset` in the file or stream `where`."""
    return tuple(
        Damage(f"{where}, byte {offset + start}: {reason}", raw or data[start:stop].tobytes())
        for start, stop, reason, raw in decoded.flaws
    )


def flaws_of(bad: U8, reason: str) -> tuple[Flaw, ...]:
    """One flaw for each stretch of bytes that a kernel has marked with 1."""
    return tuple(Flaw(start, stop, reason) for start, stop in runs(bad.view(np.bool_)))


def distinct(values: U32) -> list[int]:
    """The distinct values. Neighbours are usually equal, so only the changes are sorted."""
    changes = values[1:][values[1:] != values[:-1]]
    return list(np.unique(np.append(values[:1], changes)).tolist())


def runs(marked: Bool) -> list[list[int]]:
    """The start and stop of each stretch of true values."""
    if not marked.any():
        return []
    edges = np.flatnonzero(np.diff(marked, prepend=False, append=False))
    return list(edges.reshape(-1, 2).tolist())


@kernel
def copy_bytes(source: U8, start: int, stop: int, target: Out[U8], at: int) -> None:
    """Copy `source[start:stop]` to `target[at:]`. This is for use in kernels."""
    for i in range(stop - start):
        target[np.uint64(at + i)] = source[np.uint64(start + i)]


@kernel
def word_at(data: U8, at: int, big: bool) -> int:
    """The 32-bit word at any byte, little-endian unless `big`. This is for use in kernels."""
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
