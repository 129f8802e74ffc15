"""The plain C++ classes that a tree can hold, and the way in which a ROOT file describes them."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from daqmill.formats.root.objects import IS_BYTE_COUNT, ObjectWriter, string

STRING = "string"
# ROOT's name for each type of number, with its code and its NumPy type.
NUMBERS: dict[str, tuple[int, np.dtype[Any]]] = {
    name: (code, np.dtype(dtype))
    for name, code, dtype in [
        ("bool", 18, "?"),
        ("signed char", 1, "i1"),
        ("char", 1, "i1"),
        ("unsigned char", 11, "u1"),
        ("short", 2, "i2"),
        ("unsigned short", 12, "u2"),
        ("int", 3, "i4"),
        ("unsigned int", 13, "u4"),
        ("long", 4, "i8"),
        ("unsigned long", 14, "u8"),
        ("Long64_t", 16, "i8"),
        ("ULong64_t", 17, "u8"),
        ("float", 5, "f4"),
        ("double", 8, "f8"),
    ]
}
ARRAY_CODE = 20  # It is added to the code of a number, for an array of such numbers.
_OBJECT_CODE, _STREAMED_CODE, _STRING_KIND = 62, 500, 365  # kAny, kStreamer and kSTLstring
_STRING_IN_MEMORY = np.dtype(("u8", 4))  # A std::string takes 32 bytes.
_LIST_SIZE_OFFSET = 17  # A TList has its byte count, version, TObject and empty name before it.


@dataclass(frozen=True)
class Member:
    """One data member of a class."""

    name: str
    type: Type
    length: int = 0  # that of a std::array of numbers, or 0
    default: float = 0

    @property
    def declared_type(self) -> str:
        name = type_name(self.type)
        return f"array<{name},{self.length}>" if self.length else name


@dataclass(frozen=True)
class Class:
    """A C++ class without bases or pointers."""

    name: str
    version: int
    members: tuple[Member, ...]

    @cached_property
    def checksum(self) -> int:
        """The number by which ROOT tells whether two layouts of a class are the same."""
        return checksum(self.name + "".join(m.name + m.declared_type for m in self.members))

    def with_components(self) -> Iterator[Class]:
        """Yield this class, and those of its members at any depth."""
        yield self
        for member in self.members:
            if isinstance(member.type, Class):
                yield from member.type.with_components()


# This is a class, STRING or a key of NUMBERS.
Type: TypeAlias = Class | str


def type_name(type_: Type) -> str:
    return type_ if isinstance(type_, str) else type_.name


def number_type(name: str | np.dtype[Any]) -> str | None:
    """Return ROOT's name for a NumPy type, or for a type of number as C++ spells it."""
    if isinstance(name, str):
        name = name.removeprefix("std::")
        if name in NUMBERS:
            return name
        spellings = {f"{dtype.name}_t": dtype for _, dtype in NUMBERS.values()}
        others = {
            "long long": "Long64_t",
            "unsigned long long": "ULong64_t",
            "unsigned": "unsigned int",
        }
        return number_type(spellings[name]) if name in spellings else others.get(name)
    return next((root for root, (_, dtype) in NUMBERS.items() if dtype == name), None)


def checksum(text: str) -> int:
    total = 0
    for value in text.encode():
        total = (total * 3 + value) % 2**32
    return total


def in_memory(type_: Type, length: int = 0) -> np.dtype[Any]:
    """Return the layout that a compiler gives a type, or an array of it."""
    if isinstance(type_, Class):
        return np.dtype([(m.name, in_memory(m.type, m.length)) for m in type_.members], align=True)
    dtype = _STRING_IN_MEMORY if type_ == STRING else NUMBERS[type_][1]
    return np.dtype((dtype, length)) if length else dtype


def append_layouts(layouts: bytes, classes: Iterable[Class]) -> bytes:
    """Return a file's TList of TStreamerInfo, with one more for each class and its components."""
    (count,) = struct.unpack_from(">I", layouts)
    out = ObjectWriter(layouts[: 4 + (count ^ IS_BYTE_COUNT)])  # Unused room may follow the list.
    added = {(c.name, c.checksum): c for each in classes for c in each.with_components()}
    for each in added.values():
        with out.pointer("TStreamerInfo", 9):
            out.named(each.name, "")
            out.pack("Ii", each.checksum, each.version)
            with out.array(len(each.members), as_pointer=True):
                for member in each.members:
                    _write_member(out, member)
        out.extend(string(""))  # the option that a TList keeps with each item
    (size,) = struct.unpack_from(">i", out, _LIST_SIZE_OFFSET)
    struct.pack_into(">i", out, _LIST_SIZE_OFFSET, size + len(added))
    struct.pack_into(">I", out, 0, IS_BYTE_COUNT | len(out) - 4)
    return bytes(out)


def _write_member(out: ObjectWriter, member: Member) -> None:
    def element(code: int) -> None:
        with out.object(4):
            out.named(member.name, "")
            # fType, fSize, fArrayLength, fArrayDim, the five of fMaxIndex, and fTypeName
            size, length = in_memory(member.type, member.length).itemsize, member.length
            out.pack("9i", code, size, length, bool(length), length, 0, 0, 0, 0)
            out.extend(string(type_name(member.type)))

    if isinstance(member.type, Class):
        with out.pointer("TStreamerObjectAny", 2):
            element(_OBJECT_CODE)
    elif member.type == STRING:
        with out.pointer("TStreamerSTLstring", 2), out.object(3):
            element(_STREAMED_CODE)
            out.pack("2i", _STRING_KIND, _STRING_KIND)
    else:
        with out.pointer("TStreamerBasicType", 2):
            element(NUMBERS[member.type][0] + ARRAY_CODE * bool(member.length))


def stored_class(file: Any, name: str) -> Class:
    """Return a class as an uproot file describes it. Raises TypeError if it is not a plain one."""
    info = file.file.streamer_named(name)
    if info is None:
        raise TypeError(f"the file does not describe the class {name}")
    members = []
    for element in info.elements:
        kind, length = element.member("fTypeName"), int(element.member("fArrayLength"))
        member = number_type(kind) or stored_class(file, kind)
        if (length and isinstance(member, Class)) or element.member("fArrayDim") > 1:
            raise TypeError(f"{name}.{element.name} is an array of something other than numbers")
        members.append(Member(element.name, member, length))
    return Class(name, int(info.class_version), tuple(members))
