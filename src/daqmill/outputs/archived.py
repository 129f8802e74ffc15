"""Notes of the parts that have been moved to an archive, and the reading of such parts."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

from daqmill.disk.durable import sync_path, write_whole
from daqmill.errors import RunError, one_line, refuse_newer
from daqmill.outputs.checksums import checksum_of
from daqmill.outputs.closed import ARCHIVED, archive_note_path

T = TypeVar("T")

VERSION = 1


def note_archived(path: Path, url: str, size: int, xxh128: str) -> None:
    """Record that `url` has a verified copy of the part `path`, which may then be deleted."""
    note = archive_note_path(path)
    note.parent.mkdir(exist_ok=True)
    sync_path(path.parent)
    entries = {"version": VERSION, "url": url, "size": size, "xxh128": xxh128}
    write_whole(note, f"{json.dumps(entries)}\n".encode())


def moved_parts(directory: Path, pattern: str) -> list[Path]:
    """Return the parts whose names match a glob, and that only an archive still has."""
    paths = (directory / note.stem for note in (directory / ARCHIVED).glob(f"{pattern}.json"))
    return sorted(path for path in paths if not path.exists())


def read_part(path: Path, read: Callable[[Path], Iterator[T]]) -> Iterator[T]:
    """Yield what `read` gives for a part or, if that was moved, for a temporary copy of it.

    `read` must give at least one item. The part may be deleted at any moment, so it is tried first.
    """
    try:
        items = read(path)
        first = next(items)
    except (RunError, FileNotFoundError):
        if path.exists() or not archive_note_path(path).exists():
            raise
    else:
        yield first
        del first  # It may be large.
        yield from items
        return
    with fetched(path) as copy:
        yield from read(copy)


@contextmanager
def fetched(path: Path) -> Iterator[Path]:
    """Give a verified temporary copy of a part that was moved. Raises RunError."""
    with TemporaryDirectory(prefix="daqmill-") as directory:
        _fetch(path, copy := Path(directory, path.name))
        yield copy


def _fetch(path: Path, copy: Path) -> None:
    import fsspec

    note = json.loads(archive_note_path(path).read_bytes())
    refuse_newer(archive_note_path(path), note["version"], VERSION)
    try:
        file_system, remote = fsspec.url_to_fs(note["url"])
        file_system.get_file(remote, str(copy))
    except Exception as error:  # Each file system has errors of its own.
        raise RunError(
            f"{path}: was moved to {note['url']}, which cannot be fetched: {one_line(error)}"
        ) from None
    if checksum_of(copy) != note["xxh128"]:
        raise RunError(f"{note['url']}: does not have the checksum of the file that was archived")
