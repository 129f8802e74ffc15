"""Thrift's compact protocol, in which Parquet stores its metadata.

No schema is needed: a struct is a dict from each field's number to its type and its value. A list
is its items' type and the items. Fields that daqmill does not know are thus kept as they are.
"""

from io import BytesIO
from typing import Any, TypeAlias

TRUE, FALSE, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST, SET, MAP, STRUCT = range(1, 13)
Struct: TypeAlias = dict[int, tuple[int, Any]]

# A boolean field is stored in its type, but a boolean in a list takes a byte.
_FIXED_BYTES = {TRUE: 1, FALSE: 1, BYTE: 1, DOUBLE: 8}
# A list's size, or the step from one field's number to the next, is stored in 4 bits if it fits.
_NIBBLE = 15


def decode(data: Any) -> Struct:
    """Return the struct at the start of a buffer."""
    struct: Struct = _read(BytesIO(data), STRUCT)
    return struct


def encode(struct: Struct) -> bytes:
    out = bytearray()
    _write(out, STRUCT, struct)
    return bytes(out)


def items(struct: Struct, field: int) -> list[Any]:
    """Return the items of a field that is a list."""
    return list(struct[field][1][1])


def _read_varint(stream: BytesIO) -> int:
    value = shift = 0
    while (byte := stream.read(1)[0]) >= 128:
        value, shift = value | (byte - 128) << shift, shift + 7
    return value | byte << shift


def write_varint(out: bytearray, value: int) -> None:
    while value >= 128:
        out.append(value & 127 | 128)
        value >>= 7
    out.append(value)


def _read(stream: BytesIO, kind: int) -> Any:
    if kind in (I16, I32, I64):
        zigzag = _read_varint(stream)
        return zigzag >> 1 ^ -(zigzag & 1)
    if kind == STRUCT:
        struct, number = {}, 0
        while head := stream.read(1)[0]:
            step, kind = divmod(head, 16)
            number = number + step if step else _read(stream, I16)
            struct[number] = kind, None if kind in (TRUE, FALSE) else _read(stream, kind)
        return struct
    if kind in (LIST, SET):
        size, kind = divmod(stream.read(1)[0], 16)
        size = size if size < _NIBBLE else _read_varint(stream)
        return kind, [_read(stream, kind) for _ in range(size)]
    return stream.read(_read_varint(stream) if kind == BINARY else _FIXED_BYTES[kind])


def _write(out: bytearray, kind: int, value: Any) -> None:
    if kind in (I16, I32, I64):
        write_varint(out, value << 1 ^ value >> 63)
    elif kind == STRUCT:
        last = 0
        for number, (kind, field) in sorted(value.items()):
            if number - last <= _NIBBLE:
                out.append(16 * (number - last) + kind)
            else:
                out.append(kind)
                _write(out, I16, number)
            if kind not in (TRUE, FALSE):
                _write(out, kind, field)
            last = number
        out.append(0)
    elif kind in (LIST, SET):
        kind, members = value
        out.append(16 * min(len(members), _NIBBLE) + kind)
        if len(members) >= _NIBBLE:
            write_varint(out, len(members))
        for item in members:
            _write(out, kind, item)
    else:
        if kind == BINARY:
            write_varint(out, len(value))
        out += value
