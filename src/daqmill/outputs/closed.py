"""Notes of the files that a run has closed, by which it can tell that they are still its own."""

import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import xxhash

from daqmill.disk.directories import state_directory
from daqmill.disk.durable import write_whole
from daqmill.errors import RunError

# So much of each end of a file is checksummed. That holds a header or footer, and some events.
_END_BYTES = 4096


def note_closed(path: Path, content: Path | None = None) -> None:
    """Record what `path` holds, or will hold once the file `content` is renamed to it."""
    with (content or path).open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        checksum = _checksum_of_ends(file, size)
    state_directory(path.parent).mkdir(exist_ok=True)
    write_whole(_note(path), f"{size} {checksum}\n".encode())


def check_closed(path: Path, may_be_longer: bool = False) -> bool:
    """Returns whether `path` exists, and raises RunError if it is not as noted.

    A copy will do, or a link to one. A file that 0.1.0 closed has no note, and only has to exist.
    """
    try:
        file = path.open("rb")
    except FileNotFoundError:
        return False
    with file, suppress(FileNotFoundError):
        noted_size, checksum = map(int, _note(path).read_bytes().split())
        size = os.fstat(file.fileno()).st_size
        too_long = size > noted_size and not may_be_longer
        if too_long or _checksum_of_ends(file, noted_size) != checksum:
            raise RunError(
                f"{path}: is no longer the file of {noted_size:,} bytes that this run wrote; "
                "put that back and use `daqmill run --resume`, or start a new run"
            )
    return True


def _note(path: Path) -> Path:
    return state_directory(path.parent) / f"{path.name}.closed-v1"


def _checksum_of_ends(file: BinaryIO, size: int) -> int:
    length = min(size, _END_BYTES)
    ends = (os.pread(file.fileno(), length, offset) for offset in (0, size - length))
    return xxhash.xxh3_64_intdigest(b"".join(ends))
