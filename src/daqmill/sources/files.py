"""Files as a transport: a path or a glob, plain or gzipped, read the same way every time."""

import gzip
import os
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from daqmill.data.kernel import U8
from daqmill.disk.mapped import mapped
from daqmill.errors import ConfigError, RunError
from daqmill.sources.decoder import MAX_WINDOW_BYTES, Decoded, Decoder, Window, damage_of, step
from daqmill.sources.source import Chunk, Damage

# Smaller windows are copied: that is as quick, and a process may have only so many mappings.
_MAP_FROM_BYTES = 256 << 10
_GZIP_PIECE_BYTES = 64 << 10


def find(directory: Path, url: str) -> list[Path]:
    """The files that `url` names, in numeric order. A name that exists is not taken as a glob."""
    pattern = Path(url).expanduser()
    found = [directory]
    try:
        for part in pattern.parts:
            found = [
                path
                for parent in found
                for path in ([parent / part] if (parent / part).exists() else parent.glob(part))
            ]
        files = {path for path in found if not path.is_dir()}
    except (OSError, ValueError) as error:
        raise ConfigError(f"{directory / pattern}: {error}") from None
    if found and not files:
        raise ConfigError(f'{found[0]} is a directory; name its files, as in "{pattern}/*.dat"')
    if not files:
        raise ConfigError(f"{directory / pattern}: no such file")
    return sorted(files, key=_numeric)


def _numeric(path: Path) -> tuple[list[str | int], Path]:
    """Without its suffix, run.CSV sorts before run_1.CSV, and that before run_10.CSV."""
    stem, suffix = os.path.splitext(str(path).removesuffix(".gz"))  # noqa: PTH122
    pieces = re.split(r"([0-9]+)", stem + (suffix if suffix[1:].isdigit() else ""))
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], path


def read_at(descriptor: int, offset: int, size: int) -> U8:
    """Bytes that the file has, and that will not change."""
    if size >= _MAP_FROM_BYTES:
        return mapped(descriptor, offset, size)
    return np.frombuffer(os.pread(descriptor, size, offset), np.uint8)


class _Plain:
    fault = ""

    def __init__(self, path: Path) -> None:
        self.file = path.open("rb", buffering=0)

    def window(self, offset: int, size: int) -> Window:
        left = os.fstat(self.file.fileno()).st_size - offset
        if left < 0:
            raise OSError("it has become shorter since it was read")
        return Window(read_at(self.file.fileno(), offset, min(size, left)), offset, size >= left)

    def stored(self, offset: int) -> int:
        """How many bytes on disk lie before `offset`."""
        return offset


class _Gzipped:
    """Offsets count unpacked bytes, and must not fall from one window to the next."""

    def __init__(self, path: Path) -> None:
        self.file = path.open("rb")
        self.fault = ""
        self._unpacked = gzip.GzipFile(fileobj=self.file)
        self._held = b""
        self._end = 0  # the offset after `_held`
        self._ended = False

    def window(self, offset: int, size: int) -> Window:
        pieces = [self._held[max(len(self._held) - (self._end - offset), 0) :]]
        while self._end <= offset + size and not self._ended:
            if self._end <= offset:
                pieces.clear()
            # Pieces of one size lose the same bytes to damage, wherever reading began.
            try:
                piece = self._unpacked.read1(_GZIP_PIECE_BYTES)
            except (EOFError, zlib.error, gzip.BadGzipFile) as error:
                piece, self.fault = b"", f"cannot be unpacked further ({error})"
            pieces.append(piece)
            self._end += len(piece)
            self._ended = not piece
        self._held = b"".join(pieces)
        start = len(self._held) - (self._end - offset)
        data = np.frombuffer(self._held, np.uint8)[start : start + size]
        return Window(data, offset, self._end <= offset + size)

    def stored(self, offset: int) -> int:
        return self.file.tell()


def _open(path: Path) -> _Plain | _Gzipped:
    return _Gzipped(path) if path.name.lower().endswith((".gz", ".gz.part")) else _Plain(path)


def head(path: Path, size: int) -> Window:
    """The first bytes of a file, for the check before a run."""
    try:
        content = _open(path)
        with content.file:
            window = content.window(0, size)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror or error}") from None
    if content.fault and not len(window.data):
        raise ConfigError(f"{path}: {content.fault}")
    return window


class FileReader:
    """Reads `paths` one after another. No chunk spans two files."""

    def __init__(self, paths: list[Path], decoder: Decoder, first: Any, position: Any) -> None:
        """`first` is the state that tells the decoder which fields rows without data have."""
        self._paths, self._decoder, self._none = paths, decoder, decoder.empty(first)
        self._sizes = [path.stat().st_size for path in paths]
        self._content: _Plain | _Gzipped | None = None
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
            content = self._content = self._content or _open(path)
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
        stored = sum(self._sizes[: self._index]) + content.stored(self._offset)
        position = {"file": str(path), "offset": self._offset, "done": self._done}
        last = self._done and self._index + 1 == len(self._paths)
        return Chunk(
            decoded.rows if len(decoded.rows) else self._none,
            position | {"state": self._state},
            last=last,
            progress=1.0 if last else min(stored / max(sum(self._sizes), 1), 1.0),
            damage=damage,
            lost=decoded.lost,
            notes=decoded.notes,
            resets=decoded.resets,
        )

    def _decode(self, content: _Plain | _Gzipped, size: int) -> tuple[Window, Decoded]:
        while True:
            window = content.window(self._offset, size)
            if not len(window.data):
                return window, Decoded(self._none, 0, self._state)
            if decoded := step(self._decoder, window, self._state):
                return window, decoded
            size = min(2 * size, MAX_WINDOW_BYTES)

    def close(self) -> None:
        if self._content:
            self._content.file.close()
            self._content = None
