"""The buffers of a PRDF file, plain or compressed."""

import bz2
import re
import struct
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from daqmill.data.kernel import U8, U32
from daqmill.formats.prdf.events import RUN_NUMBER_WORD
from daqmill.sources.decoder import MAX_WINDOW_BYTES

# A buffer is a header, events and an end mark, padded to whole blocks.
BLOCK_BYTES = 8192
HEADER_BYTES = 16
END_BYTES = 8
# A buffer must fit into one window of the decoder, with the padding before and after it.
MAX_BUFFER_BYTES = MAX_WINDOW_BYTES - 2 * BLOCK_BYTES

# The second word of a buffer is a marker, which gives its variant or its compression.
PHENIX, ONCS = 0xFFFFFFC0, 0xFFFFC0C0
ZLIB, BZIP2, LZO1X, LZO1C, LZO2A = 0xFFFFFAFE, 0xFFFFBEFA, 0xFFFFBBFE, 0xFFFFBCFE, 0xFFFFBDFD
COMPRESSIONS = {"zlib": ZLIB, "lzo": LZO1X, "bzip2": BZIP2}

_WORDS = {False: struct.Struct("<4I"), True: struct.Struct(">4I")}
_END = {False: struct.pack("<2I", 2, 0), True: struct.pack(">2I", 2, 0)}
_MARKERS = {
    struct.pack(">I" if big else "<I", marker): big
    for marker in (PHENIX, ONCS, ZLIB, BZIP2, LZO1X, LZO1C, LZO2A)
    for big in (False, True)
}
# This finds every marker. It is a lookahead because markers may overlap.
MARKER = re.compile(b"(?=%b)" % b"|".join(map(re.escape, _MARKERS)))


class BufferHeader(NamedTuple):
    """The header of a buffer."""

    size: int  # the bytes in the file, without the padding
    marker: int
    big: bool  # whether the header is big-endian
    unpacked: int  # the bytes after decompression

    @property
    def plain(self) -> bool:
        """Whether the buffer is not compressed."""
        return self.marker in (PHENIX, ONCS)

    @property
    def oversized(self) -> bool:
        return max(self.size, self.unpacked) > MAX_BUFFER_BYTES


def header_at(data: U8, at: int) -> BufferHeader | None:
    """The buffer header at byte `at`, or None if there is none."""
    big = _MARKERS.get(data[at + 4 : at + 8].tobytes())
    if big is None or at + HEADER_BYTES > len(data):
        return None
    size, marker, _, unpacked = _WORDS[big].unpack_from(data.data, at)
    return BufferHeader(size, marker, big, size if marker in (PHENIX, ONCS) else unpacked)


def open_buffer(data: U8, at: int, header: BufferHeader) -> tuple[U8, bool] | None:
    """The buffer at `at`, decompressed if need be, and whether it is big-endian.

    Returns None unless the buffer is whole and ends with its end mark.
    """
    if header.oversized or not HEADER_BYTES < header.size <= len(data) - at:
        return None
    buffer, inner = data[at : at + header.size], header
    if not header.plain:
        buffer, whole = unpack(buffer, header)
        found = header_at(buffer, 0)
        if not (whole and found and found.plain and found.size == len(buffer)):
            return None
        inner = found
    ended = inner.size >= HEADER_BYTES + END_BYTES and buffer[-END_BYTES:].data == _END[inner.big]
    return (buffer, inner.big) if ended else None


def unpack(buffer: U8, header: BufferHeader) -> tuple[U8, bool]:
    """As much of a compressed buffer as unpacks, up to its stated size, and whether that is all."""
    stream = buffer[HEADER_BYTES:]
    if header.marker in (ZLIB, BZIP2):
        codec = zlib.decompressobj() if header.marker == ZLIB else bz2.BZ2Decompressor()
        try:
            plain = codec.decompress(stream.data, header.unpacked + 1)
        except (zlib.error, OSError):
            plain = b""
        return np.frombuffer(plain, np.uint8), codec.eof
    from daqmill.formats.prdf import lzo  # Its kernels are loaded only if they are needed.

    unpacker = {LZO1X: lzo.unpack_1x, LZO1C: lzo.unpack_1c, LZO2A: lzo.unpack_2a}[header.marker]
    out = np.empty(header.unpacked, np.uint8)
    filled, whole = unpacker(stream, out)
    return out[:filled], whole


def pack(events: U32, count: int, marker: int, compression: str | None) -> Sequence[Any]:
    """The pieces of a buffer of `count` events, with its padding."""
    size, words = HEADER_BYTES + events.nbytes + END_BYTES, _WORDS[False]
    pieces: list[Any] = [
        words.pack(size, marker, count, int(events[RUN_NUMBER_WORD])),
        events,
        _END[False],
    ]
    if compression:
        stream = _compress(b"".join(pieces), compression)
        unpacked, size = size, HEADER_BYTES + len(stream)
        pieces = [words.pack(size, COMPRESSIONS[compression], count, unpacked), stream]
    return [*pieces, bytes(-size % BLOCK_BYTES)]


def _compress(plain: bytes, compression: str) -> bytes | U8:
    if compression == "lzo":
        from daqmill.formats.prdf.lzo import pack_1x

        return pack_1x(np.frombuffer(plain, np.uint8))
    return zlib.compress(plain, 1) if compression == "zlib" else bz2.compress(plain)
