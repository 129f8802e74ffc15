"""The transport for files, plain or compressed. The same files always give the same chunks."""

import gzip
import os
import re
import zlib
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from daqmill.data.kernel import U8
from daqmill.disk.mapped import mapped
from daqmill.errors import ConfigError, RunError
from daqmill.sources.decoder import (
    MAX_WINDOW_BYTES,
    Decoded,
    Decoder,
    Window,
    damage_of,
    decode_window,
)
from daqmill.sources.source import Chunk, Damage

# Smaller windows are copied. That is as quick, and a process may have only so many mappings.
_MAP_FROM_BYTES = 256 << 10
# Damage to a compressed file loses the piece that was being unpacked, so the pieces are small.
_UNPACKED_PIECE_BYTES = 64 << 10
_COMPRESSION_SUFFIX = re.compile(r"(?i)\.(gz|lz4)(\.part)?$")


def matching(directory: Path, url: str) -> list[Path]:
    """All that `url` names, in numeric order. A name that exists is not taken as a glob."""
    pattern = Path(url).expanduser()
    found = [directory]
    try:
        for part in pattern.parts:
            found = [
                path
                for parent in found
                for path in ([parent / part] if (parent / part).exists() else parent.glob(part))
            ]
    except (OSError, ValueError) as error:
        raise ConfigError(f"{directory / pattern}: {error}") from None
    return sorted(set(found), key=_numeric_order)


def find(directory: Path, url: str) -> list[Path]:
    """The files that `url` names, in numeric order. Raises ConfigError if there are none."""
    found, pattern = matching(directory, url), Path(url).expanduser()
    files = [path for path in found if not os.path.isdir(path)]  # noqa: PTH112
    if found and not files:
        raise ConfigError(f'{found[0]} is a directory; name its files, as in "{pattern}/*.dat"')
    if not files:
        raise ConfigError(f"{directory / pattern}: no such file")
    return files


def with_content(paths: list[Path]) -> list[Path]:
    """The files that are not empty, or else all."""
    return [path for path in paths if path.stat().st_size] or paths


def without_compression(name: str) -> str:
    """A file's name without a last suffix such as `.gz`."""
    return _COMPRESSION_SUFFIX.sub("", name)


def _numeric_order(path: Path) -> tuple[list[str | int], Path]:
    """A sort key that gives the order run.CSV, run_1.CSV, run_2.CSV, run_10.CSV."""
    stem, suffix = os.path.splitext(without_compression(str(path)))  # noqa: PTH122
    pieces = re.split(r"([0-9]+)", stem + (suffix if suffix[1:].isdigit() else ""))
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], path


def read_at(descriptor: int, offset: int, size: int) -> U8:
    """Bytes of a file, which may be mapped. The file must have them, and they must not change."""
    if size >= _MAP_FROM_BYTES:
        return mapped(descriptor, offset, size)
    return np.frombuffer(os.pread(descriptor, size, offset), np.uint8)


class _PlainFile:
    """An open file that is not compressed."""

    fault = ""  # Only a compressed file can have one.

    def __init__(self, path: Path) -> None:
        self.file = path.open("rb", buffering=0)

    def window(self, offset: int, size: int) -> Window:
        left = os.fstat(self.file.fileno()).st_size - offset
        if left < 0:
            raise OSError("it has become shorter since it was read")
        return Window(read_at(self.file.fileno(), offset, min(size, left)), offset, size >= left)

    def disk_offset(self, offset: int) -> int:
        """How many bytes on disk lie before `offset`."""
        return offset


