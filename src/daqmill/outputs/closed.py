"""Notes of the files that a run has closed, by which it can tell that they are still its own."""

import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import xxhash

from daqmill.disk.directories import state_directory
from daqmill.disk.durable import write_whole
from daqmill.errors import RunError

# This much of each end of a file is checksummed. It holds a header or a footer, and some events.
_END_BYTES = 4096
# A conversion may keep a spool as the final file. It may then append to it, and rewrite this much
# of its start, which is enough for the header of a ROOT file.
SPOOL_HEADER_BYTES = 256
# This directory of a run has a note for each part that was moved to an archive.
ARCHIVED = "archived"


def note_closed(
    path: Path, content: Path | None = None, is_spool: bool = False, xxh128: str = ""
) -> None:
    """Record what `path` holds, or will hold once the file `content` is renamed to it.

    A final part also has `xxh128`, the checksum of all its bytes.
    """
    with (content or path).open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        checksum = _checksum_of_ends(file, size, is_spool)
    state_directory(path.parent).mkdir(exist_ok=True)
    write_whole(_note_path(path), f"{size} {checksum} {xxh128}\n".encode())


def noted_checksum(path: Path) -> tuple[int, str] | None:
    """Return the size and the checksum that were noted for a final part, if there are any."""
    with suppress(FileNotFoundError, ValueError):
        size, _, xxh128 = _note_path(path).read_text().split()
        return int(size), xxh128
    return None


def archive_note_path(path: Path) -> Path:
    return path.parent / ARCHIVED / f"{path.name}.json"


def check_closed(path: Path, is_spool: bool = False) -> bool:
    """Return whether `path` exists, and raise RunError if it differs from its note.

    A copy passes, and so do a link to one and a part that was moved to an archive. A file that
    0.1.0 closed has no note, so it only has to exist.
    """
    try:
        file = path.open("rb")
    except FileNotFoundError:
        return archive_note_path(path).exists()
    with file, suppress(FileNotFoundError):
        noted_size, checksum = map(int, _note_path(path).read_bytes().split()[:2])
        size = os.fstat(file.fileno()).st_size
        size_fits = size >= noted_size if is_spool else size == noted_size
        if not size_fits or _checksum_of_ends(file, noted_size, is_spool) != checksum:
            raise RunError(
                f"{path}: is no longer the file of {noted_size:,} bytes that this run wrote; "
                "put that file back and use `daqmill run --resume`, or start a new run"
            )
    return True


def _note_path(path: Path) -> Path:
    return state_directory(path.parent) / f"{path.name}.closed-v1"


def _checksum_of_ends(file: BinaryIO, size: int, is_spool: bool) -> int:
    start = min(size, SPOOL_HEADER_BYTES) if is_spool else 0
    length = min(size - start, _END_BYTES)
    ends = (os.pread(file.fileno(), length, offset) for offset in (start, size - length))
    return xxhash.xxh3_64_intdigest(b"".join(ends))
