"""The LZO codecs of PRDF buffers: 1X in both directions, 1C and 2A for reading.

No permissively licensed library has 1C and 2A, or stops unpacking at a given size. Each unpacker
returns how much of `out` it filled, and whether the stream came to its proper end.
"""

import numpy as np

from daqmill.data.kernel import U8, Out, inline, kernel
from daqmill.sources.decoder import copy_bytes, word_at

# The packer finds earlier words through a hash table of 64 KiB, which stays in the CPU's cache.
_HASH_BITS, _HASH_FACTOR = 14, 0x1E35A7BD
# The three kinds of 1X match reach back this far.
_NEAR_BYTES, _MIDDLE_BYTES, _FAR_BYTES = 0x800, 0x4000, 0xBFFF


@inline
def _byte(data: U8, at: int) -> int:
    """The byte at `at`. Past the end it is 1, which ends any count, so the caller sees the
    overrun."""
    return int(np.int64(data[np.uint64(at)])) if at < len(data) else 1


@kernel
def _read_count(data: U8, at: int, short: int, most: int) -> tuple[int, int]:
    """A count and the place after it. If `short` is 0, the bytes at `at` are added to `most`."""
    if short:
        return short, at
    while not _byte(data, at):
        most, at = most + 255, at + 1
    return most + _byte(data, at), at + 1


@kernel
def _copy_literals(data: U8, at: int, count: int, out: Out[U8], filled: int) -> tuple[int, int]:
    """Copy up to `count` bytes. If fewer are there or fit, the place returned lies past the
    data."""
    fit = max(min(count, len(data) - at, len(out) - filled), 0)
    copy_bytes(data, at, at + fit, out, filled)
    return at + count if fit == count else len(data) + 1, filled + fit


@kernel
def _copy_match(out: Out[U8], filled: int, distance: int, length: int) -> bool:
    """Repeat `length` bytes from `distance` back. Returns False if that lies outside `out`."""
    if not 0 < distance <= filled or filled + length > len(out):
        return False
    for i in range(filled, filled + length):
        out[np.uint64(i)] = out[np.uint64(i - distance)]
    return True


@kernel
def unpack_1x(data: U8, out: Out[U8]) -> tuple[int, bool]:
    at = filled = run = 0  # The literals just before decide what a code below 16 means.
    if _byte(data, 0) > 17:
        run = _byte(data, 0) - 17
        at, filled = _copy_literals(data, 1, run, out, 0)
    while at < len(data):
        code, at = _byte(data, at), at + 1
        if code < 16 and not run:
            run, at = _read_count(data, at, code, 15)
            run += 3
        else:
            if code < 16:
                distance = 1 + (code >> 2) + (_byte(data, at) << 2) + _NEAR_BYTES * (run > 3)
                length, run, at = 2 + (run > 3), code & 3, at + 1
            elif code >= 64:
                distance = 1 + (code >> 2 & 7) + (_byte(data, at) << 3)
                length, run, at = 1 + (code >> 5), code & 3, at + 1
            else:
                most = 31 if code >= 32 else 7
                length, at = _read_count(data, at, code & most, most)
                both = _byte(data, at) | _byte(data, at + 1) << 8
                distance = (both >> 2) + (1 if code >= 32 else _MIDDLE_BYTES + ((code & 8) << 11))
                length, run, at = length + 2, both & 3, at + 2
                if code < 32 and distance == _MIDDLE_BYTES:
                    return filled, at == len(data)
            if at > len(data) or not _copy_match(out, filled, distance, length):
                break
            filled += length
        at, filled = _copy_literals(data, at, run, out, filled)
    return filled, False


@kernel
def unpack_1c(data: U8, out: Out[U8]) -> tuple[int, bool]:
    at = filled = 0
    after_literals = False
    while at < len(data):
        code, at = _byte(data, at), at + 1
        if code < 32 and not after_literals:
            run = code
            if not code:
                run, at = 32 + _byte(data, at), at + 1
            after_literals = run < 280
            run = run if run <= 280 else 256 << (run - 280)
        else:
            if 32 <= code < 64:
                length, at = _read_count(data, at, code & 31, 31)
                distance = (_byte(data, at) & 63) + (_byte(data, at + 1) << 6)
                length, run, at = length + 3, _byte(data, at) >> 6, at + 2
                if not distance:
                    return filled, at == len(data)
            else:
                distance, at = 1 + (code & 31) + (_byte(data, at) << 5), at + 1
                length, run = (3, 1) if code < 32 else (1 + (code >> 5), 0)
            if at > len(data) or not _copy_match(out, filled, distance, length):
                break
            filled, after_literals = filled + length, run > 0
        at, filled = _copy_literals(data, at, run, out, filled)
    return filled, False