class _CompressedFile:
    """An open .gz or .lz4 file. Offsets count unpacked bytes, and a window cannot go back."""

    def __init__(self, path: Path, suffix: str) -> None:
        self.file = path.open("rb")
        self.fault = ""  # why the rest of the file cannot be unpacked
        self._faults: tuple[type[Exception], ...] = (EOFError, zlib.error, gzip.BadGzipFile)
        if suffix == "gz":
            self._unpack = gzip.GzipFile(fileobj=self.file).read1
        else:
            self._unpack, self._faults = pa.CompressedInputStream(self.file, "lz4").read, (OSError,)
        self._held = b""
        self._end = 0  # the offset after `_held`
        self._ended = False

    def window(self, offset: int, size: int) -> Window:
        pieces = [self._held[max(len(self._held) - (self._end - offset), 0) :]]
        while self._end <= offset + size and not self._ended:
            if self._end <= offset:
                pieces.clear()
            # With pieces of a fixed size, damage costs the same bytes wherever reading began.
            try:
                piece = self._unpack(_UNPACKED_PIECE_BYTES)
            except self._faults as error:
                piece, self.fault = b"", f"cannot be unpacked further ({error})"
            pieces.append(piece)
            self._end += len(piece)
            self._ended = not piece
        self._held = b"".join(pieces)
        start = len(self._held) - (self._end - offset)
        data = np.frombuffer(self._held, np.uint8)[start : start + size]
        return Window(data, offset, self._end <= offset + size)

    def disk_offset(self, offset: int) -> int:
        return self.file.tell()


OpenFile: TypeAlias = _PlainFile | _CompressedFile


def open_file(path: Path) -> OpenFile:
    """A file that gives windows of its bytes. The caller closes its `file`."""
    suffix = _COMPRESSION_SUFFIX.search(path.name)
    return _CompressedFile(path, suffix[1].lower()) if suffix else _PlainFile(path)


def head(path: Path, size: int) -> Window:
    """The first bytes of a file, for the check before a run."""
    try:
        content = open_file(path)
        with content.file:
            window = content.window(0, size)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror or error}") from None
    if content.fault and not len(window.data):
        raise ConfigError(f"{path}: {content.fault}")
    return window


class FileReader:
    """A reader of several files, one after another. No chunk spans two files."""

    def __init__(self, paths: list[Path], decoder: Decoder, first: Any, position: Any) -> None:
        """`first` is the decoder's state from the check of the files, which gives the fields."""
        self._paths, self._decoder, self._no_rows = paths, decoder, decoder.empty(first)
        self._sizes = [path.stat().st_size for path in paths]
        self._file: OpenFile | None = None
        self._index, self._offset, self._state, self._done = 0, 0, None, False
        if position is not None:
            names = [str(path) for path in paths]
            if position["file"] not in names:
                raise RunError(f"{position['file']}, which was being read, is no longer there")
            self._index = names.index(position["file"])
            self._offset, self._state = position["offset"], position["state"]
            self._done = position["done"]

    def read(self, size: int) -> Chunk:
        if self._done and self._index + 1 < len(self._paths):
            self.close()
            self._index, self._offset, self._done = self._index + 1, 0, False
        path = self._paths[self._index]
        try:
            content = self._file = self._file or open_file(path)
            window, decoded = self._decode(content, max(size, 1))
        except OSError as error:
            raise RunError(f"{path}: {error.strerror or error}") from None
        damage = damage_of(decoded, window.data, str(path), self._offset)
        self._offset += decoded.used
        self._state = decoded.state
        if not self._done and window.final and decoded.used == len(window.data):
            self._done = True
            if content.fault:
                damage += (Damage(f"{path}, byte {self._offset}: {content.fault}", b""),)
        stored = sum(self._sizes[: self._index]) + content.disk_offset(self._offset)
        position = {"file": str(path), "offset": self._offset, "done": self._done}
        last = self._done and self._index + 1 == len(self._paths)
        return Chunk(
            decoded.rows if len(decoded.rows) else self._no_rows,
            position | {"state": self._state},
            last=last,
            progress=1.0 if last else min(stored / max(sum(self._sizes), 1), 1.0),
            damage=damage,
            lost=decoded.lost,
            gaps=decoded.gaps,
            notes=decoded.notes,
            resets=decoded.resets,
        )

    def _decode(self, content: OpenFile, size: int) -> tuple[Window, Decoded]:
        """Decode at the current offset, with a window that grows until it holds a whole row."""
        while True:
            window = content.window(self._offset, size)
            if not len(window.data):
                return window, Decoded(self._no_rows, 0, self._state)
            if decoded := decode_window(self._decoder, window, self._state):
                return window, decoded
            size = min(2 * size, MAX_WINDOW_BYTES)

    def close(self) -> None:
        if self._file:
            self._file.file.close()
            self._file = None
