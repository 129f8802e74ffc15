"""What the start of a Timepix3 file shows: whether it has chunks, and whether stale words lead it.

Stale words were still in the readout when the timer was reset for the acquisition.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from daqmill.data.kernel import U8, U64
from daqmill.formats.tpx3 import chunks
from daqmill.formats.tpx3.clock import (
    BARE,
    FIRST_STATE,
    GLOBAL_BITS,
    NEAR_TICKS,
    PIXEL_BITS,
    TDC_BITS,
    WENT_BACK_FROM,
)
from daqmill.sources.counter.unwrap import nearest
from daqmill.sources.decoder import Window

# The largest chunk has this size, so a file with chunks has a header within it.
_CHUNK_BYTES = 64 << 10
# The SPIDR library begins a file with this mark and the size of all its headers. Its readers limit
# that size to the second value, which is that of its two headers and a chip's pixel settings.
_SPIDR_MARK, _MAX_SPIDR_HEADER_BYTES = b"SPDR", 66_304
# Bare words have no mark, so this share of them must be of a type that the board is known to send.
_KNOWN_SHARE = 0.75
_OTHER_KINDS = (0x50, 0x5A, 0x5C, 0x5F, 0x71, 0x72)
# After a jump to zero, the proof that time went back is looked for in this much of a file. It is
# the next global time word, which comes within a second.
_PROOF_BYTES = 32 << 20


class FileStart(NamedTuple):
    """How to begin reading a file."""

    bare: bool = False  # whether its words have no chunk headers
    header_bytes: int = 0  # the size of the SPIDR library's header
    stale_stop: int = 0  # the byte at which its stale words end, or 0 if it has none
    stale_signals: frozenset[str] = frozenset()  # "pixels" and "tdc", if they are among those


def _words(data: U8) -> U64:
    return np.frombuffer(data[: min(len(data), _CHUNK_BYTES) & -8].tobytes(), "<u8")


def has_bare_words(head: U8) -> bool:
    """Whether a file that begins with `head` holds Timepix3 words without chunk headers."""
    start = head[:_CHUNK_BYTES].tobytes()
    if start.startswith(_SPIDR_MARK) or b"TPX3" in start or len(start) < 8:
        return start.startswith(_SPIDR_MARK)
    kinds = _words(head) >> np.uint64(56)
    timed = (kinds >> np.uint64(4) == chunks.PIXEL_KIND) | np.isin(kinds, chunks.EDGE_KINDS)
    others = np.isin(kinds, [chunks.GLOBAL_TIME_LOW, chunks.GLOBAL_TIME_HIGH, *_OTHER_KINDS])
    return bool(timed.any() and (timed | others).mean() >= _KNOWN_SHARE)


def look_at_start(window: Window, is_first_file: bool) -> FileStart | None:
    """Look at the first window of a file. Returns None if more bytes must come first.

    Only the first file can have stale words, since the files of a source share one clock.
    """
    data = window.data
    if len(data) < _MAX_SPIDR_HEADER_BYTES + _CHUNK_BYTES and not window.final:
        return None
    start = FileStart(has_bare_words(data))
    if data[:4].tobytes() == _SPIDR_MARK:
        stated = int.from_bytes(data[4:8].tobytes(), "little")
        start = FileStart(True, min(max(stated, 8), _MAX_SPIDR_HEADER_BYTES, len(data)))
    reset = _first_reset(data[start.header_bytes :]) if is_first_file else None
    if reset is None:
        return start
    if _goes_back(data[:_PROOF_BYTES], start):
        return start._replace(stale_stop=start.header_bytes + reset[0], stale_signals=reset[1])
    return start if window.final or len(data) >= _PROOF_BYTES else None


def _times(data: U8) -> Iterator[tuple[int, int, int]]:
    """The byte offset, the raw time and its width, of each of the first words that has a time."""
    low = None
    for place, word in enumerate(_words(data).tolist()):
        kind = word >> 56
        if word & 0xFFFFFFFF == chunks.MAGIC:
            continue
        if kind >> 4 == chunks.PIXEL_KIND:
            yield 8 * place, chunks.pixel_time(word), PIXEL_BITS
        elif kind in chunks.EDGE_KINDS:
            yield 8 * place, chunks.edge_time(word), TDC_BITS
        elif kind == chunks.GLOBAL_TIME_LOW:
            low = 8 * place, word >> 16 & 0xFFFFFFFF
        elif kind == chunks.GLOBAL_TIME_HIGH and low:
            yield low[0], chunks.global_time(word, low[1]), GLOBAL_BITS


def _first_reset(data: U8) -> tuple[int, frozenset[str]] | None:
    """Where the first jump of the time lands, if that is at zero, and the signals before it.

    Pixels that span more than a moment are an acquisition of their own, and not stale.
    """
    latest: dict[int, int] = {}  # by width, the latest time, with the latest of all at the end
    span_ticks = 0
    for at, time, width in _times(data):
        steps = [_step(latest[each], time, min(each, width)) for each in list(latest)[-1:]]
        # A narrower word may have hidden a jump by whole wraps from the global time.
        if width == GLOBAL_BITS and width in latest:
            steps.append(time - latest[width])
        if any(abs(step) > NEAR_TICKS for step in steps):
            if time > NEAR_TICKS or (PIXEL_BITS in latest and span_ticks > NEAR_TICKS):
                return None
            signals = {"pixels": PIXEL_BITS, "tdc": TDC_BITS}
            return at, frozenset(name for name, each in signals.items() if each in latest)
        span_ticks += sum(steps[:1])
        latest.pop(width, None)
        latest[width] = time
    return None


def _step(before: int, after: int, width: int) -> int:
    return nearest(after, before, width) - before


def _goes_back(data: U8, start: FileStart) -> bool:
    """Whether the clock would go back in `data`, which a pause cannot explain."""
    clock, no_chips = np.array(FIRST_STATE, np.int64), np.zeros(256, np.bool_)
    no_rows = np.empty(0, np.int64), np.empty(0, chunks.PIXEL), np.empty(0, chunks.EDGE)
    marks = np.zeros(len(data), np.uint8)
    clock[BARE] = start.bare
    chunks.decode_chunks(data, start.header_bytes, True, False, no_chips, clock, *no_rows, marks)
    return bool(clock[WENT_BACK_FROM])
