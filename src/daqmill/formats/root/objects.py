"""The way in which ROOT turns its objects into bytes."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

IS_BYTE_COUNT, _NEW_CLASS = 0x40000000, 0xFFFFFFFF
_ON_HEAP = 0x03000000  # the TObject bits kIsOnHeap and kNotDeleted
LONG_STRING_BYTES = 255  # From this length on, a string begins with this byte and four more.


def string(text: str) -> bytes:
    data = text.encode()
    if len(data) < LONG_STRING_BYTES:
        return bytes([len(data)]) + data
    return struct.pack(">Bi", LONG_STRING_BYTES, len(data)) + data


class ObjectWriter(bytearray):
    """A record into which objects are written as ROOT streams them."""

    def pack(self, format: str, *values: Any) -> None:
        self.extend(struct.pack(f">{format}", *values))

    @contextmanager
    def _counted(self) -> Iterator[None]:
        start = len(self)
        self.pack("I", 0)
        yield
        struct.pack_into(">I", self, start, IS_BYTE_COUNT | len(self) - start - 4)

    @contextmanager
    def object(self, version: int) -> Iterator[None]:
        with self._counted():
            self.pack("H", version)
            yield

    @contextmanager
    def pointer(self, class_name: str, version: int) -> Iterator[None]:
        with self._counted():
            self.pack(f"I{len(class_name) + 1}s", _NEW_CLASS, class_name.encode())
            with self.object(version):
                yield

    @contextmanager
    def array(self, size: int, as_pointer: bool = False) -> Iterator[None]:
        """Write a TObjArray, whose items the caller writes."""
        with self.pointer("TObjArray", 3) if as_pointer else self.object(3):
            self.base()
            self.pack("Bii", 0, size, 0)  # no name, the size and fLowerBound
            yield

    def empty_array(self) -> None:
        with self.array(0):
            pass

    def base(self, bits: int = 0) -> None:
        """Write a TObject."""
        self.pack("HII", 1, 0, _ON_HEAP | bits)

    def named(self, name: str, title: str, bits: int = 0) -> None:
        """Write a TNamed."""
        with self.object(1):
            self.base(bits)
            self.extend(string(name) + string(title))

    def style(self, format: str, *values: float) -> None:
        """Write a TAttLine, TAttFill or TAttMarker."""
        with self.object(2):
            self.pack(format, *values)
