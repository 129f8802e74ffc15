"""The built-in hook `archive`, which copies a run's files to another place."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import fsspec
import xxhash
from fsspec.implementations.local import LocalFileSystem
from pydantic import AfterValidator

from daqmill.components.model.declare import hook
from daqmill.disk.durable import sync_path
from daqmill.errors import RunError
from daqmill.outputs.archived import fetched, note_archived
from daqmill.outputs.checksums import checksum_of
from daqmill.outputs.closed import ARCHIVED
from daqmill.outputs.parts import growing_path
from daqmill.runs.closed_files import ClosedFile, closed_file, closed_parts
from daqmill.runs.reading import SUMMARY, Run

# This file, in a run's directory in the archive, says which run the directory belongs to.
OWNER_NAME = "run.txt"
# A copy is read back in pieces of this size, for which the cost of a request is small.
_READ_BYTES = 32 << 20


def _directory_or_url(text: str) -> str | Path:
    if "://" not in text:
        return Path(text)
    parts = urlsplit(text)
    if parts.password or parts.query:
        raise ValueError(
            "it is stored with each run, so it must hold no password and no query; "
            "give credentials in the environment"
        )
    if "::" in text.partition("://")[0] or parts.scheme == "memory":
        raise ValueError("it must name storage that lasts, and not memory or a cache")
    try:
        file_system = fsspec.get_filesystem_class(parts.scheme)
    except ImportError as error:
        raise ValueError(f"{parts.scheme}:// needs another package: {error}") from None
    # As a Path, a relative directory is taken from the configuration's, wherever daqmill runs.
    return Path(text.partition("://")[2]) if file_system is LocalFileSystem else text


@hook
class Archive:
    """Copies each closed file to another place, and the rest of the run once that has ended."""

    def __init__(
        self,
        *,
        url: Annotated[
            str,
            AfterValidator(_directory_or_url),
            "A directory, or an fsspec URL such as `s3://bucket/beam`. Each run gets a directory "
            "of its own there.",
        ],
        delete: Annotated[
            bool, "Delete the local copy of each part once the archive's copy is verified."
        ] = False,
    ) -> None:
        self._url, self._delete = str(url).rstrip("/"), delete
        self._storage, self._root = fsspec.url_to_fs(self._url)

    def closed(self, run: Run, file: ClosedFile) -> None:
        self._claim(run)
        self._copy_part(run, file)
        if self._delete:
            url = f"{self._url}/{run.folder.name}/{file.path.name}"
            note_archived(file.path, url, file.size, file.xxh128)

    def ended(self, run: Run) -> None:
        """Copy all that the archive lacks. The summary comes last, and marks a whole copy."""
        self._claim(run)
        parts, listed = set(closed_parts(run.folder, run.outputs)), run.summary.get("files", {})
        # A part may have gone to an earlier `url`, or to a disk that has since been replaced.
        entries = self._storage.ls(f"{self._root}/{run.folder.name}", detail=True)
        sizes = {Path(entry["name"]).name: entry["size"] for entry in entries}
        for file in (closed_file(run.folder / name, listed) for name in sorted(parts)):
            if sizes.get(file.path.name) != file.size:
                self._copy_part(run, file)
        for path in sorted(run.folder.rglob("*")):
            top = path.relative_to(run.folder).parts[0]
            left_out = top in parts or top in (SUMMARY, ARCHIVED) or top.startswith(".")
            if path.is_file() and not left_out and path.suffix != ".tmp":
                known = closed_file(path, listed).xxh128 if top in listed else None
                self._copy(run, path, known or checksum_of(path))
        self._copy(run, run.folder / SUMMARY, checksum_of(run.folder / SUMMARY))

    def _claim(self, run: Run) -> None:
        """Refuse to write over another run of the same number, or over the run itself."""
        storage, directory = self._storage, f"{self._root}/{run.folder.name}"
        partition = run.summary["configuration"]["partition"]
        owner = f"partition {partition}, started at {run.summary['started']:.6f}\n".encode()
        storage.invalidate_cache()
        paths = storage.ls(directory, detail=False) if storage.exists(directory) else []
        names, path = {Path(path).name for path in paths}, f"{directory}/{OWNER_NAME}"
        if OWNER_NAME in names and storage.cat_file(path) == owner:
            return
        # A crash may have left the owner's file empty.
        if names - {OWNER_NAME} or (names and storage.cat_file(path)):
            raise RunError(
                f"{self._url}/{run.folder.name} holds files that are not a copy of this run; "
                "give each output directory a `url` of its own"
            )
        storage.makedirs(directory, exist_ok=True)
        storage.pipe_file(path, owner)
        self._sync(path)

    def _copy_part(self, run: Run, file: ClosedFile) -> None:
        with nullcontext(file.path) if file.path.exists() else fetched(file.path) as content:
            self._copy(run, file.path, file.xxh128, content)
        # The copy of a run that failed has its open part, which would hide the whole one.
        stale = f"{self._root}/{run.folder.name}/{growing_path(file.path).name}"
        if self._storage.exists(stale):
            self._storage.rm_file(stale)

    def _copy(self, run: Run, path: Path, xxh128: str, content: Path | None = None) -> None:
        """Copy the run's file `path`, whose bytes may be in `content`, and verify the copy."""
        name, path = path.relative_to(run.folder.parent).as_posix(), content or path
        storage, target = self._storage, f"{self._root}/{name}"
        storage.makedirs(target.rpartition("/")[0], exist_ok=True)
        storage.put_file(str(path), target)
        self._sync(target)
        found = xxhash.xxh3_128()
        with storage.open(target, "rb") as copy:
            while piece := copy.read(_READ_BYTES):
                found.update(piece)
        if found.hexdigest() != xxh128:
            culprit = f"{self._url}/{name}" if checksum_of(path) == xxh128 else path
            raise RunError(f"{culprit} does not have the checksum of the file that was written")

    def _sync(self, target: str) -> None:
        """A server has stored a file when it answers, but a mounted disk must be told to."""
        if isinstance(self._storage, LocalFileSystem):
            for path in (Path(target), *Path(target).parents):
                if path.is_relative_to(self._root):
                    sync_path(path)
