"""Joins Parquet files of one schema without decoding them, so that threads can encode row groups.

pyarrow writes a file on one thread. Pages can be moved as they are; only the footer, which is in
Thrift's compact encoding, says where they lie.
"""

import struct
from collections.abc import Iterable
from io import BytesIO
from typing import Any, BinaryIO

_MAGIC = b"PAR1"
_END = struct.Struct("<I4s")  # the footer's size, and the magic

# Thrift's types. A struct is held as {field: [type, value]}, and a list as (type, values).
_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _STRUCT = *range(1, 10), 12
# Fields of parquet.thrift's FileMetaData, RowGroup and ColumnChunk.
_NUM_ROWS, _ROW_GROUPS, _COLUMNS, _ORDINAL, _META_DATA = 3, 4, 1, 7, 3
# The fields that hold places in the file: of a RowGroup, a ColumnChunk and a ColumnMetaData.
_GROUP_PLACES, _CHUNK_PLACES, _PAGE_PLACES = (5,), (2,), (9, 10, 11)


def splice(files: Iterable[Any], target: BinaryIO) -> None:
    """Write the row groups of one or more buffers, which have no page index, as one file."""
    first, groups, rows = None, [], 0
    target.write(_MAGIC)
    for file in (memoryview(buffer) for buffer in files):
        end = len(file) - _END.size - _END.unpack(file[-_END.size :])[0]
        footer = _read(BytesIO(file[end:]), _STRUCT)
        for group in footer[_ROW_GROUPS][1][1]:
            _move(group, target.tell() - len(_MAGIC))
            group.pop(_ORDINAL, None)  # only encryption needs it
            groups.append(group)
        first, rows = first or footer, rows + footer[_NUM_ROWS][1]
        target.write(file[len(_MAGIC) : end])
    assert first is not None
    whole = _written(
        first | {_NUM_ROWS: [_I64, rows], _ROW_GROUPS: [_LIST, (_STRUCT, groups)]}, _STRUCT
    )
    target.write(whole + _END.pack(len(whole), _MAGIC))


def _move(group: Any, distance: int) -> None:
    places = [group.get(field) for field in _GROUP_PLACES]
    for chunk in group[_COLUMNS][1][1]:
        places += [chunk.get(field) for field in _CHUNK_PLACES]
        places += [chunk[_META_DATA][1].get(field) for field in _PAGE_PLACES]
    for place in places:
        if place and place[1]:  # 0 stands for none
            place[1] += distance


def _read_varint(data: BytesIO) -> int:
    value = shift = 0
    while (byte := data.read(1)[0]) & 0x80:
        value, shift = value | (byte & 0x7F) << shift, shift + 7
    return value | byte << shift


def _read(data: BytesIO, kind: int) -> Any:
    if kind in (_I16, _I32, _I64):
        zigzag = _read_varint(data)
        return zigzag >> 1 ^ -(zigzag & 1)
    if kind == _BINARY:
        return data.read(_read_varint(data))
    if kind == _LIST:
        size, kind = divmod(data.read(1)[0], 16)
        return kind, [_read(data, kind) for _ in range(size if size < 15 else _read_varint(data))]
    if kind != _STRUCT:
        return data.read({_TRUE: 1, _FALSE: 1, _BYTE: 1, _DOUBLE: 8}[kind])
    fields, field = {}, 0
    while head := data.read(1)[0]:
        step, kind = divmod(head, 16)
        field = field + step if step else _read(data, _I16)
        fields[field] = [kind, b"" if kind in (_TRUE, _FALSE) else _read(data, kind)]
    return fields


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _written(value: Any, kind: int) -> bytes:
    if kind in (_I16, _I32, _I64):
        return _varint(value << 1 ^ value >> 63)
    if kind == _BINARY:
        return _varint(len(value)) + bytes(value)
    if kind == _LIST:
        kind, items = value
        head = bytes([min(len(items), 15) << 4 | kind]) + _varint(len(items)) * (len(items) >= 15)
        return head + b"".join(_written(item, kind) for item in items)
    if kind != _STRUCT:
        return bytes(value)
    pieces, before = [], 0
    for field, (kind, item) in value.items():
        near = 0 < field - before < 16
        pieces += [
            bytes([(field - before) << 4 | kind]) if near else bytes([kind]) + _written(field, _I16)
        ]
        pieces += [_written(item, kind)]
        before = field
    return b"".join(pieces) + b"\0"
