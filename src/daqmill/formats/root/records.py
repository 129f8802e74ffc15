"""The records of a ROOT file: its header, its one directory, and the key before each object.

All offsets are written with 64 bits, so one layout serves files of any size.
"""

import struct
import time
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from io import BytesIO
from typing import Any

import pyarrow as pa
import uproot

from daqmill.formats.root.classes import Class, append_layouts
from daqmill.formats.root.objects import string
from daqmill.outputs.closed import SPOOL_HEADER_BYTES

HEADER_BYTES = SPOOL_HEADER_BYTES  # It holds the file's header and the record of its directory.
_DIRECTORY_OFFSET = 100  # ROOT's files all have it here.
_FILE_NAME = "daqmill.root"  # ROOT ignores the name that is stored, since files can be renamed.
# These are the versions of ROOT 6.24. A million, or a thousand, is added for 64-bit offsets.
_FILE_VERSION, _DIRECTORY_VERSION, _KEY_VERSION, _FREE_VERSION = 1_062_400, 1005, 1004, 1001
_FREE_BYTES = 2_000_000_000  # ROOT lists this much after a file's end as free space.

# A key has: the record's bytes, version, the object's bytes before compression, time, the key's
# bytes, cycle, the record's offset and the directory's offset. Three strings follow.
_KEY = struct.Struct(">ihiIhhqq")
KEY_OFFSET_FIELD = slice(18, 26)


class _Zstd(uproot.ZSTD):  # type: ignore[misc]
    """zstd through pyarrow's codec, which is quicker than the one that uproot uses."""

    def compress(self, data: Any) -> Any:
        return pa.Codec("zstd", self.level).compress(data, asbytes=True)


def codec(name: str) -> Any:
    """Return uproot's compression of that name at its quickest level, or None for "none"."""
    return None if name == "none" else getattr(uproot, name.upper())(1)


def compress(data: Any, name: str) -> Any:
    """Return `data` in ROOT's compressed blocks, or as they are if that makes them no smaller."""
    return uproot.compression.compress(data, _Zstd(1) if name == "zstd" else codec(name))


@dataclass(frozen=True)
class Key:
    """The names in the header of a record."""

    class_name: str
    name: str
    title: str = ""

    def __len__(self) -> int:
        return _KEY.size + len(self._names())

    def pack(self, offset: int, object_bytes: int, stored_bytes: int, more: bytes = b"") -> bytes:
        """Return the key of a record at `offset`. A basket's key ends with `more`."""
        size, now = len(self) + len(more), _packed_time()
        directory = 0 if offset == _DIRECTORY_OFFSET else _DIRECTORY_OFFSET
        cycle = 0 if more else 1
        numbers = size + stored_bytes, _KEY_VERSION, object_bytes, now, size, cycle
        return _KEY.pack(*numbers, offset, directory) + self._names() + more

    def _names(self) -> bytes:
        return string(self.class_name) + string(self.name) + string(self.title)


def header_and_footer(
    objects: Sequence[tuple[Key, bytes]], end: int, compression: str, classes: Iterable[Class] = ()
) -> tuple[bytes, bytes]:
    """Return a file's first `HEADER_BYTES`, and the records that list and hold `objects`.

    Those records are to be written at `end`, and are the last of the file. `classes` are those
    that the trees hold.
    """
    footer = bytearray()

    def add(key: Key, content: bytes, compression: str = "none") -> tuple[int, int]:
        offset, stored = end + len(footer), compress(content, compression)
        footer.extend(key.pack(offset, len(content), len(stored)) + stored)
        return offset, len(key) + len(stored)

    listing = struct.pack(">i", len(objects))
    for key, content in objects:
        offset, _ = add(key, content, compression)
        listing += footer[offset - end :][: len(key)]
    own = Key("TFile", _FILE_NAME)
    listing_offset, listing_bytes = add(own, listing)
    layouts = append_layouts(_class_layouts(), classes)
    layouts_record = add(Key("TList", "StreamerInfo", "Doubly linked list"), layouts, compression)
    free = struct.Struct(">hqq")
    size = end + len(footer) + len(own) + free.size
    free_record = add(own, free.pack(_FREE_VERSION, size, size + _FREE_BYTES))

    names, now, identity = string(own.name) + string(own.title), _packed_time(), uuid.uuid4().bytes
    names_bytes, room = len(own) + len(names), HEADER_BYTES - _DIRECTORY_OFFSET - len(own)
    setting = codec(compression)
    header = b"root" + struct.pack(">iiq", _FILE_VERSION, _DIRECTORY_OFFSET, size)
    header += struct.pack(">qii", *free_record, 1)  # There is one free segment.
    header += struct.pack(">iBi", names_bytes, 8, setting.code if setting else 0)
    header += struct.pack(">qih16s", *layouts_record, 1, identity)
    directory = struct.pack(">hIIii", _DIRECTORY_VERSION, now, now, listing_bytes, names_bytes)
    directory += struct.pack(">qqqh16s", _DIRECTORY_OFFSET, 0, listing_offset, 1, identity)
    header = header.ljust(_DIRECTORY_OFFSET, b"\0") + own.pack(_DIRECTORY_OFFSET, room, room)
    return header + (names + directory).ljust(room, b"\0"), bytes(footer)


def _packed_time() -> int:
    """Return the local time as a TDatime, which counts years from 1995."""
    year, month, day, hour, minute, second, *_ = time.localtime()
    return (year - 1995) % 64 << 26 | month << 22 | day << 17 | hour << 12 | minute << 6 | second


@cache
def _class_layouts() -> bytes:
    """Return the StreamerInfo, which describes the classes of a tree and of a string.

    It is taken from a file that uproot writes.
    """
    stream = BytesIO()
    file = uproot.recreate(stream, compression=None)
    file["string"] = ""
    file.mktree("tree", {"branch": "int32"})
    content = stream.getvalue()
    with uproot.open(BytesIO(content)) as written:
        start = written.file.fSeekInfo
    _, _, object_bytes, _, key_bytes, *_ = _KEY.unpack_from(content, start)
    return content[start + key_bytes :][:object_bytes]
