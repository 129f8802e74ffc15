"""Arrow arrays as the branches of C++ objects and vectors, which ROOT calls TBranchElements."""

from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from daqmill.data.fragments import offsets_of
from daqmill.data.kernel import I64
from daqmill.formats.root.branches import Branch, Element
from daqmill.formats.root.classes import (
    ARRAY_CODE,
    NUMBERS,
    STRING,
    Class,
    Type,
    checksum,
    in_memory,
    type_name,
)
from daqmill.formats.root.objects import IS_BYTE_COUNT, LONG_STRING_BYTES
from daqmill.outputs.schemas import is_list

_SPLIT_VECTOR, _MEMBER_OF_ITEMS = 4, 41  # the values of fType
_SPLIT_OBJECT = -2  # the fID of an object whose members have branches
_STRING_CODE = 300  # kSTL
_VECTOR_VERSION, _STREAMER_VERSION = 6, 9  # those of a vector's class, and of its bytes
_COUNTED = np.dtype([("bytes", ">u4"), ("version", ">u2")])
_NOTHING = pa.scalar(b"", pa.large_binary())


def split_lists(lists: pa.Array) -> tuple[I64, pa.Array]:
    """Return the offsets of lists, counted from 0, and their items. An absent list is empty."""
    return offsets_of(np.asarray(pc.list_value_length(lists).fill_null(0))), lists.flatten()


def vector_branches(name: str, item: Type, offsets: I64, items: pa.Array) -> list[Branch]:
    """Return the branches of a vector, which has the `items` between two `offsets` in each entry.

    A vector of objects is split into a branch for each member. Items that are lists are vectors.
    """
    vector = type_name(item)
    for _ in range(1 + is_list(items.type)):
        vector = f"vector<{vector}{' ' * vector.endswith('>')}>"
    whole = Element(name, vector, checksum(vector), _VECTOR_VERSION)
    if not isinstance(item, Class):
        return [_counted_branch(name, _vectors(offsets, items), whole)]
    members = list(_member_branches(name, item, item, offsets, items))
    whole = whole._replace(
        title=f"{name}_", role=_SPLIT_VECTOR, item_class=item.name, members=len(members)
    )
    return [Branch(name, np.diff(offsets).astype(np.int32), element=whole), *members]


def object_branches(name: str, kind: Class, values: tuple[int, ...]) -> list[Branch]:
    """Return the branches of one entry with an object whose members are all numbers."""
    whole = Element(name, kind.name, kind.checksum, kind.version, place=_SPLIT_OBJECT)
    nothing = np.empty(0, np.uint8), None, np.zeros(2, np.int64)
    branches = [Branch(name, *nothing, whole._replace(members=len(kind.members)))]
    for place, (member, value) in enumerate(zip(kind.members, values, strict=True)):
        code, dtype = NUMBERS[type_name(member.type)]
        element = whole._replace(title=member.name, place=place, parent_class=kind.name)
        element = element._replace(type_code=code, holds_numbers=True)
        branches.append(Branch(member.name, np.array([value], dtype), element=element))
    return branches


def _member_branches(
    path: str, whole: Class, kind: Class, offsets: I64, items: pa.Array, offset: int = 0
) -> Iterator[Branch]:
    """Yield the branches of the members of `kind`, which lies at `offset` in `whole`."""
    shared = Element("", kind.name, kind.checksum, kind.version, _MEMBER_OF_ITEMS)
    for place, member in enumerate(kind.members):
        name, values = f"{path}.{member.name}", items.field(member.name)
        title = f"{member.name}[{path.partition('.')[0]}_]"
        element = shared._replace(title=title, place=place, parent_class=whole.name, offset=offset)
        if isinstance(member.type, Class):
            inner = offset + cast(Any, in_memory(kind).fields)[member.name][1]
            yield from _member_branches(name, whole, member.type, offsets, values, inner)
        elif member.type == STRING:
            strings = _joined_lists(offsets, _strings(values))
            yield _counted_branch(name, strings, element._replace(type_code=_STRING_CODE))
        else:
            code, length = NUMBERS[member.type][0], member.length or 1
            if member.length:
                name, values, code = f"{name}[{length}]", values.flatten(), code + ARRAY_CODE
            element = element._replace(type_code=code, length=length, holds_numbers=True)
            yield Branch(name, np.asarray(values), None, offsets * length, element)


def _binary(offsets: I64, data: Any) -> pa.Array:
    """Return the byte strings that lie between `offsets` in the NumPy array `data`."""
    buffers = [None, pa.py_buffer(offsets * data.itemsize), pa.py_buffer(data.view(np.uint8))]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def _each(values: Any) -> pa.Array:
    """Return the bytes of each item of a NumPy array."""
    return _binary(np.arange(len(values) + 1), values)


def _joined(*parts: pa.Array | pa.Scalar) -> pa.Array:
    return pc.binary_join_element_wise(*parts, _NOTHING)


def _joined_lists(offsets: I64, parts: pa.Array) -> pa.Array:
    return pc.binary_join(pa.LargeListArray.from_arrays(offsets, parts), _NOTHING)


def _strings(texts: pa.Array) -> pa.Array:
    """Return the bytes of each text, after its length."""
    texts = texts.cast(pa.large_binary())
    sizes = np.asarray(pc.binary_length(texts))
    short = _each(np.minimum(sizes, LONG_STRING_BYTES).astype(np.uint8))
    long = pc.if_else(pa.array(sizes < LONG_STRING_BYTES), _NOTHING, _each(sizes.astype(">i4")))
    return _joined(short, long, texts)


def _vectors(offsets: I64, items: pa.Array) -> pa.Array:
    """Return the bytes of each vector of numbers, texts or vectors, after its length."""
    if is_list(items.type):
        contents = _joined_lists(offsets, _vectors(*split_lists(items)))
    elif items.type in (pa.string(), pa.large_string()):
        contents = _joined_lists(offsets, _strings(items))
    else:
        numbers = np.asarray(items)
        contents = _binary(offsets, numbers.astype(numbers.dtype.newbyteorder(">")))
    return _joined(_each(np.diff(offsets).astype(">i4")), contents)


def _counted_branch(name: str, entries: pa.Array, element: Element) -> Branch:
    """Return the branch whose entries have these bytes, after a byte count and a version."""
    sizes, headers = np.asarray(pc.binary_length(entries)), np.empty(len(entries), _COUNTED)
    headers["bytes"] = IS_BYTE_COUNT | sizes + _COUNTED["version"].itemsize
    headers["version"], offsets = _STREAMER_VERSION, offsets_of(sizes + _COUNTED.itemsize)
    data = _joined(_each(headers), entries).buffers()[2] or b""
    return Branch(name, np.frombuffer(data, np.uint8)[: offsets[-1]], None, offsets, element)