@kernel
def _take_bits(data: U8, at: int, held: int, count: int) -> tuple[int, int, int]:
    """Take `count` bits from `held`, which has a 1 above its last. Returns them, `at`, `held`."""
    value = 0
    for bit in range(count):
        if held == 1:
            held, at = 256 | _byte(data, at), at + 1
        value, held = value | (held & 1) << bit, held >> 1
    return value, at, held


@kernel
def unpack_2a(data: U8, out: Out[U8]) -> tuple[int, bool]:
    at, filled, held = 0, 0, 1
    while at < len(data):
        is_match, at, held = _take_bits(data, at, held, 1)
        if not is_match:
            at, filled = _copy_literals(data, at, 1, out, filled)
            continue
        is_long, at, held = _take_bits(data, at, held, 1)
        if is_long:
            code = _byte(data, at)
            distance = code & 31 | _byte(data, at + 1) << 5
            length, at = _read_count(data, at + 2, code >> 5, 7)
            if not distance:
                return filled, at == len(data)
        else:
            length, at, held = _take_bits(data, at, held, 2)
            distance, at = 1 + _byte(data, at), at + 1
        if at > len(data) or not _copy_match(out, filled, distance, length + 2):
            break
        filled += length + 2
    return filled, False


@kernel
def _put_count(out: Out[U8], at: int, code: int, count: int, most: int) -> int:
    out[at] = code | (count if count <= most else 0)
    if count > most:
        zeros = (count - most - 1) // 255
        out[at + 1 : at + 1 + zeros] = 0
        at += 1 + zeros
        out[at] = count - most - 255 * zeros
    return at + 1


@kernel
def _put_literals(data: U8, start: int, stop: int, out: Out[U8], at: int) -> int:
    count = stop - start
    if count > 3:
        at = _put_count(out, at, 0, count - 3, 15)
    elif at:
        out[at - 2] |= count  # Every match leaves these two bits free.
    elif count:
        out[0], at = 17 + count, 1
    copy_bytes(data, start, stop, out, at)
    return at + count


@kernel
def _pack_1x(data: U8, out: Out[U8]) -> int:
    seen = np.zeros(1 << _HASH_BITS, np.int32)
    at, done, filled = 1, 0, 0
    while at + 4 <= len(data):
        word = word_at(data, at, False)
        slot = np.uint64((word * _HASH_FACTOR & 0xFFFFFFFF) >> (32 - _HASH_BITS))
        distance, seen[slot] = at - seen[slot], at
        if distance > _FAR_BYTES or word_at(data, at - distance, False) != word:
            at += 1 + ((at - done) >> 5)  # The steps grow where the data do not compress.
            continue
        end = at + 4
        while end < len(data) and data[np.uint64(end)] == data[np.uint64(end - distance)]:
            end += 1
        filled, length = _put_literals(data, done, at, out, filled), end - at
        if length <= 8 and distance <= _NEAR_BYTES:
            out[filled] = (length - 1) << 5 | (distance - 1 & 7) << 2
            out[filled + 1] = distance - 1 >> 3
        else:
            if distance <= _MIDDLE_BYTES:
                filled, distance = _put_count(out, filled, 32, length - 2, 31), distance - 1
            else:
                distance -= _MIDDLE_BYTES
                filled = _put_count(out, filled, 16 | distance >> 11 & 8, length - 2, 7)
            out[filled], out[filled + 1] = distance << 2 & 0xFF, distance >> 6 & 0xFF
        filled, at, done = filled + 2, end, end
    filled = _put_literals(data, done, len(data), out, filled)
    out[filled], out[filled + 1], out[filled + 2] = 17, 0, 0
    return filled + 3


def pack_1x(data: U8) -> U8:
    """Compress `data` as LZO1X."""
    out = np.empty(len(data) + len(data) // 16 + 64, np.uint8)
    return out[: _pack_1x(data, out)]
