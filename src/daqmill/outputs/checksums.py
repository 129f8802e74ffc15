"""The checksums of whole files, which are those that `xxhsum -H2` prints.

The hash is XXH3 with 128 bits. SHA-256 would take a whole core at the rate at which a tap writes.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import xxhash

from daqmill.disk.linux import release_cached_pages
from daqmill.outputs.closed import SPOOL_HEADER_BYTES

# A read of this size is still in the processor's cache when it is hashed.
_READ_BYTES = 1 << 20


class _PrefixHash:
    """The hash of a file's first bytes."""

    def __init__(self) -> None:
        self.hash, self.size, self.head = xxhash.xxh3_128(), 0, b""

    def extend(self, file: IO[bytes], size: float = float("inf")) -> None:
        """Go on from the end of the prefix to `size`, or to the end of the file."""
        file.seek(self.size)
        while piece := file.read(int(min(_READ_BYTES, max(size - self.size, 0)))):
            self.add([piece])

    def add(self, pieces: Iterable[Any]) -> None:
        """Go on with these buffers."""
        for view in (each for piece in pieces if (each := memoryview(piece)).nbytes):
            self.hash.update(view)
            if self.size < SPOOL_HEADER_BYTES:
                self.head += view.cast("B")[: SPOOL_HEADER_BYTES - self.size]
            self.size += view.nbytes


def checksum_of(path: Path) -> str:
    """Return the checksum of a file, as hexadecimal text."""
    return _completed(_PrefixHash(), path)


def _completed(prefix: _PrefixHash, path: Path) -> str:
    with path.open("rb", buffering=0) as file:
        if file.read(len(prefix.head)) != prefix.head:
            prefix = _PrefixHash()
        prefix.extend(file)
    return prefix.hash.hexdigest()


class PartChecksums:
    """The checksums of parts, which are taken while the parts grow.

    The bytes are hashed from the buffers that are appended, so they need not be read back. Nothing
    is stored, so after a restart an open part is read again from its start. The calls for one part
    must not overlap.
    """

    def __init__(self, parts_are_read_again: bool = False) -> None:
        self._parts_are_read_again = parts_are_read_again
        self._prefixes: dict[Path, _PrefixHash] = {}

    def add(self, growing: Path, offset: int, pieces: Iterable[Any]) -> None:
        """Hash the buffers that are appended to a part at `offset`."""
        if (prefix := self._read_up_to(growing, offset)).size == offset:
            prefix.add(pieces)

    def follow(self, growing: Path, size: int) -> None:
        """Hash a part up to `size`, which is synced, and free its pages in the cache."""
        self._read_up_to(growing, size)
        if not self._parts_are_read_again:
            # The same few pages then serve for the whole run, which is quicker than new ones.
            with growing.open("rb", buffering=0) as file:
                release_cached_pages(file.fileno(), 0, size)

    def _read_up_to(self, growing: Path, size: int) -> _PrefixHash:
        prefix = self._prefixes.setdefault(growing, _PrefixHash())
        if prefix.size < size:
            with growing.open("rb", buffering=0) as file:
                prefix.extend(file, size)
        return prefix

    def finish(self, growing: Path, final: Path) -> str:
        """Return the checksum of the file that was made from a part.

        That may be the part itself, with more bytes at its end and perhaps with another header.
        """
        prefix = self._prefixes.pop(growing, _PrefixHash())
        return _completed(prefix if final.samefile(growing) else _PrefixHash(), final)
